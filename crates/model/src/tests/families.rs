//! Configs as they are published, and the specs that are made of them.

use serde_json::{Value, json};

use super::{assert_refused, count, features, llama_like, opt_350m, smollm2, spec, tied, tiny, with};
use crate::{Decoder, ModelSpec};

#[test]
fn published_models_have_their_parameter_counts() {
    for (config, parameters) in [
        (opt_350m(), 331_196_416),
        (json!({"model_type": "opt"}), 125_239_296),
        (json!({"model_type": "gpt2"}), 124_439_808),
        (json!({"model_type": "llama"}), 6_738_415_616),
        (json!({"model_type": "mistral"}), 7_241_732_096),
        (smollm2(), 134_515_008),
        (llama_like("llama", [128_256, 4096, 14336, 32, 32, 8]), 8_030_261_248),
        (llama_like("qwen2", [152_064, 3584, 18944, 28, 28, 4]), 7_615_616_512),
        (tied(llama_like("qwen3", [151_936, 1024, 3072, 28, 16, 8])), 596_049_920),
        (json!({"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128}), 30_532_122_624),
        (json!({"model_type": "gpt_oss"}), 116_829_156_672),
    ] {
        assert_eq!(count(&Decoder::new(spec(&config))), parameters, "{config}");
    }
}

#[test]
fn released_configs_give_one_model_in_either_spelling() {
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/tests/configs")).unwrap();
    let paths: Vec<_> = files.map(|file| file.unwrap().path()).collect();
    assert!(!paths.is_empty());
    for path in paths {
        let file: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        let read =
            |key| ModelSpec::from_config(&file[key]).unwrap_or_else(|error| panic!("{path:?}: {error:#}"));
        assert!(read("config") == read("resaved"), "{path:?} differs as transformers 5 writes it");
        assert_eq!(count(&Decoder::new(read("config"))), file["parameters"], "{path:?}");
    }
}

#[test]
fn weight_decay_skips_the_names_that_trainer_skips() {
    for decoder in super::every_family().map(Decoder::new) {
        for parameter in decoder.parameters.iter().filter(|parameter| parameter.trainable) {
            // GPT-2's norms are skipped for their class.
            let is_skipped = ["bias", "norm", ".ln_"].iter().any(|word| parameter.name.contains(word));
            assert_eq!(parameter.decays(), !is_skipped, "{}", parameter.name);
        }
    }
}

#[test]
fn transformers_4_and_5_spell_the_same_rope_parameters() {
    let plain = spec(&with(tiny("llama"), json!({"rope_theta": 500, "rope_scaling": null})));
    let original = json!({"factor": 8.0, "original_max_position_embeddings": 64});
    for (kind, fields) in [
        ("default", json!({})),
        ("linear", json!({"factor": 2})),
        ("yarn", original.clone()),
        ("llama3", with(original, json!({"low_freq_factor": 1.0, "high_freq_factor": 4.0}))),
    ] {
        let five = with(fields.clone(), json!({"rope_type": kind, "rope_theta": 500.0}));
        let five = spec(&with(tiny("llama"), json!({"rope_parameters": five})));
        for key in ["type", "rope_type"] {
            let four = json!({"rope_theta": 500, "rope_scaling": with(fields.clone(), json!({key: kind}))});
            assert_eq!(spec(&with(tiny("llama"), four)), five, "{kind}");
        }
        assert_eq!(five == plain, kind == "default");
    }
    assert_ne!(spec(&tiny("llama")), plain);
}

#[test]
fn olmo_3_scales_only_its_full_layers_in_every_spelling() {
    let yarn = json!({"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64});
    let (theta, olmo) = (json!({"rope_theta": 500.0}), |fields| spec(&with(tiny("olmo3"), fields)));
    let full = with(yarn.clone(), theta.clone());
    let by_type = olmo(json!({"rope_parameters": {"full_attention": full, "sliding_attention": theta}}));
    assert_ne!(by_type.ropes[0], by_type.ropes[1]);
    assert_eq!(olmo(json!({"rope_parameters": full})), by_type);
    assert_eq!(olmo(json!({"rope_theta": 500.0, "rope_scaling": yarn})), by_type);
}

#[test]
fn windows_go_to_the_blocks_that_transformers_gives_them() {
    let on = json!({"use_sliding_window": true, "sliding_window": 5, "max_window_layers": 2});
    let types = json!({"layer_types": ["sliding_attention", "full_attention", "full_attention"]});
    for (family, changes, windows) in [
        ("llama", json!({"sliding_window": 5}), [None; 3]),
        ("mistral", json!({}), [Some(4096); 3]),
        ("mistral", json!({"sliding_window": null}), [None; 3]),
        ("qwen2", with(on.clone(), json!({"use_sliding_window": false})), [None; 3]),
        ("qwen2", on.clone(), [None, None, Some(5)]),
        ("qwen3", with(on, types), [Some(5), None, None]),
    ] {
        let model = spec(&with(tiny(family), changes));
        assert_eq!(
            model.attentions().map(|(_, attention)| attention.window).collect::<Vec<_>>(),
            windows,
            "{family}"
        );
    }
}

#[test]
fn a_pad_id_counts_from_either_end_and_null_is_none() {
    let pad = |family, changes| spec(&with(tiny(family), changes)).padding_token();
    assert_eq!(pad("llama", json!({"pad_token_id": -1})), Some(99));
    assert_eq!(pad("opt", json!({})), Some(1));
    assert_eq!(pad("opt", json!({"pad_token_id": null})), None);
    assert_eq!(pad("gpt2", json!({"pad_token_id": 3})), None);
}

#[test]
fn what_is_not_implemented_or_not_possible_is_refused_by_name() {
    let rope = |fields: Value| json!({"rope_scaling": fields});
    for (family, changes, words) in [
        ("mixtral", json!({}), "\"mixtral\", which is not implemented; gemma, gemma2, gemma3,"),
        ("llama", json!({"model_type": null}), "`model_type` is missing"),
        ("llama", json!({"quantization_config": {"bits": 4}}), "`quantization_config`"),
        ("llama", json!({"is_causal": false}), "`is_causal`"),
        ("llama", json!({"hidden_act": "relu2"}), "`hidden_act` is \"relu2\""),
        ("llama", json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor`"),
        ("llama", rope(json!({"type": "dynamic", "factor": 2})), "\"dynamic\""),
        ("llama", rope(json!({"rope_type": "longrope"})), "`short_factor` is missing"),
        ("llama", rope(json!({"type": "linear"})), "`factor` is missing"),
        ("llama", rope(json!({"type": "yarn", "factor": 0})), "`factor` is 0"),
        ("llama", rope(json!({"type": "llama3", "low_freq_factor": 4, "high_freq_factor": 1})), "is above"),
        ("llama", rope(json!({"full_attention": {"rope_theta": 5}})), "the same for all layers"),
        ("llama", json!({"head_dim": 7}), "an even head size"),
        ("llama", json!({"num_attention_heads": 6}), "do not divide the hidden size"),
        ("llama", json!({"num_key_value_heads": 3}), "3 key and value heads"),
        ("llama", json!({"head_dim": 8192}), "too large"),
        ("llama", json!({"hidden_size": 0}), "`hidden_size` is 0"),
        ("llama", json!({"hidden_size": "32"}), "`hidden_size` has the wrong type"),
        ("llama", json!({"vocab_size": 1_u64 << 40}), "`vocab_size`"),
        ("llama", json!({"num_hidden_layers": 5000}), "`num_hidden_layers`"),
        ("llama", json!({"pad_token_id": 100}), "`pad_token_id`"),
        ("llama", json!({"rms_norm_eps": 0}), "`rms_norm_eps`"),
        ("llama", json!({"attention_dropout": 1}), "`attention_dropout`"),
        ("qwen2", json!({"layer_types": ["full_attention"]}), "1 entries for 3 layers"),
        ("qwen2", json!({"layer_types": vec!["sliding_attention"; 3]}), "no window"),
        ("qwen3", json!({"layer_types": vec!["linear_attention"; 3]}), "\"linear_attention\""),
        ("opt", json!({"layerdrop": 0.1}), "`layerdrop`"),
        ("gpt2", json!({"add_cross_attention": true}), "`add_cross_attention`"),
        ("gpt2", json!({"pruned_heads": {"0": [1]}}), "`pruned_heads`"),
    ] {
        assert_refused(ModelSpec::from_config(&with(tiny(family), changes)), words);
    }
    let text = |fields: Value| json!({"text_config": fields});
    for (family, changes, words) in [
        ("gemma3_text", json!({"use_bidirectional_attention": true}), "only causal attention"),
        ("gemma3_text", json!({"rope_parameters": {"rope_theta": 5}}), "a set for \"sliding_attention\""),
        ("gemma3_text", rope(json!({"type": "longrope"})), "only one type of layer"),
        ("gemma2", json!({"attn_logit_softcapping": 0}), "`attn_logit_softcapping` is 0"),
        ("gemma4_text", json!({"enable_moe_block": true}), "`enable_moe_block` needs `top_k_experts`"),
        ("qwen3_moe", json!({"num_experts_per_tok": 6}), "a layer has only 5"),
        ("qwen3_moe", json!({"num_experts": 1 << 20}), "the most is 16384"),
        ("qwen3_moe", json!({"num_local_experts": 6}), "`num_local_experts` differ"),
        ("gpt_oss", json!({"router_aux_loss_coef": -1}), "`router_aux_loss_coef` is -1"),
        (
            "gpt_oss",
            json!({"quantization_config": {"quant_method": "awq"}}),
            "only bitsandbytes, FP8 and MXFP4",
        ),
        ("gemma4_text", json!({"num_kv_shared_layers": 3}), "no earlier layer of its type"),
        ("gemma4_text", json!({"num_kv_shared_layers": 9}), "no earlier layer of its type"),
        ("gemma4_text", json!({"vocab_size_per_layer_input": 99}), "without a row"),
        ("gemma4_text", json!({"per_layer_config": {"1": {"sliding_window": 9}}}), "sets `sliding_window`"),
        ("gpt_neox", json!({"rotary_pct": 0.1}), "an even head size"),
        ("granite", json!({"logits_scaling": 1e-60}), "outside the range of float32"),
        ("granitemoehybrid", json!({"num_local_experts": 4}), "experts are not implemented"),
        ("granitemoehybrid", json!({"layer_types": vec!["mamba"; 4]}), "Mamba"),
        ("lfm2", json!({"conv_L_cache": 9}), "`conv_L_cache` is 9"),
        ("lfm2", json!({"block_ffn_dim_multiplier": 1e30}), "makes the MLP"),
        ("phi3", json!({"partial_rotary_factor": 1}), "must have 4 numbers"),
        ("qwen3_5_text", json!({"linear_num_key_heads": 3}), "does not divide 4 value heads"),
        ("qwen3_5_text", json!({"linear_key_head_dim": 256}), "the most is 128"),
        ("qwen3_5", text(json!({"hidden_size": 0})), "in `text_config`: `hidden_size` is 0"),
        ("qwen3_5", text(json!([])), "must be an object"),
        ("mistral3", text(json!({"model_type": "mistral4"})), "mistral3 holds mistral or"),
        ("gemma3", json!({"quantization_config": {"bits": 4}}), "`quantization_config`"),
    ] {
        assert_refused(ModelSpec::from_config(&with(with(tiny(family), features(family)), changes)), words);
    }
}
