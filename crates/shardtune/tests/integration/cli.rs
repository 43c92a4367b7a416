//! The command line as a user meets it: help, errors, and exit statuses.

use crate::common::Sandbox;

const USAGE: i32 = 2;

#[test]
fn the_python_configs_are_current() {
    let module = Sandbox::new().shardtune("flags --python").succeeds().stdout;
    assert!(
        module == include_str!("../../../../python/shardtune/_flags.py"),
        "run `cargo run -p shardtune flags --python > python/shardtune/_flags.py`"
    );
}

#[test]
fn the_page_of_flags_is_current() {
    let table = Sandbox::new().shardtune("flags").succeeds().stdout;
    assert!(
        table == include_str!("../../../../docs/flags.md"),
        "run `cargo run -p shardtune flags > docs/flags.md`"
    );
}

#[test]
fn help_shows_what_is_honoured() {
    let sandbox = Sandbox::new();
    for line in ["sft --help", "launch -h", "launch sft.py --help", "plan --help"] {
        let help = sandbox.shardtune(line).succeeds().stdout;
        assert!(
            help.contains("--learning_rate") && help.contains("2e-5") && !help.contains("megatron"),
            "{help}"
        );
    }
    assert!(sandbox.shardtune("--help").succeeds().stdout.contains("Exit status"));
    assert_eq!(
        sandbox.shardtune("--version").succeeds().stdout,
        format!("shardtune {}\n", env!("CARGO_PKG_VERSION"))
    );
}

#[test]
fn each_command_shows_its_own_flags_and_defaults() {
    let sandbox = Sandbox::new();
    for (method, own, other) in
        [("dpo", "--ld_alpha", "--desirable_weight"), ("kto", "--desirable_weight", "--ld_alpha")]
    {
        for line in ["X --help", "launch X.py --help", "plan X --help", "flags X", "flags X --json"] {
            let text = sandbox.shardtune(&line.replace('X', method)).succeeds().stdout;
            assert!(text.contains(own) && text.contains("1e-6"), "{text}");
            assert!(!text.contains(other) && !text.contains("--packing") && !text.contains("2e-5"), "{text}");
        }
    }
    for line in ["sft --help", "plan --help", "plan sft --help", "flags sft", "flags --json"] {
        assert!(!sandbox.shardtune(line).succeeds().stdout.contains("--beta"), "{line}");
    }
    let script = sandbox.shardtune("completions fish").succeeds().stdout;
    let completes = |command: &str, flag: &str| {
        script.lines().any(|line| line.contains(&format!("using_subcommand {command}\" -l {flag} ")))
    };
    assert!(completes("dpo", "beta") && completes("sft", "packing") && !completes("dpo", "packing"));
}

#[test]
fn a_flag_of_another_command_says_which_takes_it() {
    let sandbox = Sandbox::new();
    for (line, message) in [
        ("sft --beta 0.1", "--beta is for `shardtune dpo` and `shardtune kto`, and not for sft"),
        ("plan --label_smoothing 0.1", "not for sft; did you mean --label_smoothing_factor?"),
        ("sft --no_disable_dropout", "--disable_dropout is for `shardtune dpo`"),
        ("dpo --assistant_only_loss", "--assistant_only_loss is for `shardtune sft`, and not for dpo"),
        ("dpo --sample_packing", "--packing is for `shardtune sft`"),
        ("dpo --train_on_inputs", "`shardtune flags dpo` lists"),
        ("dpo --pref_beta 0.1", "did you mean --beta?"),
        ("plan kto --ld_alpha 0.5", "--ld_alpha is for `shardtune dpo`, and not for kto"),
        ("launch --zzz kto.py --packing", "that exist\n  unknown flag --packing; --packing is for"),
    ] {
        sandbox.shardtune(line).run().failed(USAGE, message);
    }
}

#[test]
fn plan_with_no_command_plans_sft() {
    let sandbox = Sandbox::new();
    let plan = |line| sandbox.shardtune(line).on_case("llama").succeeds().stdout;
    assert_eq!(plan("plan --json --run_name dpo"), plan("plan sft --json --run_name dpo"));
}

#[test]
fn completions_know_the_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let script = Sandbox::new().shardtune("completions").words(shell).succeeds().stdout;
        assert!(script.contains("lr_scheduler_type") && script.contains("cosine_with_restarts"), "{shell}");
    }
}

#[test]
fn an_unknown_flag_suggests_the_nearest_spelling() {
    let sandbox = Sandbox::new();
    for (line, message) in [
        ("sft --lerning_rate 1", "unknown flag --lerning_rate; did you mean --learning_rate?"),
        ("sft --torch-compil=true", "--torch-compil; `shardtune flags` lists"),
        ("sft --lora_rank 8", "did you mean --lora_r?"),
        ("launch --num_process 2 sft.py", "did you mean --num_processes?"),
        ("launch sft.py --model gpt2", "did you mean --model_name_or_path?"),
        ("sft --no-packing", "did you mean --packing false?"),
        ("launch --no_use_fsdp sft.py", "did you mean --use_fsdp=false?"),
        ("generate m --promt x", "a similar argument exists: '--prompt'"),
        ("sft --zzzqqq", "--zzzqqq"),
        ("launch --zzz sft.py --qqq", "that exist\n  unknown flag --qqq"),
        (
            "sft --zzz=1 --seed 1 --qqq a b --block_size 9",
            "unknown flag --qqq; `shardtune flags` lists those that exist\n  unknown flag --block_size; did you mean --max_length?",
        ),
    ] {
        sandbox.shardtune(line).run().failed(USAGE, message);
    }
}

