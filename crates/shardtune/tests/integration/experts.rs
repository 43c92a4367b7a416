//! What is particular to mixtures of experts. Their numbers are checked in `parity.rs`.

use hub::{ModelFiles, Need, Weights};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::common::output::{assert_close, send_signal};
use crate::common::{Sandbox, fixture};

/// Every step takes all 24 rows.
const JOB: &str = "--bf16 false --learning_rate 1e-2 --max_steps 2 --logging_steps 1 --per_device_train_batch_size 24 \
                   --save_strategy no";
const ON_EXPERTS: &str = "--use_peft --lora_r 3 --lora_dropout 0 --lora_target_modules q_proj \
                          --lora_target_parameters experts.gate_up_proj experts.down_proj";
const EVALUATED: &str = "--dataset_test_split train --eval_strategy steps --eval_steps 2 --eval_on_start";

fn tensor_names(sandbox: &Sandbox, folder: &str) -> Vec<String> {
    let files = ModelFiles::find(sandbox.path(folder).to_str().unwrap(), None, Need::Weights).unwrap();
    Weights::open(&files).unwrap().names().map(str::to_owned).collect()
}

/// The rows pack into two. Of their five documents one goes on past its only target, and one has none, so that some
/// micro-batches have no target. On six ranks, one is idle.
#[test]
fn the_auxiliary_loss_and_the_load_do_not_depend_on_how_a_step_is_split() {
    let sandbox = Sandbox::new();
    let row = |tokens: std::ops::Range<u32>| json!({"input_ids": Vec::from_iter(tokens)});
    let short_answer = json!({"input_ids": [5, 6, 7, 8, 9], "labels": [-100, 6, -100, -100, -100]});
    let no_answer = json!({"input_ids": [90, 91, 92], "labels": [-100, -100, -100]});
    let rows = [row(10..40), row(50..57), row(60..81), short_answer, no_answer];
    sandbox.write("rows.jsonl", rows.map(|row| row.to_string()).join("\n"));
    let train = |out: &str, flags: &str| {
        let job = sandbox.sft("qwen3_moe", JOB).words("--dataset_name rows.jsonl --packing");
        job.flag("output_dir", out).words(flags).succeeds();
        let keys = ["num_tokens", "loss", "grad_norm", "aux_loss", "expert_max_load", "expert_idle_share"];
        keys.map(|key| sandbox.logged(out, key)).concat()
    };
    let whole = train("whole", "");
    assert_eq!((whole.len(), whole[0]), (12, f64::from(30 + 7 + 21 + 5 + 3)));
    assert_close(&train("split", "--micro_batch_tokens 1 --activation_checkpointing"), &whole);
    assert_close(&train("six", "--num_processes 6"), &whole);
    let replicated = "--num_processes 2 --micro_batch_tokens 1 --fsdp_sharding_strategy NO_SHARD";
    assert_close(&train("replicated", replicated), &whole);
}

#[test]
fn the_flag_replaces_the_configs_coefficient() {
    let sandbox = Sandbox::new();
    for (family, own) in [("gpt_oss", 0.05), ("gemma4_moe", 0.0)] {
        let first = |out: &str, flags: &str| {
            let out = format!("{family}-{out}");
            sandbox.sft(family, JOB).words(EVALUATED).flag("output_dir", &out).words(flags).succeeds();
            ["loss", "aux_loss", "eval_loss", "eval_aux_loss"].map(|key| sandbox.logged(&out, key)[0])
        };
        let (off, [loss, aux_loss, eval_loss, eval_aux_loss]) =
            (first("off", "--router_aux_loss_coef 0")[0], first("on", "--router_aux_loss_coef 2"));
        assert_close(&[loss, eval_loss, eval_aux_loss], &[off + 2.0 * aux_loss, loss, aux_loss]);
        assert_close(&[first("default", "")[0]], &[off + own * aux_loss]);
    }
    sandbox.sft("llama", "--router_aux_loss_coef 0.1").run().failed(1, "this model is none");
    sandbox.sft("gpt_oss", "--router_aux_loss_coef -1").run().failed(2, "router_aux_loss_coef");
}

#[test]
fn empty_experts_show_in_the_log_and_on_the_report_page() {
    let sandbox = Sandbox::new();
    sandbox.sft("gpt_oss", JOB).succeeds();
    // The case has one expert of eleven that no token chooses.
    assert_close(&sandbox.logged("out", "expert_idle_share")[..1], &[1.0 / 11.0]);
    assert!((1.1..11.0 / 3.0).contains(&sandbox.logged("out", "expert_max_load")[0]));
    sandbox.shardtune("report out --output page.html").succeeds();
    let page = String::from_utf8(sandbox.bytes("page.html")).unwrap();
    assert!(
        ["aux_loss", "expert_max_load", "expert_idle_share"]
            .iter()
            .all(|key| page.contains(&format!("\"{key}\"")))
    );
}

