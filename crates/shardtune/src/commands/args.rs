//! The pieces from which commands declare and read their own arguments.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::builder::PossibleValuesParser;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use config::Method;
use config::flags::{self, Position};
use config::options::Device;
use infer::BaseQuantization;
use quant::Scheme;

use crate::console;

const MORE_FLAGS: &str = "Dashes and underscores are the same in a flag's name. `shardtune flags` also lists the \
                          flags of accelerate and TRL that have no effect here or are refused.";

/// Makes a command that takes the flags that `method` has in the table.
pub(super) fn command_with_flags(name: &'static str, method: Method, position: Position) -> Command {
    Command::new(name)
        .args(flags::arguments(method, position))
        .args_override_self(true)
        .after_help(MORE_FLAGS)
}

/// Returns the `sft`, `dpo` or `kto` that follows a command, with its arguments. Without one, the command's own are `sft`'s.
pub(super) fn method_after(matches: &ArgMatches) -> (Method, &ArgMatches) {
    let named = matches.subcommand().and_then(|(name, matches)| Some((Method::named(name)?, matches)));
    named.unwrap_or((Method::Sft, matches))
}

/// Makes a command that `sft`, `dpo` or `kto` may follow. With none of them, it takes the flags of `sft`.
pub(super) fn command_before_method(
    name: &'static str,
    command_for: fn(&'static str, Method) -> Command,
    about: fn(Method) -> String,
) -> Command {
    let subcommands = Method::ALL.map(|method| command_for(method.name(), method).about(about(method)));
    command_for(name, Method::Sft)
        .subcommands(subcommands)
        .args_conflicts_with_subcommands(true)
        .subcommand_negates_reqs(true)
        .disable_help_subcommand(true)
}

/// Makes a flag whose name may be written with dashes too.
fn flag(name: &'static str, help: &'static str) -> Arg {
    let dashed = name.contains('_').then(|| name.replace('_', "-"));
    Arg::new(name).long(name).aliases(dashed).help(help)
}

pub(super) fn option(name: &'static str, placeholder: &'static str, help: &'static str) -> Arg {
    flag(name, help).value_name(placeholder)
}

pub(super) fn switch(name: &'static str, help: &'static str) -> Arg {
    flag(name, help).action(ArgAction::SetTrue)
}

pub(super) fn device(help: &'static str) -> Arg {
    option("device", "DEVICE", help).value_parser(["auto", "cpu", "cuda"]).default_value("auto")
}

pub(super) fn device_of(matches: &ArgMatches) -> Result<Device> {
    Ok(serde_json::from_value(value::<String>(matches, "device").into())?)
}

/// Returns the model that an argument names. For the folder of a stopped run, that is its newest checkpoint.
pub(super) fn model_or_newest_checkpoint(matches: &ArgMatches, name: &str) -> Result<String> {
    let model: String = value(matches, name);
    let Some(checkpoint) = train::output::newest_checkpoint(Path::new(&model))? else { return Ok(model) };
    let checkpoint = checkpoint.display().to_string();
    console::note(&format!("{model} has no exported model; using its newest checkpoint, {checkpoint}"));
    Ok(checkpoint)
}

pub(super) fn json() -> Arg {
    switch("json", "Print JSON, for scripts")
}

pub(super) fn allow_different_base() -> Arg {
    switch("allow_different_base", "Take a base model other than the one that the adapter was trained on")
}

pub(super) fn base_quantization() -> Arg {
    let names = Scheme::ALL.map(|scheme| scheme.to_string()).into_iter().chain(["none".to_owned()]);
    option(
        "base_quantization",
        "SCHEME",
        "How to quantise the base [default: as the adapter was trained, if it says]",
    )
    .value_parser(PossibleValuesParser::new(names))
}

pub(super) fn quantization_of(matches: &ArgMatches) -> BaseQuantization {
    let name = matches.get_one::<String>("base_quantization");
    name.map_or(BaseQuantization::AsTrained, |name| BaseQuantization::Given(name.parse().ok()))
}

pub(super) fn output_dir() -> Arg {
    Arg::new("OUTPUT_DIR").required(true).value_parser(value_parser!(PathBuf)).help("A job's output folder")
}

/// Returns the value of an argument that is required or has a default.
pub(super) fn value<T: Clone + Send + Sync + 'static>(matches: &ArgMatches, name: &str) -> T {
    matches.get_one(name).cloned().expect("clap gives this argument a value")
}

pub(super) fn values<T: Clone + Send + Sync + 'static>(matches: &ArgMatches, name: &str) -> Vec<T> {
    matches.get_many(name).into_iter().flatten().cloned().collect()
}
