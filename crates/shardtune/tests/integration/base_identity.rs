//! Adapters and checkpoints identify their base model by its config and weights, and not by its name.

use serde_json::{Value, json};

use crate::common::{CommandOutput, Sandbox};

const RESUME: &str = "--resume_from_checkpoint true";
const MERGE: &str = "merge adapter --output_dir merged";
const GENERATE: &str = "generate adapter --prompt the --raw --max_new_tokens 2";

/// Returns the hashes of the config and of the weights.
fn base_of(sandbox: &Sandbox, folder: &str) -> [Value; 2] {
    let base = sandbox.json(&format!("{folder}/shardtune_export.json"))["base"].take();
    ["config_hash", "weights_hash"].map(|key| base[key].clone())
}

/// Changes the lowest bit of the last weight, which the last rank loads.
fn nudge_a_weight(sandbox: &Sandbox) {
    let mut weights = sandbox.bytes("base/model.safetensors");
    *weights.iter_mut().nth_back(1).unwrap() ^= 1;
    sandbox.write("base/model.safetensors", weights);
}

fn change_the_config(sandbox: &Sandbox) {
    sandbox.edit_json("base/config.json", |config| config["rms_norm_eps"] = json!(0.01));
}

#[track_caller]
fn assert_refused_with_both_identities(finished: CommandOutput, part: &str) {
    let stderr = finished.failed(1, &format!(" in {part}\n")).stderr;
    let identity = |label: &str| stderr.split_once(label).unwrap().1.lines().next().unwrap().trim();
    assert!(
        identity("found:").starts_with("config ") && identity("trained on:") != identity("found:"),
        "{stderr}"
    );
}

#[test]
fn the_identity_is_the_same_on_any_ranks_and_in_any_stored_type() {
    let sandbox = Sandbox::with_bases();
    // These values are part of the stored formats.
    let pinned = [json!("2aea41c474728c60feb5e2bd5a57e38e"), json!("054d8e68cbd56b52596b81709c43b2df")];
    for flags in [
        "--learning_rate 0 --output_dir widened",
        "--model_name_or_path widened",
        "--num_processes 3 --bf16 false",
        "--num_processes 2 --fsdp_sharding_strategy NO_SHARD",
        "--num_processes 5 --use_peft --lora_modules_to_save lm_head",
    ] {
        sandbox.tune(flags).succeeds();
        assert_eq!(
            base_of(&sandbox, if flags.ends_with("widened") { "widened" } else { "out" }),
            pinned,
            "{flags}"
        );
    }
    sandbox.shardtune("merge out --output_dir merged").succeeds();
    assert_eq!(base_of(&sandbox, "merged"), pinned);
}

#[test]
fn an_adapter_is_not_used_on_the_model_that_replaced_its_base() {
    let sandbox = Sandbox::with_bases();
    sandbox.tune("").succeeds();
    sandbox.tune("--model_name_or_path out --use_peft --output_dir adapter --num_processes 2").succeeds();
    sandbox.tune("--learning_rate 1e-3").succeeds();

    let further =
        || sandbox.tune("--model_name_or_path out --adapter_name_or_path adapter --output_dir next");
    for command in [sandbox.shardtune(MERGE), sandbox.shardtune(GENERATE), further()] {
        assert_refused_with_both_identities(command.run(), "weights");
    }
    assert!(!sandbox.path("merged").exists() && sandbox.files("next").is_empty());

    for command in [sandbox.shardtune(MERGE), sandbox.shardtune(GENERATE), further()] {
        command.words("--model_name_or_path out/previous-1").succeeds();
    }
    assert_eq!(base_of(&sandbox, "merged"), base_of(&sandbox, "adapter"));
    sandbox.shardtune(GENERATE).words("--allow_different_base").succeeds();
    sandbox.shardtune("merge adapter --output_dir meant --allow_different_base").succeeds();
    assert_ne!(base_of(&sandbox, "meant"), base_of(&sandbox, "adapter"));
}

#[test]
fn an_adapters_checkpoint_knows_its_base_too() {
    let sandbox = Sandbox::with_bases();
    sandbox.tune("--use_peft").succeeds();
    sandbox.rename("out/checkpoint-1", "adapter");
    change_the_config(&sandbox);
    for line in [MERGE, GENERATE] {
        assert_refused_with_both_identities(sandbox.shardtune(line).run(), "config.json");
    }
}

#[test]
fn a_resume_is_refused_once_what_it_uses_of_the_base_has_changed() {
    for (method, change, part) in [
        ("--use_peft", nudge_a_weight as fn(&Sandbox), "weights"),
        ("--use_peft", change_the_config, "config.json"),
        ("", change_the_config, "config.json"),
    ] {
        let sandbox = Sandbox::with_bases();
        let job = || sandbox.tune(method).words(RESUME).words("--num_processes 2");
        job().succeeds();
        change(&sandbox);
        for steps in ["2", "3"] {
            let refused = sandbox.assert_untouched("out", || job().flag("max_steps", steps).run());
            assert_refused_with_both_identities(refused, part);
        }
    }
}

#[test]
fn a_full_fine_tune_resumes_from_its_own_weights_and_keeps_naming_its_base() {
    let sandbox = Sandbox::with_bases();
    sandbox.tune("").succeeds();
    let base = base_of(&sandbox, "out");
    nudge_a_weight(&sandbox);
    sandbox.tune(RESUME).words("--max_steps 3").succeeds();
    assert_eq!(base_of(&sandbox, "out"), base);
}

#[test]
fn a_base_may_move_but_another_cannot_take_its_place() {
    for method in ["", "--use_peft"] {
        let sandbox = Sandbox::with_bases();
        sandbox.tune(method).succeeds();
        sandbox.rename("base", "moved");
        for steps in ["2", "3"] {
            let job = |base| {
                sandbox.tune(method).words(RESUME).flag("max_steps", steps).flag("model_name_or_path", base)
            };
            assert_refused_with_both_identities(
                sandbox.assert_untouched("out", || job("other").run()),
                "weights",
            );
            assert!(!job("moved").succeeds().stderr.contains("--model_name_or_path"));
        }
        assert_eq!(sandbox.checkpoints("out"), [1, 2, 3]);
    }
}

#[test]
fn flags_that_change_what_an_adapter_means_are_refused_on_resume() {
    let sandbox = Sandbox::with_bases();
    sandbox.tune("--use_peft").succeeds();
    for (flags, cause) in [
        ("--lora_alpha 256", "--lora_alpha from 32"),
        ("--use_rslora", "--use_rslora from"),
        ("--lora_r 8", "--lora_r from 16 to 8"),
        ("--lora_target_modules q_proj", "--lora_target_modules from"),
        ("--lora_modules_to_save norm", "--lora_modules_to_save from"),
        ("--use_peft false", ""),
    ] {
        for steps in ["2", "3"] {
            let job = sandbox.tune("--use_peft").words(RESUME).words(flags).flag("max_steps", steps);
            sandbox.assert_untouched("out", || job.run()).failed(1, cause);
        }
    }
}

#[test]
fn tf32_may_change_on_resume_with_a_warning() {
    let sandbox = Sandbox::with_bases();
    sandbox.tune("").succeeds();
    let stderr = sandbox.tune(RESUME).words("--max_steps 3 --tf32 true").succeeds().stderr;
    assert!(stderr.contains("Changed since the checkpoint") && stderr.contains("--tf32 from"), "{stderr}");
}
