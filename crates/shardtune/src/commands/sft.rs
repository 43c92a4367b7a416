//! `shardtune sft`: supervised fine-tuning, with the launcher's and the trainer's flags in any order.

use anyhow::{Result, anyhow};
use clap::{ArgMatches, Command};
use comm::Identity;
use config::Options;
use config::flags::{self, Position};
use config::layering::RawFlags;
use config::validate::{JobConfig, notes};

use super::args::command_with_flags;
use super::train_args::TrainArgs;
use crate::exit::{self, Failure};
use crate::launch::{self, rank};

pub(super) const NAME: &str = "sft";

pub(super) fn command() -> Command {
    command_with_flags(NAME, Position::Anywhere).bin_name("shardtune sft").about("Fine-tune a model")
}

/// Runs one rank of the job if torchrun, srun or mpirun started this process, and otherwise launches all ranks.
pub(super) fn run(matches: &ArgMatches) -> Result<(), Failure> {
    let args = TrainArgs::from_matches(matches)?;
    let identity = Identity::discover().map_err(Failure::usage)?;
    if identity.world_size == 1 { args.launch() } else { run_as_rank(&args, &identity) }
}

fn run_as_rank(args: &TrainArgs, identity: &Identity) -> Result<(), Failure> {
    let JobConfig { options, placement, max_restarts } = &args.job;
    placement.check_against(identity, &options.cluster).map_err(Failure::usage)?;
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

/// Returns the options that `shardtune sft` makes of these words. It prints nothing, and sets no variable.
pub fn options_of(words: &[&str]) -> Result<Options> {
    let matches = command().no_binary_name(true).try_get_matches_from(words)?;
    let values = RawFlags::new(flags::from_matches(&matches))?.with_files(None)?.validate()?;
    let options = JobConfig::new(&values)?.options;
    // The notes are made only so that the fuzzer covers them.
    notes::collect(&values, &options);
    Ok(options)
}
