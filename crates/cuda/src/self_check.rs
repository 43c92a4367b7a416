//! Compares every operation on a GPU with its reference on the CPU.

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use kernels::conformance::{self, FP32_TOLERANCE};
use kernels::{
    Attention, AttentionBackward, AttentionParams, Backend, Dropout, Dtype, Qkv, Sequences, Tensor, fold_in,
};

use crate::{Gpu, GpuInfo, GpuSettings};

const MATMUL: &str = "matmul";
/// Tensor cores truncate their fp32 sums instead of rounding them, so over a thousand terms the errors add up.
const TENSOR_CORE_TOLERANCE: f32 = 3e-5;
/// TF32 rounds each operand to 2⁻¹¹.
const TF32_TOLERANCE: f32 = 2e-3;
/// This is a share of the largest element. The probabilities, their gradients and the result are each rounded to 2⁻⁸.
const BF16_TOLERANCE: f32 = 2e-2;

type Check = Box<dyn Fn(&Gpu) -> Result<()>>;

/// One comparison, on a GPU that is opened for it.
pub struct SelfCheck {
    pub name: String,
    /// The fast settings are cuDNN and TF32. The others check our fallback attention, and exact fp32.
    is_fast: bool,
    check: Check,
}

impl SelfCheck {
    pub fn all() -> Vec<Self> {
        let mut checks = Vec::new();
        for (dtype, label) in [(Dtype::F32, "fp32"), (Dtype::Bf16, "bf16")] {
            for name in conformance::names() {
                let tolerance = if dtype == Dtype::Bf16 && name.ends_with(MATMUL) {
                    TENSOR_CORE_TOLERANCE
                } else {
                    FP32_TOLERANCE
                };
                let check = Box::new(move |gpu: &Gpu| conformance::check_one(gpu, dtype, name, tolerance));
                checks.push(Self { name: format!("{name} in {label}"), is_fast: false, check });
            }
        }
        let fast = |name: &str, check: fn(&Gpu) -> Result<()>| Self {
            name: name.to_owned(),
            is_fast: true,
            check: Box::new(move |gpu| check(gpu).and_then(|()| ensure_cudnn_ran(gpu))),
        };
        checks.extend([
            fast("matmul in TF32", |gpu| conformance::check_one(gpu, Dtype::F32, MATMUL, TF32_TOLERANCE)),
            fast("cuDNN's attention with dropout", |gpu| check_cudnn_dropout(gpu)),
            fast("cuDNN's attention", |gpu| {
                conformance::check_one(gpu, Dtype::Bf16, "attention", FP32_TOLERANCE)?;
                conformance::check_one(gpu, Dtype::Bf16, "attention with sinks", FP32_TOLERANCE)
            }),
            fast("cuDNN's attention with key ranges", |gpu| {
                conformance::check_one(gpu, Dtype::Bf16, "attention after a prefix", FP32_TOLERANCE)?;
                conformance::check_one(gpu, Dtype::Bf16, "attention over a KV cache", FP32_TOLERANCE)
            }),
        ]);
        checks
    }

    /// After a failure the process may be unable to use the GPU again, since CUDA keeps a kernel's fault for good.
    pub fn run(&self, info: &GpuInfo, kernel_cache: Option<PathBuf>) -> Result<()> {
        let (tf32, disable_cudnn) = (self.is_fast, !self.is_fast);
        (self.check)(&Gpu::open(
            info,
            GpuSettings { tf32, disable_cudnn, kernel_cache, ..GpuSettings::default() },
        )?)
    }
}

/// Some cases have heads that only the fallback kernel takes. Any other refusal would hide cuDNN from the check.
fn ensure_cudnn_ran(gpu: &Gpu) -> Result<()> {
    let unexpected: Vec<_> = gpu
        .take_warnings()
        .into_iter()
        .filter(|warning| warning.contains("cuDNN") && !warning.contains("heads of size"))
        .collect();
    ensure!(unexpected.is_empty(), "{}", unexpected.join("; "));
    Ok(())
}

