//! The speed that no trainer can pass: the machine's peak FLOP/s over the FLOPs that a token needs.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::Precision;

#[derive(Clone, Copy)]
pub(super) struct SpeedLimit {
    pub peak_flops: f64,
    pub tokens_per_second: f64,
}

impl SpeedLimit {
    pub(super) fn new(peak_flops: f64, model: &Path, length: u16) -> Result<Self> {
        let config = serde_json::from_slice(&std::fs::read(model.join("config.json"))?)?;
        let flops = flops_per_token(&config, length.into()).context("the model's config lacks a size")?;
        Ok(Self { peak_flops, tokens_per_second: peak_flops / flops })
    }
}

/// Returns 6 x the multiply-adds of a token's forward pass, which holds for full rows that are within any window.
fn flops_per_token(config: &Value, length: f64) -> Option<f64> {
    let size = |key: &str| config[key].as_f64();
    let layers = size("num_hidden_layers")?;
    let hidden_size = size("hidden_size")?;
    let vocab_size = size("vocab_size")?;
    if config["model_type"] == "opt" {
        let embedding = size("word_embed_proj_dim")?;
        let projections = if embedding == hidden_size { 0.0 } else { 2.0 * hidden_size * embedding };
        let block = hidden_size * (4.0 * hidden_size + 2.0 * size("ffn_dim")? + length);
        return Some(6.0 * (layers * block + vocab_size * embedding + projections));
    }
    let heads = size("num_attention_heads")?;
    let head_dim = size("head_dim").unwrap_or(hidden_size / heads);
    let (q_size, kv_size) = (heads * head_dim, size("num_key_value_heads")? * head_dim);
    let gate_size = if config["model_type"] == "qwen3_5_text" { q_size } else { 0.0 };
    let attention = hidden_size * (2.0 * (q_size + kv_size) + gate_size) + q_size * length;
    // Of a mixture of experts, only the router and the chosen experts count.
    let mlp = match size("num_experts_per_tok") {
        Some(top_k) => size("num_local_experts")? + top_k * 3.0 * size("moe_intermediate_size")?,
        None => 3.0 * size("intermediate_size")?,
    };
    let mut total = hidden_size * (vocab_size + layers * mlp);
    for layer in 0..layers as usize {
        let is_delta_net = config["layer_types"][layer] == "linear_attention";
        total += if is_delta_net { delta_net_multiply_adds(config)? } else { attention };
    }
    Some(6.0 * total)
}

/// Counts the projections, and the recurrence's three products with its state.
fn delta_net_multiply_adds(config: &Value) -> Option<f64> {
    let size = |key: &str| config[key].as_f64();
    let (key_dim, value_heads) = (size("linear_key_head_dim")?, size("linear_num_value_heads")?);
    let keys = size("linear_num_key_heads")? * key_dim;
    let values = value_heads * size("linear_value_head_dim")?;
    Some(size("hidden_size")? * (2.0 * keys + 3.0 * values + 2.0 * value_heads) + 3.0 * key_dim * values)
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
