//! Adapters from start to merge. `interop/checks/lora.py` compares their numbers and files with PEFT's.

use std::collections::BTreeMap;

use hub::{ModelFiles, Weights};
use rustix::process::Signal;
use serde_json::json;

use crate::common::output::send_signal;
use crate::common::{Sandbox, fixture};

const LORA: &str = "--use_peft --lora_r 3 --lora_dropout 0.2 --lora_target_modules all-linear";
/// Every step takes all 24 rows, which are evaluated too, before the first step and after the last.
const JOB: &str = "--bf16 false --learning_rate 1e-2 --max_steps 3 --logging_steps 1 --dataset_test_split train \
                   --eval_strategy steps --eval_steps 3 --eval_on_start --per_device_train_batch_size 24 \
                   --save_strategy no";

fn adapter(sandbox: &Sandbox, out: &str) -> BTreeMap<String, Vec<f32>> {
    let weights =
        Weights::open(&ModelFiles::find_adapter(sandbox.path(out).to_str().unwrap()).unwrap()).unwrap();
    let read = |name: &str| {
        let mut values = vec![0.0; weights.shape(name).unwrap().iter().product()];
        weights.read(name, 0, &mut values).unwrap();
        (name.to_owned(), values)
    };
    weights.names().map(read).collect()
}

#[track_caller]
fn assert_near(got: f64, want: f64) {
    assert!((got - want).abs() <= 1e-5 * want, "{got} is not {want}");
}

#[test]
fn an_adapter_trains_alike_on_any_ranks_and_strategy() {
    for family in ["opt350", "gpt2"] {
        let sandbox = Sandbox::new();
        let train = |out: &str, flags: &str| {
            sandbox.sft(family, &format!("{JOB} {LORA} --output_dir {out} {flags}")).succeeds();
            [sandbox.logged(out, "loss"), sandbox.logged(out, "grad_norm"), sandbox.logged(out, "eval_loss")]
                .concat()
        };
        let one_rank = train("one_rank", "");
        assert!(one_rank.len() == 8 && one_rank[7] < one_rank[6], "{one_rank:?}");
        for strategy in
            ["FULL_SHARD", "SHARD_GRAD_OP --micro_batch_tokens 60", "NO_SHARD --gradient_checkpointing"]
        {
            let flags = format!(
                "--num_processes 3 --per_device_train_batch_size 8 --fsdp_sharding_strategy {strategy}"
            );
            train(&strategy[..4], &flags)
                .into_iter()
                .zip(&one_rank)
                .for_each(|(got, &want)| assert_near(got, want));
        }
    }
}

#[test]
fn a_new_adapter_has_the_same_bits_on_any_ranks_and_others_under_another_seed() {
    let sandbox = Sandbox::new();
    let [one, five, reseeded] = [(1, 7), (5, 7), (1, 8)].map(|(ranks, seed)| {
        let flags = format!("{LORA} --max_steps 1 --learning_rate 0 --num_processes {ranks} --seed {seed}");
        sandbox.sft("qwen2", &flags).succeeds();
        adapter(&sandbox, "out")
    });
    assert!(one == five && one != reseeded);
    assert!(
        one.iter().all(|(name, values)| values.iter().all(|&value| value == 0.0) == name.contains("lora_B"))
    );
}

#[test]
fn merging_and_further_training_both_begin_where_training_ended() {
    for (family, flags, is_tied) in [
        ("gpt2", "--lora_modules_to_save wte", true),
        ("opt350", "--use_rslora", true),
        ("qwen3", "--lora_modules_to_save lm_head k_norm", true),
        ("mistral", "--lora_modules_to_save lm_head --lora_target_modules .*1.mlp.[a-z_]*", false),
    ] {
        let sandbox = Sandbox::new();
        let job = |flags: &str| sandbox.sft(family, JOB).words(flags);
        job(&format!("{LORA} {flags} --num_processes 2")).succeeds();
        sandbox.shardtune("merge out --output_dir merged").succeeds();
        job("--model_name_or_path merged --output_dir of-merged --max_steps 1").succeeds();
        job(&format!("{LORA} {flags} --adapter_name_or_path out --output_dir further --max_steps 1"))
            .succeeds();
        for out in ["of-merged", "further"] {
            assert_near(sandbox.logged(out, "eval_loss")[0], sandbox.logged("out", "eval_loss")[1]);
        }
        let merged = Weights::open_files("merged", &[sandbox.path("merged/model.safetensors")]).unwrap();
        assert_eq!(merged.shape("lm_head.weight").is_none(), is_tied);
    }
}

