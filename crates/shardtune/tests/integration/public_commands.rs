//! Flags that public commands carry, followed to the files that the run writes.

use serde_json::json;

use crate::common::{Sandbox, TestCommand, fixture};

/// Returns `shardtune LINE` for one step on 60 pairs, into the folder `out`.
fn on_pairs(sandbox: &Sandbox, line: &str) -> TestCommand {
    let pair =
        |n| json!({"prompt": format!("the tide of day {n}"), "chosen": " is in", "rejected": " is out"});
    sandbox.write("pairs.jsonl", (0..60).map(|n| format!("{}\n", pair(n))).collect::<String>());
    sandbox
        .shardtune(line)
        .on_case("llama")
        .words("--dataset_name pairs.jsonl --max_steps 1 --output_dir out")
}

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

#[test]
fn an_older_dpo_command_reaches_every_rank_and_the_card() {
    let sandbox = Sandbox::new();
    let line = "launch --num_processes 2 examples/scripts/dpo.py --no_remove_unused_columns --sanity_check \
                --max_prompt_length 4 --max_target_length 8 --rpo_alpha 0.5 --use_peft --per_device_train_batch_size 5";
    on_pairs(&sandbox, line).succeeds();
    let config = &sandbox.events("out")[0]["config"];
    assert_eq!((&config["loss_type"], &config["learning_rate"]), (&json!(["sigmoid"]), &json!(1e-6)));
    assert_eq!(sandbox.json("out/trainer_state.json")["epoch"], 10.0 / 50.0);
    let card = String::from_utf8(sandbox.bytes("out/README.md")).unwrap();
    assert!(
        card.contains(", dpo, shardtune]") && card.contains("by direct preference optimization"),
        "{card}"
    );
}

#[test]
fn a_run_of_one_command_is_not_resumed_by_another() {
    let sandbox = Sandbox::new();
    on_pairs(&sandbox, "dpo").succeeds();
    let resume = |line| on_pairs(&sandbox, line).words("--resume_from_checkpoint true");
    assert!(resume("dpo").succeeds().stdout.contains("is complete"));
    resume("dpo --beta 0.2").run().failed(1, "--beta from 0.1 to 0.2");
    resume("kto").run().failed(1, "it is a run of dpo, which kto cannot continue");
    resume("kto").words("--max_steps 2").run().failed(1, "it is a run of dpo");
    assert!(
        resume("dpo --beta 0.2").words("--max_steps 2").succeeds().stderr.contains("--beta from 0.1 to 0.2")
    );
}
