//! Checks that two builds of shardtune train to the same bytes, as they must after a refactor.
//!
//! Each run compares the exported weights, and the weights and Adam moments of a checkpoint halfway. The new binary
//! then resumes that checkpoint in the old one's output folder, and must export the same weights again.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fmt, fs, thread};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::tools::{
    Binary, copy_model_with_dropout, existing_file, journal_events, output, parity_cases, read_json,
};

/// The cases have eight steps.
const RESUME_STEP: u64 = 4;

#[derive(clap::Args)]
pub(crate) struct CompareOptions {
    /// The shardtune to compare with, such as a build from before the change
    old_binary: PathBuf,
    /// Parity cases to run, by their names in crates/shardtune/tests/fixtures [default: all]
    #[arg(long, value_delimiter = ',')]
    cases: Vec<String>,
    #[command(flatten)]
    binary: Binary,
}

/// One way to train a case.
#[derive(Clone, Copy)]
struct RunConfig {
    lora: bool,
    dropout: bool,
    ranks: usize,
    bf16: bool,
    recompute: bool,
}

/// The content of each safetensors file in a folder, by its name.
type WeightFiles = BTreeMap<OsString, Vec<u8>>;

enum Outcome {
    Same,
    /// The text says what differs.
    Different(&'static str),
    /// The old binary does not implement the case's `model_type`.
    UnknownFamily,
}

pub(crate) fn run(options: &CompareOptions) -> Result<()> {
    let mut cases = parity_cases()?;
    for name in &options.cases {
        ensure!(cases.iter().any(|case| case.ends_with(name)), "there is no parity case `{name}`");
    }
    cases.retain(|case| options.cases.is_empty() || options.cases.iter().any(|name| case.ends_with(name)));
    let binaries = [existing_file(&options.old_binary)?, options.binary.given_or_release()?];

    let (mut same, mut failed, mut skipped) = (0, 0, 0);
    for folder in &cases {
        let name = folder.file_name().unwrap_or_default().display();
        let scratch = tempfile::tempdir()?;
        let case = ParityCase::new(folder, scratch.path())?;
        for config in RunConfig::all() {
            match case.compare(&binaries, config) {
                Ok(Outcome::Same) => {
                    println!("ok   {name}, {config}");
                    same += 1;
                }
                Ok(Outcome::Different(what)) => {
                    println!("FAIL {name}, {config}: {what} differ");
                    failed += 1;
                }
                Ok(Outcome::UnknownFamily) => {
                    println!("skip {name}: the old binary does not know this family");
                    skipped += 1;
                    break;
                }
                Err(error) => {
                    println!("FAIL {name}, {config}: {error:#}");
                    failed += 1;
                }
            }
        }
    }
    println!(
        "{same} runs gave the same bytes and resumed to them, {failed} failed, and {skipped} case(s) were skipped"
    );
    ensure!(failed == 0, "the two binaries do not agree");
    ensure!(same > 0, "nothing was compared");
    Ok(())
}

impl RunConfig {
    /// Returns every combination of LoRA, dropout, ranks and precision. Those with an odd number of the four
    /// switched on recompute, so that each value of each is run with and without recomputation.
    fn all() -> impl Iterator<Item = Self> {
        (0..16_u8).map(|bits| Self {
            lora: bits & 8 != 0,
            dropout: bits & 4 != 0,
            ranks: if bits & 2 != 0 { 3 } else { 1 },
            bf16: bits & 1 != 0,
            recompute: bits.count_ones() % 2 == 1,
        })
    }
}

impl fmt::Display for RunConfig {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} rank(s), {}", self.ranks, if self.bf16 { "bf16" } else { "fp32" })?;
        for (is_on, name) in [(self.lora, "LoRA"), (self.dropout, "dropout"), (self.recompute, "recomputed")]
        {
            if is_on {
                write!(f, ", {name}")?;
            }
        }
        Ok(())
    }
}

struct ParityCase<'a> {
    folder: &'a Path,
    /// Holds the model with dropout, and each binary's output and token cache.
    scratch: &'a Path,
    expected: Value,
    model_type: Value,
}

