//! The memory plan, as a user meets it. `cargo xtask bench --memory` compares it with real peaks.

use serde_json::Value;

use crate::common::{Sandbox, fixture};

const JOB: &str = "--max_length 48 --per_device_train_batch_size 12 --num_processes 2 --max_steps 3 --bf16 false \
                   --logging_steps 1 --learning_rate 3e-3 --num_cpu_threads_per_process 1 --share_prefixes false";

fn plan(sandbox: &Sandbox, flags: &str) -> Value {
    serde_json::from_str(
        &sandbox.shardtune("plan --json").on_case("llama").words(JOB).words(flags).succeeds().stdout,
    )
    .unwrap()
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

#[test]
fn under_max_memory_the_plan_shrinks_to_fit_and_gives_the_same_losses() {
    let sandbox = Sandbox::new();
    let train = |out: &str, flags: &str| {
        sandbox.sft("llama", &format!("{JOB} --output_dir {out} {flags}")).succeeds();
        let losses: Vec<f64> =
            sandbox.events_of(out, "step").iter().map(|step| step["loss"].as_f64().unwrap()).collect();
        (losses, sandbox.events_of(out, "start")[0]["plan"]["details"].to_string())
    };
    // This is the smallest limit that the job fits with these flags, since two ranks may fill nine tenths of it.
    let cap =
        |flags| format!("--max_memory {}", number(&plan(&sandbox, flags)["memory"]["total"]) * 20 / 9 + 100);
    let (plain, _) = train("plain", "");
    let (split, split_plan) = train("split", &cap("--micro_batch_tokens 100"));
    assert!(split_plan.contains("up to 100 tokens") && !split_plan.contains("recomputed"), "{split_plan}");
    let (least, least_plan) = train("least", &cap("--micro_batch_tokens 1 --activation_checkpointing"));
    // The longest row has 47 tokens. Where the allocator leaves smaller gaps, a few more may take no more memory.
    let total = |tokens: usize| {
        let flags = format!("--micro_batch_tokens {tokens} --activation_checkpointing");
        number(&plan(&sandbox, &flags)["memory"]["total"])
    };
    let most = (47..).take_while(|&tokens| total(tokens) <= total(47)).last().unwrap();
    assert!(
        least_plan.contains(&format!("up to {most} tokens")) && least_plan.contains("blocks recomputed"),
        "{least_plan}"
    );
    for losses in [split, least] {
        assert!(
            losses.len() == 3 && losses.iter().zip(&plain).all(|(a, b)| (a - b).abs() <= 1e-5 * b),
            "{losses:?}"
        );
    }
}

#[test]
fn what_cannot_fit_is_refused_before_the_weights_are_looked_for_and_the_remedy_works() {
    let sandbox = Sandbox::new();
    sandbox.copy_in(&fixture("llama").join("model"), "model");
    std::fs::remove_file(sandbox.path("model/model.safetensors")).unwrap();
    let job = sandbox.sft("llama", JOB).words("--model_name_or_path model --max_memory 5MB");
    let refusal = job.run().failed(1, "does not fit in memory").stderr;
    let needed =
        refusal.lines().find_map(|line| Some(line.split_once(" of memory")?.0.replace(' ', ""))).unwrap();
    plan(&sandbox, &format!("--max_memory {needed}"));
}

#[test]
fn a_plan_for_other_hardware_needs_only_the_config() {
    let sandbox = Sandbox::new();
    sandbox.copy_in(&fixture("llama").join("model"), "model");
    sandbox.write("model/config.json", r#"{"model_type": "llama", "dtype": "bfloat16"}"#);
    let flags = "--model_name_or_path model --bf16 true --num_processes 8 --rank_memory 80GB";
    let (planned, parameters) = (plan(&sandbox, flags), 6_738_415_616);
    let memory = &planned["memory"];
    assert_eq!((number(&memory["capacity"]), &planned["plan"]["device"]), (80_000_000_000, &"GPU".into()));
    assert_eq!(
        memory["usage"].as_object().unwrap().values().map(number).sum::<u64>(),
        number(&memory["total"])
    );
    assert_eq!(number(&memory["usage"]["moments"]), parameters);
    assert_eq!(number(&planned["disk_bytes"]) / parameters, 4 + 12);
    let smaller = plan(&sandbox, &format!("{flags} --save_strategy no --dtype auto"));
    assert_eq!(number(&smaller["disk_bytes"]) / parameters, 2 + 4, "the fp32 weights may have to be kept");
    let one =
        sandbox.shardtune("plan").on_case("llama").words(flags).words("--num_processes 1 --max_length 48");
    one.run().failed(1, "--num_processes 2\n");
}

#[test]
fn a_plan_for_a_named_gpu_estimates_the_time() {
    let sandbox = Sandbox::new();
    sandbox.copy_in(&fixture("llama").join("model"), "model");
    sandbox.write("model/config.json", r#"{"model_type": "llama"}"#);
    let flags = "--model_name_or_path model --bf16 true --num_processes 8 --max_steps 100";
    let estimate = |hardware: &str| plan(&sandbox, &format!("{flags} {hardware}"))["estimate"].take();
    let seconds = |estimate: &Value, key: &str| estimate[key].as_f64().unwrap();
    let (fast, slow) = (estimate("--gpu h100"), estimate("--gpu l40s"));
    assert_eq!(seconds(&fast, "total_seconds"), 100.0 * seconds(&fast, "step_seconds"));
    assert!(2.0 * seconds(&fast, "step_seconds") < seconds(&slow, "step_seconds"));
    assert!(estimate("--rank_memory 80GB").is_null() && plan(&sandbox, "")["estimate"].is_null());

    let command = || sandbox.shardtune("plan").on_case("llama").words("--max_length 48");
    let printed = command().words("--gpu h100").succeeds().stdout;
    assert!(printed.contains("on GPU (h100)") && printed.contains("estimate  about "), "{printed}");
    command().words("--gpu h101").run().failed(2, "rtx-4090");
    command().words("--gpu h100 --device cpu").run().failed(1, "leave out --device cpu");
}

#[test]
fn the_plan_does_not_grow_with_accumulation_or_steps() {
    let sandbox = Sandbox::new();
    let flags = "--per_device_train_batch_size 2 --micro_batch_tokens 60";
    let longer = format!("{flags} --gradient_accumulation_steps 1000 --max_steps 1000000");
    assert_eq!(plan(&sandbox, &longer)["memory"], plan(&sandbox, flags)["memory"]);
}
