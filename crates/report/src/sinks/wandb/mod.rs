//! Weights & Biases, over the protocol of wandb 0.32, with no SDK and no Python.
//!
//! `history` turns events into what transformers' `WandbCallback` would log. `online` sends that to the server, and
//! `offline` writes it to a file for `wandb sync`.

mod artifact;
mod delivery;
mod history;
mod init_args;
mod model_artifact;
mod offline;
mod online;
mod python_json;
mod readers;
mod run_files;
mod run_path;
mod segment;
mod settings;
mod sync_state;
mod system;
mod table;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

pub(crate) use self::delivery::Delivery;
use self::delivery::warn_and_wait_for_end;
pub(crate) use self::history::count_rows;
use self::init_args::LogModel;
pub(crate) use self::init_args::{InitArgs, NAME};
pub(crate) use self::offline::write_offline;
pub(crate) use self::online::send_online;
pub use self::run_path::WandbRunPath;
pub(crate) use self::settings::{Mode, WandbSettings};
pub(crate) use self::sync_state::needs_sync;
use super::context::SinkContext;
use super::sink::{Outcome, Sink, SinkOptions};
use crate::format::shell_quote;
use crate::journal::{Run, STATE_DIR, SinkConfig, Watch};

pub(super) struct Wandb;

impl Sink for Wandb {
    /// A missing API key is no error here: the reporter warns of it, and training continues.
    fn configure(&self, options: &SinkOptions, config: &mut SinkConfig) -> Result<()> {
        let settings = WandbSettings::new(options.env.clone())?;
        if settings.mode()? != Mode::Disabled {
            let args = InitArgs::new(&settings, &mut config.warnings)?;
            config.watch = parse_watch(&settings, &mut config.warnings);
            config.stage_checkpoints = args.log_model == LogModel::Checkpoint;
            config.enable(NAME, args);
        }
        Ok(())
    }

    fn follow(&self, run: &Run, ctx: &SinkContext) -> Result<Outcome> {
        system::start_monitor(run, ctx);
        let Err(error) = deliver(run, ctx) else { return Ok(Outcome::Delivered) };
        if !ctx.has_ended() {
            // The closing warning counts the run's log entries, so it must wait for the last of them.
            warn_and_wait_for_end(ctx, &format!("{error:#}"));
        }
        Ok(Outcome::Undelivered(format!("{error:#}")))
    }

    fn written_files(&self, output_dir: &Path, runs: &[Run]) -> Vec<PathBuf> {
        let entries = fs::read_dir(output_dir.join(STATE_DIR)).into_iter().flatten().flatten();
        entries
            .map(|entry| entry.file_name().to_string_lossy().into_owned())
            .filter(|name| name.split_once('.').is_some_and(|(id, _)| runs.iter().any(|run| run.id() == id)))
            .map(|name| Path::new(STATE_DIR).join(name))
            .collect()
    }
}

fn deliver(run: &Run, ctx: &SinkContext) -> Result<()> {
    let settings = WandbSettings::load()?;
    let delivery = Delivery::new(run, &settings, &WandbRunPath::default(), ctx)?;
    delivery.write_auto_resume_file()?;
    let exit_code =
        if delivery.args.offline { write_offline(&delivery)? } else { send_online(&delivery, true)? };
    if exit_code == 0 {
        delivery.remove_auto_resume_file();
    }
    Ok(())
}

fn parse_watch(settings: &WandbSettings, warnings: &mut Vec<String>) -> Option<Watch> {
    let text = settings.var("WANDB_WATCH")?;
    let (gradients, parameters) = match text.to_lowercase().as_str() {
        "gradients" => (true, false),
        "parameters" => (false, true),
        "all" => (true, true),
        "false" => return None,
        _ => {
            warnings.push(format!("WANDB_WATCH={text} means false: use gradients, parameters or all"));
            return None;
        }
    };
    Some(Watch { gradients, parameters })
}

impl SinkConfig {
    /// Whether this job is a trial of a W&B sweep, and the last run in `output_dir` is not that trial.
    pub fn is_other_sweep_trial(&self, output_dir: &Path) -> bool {
        let trial_id = |config: &Self| InitArgs::recorded_in(config)?.sweep_trial_id();
        let Some(id) = trial_id(self) else { return false };
        let Ok(run) = Run::newest(output_dir) else { return false };
        !run.attempts.iter().any(|attempt| trial_id(&attempt.start.sinks).as_ref() == Some(&id))
    }
}

/// The shell command that delivers the run in `output_dir`.
pub(crate) fn sync_command(output_dir: &Path, args: &InitArgs) -> String {
    let server = match args.base_url.as_str() {
        settings::DEFAULT_BASE_URL => String::new(),
        url => format!("WANDB_BASE_URL={} ", shell_quote(url)),
    };
    let dir = output_dir.to_string_lossy();
    format!("{server}shardtune sync {}{}", if dir.starts_with('-') { "./" } else { "" }, shell_quote(&dir))
}
