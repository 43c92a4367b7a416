//! `shardtune merge`: merges a LoRA adapter into its base model.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Arg, ArgMatches, Command, value_parser};

use super::args::{
    allow_different_base, base_quantization, model_or_newest_checkpoint, option, quantization_of, switch,
    value,
};
use crate::console;

pub(super) const NAME: &str = "merge";

pub(super) fn command() -> Command {
    Command::new(NAME).about("Fold a LoRA adapter into its base, and write a plain model").args([
        Arg::new("ADAPTER")
            .required(true)
            .help("The adapter, ours or PEFT's, or a stopped run: a folder, or a name on the Hub"),
        option("output_dir", "DIR", "The folder that gets the model")
            .required(true)
            .value_parser(value_parser!(PathBuf)),
        option("model_name_or_path", "MODEL", "The base model, in place of the one that the adapter names"),
        allow_different_base(),
        switch(
            "dequantize",
            "Merge into the base as it was trained, quantised and decoded, and not into its original weights",
        ),
        base_quantization().requires("dequantize"),
        option("dtype", "TYPE", "The type of the weights; auto keeps the base model's")
            .value_parser(["float32", "bfloat16", "float16", "auto"])
            .default_value("float32"),
    ])
}

pub(super) fn run(matches: &ArgMatches) -> Result<()> {
    let merge = infer::Merge {
        adapter: model_or_newest_checkpoint(matches, "ADAPTER")?,
        base: matches.get_one("model_name_or_path").cloned(),
        allow_different_base: matches.get_flag("allow_different_base"),
        dequantize: matches.get_flag("dequantize").then(|| quantization_of(matches)),
        dtype: serde_json::from_value(value::<String>(matches, "dtype").into())?,
        output_dir: value(matches, "output_dir"),
    };
    let infer::Merged { base, notes, warnings } = merge.run()?;
    notes.iter().for_each(|note| console::note(note));
    warnings.iter().for_each(|warning| console::warning(warning));
    console::print(format!("Merged {} with {base} into {}\n", merge.adapter, merge.output_dir.display()))
}
