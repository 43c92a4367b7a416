//! The gated delta rule, a chunk at a time. The operation's definition has the formulas and names their matrices.
//!
//! A task is one key head of one sequence. All of its arithmetic is fp32, on matrices that stay in the core's caches.
//! A tree goes a depth at a time.

mod backward;
mod chunk;
mod matrices;
mod tasks;

use std::ops::Range;

use anyhow::Result;
use chunk::Chunk;
use matrices::{Arithmetic, Scratch};
use tasks::{Task, head_tasks};

use super::Cpu;
use super::matmul::TILE_ROWS;
use super::threads::chunks;
use crate::host::RawMatrix;
use crate::{Carried, DeltaHeads, DeltaParams, DeltaRule, DeltaRuleBackward};

/// A longer chunk spends more on its triangular matrices, and a shorter one on packing the state.
const CHUNK: usize = 8 * TILE_ROWS;

/// The operands and settings that all tasks share.
struct DeltaKernel {
    math: Arithmetic,
    heads: DeltaHeads,
    scale: f32,
    qkv: [RawMatrix; 3],
    log_decay: RawMatrix,
    log_beta: RawMatrix,
    carried: Option<RawMatrix>,
}

pub(super) fn forward(cpu: &Cpu, DeltaRule { params, out }: DeltaRule) -> Result<()> {
    let (kernel, out) = (DeltaKernel::new(cpu, params), RawMatrix::of(out));
    for depth in params.depths() {
        let tasks = head_tasks(params, depth.map(|sequence| [sequence]));
        cpu.threads.parallel_for(tasks.len(), &|index| kernel.forward(&tasks[index][0], Some(out)))?;
    }
    Ok(())
}

pub(super) fn backward(cpu: &Cpu, op: DeltaRuleBackward) -> Result<()> {
    let params = op.params;
    let (kernel, gradients) = (DeltaKernel::new(cpu, params), backward::Gradients::of(op));
    let run = |tasks: Vec<Vec<Task>>| {
        cpu.threads.parallel_for(tasks.len(), &|index| kernel.backward(&tasks[index], &gradients))
    };
    let Some(Carried { slots, .. }) = params.carried else {
        return run(head_tasks(params, (0..params.sequences.count()).map(|sequence| [sequence])));
    };
    for depth in params.depths() {
        let parents = depth.filter(|&sequence| params.slots(sequence).last.is_some());
        let tasks = head_tasks(params, parents.map(|parent| [parent]));
        cpu.threads.parallel_for(tasks.len(), &|index| kernel.forward(&tasks[index][0], None))?;
    }
    for depth in slots.depths().iter().rev() {
        run(head_tasks(params, &slots.siblings()[depth.sibling_groups.clone()]))?;
    }
    Ok(())
}

impl DeltaKernel {
    fn new(cpu: &Cpu, DeltaParams { heads, scale, qkv, gates, carried, .. }: DeltaParams) -> Self {
        Self {
            math: Arithmetic::new(cpu.isa),
            heads,
            scale,
            qkv: RawMatrix::of_qkv(qkv),
            log_decay: RawMatrix::of(&gates.log_decay),
            log_beta: RawMatrix::of(&gates.log_beta),
            carried: carried.map(|carried| RawMatrix::of(carried.states)),
        }
    }

    fn value_heads(&self, task: &Task) -> Range<usize> {
        task.key_head * self.heads.group()..(task.key_head + 1) * self.heads.group()
    }

    fn key_columns(&self, key_head: usize) -> Range<usize> {
        key_head * self.heads.key_dim..(key_head + 1) * self.heads.key_dim
    }

    fn value_columns(&self, head: usize) -> Range<usize> {
        head * self.heads.value_dim..(head + 1) * self.heads.value_dim
    }

    fn stored(&self, slot: Option<usize>, head: usize) -> Option<RawMatrix> {
        Some(self.carried?.with_rows(self.heads.state_rows(slot?, head)))
    }

    /// Copies what a slot holds for this head, or zeros if there is no slot.
    fn load(&self, slot: Option<usize>, head: usize, to: RawMatrix) {
        match self.stored(slot, head) {
            Some(stored) => self.math.copy(stored, to),
            None => to.fill_zero(),
        }
    }

    /// Without `out`, it only finds the final state.
    fn forward(&self, task: &Task, out: Option<RawMatrix>) -> Result<()> {
        let (math, slots) = (self.math, task.slots);
        let unstored = Scratch::new(self.heads.key_dim, self.heads.value_dim)?;
        for head in self.value_heads(task) {
            let state = self.stored(slots.last, head).unwrap_or(*unstored);
            if slots.initial.is_none() || slots.initial != slots.last {
                self.load(slots.initial, head, state);
            }
            for tokens in chunks(task.tokens.clone(), CHUNK) {
                let chunk = Chunk::new(self, tokens.clone(), head)?;
                let readers = if out.is_some() { *chunk.keys_and_queries } else { chunk.keys() };
                let reads = math.product(readers, state)?;
                let u = chunk.writes(reads.with_rows(0..chunk.len))?;
                if let Some(out) = out {
                    let query_reads = chunk.halves(*reads).1;
                    math.scale_rows(query_reads, &chunk.query_decays(), query_reads);
                    math.add_product(*chunk.scores, *u, query_reads)?;
                    math.copy(query_reads, out.part(tokens, self.value_columns(head)));
                }
                chunk.advance(state, *u, state)?;
            }
        }
        Ok(())
    }
}
