//! The speed that no trainer can pass: the machine's peak FLOP/s over the FLOPs that a token needs.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{MAX_LENGTH, Precision};

#[derive(Clone, Copy)]
pub(super) struct SpeedLimit {
    pub peak_flops: f64,
    pub tokens_per_second: f64,
}

impl SpeedLimit {
    pub(super) fn new(peak_flops: f64, model: &Path) -> Result<Self> {
        let config = serde_json::from_slice(&std::fs::read(model.join("config.json"))?)?;
        let flops = flops_per_token(&config).context("the model's config lacks a size")?;
        Ok(Self { peak_flops, tokens_per_second: peak_flops / flops })
    }
}

/// Returns 6 x (weights in GEMMs + layers x hidden_size x length), which holds for full rows.
fn flops_per_token(config: &Value) -> Option<f64> {
    let size = |key: &str| config[key].as_f64();
    let layers = size("num_hidden_layers")?;
    let hidden_size = size("hidden_size")?;
    let vocab_size = size("vocab_size")?;
    let (block, head) = if config["model_type"] == "opt" {
        let embedding = size("word_embed_proj_dim")?;
        let projections = if embedding == hidden_size { 0.0 } else { 2.0 * hidden_size * embedding };
        (
            4.0 * hidden_size * hidden_size + 2.0 * hidden_size * size("ffn_dim")?,
            vocab_size * embedding + projections,
        )
    } else {
        let kv_size = hidden_size * size("num_key_value_heads")? / size("num_attention_heads")?;
        (
            2.0 * hidden_size * (hidden_size + kv_size) + 3.0 * hidden_size * size("intermediate_size")?,
            vocab_size * hidden_size,
        )
    };
    Some(6.0 * (layers * block + head + layers * hidden_size * MAX_LENGTH as f64))
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) fn peak_flops(_: Precision) -> Option<f64> {
    None
}

/// Returns the best of a few runs of a bare loop of the widest multiply-add, on all cores at once.
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
pub(super) fn peak_flops(precision: Precision) -> Option<f64> {
    const ITERATIONS: u64 = 50_000_000;
    /// This many independent sums are enough to hide the latency of either instruction.
    const SUMS: f64 = 14.0;

    macro_rules! bare_loop {
        ($instruction:literal, $register:literal) => {
            // SAFETY: it is chosen only where the processor has the instruction, touches no memory,
            // and changes only registers that a call may change.
            || unsafe {
                std::arch::asm!(
                    "vzeroall",
                    "2:",
                    ".irp sum, 0,1,2,3,4,5,6,7,8,9,10,11,12,13",
                    concat!($instruction, " ", $register, "\\sum, ", $register, "14, ", $register, "15"),
                    ".endr",
                    "dec rax",
                    "jnz 2b",
                    inout("rax") ITERATIONS => _,
                    clobber_abi("C"),
                )
            }
        };
    }
    let (run, flops): (fn(), f64) = if precision == Precision::Bf16 && is_x86_feature_detected!("avx512bf16")
    {
        (bare_loop!("vdpbf16ps", "zmm"), 64.0)
    } else if is_x86_feature_detected!("avx512f") {
        (bare_loop!("vfmadd231ps", "zmm"), 32.0)
    } else if is_x86_feature_detected!("fma") {
        (bare_loop!("vfmadd231ps", "ymm"), 16.0)
    } else {
        return None;
    };
    let cores = std::thread::available_parallelism().ok()?.get();
    let seconds = (0..5).map(|_| {
        let began = std::time::Instant::now();
        std::thread::scope(|scope| (0..cores).for_each(|_| drop(scope.spawn(run))));
        began.elapsed().as_secs_f64()
    });
    Some(cores as f64 * ITERATIONS as f64 * SUMS * flops / seconds.fold(f64::INFINITY, f64::min))
}
