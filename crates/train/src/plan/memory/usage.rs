//! The memory that one rank needs, by kind, from the model's config and the data's lengths.

use std::fmt;

use anyhow::Result;
use config::options::Strategy;
use data::Statistics;
use fsdp::{Layout, ParamInfo};
use kernels::Dtype;
use model::{Decoder, Footprint, Parameter};
use serde::Serialize;

use super::{Capacity, Hardware, size};

/// A rank's heap and stacks, and its buffers for loading and saving.
const RANK_BYTES: usize = 6 << 20;
/// A thread's packed operands.
const THREAD_BYTES: usize = 8 << 20;
/// The program's code, the launcher and the reporter, once on a machine.
const MACHINE_BYTES: usize = 32 << 20;
/// The tokenizer, which the first rank keeps for the export.
const BYTES_PER_VOCABULARY_ENTRY: usize = 800;
/// CUDA's context, and what cuBLASLt, cuDNN and NCCL hold.
const GPU_RUNTIME_BYTES: usize = 3 << 29;
/// Longer micro-batches are scaled from one of this length, which is rehearsed in milliseconds.
const MOST_REHEARSED_TOKENS: usize = 1 << 17;

/// All that decides a job's memory.
#[derive(Clone, Copy)]
pub(crate) struct Workload<'a> {
    pub(crate) decoder: &'a Decoder,
    pub(crate) compute: Dtype,
    pub(crate) strategy: Strategy,
    pub(crate) ranks: usize,
    /// The ranks in a group, if the strategy is a hybrid.
    pub(crate) hybrid_shards: usize,
    pub(crate) capacity: Capacity,
    /// Whether master weights and moments lie in host memory, beside a GPU.
    pub(crate) offload: bool,
    pub(crate) train: Tokens,
    pub(crate) eval: Option<Tokens>,
    /// What the user has fixed.
    pub(crate) micro_batch_tokens: Option<usize>,
    pub(crate) recompute: Option<bool>,
}

/// Bounds on what a rank is dealt. A document's last token predicts nothing, and is not computed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tokens {
    pub(super) longest: usize,
    pub(super) in_all: usize,
    /// Whether every document is the longest.
    pub(super) uniform: bool,
}

/// Bytes on one rank. Pages that ranks share are divided among them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub(crate) struct Usage {
    /// Master weights, and their copy in the compute type; frozen weights have only the copy.
    pub(crate) weights: usize,
    pub(crate) gradients: usize,
    pub(crate) moments: usize,
    /// Whole units on their way: gathered weights, and gradients that are not yet reduced.
    pub(crate) gathered_units: usize,
    pub(crate) activations: usize,
    /// Temporaries, and the program itself.
    pub(crate) workspace: usize,
    /// In host memory beside a GPU, and so no part of the total.
    pub(crate) offloaded: usize,
}

impl Tokens {
    /// For `rows` at a time, over `ranks`.
    pub(crate) fn new(data: &Statistics, rows: usize, ranks: usize) -> Self {
        let longest = data.longest_document.saturating_sub(1).max(1);
        let several_in_a_row = data.longest_document < data.longest_row;
        let uniform = !several_in_a_row && data.targets == (data.rows * longest) as u64;
        // The documents of packed rows are dealt singly, and one more may land on a rank.
        let is_packed = several_in_a_row || data.rows + data.rows_dropped != data.rows_read;
        let spill = if is_packed && !uniform { longest } else { 0 };
        let in_all = rows.min(data.rows).div_ceil(ranks) * data.longest_row.saturating_sub(1) + spill;
        Self { longest, in_all: in_all.min(data.tokens as usize).max(longest), uniform }
    }

    /// The most in one micro-batch. A document that is over the budget runs alone.
    fn within(self, budget: usize) -> usize {
        let most = budget.clamp(self.longest, self.in_all);
        if self.uniform { most - most % self.longest } else { most }
    }
}

