//! The benchmark. Machines differ and drift, so the trainers take turns, and what counts is their ratio.

mod checkpoints;
mod limit;
mod table;
mod trainer;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::tools::{self, Binary, Python, Workloads};
use table::Row;
use trainer::{Bench, Trainer};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// One short round against eager FSDP2 on SmolLM2, for speed only; other options still apply
    #[arg(long)]
    quick: bool,
    /// [default: both]
    #[arg(long, value_delimiter = ',')]
    models: Vec<Model>,
    #[arg(long, value_delimiter = ',', default_value = "full")]
    data: Vec<Data>,
    #[arg(long, value_delimiter = ',', default_value = "bf16")]
    precision: Vec<Precision>,
    /// With no value, shardtune runs alone [default: all]
    #[arg(long, value_delimiter = ',', num_args = 0..)]
    peers: Option<Vec<Peer>>,
    /// Ranks of shardtune and of FSDP2. Further counts are run by shardtune alone
    #[arg(long, value_delimiter = ',', default_value = "2")]
    ranks: Vec<usize>,
    /// Rows in a step, over all ranks
    #[arg(long, default_value_t = 4)]
    batch: usize,
    /// Steps of each run, the warm-up included [default: 5; quick: 3]
    #[arg(long)]
    steps: Option<usize>,
    /// Steps that are not timed [default: 2; quick: 1]
    #[arg(long)]
    warmup: Option<usize>,
    /// Turns that each trainer gets [default: 3; quick: 1]
    #[arg(long)]
    rounds: Option<usize>,
    /// Leave out the extra runs that measure memory and the cost of reporting
    #[arg(long)]
    speed_only: bool,
    /// Measure only what saving and resuming cost, on the first of --ranks
    #[arg(long)]
    checkpoints: bool,
    /// Hold both sides to AVX2
    #[arg(long)]
    avx2: bool,
    /// Time the preparation of this many chats against TRL's, in place of training
    #[arg(long, value_name = "CHATS", num_args = 0..=1, default_missing_value = "100000")]
    preparation: Option<usize>,
    /// Measure what `sync` and `report` cost on long journals, in place of training
    #[arg(long)]
    journals: bool,
    /// Train rank-16 adapters on all linear layers; the peer is PEFT in the bare loop
    #[arg(long)]
    lora: bool,
    /// Measure memory against the plan, in place of speed [default: all parts]
    #[arg(long, value_name = "PARTS", value_delimiter = ',', num_args = 0.., value_parser = MEMORY_PARTS)]
    memory: Option<Vec<String>>,
    #[command(flatten)]
    binary: Binary,
    #[command(flatten)]
    workloads: Workloads,
    /// More flags for shardtune
    #[arg(last = true)]
    flags: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Model {
    #[value(name = "smollm2-135m", alias = "smollm2")]
    Smollm2,
    #[value(name = "opt-350m", alias = "opt")]
    Opt,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Data {
    /// Every row has 512 tokens, so nobody pads
    Full,
    /// Rows of about 30 to 500 tokens
    Ragged,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Precision {
    Bf16,
    Fp32,
}

#[derive(Clone, Copy, ValueEnum)]
enum Peer {
    /// TRL's SFTTrainer in one process
    Trl,
    /// A bare PyTorch loop in one process
    Torch,
    TorchCompiled,
    /// The bare loop under FSDP2
    Fsdp2,
    Fsdp2Compiled,
}

const MAX_LENGTH: usize = 512;
const MEMORY_PARTS: [&str; 4] = ["plan", "growth", "cap", "large"];

/// What every trainer of one table is asked to do.
struct Job {
    model: PathBuf,
    data: PathBuf,
    precision: Precision,
    batch: usize,
    steps: usize,
    warmup: usize,
}

fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let chosen =
        |given: Option<usize>, full, quick| given.unwrap_or(if options.quick { quick } else { full });
    let (steps, warmup, rounds) =
        (chosen(options.steps, 5, 3), chosen(options.warmup, 2, 1), chosen(options.rounds, 3, 1));
    let batch = options.batch;
    ensure!(warmup < steps && rounds > 0, "no step would be timed: see --steps, --warmup and --rounds");
    for &ranks in &options.ranks {
        ensure!(
            batch > 0 && batch.is_multiple_of(ranks),
            "--batch {batch} cannot be shared by {ranks} ranks"
        );
    }
    let (python, binary) = (Python::pinned()?, options.binary.built()?);
    if let Some(chats) = options.preparation {
        let mut script = python.module("bench.preparation");
        return tools::run(script.args(["--chats", &chats.to_string()]).env("SHARDTUNE_BIN", binary));
    }
    if options.journals {
        return tools::run(python.module("bench.journals").env("SHARDTUNE_BIN", binary));
    }
    let workloads = options.workloads.made(&python)?;
    if options.checkpoints {
        checkpoints::run_many(&binary, options.ranks[0])?;
        return checkpoints::run(&binary, &workloads, (options.ranks[0], rounds), &options.flags);
    }
    if let Some(parts) = &options.memory {
        let mut script = python.module("bench.memory");
        script.arg(workloads).args(
            MEMORY_PARTS.iter().filter(|&part| parts.is_empty() || parts.iter().any(|given| given == part)),
        );
        script.arg("--models").args(options.models().iter().map(|&model| name(model)));
        return tools::run(script.env("SHARDTUNE_BIN", binary));
    }
    let bench =
        Bench { python, binary, flags: options.flags.clone(), avx2: options.avx2, lora: options.lora };

    for &precision in &options.precision {
        let peak = limit::peak_flops(precision).filter(|_| !options.avx2 && !options.lora);
        for &model in options.models() {
            for &data in &options.data {
                let lora = if options.lora { ", LoRA" } else { "" };
                let title = format!("{}, {} rows, {}{lora}", name(model), name(data), name(precision));
                let (model, file) = (workloads.join(name(model)), workloads.join(name(data) + ".jsonl"));
                let limit = match peak.filter(|_| data == Data::Full) {
                    Some(peak) => Some(limit::Limit::new(peak, &model)?),
                    None => None,
                };
                let job = Job { model, data: file, precision, batch, steps, warmup };
                let rows = measure(&bench, &job, options, rounds)?;
                println!("\n### {title}: {batch} rows a step, steps {} to {steps}, {rounds} x\n", warmup + 1);
                print!("{}", table::render(&rows, limit));
                if options.measures_costs() {
                    let share = 100.0 * bench.reporter_share(options.ranks[0], &job)?;
                    println!("Reporting each step to W&B takes {share:.2}% of the ranks' CPU time.");
                }
            }
        }
    }
    Ok(())
}

fn measure(bench: &Bench, job: &Job, options: &Options, rounds: usize) -> Result<Vec<Row>> {
    let mut rows: Vec<_> = options.trainers().map(Row::new).collect();
    for round in 1..=rounds {
        for row in &mut rows {
            let timing = bench.time(row.trainer, job)?;
            eprintln!("round {round}: {}: {:.1} tokens/s", row.trainer, timing.tokens_per_second);
            row.timings.push(timing);
        }
    }
    if options.measures_costs() {
        for row in &mut rows {
            row.peak_megabytes = Some(bench.peak_megabytes(row.trainer, job)?);
        }
    }
    Ok(rows)
}

impl Options {
    fn measures_costs(&self) -> bool {
        !self.speed_only && !self.quick
    }

    fn models(&self) -> &[Model] {
        match (self.models.is_empty(), self.quick) {
            (false, _) => &self.models,
            (true, true) => &[Model::Smollm2],
            (true, false) => Model::value_variants(),
        }
    }

    /// The first is the one that the others are compared with.
    fn trainers(&self) -> impl Iterator<Item = Trainer> {
        let default = match (self.lora, self.quick) {
            (true, _) => &[Peer::Torch],
            (false, true) => &[Peer::Fsdp2],
            (false, false) => Peer::value_variants(),
        };
        let peers = self.peers.as_deref().unwrap_or(default).iter().map(|&peer| match peer {
            Peer::Fsdp2 | Peer::Fsdp2Compiled => Trainer::Peer { peer, ranks: self.ranks[0] },
            _ => Trainer::Peer { peer, ranks: 1 },
        });
        self.ranks.iter().map(|&ranks| Trainer::Shardtune { ranks }).chain(peers)
    }
}
