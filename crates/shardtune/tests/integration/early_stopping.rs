//! A run that stops early is complete, and its count of evaluations outlasts a resume.

use crate::common::Sandbox;

/// No evaluation can gain this much, so only the first counts as an improvement.
const STOPPING: &str = "--test_split_size 4 --eval_strategy steps --eval_steps 1 --save_steps 3 \
                        --early_stopping_threshold 100 --early_stopping_patience 3";

#[test]
fn the_run_stops_saves_and_exports_when_its_patience_ends_and_a_resume_stops_there_too() {
    let sandbox = Sandbox::with_dropout();
    let output = sandbox.job(STOPPING).succeeds();
    assert!(
        (output.stdout + &output.stderr)
            .contains("Stopped early after step 4: eval_loss has not improved by")
    );
    assert_eq!(sandbox.checkpoints("out"), [3, 4]);
    assert_eq!(sandbox.json("out/trainer_state.json")["global_step"], 4);

    sandbox.job(STOPPING).words("--output_dir resumed --resume_from_checkpoint out/checkpoint-3").succeeds();
    sandbox.assert_same_result("out", "resumed");
    let again = sandbox
        .assert_untouched("out", || sandbox.job(STOPPING).words("--resume_from_checkpoint true").succeeds());
    assert!(again.stdout.contains("is complete"));

    sandbox.job(STOPPING).words("--resume_from_checkpoint true --early_stopping_patience 5").succeeds();
    sandbox.job(STOPPING).words("--output_dir patient --early_stopping_patience 5").succeeds();
    assert_eq!(sandbox.json("out/trainer_state.json")["global_step"], 6);
    sandbox.assert_same_result("out", "patient");
}

#[test]
fn the_best_model_is_exported_after_an_early_stop() {
    let sandbox = Sandbox::with_dropout();
    // Steps this small change no prediction.
    let flags = "--early_stopping_threshold 0 --early_stopping_patience 1 --load_best_model_at_end \
                 --metric_for_best_model mean_token_accuracy --learning_rate 1e-7";
    sandbox.job(STOPPING).words(flags).succeeds();
    let export = sandbox.events_of("out", "saved").pop().unwrap();
    assert_eq!((export["step"].as_u64(), export["weights_step"].as_u64()), (Some(2), Some(1)));
}

#[test]
fn patience_without_evaluations_is_refused() {
    Sandbox::new().sft("llama", "--early_stopping_patience 2").run().failed(2, "needs --eval_strategy");
}

#[test]
fn at_the_stop_the_weights_are_enough_and_only_another_rule_trains_on() {
    let sandbox = Sandbox::with_dropout();
    sandbox.job(STOPPING).succeeds();
    let from_the_stop =
        || sandbox.job(STOPPING).words("--output_dir next --resume_from_checkpoint out/checkpoint-4");
    from_the_stop().words("--learning_rate 1e-3").run().failed(1, "can no longer take effect");
    let counted_anew = from_the_stop().words("--early_stopping_threshold 99").succeeds();
    assert!(counted_anew.stderr.contains("Early stopping counts anew"));
    assert_eq!(sandbox.json("next/trainer_state.json")["global_step"], 8);

    let light =
        || sandbox.job(STOPPING).words("--output_dir light --save_only_model --resume_from_checkpoint true");
    light().succeeds();
    std::fs::remove_file(sandbox.path("light/model.safetensors")).unwrap();
    light().succeeds();
    sandbox.assert_same_result("out", "light");
}
