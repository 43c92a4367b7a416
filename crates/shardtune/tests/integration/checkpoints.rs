//! Saving, resuming, the best model, and running a command twice.

use std::fs;

use rustix::fs::inotify;
use serde_json::json;

use crate::common::output::assert_close;
use crate::common::{Sandbox, fixture};

const RESUME: &str = "--resume_from_checkpoint true";
/// At this learning rate the metrics go both up and down.
const EVALUATED: &str = "--test_split_size 4 --eval_strategy steps --eval_steps 1 --max_steps 12 \
                         --learning_rate 3e-2 --lr_scheduler_type constant";

#[test]
fn a_resumed_run_ends_on_the_same_bits_and_the_same_log() {
    let sandbox = Sandbox::with_dropout();
    let flags = "--dtype bfloat16 --test_split_size 2 --eval_strategy epoch --eval_on_start";
    sandbox.job(flags).succeeds();
    assert_eq!(sandbox.checkpoints("out"), [2, 4, 6, 8]);
    assert_eq!(sandbox.json("out/checkpoint-4/config.json")["dtype"], "float32");
    for step in [4, 6, 8] {
        let resume = format!("--resume_from_checkpoint out/checkpoint-{step} --output_dir from-{step}");
        assert_eq!(sandbox.job(flags).words(&resume).succeeds().stderr, "");
        sandbox.assert_same_result("out", &format!("from-{step}"));
        assert_eq!(sandbox.step_losses(&format!("from-{step}")), sandbox.step_losses("out")[step..]);
    }
}

#[test]
fn a_checkpoint_of_two_ranks_resumes_on_one_three_and_five_under_any_strategy() {
    let sandbox = Sandbox::with_dropout();
    let job = |flags: &str| sandbox.job("--bf16 false --max_steps 6 --save_steps 3").words(flags).succeeds();
    sandbox.write("twice.jsonl", fs::read_to_string(fixture("gpt2").join("train.jsonl")).unwrap().repeat(2));
    let data = "--dataset_name twice.jsonl";
    job(&format!("{data} --per_device_train_batch_size 15"));
    for (ranks, strategy) in [(1, "FULL_SHARD"), (3, "FULL_SHARD"), (5, "SHARD_GRAD_OP"), (3, "NO_SHARD")] {
        let (out, rows) = (format!("{strategy}-{ranks}"), 30 / ranks);
        job(&format!(
            "{data} --num_processes {ranks} --per_device_train_batch_size {rows} --fsdp_sharding_strategy {strategy} \
             --resume_from_checkpoint out/checkpoint-3 --output_dir {out}"
        ));
        assert_close(&sandbox.step_losses(&out), &sandbox.step_losses("out")[3..]);
        // The checkpoint that these ranks wrote resumes on two ranks again.
        job(&format!(
            "{data} --per_device_train_batch_size 15 --resume_from_checkpoint {out}/checkpoint-6 --output_dir back-{out}"
        ));
    }
}

#[test]
fn resume_refuses_flags_that_change_the_batches_and_warns_of_other_changes() {
    let sandbox = Sandbox::with_dropout();
    sandbox.job("--max_steps 4").succeeds();
    let before = sandbox.names("out");
    let resume = |flags: &str| sandbox.job(RESUME).words(flags);
    for (flags, cause) in [
        ("--max_length 40", "the training data has changed; give --max_length 48\n"),
        ("--num_processes 1", "changed from 10 rows to 5; give --per_device_train_batch_size 10\n"),
        ("--num_processes 3", "the global batch has changed from 10 rows to 15; give --num_processes 2\n"),
        ("--gradient_accumulation_steps 2", "to 20; give --gradient_accumulation_steps 1\n"),
        (
            "--dataloader_drop_last",
            "to 20, through what --dataloader_drop_last drops; give --dataloader_drop_last false\n",
        ),
        ("--data_seed 1", "the order of the data has changed; give --data_seed 42\n"),
        ("--max_steps 3", "this job would end after step 3; give --max_steps 4 or more"),
        (
            "--max_steps 3 --resume_from_checkpoint out/checkpoint-4 --output_dir next",
            "past this run's last, 3; give --max_steps 4 or more",
        ),
        ("--resume_from_checkpoint absent", "cannot resume from absent: there is no such folder"),
        ("--resume_from_checkpoint model", "--model_name_or_path"),
    ] {
        resume(flags).run().failed(1, cause);
    }
    let other_base = resume("").on_case("opt").run().failed(1, "its base model differs");
    assert!(other_base.stderr.contains("with --model_name_or_path model,"), "{other_base:?}");
    assert_eq!(sandbox.names("out"), before);

    let stderr = resume("--learning_rate 0.5 --max_steps 5").succeeds().stderr;
    assert!(stderr.contains("--max_steps from 4 to 5, --learning_rate from 0.003 to 0.5"), "{stderr}");
    assert_eq!(sandbox.json("out/previous-1/trainer_state.json")["global_step"], 4);
}

