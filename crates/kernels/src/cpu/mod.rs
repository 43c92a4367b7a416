//! The CPU back end. Each operation runs to its end before it returns.

mod activation;
mod attention;
mod conv;
mod delta_gates;
mod delta_rule;
mod dora;
mod elementwise;
mod embedding;
mod glu;
mod loss;
mod matmul;
mod norm;
mod optim;
mod raw_row;
mod rope;
mod routing;
mod simd;
mod sinks;
mod threads;

use anyhow::Result;
pub use simd::Isa;
use threads::Threads;

use crate::host::bytes_of;
use crate::{Arena, Backend, Dtype, HostMemory, Op, Tensor};

pub struct Cpu {
    isa: Isa,
    threads: Threads,
    arena: Arena,
    /// The bytes of a GEMM's right operand that are packed at once: half of a core's L2.
    right_block_bytes: usize,
}

impl Cpu {
    pub fn new(isa: Isa, threads: usize) -> Result<Self> {
        let right_block_bytes = l2_bytes().unwrap_or(512 << 10).clamp(256 << 10, 2 << 20) / 2;
        Ok(Self { isa, threads: Threads::new(threads)?, arena: HostMemory::arena(), right_block_bytes })
    }

    /// Checks and runs an operation, as `run` on a `dyn Backend` does.
    pub fn run<'a>(&self, op: impl Into<Op<'a>>) -> Result<()> {
        <dyn Backend>::run(self, op)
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

    fn is_synchronous(&self) -> bool {
        true
    }

    fn execute(&self, op: Op) -> Result<()> {
        match op {
            Op::Matmul(op) => matmul::matmul(self, op),
            Op::GroupedMatmul(op) => matmul::grouped::matmul(self, op),
            Op::GroupedWeightGradient(op) => matmul::grouped::weight_gradient(self, op),
            Op::GroupedSumRows(op) => matmul::grouped::sum_rows(self, op),
            Op::Zero(op) => elementwise::zero(op),
            Op::DropoutAdd(op) => elementwise::dropout_add(self, op),
            Op::Scale(op) => elementwise::scale(self, op),
            Op::SumRows(op) => elementwise::sum_rows(self, op),
            Op::Transpose(op) => elementwise::transpose(self, op),
            Op::GatherRows(op) => embedding::gather_rows(self, op),
            Op::ScatterAddRows(op) => embedding::scatter_add_rows(self, op),
            Op::AddNoise(op) => elementwise::add_noise(self, op),
            Op::DoraFactors(op) => dora::factors(self, op),
            Op::ScaleColumns(op) => dora::scale_columns(self, op),
            Op::Norm(op) => norm::forward(self, op),
            Op::NormBackward(op) => norm::backward(self, op),
            Op::Activate(op) => activation::forward(self, op),
            Op::ActivateBackward(op) => activation::backward(self, op),
            Op::Rope(op) => rope::rope(self, op),
            Op::Attention(op) => attention::forward(self, op),
            Op::AttentionBackward(op) => attention::backward(self, op),
            Op::AttentionSinks(op) => sinks::forward(self, op),
            Op::AttentionSinksBackward(op) => sinks::backward(self, op),
            Op::Route(op) => routing::route(self, op),
            Op::RouteBackward(op) => routing::backward(self, op),
            Op::CombineRows(op) => routing::combine_rows(self, op),
            Op::WeightedGlu(op) => glu::forward(self, op),
            Op::WeightedGluBackward(op) => glu::backward(self, op),
            Op::CausalConv(op) => conv::forward(self, op),
            Op::CausalConvBackward(op) => conv::backward(self, op),
            Op::DeltaGates(op) => delta_gates::forward(self, op),
            Op::DeltaGatesBackward(op) => delta_gates::backward(self, op),
            Op::DeltaRule(op) => delta_rule::forward(self, op),
            Op::DeltaRuleBackward(op) => delta_rule::backward(self, op),
            Op::SoftCap(op) => loss::soft_cap(self, op),
            Op::CrossEntropy(op) => loss::cross_entropy(self, op),
            Op::SumSquares(op) => optim::sum_squares(self, op),
            Op::AdamW(op) => optim::adamw(self, op),
        }
    }
}