#[test]
fn a_killed_run_resumes_to_the_same_bits_and_on_other_ranks() {
    let flags = "--num_processes 3 --per_device_train_batch_size 2 --micro_batch_tokens 48 --max_steps 40 \
                 --save_steps 4 --logging_steps 3 --learning_rate 3e-3";
    for family in ["qwen3_moe", "gpt_oss"] {
        let sandbox = Sandbox::new();
        sandbox.sft(family, flags).words("--output_dir whole").succeeds();
        let mut job = sandbox.sft(family, flags).spawn();
        let ranks = sandbox.wait_past_step(&mut job, 1, 5);
        send_signal(ranks[1], Signal::KILL);
        assert_ne!(job.finish().status, Some(0));
        sandbox.sft(family, flags).words("--resume_from_checkpoint true").succeeds();
        sandbox.assert_same_result("whole", "out");

        let resume = |out: &str, ranks: &str| {
            let from = "--resume_from_checkpoint whole/checkpoint-36 --bf16 false";
            sandbox.sft(family, flags).words(from).words(ranks).flag("output_dir", out).succeeds();
            sandbox.step_losses(out)
        };
        assert_close(
            &resume("one", "--num_processes 1 --per_device_train_batch_size 6"),
            &resume("three", ""),
        );
    }
}

#[test]
fn adapters_on_experts_merge_into_the_layout_that_the_base_has() {
    for (family, is_by_expert) in [("qwen3_moe", true), ("gpt_oss", false)] {
        let sandbox = Sandbox::new();
        sandbox.copy_in(&fixture(family).join("model"), "base");
        let job = |flags: &str| sandbox.sft(family, JOB).words(EVALUATED).words(flags).succeeds();
        job(&format!(
            "{ON_EXPERTS} --model_name_or_path base --num_processes 3 --per_device_train_batch_size 8"
        ));
        sandbox.shardtune("merge out --output_dir merged --dtype float32").succeeds();
        let names = tensor_names(&sandbox, "merged");
        assert_eq!(names, tensor_names(&sandbox, "base"));
        assert_eq!(names.iter().any(|name| name.ends_with("experts.10.up_proj.weight")), is_by_expert);

        job("--model_name_or_path merged --output_dir again");
        let [adapted, merged] = ["out", "again"].map(|out| sandbox.logged(out, "eval_loss"));
        assert!(adapted[1] < adapted[0]);
        assert_close(&merged[..1], &adapted[1..]);
    }
}

#[test]
fn a_checkpoint_that_lacks_an_expert_is_refused_by_its_name() {
    let sandbox = Sandbox::new();
    sandbox.copy_in(&fixture("qwen3_moe").join("model"), "model");
    let mut bytes = sandbox.bytes("model/model.safetensors");
    let name = b"model.layers.2.mlp.experts.7.up_proj";
    let at = bytes.windows(name.len()).position(|window| window == name).unwrap();
    bytes[at] = b'n';
    sandbox.write("model/model.safetensors", bytes);
    let job = sandbox.sft("qwen3_moe", "--model_name_or_path model");
    job.run().failed(1, "model.layers.2.mlp.experts.7.up_proj.weight");
}

#[test]
fn the_plan_fits_the_published_mixtures_on_eight_80_gb_cards() {
    let qwen3_30b = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": true,
    });
    let gpt_oss_20b = json!({
        "model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32,
        "quantization_config": {"quant_method": "mxfp4"},
    });
    let sandbox = Sandbox::new();
    sandbox.copy_in(&fixture("qwen3_moe").join("model"), "model");
    let job = "--model_name_or_path model --max_length 48 --num_processes 8 --gpu h100";
    // Each comes with its parameters, and with those of one block.
    for (config, parameters, block) in [(qwen3_30b, 30.532e9, 623e6), (gpt_oss_20b, 20.915e9, 823e6)] {
        sandbox.write("model/config.json", config.to_string());
        let memory = |flags: &str, kind: &str| {
            let plan = sandbox.shardtune("plan --json").on_case("qwen3_moe").words(job).words(flags);
            let planned: Value = serde_json::from_str(&plan.succeeds().stdout).unwrap();
            planned["memory"]["usage"][kind].as_f64().unwrap()
        };
        // Two moments of four bytes, over eight ranks, are a byte for each parameter.
        assert!((memory("", "moments") / parameters - 1.0).abs() < 1e-3);
        assert!(memory(ON_EXPERTS, "moments") < parameters / 100.0);
        // Whole blocks would take four times a block's bf16 bytes: two gathered, and two gradients.
        assert!(memory("--max_resident_units 0", "gathered_units") < 2.0 * 2.0 * block);
    }
}