#[test]
fn a_refused_resume_works_with_the_values_that_it_gives() {
    let sandbox = Sandbox::with_bases();
    let run = "--use_peft --lora_r 2 --per_device_train_batch_size 3 --gradient_accumulation_steps 2 \
               --dataloader_drop_last --train_sampling_strategy sequential";
    sandbox.tune(run).succeeds();
    let mut flags =
        "--resume_from_checkpoint out/checkpoint-2 --output_dir next --num_processes 2 --max_length 9 \
                     --learning_rate 0.5"
            .to_owned();
    for remedy in [
        "--use_peft true --lora_r 2",
        // Two ranks could take a step's six rows, but not the three of a batch, which decide what is dropped.
        "--num_processes 1 --per_device_train_batch_size 3 --gradient_accumulation_steps 2 --dataloader_drop_last true",
        "--max_length 48",
        "--train_sampling_strategy sequential",
        "--learning_rate 0.003",
    ] {
        sandbox.tune(&flags).run().failed(1, &format!("; give {remedy}"));
        flags = format!("{flags} {remedy}");
    }
    sandbox.tune(&flags).succeeds();
}

#[test]
fn save_steps_and_save_total_limit_choose_the_checkpoints() {
    let sandbox = Sandbox::with_dropout();
    for (flags, steps) in [
        ("--save_steps 3", &[3, 6, 8][..]),
        ("--save_steps 0.5", &[4, 8]),
        ("--save_strategy epoch", &[3, 6, 8]),
        ("--save_strategy no", &[]),
        ("--save_steps 1 --save_total_limit 2", &[7, 8]),
    ] {
        sandbox.job(flags).words("--overwrite_output_dir").succeeds();
        assert_eq!(sandbox.checkpoints("out"), steps, "{flags}");
    }
}

#[test]
fn a_checkpoint_of_only_the_model_starts_a_run_but_resumes_none() {
    let sandbox = Sandbox::with_dropout();
    sandbox.job("--save_only_model --max_steps 2 --dtype float16").succeeds();
    assert!(sandbox.bytes("out/checkpoint-2/model.safetensors") == sandbox.bytes("out/model.safetensors"));
    assert!(!sandbox.path("out/checkpoint-2/exp_avg.safetensors").exists());
    for from in ["true", "out/checkpoint-2"] {
        sandbox.job("").flag("resume_from_checkpoint", from).run().failed(1, "it holds only the model");
    }
    sandbox.job("--model_name_or_path out/checkpoint-2 --output_dir next --max_steps 1").succeeds();
}

