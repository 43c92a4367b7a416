//! DeepSpeed's settings, in accelerate's file and in DeepSpeed's own.

use config::Options;
use config::options::{OptimizerName, Precision, Strategy};
use serde_json::{Value, json};

use super::{TrainArgs, error, options, sft, with_file};

fn automatic() -> Value {
    json!({
        "fp16": {"enabled": "auto", "loss_scale": 0},
        "bf16": {"enabled": "auto"},
        "amp": {"enabled": false, "opt_level": "O2"},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto"}},
        "zero_optimization": {
            "stage": 3,
            "offload_param": {"device": "cpu", "pin_memory": true},
            "overlap_comm": true,
            "stage3_prefetch_bucket_size": "auto",
            "sub_group_size": 1e9,
        },
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
    })
}

fn job(file: &Value, flags: &str) -> TrainArgs {
    with_file(format!("{file:#}"), |path| sft(&format!("--deepspeed {path} {flags}")))
}

/// Leaves out the record of the flags, which differs with the way that a job is spelled.
fn meaning(options: Options) -> Options {
    Options { effective_flags: Default::default(), ..options }
}

#[test]
fn deepspeeds_settings_become_fsdps() {
    let job = |keys: &str, flags: &str| {
        let file = format!("distributed_type: DEEPSPEED\nsame_network: true\ndeepspeed_config: {{{keys}}}");
        let TrainArgs { job, notes, .. } =
            with_file(file, |path| sft(&format!("--config_file {path} {flags}")));
        let Options { strategy, offload, optimizer, batch, .. } = job.options;
        (strategy, offload, optimizer.max_grad_norm, batch.accumulation, notes.len())
    };
    let automatic = "zero_stage: 3, zero3_init_flag: true, deepspeed_multinode_launcher: standard, \
                     offload_param_device: none, gradient_accumulation_steps: auto, gradient_clipping: auto";
    assert_eq!(job(automatic, ""), (Strategy::FullShard, false, Some(1.0), 1, 1));
    let set = "zero_stage: 1, offload_optimizer_device: cpu, gradient_accumulation_steps: 4, gradient_clipping: 0.5";
    assert_eq!(job(set, ""), (Strategy::ShardGradOp, true, Some(0.5), 4, 1));
    let overruling = "--zero_stage 0 --max_grad_norm 2 --gradient_accumulation_steps 3";
    assert_eq!(job(set, overruling), (Strategy::NoShard, true, Some(2.0), 3, 1));
    assert_eq!(job(set, "--use_fsdp"), (Strategy::FullShard, false, Some(1.0), 4, 0));
    let ulysses = "zero_stage: 3, seq_parallel_communication_data_type: bf16";
    assert_eq!(job(ulysses, "--parallelism_config_sp_size 2"), (Strategy::FullShard, false, Some(1.0), 1, 2));

    assert_eq!(options("--use_deepspeed").strategy, Strategy::ShardGradOp);
    assert_eq!(sft("--zero_stage 2").notes, ["--zero_stage has no effect without --use_deepspeed"]);
}

#[test]
fn auto_leaves_each_setting_to_its_flag() {
    let flags = "--learning_rate 3e-4 --adam_beta2 0.95 --adam_epsilon 1e-6 --max_grad_norm 0.3 --bf16 false \
                 --per_device_train_batch_size 2 --gradient_accumulation_steps 5 --lr_scheduler_type cosine";
    let args = job(&automatic(), flags);
    assert_eq!(meaning(args.job.options), meaning(options(&format!("{flags} --fsdp_offload_params"))));
    let idle = "no effect: the rest of fp16, the rest of offload_param, overlap_comm, prefetch_bucket_size, sub_group_size";
    assert!(args.notes.len() == 2 && args.notes[1].ends_with(idle), "{:?}", args.notes);
}

#[test]
fn a_value_in_the_file_is_that_of_its_flag() {
    let file = json!({
        "bf16": {"enabled": false},
        "optimizer": {"type": "Adam", "params": {"lr": 3e-4, "betas": [0.8, 0.95], "eps": 1e-6, "weight_decay": 0.1}},
        "zero_optimization": {"stage": 2, "cpu_offload": true},
        "gradient_accumulation_steps": 5,
        "gradient_clipping": 0.3,
        "train_micro_batch_size_per_gpu": 2,
    });
    let flags = "--learning_rate 3e-4 --adam_beta1 0.8 --adam_beta2 0.95 --adam_epsilon 1e-6 --weight_decay 0.1 \
                 --max_grad_norm 0.3 --bf16 false --per_device_train_batch_size 2 --gradient_accumulation_steps 5";
    let expected = meaning(options(&format!("{flags} --fsdp shard_grad_op+offload")));
    for given in ["", flags] {
        let args = job(&file, given);
        assert_eq!(meaning(args.job.options), expected);
        assert!(args.notes[1].contains("would decay biases"), "{:?}", args.notes);
    }
    let half = job(&json!({"fp16": {"enabled": true}, "bf16": {"enabled": false}}), "");
    assert_eq!((half.job.options.precision, half.job.options.strategy), (Precision::Bf16, Strategy::NoShard));
}

