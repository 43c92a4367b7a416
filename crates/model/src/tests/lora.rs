//! Which parameters an adapter's config makes, and how they start.

use serde_json::{Value, json};

use super::{adapt, assert_refused, count, features, opt_350m, smollm2, spec, tied, tiny, with};
use crate::{Decoder, LoraSource, Naming};

fn wrapper() -> Value {
    json!({"model_type": "qwen2_5_vl", "text_config": tiny("qwen2_5_vl_text")})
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
fn a_wrappers_saved_config_matches_only_its_language_model() {
    for (lora, pattern, saved_modules) in [
        (
            json!({}),
            r"model\.language_model\.layers\.\d+\.(self_attn\.q_proj|self_attn\.v_proj)",
            json!(null),
        ),
        (
            json!({"target_modules": ["up_proj"], "layers_to_transform": [0, 2], "modules_to_save": ["norm"]}),
            r"model\.language_model\.layers\.(0|2)\.(mlp\.up_proj)",
            json!(["model.language_model.norm"]),
        ),
        (
            json!({"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["1.mlp", "1.mlp.up_proj"]}),
            r"model\.language_model\.embed_tokens|lm_head",
            json!(["model.language_model.layers.1.mlp"]),
        ),
    ] {
        let first = adapt(&wrapper(), lora).unwrap();
        let saved = first.adapter_config.clone().unwrap();
        assert_eq!((&saved["target_modules"], &saved["modules_to_save"]), (&json!(pattern), &saved_modules));
        assert_eq!(saved.get("layers_to_transform"), None);
        let again = Decoder::with_lora(spec(&wrapper()), &saved, LoraSource::File).unwrap();
        assert_eq!((again.parameters, again.adapter_config), (first.parameters, first.adapter_config));
    }
}

#[test]
fn a_name_in_a_tower_is_refused() {
    for lora in [
        json!({"target_modules": ["q_proj", "qkv"]}),
        json!({"target_modules": ".*visual.*"}),
        json!({"modules_to_save": ["merger"]}),
    ] {
        assert_refused(adapt(&wrapper(), lora), "the towers do not train");
    }
}

#[test]
fn a_config_with_older_names_makes_the_same_adapter() {
    let config = |prefix: &str| {
        json!({
            "target_modules": format!(r"{prefix}\.layers\.[01]\..*[qv]_proj"),
            "exclude_modules": [format!("{prefix}.layers.1.self_attn.v_proj")],
            "modules_to_save": [format!("{prefix}.norm")],
            "rank_pattern": {format!("^{prefix}.layers.0.self_attn.q_proj"): 3},
            "alpha_pattern": {format!("^{prefix}.layers.1.self_attn.q_proj"): 5},
            "trainable_token_indices": {format!("{prefix}.embed_tokens"): [7]},
        })
    };
    let want = adapt(&wrapper(), config("model.language_model")).unwrap();
    let renamed = Decoder::new(spec(&wrapper())).renamed_adapter_config(&config("model"), Naming::Released);
    let got = adapt(&wrapper(), renamed.unwrap()).unwrap();
    assert_eq!(Vec::from_iter(got.adapters.iter().map(|adapter| adapter.scale)), [8.0 / 3.0, 1.0, 5.0 / 8.0]);
    assert_eq!((got.parameters, got.trainable_tokens), (want.parameters, want.trainable_tokens));
}

#[test]
fn layers_to_transform_does_not_narrow_a_full_name() {
    let adapted = |decoder: Decoder| {
        let modules = decoder.adapters.iter().map(|adapter| decoder.parameters[adapter.weight].module());
        Vec::from_iter(modules.map(str::to_owned))
    };
    let targets = ["q_proj", "embed_tokens", "model.layers.0.mlp.up_proj", "lm_head"];
    let lora = json!({"target_modules": targets, "layers_to_transform": [1]});
    for config in [tiny("llama"), tied(tiny("llama"))] {
        assert_eq!(
            adapted(adapt(&config, lora.clone()).unwrap()),
            ["model.layers.0.mlp.up_proj", "model.layers.1.self_attn.q_proj", "lm_head"]
        );
    }
    let renamed = Decoder::new(spec(&wrapper())).renamed_adapter_config(&lora, Naming::Released).unwrap();
    let expected = [
        "lm_head",
        "model.language_model.layers.0.mlp.up_proj",
        "model.language_model.layers.1.self_attn.q_proj",
    ];
    assert_eq!(renamed["target_modules"], json!(expected));
}

#[test]
fn a_default_target_that_the_model_lacks_is_left_out() {
    let mut model = spec(&tiny("llama"));
    model.lora.target_modules = &["in_proj", "v_proj"];
    let decoder = Decoder::with_lora(model, &json!({}), LoraSource::Flags).unwrap();
    assert_eq!(decoder.adapter_config.unwrap()["target_modules"], json!(["v_proj"]));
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
        (json!({"use_qalora": true}), "`use_qalora`"),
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
fn a_tie_is_undone_only_where_the_head_and_the_embedding_differ() {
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
        decoder.parameters[index].init_adapter(1, 0, &mut values);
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
        decoder.parameters[index].init_adapter(seed, first, &mut values);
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
fn gpt_neoxs_head_may_have_its_released_name() {
    for key in ["target_modules", "modules_to_save"] {
        let saved = |head| adapt(&tiny("gpt_neox"), json!({key: ["dense", head]})).unwrap().saved_tensors();
        assert_eq!(saved("embed_out"), saved("lm_head"));
    }
}

#[test]
fn the_experts_of_qwen3_are_also_named_as_the_modules_that_they_were() {
    let model = with(tiny("qwen3_moe"), features("qwen3_moe"));
    let lora = json!({"r": 2, "lora_alpha": 3, "target_modules": ["q_proj", "gate", "gate_proj", "up_proj"]});
    let first = adapt(&model, lora).unwrap();
    let saved = first.adapter_config.clone().unwrap();
    assert_eq!(saved["target_modules"], json!(["q_proj", "gate_proj", "up_proj"]), "one layer is dense");
    assert_eq!(saved["target_parameters"], json!(["gate.weight", "gate_up_proj"]));
    assert_eq!(saved["rank_pattern"], json!({r".*\.gate_up_proj": 4}));
    assert!(first.adapters.iter().all(|adapter| adapter.scale == 1.5));
    let again = Decoder::with_lora(spec(&model), &saved, LoraSource::File).unwrap();
    assert_eq!((count(&again), again.saved_tensors()), (count(&first), first.saved_tensors()));
    let counted = adapt(&model, json!({"target_modules": r".*\.1\.mlp\.experts\.\d+\.down_proj"})).unwrap();
    assert_eq!(
        counted.adapter_config.unwrap()["target_parameters"],
        json!(["model.layers.1.mlp.experts.down_proj"])
    );
}

#[test]
fn adapters_on_experts_that_peft_would_not_make_are_refused() {
    for (family, lora, words) in [
        ("qwen3_moe", json!({"target_modules": ["up_proj"]}), "name both"),
        ("qwen3_moe", json!({"target_modules": "all-linear", "lora_dropout": 0.1}), "--lora_dropout 0"),
        ("qwen3_moe", json!({"target_modules": "all-linear", "modules_to_save": ["gate"]}), "to train whole"),
        ("qwen3_moe", json!({"target_modules": r".*experts\.[01]\.down_proj"}), "2 of the 5 experts"),
        ("gpt_oss", json!({"target_modules": ["down_proj"]}), "The experts take --lora_target_parameters"),
        ("gpt_oss", json!({"target_modules": ["router"]}), "--lora_target_parameters router.weight"),
        ("gpt_oss", json!({"target_parameters": ["up_proj"]}), "matches no parameter"),
        ("gpt_oss", json!({"target_parameters": ["down_proj_bias"]}), "the choices are experts.down_proj"),
        ("llama", json!({"target_modules": ["q_proj"], "target_parameters": ["q_proj.weight"]}), "in both"),
    ] {
        assert_refused(adapt(&with(tiny(family), features(family)), lora), words);
    }
}
