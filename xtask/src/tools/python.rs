//! A Python that has the pinned packages, and the modules of `interop`.

use std::path::{PathBuf, absolute};
use std::process::Command;
use std::{env, fs};

use anyhow::Result;

use super::paths::{cache, lock_cache_entry, repository};
use super::process::run;

pub(crate) struct Python(PathBuf);

impl Python {
    /// Returns `SHARDTUNE_PYTHON`, or else a cached environment that is rebuilt when the pins change.
    pub(crate) fn pinned() -> Result<Self> {
        if let Some(given) = env::var_os("SHARDTUNE_PYTHON").map(PathBuf::from) {
            return Ok(Self(if given.exists() { absolute(given)? } else { given }));
        }
        let requirements = repository().join("interop/requirements.txt");
        let venv = cache()?.join("venv");
        let python = Self(venv.join("bin/python"));
        let installed = venv.join("pins.txt");
        let pins = fs::read(&requirements)?;
        let _lock = lock_cache_entry("venv")?;
        if !fs::read(&installed).is_ok_and(|installed| installed == pins) {
            eprintln!("Installing the pinned Python packages into {}", venv.display());
            run(Command::new("python3").args(["-m", "venv", "--clear"]).arg(&venv))?;
            run(python.command().args(["-m", "pip", "install", "--quiet", "uv"]))?;
            run(python.command().args(["-m", "uv", "pip", "install", "--quiet", "-r"]).arg(requirements))?;
            fs::write(installed, pins)?;
        }
        Ok(python)
    }

    pub(crate) fn command(&self) -> Command {
        let mut command = Command::new(&self.0);
        command.current_dir(repository()).env("PYTHONPATH", repository().join("interop"));
        // uv installs no bytecode. Unless Python may cache it, importing PyTorch takes three times as long.
        command.env_remove("PYTHONDONTWRITEBYTECODE");
        command
    }

    /// Returns a command that runs a module of `interop`, such as `checks.parity`.
    pub(crate) fn module(&self, name: &str) -> Command {
        let mut command = self.command();
        command.args(["-m", name]);
        command
    }
}
