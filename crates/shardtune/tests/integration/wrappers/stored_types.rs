//! What a saved model keeps of how its family's files are written.

use super::Tensor;
use crate::common::{Sandbox, fixture};

const JOB: &str = "--model_name_or_path base --max_steps 2 --learning_rate 1e-2 --save_strategy no";

#[test]
fn a_parameter_that_a_16_bit_model_stores_in_fp32_stays_so() {
    let name = "model.language_model.layers.0.linear_attn.A_log";
    let sandbox = Sandbox::new();
    sandbox.copy_in(&fixture("qwen3_5").join("model"), "base");
    let mut tensors = sandbox.read_safetensors("base/model");
    let precise = Tensor::filled(&tensors[name].shape, 2.001);
    tensors.insert(name.to_owned(), precise.clone());
    sandbox.write_safetensors("base/model", &tensors);

    sandbox.sft("qwen3_5", &format!("{JOB} --output_dir full --dtype bfloat16")).succeeds();
    sandbox.sft("qwen3_5", &format!("{JOB} --output_dir adapter --use_peft")).succeeds();
    sandbox.shardtune("merge adapter --output_dir merged --dtype auto").succeeds();
    let [full, merged] = ["full/model", "merged/model"].map(|stem| sandbox.read_safetensors(stem));
    assert!(merged[name] == precise && full[name] != precise);
    for saved in [full, merged] {
        assert_eq!([&saved[name].dtype, &saved["model.language_model.norm.weight"].dtype], ["F32", "BF16"]);
    }
}

#[test]
fn an_untied_merge_of_lfm2_loads_under_its_own_name_for_the_tie() {
    let sandbox = Sandbox::new();
    sandbox.copy_in(&fixture("lfm2").join("model"), "base");
    sandbox.edit_json("base/config.json", |config| config["tie_embedding"] = true.into());
    sandbox
        .sft("lfm2", &format!("{JOB} --output_dir out --use_peft --lora_target_modules q_proj lm_head"))
        .succeeds();
    sandbox.shardtune("merge out --output_dir merged").succeeds();
    assert_eq!(sandbox.greedy_tokens("merged"), sandbox.greedy_tokens("out"));
}
