//! `shardtune generate`: completes prompts with a model, a checkpoint or an adapter.

mod answers;
mod conversation;

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use data::Prompt;
use infer::{GenerateOptions, Generator, ModelChoice, Sampler, Throughput};

use self::answers::Printer;
use super::args::{
    allow_different_base, base_quantization, device, device_of, model_or_newest_checkpoint, option,
    quantization_of, switch, value, values,
};
use crate::console;

pub(super) const NAME: &str = "generate";

const WITHOUT_PROMPTS: &str = "Without --prompt or --prompt_file, it reads the prompts from standard input. If that is a terminal, it holds a conversation.";

pub(super) fn command() -> Command {
    let file = |name, help| option(name, "FILE", help).value_parser(value_parser!(PathBuf));
    let count = |name, help| option(name, "N", help).value_parser(value_parser!(usize));
    Command::new(NAME).about("Complete prompts or hold a conversation, to see what a fine-tune has learnt").after_help(WITHOUT_PROMPTS).args([
        Arg::new("MODEL")
            .required(true)
            .help("A model, checkpoint, adapter or stopped run: a folder, or a name on the Hub"),
        option(
            "prompt",
            "TEXT",
            "The user's message, or the text to continue if there is no chat template; repeat it for a batch",
        )
        .action(ArgAction::Append)
        .allow_hyphen_values(true),
        file("prompt_file", "A prompt on each line, or rows as for training, whose answers are left out; - is standard input").conflicts_with("prompt"),
        option("system", "TEXT", "A system message, for each prompt that has none").allow_hyphen_values(true),
        file("tools", "A JSON list of tools, for each prompt that has none"),
        switch("raw", "Continue the text as it is, without the chat template").conflicts_with_all(["system", "tools"]),
        switch("chat", "Use the chat template, even if the model was tuned on prompts without it")
            .conflicts_with("raw"),
        count("max_new_tokens", "Stop after this many tokens").default_value("256"),
        option("temperature", "X", "Sample at this temperature [default: 1 with --top_k or --top_p; else 0, greedy]").value_parser(temperature),
        count("top_k", "Sample among this many of the likeliest tokens"),
        option("top_p", "X", "Sample among the likeliest tokens that have this probability together").value_parser(top_p),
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

fn temperature(text: &str) -> Result<f64> {
    let temperature = text.parse()?;
    ensure!((0.0..f64::INFINITY).contains(&temperature), "it must be 0 or more");
    Ok(temperature)
}

fn top_p(text: &str) -> Result<f64> {
    let top_p = text.parse()?;
    ensure!(top_p > 0.0 && top_p <= 1.0, "it must be above 0 and at most 1");
    Ok(top_p)
}

pub(super) fn run(matches: &ArgMatches) -> Result<()> {
    match generate(matches) {
        // The reader has closed the pipe, as `head` does.
        Err(error) if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) => Ok(()),
        outcome => outcome,
    }
}

fn generate(matches: &ArgMatches) -> Result<()> {
    let system = matches.get_one::<String>("system").map(String::as_str);
    let tools = matches.get_one::<PathBuf>("tools").map_or(Ok(Vec::new()), |path| data::read_tools(path))?;
    let raw = (matches.get_flag("raw") || matches.get_flag("chat")).then(|| matches.get_flag("raw"));
    let with_flags = |mut prompt: Prompt| {
        prompt.raw = raw;
        prompt.with_defaults(system, &tools)
    };
    let prompts = prompts(matches)?;
    let generator = Generator::open(options(matches)?)?;
    let printer = Printer {
        as_json: matches.get_flag("json"),
        is_batch: prompts.as_ref().is_some_and(|prompts| prompts.len() > 1),
        context_length: generator.context_length(),
    };
    let Some(prompts) = prompts else {
        return conversation::hold(&generator, &printer, |message| with_flags(Prompt::text(message)));
    };
    let batches = generator.plan(&Vec::from_iter(prompts.into_iter().map(with_flags)))?;
    let Throughput { tokens, elapsed } =
        generator.complete(&batches, &mut generator.load(console::warning)?, |index, progress| {
            printer.show(index, progress)
        })?;
    if tokens > 0 {
        let seconds = elapsed.as_secs_f64();
        console::note(&format!("{:.1} tokens a second: {tokens} in {seconds:.2} s", tokens as f64 / seconds));
    }
    Ok(())
}

/// Returns `None` if they are to be typed in a conversation.
fn prompts(matches: &ArgMatches) -> Result<Option<Vec<Prompt>>> {
    let texts: Vec<String> = values(matches, "prompt");
    let numbered = |(text, number): (&String, usize)| {
        let mut prompt = Prompt::text(text);
        prompt.place = (texts.len() > 1).then(|| format!("prompt {number}"));
        prompt
    };
    Ok(Some(match matches.get_one::<PathBuf>("prompt_file") {
        Some(path) if path != Path::new("-") => data::read_prompts(path)?,
        None if !texts.is_empty() => texts.iter().zip(1..).map(numbered).collect(),
        None if io::stdin().is_terminal() => return Ok(None),
        _ => data::read_prompts_from("standard input", io::stdin().lock())?,
    }))
}

fn options(matches: &ArgMatches) -> Result<GenerateOptions> {
    let (top_k, top_p) = (matches.get_one("top_k").copied(), matches.get_one("top_p").copied());
    let default_temperature = if top_k.is_some() || top_p.is_some() { 1.0 } else { 0.0 };
    let temperature = matches.get_one("temperature").copied().unwrap_or(default_temperature);
    if temperature == 0.0 && (top_k.is_some() || top_p.is_some()) {
        console::note(
            "--top_k and --top_p have no effect at --temperature 0, which takes the likeliest token",
        );
    }
    Ok(GenerateOptions {
        model: ModelChoice {
            name: model_or_newest_checkpoint(matches, "MODEL")?,
            base: matches.get_one("model_name_or_path").cloned(),
            allow_different_base: matches.get_flag("allow_different_base"),
            quantization: quantization_of(matches),
        },
        max_new_tokens: value(matches, "max_new_tokens"),
        sampler: Sampler {
            temperature,
            top_k: top_k.unwrap_or(0),
            top_p: top_p.unwrap_or(1.0),
            seed: value(matches, "seed"),
        },
        device: device_of(matches)?,
        bf16: matches.get_flag("bf16"),
    })
}
