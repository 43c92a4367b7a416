//! The gated delta rule, a chunk at a time. The operation's definition has the formulas and names their matrices.
//!
//! A task is one key head of one sequence. All of its arithmetic is fp32, on matrices that stay in the core's caches.

mod backward;
mod chunk;
mod matrices;

use std::ops::Range;

use anyhow::Result;
use chunk::Chunk;
use matrices::{Arithmetic, Scratch};

use super::Cpu;
use super::head_tasks::{Task, chunks, head_tasks, raw_qkv};
use super::matmul::TILE_ROWS;
use crate::host::RawMatrix;
use crate::{DeltaHeads, DeltaParams, DeltaRule, DeltaRuleBackward};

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
}

pub(super) fn forward(cpu: &Cpu, op: DeltaRule) -> Result<()> {
    let (kernel, tasks) = plan(cpu, op.params);
    let (out, kept) = (RawMatrix::of(op.out), op.state.map(RawMatrix::of));
    cpu.threads.parallel_for(tasks.len(), &|index| kernel.forward(&tasks[index], out, kept))
}

pub(super) fn backward(cpu: &Cpu, op: DeltaRuleBackward) -> Result<()> {
    let (kernel, tasks) = plan(cpu, op.params);
    let gradients = backward::Gradients::of(op);
    cpu.threads.parallel_for(tasks.len(), &|index| kernel.backward(&tasks[index], &gradients))
}

fn plan(
    cpu: &Cpu,
    DeltaParams { sequences, heads, scale, qkv, gates }: DeltaParams,
) -> (DeltaKernel, Vec<Task>) {
    let kernel = DeltaKernel {
        math: Arithmetic::new(cpu.isa),
        heads,
        scale,
        qkv: raw_qkv(qkv),
        log_decay: RawMatrix::of(&gates.log_decay),
        log_beta: RawMatrix::of(&gates.log_beta),
    };
    (kernel, head_tasks(sequences, heads.key_heads))
}

impl DeltaKernel {
    fn value_heads(&self, task: &Task) -> Range<usize> {
        task.key_head * self.heads.group()..(task.key_head + 1) * self.heads.group()
    }

    fn key_columns(&self, key_head: usize) -> Range<usize> {
        key_head * self.heads.key_dim..(key_head + 1) * self.heads.key_dim
    }

    fn value_columns(&self, head: usize) -> Range<usize> {
        head * self.heads.value_dim..(head + 1) * self.heads.value_dim
    }

    fn forward(&self, task: &Task, out: RawMatrix, kept: Option<RawMatrix>) -> Result<()> {
        let DeltaHeads { key_dim, value_dim, .. } = self.heads;
        for head in self.value_heads(task) {
            let fresh = Scratch::zeros(key_dim, value_dim)?;
            let state = kept.map_or(*fresh, |kept| kept.with_rows(head * key_dim..(head + 1) * key_dim));
            for tokens in chunks(task.tokens.clone(), CHUNK) {
                let chunk = Chunk::new(self, tokens.clone(), head)?;
                let reads = self.math.product(*chunk.keys_and_queries, state)?;
                let (key_reads, query_reads) = chunk.halves(*reads);
                let u = chunk.writes(key_reads)?;
                self.math.scale_rows(query_reads, &chunk.query_decays(), query_reads);
                self.math.add_product(*chunk.scores, *u, query_reads)?;
                self.math.copy(query_reads, out.part(tokens, self.value_columns(head)));
                chunk.advance(state, *u, state)?;
            }
        }
        Ok(())
    }
}
