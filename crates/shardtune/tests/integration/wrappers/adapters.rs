//! Adapters on a wrapper: ours, and those that PEFT made on it or on its language model alone.

use serde_json::json;

use super::{IN_MEMORY, PROCESSOR, RELEASED, Tensor, renamed};
use crate::common::Sandbox;

const LORA: &str = "--use_peft --lora_r 2 --lora_target_modules up_proj lm_head --lora_modules_to_save norm \
                    --lora_trainable_token_indices 5";
const TOWER: &str = "base_model.model.model.visual";

fn merge(sandbox: &Sandbox, adapter: &str, base: &str, out: &str) {
    sandbox.shardtune(&format!("merge {adapter} --model_name_or_path {base} --output_dir {out}")).succeeds();
}

/// Trains `on_plain`, and merges it into `want`. The folder `peft` gets the same adapter with no record of its base,
/// and with `prefix` before its language model's names.
fn train_on_plain(sandbox: &Sandbox, prefix: &str) {
    sandbox.tune_on_text("plain", "on_plain", LORA).succeeds();
    merge(sandbox, "on_plain", "plain", "want");
    sandbox.copy_in(&sandbox.path("on_plain/adapter_config.json"), "peft/adapter_config.json");
    sandbox.edit_json("peft/adapter_config.json", |config| config["base_model_name_or_path"] = json!("base"));
    let tensors = sandbox.read_safetensors("on_plain/adapter_model");
    let tensors = renamed(tensors, "base_model.model.model.", &format!("base_model.model.{prefix}"));
    sandbox.write_safetensors("peft/adapter_model", &tensors);
}

#[test]
fn an_adapter_has_pefts_names_resumes_and_merges_into_the_whole_wrapper() {
    let sandbox = Sandbox::with_wrapper(RELEASED);
    sandbox.tune_on_text("base", "out", LORA).succeeds();
    let tensors = sandbox.read_safetensors("out/adapter_model");
    assert!(tensors.contains_key("base_model.model.model.language_model.layers.1.mlp.up_proj.lora_B.weight"));
    assert_eq!(sandbox.bytes("out/preprocessor_config.json"), PROCESSOR.as_bytes());
    sandbox
        .tune_on_text("base", "resumed", LORA)
        .words("--resume_from_checkpoint out/checkpoint-2")
        .succeeds();
    assert!(sandbox.read_safetensors("resumed/adapter_model") == tensors);
    sandbox.tune_on_text("base", "continued", LORA).words("--adapter_name_or_path out").succeeds();
    assert!(sandbox.step_losses("continued")[0] < sandbox.step_losses("out")[0]);

    // The same adapter also suits the language model alone.
    sandbox
        .shardtune("merge out --model_name_or_path plain --allow_different_base --output_dir want")
        .succeeds();
    merge(&sandbox, "out", "base", "merged");
    sandbox.assert_wraps("merged", "want", RELEASED);
    assert_eq!(sandbox.greedy_tokens("out"), sandbox.greedy_tokens("merged"));
}

#[test]
fn an_adapter_of_the_language_model_alone_merges_and_goes_on() {
    let sandbox = Sandbox::with_wrapper(IN_MEMORY);
    train_on_plain(&sandbox, "model.");
    merge(&sandbox, "peft", "base", "merged");
    sandbox.assert_wraps("merged", "want", IN_MEMORY);
    // Dropout masks follow the modules' names.
    let flags = "--use_peft --adapter_name_or_path peft --lora_dropout 0";
    for base in ["plain", "base"] {
        sandbox.tune_on_text(base, &format!("{base}-on"), flags).succeeds();
    }
    assert_eq!(sandbox.step_losses("base-on")[0], sandbox.step_losses("plain-on")[0]);
    assert!(
        sandbox.read_safetensors("base-on/adapter_model").keys().any(|name| name.contains("language_model"))
    );
}

#[test]
fn an_adapters_part_in_a_tower_is_dropped_only_if_it_changes_nothing() {
    let sandbox = Sandbox::with_wrapper(RELEASED);
    train_on_plain(&sandbox, "model.language_model.");
    let write = |b: f32, norm: f32| {
        let mut tensors = sandbox.read_safetensors("peft/adapter_model");
        tensors.extend([
            (format!("{TOWER}.blocks.0.mlp.up_proj.lora_A.weight"), Tensor::filled(&[2, 1000], 0.1)),
            (format!("{TOWER}.blocks.0.mlp.up_proj.lora_B.weight"), Tensor::filled(&[600, 2], b)),
            (format!("{TOWER}.merger.norm.weight"), Tensor::filled(&[3], norm)),
        ]);
        sandbox.write_safetensors("peft/adapter_model", &tensors);
    };
    let go_on = || sandbox.tune_on_text("base", "out", "--use_peft --adapter_name_or_path peft");
    for (b, norm, name) in [(0.1, 0.5, "blocks.0.mlp.up_proj"), (0.0, 0.6, "merger.norm")] {
        write(b, norm);
        let refusal = format!("changes a tower, in `{TOWER}.{name}");
        sandbox.shardtune("merge peft --output_dir merged").run().failed(1, &refusal);
        go_on().run().failed(1, &refusal);
        // Text never reaches a tower.
        assert_eq!(sandbox.greedy_tokens("peft"), sandbox.greedy_tokens("want"));
    }
    write(0.0, 0.5);
    merge(&sandbox, "peft", "base", "merged");
    sandbox.assert_wraps("merged", "want", RELEASED);
    go_on().succeeds();
}

#[test]
fn an_adapter_with_the_released_names_merges_like_one_with_todays() {
    let gemma3 = [("model.language_model.", "language_model.model."), ("lm_head", "language_model.lm_head")];
    for (family, renamings) in [("gemma3", &gemma3[..]), ("gpt_neox", &[("lm_head", "embed_out")])] {
        let sandbox = Sandbox::new();
        let lora = "--use_peft --lora_target_modules all-linear --lora_modules_to_save lm_head --max_steps 2";
        sandbox.sft(family, lora).succeeds();
        sandbox.shardtune("merge out --output_dir want").succeeds();
        let mut tensors = sandbox.read_safetensors("out/adapter_model");
        let mut config = String::from_utf8(sandbox.bytes("out/adapter_config.json")).unwrap();
        let in_pattern = |name: &str| name.replace('.', r"\\.");
        for (today, released) in renamings {
            tensors = renamed(tensors, today, released);
            config = config.replace(today, released);
            config =
                config.replace(&in_pattern(&format!("\"{today}")), &in_pattern(&format!("\"{released}")));
        }
        sandbox.write_safetensors("out/adapter_model", &tensors);
        sandbox.write("out/adapter_config.json", config);
        sandbox.shardtune("merge out --output_dir got").succeeds();
        assert!(sandbox.read_safetensors("got/model") == sandbox.read_safetensors("want/model"), "{family}");
    }
}
