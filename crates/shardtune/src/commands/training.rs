//! `shardtune sft`, `dpo` and `kto`: training, with the launcher's and the trainer's flags in any order.

use anyhow::{Result, anyhow};
use clap::{ArgMatches, Command};
use comm::Identity;
use config::flags::{self, Position};
use config::layering::RawFlags;
use config::validate::{JobConfig, notes};
use config::{Method, Options};

use super::args::command_with_flags;
use super::train_args::TrainArgs;
use crate::exit::{self, Failure};
use crate::launch::{self, rank};

pub(super) fn command(method: Method) -> Command {
    let about = match method {
        Method::Sft => "Fine-tune a model",
        Method::Dpo => "Tune a model on pairs of a chosen and a rejected answer",
        Method::Kto => "Tune a model on answers that are each labelled desirable or not",
    };
    command_with_flags(method.name(), method, Position::Anywhere)
        .bin_name(format!("shardtune {method}"))
        .about(about)
}

pub(super) fn run(method: Method, matches: &ArgMatches) -> Result<(), Failure> {
    start(&TrainArgs::from_matches(method, matches)?)
}

/// Runs one rank of the job if torchrun, srun or mpirun started this process, and otherwise launches all ranks.
pub(super) fn start(args: &TrainArgs) -> Result<(), Failure> {
    let identity = Identity::discover().map_err(Failure::usage)?;
    if identity.world_size == 1 { args.launch() } else { run_as_rank(args, &identity) }
}

fn run_as_rank(args: &TrainArgs, identity: &Identity) -> Result<(), Failure> {
    let JobConfig { options, eval, placement, max_restarts } = &args.job;
    placement.check_against(identity, &options.cluster).map_err(Failure::usage)?;
    if let Some(job) = eval {
        if identity.rank == 0 {
            args.print_notes();
        }
        return Ok(launch::eval::run_rank(options, job, identity)?);
    }
    if *max_restarts > 0 {
        return Err(Failure::usage(anyhow!(
            "--max_restarts is for shardtune's own launcher; have this one restart the job, and give \
             --resume_from_checkpoint true"
        )));
    }
    let train = || rank::train(options, identity, &|_| {}).map_err(Failure::from);
    if identity.rank > 0 {
        // A signal stops all ranks together, and only rank 0 says so.
        return train().map_err(|failure| match failure.status {
            status @ exit::SIGNALLED.. => Failure { status, message: String::new() },
            _ => failure,
        });
    }
    args.print_notes();
    launch::with_upload(args.upload.as_ref(), || launch::with_observers(options, train))
}

/// Returns the options that these words give: the flags of `sft`, unless the first word names another command. It prints
/// nothing, and sets no variable.
pub fn options_of(words: &[&str]) -> Result<Options> {
    let (method, words) = match words {
        [first, rest @ ..] if let Some(method) = Method::named(first) => (method, rest),
        _ => (Method::Sft, words),
    };
    let matches = command(method).no_binary_name(true).try_get_matches_from(words)?;
    let values = RawFlags::new(method, flags::from_matches(&matches))?.with_files(None)?.validate()?;
    let options = JobConfig::new(&values)?.options;
    // The notes are made only so that the fuzzer covers them.
    notes::collect(&values, &options);
    Ok(options)
}
