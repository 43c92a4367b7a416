//! Runs a training job: its ranks and their restarts, the observers of its journal, and the upload at its end.

mod control_file;
pub(crate) mod eval;
mod launcher;
pub(crate) mod rank;
mod signals;
mod upload;

use config::Options;
use config::validate::upload::UploadOptions;
use config::validate::{JobConfig, notes};
use config::values::FlagValues;
use report::{End, Observers};
use train::Gpus;

use crate::exit::Failure;
use crate::{console, subprocess};
use launcher::Launcher;

/// Starts this machine's ranks, and returns when the job has ended.
pub(crate) fn run(
    values: &FlagValues,
    job: &JobConfig,
    upload: Option<&UploadOptions>,
) -> Result<(), Failure> {
    let (machine_rank, machines) = job.placement.machine(&job.options.cluster).map_err(Failure::usage)?;
    let gpus = Gpus::of(&job.options)?;
    if let Some(note) = notes::without_gpus(values, &job.options).filter(|_| gpus.gpu_infos().is_empty()) {
        console::note(note);
    }
    let local_ranks = gpus.ranks(job.placement.local_ranks())?;
    let mut launcher = Launcher::new(values, (machine_rank, machines), local_ranks)?;
    if job.eval.is_some() {
        return launcher.run();
    }
    // The other machines see the same folder, and would report and upload everything again.
    let is_main = machine_rank == 0;
    with_upload(upload.filter(|_| is_main), || run_with_restarts(job, launcher, is_main))
}

/// Runs the ranks, and after a failure runs them again, up to `--max_restarts` times.
fn run_with_restarts(job: &JobConfig, mut launcher: Launcher, is_main: bool) -> Result<(), Failure> {
    let mut restarts = 0;
    loop {
        match if is_main { with_observers(&job.options, || launcher.run()) } else { launcher.run() } {
            Err(failure) if restarts < job.max_restarts && launcher.may_restart_after(&failure) => {
                restarts += 1;
                let restart = format!("restart {restarts} of {}", job.max_restarts);
                console::warning(&format!("{}; starting again ({restart})", failure.message));
            }
            outcome => return outcome,
        }
    }
}

/// Runs `train`, and then the upload, if there is one.
pub(crate) fn with_upload(
    upload: Option<&UploadOptions>,
    train: impl FnOnce() -> Result<(), Failure>,
) -> Result<(), Failure> {
    let Some(upload) = upload else { return train() };
    upload::check_access(upload)?;
    train()?;
    Ok(console::print(upload::upload_export(upload)?)?)
}

/// Runs `train` while the terminal and the sinks follow the journal, and then tells them how it ended.
pub(crate) fn with_observers(
    options: &Options,
    train: impl FnOnce() -> Result<(), Failure>,
) -> Result<(), Failure> {
    let reporter = subprocess::shardtune(subprocess::REPORTER)?;
    let observers =
        Observers::start(&options.output_dir, &options.sinks, reporter, options.logging.progress_bar);
    let outcome = train();
    observers.finish(match &outcome {
        Ok(()) => End { exit_code: 0, reason: None },
        Err(failure) => End { exit_code: failure.status.into(), reason: Some(failure.message.clone()) },
    });
    outcome
}
