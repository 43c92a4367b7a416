//! Gemma 4's `layer_scalar`, which the model reads and never trains, and its second table of tokens.

use super::new_tokens;
use crate::common::{Sandbox, fixture};

const SCALAR: &str = "model.language_model.layers.1.layer_scalar";
const JOB: &str =
    "--model_name_or_path base --max_steps 2 --save_steps 1 --learning_rate 1e-2 --num_processes 2";

impl Sandbox {
    fn with_gemma4() -> Self {
        let sandbox = Self::new();
        sandbox.copy_in(&fixture("gemma4").join("model"), "base");
        sandbox
    }

    #[track_caller]
    fn assert_keeps_scalar(&self, folder: &str) {
        let [saved, base] = [folder, "base"].map(|folder| self.read_safetensors(&format!("{folder}/model")));
        assert!(saved[SCALAR] == base[SCALAR] && saved.keys().eq(base.keys()), "{folder}");
    }
}

#[test]
fn a_buffer_is_copied_and_is_loaded_again_on_resume() {
    let sandbox = Sandbox::with_gemma4();
    let output = sandbox.sft("gemma4", JOB).words("--dtype bfloat16").succeeds();
    let said = output.stdout + &output.stderr;
    assert!(said.contains("of the trained weights unchanged") && !said.contains("has no use for"), "{said}");
    sandbox.assert_keeps_scalar("out");
    sandbox.assert_keeps_scalar("out/checkpoint-1");
    assert!(!sandbox.read_safetensors("out/checkpoint-1/exp_avg").contains_key(SCALAR));
    let resume = "--dtype bfloat16 --output_dir resumed --resume_from_checkpoint out/checkpoint-1";
    sandbox.sft("gemma4", JOB).words(resume).succeeds();
    sandbox.assert_same_result("out", "resumed");
}

#[test]
fn an_adapter_has_the_buffers_of_its_saved_modules_and_grows_both_tables() {
    let sandbox = Sandbox::with_gemma4();
    let lora = format!("{JOB} --use_peft --lora_modules_to_save layers.0 {}", new_tokens());
    sandbox.sft("gemma4", &lora).succeeds();
    let adapter = sandbox.read_safetensors("out/adapter_model");
    let buffers = Vec::from_iter(adapter.keys().filter(|name| name.ends_with("layer_scalar")));
    assert_eq!(buffers, ["base_model.model.model.language_model.layers.0.layer_scalar"]);
    sandbox
        .sft("gemma4", &lora)
        .words("--output_dir resumed --resume_from_checkpoint out/checkpoint-1")
        .succeeds();
    assert!(sandbox.read_safetensors("resumed/adapter_model") == adapter);

    sandbox.shardtune("merge out --output_dir merged").succeeds();
    sandbox.assert_keeps_scalar("merged");
    let [before, after] =
        ["base", "merged"].map(|name| sandbox.json(&format!("{name}/config.json"))["text_config"].take());
    assert!(after["vocab_size"].as_u64() > before["vocab_size"].as_u64());
    assert_eq!(after["vocab_size_per_layer_input"], after["vocab_size"]);
    assert_eq!(sandbox.greedy_tokens("merged"), sandbox.greedy_tokens("out"));
}
