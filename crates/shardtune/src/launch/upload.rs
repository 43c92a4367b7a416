//! `--push_to_hub`: which repository the flags name, and which files go there.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hub::UploadRepo;

use config::flags;
use config::layering::Settings;

/// Not `Debug`, since it holds the token.
pub(crate) struct Upload {
    output_dir: PathBuf,
    repository: String,
    revision: Option<String>,
    is_private: bool,
    token: Option<String>,
}

impl Upload {
    pub(crate) fn asked_for(
        settings: &Settings,
        token: Option<&str>,
        output_dir: &Path,
    ) -> Result<Option<Self>> {
        if !settings.get::<bool>("push_to_hub")? {
            return Ok(None);
        }
        let strategy: String = settings.get("hub_strategy")?;
        ensure!(
            ["end", "every_save"].contains(&strategy.as_str()),
            "--hub_strategy {strategy} is refused: only the finished model is uploaded. Use --hub_strategy end."
        );
        let is_given = |text: &String| !flags::says_nothing(&text.as_str().into());
        let text = |name| anyhow::Ok(settings.get::<Option<String>>(name)?.filter(is_given));
        let output_dir = std::path::absolute(output_dir)?;
        let repository = text("hub_model_id")?
            .or_else(|| Some(output_dir.file_name()?.to_str()?.to_owned()))
            .context("--push_to_hub cannot name a repository after this --output_dir; give --hub_model_id")?;
        Ok(Some(Self {
            output_dir,
            repository,
            revision: text("hub_revision")?,
            is_private: settings.get::<Option<bool>>("hub_private_repo")? == Some(true),
            token: token.map(str::to_owned).filter(is_given),
        }))
    }

    /// Makes the repository, so that a bad name or token shows before any training.
    pub(crate) fn rehearse(&self) -> Result<()> {
        self.prepare()
            .map(drop)
            .context("--push_to_hub cannot work, so nothing was trained; mend this, or leave the flag out")
    }

    /// Uploads the export, and says where it is. The journal and the checkpoints stay here.
    pub(crate) fn finish(&self) -> Result<String> {
        let send = || {
            let files = train::exported_files(&self.output_dir)?;
            // The repository may have been changed during the run.
            self.prepare()?.commit(&self.output_dir, &files, "End of training")
        };
        let address = send().with_context(|| {
            format!(
                "the model is saved in {}, but it was not uploaded; send it with `hf upload`",
                self.output_dir.display()
            )
        })?;
        Ok(format!("Uploaded to {address}\n"))
    }

    fn prepare(&self) -> Result<UploadRepo> {
        UploadRepo::prepare(
            &self.repository,
            self.revision.as_deref(),
            self.is_private,
            self.token.as_deref(),
        )
    }
}
