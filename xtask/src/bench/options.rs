//! The command line of `cargo xtask bench`, and its defaults.

use std::path::PathBuf;

use clap::ValueEnum;
use clap::builder::RangedU64ValueParser;

use super::rounds::PARTS;
use super::trainer::{Build, Trainer};
use crate::tools::{Binary, Workloads};

pub(super) const MEMORY_PARTS: [&str; 5] = ["plan", "growth", "cap", "large", "qlora"];

#[derive(clap::Args)]
pub(crate) struct BenchOptions {
    /// Only FSDP2 as the peer, on SmolLM2, for speed only; other options still apply
    #[arg(long)]
    quick: bool,
    /// Models to train [default: smollm2-135m, and opt-350m on full and ragged rows]
    #[arg(long, value_delimiter = ',')]
    models: Vec<Model>,
    #[arg(long, value_delimiter = ',', default_value = "full")]
    data: Vec<Data>,
    /// Run DPO on ragged pairs against TRL's DPOTrainer, by default on SmolLM2. The reference pass counts
    #[arg(long, conflicts_with_all = ["data", "quick"])]
    pub(super) dpo: bool,
    #[arg(long, value_delimiter = ',', default_value = "bf16")]
    pub(super) precision: Vec<Precision>,
    /// PyTorch trainers to time, each eager and compiled. With no value, shardtune runs alone
    /// [default: trl,torch,fsdp2; on tools and with --dpo: trl; on shared rows: none]
    #[arg(long, value_delimiter = ',', num_args = 0..)]
    peers: Option<Vec<Peer>>,
    /// Leave out the peers' compiled forms, for a model that does not compile
    #[arg(long)]
    eager: bool,
    /// Also time shardtune with --share_prefixes false, as on shared rows
    #[arg(long)]
    unshared: bool,
    /// Another build of shardtune, to measure in turns with this one
    #[arg(long, value_name = "BINARY")]
    pub(super) baseline: Option<PathBuf>,
    /// Ranks of shardtune and of FSDP2. Further counts are run by shardtune alone
    #[arg(long, value_delimiter = ',', default_value = "2")]
    pub(super) ranks: Vec<usize>,
    /// Rows in a step, over all ranks [default: 4; shared: 8; tools: 16; long or with --baseline: 2]
    #[arg(long)]
    batch: Option<usize>,
    /// Rows that a peer's rank computes at once. If a step has more, the peer is timed by micro-batch
    /// [default: all; tools: 1]
    #[arg(long, value_name = "ROWS", value_parser = positive())]
    peer_batch: Option<usize>,
    /// Tokens to which a row is truncated [default and most: 512; tools and long: 4096]
    #[arg(long, value_parser = clap::value_parser!(u16).range(2..))]
    max_length: Option<u16>,
    /// Steps that are not timed
    #[arg(long, default_value_t = 1, value_parser = positive())]
    pub(super) warmup: usize,
    #[command(flatten)]
    pub(super) schedule: Schedule,
    /// Leave out the extra runs that measure memory and the cost of reporting
    #[arg(long)]
    speed_only: bool,
    /// Measure only what saving and resuming cost, on the first of --ranks
    #[arg(long, group = "other_cost")]
    pub(super) checkpoints: bool,
    /// Hold both sides to AVX2
    #[arg(long)]
    pub(super) avx2: bool,
    /// Let the peers widen their bf16 products to fp32, as shardtune does on a CPU with no bf16 instructions
    #[arg(long)]
    pub(super) widen: bool,
    /// Time the preparation of this many chats against TRL's, in place of training
    #[arg(long, group = "other_cost", value_name = "CHATS", num_args = 0..=1, default_missing_value = "100000")]
    pub(super) preparation: Option<usize>,
    /// Measure what `sync` and `report` cost on long journals, in place of training
    #[arg(long, group = "other_cost")]
    pub(super) journals: bool,
    /// Time `shardtune generate`, in place of training
    #[arg(long, group = "other_cost")]
    pub(super) generation: bool,
    /// Train rank-16 adapters on all linear layers; the peer is PEFT in the bare loop
    #[arg(long)]
    pub(super) lora: bool,
    /// The same over a 4-bit base, also against shardtune's own LoRA; the peer is PEFT with bitsandbytes
    #[arg(long, conflicts_with = "lora")]
    pub(super) qlora: bool,
    /// Measure memory against the plan, in place of speed [default: all parts]
    #[arg(long, group = "other_cost", value_name = "PARTS", value_delimiter = ',', num_args = 0.., value_parser = MEMORY_PARTS)]
    pub(super) memory: Option<Vec<String>>,
    #[command(flatten)]
    pub(super) binary: Binary,
    #[command(flatten)]
    pub(super) workloads: Workloads,
    /// More flags for shardtune
    #[arg(last = true)]
    pub(super) flags: Vec<String>,
}