/// cuDNN draws its own masks. With the identity for values, the output is the probabilities after dropout, which
/// shows the mask, and from which every gradient follows.
fn check_cudnn_dropout(gpu: &dyn Backend) -> Result<()> {
    const SIDE: usize = 64;
    const HEADS: usize = 2;
    const TOKENS: usize = 2 * SIDE;
    const WIDTH: usize = HEADS * SIDE;
    let (rate, scale) = (0.25, 0.125);
    let filled = |value: &dyn Fn(usize) -> f32| {
        let tensor = gpu.allocate(TOKENS, WIDTH, Dtype::Bf16)?;
        gpu.write(&(0..TOKENS * WIDTH).map(value).collect::<Vec<_>>(), &tensor).map(|()| tensor)
    };
    let random = |seed| filled(&|i| (fold_in(seed, i as u64) >> 40) as f32 / (1 << 23) as f32 - 1.0);
    let blank = || filled(&|_| f32::NAN);
    let qkv = Qkv { q: random(1)?, k: random(2)?, v: filled(&|i| f32::from(i / WIDTH % SIDE == i % SIDE))? };
    let (undropped, dropped, d_out) = (blank()?, blank()?, random(3)?);
    let d_qkv = Qkv { q: blank()?, k: blank()?, v: blank()? };
    let lse = gpu.allocate(TOKENS, HEADS, Dtype::F32)?;
    let (sequences, token_keys) =
        (&Sequences::new(gpu, [SIDE; 2])?, &gpu.indices(&[7; 2 * TOKENS])?.reshape(TOKENS, 2));
    let without_dropout = AttentionParams {
        sequences,
        keys: None,
        heads: HEADS,
        kv_heads: HEADS,
        head_dim: SIDE,
        scale,
        softcap: None,
        window: None,
        dropout: None,
    };
    let params = AttentionParams { dropout: Some(Dropout { rate, site: 1, token_keys }), ..without_dropout };
    let forward = Attention { params, qkv: &qkv, out: &dropped, lse: &lse };
    gpu.run(Attention { params: without_dropout, out: &undropped, ..forward })?;
    gpu.run(forward)?;
    gpu.run(AttentionBackward { forward, d_out: &d_out, d_qkv: &d_qkv })?;

    let q = gpu.read(&qkv.q)?;
    let k = gpu.read(&qkv.k)?;
    let p = gpu.read(&undropped)?;
    let kept = gpu.read(&dropped)?;
    let d_out = gpu.read(&d_out)?;
    let nonzero = |values: &[f32]| values.iter().filter(|&&value| value != 0.0).count() as f32;
    let seen_rate = 1.0 - nonzero(&kept) / nonzero(&p);
    // The bound is five standard deviations of 8,320 draws.
    ensure!((seen_rate - rate).abs() < 0.025, "a share of {seen_rate} was dropped, not {rate}");

    // An index names one head of one sequence, which is a square, and a row and column in it. `at` moves within it.
    let row_of = |i: usize| i / WIDTH % SIDE;
    let at = |i: usize, row: usize, col: usize| i - row_of(i) * WIDTH - i % SIDE + row * WIDTH + col;
    let sum = |term: &dyn Fn(usize) -> f32| (0..SIDE).map(term).sum::<f32>();
    let delta = |i| sum(&|j| kept[at(i, row_of(i), j)] * d_out[at(i, row_of(i), j)]);
    let d_scores: Vec<f32> = (0..p.len()).map(|i| (kept[i] * d_out[i] - p[i] * delta(i)) * scale).collect();
    let transposed_product =
        |a: &[f32], b: &[f32], i| sum(&|j| a[at(i, j, row_of(i))] * b[at(i, j, i % SIDE)]);
    let agrees = |name: &str, got: &Tensor, want: &dyn Fn(usize) -> f32| {
        let want: Vec<f32> = (0..p.len()).map(want).collect();
        conformance::ensure_close(&gpu.read(got)?, &want, BF16_TOLERANCE)
            .map_err(|error| anyhow!("{name}, {error}"))
    };
    agrees("the output", &dropped, &|i| if kept[i] == 0.0 { 0.0 } else { p[i] / (1.0 - rate) })?;
    agrees("d_v", &d_qkv.v, &|i| transposed_product(&kept, &d_out, i))?;
    agrees("d_k", &d_qkv.k, &|i| transposed_product(&d_scores, &q, i))?;
    agrees("d_q", &d_qkv.q, &|i| sum(&|j| d_scores[at(i, row_of(i), j)] * k[at(i, j, i % SIDE)]))
}