impl Workload<'_> {
    pub(crate) fn layout(&self) -> Layout {
        let spec = |p: &Parameter| ParamInfo {
            unit: p.unit,
            len: p.elements(),
            trainable: p.trainable,
            decays: p.decays(),
        };
        let specs: Vec<ParamInfo> = self.decoder.parameters.iter().map(spec).collect();
        Layout::new(&specs, self.decoder.units(), self.decoder.tied_parameter().is_some(), self.shards())
    }

    fn shards(&self) -> usize {
        self.strategy.shards(self.ranks, self.hybrid_shards)
    }

    /// The longest document that is computed, in training or in evaluation.
    pub(super) fn longest(&self) -> usize {
        self.eval.map_or(0, |eval| eval.longest).max(self.train.longest)
    }

    pub(super) fn usage(&self, budget: usize, recomputed_blocks: usize) -> Result<Usage> {
        let layout = self.layout();
        let (trainable, frozen) = (layout.shard_len(true), layout.shard_len(false));
        // In fp32, the weights that are gathered are the master weights.
        let master = if self.compute == Dtype::F32 { 0 } else { 4 * trainable };
        let moments = 8 * trainable;
        let offloads = self.offload && self.capacity.hardware == Hardware::Gpu;
        let on_device = |bytes| if offloads { 0 } else { bytes };

        let training = self.footprint(self.train.within(budget), Some(recomputed_blocks))?;
        let evaluation = self.eval.map(|eval| self.footprint(eval.within(budget), None)).transpose()?;
        let evaluation = evaluation.map_or(0, |footprint| footprint.activations + footprint.workspace);
        let temporaries = training.workspace.max(evaluation.saturating_sub(training.activations));
        Ok(Usage {
            weights: (trainable + frozen) * self.compute.bytes() + on_device(master),
            gradients: 4 * trainable,
            moments: on_device(moments),
            gathered_units: self.gathered_bytes(&layout),
            activations: training.activations,
            workspace: temporaries
                + self.decoder.spec.rotary_bytes(self.longest())
                + self.attention_scratch_bytes(budget)
                + self.program_bytes(),
            offloaded: if offloads { 4 * trainable + moments } else { 0 },
        })
    }

    fn footprint(&self, tokens: usize, recomputed: Option<usize>) -> Result<Footprint> {
        let rehearsed = tokens.min(MOST_REHEARSED_TOKENS);
        let Footprint { activations, workspace } =
            self.decoder.footprint(self.compute, rehearsed, recomputed)?;
        let scaled = |bytes: usize| (bytes as f64 * (tokens as f64 / rehearsed as f64)).min(2e18) as usize;
        Ok(Footprint { activations: scaled(activations), workspace: scaled(workspace) })
    }

    fn gathered_bytes(&self, layout: &Layout) -> usize {
        if self.shards() == 1 {
            return 0;
        }
        let units = 0..self.decoder.units();
        let trainable: Vec<usize> = units.clone().map(|unit| layout.unit_len(unit, true)).collect();
        if matches!(self.capacity.hardware, Hardware::Cpu { local_ranks, .. } if local_ranks.is_multiple_of(self.shards()))
        {
            // In shared memory a gather copies nothing. Buffers for gradients are kept by length, and neighbours need one each.
            let mut lengths = trainable.clone();
            lengths.sort_unstable();
            lengths.dedup();
            let buffers = |len: usize| 1 + usize::from(trainable.windows(2).any(|pair| pair == [len, len]));
            return lengths.into_iter().map(|len| 4 * len * buffers(len)).sum();
        }
        // Two neighbours are in flight at once, and a tied embedding throughout.
        let in_flight = |lengths: &[usize]| {
            let tied = usize::from(self.decoder.tied_parameter().is_some());
            let neighbours = lengths[tied..].windows(2).map(|pair| pair[0] + pair[1]).max();
            tied * lengths[0] + neighbours.unwrap_or(0)
        };
        let whole: Vec<usize> = units.map(|unit| trainable[unit] + layout.unit_len(unit, false)).collect();
        let weights =
            if self.strategy.reshards_after_forward() { in_flight(&whole) } else { whole.iter().sum() };
        // Gradients are made in fp32, and NCCL sends them in the compute type. MPI receives them into a second buffer.
        let travelling = match (self.capacity.hardware, self.compute) {
            (Hardware::Gpu, Dtype::F32) => 0,
            (Hardware::Gpu, compute) => compute.bytes(),
            (Hardware::Cpu { .. }, _) => 4,
        };
        weights * self.compute.bytes() + in_flight(&trainable) * (4 + travelling)
    }

    /// On the CPU it is a few rows, and within the allowance for a thread.
    fn attention_scratch_bytes(&self, budget: usize) -> usize {
        let (heads, head_dim) = self.decoder.spec.query_heads();
        match self.capacity.hardware {
            Hardware::Gpu => {
                cuda::attention_scratch_bytes(self.train.within(budget), self.longest(), heads * head_dim)
            }
            Hardware::Cpu { .. } => 0,
        }
    }

    fn program_bytes(&self) -> usize {
        let Hardware::Cpu { local_ranks, threads } = self.capacity.hardware else { return GPU_RUNTIME_BYTES };
        let once = MACHINE_BYTES + BYTES_PER_VOCABULARY_ENTRY * self.decoder.spec.vocab_size();
        RANK_BYTES + threads * THREAD_BYTES + once / local_ranks
    }
}

impl Usage {
    fn by_kind(&self) -> [(&'static str, usize); 6] {
        [
            ("weights", self.weights),
            ("gradients", self.gradients),
            ("moments", self.moments),
            ("gathered units", self.gathered_units),
            ("activations", self.activations),
            ("workspace", self.workspace),
        ]
    }

    /// On a GPU: all but what NVIDIA's libraries take for themselves.
    pub(crate) fn gpu_tensors(&self) -> usize {
        self.total().saturating_sub(GPU_RUNTIME_BYTES)
    }

    pub(crate) fn total(&self) -> usize {
        self.by_kind().iter().map(|(_, bytes)| bytes).sum()
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let kinds = self.by_kind().into_iter().chain([("offloaded to the host", self.offloaded)]);
        let present =
            kinds.filter(|&(_, bytes)| bytes > 0).map(|(kind, bytes)| format!("{kind} {}", size(bytes)));
        let lines: Vec<_> = present.collect::<Vec<_>>().chunks(3).map(|kinds| kinds.join(", ")).collect();
        f.write_str(&lines.join("\n"))
    }
}
