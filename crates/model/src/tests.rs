//! Configs as they are published, and what is made of them. The mathematics is checked by the parity cases.

use std::rc::Rc;

use kernels::{Backend, Cpu, Dtype, Isa, fold_in};
use serde_json::{Value, json};

use crate::{DecodeSession, Decoder, LoraSource, ModelSpec, Parameter, Runtime};

fn with(mut config: Value, changes: Value) -> Value {
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn describe(config: &Value) -> ModelSpec {
    ModelSpec::from_config(config).unwrap()
}

fn count(decoder: &Decoder) -> usize {
    decoder.parameters.iter().filter(|parameter| parameter.trainable).map(Parameter::elements).sum()
}

fn llama_like(family: &str, [vocabulary, width, mlp, layers, heads, kv_heads]: [usize; 6]) -> Value {
    json!({
        "model_type": family, "vocab_size": vocabulary, "hidden_size": width, "intermediate_size": mlp,
        "num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads,
    })
}

fn tiny(family: &str) -> Value {
    llama_like(family, [100, 32, 48, 3, 4, 2])
}

fn tied(config: Value) -> Value {
    with(config, json!({"tie_word_embeddings": true}))
}

fn opt_350m() -> Value {
    json!({
        "model_type": "opt", "hidden_size": 1024, "word_embed_proj_dim": 512, "ffn_dim": 4096,
        "num_hidden_layers": 24, "num_attention_heads": 16, "do_layer_norm_before": false,
    })
}

fn smollm2() -> Value {
    tied(llama_like("llama", [49152, 576, 1536, 30, 9, 3]))
}

fn adapt(config: &Value, lora: Value) -> anyhow::Result<Decoder> {
    Decoder::with_lora(describe(config), &lora, LoraSource::Flags)
}

#[track_caller]
fn assert_refused<T>(outcome: anyhow::Result<T>, words: &str) {
    let error = format!("{:#}", outcome.err().expect(words));
    assert!(error.contains(words), "no {words:?} in: {error}");
}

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
    ] {
        assert_eq!(count(&Decoder::new(describe(&config))), parameters, "{config}");
    }
}

#[test]
fn transformers_4_and_5_spell_the_same_rotary_settings() {
    let plain = describe(&with(tiny("llama"), json!({"rope_theta": 500, "rope_scaling": null})));
    let original = json!({"factor": 8.0, "original_max_position_embeddings": 64});
    for (kind, fields) in [
        ("default", json!({})),
        ("linear", json!({"factor": 2})),
        ("yarn", original.clone()),
        ("llama3", with(original, json!({"low_freq_factor": 1.0, "high_freq_factor": 4.0}))),
    ] {
        let five = with(fields.clone(), json!({"rope_type": kind, "rope_theta": 500.0}));
        let five = describe(&with(tiny("llama"), json!({"rope_parameters": five})));
        for key in ["type", "rope_type"] {
            let four = json!({"rope_theta": 500, "rope_scaling": with(fields.clone(), json!({key: kind}))});
            assert_eq!(describe(&with(tiny("llama"), four)), five, "{kind}");
        }
        assert_eq!(five == plain, kind == "default");
    }
    assert_ne!(describe(&tiny("llama")), plain);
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
        let model = describe(&with(tiny(family), changes));
        assert_eq!(model.attention.iter().map(|span| span.window).collect::<Vec<_>>(), windows, "{family}");
    }
}

#[test]
fn a_pad_id_counts_from_either_end_and_null_is_none() {
    let pad = |family, changes| describe(&with(tiny(family), changes)).padding_token;
    assert_eq!(pad("llama", json!({"pad_token_id": -1})), Some(99));
    assert_eq!(pad("opt", json!({})), Some(1));
    assert_eq!(pad("opt", json!({"pad_token_id": null})), None);
    assert_eq!(pad("gpt2", json!({"pad_token_id": 3})), None);
}

