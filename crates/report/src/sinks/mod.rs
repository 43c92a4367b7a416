//! The sinks: the loggers that `--report_to` names, and the terminal.
//!
//! To add a sink, implement [`Sink`] in a file or folder here, and list it in [`REGISTRY`]. `trackio.rs` is a short
//! example. `--report_to` then accepts its name, and the reporter process runs it on a thread of its own.
//!
//! The terminal is not in the registry. It is always on, and runs in the process that the user started.

pub(crate) mod context;
pub(crate) mod sink;
pub(crate) mod tensorboard;
pub(crate) mod terminal;
pub(crate) mod trackio;
pub(crate) mod wandb;

use std::path::Path;

use anyhow::{Result, ensure};

use self::sink::{Sink, SinkOptions};
use crate::journal::{HostInfo, SinkConfig};

/// Every sink, by its name in `--report_to`.
pub(crate) const REGISTRY: &[(&str, &dyn Sink)] = &[
    (wandb::NAME, &wandb::Wandb),
    (tensorboard::NAME, &tensorboard::TensorBoard),
    (trackio::NAME, &trackio::Trackio),
];

/// The sinks that `--report_to all` stands for.
const ALL: &[&str] = &[wandb::NAME, tensorboard::NAME];

impl SinkConfig {
    /// The values that `--report_to` takes: the registry's names, `all` and `none`.
    pub const NAMES: &[&str] = &{
        let mut names = ["none"; REGISTRY.len() + 2];
        let mut i = 0;
        while i < REGISTRY.len() {
            names[i] = REGISTRY[i].0;
            i += 1;
        }
        names[i] = "all";
        names
    };

    /// Validates `--report_to`, and has each sink that it names validate its own settings. `project` is `--project`,
    /// and `variables` override those of the environment.
    pub fn new(
        report_to: &[String],
        project: &str,
        hf_home: &Path,
        variables: &[(&str, String)],
    ) -> Result<Self> {
        let overrides = variables.iter().map(|(name, value)| (name.into(), value.into()));
        let env = std::env::vars_os().chain(overrides).collect();
        Self::with_options(report_to, &SinkOptions { project, hf_home, env })
    }

    pub(crate) fn with_options(report_to: &[String], options: &SinkOptions) -> Result<Self> {
        let mut wanted = Vec::new();
        for name in report_to.iter().flat_map(|names| names.split(',')) {
            match name.trim() {
                "all" => wanted.extend(ALL),
                "" => {}
                trimmed => {
                    ensure!(
                        Self::NAMES.contains(&trimmed),
                        "--report_to {name:?} is not supported: use one of {}",
                        Self::NAMES.join(", ")
                    );
                    wanted.push(trimmed);
                }
            }
        }
        let mut config = Self::default();
        config.machine = HostInfo::current();
        for (_, sink) in REGISTRY.iter().filter(|(name, _)| wanted.contains(name)) {
            sink.configure(options, &mut config)?;
        }
        Ok(config)
    }

    pub(crate) fn enabled_sinks(&self) -> impl Iterator<Item = &'static dyn Sink> {
        REGISTRY.iter().filter(|(name, _)| self.is_enabled(name)).map(|&(_, sink)| sink)
    }
}
