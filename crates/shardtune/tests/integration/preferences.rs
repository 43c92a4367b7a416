//! DPO and KTO across ranks, kills and resumes. `interop/checks/preferences.py` compares their numbers with TRL's.

use std::f64::consts::LN_2;
use std::fs;

use rustix::process::Signal;
use serde_json::json;

use crate::common::output::{assert_close, send_signal};
use crate::common::{Sandbox, TestCommand, fixture, parity_cases};

const PAIRS: usize = 20;
/// An epoch of pairs has four steps, of which the last is short.
const JOB: &str = "--model_name_or_path model --dataset_name pairs.jsonl --output_dir out --bf16 false --max_length 48 \
                   --learning_rate 2e-3 --per_device_train_batch_size 6 --max_steps 6 --logging_steps 1 --save_steps 2";
const ON_THREE: &str = "--num_processes 3 --per_device_train_batch_size 2";
const EVALUATING: &str = "--dataset_test_split train --eval_strategy steps --eval_steps 3";

pub(crate) fn pairs(count: usize) -> String {
    const WORDS: [&str; 7] = ["river", "stone", "green", "seven", "layer", "rank", "token"];
    let words = |seed: usize, len: usize| -> String {
        (0..len).map(|index| format!(" {}", WORDS[(seed + index * index) % WORDS.len()])).collect()
    };
    let pair = |row: usize| {
        let (chosen, rejected) = (words(row, 1 + row % 5), words(row + 3, 1 + row % 7));
        format!(
            "{}\n",
            json!({"prompt": format!("{row}{}", words(row, row % 4)), "chosen": chosen, "rejected": rejected})
        )
    };
    (0..count).map(pair).collect()
}

/// The model is the tiny GPT-2, whose config asks for dropout.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::with_dropout();
    sandbox.write("pairs.jsonl", pairs(PAIRS));
    sandbox
}

impl Sandbox {
    fn prefer(&self, command: &str, flags: &str) -> TestCommand {
        self.shardtune(&format!("{command} {JOB} {flags}"))
    }

    /// Returns the rows that each reference pass in the journal needed, and how many of them were cached.
    fn reference_passes(&self, folder: &str) -> Vec<(u64, u64)> {
        let finished =
            self.events_of(folder, "reference").into_iter().filter(|pass| pass["rows_done"] == pass["rows"]);
        finished.map(|pass| (pass["rows"].as_u64().unwrap(), pass["rows_cached"].as_u64().unwrap())).collect()
    }

    fn cached_references(&self) -> Vec<String> {
        const CACHE: &str = ".cache/shardtune/data";
        let names = self.names(CACHE).into_iter().filter(|name| name.ends_with(".reference"));
        names.map(|name| format!("{CACHE}/{name}")).collect()
    }

    fn clear_cache(&self) {
        fs::remove_dir_all(self.path(".cache")).unwrap();
    }

    /// Returns the losses, rewards and KL terms of the steps after the first `skipped`, and of the evaluations.
    fn curves(&self, folder: &str, skipped: usize) -> Vec<f64> {
        let of_steps = ["loss", "rewards/margins", "kl"].map(|key| {
            let logs = self
                .events_of(folder, "log")
                .into_iter()
                .filter(|log| log["step"].as_u64() > Some(skipped as u64));
            Vec::from_iter(logs.filter_map(|log| log["metrics"][key].as_f64()))
        });
        [of_steps.concat(), self.logged(folder, "eval_loss")].concat()
    }
}

