//! What the chores work with: the release binary, a Python with the pinned packages, and the workloads.

use std::path::{Path, PathBuf, absolute};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub(crate) fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the repository")
}

/// Outside `target`, so that `cargo clean` does not cost gigabytes of downloads.
pub(crate) fn cache() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME").filter(|base| !base.is_empty()).map(PathBuf::from);
    let base = base.or_else(|| Some(env::home_dir()?.join(".cache"))).context("HOME is not set")?;
    let dir = base.join("shardtune-xtask");
    fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
    Ok(dir)
}

pub(crate) fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot start {}", words(command)))?;
    ensure!(status.success(), "{} ended with {status}", words(command));
    Ok(())
}

/// Runs a command quietly and returns its standard output. If it fails, the error holds what it said.
pub(crate) fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot start {}", words(command)))?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{} ended with {}\n{said}", words(command), output.status);
    Ok(String::from_utf8(output.stdout)?)
}

/// The lines of `text` that are JSON objects.
pub(crate) fn json_lines(text: &str) -> impl Iterator<Item = Value> {
    text.lines().filter_map(|line| serde_json::from_str(line).ok()).filter(Value::is_object)
}

fn words(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    format!("`{}`", words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" "))
}

#[derive(clap::Args)]
pub(crate) struct Binary {
    /// The shardtune to use [default: a build of this tree]
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
}

impl Binary {
    pub(crate) fn built(&self) -> Result<PathBuf> {
        self.given_or_built(&["--release"])
    }

    pub(crate) fn given_or_built(&self, cargo_flags: &[&str]) -> Result<PathBuf> {
        if let Some(path) = &self.binary {
            ensure!(path.is_file(), "there is no file {}", path.display());
            return Ok(absolute(path)?);
        }
        executable(&[cargo_flags, &["--package", "shardtune"]].concat())
    }
}

/// Has cargo build the one executable that `target` names.
pub(crate) fn executable(target: &[&str]) -> Result<PathBuf> {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["build", "--message-format=json-render-diagnostics"]).args(target);
    // Build scripts watch some of the variables that cargo set for xtask, and would run anew.
    for (name, _) in env::vars_os() {
        if name
            .to_str()
            .is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
        {
            cargo.env_remove(name);
        }
    }
    let messages = output(cargo.current_dir(repository()).stderr(Stdio::inherit()))?;
    let path = json_lines(&messages).find_map(|message| message["executable"].as_str().map(PathBuf::from));
    path.context("cargo built no executable")
}

pub(crate) struct Python(PathBuf);

impl Python {
    /// `SHARDTUNE_PYTHON`, or else a cached environment that is made anew when the pins change.
    pub(crate) fn pinned() -> Result<Self> {
        if let Some(given) = env::var_os("SHARDTUNE_PYTHON").map(PathBuf::from) {
            return Ok(Self(if given.exists() { absolute(given)? } else { given }));
        }
        let (requirements, venv) = (repository().join("interop/requirements.txt"), cache()?.join("venv"));
        let (python, installed) = (Self(venv.join("bin/python")), venv.join("installed.txt"));
        let pins = fs::read(&requirements)?;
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
        command
    }

    /// Runs a module of `interop`, such as `checks.parity`.
    pub(crate) fn module(&self, name: &str) -> Command {
        let mut command = self.command();
        command.args(["-m", name]);
        command
    }
}

#[derive(clap::Args)]
pub(crate) struct Workloads {
    /// Where the workloads are kept, and made if they are not there [default: in the cache]
    #[arg(long, value_name = "DIR", env = "SHARDTUNE_WORKLOADS")]
    workloads: Option<PathBuf>,
}

impl Workloads {
    pub(crate) fn made(&self, python: &Python) -> Result<PathBuf> {
        let dir = match &self.workloads {
            Some(dir) => absolute(dir)?,
            None => cache()?.join("workloads"),
        };
        // The script writes this file last.
        if !dir.join("ragged.jsonl").exists() {
            eprintln!("Making the workloads in {}", dir.display());
            run(python.module("bench.workloads").arg(&dir))?;
        }
        Ok(dir)
    }
}
