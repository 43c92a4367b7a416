//! Building with cargo from inside xtask.

use std::env;
use std::path::{Path, PathBuf, absolute};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::json::json_lines;
use super::paths::repository;
use super::process::output;

#[derive(clap::Args)]
pub(crate) struct Binary {
    /// The shardtune to use [default: a build of this tree]
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
}

impl Binary {
    pub(crate) fn given_or_release(&self) -> Result<PathBuf> {
        self.given_or_built(&["--release"])
    }

    pub(crate) fn given_or_built(&self, cargo_flags: &[&str]) -> Result<PathBuf> {
        match &self.binary {
            Some(path) => existing_file(path),
            None => build_executable(&[cargo_flags, &["--package", "shardtune"]].concat()),
        }
    }
}

/// Returns the absolute path, since commands run in other folders.
pub(crate) fn existing_file(path: &Path) -> Result<PathBuf> {
    ensure!(path.is_file(), "there is no file {}", path.display());
    Ok(absolute(path)?)
}

/// Returns a command that runs cargo in the repository.
pub(crate) fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(repository());
    // Build scripts watch some of the variables that cargo set for xtask, and would run again.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    cargo
}

/// Builds the one executable that the flags in `target` name, and returns its path.
pub(crate) fn build_executable(target: &[&str]) -> Result<PathBuf> {
    let mut build = cargo();
    build.args(["build", "--message-format=json-render-diagnostics"]).args(target);
    let messages = output(build.stderr(Stdio::inherit()))?;
    let path = json_lines(&messages).find_map(|message| message["executable"].as_str().map(PathBuf::from));
    path.context("cargo built no executable")
}