#[test]
fn the_first_loss_is_ln_2_in_every_family_however_the_reference_was_batched() {
    let sandbox = sandbox();
    let first_step = "--max_steps 1 --save_strategy no --overwrite_output_dir";
    for (family, bf16) in parity_cases().iter().zip([true, false].into_iter().cycle()) {
        let run = |flags: &str| {
            let job = sandbox.prefer("dpo", &format!("{first_step} --bf16 {bf16} {flags}"));
            job.flag("model_name_or_path", fixture(family).join("model")).succeeds();
            let aux_loss = sandbox.logged("out", "aux_loss");
            assert_eq!(sandbox.logged("out", "rewards/margins"), [0.0], "{family}");
            assert!(!aux_loss.is_empty() || (sandbox.step_losses("out")[0] - LN_2).abs() < 1e-12, "{family}");
            sandbox.reference_passes("out")
        };
        assert_eq!(run(""), [(6, 0)], "{family}");
        let flags = format!("{ON_THREE} --micro_batch_tokens 1 --activation_checkpointing");
        // A fork moves the delta rule's chunks, so there the cache serves only the same batching.
        let cached = if family.starts_with("qwen3_5") { 0 } else { 6 };
        assert_eq!(run(&flags), [(6, cached)], "{family}");
    }
}

#[test]
fn what_is_defined_over_a_step_depends_on_no_rank_count_or_accumulation() {
    let sandbox = sandbox();
    let cases = [
        ("dpo", "--loss_type aot aot_unpaired"),
        ("dpo", "--loss_type sigmoid sft --use_weighting --ld_alpha 0.5"),
        ("kto", "--disable_dropout false"),
    ];
    for (command, flags) in cases {
        let curves = |batching: &str| {
            let job = sandbox.prefer(command, &format!("{flags} {EVALUATING} {batching}"));
            job.words("--save_strategy no --overwrite_output_dir").succeeds();
            [sandbox.curves("out", 0), sandbox.logged("out", "entropy")].concat()
        };
        let whole = curves("");
        assert!((whole[0] - whole[5]).abs() > 1e-3, "{flags} learns nothing: {whole:?}");
        let split = "--num_processes 3 --per_device_train_batch_size 1 --gradient_accumulation_steps 2";
        assert_close(
            &curves(&format!("{split} --micro_batch_tokens 20 --per_device_eval_batch_size 1")),
            &whole,
        );
    }
}

#[test]
fn a_killed_run_resumes_to_the_same_bits_with_no_second_pass_and_on_other_ranks() {
    for command in ["dpo", "kto"] {
        let sandbox = sandbox();
        let job = |flags: &str| sandbox.prefer(command, &format!("{EVALUATING} {flags}"));
        job(&format!("{ON_THREE} --output_dir whole")).succeeds();
        sandbox.clear_cache();
        assert!(job(ON_THREE).killed_before("out/checkpoint-4").run().was_killed());
        sandbox.clear_cache();
        job(&format!("{ON_THREE} --resume_from_checkpoint true")).succeeds();
        sandbox.assert_same_result("whole", "out");
        assert_eq!(sandbox.reference_passes("out").len(), 1);

        job("--resume_from_checkpoint whole/checkpoint-2 --output_dir one").succeeds();
        assert_close(&sandbox.curves("one", 2), &sandbox.curves("whole", 2));
        assert_eq!(sandbox.reference_passes("one"), []);
    }
}

#[test]
fn an_answer_with_no_target_has_no_reward_and_its_partner_trains() {
    let sandbox = sandbox();
    // With no prompt and no BOS, an empty answer is one token, which nothing predicts.
    let rows = [("", " river stone"), (" seven rank", "")];
    let row =
        |(chosen, rejected)| format!("{}\n", json!({"prompt": "", "chosen": chosen, "rejected": rejected}));
    sandbox.write("pairs.jsonl", rows.map(row).concat());
    for command in ["dpo", "kto"] {
        sandbox.prefer(command, &format!("{ON_THREE} --save_strategy no --output_dir {command}")).succeeds();
        let [chosen, rejected] =
            ["rewards/chosen", "rewards/rejected"].map(|key| sandbox.logged(command, key));
        assert!(
            chosen[0] == 0.0 && chosen[5] > 0.0 && rejected[5] < 0.0,
            "{command}: {chosen:?}, {rejected:?}"
        );
    }
}

