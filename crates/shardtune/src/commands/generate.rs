//! `shardtune generate`: completes prompts with a model, a checkpoint or an adapter.

use std::io::{self, Write};

use anyhow::Result;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use data::Prompt;
use infer::{Ending, Generate, Progress, Sampler, Throughput};

use super::args::{allow_different_base, base_quantization, device, option, quantization_of, switch, value};
use crate::console;

pub(super) const NAME: &str = "generate";

pub(super) fn command() -> Command {
    let number = |name, help| option(name, "X", help).value_parser(value_parser!(f64));
    let count = |name, help| option(name, "N", help).value_parser(value_parser!(usize));
    Command::new(NAME).about("Complete prompts, to see what a fine-tune has learnt").args([
        Arg::new("MODEL")
            .required(true)
            .help("A model, checkpoint or adapter: a folder, or a name on the Hub"),
        option(
            "prompt",
            "TEXT",
            "The user's message, or the text to continue if there is no chat template; repeat it for a batch",
        )
        .action(ArgAction::Append)
        .allow_hyphen_values(true)
        .required(true),
        option("system", "TEXT", "A system message before each prompt").allow_hyphen_values(true),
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
        switch(
            "json",
            "Print the tokens, the text and the ending as a line of JSON for each prompt, for scripts",
        ),
    ])
}

pub(super) fn run(matches: &ArgMatches) -> Result<()> {
    let request = request(matches)?;
    let (as_json, is_batch) = (matches.get_flag("json"), request.prompts.len() > 1);
    let show = |index: usize, progress: Progress| match progress {
        Progress::End(completion) if as_json => write(&(serde_json::to_string(completion)? + "\n")),
        _ if as_json => Ok(()),
        Progress::Start if is_batch => {
            let gap = if index > 0 { "\n" } else { "" };
            write(&format!("{gap}==> prompt {} <==\n", index + 1))
        }
        Progress::Start => Ok(()),
        Progress::Text(piece) => write(piece),
        Progress::End(completion) => {
            write("\n")?;
            let which = if is_batch { format!("prompt {}: ", index + 1) } else { String::new() };
            match completion.ending {
                Ending::EndToken => {}
                Ending::MaxNewTokens => {
                    console::note(&format!("{which}no end token came within --max_new_tokens"))
                }
                Ending::LastPosition => {
                    console::note(&format!("{which}no end token came before the model's last position"))
                }
            }
            Ok(())
        }
    };
    let Throughput { tokens, elapsed } = match request.run(show) {
        // The reader has closed the pipe, as `head` does.
        Err(error) if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) => {
            return Ok(());
        }
        outcome => outcome?,
    };
    if tokens > 0 {
        let seconds = elapsed.as_secs_f64();
        console::note(&format!("{:.1} tokens a second: {tokens} in {seconds:.2} s", tokens as f64 / seconds));
    }
    Ok(())
}

fn write(text: &str) -> Result<()> {
    io::stdout().write_all(text.as_bytes())?;
    Ok(io::stdout().flush()?)
}

fn request(matches: &ArgMatches) -> Result<Generate> {
    let text = |name| matches.get_one::<String>(name).cloned();
    let number = |name| matches.get_one::<f64>(name).copied();
    let count = |name| matches.get_one::<usize>(name).copied();
    let samples = count("top_k").is_some() || number("top_p").is_some();
    let prompt = |own: &String| Prompt {
        text: own.clone(),
        system: text("system"),
        raw: (matches.get_flag("raw") || matches.get_flag("chat")).then(|| matches.get_flag("raw")),
    };
    Ok(Generate {
        quantization: quantization_of(matches),
        model: value(matches, "MODEL"),
        base: text("model_name_or_path"),
        allow_different_base: matches.get_flag("allow_different_base"),
        prompts: matches.get_many("prompt").into_iter().flatten().map(prompt).collect(),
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
