//! A 16-bit export says how much of the update it loses, and the fp32 result is kept when that is much.

use hub::{Dtype, Weights};

use crate::common::Sandbox;

fn weights(sandbox: &Sandbox, folder: &str) -> (Dtype, Vec<f32>) {
    let weights = Weights::open_files(folder, &[sandbox.path(folder).join("model.safetensors")]).unwrap();
    let mut names: Vec<&str> = weights.names().collect();
    names.sort_unstable();
    let read = |name| {
        let mut values = vec![0.0; weights.shape(name).unwrap().iter().product()];
        weights.read(name, 0, &mut values).unwrap();
        values
    };
    (weights.stored_dtype(weights.names()), names.into_iter().flat_map(read).collect())
}

/// Returns the expected message, computed from the files. It holds ‖rounded − exact‖ / ‖exact − base‖, and the
/// share of the changed weights that round back to the base's.
fn loss_report(sandbox: &Sandbox, exact: &str, rounded: &str) -> String {
    let [base, exact, rounded] = ["base", exact, rounded].map(|folder| weights(sandbox, folder));
    assert_eq!([base.0, exact.0, rounded.0], [Dtype::Bf16, Dtype::F32, Dtype::Bf16]);
    let distance =
        |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>().sqrt();
    let changed = |a: &[f32]| a.iter().zip(&base.1).filter(|(a, base)| a != base).count() as f64;
    format!(
        "bfloat16 rounds away {:.1}% of the update, and leaves {:.1}% of the trained weights unchanged",
        100.0 * distance(&rounded.1, &exact.1) / distance(&exact.1, &base.1),
        100.0 * (1.0 - changed(&rounded.1) / changed(&exact.1))
    )
}

#[track_caller]
fn assert_kept(sandbox: &Sandbox, stderr: &str, checkpoint: &str) {
    let loss_report = loss_report(sandbox, checkpoint, "out");
    assert!(
        stderr.contains(&format!("{loss_report}. The fp32 weights are in {checkpoint}.")),
        "{loss_report}: {stderr}"
    );
}

#[test]
fn a_small_update_is_kept_in_fp32() {
    for flags in ["--save_strategy no --num_processes 3", "--save_only_model --save_total_limit 1", ""] {
        let sandbox = Sandbox::with_bases();
        let stderr = sandbox.tune("--dtype auto --learning_rate 2e-5").words(flags).succeeds().stderr;
        assert_kept(&sandbox, &stderr, "out/checkpoint-2");
    }
}

#[test]
fn the_best_weights_are_kept_in_fp32() {
    let sandbox = Sandbox::with_bases();
    let flags = "--dtype auto --learning_rate 2e-5 --save_only_model --save_total_limit 1 --test_split_size 4 \
                 --eval_strategy steps --eval_steps 1 --load_best_model_at_end --greater_is_better true --bf16 false";
    let stderr = sandbox.tune(flags).succeeds().stderr;
    assert_kept(&sandbox, &stderr, "out/checkpoint-1");
}

#[test]
fn a_large_update_needs_no_second_copy() {
    let sandbox = Sandbox::with_bases();
    let job = |flags: &str| sandbox.tune("--learning_rate 3e-2 --save_strategy no").words(flags).succeeds();
    assert!(!job("--output_dir exact").stdout.contains("rounds away"));
    let printed = job("--dtype auto").stdout;
    assert!(printed.contains(&loss_report(&sandbox, "exact", "out")), "{printed}");
    assert!(sandbox.checkpoints("out").is_empty());
}

#[test]
fn a_merge_says_what_its_type_loses() {
    let sandbox = Sandbox::with_bases();
    sandbox.tune("--use_peft --learning_rate 1e-4").succeeds();
    sandbox.shardtune("merge out --output_dir exact").succeeds();
    let stderr = sandbox.shardtune("merge out --output_dir rounded --dtype auto").succeeds().stderr;
    assert!(
        stderr.contains(&loss_report(&sandbox, "exact", "rounded")) && stderr.contains("--dtype float32"),
        "{stderr}"
    );
}
