//! A wrapper that trains in full is written back whole.

use serde_json::{Value, json};

use super::{IN_MEMORY, RELEASED, Tensor, new_tokens};
use crate::common::Sandbox;

const UNUSED: &str = "has no use for";

#[test]
fn the_language_model_trains_as_it_does_alone_and_all_else_is_copied() {
    let flags = "--num_processes 3 --per_device_train_batch_size 2 --dtype auto";
    for names in [RELEASED, IN_MEMORY] {
        let sandbox = Sandbox::with_wrapper(names);
        sandbox.tune_on_text("plain", "alone", flags).succeeds();
        assert!(!sandbox.tune_on_text("base", "out", flags).succeeds().stderr.contains(UNUSED));
        sandbox.assert_wraps("out", "alone", names);
        sandbox.assert_wraps("out/checkpoint-2", "alone/checkpoint-2", names);
        let count = |folder| sandbox.read_safetensors(&format!("{folder}/checkpoint-2/exp_avg")).len();
        assert_eq!(count("out"), count("alone"));
        let config = sandbox.json("out/config.json");
        assert_eq!([&config["dtype"], &config["text_config"]["dtype"]], ["bfloat16"; 2]);
        assert_eq!(sandbox.greedy_tokens("out"), sandbox.greedy_tokens("alone"));
    }
}

#[test]
fn a_run_resumes_ends_on_its_best_and_is_then_complete() {
    let sandbox = Sandbox::with_wrapper(RELEASED);
    // The highest loss counts as the best, so the export comes from the earlier checkpoint.
    let flags = "--dataset_test_split train --eval_strategy steps --eval_steps 2 --load_best_model_at_end \
                 --greater_is_better true --num_processes 2 --per_device_train_batch_size 3";
    let run = |out, more: &str| sandbox.tune_on_text("base", out, flags).words(more).succeeds();
    run("out", "");
    assert!(sandbox.bytes("out/model.safetensors") == sandbox.bytes("out/checkpoint-2/model.safetensors"));
    run("resumed", "--resume_from_checkpoint out/checkpoint-2");
    sandbox.assert_same_result("out/checkpoint-4", "resumed/checkpoint-4");
    sandbox.assert_same_result("out", "resumed");
    sandbox.assert_untouched("out", || run("out", "--resume_from_checkpoint true"));
    run("out", "");
    assert!(sandbox.path("out/previous-1/preprocessor_config.json").exists());
}

#[test]
fn a_flat_config_or_the_language_models_own_keeps_its_form_and_the_tensors_names() {
    for (names, model_type) in [(RELEASED, "qwen2_5_vl"), (IN_MEMORY, "qwen2")] {
        let sandbox = Sandbox::with_wrapper(names);
        sandbox.edit_json("base/config.json", |config| {
            *config = config["text_config"].take();
            config["model_type"] = json!(model_type);
        });
        let flags = &format!("--save_strategy no {}", new_tokens());
        sandbox.tune_on_text("plain", "alone", flags).succeeds();
        assert!(!sandbox.tune_on_text("base", "out", flags).succeeds().stderr.contains(UNUSED));
        sandbox.assert_wraps("out", "alone", names);
        let config = sandbox.json("out/config.json");
        assert_eq!(config["vocab_size"], sandbox.read_safetensors("out/model")["lm_head.weight"].shape[0]);
        assert_ne!(config["vocab_size"], sandbox.json("base/config.json")["vocab_size"]);
        assert_eq!(config.get("text_config"), None);
    }
}

#[test]
fn unused_tensors_of_the_language_model_get_a_warning_and_computed_buffers_are_dropped() {
    let sandbox = Sandbox::with_wrapper(RELEASED);
    let mut tensors = sandbox.read_safetensors("base/model");
    let (bias, mask) = ("model.layers.0.mlp.up_proj.bias", "model.layers.0.attention.bias");
    tensors.insert(bias.to_owned(), Tensor::filled(&[101], 1.0));
    tensors.insert(mask.to_owned(), Tensor::new("U8", &[2], [1, 0]));
    sandbox.write_safetensors("base/model", &tensors);
    let said = sandbox.tune_on_text("base", "out", "").succeeds().stderr;
    assert!(said.contains(&format!("{UNUSED} 1 stored")) && said.contains(bias), "{said}");
    let saved = sandbox.read_safetensors("out/model");
    assert!(saved[bias] == tensors[bias] && !saved.contains_key(mask));
}

#[test]
fn a_parameter_that_is_stored_twice_is_saved_once_or_refused() {
    let sandbox = Sandbox::with_wrapper(RELEASED);
    sandbox.edit_json("base/config.json", |config| config["tie_word_embeddings"] = json!(true));
    sandbox.tune_on_text("base", "out", "").run().failed(1, "the stored `lm_head.weight` differs");
    let mut tensors = sandbox.read_safetensors("base/model");
    tensors.insert("lm_head.weight".to_owned(), tensors["model.embed_tokens.weight"].clone());
    sandbox.write_safetensors("base/model", &tensors);
    sandbox.tune_on_text("base", "out", "").succeeds();
    assert!(!sandbox.read_safetensors("out/model").contains_key("lm_head.weight"));

    tensors.insert("model.language_model.norm.weight".to_owned(), Tensor::filled(&[60], 3.0));
    sandbox.write_safetensors("base/model", &tensors);
    sandbox.tune_on_text("base", "other", "").run().failed(1, "are one parameter, but they differ");
}

#[test]
fn the_plan_counts_the_tower_on_the_disk_and_not_in_memory() {
    let sandbox = Sandbox::with_wrapper(RELEASED);
    let [plain, wrapped] = ["plain", "base"].map(|model| {
        let plan =
            sandbox.shardtune("plan --json --max_length 48 --max_steps 4 --save_steps 2").on_case("qwen2");
        serde_json::from_str::<Value>(&plan.flag("model_name_or_path", model).succeeds().stdout).unwrap()
    });
    assert_eq!(wrapped["memory"]["total"].as_u64().unwrap(), plain["memory"]["total"]);
    let more = wrapped["disk_bytes"].as_u64().unwrap() - plain["disk_bytes"].as_u64().unwrap();
    // The export and two checkpoints each have the tower.
    assert_eq!(more / 2_400_000, 3);
}

#[test]
fn another_processors_template_cannot_stay_beside_the_export() {
    let sandbox = Sandbox::with_wrapper(RELEASED);
    std::fs::create_dir(sandbox.path("out")).unwrap();
    sandbox.write("out/chat_template.json", r#"{"chat_template": "Stale"}"#);
    sandbox
        .tune_on_text("base", "out", "--save_strategy no")
        .run()
        .failed(1, "chat_template.json, which no run has recorded");
}
