//! Rank 0 of a job, on a device that computes nothing and with collectives that move nothing.

use std::rc::Rc;

use anyhow::Result;
use comm::{Collectives, DryCollectives, SingleRank, Transport};
use cuda::{Card, DryGpu, DryGroup, GpuSettings};
use fsdp::{Mesh, Optimizer, ShardedParams, StepSettings};
use kernels::{Backend, Dry, Tensor};
use model::Sequence;

use super::{Choices, Workload};
use crate::distributed::capacity::Hardware;
use crate::engine::microbatch::MicroBatch;
use crate::engine::sharded_model::{ForwardPass, ShardedModel};

/// A dry run of this length takes milliseconds. Longer micro-batches are scaled from it.
pub(super) const MAX_DRY_RUN_TOKENS: usize = 1 << 17;

pub(super) struct DryRank<'a> {
    pub(super) model: ShardedModel<'a>,
    optimizer: Option<&'a dyn Optimizer>,
    /// The device's tensors are placed here.
    pub(super) memory: Rc<Dry>,
    /// The collectives place theirs here, so that they are counted apart.
    pub(super) comm_memory: Rc<Dry>,
    /// The device again, if it is a GPU.
    pub(super) gpu: Option<Rc<DryGpu>>,
}

impl Workload<'_> {
    pub(super) fn dry_rank(&self, choices: Choices) -> Result<DryRank<'_>> {
        self.dry_rank_with(choices, GpuSettings::default())
    }

    pub(super) fn dry_rank_with(&self, choices: Choices, settings: GpuSettings) -> Result<DryRank<'_>> {
        let (memory, comm_memory) = (Rc::new(Dry::default()), Rc::new(Dry::default()));
        let gpu = self.capacity.hardware.is_gpu().then(|| {
            let card = self.capacity.hardware.card().copied().unwrap_or(Card::OTHER);
            let settings = GpuSettings { tf32: self.tf32, offload: self.offload, ..settings };
            Rc::new(DryGpu::new(card, settings, Some(self.expected_sequences(choices)), memory.clone()))
        });
        let device: Rc<dyn Backend> = if let Some(gpu) = &gpu { gpu.clone() } else { memory.clone() };
        let group = |size, span| self.dry_group(gpu.as_ref(), &comm_memory, size, span);
        let mesh = Mesh {
            shards: group(self.shards(), self.shards()),
            replicas: group(self.ranks / self.shards(), self.ranks),
            reshard_after_forward: self.strategy.reshards_after_forward(),
            resident_units: choices.resident_units,
            offloaded_units: self.offloaded_units,
        };
        let states = self.optimizer.map_or(&[][..], Optimizer::states);
        let model = ShardedModel {
            decoder: self.decoder,
            objective: self.objective,
            params: ShardedParams::new(device.clone(), mesh, self.layout(), self.compute, states)?,
            runtime: self.decoder.dry_runtime(device.clone(), self.compute, self.longest_document())?,
            device,
            recomputation: choices.recomputation(),
        };
        Ok(DryRank { model, optimizer: self.optimizer, memory, comm_memory, gpu })
    }

    /// The group has `size` members, which are spread over `span` consecutive ranks.
    pub(super) fn dry_group(
        &self,
        gpu: Option<&Rc<DryGpu>>,
        buffers: &Rc<Dry>,
        size: usize,
        span: usize,
    ) -> Rc<dyn Collectives> {
        let buffers = buffers.clone();
        if size == 1 {
            return Rc::new(SingleRank(buffers));
        }
        let (Hardware::Cpu { local_ranks, .. } | Hardware::Gpu { local_ranks, .. }) = self.capacity.hardware;
        let spans_machines = !local_ranks.is_multiple_of(span);
        if let Some(gpu) = gpu.cloned() {
            return Rc::new(DryGroup { gpu, buffers, size, reduce_dtype: self.compute, spans_machines });
        }
        let transport = if spans_machines { Transport::Mpi } else { Transport::SharedMemory };
        Rc::new(DryCollectives::new(buffers, size, transport))
    }
}

impl DryRank<'_> {
    /// Returns tokens from all over the vocabulary, since a lookup's gradient costs by the rows that it reaches.
    pub(super) fn tokens(&self, count: usize) -> Vec<u32> {
        let vocab_size = self.model.decoder.spec.vocab_size();
        (0..count).map(|index| (index * vocab_size / count) as u32).collect()
    }

    /// The micro-batch has no sample, so the loss only decides which passes run.
    pub(super) fn backward(&self, forward: ForwardPass, micro_batch: &MicroBatch) -> Result<Tensor> {
        forward.backward(micro_batch, &*self.model.objective.loss(Vec::new()), 1.0)
    }

    pub(super) fn optimizer_step(&self) -> Result<()> {
        let optimizer = self.optimizer.expect("only a job that trains takes a step");
        self.model.params.squared_gradient_norm()?;
        self.model.params.optimizer_step(optimizer, StepSettings { step: 1, lr: 0.0, clip: 1.0 })
    }
}

/// Cuts `tokens` into sequences of `length`. Of each sequence's tokens, `target_share` have a target.
pub(super) fn micro_batch(
    tokens: &[u32],
    length: usize,
    target_share: f64,
    has_noise: bool,
) -> MicroBatch<'_> {
    let targets = |len: usize| {
        let count = (target_share * len as f64).ceil() as u32;
        (0..count).map(|position| (position, 0)).collect()
    };
    let dropout_key = has_noise.then_some(0);
    let sequences = tokens
        .chunks(length)
        .map(|tokens| Sequence { dropout_key, ..Sequence::new(tokens, targets(tokens.len())) });
    MicroBatch { sequences: sequences.collect(), samples: Vec::new() }
}

/// Returns a tree with as many rows as there are `tokens`, each with a target, and no document longer than `length`. Its
/// branches are so short that attention holds all the copies of keys that it may.
pub(super) fn forked_micro_batch(tokens: &[u32], length: usize) -> MicroBatch<'_> {
    let (root, branch) = (length.min(tokens.len()) / 2, (length / 16).max(1));
    let sequence = |start: usize| {
        // Only the lengths matter here, so each document reads the first of the tokens.
        let len = root + branch.min(tokens.len() - start);
        let shared = if start == root { 0 } else { root };
        Sequence {
            shared,
            ..Sequence::new(&tokens[..len], (0..len as u32).map(|position| (position, 0)).collect())
        }
    };
    MicroBatch {
        sequences: (root..tokens.len()).step_by(branch).map(sequence).collect(),
        samples: Vec::new(),
    }
}