#[test]
fn a_killed_run_resumes_to_the_same_bits_from_checkpoints_without_the_base() {
    let sandbox = Sandbox::with_dropout();
    let flags =
        format!("{LORA} --lora_modules_to_save lm_head --lr_scheduler_type constant --save_total_limit 2");
    let mut job = sandbox.job(&flags).words("--max_steps 100000000").spawn();
    send_signal(sandbox.wait_past_step(&mut job, 1, 4)[1], Signal::KILL);
    job.finish().with_status(3);

    let step = *sandbox.checkpoints("out").last().unwrap();
    let checkpoint = format!("out/checkpoint-{step}");
    assert!(
        !sandbox.names(&checkpoint).iter().any(|name| name == "config.json" || name.starts_with("model"))
    );
    assert!(
        adapter(&sandbox, &checkpoint)
            .keys()
            .all(|name| name.contains(".lora_") || name.contains("wte") || name.contains("lm_head"))
    );

    let flags = format!("{flags} --max_steps {} --resume_from_checkpoint true", step + 3);
    sandbox.job(&flags).words("--lora_r 4").run().failed(1, "--lora_r from 3 to 4");
    sandbox.job(&flags).succeeds();
    assert_eq!(sandbox.events_of("out", "start").last().unwrap()["resumed_from"], step);
    sandbox.job(&flags).words("--output_dir uninterrupted").succeeds();
    let [resumed, uninterrupted] =
        ["out", "uninterrupted"].map(|out| sandbox.bytes(&format!("{out}/adapter_model.safetensors")));
    assert!(resumed == uninterrupted);
}

#[test]
fn mistakes_are_refused_and_lose_nothing() {
    let sandbox = Sandbox::new();
    let job = |flags: &str| sandbox.sft("llama", "--max_steps 1 --output_dir next").words(flags);
    job("--use_peft --output_dir out --model_revision main").succeeds();
    assert!(sandbox.json("out/adapter_config.json")["revision"].is_null(), "a folder has no revision");
    let trained = adapter(&sandbox, "out");
    for (flags, message) in [
        ("--use_peft --lora_target_modules q_proj fc1", "fc1 matches no layer"),
        ("--adapter_name_or_path out --lora_r 8", "--lora_r 8 is not what the adapter out has, 16"),
        ("--adapter_name_or_path out --lora_target_modules all-linear", "--lora_target_modules"),
        ("--adapter_name_or_path out --output_dir out --overwrite_output_dir", "would replace"),
        ("--model_name_or_path out", "--adapter_name_or_path"),
    ] {
        job(flags).run().failed(1, message);
    }
    job("--adapter_name_or_path out --use_peft false").run().failed(2, "cannot go with");
    job("--adapter_name_or_path out").on_case("mistral").run().failed(1, "does not suit this model");
    assert!(job("--lora_r 8").succeeds().stderr.contains("no effect without --use_peft"));

    let merge = |flags: &str| sandbox.shardtune("merge out --output_dir merged").words(flags);
    for taken in ["out", "next"] {
        sandbox.shardtune("merge out --output_dir").words(taken).run().failed(1, "already");
    }
    sandbox
        .edit_json("out/adapter_config.json", |config| config["base_model_name_or_path"] = json!("./gone"));
    merge("").run().failed(1, "name it with --model_name_or_path");
    merge("--dtype auto").flag("model_name_or_path", fixture("llama").join("model")).succeeds();
    assert_eq!(sandbox.json("merged/config.json")["dtype"], "bfloat16");
    sandbox.edit_json("out/adapter_config.json", |config| config["use_qalora"] = json!(true));
    job("--adapter_name_or_path out").run().failed(1, "`use_qalora`");
    assert!(adapter(&sandbox, "out") == trained);
}
