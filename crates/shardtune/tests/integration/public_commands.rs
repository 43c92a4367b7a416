//! Flags that public commands carry, followed to the files that the run writes.

use serde_json::json;

use crate::common::{Sandbox, fixture};

#[test]
fn the_pad_token_and_use_cache_reach_the_export() {
    let sandbox = Sandbox::new();
    sandbox
        .sft("llama", "--max_steps 1 --pad_token <absent>")
        .run()
        .failed(1, "--pad_token \"<absent>\" is not a token");
    sandbox
        .sft("llama", "--max_steps 1 --pad_token <pad> --additional_special_tokens <pad> --use_cache")
        .succeeds();
    let added = sandbox.json("out/tokenizer.json")["added_tokens"].as_array().unwrap().clone();
    let id = &added.iter().find(|token| token["content"] == "<pad>").unwrap()["id"];
    assert_eq!(sandbox.json("out/tokenizer_config.json")["pad_token"], "<pad>");
    assert_eq!(&sandbox.json("out/generation_config.json")["pad_token_id"], id);
    let config = sandbox.json("out/config.json");
    assert_eq!((&config["pad_token_id"], &config["use_cache"]), (id, &json!(true)));
}

#[test]
fn a_chat_template_in_the_config_trains_as_the_same_in_a_file() {
    let sandbox = Sandbox::new();
    let template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}";
    let chat = json!({"messages": [{"role": "user", "content": "the tide"}, {"role": "assistant", "content": "is in"}]});
    sandbox.write("chats.jsonl", chat.to_string());
    sandbox.write("chat.jinja", template);
    sandbox.write("job.yaml", format!("chat_template: '{template}'"));
    let job =
        |flags| sandbox.sft("llama", "--max_steps 1 --dataset_name chats.jsonl").words(flags).succeeds();
    job("--config job.yaml");
    job("--chat_template_path chat.jinja --output_dir other");
    assert_eq!(sandbox.bytes("out/model.safetensors"), sandbox.bytes("other/model.safetensors"));
    assert_eq!(sandbox.bytes("out/chat_template.jinja"), template.as_bytes());
}

#[test]
fn wandbs_flags_win_over_its_variables() {
    let sandbox = Sandbox::new();
    let flags = "--max_steps 1 --report_to wandb mlflow --wandb_project tuning --wandb_entity team --wandb_run_group g";
    sandbox.sft("llama", flags).env("WANDB_MODE", "offline").env("WANDB_PROJECT", "other").succeeds();
    let wandb = &sandbox.events("out")[0]["sinks"]["wandb"];
    assert_eq!(
        [&wandb["address"]["project"], &wandb["address"]["entity"], &wandb["group"]],
        ["tuning", "team", "g"]
    );
}

#[test]
fn every_rank_follows_deepspeeds_file() {
    let sandbox = Sandbox::new();
    let file = json!({
        "fp16": {"enabled": true},
        "zero_optimization": {"stage": 2},
        "train_batch_size": 4,
        "train_micro_batch_size_per_gpu": 2,
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.001, "warmup_num_steps": "auto"}},
    });
    sandbox.write("zero.json", file.to_string());
    let job =
        |flags| sandbox.sft("llama", "--deepspeed zero.json --max_steps 3 --logging_steps 1").words(flags);
    job("").run().failed(1, "train_batch_size is 4, but 1 rank(s)");
    let run = job("--nproc_per_node 2").succeeds();
    assert_eq!(run.stderr.matches("trains in bf16").count(), 1, "{run:?}");
    assert_eq!(sandbox.logged("out", "learning_rate"), [0.0, 0.0, 0.001]);
}

#[test]
fn a_dataset_config_is_dropped_only_where_it_could_choose_nothing() {
    let sandbox = Sandbox::new();
    let rows = std::fs::read(fixture("llama").join("train.jsonl")).unwrap();
    sandbox.write("data/train.jsonl", &rows);
    let job = |name: &str| {
        sandbox.sft("llama", "--max_steps 1 --dataset_config english").flag("dataset_name", name).run()
    };
    for name in ["data", "data/train.jsonl"] {
        let run = job(name).with_status(0);
        assert!(format!("{run:?}").contains("--dataset_config english is not used"), "{run:?}");
    }
    sandbox.write("data/english-train.jsonl", &rows);
    job("data").failed(1, "declares no configurations");
}
