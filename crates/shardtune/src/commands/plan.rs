//! `shardtune plan`: shows the steps, the memory, the time and some rows of a job, without loading weights.

use anyhow::{Result, anyhow};
use clap::builder::PossibleValuesParser;
use clap::{ArgMatches, Command, value_parser};
use config::Method;
use config::flags::{Kind, Position};
use config::validate::JobConfig;
use cuda::Card;

use super::args::{self, command_with_flags, option};
use super::train_args::TrainArgs;
use crate::console::{has_colour, print};
use crate::exit::Failure;

pub(super) const NAME: &str = "plan";
const DEFAULT_ROWS: usize = 3;

pub(super) fn command() -> Command {
    args::command_before_method(NAME, command_for, |method| {
        format!("Show what `{method}` would do with these flags")
    })
    .about("Show what `sft`, `dpo` or `kto` would do with these flags, without loading weights")
}

fn command_for(name: &'static str, method: Method) -> Command {
    let parse_size =
        |text: &str| anyhow::Ok(serde_json::from_value::<usize>(Kind::Size.parse(&text.into())?)?);
    command_with_flags(name, method, Position::Anywhere).args([
        args::json(),
        option("show_rows", "N", "Rows to show whole, as the model sees them [default: 3, shortened]")
            .value_parser(value_parser!(usize)),
        option(
            "rank_memory",
            "SIZE",
            "Plan for other hardware: GPUs with this much each, such as 80GB, or CPU ranks with --device cpu",
        )
        .value_parser(parse_size),
        option("gpu", "CARD", "Plan for GPUs of this kind, and estimate the time")
            .value_parser(PossibleValuesParser::new(Card::all().iter().map(|card| card.name))),
    ])
}

pub(super) fn run(matches: &ArgMatches) -> Result<(), Failure> {
    let (method, matches) = args::method_after(matches);
    let args = TrainArgs::from_matches(method, matches)?;
    if args.job.eval.is_some() {
        return Err(Failure::usage(anyhow!("only training has a plan to show; leave out --do_train false")));
    }
    args.print_notes();
    Ok(print(render(&args.job, matches)?)?)
}

fn render(job: &JobConfig, matches: &ArgMatches) -> Result<String> {
    let show_rows = matches.get_one::<usize>("show_rows").copied();
    let ranks = (job.placement.local_ranks(), job.placement.machines);
    let elsewhere = train::Elsewhere {
        card: matches.get_one::<String>("gpu").and_then(|name| Card::named(name)),
        rank_memory: matches.get_one("rank_memory").copied(),
    };
    let preview = train::preview(&job.options, ranks, elsewhere, show_rows.unwrap_or(DEFAULT_ROWS))?;
    if matches.get_flag("json") {
        return Ok(serde_json::to_string(&preview)? + "\n");
    }
    Ok(preview.render(data::PreviewStyle { colour: has_colour(), whole_rows: show_rows.is_some() }))
}
