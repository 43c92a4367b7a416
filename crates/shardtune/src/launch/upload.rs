//! Carries out `--push_to_hub`.

use anyhow::{Context, Result};
use config::validate::upload::UploadOptions;
use hub::UploadRepo;

/// Creates the repository, so that a bad name or token shows before any training.
pub(super) fn check_access(upload: &UploadOptions) -> Result<()> {
    prepare_repo(upload)
        .map(drop)
        .context("--push_to_hub cannot work, so nothing was trained; fix this, or leave the flag out")
}

/// Uploads the exported model, and returns a line that says where to. The journal and the checkpoints stay here.
pub(super) fn upload_export(upload: &UploadOptions) -> Result<String> {
    let send = || {
        let files = train::exported_files(&upload.output_dir)?;
        // The repository may have changed during the run, so it is prepared again.
        prepare_repo(upload)?.commit(&upload.output_dir, &files, "End of training")
    };
    let url = send().with_context(|| {
        format!(
            "the model is saved in {}, but it was not uploaded; send it with `shardtune upload`",
            upload.output_dir.display()
        )
    })?;
    Ok(format!("Uploaded to {url}\n"))
}

fn prepare_repo(upload: &UploadOptions) -> Result<UploadRepo> {
    UploadRepo::prepare(
        &upload.repo_id,
        upload.revision.as_deref(),
        upload.is_private,
        upload.token.as_deref(),
    )
}
