//! Each family trains as a float64 loop over transformers' own model does. The cases in `fixtures` come
//! from `cargo xtask fixtures`, and are judged as `interop/reference/check_case.py` judges fresh ones.

use std::fs;
use std::path::Path;

use hub::{ModelFiles, Need, Weights};
use serde_json::{Value, json};

use crate::common::{Sandbox, fixture, parity_cases};

/// Bounds on relative errors. PyTorch itself reaches about 1e-5 on one tensor in float32, and 0.15 in bfloat16
/// (OPT, whose ReLUs flip). Only the float32 bounds catch a small mistake, such as a wrong epsilon.
struct Bounds {
    loss: f64,
    grad_norm: f64,
    /// The L2 error of final minus initial weights, over the L2 of the expected difference.
    all_tensors: f64,
    one_tensor: f64,
}

const FP32: Bounds = Bounds { loss: 1e-5, grad_norm: 1e-4, all_tensors: 1e-3, one_tensor: 5e-3 };
const BF16: Bounds = Bounds { loss: 2e-3, grad_norm: 3e-2, all_tensors: 1.2e-1, one_tensor: 3e-1 };

/// Rank counts and flags. The cases take these in turn, in the order of their names.
const OTHER_SHARDINGS: [(usize, &str); 8] = [
    (8, "--fsdp_sharding_strategy SHARD_GRAD_OP"),
    (1, ""),
    (8, "--fsdp_sharding_strategy NO_SHARD"),
    (2, "--fsdp_sharding_strategy SHARD_GRAD_OP"),
    (1, "--activation_checkpointing true"),
    (8, "--fsdp_sharding_strategy FULL_SHARD"),
    (3, "--fsdp_sharding_strategy NO_SHARD"),
    (2, "--activation_checkpointing true"),
];

#[test]
fn every_case_in_fp32() {
    for case in parity_cases() {
        check(&case, 3, false, "");
    }
}

#[test]
fn every_case_in_bf16() {
    for case in parity_cases() {
        check(&case, 2, true, "");
    }
}

#[test]
fn every_case_under_another_sharding() {
    for (case, &(ranks, flags)) in parity_cases().iter().zip(OTHER_SHARDINGS.iter().cycle()) {
        check(case, ranks, false, flags);
    }
}

/// Only the middle document has targets, so the loss and the gradient are its own. It lies across the row's 64th
/// token, where a delta net's chunk would end, and is short for Phi-3's longrope although the row is long.
#[test]
fn every_case_keeps_packed_documents_apart() {
    let trained = json!({"input_ids": (40..67).collect::<Vec<u32>>()});
    let untrained = |token: u32, count| json!({"input_ids": vec![token; count], "labels": vec![-100; count]});
    let between = |token| format!("{}\n{trained}\n{}", untrained(token, 50), untrained(token, 9));
    for case in parity_cases() {
        let first_step = |rows: &str, flags: &str| {
            let sandbox = Sandbox::new();
            sandbox.write("rows.jsonl", rows);
            let once =
                "--dataset_name rows.jsonl --max_length 128 --max_steps 1 --logging_steps 1 --bf16 false";
            // An auxiliary loss would count the neighbours' tokens too.
            let one_row = "--num_processes 1 --per_device_train_batch_size 1 --router_aux_loss_coef 0";
            sandbox.sft(&case, once).words(one_row).words(flags).succeeds();
            logged_steps(&sandbox, "out").remove(0)
        };
        let alone = first_step(&trained.to_string(), "");
        let [packed, changed] = [70, 80].map(|token| first_step(&between(token), "--packing"));
        assert_eq!(packed["num_tokens"], f64::from(50 + 27 + 9), "{case}: the three documents share a row");
        for (key, bound) in [("loss", FP32.loss), ("grad_norm", FP32.grad_norm)] {
            assert_eq!(packed[key], changed[key], "{case}: the {key} depends on the neighbours");
            assert_near(&packed[key], &alone[key], bound, &format!("{case}: the packed {key}"));
        }
    }
}

#[test]
fn hybrid_sharding() {
    let sizes = |replicas, shards| {
        format!(
            "--parallelism_config_dp_replicate_size {replicas} --parallelism_config_dp_shard_size {shards}"
        )
    };
    check("llama", 8, false, &sizes(2, 4));
    check("opt350", 4, true, &format!("{} --fsdp_sharding_strategy HYBRID_SHARD_ZERO2", sizes(2, 2)));
}

/// The batch flags are those of a job with one rank for each group that shares a batch.
#[test]
fn context_and_sequence_parallelism() {
    check("llama", 1, false, "--num_processes 3 --parallelism_config_cp_size 3");
    check("qwen2", 2, false, "--num_processes 4 --parallelism_config_sp_size 2");
    let sizes = r#"{"dp_replicate_size":2,"dp_shard_size":2,"cp_size":2}"#;
    check("llama", 4, false, &format!("--num_processes 8 --parallelism_config {sizes}"));
}