#[test]
fn only_the_scripts_of_the_commands_are_launched() {
    let sandbox = Sandbox::new();
    for script in ["online_dpo.py --judge pair_rm", "-m trl.scripts.grpo", "trl.scripts.sft"] {
        sandbox.shardtune("launch --use_fsdp").words(script).run().failed(USAGE, "runs no Python");
    }
    sandbox.shardtune("launch --use_fsdp").run().failed(USAGE, "SCRIPT");
}

#[test]
fn a_bad_request_starts_nothing() {
    let sandbox = Sandbox::new();
    sandbox.sft("opt", "--mixed_precision fp8").run().failed(USAGE, "bf16");
    sandbox.sft("opt", "--config absent.yaml").run().failed(USAGE, "cannot open absent.yaml");
    sandbox.shardtune("sft --dataset_name d").run().failed(USAGE, "--model_name_or_path is required");
    sandbox
        .shardtune("launch trl/scripts/sft.py --model_name_or_path m")
        .run()
        .failed(USAGE, "--dataset_name");
    assert!(!sandbox.path("out").exists());
}

#[test]
fn only_launch_reads_accelerates_default_file() {
    let sandbox = Sandbox::new();
    sandbox.write("hf/accelerate/default_config.yaml", "distributed_type: MEGATRON_LM");
    sandbox.shardtune("launch sft.py").run().failed(USAGE, "default_config.yaml");
    for line in ["launch --cpu sft.py", "sft"] {
        sandbox.shardtune(line).run().failed(USAGE, "--model_name_or_path is required");
    }
}

#[test]
fn do_train_false_is_refused_without_do_eval() {
    let sandbox = Sandbox::new();
    sandbox.write("job.yaml", "do_train: false");
    for flags in ["--do_train false", "--no_do_train", "--config job.yaml"] {
        sandbox.sft("llama", "--max_steps 1").words(flags).run().failed(USAGE, "add --do_eval");
    }
    assert!(!sandbox.path("out").exists());
    for flags in ["", "--do_train", "--do_train true --config job.yaml"] {
        let sandbox = Sandbox::new();
        sandbox.write("job.yaml", "do_train: false");
        sandbox.sft("llama", "--max_steps 1").words(flags).succeeds();
        assert!(sandbox.path("out/model.safetensors").exists(), "{flags}");
    }
}

#[test]
fn a_flag_without_effect_prints_a_note() {
    let notes = |flags| Sandbox::new().shardtune("plan").on_case("llama").words(flags).succeeds().stderr;
    for (flags, note) in [
        ("--do_eval", "--do_eval evaluates nothing"),
        ("--do_eval false --eval_strategy epoch --test_split_size 2", "does not stop evaluation"),
        ("--do_predict", "--do_predict predicts nothing"),
        ("--logging_dir logs --report_to tensorboard", "TENSORBOARD_LOGGING_DIR"),
        ("--use_auth_token false", "does not hold back the token"),
        ("--use_parallelism_config false", "does not turn"),
        ("--logging_nan_inf_filter false", "without effect: --logging_nan_inf_filter"),
    ] {
        let stderr = notes(flags);
        assert!(stderr.contains(note) && stderr.matches("note: ").count() == 1, "{flags}: {stderr}");
    }
    assert!(!notes("--do_eval false --do_predict false").contains("note: "));
}

#[test]
fn context_and_sequence_parallelism_say_that_they_split_no_row() {
    let sandbox = Sandbox::new();
    let table = sandbox.shardtune("flags --json").succeeds().stdout;
    let table: Vec<serde_json::Value> = serde_json::from_str(&table).unwrap();
    let help = sandbox.shardtune("sft --help").succeeds().stdout;
    for name in ["parallelism_config_cp_size", "parallelism_config_sp_size"] {
        assert_eq!(table.iter().find(|flag| flag["name"] == name).unwrap()["fate"], "partial");
        assert!(
            help.split_once(name)
                .unwrap()
                .1
                .trim_start_matches(" <N>")
                .trim_start()
                .starts_with("No row is split")
        );
        let plan = sandbox.shardtune("plan --num_processes 2").on_case("llama").flag(name, "2").succeeds();
        assert!(plan.stderr.contains(&format!("--{name} 2 splits no row")), "{plan:?}");
        assert!(plan.stdout.contains("with 8 rows in each"), "{plan:?}");
    }
}

#[test]
fn a_list_may_be_written_as_a_sweep_writes_it() {
    let sandbox = Sandbox::new();
    sandbox
        .sft("llama", "--max_steps 1 --use_peft=True")
        .argument("--lora_target_modules=['k_proj', 'o_proj']")
        .succeeds();
    assert_eq!(
        sandbox.events("out")[0]["config"]["lora_target_modules"],
        serde_json::json!(["k_proj", "o_proj"])
    );
}
