//! Granite 3, and the sizes of Granite 4 with neither Mamba nor experts: Llama with four constant factors.

use anyhow::{Result, ensure};

use super::llama::{self, Biases, DEFAULTS};
use crate::hf_config::HfConfig;
use crate::layers::embedding::EmbeddingScale;
use crate::mixers::mlp::Up;
use crate::spec::ModelSpec;
use crate::sublayer::BranchSpec;

pub(super) fn spec(config: HfConfig) -> Result<ModelSpec> {
    with_factors(config, llama::base(config, DEFAULTS, Biases::from_config(config)?)?)
}

pub(super) fn hybrid_spec(config: HfConfig) -> Result<ModelSpec> {
    let remedy = "take a size that is dense and all attention, such as granite-4.0-350m, 1b or micro";
    let experts: usize = config.or("num_local_experts", 8)?;
    ensure!(experts == 0, "`num_local_experts` is {experts}, and experts are not implemented; {remedy}");
    let types: Option<Vec<String>> =
        config.optional("layer_types")?.or(config.optional("layers_block_type")?);
    let is_attention = |name: &String| ["attention", "full_attention"].contains(&name.as_str());
    ensure!(
        types.is_some_and(|types| types.iter().all(is_attention)),
        "`layer_types` has Mamba layers, which are not implemented; {remedy}"
    );

    let biases = Biases::of_attention(config)?;
    let has_rope = config.optional::<String>("position_embedding_type")?.is_some_and(|name| name == "rope");
    let mut model = if has_rope {
        llama::base(config, DEFAULTS, biases)?
    } else {
        llama::without_ropes(config, DEFAULTS, biases)?
    };
    model.attentions_mut().for_each(|(_, attention)| attention.set_rope(has_rope.then_some(0)));
    let intermediate_size = config.size("shared_intermediate_size", 1024)?;
    for mlp in model.mlps_mut() {
        (mlp.input.module, mlp.up) = ("shared_mlp.input_linear", Some(Up::Fused));
        (mlp.output.module, mlp.intermediate_size) = ("shared_mlp.output_linear", intermediate_size);
    }
    with_factors(config, model)
}

fn with_factors(config: HfConfig, mut model: ModelSpec) -> Result<ModelSpec> {
    let factor = |key| config.factor(key, 1.0);
    model.embedding.scale = Some(EmbeddingScale::By(factor("embedding_multiplier")?));
    model.head.scale = Some(1.0 / factor("logits_scaling")?);
    let (scale, branch) =
        (factor("attention_multiplier")?, BranchSpec::Scale(factor("residual_multiplier")?));
    model.attentions_mut().for_each(|(_, attention)| attention.scale = scale);
    model.layers.iter_mut().flatten().for_each(|sublayer| sublayer.branch = branch);
    Ok(model)
}
