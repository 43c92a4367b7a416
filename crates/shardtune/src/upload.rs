//! `--push_to_hub`. Hugging Face's own `hf` program does the transfer, as it follows the Hub's changing protocol.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::flags;
use crate::settings::Settings;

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

    /// Uploads nothing, which makes the repository, so that a bad name or token shows before any training.
    pub(crate) fn rehearse(&self) -> Result<()> {
        self.send(tempfile::tempdir()?.path())
            .map(drop)
            .context("--push_to_hub cannot work, so nothing was trained; mend this, or leave the flag out")
    }

    /// Uploads the export, and returns what `hf` says of it.
    pub(crate) fn finish(&self) -> Result<String> {
        let stage_and_send = || {
            // The journal and the checkpoints stay here, so `hf` gets a folder of links to the rest.
            let stage = tempfile::tempdir()?;
            // File by file, since `hf` does not enter a linked folder.
            for file in train::exported_files(&self.output_dir)? {
                let link = stage.path().join(&file);
                fs::create_dir_all(link.parent().unwrap_or(stage.path()))?;
                symlink(self.output_dir.join(file), link)?;
            }
            self.send(stage.path())
        };
        stage_and_send().with_context(|| {
            format!(
                "the model is saved in {}, but it was not uploaded; send it with `hf upload`",
                self.output_dir.display()
            )
        })
    }

    fn send(&self, folder: &Path) -> Result<String> {
        let mut hf = Command::new("hf");
        hf.args(["upload", "--commit-message=End of training"]);
        hf.args(self.is_private.then_some("--private"));
        hf.args(self.revision.iter().map(|revision| format!("--revision={revision}")));
        hf.args(["--", &self.repository]).arg(folder).arg(".");
        // Anyone on the machine can read a command line.
        hf.envs(self.token.iter().map(|token| ("HF_TOKEN", token)));
        end_with_this_process(&mut hf);
        let output = match hf.stdin(Stdio::null()).stderr(Stdio::inherit()).output() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                bail!("the program `hf` is not on the PATH (`pip install huggingface_hub` brings it)")
            }
            outcome => outcome.context("cannot run `hf`")?,
        };
        ensure!(output.status.success(), "`hf upload` to {} failed, as it says above", self.repository);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

/// A job that is cancelled must not go on to publish.
#[expect(unsafe_code)]
fn end_with_this_process(child: &mut Command) {
    // SAFETY: one system call, which takes no lock and allocates nothing.
    unsafe { child.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
}