#[test]
fn the_best_checkpoint_is_kept_and_exported_even_after_a_resume_elsewhere() {
    let sandbox = Sandbox::with_dropout();
    // The highest loss comes early, so that the best is far from the last.
    let job = |flags: &str| {
        sandbox
            .job(EVALUATED)
            .words("--load_best_model_at_end --greater_is_better true")
            .words(flags)
            .succeeds()
    };
    job("--save_steps 5 --save_total_limit 3");
    let state = sandbox.json("out/trainer_state.json");
    let evaluations =
        state["log_history"].as_array().unwrap().iter().filter(|entry| entry["eval_loss"].is_f64());
    let best = evaluations
        .max_by(|a, b| a["eval_loss"].as_f64().partial_cmp(&b["eval_loss"].as_f64()).unwrap())
        .unwrap();
    let (step, folder) = (best["step"].as_u64().unwrap(), format!("out/checkpoint-{}", best["step"]));
    assert_eq!(sandbox.checkpoints("out"), [step, 10, 12]);
    assert_eq!(
        [&state["best_global_step"], &state["best_metric"], &state["best_model_checkpoint"]],
        [&best["step"], &best["eval_loss"], &json!(folder)]
    );
    assert!(sandbox.bytes("out/model.safetensors") == sandbox.bytes(&format!("{folder}/model.safetensors")));

    job("--resume_from_checkpoint out/checkpoint-10 --output_dir moved --save_total_limit 1");
    sandbox.assert_same_result("out", "moved");
    assert_eq!(sandbox.checkpoints("moved"), [step, 12]);

    fs::remove_dir_all(sandbox.path(&folder)).unwrap();
    assert!(job("--resume_from_checkpoint out/checkpoint-10 --output_dir without").stderr.contains(&folder));
    assert!(sandbox.json("without/trainer_state.json")["best_global_step"].as_u64().unwrap() > 10);
}

#[test]
fn the_best_strategy_saves_each_new_record_of_its_metric() {
    let sandbox = Sandbox::with_dropout();
    let job = |flags: &str| sandbox.job(EVALUATED).words("--save_strategy best").words(flags);
    job("--metric_for_best_model entropy --greater_is_better false").succeeds();
    let (mut least, mut records) = (f64::MAX, Vec::new());
    for log in sandbox.events_of("out", "log") {
        if let Some(entropy) = log["metrics"]["eval_entropy"].as_f64().filter(|&entropy| entropy < least) {
            least = entropy;
            records.push(log["step"].as_u64().unwrap());
        }
    }
    assert!((2..12).contains(&records.len()), "{records:?}");
    assert_eq!(sandbox.checkpoints("out"), records);
    job("--metric_for_best_model bleu").run().failed(1, "eval_bleu is not measured");
}

#[test]
fn running_a_command_twice_loses_nothing() {
    let sandbox = Sandbox::with_dropout();
    let job = |flags: &str| sandbox.job("--max_steps 2 --report_to tensorboard").words(flags);
    let mine = ["README.md", "checkpoint-notes.txt", "train.log"];
    mine.iter().for_each(|name| sandbox.write(&format!("out/{name}"), "mine"));
    job("").succeeds();
    let first = sandbox.names("out");
    for number in [1, 2] {
        let printed = job("").succeeds().stdout;
        assert!(printed.contains(&format!("now in out/previous-{number}")) && printed.contains("trained"));
        let mut moved = first.clone();
        moved.retain(|name| name != ".lock" && !mine.contains(&name.as_str()));
        assert_eq!(sandbox.names(&format!("out/previous-{number}")), moved);
        assert_eq!([sandbox.events_of("out", "start").len(), sandbox.events_of("out", "end").len()], [1, 1]);
    }
    let all = sandbox.names("out");
    job("--overwrite_output_dir --dataset_text_field absent").run().failed(1, "absent");
    job("--overwrite_output_dir --model_name_or_path out").run().failed(1, "the starting model");
    job("--model_name_or_path out/checkpoint-2").run().failed(1, "the starting model");
    job(RESUME).succeeds();
    assert_eq!(sandbox.names("out"), all);
    sandbox.assert_same_result("out", "out/previous-1");

    fs::remove_file(sandbox.path("out/trainer_state.json")).unwrap();
    job("")
        .run()
        .failed(1, "unfinished run, up to checkpoint-2; go on with it through --resume_from_checkpoint");
    job("--overwrite_output_dir --max_steps 1").succeeds();
    assert_eq!((sandbox.checkpoints("out"), sandbox.names("out").len()), (vec![1], all.len()));
    assert_eq!((sandbox.events_of("out", "start").len(), sandbox.names("out/runs").len()), (1, 1));
    assert!(mine.iter().all(|name| sandbox.bytes(&format!("out/{name}")) == b"mine"));
}

