//! Multimodal checkpoints, which hold a language model beside towers for images or sound. Only that model is read.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::hf_config::HfConfig;
use crate::spec::ModelSpec;

pub(super) struct Wrapper {
    pub(super) model_type: &'static str,
    /// The types that its `text_config` may have. The first is the default.
    text_types: &'static [&'static str],
    stored_prefixes: &'static [(&'static str, &'static str)],
}

const LLAVA_PREFIXES: &[(&str, &str)] =
    &[("model.language_model.", "language_model.model."), ("lm_head.", "language_model.lm_head.")];

pub(super) const WRAPPERS: &[Wrapper] = &[
    Wrapper { model_type: "gemma3", text_types: &["gemma3_text"], stored_prefixes: LLAVA_PREFIXES },
    Wrapper { model_type: "gemma4", text_types: &["gemma4_text"], stored_prefixes: &[] },
    Wrapper { model_type: "gemma4_unified", text_types: &["gemma4_unified_text"], stored_prefixes: &[] },
    Wrapper {
        model_type: "mistral3",
        text_types: &["mistral", "ministral", "ministral3"],
        stored_prefixes: LLAVA_PREFIXES,
    },
    Wrapper {
        model_type: "qwen2_5_vl",
        text_types: &["qwen2_5_vl_text"],
        stored_prefixes: &[("model.language_model.", "model.")],
    },
    Wrapper { model_type: "qwen3_5", text_types: &["qwen3_5_text"], stored_prefixes: &[] },
    Wrapper { model_type: "qwen3_5_moe", text_types: &["qwen3_5_moe_text"], stored_prefixes: &[] },
    Wrapper { model_type: "qwen3_vl", text_types: &["qwen3_vl_text"], stored_prefixes: &[] },
];

impl Wrapper {
    pub(super) fn spec(&self, config: HfConfig) -> Result<ModelSpec> {
        let mut model = match config.raw("text_config") {
            Some(text) => self.text_spec(HfConfig(text)).context("in `text_config`")?,
            // Qwen2.5-VL was released with the language model's fields at the top level.
            None if self.model_type == "qwen2_5_vl" => super::language_model(self.text_types[0], config)?,
            None => self.text_spec(HfConfig(&Value::Null))?,
        };
        let (text_is_tied, is_tied) = (model.embedding.tied, config.optional("tie_word_embeddings")?);
        model.embedding.tied = match self.model_type {
            "qwen2_5_vl" => text_is_tied || is_tied == Some(true),
            // transformers 5 writes true here by default, even for the sizes that have a head of their own.
            "mistral3" => text_is_tied && is_tied != Some(false),
            _ => is_tied.unwrap_or(text_is_tied),
        };
        // Gemma 3's wrapper has a head of its own, which knows no cap.
        if self.model_type == "gemma3" {
            model.head.softcap = None;
        }
        model.base_module = "model.language_model";
        model.stored_prefixes = self.stored_prefixes;
        model.is_wrapped = true;
        Ok(model)
    }

    fn text_spec(&self, text: HfConfig) -> Result<ModelSpec> {
        ensure!(text.0.is_object() || text.0.is_null(), "it must be an object");
        let given: Option<String> = text.optional("model_type")?;
        // Some releases give the text config the wrapper's own type.
        let model_type =
            given.as_deref().filter(|&given| given != self.model_type).unwrap_or(self.text_types[0]);
        ensure!(
            self.text_types.contains(&model_type),
            "`model_type` is {model_type:?}, but {} holds {}",
            self.model_type,
            self.text_types.join(" or ")
        );
        super::language_model(model_type, text)
    }
}
