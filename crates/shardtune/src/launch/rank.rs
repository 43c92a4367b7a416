//! The process of one rank.

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, ensure};
use comm::Identity;
use config::validate::JobConfig;
use config::{Options, flags};
use rustix::process::{Signal, set_parent_process_death_signal};
use train::Outcome;

use super::control_file::{ControlFile, RankArgs};
use crate::console;
use crate::exit::{self, Failure};

/// The entry point of a rank that shardtune's launcher started. Its errors go to the control file.
pub(crate) fn main() -> ExitCode {
    let (control_file, args) = match ControlFile::from_stdin() {
        Ok((control_file, args)) => (Arc::new(control_file), args),
        Err(error) => {
            console::error(&error.to_string());
            return exit::USAGE.into();
        }
    };
    let on_panic = control_file.clone();
    std::panic::set_hook(Box::new(move |panic| on_panic.set_error(&panic.to_string())));
    let on_abort = control_file.clone();
    train::on_abort(move |message| on_abort.set_error(message));
    match run(&control_file, &args).map_err(Failure::from) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            control_file.set_error(&failure.message);
            failure.status.into()
        }
    }
}

fn run(control_file: &ControlFile, args: &RankArgs) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    // That signal never comes if the launcher died before it was asked for.
    ensure!(std::os::unix::process::parent_id() == args.launcher_pid, "the launcher has ended");
    let JobConfig { mut options, eval, .. } = JobConfig::new(&args.values)?;
    if let Some(job) = eval {
        return super::eval::run_rank(&options, &job, &Identity::discover()?);
    }
    options.sinks.record_command_line(args.launcher_pid, flags::is_secret);
    options.saving.resume.newest |= args.is_restart;
    train(&options, &Identity::discover()?, &|phase| control_file.set_phase(phase))
}

/// Does one rank's part of the job, under any launcher.
pub(crate) fn train(options: &Options, identity: &Identity, on_phase: &dyn Fn(&str)) -> Result<()> {
    match train::run(options, identity, on_phase)? {
        Outcome::WasComplete(message) if identity.rank == 0 => console::print(message + "\n"),
        _ => Ok(()),
    }
}