#[test]
fn what_is_not_implemented_or_not_possible_is_refused_by_name() {
    let rope = |fields: Value| json!({"rope_scaling": fields});
    for (family, changes, words) in [
        ("mixtral", json!({}), "\"mixtral\", which is not implemented"),
        ("llama", json!({"model_type": null}), "`model_type` is missing"),
        ("llama", json!({"quantization_config": {"bits": 4}}), "`quantization_config`"),
        ("llama", json!({"is_causal": false}), "`is_causal`"),
        ("llama", json!({"hidden_act": "relu2"}), "`hidden_act` is \"relu2\""),
        ("llama", json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor`"),
        ("llama", rope(json!({"type": "dynamic", "factor": 2})), "\"dynamic\""),
        ("llama", rope(json!({"rope_type": "longrope"})), "\"longrope\""),
        ("llama", rope(json!({"type": "linear"})), "`factor` is missing"),
        ("llama", rope(json!({"type": "yarn", "factor": 0})), "`factor` is 0"),
        ("llama", rope(json!({"type": "llama3", "low_freq_factor": 4, "high_freq_factor": 1})), "is above"),
        ("llama", rope(json!({"full_attention": {"rope_theta": 5}})), "the same for all layers"),
        ("llama", json!({"head_dim": 7}), "an even head size"),
        ("llama", json!({"num_attention_heads": 6}), "do not divide the width"),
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
}

#[test]
fn adapters_train_as_many_parameters_as_peft_counts() {
    for (config, lora, parameters) in [
        (opt_350m(), json!({"r": 16}), 1_572_864),
        (json!({"model_type": "gpt2"}), json!({"r": 8}), 294_912),
        (json!({"model_type": "llama"}), json!({"r": 8}), 4_194_304),
        (json!({"model_type": "llama"}), json!({"r": 64, "target_modules": "all-linear"}), 159_907_840),
    ] {
        assert_eq!(count(&adapt(&config, lora).unwrap()), parameters, "{config}");
    }
}

#[test]
fn the_scale_is_alpha_over_the_rank_or_its_root() {
    let scale = |root| {
        adapt(&tiny("llama"), json!({"r": 4, "lora_alpha": 6, "use_rslora": root})).unwrap().adapters[0].scale
    };
    assert_eq!([scale(false), scale(true)], [1.5, 3.0]);
}

#[test]
fn a_saved_config_makes_the_same_adapter_again() {
    let lora =
        json!({"target_modules": "all-linear", "modules_to_save": ["wte"], "ensure_weight_tying": true});
    let first = adapt(&tiny("gpt2"), lora).unwrap();
    let saved = first.adapter_config.clone().unwrap();
    assert_eq!(saved["target_modules"], json!(["c_attn", "c_fc", "c_proj"]));
    assert_eq!(saved["modules_to_save"], json!(["wte", "lm_head"]));
    assert_eq!(adapt(&tiny("gpt2"), saved).unwrap().saved_tensors(), first.saved_tensors());
    let of_table =
        first.saved_tensors().into_iter().filter(|&(_, index)| Some(index) == first.tied_parameter());
    let names: Vec<String> = of_table.map(|(name, _)| name).collect();
    assert_eq!(names, ["base_model.model.transformer.wte.weight", "base_model.model.lm_head.weight"]);
}

#[test]
fn adapters_that_cannot_be_trained_are_refused_by_name() {
    for (lora, words) in [
        (json!({"target_modules": ["q_proj", "query"]}), "query matches no layer; this model has down_proj,"),
        (json!({"target_modules": ["proj"]}), "proj matches no layer"),
        (json!({"target_modules": "q_pro."}), "match no linear layer"),
        (json!({"target_modules": "(q"}), "regular expression"),
        (json!({"target_modules": ["lm_head"], "trainable_token_indices": [3]}), "PEFT cannot combine"),
        (json!({"target_modules": ["embed_tokens"], "trainable_token_indices": [3]}), "as well"),
        (json!({"trainable_token_indices": [100]}), "100 is outside"),
        (json!({"trainable_token_indices": [3, 3]}), "listed twice"),
        (json!({"trainable_token_indices": [-1]}), "`trainable_token_indices`"),
        (json!({"trainable_token_indices": {"q_proj": [3]}}), "names `q_proj`"),
        (json!({"target_modules": ["norm"]}), "`model.norm` cannot have an adapter"),
        (json!({"modules_to_save": ["score"]}), "score matches no module"),
        (json!({"modules_to_save": ["self_attn"]}), "no linear layer that is frozen"),
        (
            json!({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": true, "target_modules": ["lm_head"]}),
            "which trains whole",
        ),
        (json!({"r": 0}), "rank is 0"),
        (json!({"rank_pattern": {"v_proj": 1 << 20}}), "rank is 1048576"),
        (json!({"lora_alpha": 0}), "`lora_alpha`"),
        (json!({"use_dora": true}), "`use_dora`"),
        (json!({"lora_bias": true}), "`lora_bias`"),
        (json!({"a_future_variant": {"on": 1}}), "`a_future_variant`"),
        (json!({"bias": "all"}), "`bias`"),
        (json!({"peft_type": "IA3"}), "`peft_type`"),
        (json!({"task_type": "SEQ_CLS"}), "`task_type`"),
        (json!({"init_lora_weights": "pissa"}), "`init_lora_weights`"),
    ] {
        assert_refused(adapt(&tied(tiny("llama")), lora), words);
    }
}

#[test]
fn a_tie_is_parted_only_where_the_head_and_the_embedding_differ() {
    for (lora, is_tied) in [
        (json!({"trainable_token_indices": [3]}), true),
        (json!({"trainable_token_indices": {"embed_tokens": [3], "lm_head": [3]}}), true),
        (json!({"trainable_token_indices": {"embed_tokens": [3], "lm_head": [4]}}), false),
        (json!({"modules_to_save": ["lm_head"], "ensure_weight_tying": true}), true),
        (json!({"modules_to_save": ["lm_head"]}), false),
        (json!({"target_modules": ["lm_head"], "ensure_weight_tying": true}), false),
    ] {
        assert_eq!(adapt(&tied(tiny("llama")), lora.clone()).unwrap().spec.is_tied(), is_tied, "{lora}");
    }
}

#[test]
fn a_new_adapter_of_the_embedding_is_zero_and_standard_normal() {
    let decoder = adapt(&smollm2(), json!({"r": 16, "target_modules": ["embed_tokens"]})).unwrap();
    let [a, b] = [decoder.adapters[0].a, decoder.adapters[0].b].map(|index| {
        let mut values = vec![f32::NAN; decoder.parameters[index].elements()];
        decoder.parameters[index].draw(1, 0, &mut values);
        values
    });
    let moment = |power| b.iter().map(|value| value.powi(power)).sum::<f32>() / b.len() as f32;
    assert!(a.iter().all(|&value| value == 0.0));
    assert!(moment(1).abs() < 0.05 && (moment(2) - 1.0).abs() < 0.05 && (moment(4) - 3.0).abs() < 0.4);
}

#[test]
fn a_new_adapter_is_uniform_and_zero_however_it_is_sliced() {
    let decoder = adapt(&smollm2(), json!({"r": 16})).unwrap();
    let draw = |index: usize, seed, first| {
        let mut values = vec![f32::NAN; decoder.parameters[index].elements() - first];
        decoder.parameters[index].draw(seed, first, &mut values);
        values
    };
    let (adapter, bound) = (decoder.adapters[0], 1.0 / 24.0);
    let a = draw(adapter.a, 1, 0);
    for quarter in [-1.0, -0.5, 0.0, 0.5] {
        let inside = a.iter().filter(|&value| (quarter..quarter + 0.5).contains(&(value / bound))).count();
        assert!(inside.abs_diff(a.len() / 4) < 200, "{inside} of {}", a.len());
    }
    assert!(a.iter().all(|value| value.abs() <= bound));
    assert_eq!(draw(adapter.a, 1, 1001), a[1001..]);
    assert!(draw(adapter.a, 2, 0) != a && draw(decoder.adapters[1].a, 1, 0) != a);
    assert!(draw(adapter.b, 1, 0).iter().all(|&value| value == 0.0));
}

#[test]
fn frozen_layers_keep_less_and_those_below_the_first_adapter_nothing() {
    let kept = |decoder: Decoder| decoder.footprint(Dtype::Bf16, 512, Some(0)).unwrap().activations;
    let (full, queries) =
        (kept(Decoder::new(describe(&smollm2()))), kept(adapt(&smollm2(), json!({})).unwrap()));
    let last = kept(adapt(&smollm2(), json!({"layers_to_transform": 29})).unwrap());
    assert!(queries < full && last < queries / 20, "{full}, {queries}, {last}");
}

#[test]
fn memory_is_linear_in_the_tokens_and_holds_one_chunk_of_logits() {
    let total = |vocabulary: usize, tokens| {
        let decoder = Decoder::new(describe(&with(smollm2(), json!({"vocab_size": vocabulary}))));
        let footprint = decoder.footprint(Dtype::Bf16, tokens, Some(30)).unwrap();
        footprint.activations + footprint.workspace
    };
    assert!(total(49152, 16384) <= 4 * total(49152, 4096));
    assert!(total(1 << 20, 16384) <= total(49152, 16384) * 21 / 20);
}

#[test]
fn the_cache_gives_the_logits_of_the_whole_text() {
    let small = json!({"vocab_size": 100, "hidden_size": 32, "ffn_dim": 48, "word_embed_proj_dim": 16});
    for config in [
        tiny("qwen3"),
        with(tiny("mistral"), json!({"sliding_window": 4})),
        with(opt_350m(), with(small, json!({"num_hidden_layers": 2, "num_attention_heads": 4}))),
        json!({"model_type": "gpt2", "vocab_size": 100, "n_embd": 30, "n_head": 3, "n_layer": 2}),
    ] {
        let (decoder, tokens) = (Decoder::new(describe(&config)), [5, 9, 77, 3, 41, 9, 12, 60, 2]);
        let device = Rc::new(Cpu::new(Isa::choose().unwrap(), 1).unwrap());
        let random = |(parameter, key): (&Parameter, u64)| {
            let value = |element| (fold_in(key, element) % 2001) as f32 / 2000.0 - 0.5;
            let tensor = device.allocate(1, parameter.elements(), Dtype::F32).unwrap();
            device.write(&Vec::from_iter((0..tensor.len() as u64).map(value)), &tensor).unwrap();
            tensor
        };
        let weights: Vec<_> = decoder.parameters.iter().zip(0..).map(random).collect();
        let runtime = Runtime::new(device.clone(), Dtype::F32, &decoder.spec, 9).unwrap();
        let fresh = || DecodeSession::new(&decoder, &runtime, weights.clone(), 9).unwrap();
        let mut cached = fresh();
        cached.feed(&tokens[..2]).unwrap();
        for end in 3..=tokens.len() {
            let (got, want) =
                (cached.feed(&tokens[end - 1..end]).unwrap(), fresh().feed(&tokens[..end]).unwrap());
            assert!(got.iter().zip(&want).all(|(a, b)| (a - b).abs() < 1e-5), "{config} at {end}");
        }
    }
}