fn check(family: &str, ranks: usize, bf16: bool, flags: &str) {
    // A failed test shows this line, which names the case.
    println!("{family} on {ranks} rank(s), --bf16 {bf16} {flags}");
    let (sandbox, case) = (Sandbox::new(), fixture(family));
    let expected: Value = serde_json::from_slice(&fs::read(case.join("expected.json")).unwrap()).unwrap();
    let bounds = if bf16 { &BF16 } else { &FP32 };
    let case_flags = words(&expected["flags"]) + &words(&expected["batch_flags"][ranks.to_string()]);
    sandbox.sft(family, &format!("{case_flags} --num_processes {ranks} --bf16 {bf16} {flags}")).succeeds();

    let (log, steps) = (logged_steps(&sandbox, "out"), expected["steps"].as_array().unwrap());
    assert_eq!(log.len(), steps.len());
    for (got, want) in log.iter().zip(steps) {
        let keys = ["step", "num_tokens", "learning_rate", "loss", "grad_norm"];
        for (key, bound) in keys.into_iter().zip([0.0, 0.0, 1e-6, bounds.loss, bounds.grad_norm]) {
            assert_near(&got[key], &want[key], bound, &format!("{key} of step {}", want["step"]));
        }
    }
    check_update(&case, &sandbox.path("out"), &expected, bounds);
    if let Some(carried) = expected["carried"].as_array() {
        check_carried(&case.join("model"), &sandbox.path("out"), carried);
    }

    // A step on the export begins with its loss, in which a damaged config or tokenizer shows too.
    let again = "--output_dir again --num_processes 1 --per_device_train_batch_size 24 --max_steps 1";
    let again = sandbox.sft(family, &format!("{again} --logging_steps 1 --bf16 false"));
    let again = again.flag("max_length", expected["flags"]["max_length"].to_string());
    again.flag("model_name_or_path", sandbox.path("out")).succeeds();
    assert_near(
        &logged_steps(&sandbox, "again")[0]["loss"],
        &expected["final_loss"],
        bounds.loss,
        "final loss",
    );
}

fn check_update(case: &Path, output: &Path, expected: &Value, bounds: &Bounds) {
    let folders = [&case.join("model"), &case.join("final"), output];
    let [start, want, got] = folders.map(|dir| {
        Weights::open(&ModelFiles::find(dir.to_str().unwrap(), None, Need::Weights).unwrap()).unwrap()
    });
    assert_eq!(got.names().collect::<Vec<_>>(), want.names().collect::<Vec<_>>());
    let (mut all_errors, mut all_updates) = (0.0, 0.0);
    // Carried tensors are compared as bytes. Some are infinite, such as the limits in Gemma 4's tower.
    let is_carried =
        |name: &str| expected["carried"].as_array().is_some_and(|all| all.contains(&name.into()));
    for name in want.names().filter(|name| !is_carried(name)) {
        assert_eq!(got.shape(name), want.shape(name), "{name}");
        let [start, want, got] = [&start, &want, &got].map(|weights| {
            let mut values = vec![0.0; weights.shape(name).unwrap().iter().product()];
            weights.read(name, 0, &mut values).unwrap();
            values
        });
        // Where the true gradient is zero, Adam only amplifies rounding noise.
        let [from, to] =
            [0, 1].map(|end| expected["zero_gradient"][name][end].as_u64().unwrap_or(0) as usize);
        let distance = |other: &[f32]| {
            let compared = (0..want.len()).filter(|at| !(from..to).contains(at));
            compared.map(|at| f64::from(other[at] - want[at]).powi(2)).sum::<f64>().sqrt()
        };
        let (error, update) = (distance(&got), distance(&start));
        assert!(error <= bounds.one_tensor * update, "the update of {name} is off by {:.1e}", error / update);
        (all_errors, all_updates) = (error.hypot(all_errors), update.hypot(all_updates));
    }
    let error = all_errors / all_updates;
    assert!(error <= bounds.all_tensors, "the whole update is off by {error:.1e}");
}

/// The export of a wrapper has its towers, extra tensors and processor files as they came.
fn check_carried(source: &Path, output: &Path, tensors: &[Value]) {
    let both = |name: &str| [source, output].map(|folder| fs::read(folder.join(name)).expect(name));
    let [before, after] = both("model.safetensors");
    for name in tensors.iter().map(|name| name.as_str().unwrap()) {
        assert_eq!(dtype_and_bytes(&after, name), dtype_and_bytes(&before, name), "{name}");
    }
    for name in ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"] {
        let [before, after] = both(name);
        assert_eq!(after, before, "{name}");
    }
}

fn dtype_and_bytes<'a>(safetensors: &'a [u8], name: &str) -> (Value, &'a [u8]) {
    let (length, rest) = safetensors.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let entry = serde_json::from_slice::<Value>(header).unwrap()[name].take();
    let [from, to] = [0, 1].map(|end| entry["data_offsets"][end].as_u64().expect(name) as usize);
    (entry["dtype"].clone(), &data[from..to])
}

/// Writes a JSON object as flags.
fn words(flags: &Value) -> String {
    let word =
        |(name, value): (&String, &Value)| format!(" --{name} {}", value.to_string().trim_matches('"'));
    flags.as_object().unwrap().iter().map(word).collect()
}

fn logged_steps(sandbox: &Sandbox, output: &str) -> Vec<Value> {
    let state = sandbox.json(&format!("{output}/trainer_state.json"));
    state["log_history"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|entry| entry.get("loss").is_some())
        .cloned()
        .collect()
}

#[track_caller]
fn assert_near(got: &Value, want: &Value, bound: f64, what: &str) {
    let (got, want) = (got.as_f64().expect(what), want.as_f64().unwrap());
    assert!((got - want).abs() <= bound * want.abs(), "{what} is {got}, not {want} within {bound:e}");
}
