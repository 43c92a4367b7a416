//! `shardtune eval`: scores models, checkpoints and adapters on a data set, with the flags of a training job.

use clap::{Arg, ArgMatches, Command, value_parser};
use config::Method;
use config::flags::Position;
use config::options::EvalRequest;

use super::args::{self, command_with_flags, option, value, values};
use super::train_args::TrainArgs;
use super::training;
use crate::exit::Failure;

pub(super) const NAME: &str = "eval";

pub(super) fn command() -> Command {
    args::command_before_method(NAME, command_for, |method| format!("Score models by the loss of `{method}`"))
        .about("Score models, checkpoints and adapters on a data set, side by side")
}

fn command_for(name: &'static str, method: Method) -> Command {
    command_with_flags(name, method, Position::Anywhere).args([
        Arg::new("MODEL")
            .required(true)
            .num_args(1..)
            .help("A model, a checkpoint, an adapter or a stopped run: a folder, or a name on the Hub"),
        option("worst_rows", "N", "List this many rows with the highest loss")
            .value_parser(value_parser!(usize))
            .default_value("0"),
        args::json(),
    ])
}

pub(super) fn run(matches: &ArgMatches) -> Result<(), Failure> {
    let (method, matches) = args::method_after(matches);
    let request = EvalRequest {
        models: values(matches, "MODEL"),
        worst_rows: value(matches, "worst_rows"),
        as_json: matches.get_flag("json"),
    };
    training::start(&TrainArgs::for_eval(method, matches, request)?)
}