#[test]
fn a_longer_run_scores_its_new_rows_with_the_starting_weights() {
    let sandbox = sandbox();
    let job = |flags: &str| sandbox.prefer("dpo", &format!("--lr_scheduler_type constant {flags}"));
    job("--output_dir whole").succeeds();
    sandbox.clear_cache();
    job("--max_steps 2").succeeds();
    assert_eq!(sandbox.reference_passes("out"), [(12, 0)]);

    let resume = "--resume_from_checkpoint true";
    let from_itself = job(&format!("{resume} --model_name_or_path out/checkpoint-2"));
    from_itself.run().failed(1, "with --model_name_or_path model, or start afresh");
    job(resume).succeeds();
    assert_eq!(sandbox.reference_passes("out").last(), Some(&(8, 0)));
    assert!(sandbox.bytes("out/model.safetensors") == sandbox.bytes("whole/model.safetensors"));
}

#[test]
fn the_cache_serves_only_the_same_model_and_survives_damage() {
    let sandbox = sandbox();
    sandbox.prefer("dpo", "--output_dir whole").succeeds();
    let [cached] = &sandbox.cached_references()[..] else { panic!("there is not one file") };
    let records = sandbox.bytes(cached);
    sandbox.write(cached, &records[..records.len() / 2 - 5]);
    sandbox.prefer("dpo", "").succeeds();
    assert_eq!(sandbox.reference_passes("out"), [(20, 9)]);
    sandbox.assert_same_result("whole", "out");

    let cached_rows = |flags: &str| {
        sandbox.prefer("dpo", &format!("--max_steps 1 --overwrite_output_dir {flags}")).succeeds();
        sandbox.reference_passes("out")[0].1
    };
    assert_eq!(cached_rows("--beta 0.5 --ld_alpha 0.2 --seed 7"), 6);
    for other in ["--bf16 true", "--model_name_or_path whole", "--max_length 12", "--use_peft --load_in_4bit"]
    {
        assert_eq!(cached_rows(other), 0, "{other}");
    }
}

#[test]
fn a_cache_of_many_rows_reaches_every_rank() {
    let sandbox = sandbox();
    sandbox.write("pairs.jsonl", pairs(1200));
    let job = "--num_processes 2 --per_device_train_batch_size 600 --max_steps 1 --max_prompt_length 2 --max_completion_length 2 --output_dir";
    for folder in ["cold", "warm"] {
        sandbox.prefer("dpo", &format!("{job} {folder}")).succeeds();
    }
    let [(rows, cached)] = sandbox.reference_passes("warm")[..] else { panic!("there is not one pass") };
    assert!(rows > 1024 && cached == rows, "{cached} of {rows}");
    sandbox.assert_same_result("cold", "warm");
}

#[test]
fn a_signal_stops_the_pass_and_the_next_run_goes_on_from_it() {
    let sandbox = sandbox();
    sandbox.write("pairs.jsonl", pairs(20_000));
    let cached_bytes =
        || -> usize { sandbox.cached_references().iter().map(|file| sandbox.bytes(file).len()).sum() };
    let mut before = 0;
    for (signal, status) in [(Signal::TERM, Some(143)), (Signal::KILL, None)] {
        let mut job = sandbox.prefer("dpo", "--max_steps 100000").spawn();
        job.wait_for("progress", || {
            (!sandbox.events("out").is_empty() && cached_bytes() > before).then_some(())
        });
        send_signal(job.pid(), signal);
        assert_eq!(job.finish().status, status);
        before = cached_bytes();
    }
    sandbox.prefer("dpo", "--max_steps 2 --output_dir next").succeeds();
    assert_eq!(sandbox.reference_passes("next"), [(12, 12)]);
}

