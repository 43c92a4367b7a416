//! Measures a rank's memory by running the real engine on a device that only allocates, with collectives that move
//! nothing. So the figures follow the layers, the objective, the optimizer and FSDP as they change, and include the
//! gaps that the allocator leaves. Only what lies outside our allocator is a constant.

use std::rc::Rc;

use anyhow::Result;
use comm::{Collectives, DryCollectives, SingleRank, Transport};
use fsdp::{Mesh, Optimizer, Purpose, ShardedParams, StepSettings};
use kernels::{Backend, Dry};
use model::Sequence;

use super::usage::GPU_RUNTIME_BYTES;
use super::{Usage, Workload};
use crate::distributed::capacity::Hardware;
use crate::engine::microbatch::MicroBatch;
use crate::engine::sharded_model::ShardedModel;

/// A rank's heap and stacks, and its buffers for loading and saving.
const RANK_BYTES: usize = 6 << 20;
/// A thread's packed GEMM operands, and its scratch for attention.
const THREAD_BYTES: usize = 8 << 20;
/// The program's code, the launcher and the reporter, once on a machine.
const MACHINE_BYTES: usize = 32 << 20;
/// The tokenizer, which rank 0 keeps for the export.
const BYTES_PER_VOCABULARY_ENTRY: usize = 800;
/// A dry run of this length takes milliseconds. Longer micro-batches are scaled from it.
const MAX_DRY_RUN_TOKENS: usize = 1 << 17;

/// The bytes that one micro-batch takes on the device.
struct Footprint {
    /// What the forward pass keeps for the backward pass.
    activations: usize,
    /// The peak, activations included.
    peak: usize,
}

struct DryRank<'a> {
    model: ShardedModel<'a>,
    optimizer: &'a dyn Optimizer,
    device: Rc<Dry>,
    /// The collectives allocate on a device of their own, so that their buffers are counted apart.
    comm_device: Rc<Dry>,
}

impl Workload<'_> {
    pub(super) fn usage(&self, budget: usize, recomputed_blocks: usize) -> Result<Usage> {
        let rank = self.dry_rank(recomputed_blocks)?;
        let state = rank.model.params.bytes();
        let shard_bytes = rank.comm_device.bytes_in_use();
        // Besides its shards, a rank holds the RoPE tables for the whole run.
        let tables =
            rank.device.bytes_in_use() - state.master_weights - state.gradients - state.optimizer_states;

        let train_tokens = self.train.per_micro_batch(budget);
        let training = rank.measure(train_tokens, Purpose::Training { accumulate: false })?;
        let mut peak = training.peak;
        if let Some(eval) = self.eval {
            // A device remembers only its highest peak, so evaluation gets its own.
            let evaluation = self.dry_rank(0)?.measure(eval.per_micro_batch(budget), Purpose::Evaluation)?;
            peak = peak.max(evaluation.peak);
        }

        let offloads = self.offload && self.capacity.hardware == Hardware::Gpu;
        let on_device = |bytes| if offloads { 0 } else { bytes };
        Ok(Usage {
            weights: state.compute_weights + on_device(state.master_weights),
            gradients: state.gradients,
            moments: on_device(state.optimizer_states),
            gathered_units: rank.comm_device.peak_bytes() - shard_bytes,
            activations: training.activations,
            workspace: peak - training.activations + tables + self.bytes_outside_allocator(train_tokens),
            offloaded: if offloads { state.master_weights + state.optimizer_states } else { 0 },
        })
    }

    fn dry_rank(&self, recomputed_blocks: usize) -> Result<DryRank<'_>> {
        let device = Rc::new(Dry::default());
        let comm_device = Rc::new(Dry::default());
        let mesh = Mesh {
            shards: self.dry_group(&comm_device, self.shards(), self.shards()),
            replicas: self.dry_group(&comm_device, self.ranks / self.shards(), self.ranks),
            reshard_after_forward: self.strategy.reshards_after_forward(),
        };
        let model = ShardedModel {
            decoder: self.decoder,
            objective: self.objective,
            params: ShardedParams::new(
                device.clone(),
                mesh,
                self.layout(),
                self.compute,
                self.optimizer.states(),
            )?,
            runtime: self.decoder.dry_runtime(device.clone(), self.compute, self.longest())?,
            device: device.clone(),
            recomputed_blocks,
        };
        Ok(DryRank { model, optimizer: self.optimizer, device, comm_device })
    }

    /// The group has `size` members, which are spread over `span` consecutive ranks.
    fn dry_group(&self, device: &Rc<Dry>, size: usize, span: usize) -> Rc<dyn Collectives> {
        if size == 1 {
            return Rc::new(SingleRank(device.clone()));
        }
        let transport = match self.capacity.hardware {
            Hardware::Gpu => Transport::Nccl { reduce_dtype: self.compute },
            Hardware::Cpu { local_ranks, .. } if local_ranks.is_multiple_of(span) => Transport::SharedMemory,
            Hardware::Cpu { .. } => Transport::Mpi,
        };
        Rc::new(DryCollectives::new(device.clone(), size, transport))
    }

    /// Allows for the program and its libraries.
    fn bytes_outside_allocator(&self, tokens: usize) -> usize {
        let spec = &self.decoder.spec;
        match self.capacity.hardware {
            Hardware::Gpu => {
                GPU_RUNTIME_BYTES
                    + cuda::attention_scratch_bytes(tokens, self.longest(), spec.max_query_size())
            }
            Hardware::Cpu { local_ranks, threads } => {
                let once = MACHINE_BYTES + BYTES_PER_VOCABULARY_ENTRY * spec.vocab_size();
                RANK_BYTES + threads * THREAD_BYTES + once / local_ranks
            }
        }
    }
}

impl DryRank<'_> {
    /// Runs a whole step of one micro-batch, whose `tokens` all have targets.
    fn measure(&self, tokens: usize, purpose: Purpose) -> Result<Footprint> {
        let resident = self.device.bytes_in_use();
        let run_tokens = tokens.min(MAX_DRY_RUN_TOKENS);
        let is_training = purpose != Purpose::Evaluation;
        let sequence = Sequence {
            tokens: &vec![0; run_tokens],
            targets: (0..run_tokens as u32).map(|position| (position, 0)).collect(),
            dropout_key: is_training.then_some(0),
        };
        let micro_batch = MicroBatch { sequences: vec![sequence], samples: Vec::new() };
        let batch = self.model.upload(&micro_batch)?;

        let mut forward = self.model.forward(&batch, purpose)?;
        let activations = self.device.bytes_in_use() - resident;
        if is_training {
            forward.backward(&micro_batch, 1.0)?;
            self.model.params.finish_gradients()?;
            self.model.params.optimizer_step(self.optimizer, StepSettings { step: 1, lr: 0.0, clip: 1.0 })?;
        } else {
            forward.score()?;
        }
        // The cap keeps sums of these figures from overflowing.
        let scaled = |bytes: usize| (bytes as f64 * (tokens as f64 / run_tokens as f64)).min(2e18) as usize;
        Ok(Footprint { activations: scaled(activations), peak: scaled(self.device.peak_bytes() - resident) })
    }
}