/// How each comparison of two trainers is timed.
#[derive(clap::Args)]
pub(super) struct Schedule {
    /// Go on until the ratio's spread is under this
    #[arg(long, value_name = "PERCENT", default_value_t = 10.0)]
    pub spread: f64,
    /// Go on for at least this many rounds. With --checkpoints: the runs that save
    #[arg(long, default_value_t = PARTS, value_parser = positive())]
    pub rounds: usize,
    /// End a comparison this long after its warm-up, whatever its spread, once it has a round
    #[arg(long, default_value_t = 10.0)]
    pub minutes: f64,
    /// The length of a turn. A peer that is timed by whole steps gets twice this
    #[arg(long, value_name = "SECONDS", default_value_t = 1.0, value_parser = turn_seconds)]
    pub turn: f64,
    /// Alternate whole runs in place of turns, as happens anyway when memory runs short
    #[arg(long)]
    pub apart: bool,
}

fn positive() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..)
}

fn turn_seconds(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|seconds| (0.05..=60.0).contains(seconds)).ok_or("it must be from 0.05 to 60")
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Model {
    #[value(name = "smollm2-135m", alias = "smollm2")]
    Smollm2,
    #[value(name = "opt-350m", alias = "opt")]
    Opt,
    #[value(name = "gemma-3-270m", alias = "gemma3")]
    Gemma3,
    /// With 8 of its 24 layers
    #[value(name = "qwen3.5-0.8b", alias = "qwen3.5")]
    Qwen35,
    /// Qwen3's mixture of experts at half its width, with 64 experts of which 8 are active
    #[value(name = "moe-64x8", alias = "moe")]
    Moe,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Data {
    /// Every row has --max-length tokens, so nobody pads
    Full,
    /// Rows of about 30 to 500 tokens
    Ragged,
    /// Full rows of 4,096 tokens
    Long,
    /// Rows of 480 tokens, of which each eight have a prompt of 384 in common
    Shared,
    /// Chats that call tools, with 1,000 tokens in common and about 150 of their own
    Tools,
    /// Preference pairs, which `--dpo` chooses.
    #[value(skip)]
    Pairs,
}

impl Data {
    /// Returns the name of its file among the workloads.
    pub(super) fn file(self) -> &'static str {
        match self {
            Self::Full => "full.jsonl",
            Self::Ragged => "ragged.jsonl",
            Self::Long => "long.jsonl",
            Self::Shared => "shared.jsonl",
            Self::Tools => "tools.jsonl",
            Self::Pairs => "pairs.jsonl",
        }
    }

    pub(super) fn title(self) -> &'static str {
        match self {
            Self::Full => "full rows",
            Self::Ragged => "ragged rows",
            Self::Long => "long rows",
            Self::Shared => "rows with a shared prompt",
            Self::Tools => "tool-calling chats",
            Self::Pairs => "DPO on ragged pairs",
        }
    }

    /// Returns the greatest --max-length. Beyond it, full rows would not be full.
    pub(super) fn longest(self) -> u16 {
        if matches!(self, Self::Long | Self::Tools) { 4096 } else { 512 }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Precision {
    Bf16,
    Fp32,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Peer {
    /// TRL's trainer in one process
    Trl,
    /// With activation checkpointing, as TRL has it by default
    TrlCheckpointing,
    /// For --dpo: with --precompute_ref_log_probs
    TrlPrecomputed,
    /// For --dpo: both of those
    TrlPrecomputedCheckpointing,
    /// A bare PyTorch loop in one process
    Torch,
    /// The bare loop under FSDP2
    Fsdp2,
}

impl Peer {
    pub(super) fn is_trl(self) -> bool {
        self.recomputes() || matches!(self, Self::Trl | Self::TrlPrecomputed)
    }

    pub(super) fn recomputes(self) -> bool {
        matches!(self, Self::TrlCheckpointing | Self::TrlPrecomputedCheckpointing)
    }

    pub(super) fn precomputes(self) -> bool {
        matches!(self, Self::TrlPrecomputed | Self::TrlPrecomputedCheckpointing)
    }
}

/// Returns a value as the command line spells it.
pub(super) fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

impl BenchOptions {
    pub(super) fn batch(&self, data: Data) -> usize {
        self.batch.unwrap_or(match data {
            Data::Shared => 8,
            Data::Tools => 16,
            Data::Long => 2,
            _ if self.baseline.is_some() => 2,
            _ => 4,
        })
    }

    pub(super) fn peer_batch(&self, data: Data) -> Option<usize> {
        self.peer_batch.or((data == Data::Tools).then_some(1))
    }

    pub(super) fn max_length(&self, data: Data) -> u16 {
        self.max_length.unwrap_or(data.longest())
    }

    pub(super) fn measures_training(&self) -> bool {
        let other_cost = self.journals || self.checkpoints || self.generation;
        self.preparation.is_none() && self.memory.is_none() && !other_cost
    }

    pub(super) fn measures_costs(&self) -> bool {
        !self.speed_only && !self.quick
    }

    pub(super) fn models(&self, data: Data) -> Vec<String> {
        let only_smollm2 = self.quick || !matches!(data, Data::Full | Data::Ragged);
        let models: &[Model] = match (self.models.is_empty(), only_smollm2) {
            (false, _) => &self.models,
            (true, true) => &[Model::Smollm2],
            (true, false) => &[Model::Smollm2, Model::Opt],
        };
        models.iter().copied().map(name).collect()
    }

    pub(super) fn data(&self) -> &[Data] {
        if self.dpo { &[Data::Pairs] } else { &self.data }
    }

    /// Returns the trainers of one table. The others are compared with the first.
    pub(super) fn trainers(&self, data: Data) -> Vec<Trainer> {
        let mut trainers = Vec::new();
        for &ranks in &self.ranks {
            trainers.push(Trainer::Shardtune { build: Build::Current, ranks });
            if self.qlora {
                trainers.push(Trainer::Shardtune { build: Build::Unquantized, ranks });
            }
            if self.unshared || data == Data::Shared {
                trainers.push(Trainer::Shardtune { build: Build::Unshared, ranks });
            }
            if self.baseline.is_some() {
                trainers.push(Trainer::Shardtune { build: Build::Baseline, ranks });
            }
        }
        for &peer in self.peers(data) {
            let ranks = if peer == Peer::Fsdp2 { self.ranks[0] } else { 1 };
            trainers.push(Trainer::Peer { peer, compiled: false, ranks });
            if !self.eager {
                trainers.push(Trainer::Peer { peer, compiled: true, ranks });
            }
        }
        trainers
    }

    pub(super) fn peers(&self, data: Data) -> &[Peer] {
        match &self.peers {
            Some(peers) => peers,
            None if self.baseline.is_some() || data == Data::Shared => &[],
            None if self.dpo || data == Data::Tools => &[Peer::Trl],
            None if self.lora || self.qlora => &[Peer::Torch],
            None if self.quick => &[Peer::Fsdp2],
            None => &[Peer::Trl, Peer::Torch, Peer::Fsdp2],
        }
    }
}
