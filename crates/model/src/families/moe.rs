//! The fields that Qwen's mixtures of experts and gpt-oss share.

use anyhow::{Result, ensure};

use crate::hf_config::HfConfig;
use crate::spec::ModelSpec;

/// transformers takes either name, and has saved both.
pub(super) fn expert_count(config: HfConfig, default: usize) -> Result<usize> {
    let [count, local] = ["num_experts", "num_local_experts"].map(|key| config.optional_size(key));
    let (count, local) = (count?, local?);
    ensure!(
        count.zip(local).is_none_or(|(a, b)| a == b),
        "`num_experts` and `num_local_experts` differ; remove one"
    );
    Ok(count.or(local).unwrap_or(default))
}

/// Reads the auxiliary loss's coefficient. PEFT has no default targets for these families, so ours yield to parameters.
pub(super) fn with_training_defaults(config: HfConfig, mut model: ModelSpec) -> Result<ModelSpec> {
    let coefficient = config.or("router_aux_loss_coef", 0.001)?;
    ensure!(coefficient >= 0.0, "`router_aux_loss_coef` is {coefficient}; it must be at least 0");
    if model.experts_and_top_k().is_some() {
        model.router_aux_loss_coef = coefficient;
    }
    model.lora.yields_to_parameters = true;
    Ok(model)
}