#[test]
fn going_back_to_an_earlier_checkpoint_sets_the_later_ones_aside() {
    let sandbox = Sandbox::with_dropout();
    sandbox.job("").succeeds();
    sandbox.job("--resume_from_checkpoint out/checkpoint-4/ --save_steps 5").succeeds();
    assert_eq!(
        [sandbox.checkpoints("out"), sandbox.checkpoints("out/previous-1")],
        [vec![2, 4, 5, 8], vec![6, 8]]
    );
    sandbox.assert_same_result("out", "out/previous-1");
}

#[test]
fn trls_checkpoints_start_a_run_and_are_never_resumed_pruned_or_lost() {
    let sandbox = Sandbox::with_dropout();
    for folder in ["out/checkpoint-1", "out/checkpoint-4"] {
        sandbox.copy_in(&sandbox.path("model"), folder);
        for name in ["trainer_state.json", "training_args.bin", "optimizer.pt"] {
            sandbox.write(&format!("{folder}/{name}"), "{}");
        }
    }
    for from in ["true", "out/checkpoint-1"] {
        let refused =
            sandbox.job("").flag("resume_from_checkpoint", from).run().failed(1, "a checkpoint of TRL");
        assert!(refused.stderr.contains("give it as --model_name_or_path"));
    }
    sandbox
        .job("--model_name_or_path out/checkpoint-1 --save_total_limit 1 --overwrite_output_dir")
        .succeeds();
    assert_eq!(sandbox.checkpoints("out"), [1, 8]);
    assert!(sandbox.path("out/previous-1/checkpoint-4/optimizer.pt").exists());
}

#[test]
fn two_live_jobs_cannot_share_a_folder() {
    let sandbox = Sandbox::with_dropout();
    let mut first = sandbox.job("--max_steps 100000000 --save_total_limit 1").spawn();
    sandbox.wait_past_step(&mut first, 1, 2);
    sandbox.job("--overwrite_output_dir").run().failed(1, "another job is training into out");
    let done = sandbox.events_of("out", "step").len() as u64;
    sandbox.wait_past_step(&mut first, 1, done);
    assert_eq!(sandbox.events_of("out", "end").len(), 0);
}

#[test]
fn the_plan_counts_the_log_in_every_checkpoint() {
    let sandbox = Sandbox::with_bases();
    let flags = "--use_peft --lora_r 1 --per_device_train_batch_size 1 --max_length 8 --logging_steps 1";
    let planned = |flags: &str| {
        let printed = sandbox.shardtune("plan --json").on_case("llama").words(flags).succeeds().stdout;
        serde_json::from_str::<serde_json::Value>(&printed).unwrap()["disk_bytes"].as_f64().unwrap()
    };
    sandbox.tune(flags).words("--max_steps 100 --save_steps 100").succeeds();
    let entry_bytes = sandbox.bytes("out/trainer_state.json").len() as f64 / 100.0;

    // Checkpoint k of 120 holds 500 k entries.
    let history = entry_bytes * 500.0 * (120.0 * 121.0 / 2.0);
    let long = format!("{flags} --max_steps 60000");
    let ratio = planned(&long) / history;
    assert!((1.0..1.5).contains(&ratio), "{ratio}");
    assert!(planned(&format!("{long} --save_total_limit 2")) < history / 4.0);
}

#[test]
fn a_save_opens_no_earlier_checkpoint() {
    for limit in ["", "--save_total_limit 100"] {
        let sandbox = Sandbox::with_bases();
        let watcher = inotify::init(inotify::CreateFlags::NONBLOCK).unwrap();
        // The watch follows the folder to its final name.
        let watch = || {
            let first = sandbox.path("out/.checkpoint-1.partial");
            inotify::add_watch(&watcher, first, inotify::WatchFlags::OPEN).unwrap();
        };
        sandbox.tune("--max_steps 5").words(limit).run_pausing_after_step_1(&sandbox, watch).with_status(0);
        let unread = rustix::io::read(&watcher, &mut [0; 4096]);
        assert_eq!(unread, Err(rustix::io::Errno::AGAIN), "checkpoint-1 was opened");
    }
}