impl<'a> ParityCase<'a> {
    fn new(folder: &'a Path, scratch: &'a Path) -> Result<Self> {
        copy_model_with_dropout(folder, &scratch.join("with-dropout"))?;
        let expected = read_json(&folder.join("expected.json"))?;
        let model_type = read_json(&folder.join("model/config.json"))?["model_type"].take();
        Ok(Self { folder, scratch, expected, model_type })
    }

    fn compare(&self, [old, new]: &[PathBuf; 2], config: RunConfig) -> Result<Outcome> {
        let outputs = tempfile::tempdir_in(self.scratch)?;
        let [old_out, new_out] = ["old", "new"].map(|side| outputs.path().join(side));
        let mut old_run = self.command(old, "old", config, &old_out)?;
        let mut new_run = self.command(new, "new", config, &new_out)?;
        let (old_result, new_result) = thread::scope(|scope| {
            let old_result = scope.spawn(|| output(&mut old_run));
            let new_result = output(&mut new_run);
            (old_result.join().expect("running a command does not panic"), new_result)
        });
        let refusal = format!("{}, which is not implemented", self.model_type);
        if old_result.as_ref().is_err_and(|error| error.to_string().contains(&refusal)) {
            return Ok(Outcome::UnknownFamily);
        }
        old_result?;
        new_result?;

        let checkpoint = format!("checkpoint-{RESUME_STEP}");
        let old_weights = weight_files(&old_out)?;
        if weight_files(&new_out)? != old_weights {
            return Ok(Outcome::Different("the exported weights"));
        }
        if weight_files(&new_out.join(&checkpoint))? != weight_files(&old_out.join(&checkpoint))? {
            return Ok(Outcome::Different("the checkpoint's weights or moments"));
        }

        let mut resume = self.command(new, "new", config, &old_out)?;
        output(resume.arg("--resume_from_checkpoint").arg(old_out.join(&checkpoint)))?;
        let last_start = journal_events(&old_out, "start")?.pop();
        ensure!(
            last_start.is_some_and(|start| start["resumed_from"] == RESUME_STEP),
            "the new binary did not resume from step {RESUME_STEP}"
        );
        if weight_files(&old_out)? != old_weights {
            return Ok(Outcome::Different("the weights after resuming the old checkpoint"));
        }
        Ok(Outcome::Same)
    }

    /// Returns a command that trains with the case's own flags. `side` keeps the binaries' token caches apart.
    fn command(&self, binary: &Path, side: &str, config: RunConfig, out: &Path) -> Result<Command> {
        let model =
            if config.dropout { self.scratch.join("with-dropout") } else { self.folder.join("model") };
        let mut command = Command::new(binary);
        command.env("SHARDTUNE_CACHE", self.scratch.join(side));
        command.args(["sft", "--device=cpu", &format!("--save_steps={RESUME_STEP}")]);
        command
            .arg("--model_name_or_path")
            .arg(model)
            .arg("--dataset_name")
            .arg(self.folder.join("train.jsonl"));
        command.arg("--output_dir").arg(out);
        for flags in [&self.expected["flags"], &self.expected["batch_flags"][config.ranks.to_string()]] {
            for (name, value) in flags.as_object().context("expected.json lacks its flags")? {
                command.arg(format!("--{name}={}", value.to_string().trim_matches('"')));
            }
        }
        command.args([
            format!("--num_processes={}", config.ranks),
            format!("--bf16={}", config.bf16),
            format!("--activation_checkpointing={}", config.recompute),
        ]);
        if config.lora {
            command.args(["--use_peft", "--lora_target_modules=all-linear"]);
            command.arg(if config.dropout { "--lora_dropout=0.1" } else { "--lora_dropout=0" });
        }
        Ok(command)
    }
}

fn weight_files(folder: &Path) -> Result<WeightFiles> {
    let mut files = WeightFiles::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.path().extension().is_some_and(|extension| extension == "safetensors") {
            files.insert(entry.file_name(), fs::read(entry.path())?);
        }
    }
    ensure!(!files.is_empty(), "{} holds no weights", folder.display());
    Ok(files)
}
