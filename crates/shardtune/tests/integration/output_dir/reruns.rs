//! A second job in a used folder loses nothing, and trusts no comparison that no longer holds.

use std::fs;

use crate::common::{Sandbox, fixture};

/// The loss falls and a greater one counts as better, so the first step is the best.
const BEST: &str = "--eval_strategy steps --eval_steps 1 --save_steps 1 --load_best_model_at_end \
                    --metric_for_best_model loss --greater_is_better true --learning_rate 3e-3 --dataset_name rows";

fn with_splits() -> Sandbox {
    let (sandbox, rows) = (Sandbox::new(), fs::read_to_string(fixture("llama").join("train.jsonl")).unwrap());
    sandbox.write("rows/train.jsonl", &rows);
    sandbox.write("rows/test.jsonl", &rows);
    sandbox.write("rows/validation.jsonl", rows.lines().next().unwrap());
    sandbox
}

#[test]
fn resuming_to_an_earlier_end_keeps_the_later_model() {
    let sandbox = Sandbox::new();
    sandbox.sft("llama", "--max_steps 2").succeeds();
    sandbox.sft("llama", "--max_steps 6 --resume_from_checkpoint true --save_strategy no").succeeds();
    let later = fs::read(sandbox.path("out/model.safetensors")).unwrap();
    sandbox
        .sft("llama", "--max_steps 2 --resume_from_checkpoint true")
        .run()
        .failed(1, "complete after step 6");
    sandbox.sft("llama", "--max_steps 2 --resume_from_checkpoint out/checkpoint-2").succeeds();
    assert!(fs::read(sandbox.path("out/previous-2/model.safetensors")).unwrap() == later);
}

#[test]
fn the_best_checkpoint_is_found_through_a_link() {
    let sandbox = with_splits();
    sandbox.sft("llama", BEST).words("--max_steps 3").succeeds();
    std::os::unix::fs::symlink("out/checkpoint-3", sandbox.path("last")).unwrap();
    sandbox
        .sft("llama", BEST)
        .words("--max_steps 4 --resume_from_checkpoint last --save_total_limit 2")
        .succeeds();
    assert_eq!(sandbox.json("out/trainer_state.json")["best_global_step"], 1);
}

#[test]
fn other_evaluation_data_starts_the_search_for_the_best_anew() {
    let sandbox = with_splits();
    sandbox.sft("llama", BEST).words("--max_steps 2").succeeds();
    let resumed = "--max_steps 3 --resume_from_checkpoint true --dataset_test_split validation";
    assert!(
        sandbox.sft("llama", BEST).words(resumed).succeeds().stderr.contains("evaluation data has changed")
    );
    assert_eq!(sandbox.json("out/trainer_state.json")["best_global_step"], 3);
}

#[test]
fn rows_held_out_for_nothing_are_mentioned() {
    let finished = Sandbox::new().sft("llama", "--max_steps 1 --test_split_size 0.5").succeeds();
    assert!(finished.stderr.contains("nothing evaluates them"), "{}", finished.stderr);
}

#[test]
fn weights_of_a_refused_type_cost_no_earlier_run() {
    let sandbox = Sandbox::with_dropout();
    sandbox.job("--max_steps 1").succeeds();
    let mut weights = sandbox.bytes("model/model.safetensors");
    let dtype = weights.windows(3).position(|window| window == b"F16").unwrap();
    weights[dtype] = b'I';
    sandbox.write("model/model.safetensors", weights);
    sandbox.job("--overwrite_output_dir").run().failed(1, "stored as I16");
    assert_eq!(sandbox.checkpoints("out"), [1]);
}

#[test]
fn a_checkpoint_under_a_later_number_is_left_where_it_is() {
    let sandbox = Sandbox::with_dropout();
    sandbox.job("--max_steps 2").succeeds();
    fs::rename(sandbox.path("out/checkpoint-2"), sandbox.path("out/checkpoint-99")).unwrap();
    sandbox.job("--resume_from_checkpoint out/checkpoint-99").run().failed(1, "rename it to checkpoint-2");
    assert_eq!(sandbox.checkpoints("out"), [99]);
}
