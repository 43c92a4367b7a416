//! The command line of `cargo xtask bench`, and its defaults.

use std::path::PathBuf;

use clap::ValueEnum;

use super::trainer::{Build, Trainer};
use crate::tools::{Binary, Workloads};

pub(super) const MEMORY_PARTS: [&str; 5] = ["plan", "growth", "cap", "large", "qlora"];

#[derive(clap::Args)]
pub(crate) struct BenchOptions {
    /// One short round against eager FSDP2 on SmolLM2, for speed only; other options still apply
    #[arg(long)]
    quick: bool,
    /// Models to train [default: smollm2-135m,opt-350m]
    #[arg(long, value_delimiter = ',')]
    models: Vec<Model>,
    #[arg(long, value_delimiter = ',', default_value = "full")]
    data: Vec<Data>,
    /// Run DPO on ragged pairs against TRL's DPOTrainer, by default on SmolLM2. The reference pass counts
    #[arg(long, conflicts_with_all = ["data", "quick"])]
    pub(super) dpo: bool,
    #[arg(long, value_delimiter = ',', default_value = "bf16")]
    pub(super) precision: Vec<Precision>,
    /// PyTorch trainers to time. With no value, shardtune runs alone [default: trl and the bare loops; with --dpo: trl]
    #[arg(long, value_delimiter = ',', num_args = 0..)]
    peers: Option<Vec<Peer>>,
    /// Another build of shardtune, to measure in turns with this one
    #[arg(long, value_name = "BINARY")]
    pub(super) baseline: Option<PathBuf>,
    /// Ranks of shardtune and of FSDP2. Further counts are run by shardtune alone
    #[arg(long, value_delimiter = ',', default_value = "2")]
    pub(super) ranks: Vec<usize>,
    /// Rows in a step, over all ranks [default: 4; with --baseline: 2]
    #[arg(long)]
    batch: Option<usize>,
    /// Tokens to which a row is truncated
    #[arg(long, default_value_t = 512, value_parser = clap::value_parser!(u16).range(2..=512))]
    pub(super) max_length: u16,
    /// Steps of each run, the warm-up included [default: 5; with --quick, --baseline or --dpo: 3]
    #[arg(long)]
    steps: Option<usize>,
    /// Steps that are not timed [default: 2; with --quick, --baseline or --dpo: 1]
    #[arg(long)]
    warmup: Option<usize>,
    /// Turns that each trainer gets [default: 3; with --quick: 1]
    #[arg(long)]
    rounds: Option<usize>,
    /// Leave out the extra runs that measure memory and the cost of reporting
    #[arg(long)]
    speed_only: bool,
    /// Measure only what saving and resuming cost, on the first of --ranks
    #[arg(long)]
    pub(super) checkpoints: bool,
    /// Hold both sides to AVX2
    #[arg(long)]
    pub(super) avx2: bool,
    /// Let the peers widen their bf16 products to fp32, as shardtune does on a CPU with no bf16 instructions
    #[arg(long)]
    pub(super) widen: bool,
    /// Time the preparation of this many chats against TRL's, in place of training
    #[arg(long, value_name = "CHATS", num_args = 0..=1, default_missing_value = "100000")]
    pub(super) preparation: Option<usize>,
    /// Measure what `sync` and `report` cost on long journals, in place of training
    #[arg(long)]
    pub(super) journals: bool,
    /// Train rank-16 adapters on all linear layers; the peer is PEFT in the bare loop
    #[arg(long)]
    pub(super) lora: bool,
    /// The same over a 4-bit base, also against shardtune's own LoRA; the peer is PEFT with bitsandbytes
    #[arg(long, conflicts_with = "lora")]
    pub(super) qlora: bool,
    /// Measure memory against the plan, in place of speed [default: all parts]
    #[arg(long, value_name = "PARTS", value_delimiter = ',', num_args = 0.., value_parser = MEMORY_PARTS)]
    pub(super) memory: Option<Vec<String>>,
    #[command(flatten)]
    pub(super) binary: Binary,
    #[command(flatten)]
    pub(super) workloads: Workloads,
    /// More flags for shardtune
    #[arg(last = true)]
    pub(super) flags: Vec<String>,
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
            Self::Pairs => "pairs.jsonl",
        }
    }

    pub(super) fn title(self) -> &'static str {
        match self {
            Self::Full => "full rows",
            Self::Ragged => "ragged rows",
            Self::Pairs => "DPO on ragged pairs",
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Precision {
    Bf16,
    Fp32,
}

#[derive(Clone, Copy, ValueEnum)]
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
    TorchCompiled,
    /// The bare loop under FSDP2
    Fsdp2,
    Fsdp2Compiled,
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
    /// Runs are short in a comparison of two builds too, so that it has time for several rounds.
    /// A step of TRL's DPO takes as long as several of its SFT.
    fn has_short_runs(&self) -> bool {
        self.quick || self.baseline.is_some() || self.dpo
    }

    pub(super) fn steps(&self) -> usize {
        self.steps.unwrap_or(if self.has_short_runs() { 3 } else { 5 })
    }

    pub(super) fn warmup(&self) -> usize {
        self.warmup.unwrap_or(if self.has_short_runs() { 1 } else { 2 })
    }

    pub(super) fn rounds(&self) -> usize {
        self.rounds.unwrap_or(if self.quick { 1 } else { 3 })
    }

    pub(super) fn batch(&self) -> usize {
        self.batch.unwrap_or(if self.baseline.is_some() { 2 } else { 4 })
    }

    pub(super) fn measures_training(&self) -> bool {
        self.preparation.is_none() && !self.journals && !self.checkpoints && self.memory.is_none()
    }

    pub(super) fn measures_costs(&self) -> bool {
        !self.speed_only && !self.quick
    }

    pub(super) fn models(&self) -> Vec<String> {
        let models: &[Model] = match (self.models.is_empty(), self.quick || self.dpo) {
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
    pub(super) fn trainers(&self) -> Vec<Trainer> {
        let mut trainers = Vec::new();
        for &ranks in &self.ranks {
            trainers.push(Trainer::Shardtune { build: Build::Current, ranks });
            if self.qlora {
                trainers.push(Trainer::Shardtune { build: Build::Unquantized, ranks });
            }
            if self.baseline.is_some() {
                trainers.push(Trainer::Shardtune { build: Build::Baseline, ranks });
            }
        }
        for &peer in self.peers() {
            let is_sharded = matches!(peer, Peer::Fsdp2 | Peer::Fsdp2Compiled);
            trainers.push(Trainer::Peer { peer, ranks: if is_sharded { self.ranks[0] } else { 1 } });
        }
        trainers
    }

    pub(super) fn peers(&self) -> &[Peer] {
        match &self.peers {
            Some(peers) => peers,
            None if self.baseline.is_some() => &[],
            None if self.dpo => &[Peer::Trl],
            None if self.lora || self.qlora => &[Peer::Torch],
            None if self.quick => &[Peer::Fsdp2],
            None => &[Peer::Trl, Peer::Torch, Peer::TorchCompiled, Peer::Fsdp2, Peer::Fsdp2Compiled],
        }
    }
}
