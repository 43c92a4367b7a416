//! The FLOPs that a token needs. The machine's peak over them is the speed that no trainer can pass.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::tools::read_json;

pub(super) fn flops_per_token(model: &Path, length: u16) -> Result<f64> {
    count_flops(&read_json(&model.join("config.json"))?, length.into())
        .context("the model's config lacks a size")
}

/// Returns 6 x the multiply-adds of a token's forward pass, in rows that all have `length` tokens.
fn count_flops(config: &Value, length: f64) -> Option<f64> {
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
    let attention = |window: f64| {
        let mean_keys = window - window * window / (2.0 * length);
        hidden_size * (2.0 * (q_size + kv_size) + gate_size) + 2.0 * q_size * mean_keys
    };
    // Of a mixture of experts, only the router and the chosen experts count.
    let mlp = match size("num_experts_per_tok") {
        Some(top_k) => size("num_local_experts")? + top_k * 3.0 * size("moe_intermediate_size")?,
        None => 3.0 * size("intermediate_size")?,
    };
    let mut total = hidden_size * (vocab_size + layers * mlp);
    for layer in 0..layers as usize {
        total += match config["layer_types"][layer].as_str() {
            Some("linear_attention") => delta_net_multiply_adds(config)?,
            Some("sliding_attention") => attention(size("sliding_window")?.min(length)),
            _ => attention(length),
        };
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_window_spares_only_the_keys_beyond_it() {
        let config = |layer_type: &str| {
            json!({"num_hidden_layers": 1, "hidden_size": 8, "vocab_size": 10, "intermediate_size": 16,
                "num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 4, "layer_types": [layer_type]})
        };
        let count = |layer_type, length| count_flops(&config(layer_type), length).unwrap() / 6.0;
        let weights = 8.0 * 10.0 + 3.0 * 8.0 * 16.0 + 2.0 * 8.0 * (8.0 + 4.0);
        assert_eq!(count("full_attention", 16.0), weights + 2.0 * 8.0 * 8.0);
        assert_eq!(count("sliding_attention", 16.0), weights + 2.0 * 8.0 * 3.5);
        assert_eq!(count("sliding_attention", 4.0), count("full_attention", 4.0));
    }
}
