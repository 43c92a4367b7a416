//! The CPU back end. Each operation runs to its end before it returns.

mod activation;
mod attention;
mod elementwise;
mod loss;
mod matmul;
mod norm;
mod optim;
mod raw_row;
mod simd;
mod threads;

use anyhow::Result;
pub use simd::Isa;
use threads::Threads;

use crate::host::bytes_of;
use crate::profile::span;
use crate::{
    Activation, AdamW, Arena, Attention, Backend, Dropout, Dtype, Gradient, HostMemory, Matmul, Norm,
    NormGradients, Qkv, RowGroups, Tensor,
};

pub struct Cpu {
    isa: Isa,
    threads: Threads,
    arena: Arena,
    /// How much of a product's right operand is packed at once: half of a core's L2.
    right_block_bytes: usize,
}

impl Cpu {
    pub fn new(isa: Isa, threads: usize) -> Result<Self> {
        let right_block_bytes = l2_bytes().unwrap_or(512 << 10).clamp(256 << 10, 2 << 20) / 2;
        Ok(Self { isa, threads: Threads::new(threads)?, arena: HostMemory::arena(), right_block_bytes })
    }
}

fn l2_bytes() -> Option<usize> {
    let size = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index2/size").ok()?;
    Some(size.trim().strip_suffix('K')?.parse::<usize>().ok()? << 10)
}

impl Backend for Cpu {
    fn describe(&self) -> String {
        let threads = self.threads.count();
        format!("CPU ({}, {threads} thread{} a rank)", self.isa.name(), if threads == 1 { "" } else { "s" })
    }

    fn allocate(&self, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
        self.arena.allocate(rows, cols, dtype)
    }

    fn peak_bytes(&self) -> usize {
        self.arena.peak_bytes()
    }

    fn upload(&self, bytes: &[u8], to: &Tensor) -> Result<()> {
        bytes_of(to).copy_from_slice(bytes);
        Ok(())
    }

    fn download(&self, from: &Tensor, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(bytes_of(from));
        Ok(())
    }

    fn zero(&self, out: &Tensor) -> Result<()> {
        let _span = span("zeroing");
        bytes_of(out).fill(0);
        Ok(())
    }

    fn matmul(&self, product: Matmul, out: &Tensor) -> Result<()> {
        let _span = span(match (product.transpose_a, product.transpose_b) {
            (false, true) => "product A·Bᵀ",
            (false, false) => "product A·B",
            (true, _) => "product Aᵀ·B",
        });
        matmul::matmul(self, product, out)
    }

    fn combine(
        &self,
        x: &Tensor,
        dropout: Option<Dropout>,
        addend: Option<&Tensor>,
        out: &Tensor,
    ) -> Result<()> {
        let _span = span("casts, sums and dropout");
        elementwise::combine(self, x, dropout, addend, out)
    }

    fn sum_rows(&self, x: &Tensor, out: &Gradient) -> Result<()> {
        let _span = span("bias gradients");
        elementwise::sum_rows(self, x, out)
    }

    fn gather_rows(
        &self,
        table: &Tensor,
        rows: &Tensor,
        addend: Option<&Tensor>,
        out: &Tensor,
    ) -> Result<()> {
        let _span = span("lookups");
        elementwise::gather_rows(self, table, rows, addend, out)
    }

    fn scatter_rows(&self, x: &Tensor, groups: &RowGroups, table: &Tensor) -> Result<()> {
        let _span = span("lookups");
        elementwise::scatter_rows(self, x, groups, table)
    }

    fn norm(&self, norm: Norm, x: &Tensor, out: &Tensor, stats: &Tensor) -> Result<()> {
        let _span = span("norms");
        norm::forward(self, norm, x, out, stats)
    }

    fn norm_backward(
        &self,
        norm: Norm,
        x: &Tensor,
        stats: &Tensor,
        d_out: &Tensor,
        to: NormGradients,
    ) -> Result<()> {
        let _span = span("norms");
        norm::backward(self, norm, x, stats, d_out, to)
    }

    fn activate(&self, f: Activation, x: &Tensor, up: Option<&Tensor>, out: &Tensor) -> Result<()> {
        let _span = span("activations");
        activation::forward(self, f, x, up, out)
    }

    fn activate_backward(
        &self,
        f: Activation,
        x: &Tensor,
        up: Option<&Tensor>,
        d_out: &Tensor,
    ) -> Result<()> {
        let _span = span("activations");
        activation::backward(self, f, x, up, d_out)
    }

    fn rotate(&self, x: &Tensor, table: &Tensor, positions: &Tensor, backward: bool) -> Result<()> {
        let _span = span("rotary positions");
        elementwise::rotate(self, x, table, positions, backward)
    }

    fn attention(&self, attention: Attention, qkv: &Qkv, out: &Tensor, stats: &Tensor) -> Result<()> {
        let _span = span("attention");
        attention::forward(self, attention, qkv, out, stats)
    }

    fn attention_backward(
        &self,
        attention: Attention,
        qkv: &Qkv,
        out: &Tensor,
        stats: &Tensor,
        d_out: &Tensor,
        d_qkv: &Qkv,
    ) -> Result<()> {
        let _span = span("attention backward");
        attention::backward(self, attention, qkv, (out, stats), d_out, d_qkv)
    }

    fn cross_entropy(
        &self,
        logits: &Tensor,
        targets: &Tensor,
        gradient_scale: Option<f32>,
        stats: &Tensor,
    ) -> Result<()> {
        let _span = span("loss");
        loss::cross_entropy(self, logits, targets, gradient_scale, stats)
    }

    fn sum_squares(&self, x: &Tensor, out: &Tensor) -> Result<()> {
        let _span = span("gradient norm");
        optim::sum_squares(self, x, out)
    }

    fn adamw(
        &self,
        update: AdamW,
        gradient: &Tensor,
        weights: &Tensor,
        moments: [&Tensor; 2],
        copy: Option<&Tensor>,
    ) -> Result<()> {
        let _span = span("AdamW");
        optim::adamw(self, update, gradient, weights, moments, copy)
    }
}