#[test]
fn a_continued_adapter_is_its_own_reference_and_must_stay_the_same() {
    let sandbox = sandbox();
    sandbox.prefer("dpo", "--use_peft --learning_rate 2e-2 --output_dir first").succeeds();
    let job = |flags: &str| sandbox.prefer("dpo", &format!("--adapter_name_or_path first {flags}"));
    job("").succeeds();
    assert_eq!(sandbox.logged("out", "rewards/chosen")[0], 0.0);
    let [before, continued] = ["first", "out"].map(|folder| sandbox.logged(folder, "logps/chosen")[0]);
    assert!((before - continued).abs() > 1e-2, "{before} is {continued}");

    let resume = "--resume_from_checkpoint out/checkpoint-2 --output_dir again";
    job(&format!("{resume} --adapter_name_or_path first/checkpoint-2"))
        .run()
        .failed(1, "another adapter or from none; give --adapter_name_or_path first\n");
    job(resume).succeeds();
    assert!(
        sandbox.bytes("out/adapter_model.safetensors") == sandbox.bytes("again/adapter_model.safetensors")
    );
}

#[test]
fn ktos_metrics_are_means_over_the_steps_that_have_them() {
    let sandbox = sandbox();
    let row = |row: usize| {
        format!("{}\n", json!({"prompt": "river", "completion": format!(" {row}"), "label": row > 0}))
    };
    sandbox.write("pairs.jsonl", (0..8).map(row).collect::<String>());
    let job = |flags: &str| {
        sandbox.prefer("kto", &format!("--per_device_train_batch_size 2 --max_steps 4 {flags}"))
    };
    assert!(job("").succeeds().stderr.contains("--desirable_weight from 0.143 to 0.190"));
    let rejected = sandbox.logged("out", "logps/rejected");
    assert_eq!((rejected.len(), sandbox.logged("out", "logps/chosen").len()), (1, 4));

    job("--logging_steps 4 --save_steps 3 --output_dir whole").succeeds();
    job("--logging_steps 4 --resume_from_checkpoint whole/checkpoint-3 --output_dir again").succeeds();
    assert_eq!(
        [sandbox.logged("whole", "logps/rejected"), sandbox.logged("again", "logps/rejected")],
        [&rejected[..]; 2]
    );
    job("--per_device_train_batch_size 1").run().failed(1, "a step has only one row");
    for (change, cause) in [
        ("--loss_type apo_zero_unpaired", "--loss_type"),
        ("--per_device_train_batch_size 4", "global batch"),
    ] {
        job(&format!("{change} --resume_from_checkpoint whole/checkpoint-3 --output_dir refused"))
            .run()
            .failed(1, cause);
    }
    sandbox.write("desirable.jsonl", (1..4).map(row).collect::<String>());
    let best =
        "--eval_dataset_name desirable.jsonl --eval_strategy epoch --metric_for_best_model rewards/margins";
    job(best).run().failed(1, "is not measured on this evaluation data");
}

#[test]
fn a_reward_chooses_the_best_checkpoint_and_reaches_the_report_page() {
    let sandbox = sandbox();
    let flags = "--eval_steps 2 --load_best_model_at_end --metric_for_best_model rewards/margins";
    let printed = sandbox.prefer("dpo", &format!("{EVALUATING} {flags}")).succeeds().stdout;
    assert!(printed.contains("reference  scored 40 rows") && printed.contains("reward acc"), "{printed}");
    let largest = sandbox.logged("out", "eval_rewards/margins").into_iter().fold(0.0, f64::max);
    assert!(largest > 0.0);
    assert_eq!(sandbox.json("out/trainer_state.json")["best_metric"], largest);
    let resume = "--resume_from_checkpoint out/checkpoint-6 --output_dir on --max_steps 8 --beta 0.001";
    let warned = sandbox.prefer("dpo", &format!("{EVALUATING} {flags} {resume}")).succeeds().stderr;
    assert!(warned.contains("starts anew: the loss has changed, through --beta"), "{warned}");
    assert_eq!(sandbox.json("on/trainer_state.json")["best_global_step"], 8);
    sandbox.shardtune("report out").succeeds();
    assert!(
        String::from_utf8(sandbox.bytes("out/report.html"))
            .unwrap()
            .contains(r#""eval_rewards/margins":[[2,"#)
    );
}