#[test]
fn every_way_to_give_the_file_and_to_save_it_means_the_same() {
    let expected = meaning(job(&automatic(), "").job.options);
    let text = format!("{:#}", automatic());
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n").replace("  ", "\t"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for content in [text.into_bytes(), windows.into_bytes(), utf16] {
        with_file(content, |path| {
            for flag in [
                "--deepspeed",
                "--multi_gpu --deepspeed",
                "--use_deepspeed --deepspeed_config_file",
                "--deepspeed_config",
            ] {
                assert_eq!(meaning(options(&format!("{flag} {path}"))), expected, "{flag}");
            }
            let accelerate =
                format!("distributed_type: DEEPSPEED\ndeepspeed_config:\n  deepspeed_config_file: {path}");
            assert_eq!(
                meaning(with_file(accelerate, |path| options(&format!("--config_file {path}")))),
                expected
            );
        });
    }
    assert_eq!(meaning(options(&format!("--accelerate_config zero1 --deepspeed {}", automatic()))), expected);
    let in_config = format!("deepspeed: {}", automatic());
    assert_eq!(
        meaning(with_file(&in_config, |path| options(&format!("--multi_gpu --config {path}")))),
        expected
    );

    let overruled = with_file(in_config, |path| sft(&format!("--use_fsdp --config {path}")));
    assert!(!overruled.job.options.offload && overruled.notes[0].starts_with("--deepspeed has no effect"));
}

#[test]
fn the_files_scheduler_and_optimizer_win_with_a_note() {
    let mut file = automatic();
    file["optimizer"]["params"] = json!({"lr": "auto"});
    file["scheduler"] = json!({"type": "WarmupDecayLR", "params": {
        "warmup_min_lr": "auto", "warmup_max_lr": "auto", "warmup_num_steps": "auto", "total_num_steps": "auto",
        "warmup_type": "linear",
    }});
    let flags = "--learning_rate 1 --warmup_ratio 0.4 --lr_scheduler_type cosine --optim adamw_8bit --weight_decay 0.1";
    let TrainArgs { job, notes, .. } = job(&file, flags);
    let Options { schedule, optimizer, .. } = job.options;
    assert_eq!([0, 1, 2, 5, 8].map(|step| schedule.lr(step, 10)), [0.0, 0.0, 0.25, 1.0, 0.5]);
    assert_eq!((optimizer.name, optimizer.weight_decay), (OptimizerName::AdamW, 0.0));
    for flag in ["--optim", "--weight_decay", "--lr_scheduler_type"] {
        assert_eq!(
            notes.iter().filter(|note| note.contains(&format!("makes {flag} "))).count(),
            1,
            "{notes:?}"
        );
    }
}

#[test]
fn a_fixed_train_batch_size_must_be_the_jobs() {
    let options = job(&json!({"train_batch_size": 32}), "--gradient_accumulation_steps 2").job.options;
    assert!(options.check_batch_size(2).is_ok());
    assert!(
        options
            .check_batch_size(3)
            .unwrap_err()
            .to_string()
            .contains("train_batch_size is 32, but 3 rank(s)")
    );
}

#[test]
fn contradictions_and_other_keys_are_refused_by_name() {
    let many: Value = (0..100).map(|key| (key.to_string(), 1)).collect();
    for (file, flags, message) in [
        (
            json!({"gradient_clipping": 0.5}),
            "--max_grad_norm 1",
            "gradient_clipping is 0.5, but --max_grad_norm is 1.0",
        ),
        (json!({"bf16": {"enabled": true}}), "--bf16 false", "bf16.enabled is true, but --bf16 is false"),
        (
            json!({"scheduler": {"type": "WarmupCosineLR", "params": {"total_num_steps": 9, "warmup_num_steps": 3}}}),
            "--max_steps 8 --warmup_steps 2",
            "warmup_num_steps is 3, but --warmup_steps is 2. Make them agree, or set it to \"auto\"\n  scheduler.params.total",
        ),
        (
            json!({"zero_optimization": {"stage": 4}}),
            "",
            "zero_optimization.stage is refused: the choices are 0, 1, 2, 3",
        ),
        (json!({"train_batch_size": "all"}), "", "train_batch_size must be a whole number"),
        (
            json!({"zero_optimization": {"zero_quantized_weights": true}}),
            "",
            "\"zero_optimization.zero_quantized_weights\" is refused",
        ),
        (json!({"curriculum_learning": {"enabled": true}}), "", "\"curriculum_learning.enabled\" is refused"),
        (
            json!({"optimizer": {"type": "Lamb", "params": {"lr": 1}}}),
            "",
            ", optimizer.type \"Lamb\" is refused",
        ),
        (json!({"optimizer": {"type": "Adam", "params": {"betas": [0.9]}}}), "", "betas must be two numbers"),
        (
            json!({"optimizer": {"type": "Adam", "params": {"adam_w_mode": false, "weight_decay": 1}}}),
            "",
            "adam_w_mode false",
        ),
        (json!({"scheduler": {"type": "OneCycle"}}), "", "the choices are WarmupLR"),
        (many, "", "without it\n  and more"),
        (json!({}), "", "holds no settings"),
        (json!([1]), "", "must hold"),
    ] {
        let error = with_file(file.to_string(), |path| error(&format!("--deepspeed {path} {flags}")));
        assert!(error.contains(message), "{error}");
    }
}
