//! `shardtune generate`: completes a prompt with a model, a checkpoint or an adapter.

use std::io::{self, Write};

use anyhow::Result;
use clap::{Arg, ArgMatches, Command, value_parser};
use data::Prompt;
use infer::{Ending, Generate, Sampler};

use super::args::{allow_different_base, base_quantization, device, option, quantization_of, switch, value};
use crate::console::{self, print};

pub(super) const NAME: &str = "generate";

pub(super) fn command() -> Command {
    let number = |name, help| option(name, "X", help).value_parser(value_parser!(f64));
    let count = |name, help| option(name, "N", help).value_parser(value_parser!(usize));
    Command::new(NAME).about("Complete a prompt, to see what a fine-tune has learnt").args([
        Arg::new("MODEL")
            .required(true)
            .help("A model, checkpoint or adapter: a folder, or a name on the Hub"),
        option("prompt", "TEXT", "The user's message, or the text to continue if there is no chat template")
            .allow_hyphen_values(true)
            .required(true),
        option("system", "TEXT", "A system message before it").allow_hyphen_values(true),
        switch("raw", "Continue the text as it is, without the chat template").conflicts_with("system"),
        switch("chat", "Use the chat template, even if the model was tuned on prompts without it")
            .conflicts_with("raw"),
        count("max_new_tokens", "Stop after this many tokens").default_value("256"),
        number(
            "temperature",
            "Sample at this temperature [default: 1 with --top_k or --top_p; else 0, greedy]",
        ),
        count("top_k", "Sample among this many of the likeliest tokens"),
        number("top_p", "Sample among the likeliest tokens that have this probability together"),
        option("seed", "N", "The seed of sampling").value_parser(value_parser!(u64)).default_value("42"),
        option("model_name_or_path", "MODEL", "An adapter's base model, in place of the one that it names"),
        allow_different_base(),
        base_quantization(),
        device("auto takes a GPU if there is one"),
        switch("bf16", "Compute in bf16, in half the memory"),
        switch("json", "Print the tokens, the text and the ending as JSON, for scripts"),
    ])
}

pub(super) fn run(matches: &ArgMatches) -> Result<()> {
    let request = request(matches)?;
    if matches.get_flag("json") {
        return print(serde_json::to_string(&request.run(|_| Ok(()))?)? + "\n");
    }
    let show = |piece: &str| {
        io::stdout().write_all(piece.as_bytes())?;
        Ok(io::stdout().flush()?)
    };
    let ending = match request.run(show) {
        // The reader has closed the pipe, as `head` does.
        Err(error) if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) => {
            return Ok(());
        }
        outcome => outcome?.ending,
    };
    print("\n")?;
    match ending {
        Ending::EndToken => {}
        Ending::MaxNewTokens => console::note("no end token came within --max_new_tokens"),
        Ending::LastPosition => console::note("no end token came before the model's last position"),
    }
    Ok(())
}

fn request(matches: &ArgMatches) -> Result<Generate> {
    let text = |name| matches.get_one::<String>(name).cloned();
    let number = |name| matches.get_one::<f64>(name).copied();
    let count = |name| matches.get_one::<usize>(name).copied();
    let samples = count("top_k").is_some() || number("top_p").is_some();
    Ok(Generate {
        quantization: quantization_of(matches),
        model: value(matches, "MODEL"),
        base: text("model_name_or_path"),
        allow_different_base: matches.get_flag("allow_different_base"),
        prompt: Prompt {
            text: value(matches, "prompt"),
            system: text("system"),
            raw: (matches.get_flag("raw") || matches.get_flag("chat")).then(|| matches.get_flag("raw")),
        },
        max_new_tokens: value(matches, "max_new_tokens"),
        sampler: Sampler {
            temperature: number("temperature").unwrap_or(if samples { 1.0 } else { 0.0 }),
            top_k: count("top_k").unwrap_or(0),
            top_p: number("top_p").unwrap_or(1.0),
            seed: value(matches, "seed"),
        },
        device: serde_json::from_value(text("device").into())?,
        bf16: matches.get_flag("bf16"),
    })
}
