//! What the user is told: refusals, notes, and never a secret.

use config::options::Device;

use super::{TrainArgs, error, options, sft, with_file};

#[test]
fn refusals_give_the_flag_the_value_and_the_remedy() {
    for (flags, message) in [
        ("--adafactor", "--adafactor true is refused. The optimizer is AdamW"),
        (
            "--mixed_precision fp8",
            "--mixed_precision fp8 is refused: the choices are no, bf16, fp16. Use bf16",
        ),
        ("--accelerate_config zero4", "neither a file nor one of the presets fsdp1, fsdp2, zero1"),
        ("--nproc_per_node 0", "gpu, auto, or a number from 1 to 256"),
        ("--rdzv_endpoint host:port", "HOST or HOST:PORT"),
        ("--num_machines 2 --deepspeed_multinode_launcher pdsh", "Run the command on each"),
        ("--num_machines 2 --mpirun_hostfile hosts", "--mpirun_hostfile would start the other machines"),
        ("--tokenizer_name_or_path other", "whose own tokenizer is always used"),
        (r#"--dataset_name= --dataset_mixer {"a":1}"#, "list the data under datasets:"),
        ("--chat_template llama3", "takes Jinja"),
        ("--chat_template {{a}} --chat_template_path a.jinja", "leave one out"),
        ("--optim adafactor", "use --optim adamw_torch"),
        ("--tpu --use_megatron_lm", "2 flags cannot be used as given:\n  --"),
        ("--max_memory 24", "such as 16GB"),
        ("--num_machines 2 --num_processes 3", "a multiple of --num_machines 2"),
        ("--num_machines 2 --machine_rank 2", "count from 0"),
        ("--num_machines 2 --main_process_port 0", "from 1 to 65535"),
        ("--main_process_port 65536", "from 1 to 65535"),
        ("--device tpu", "auto, cpu, cuda"),
        ("--gpu_ids 0,first", "numbers such as 0,2"),
        ("--gpu_ids 1,1", "twice"),
        ("--load_best_model_at_end", "--eval_strategy"),
        ("--max_restarts 1 --save_only_model", "can be resumed"),
        ("--multi_gpu --parallelism_config {\"dp_replicate_size\":2,\"dp_shard_size\":2}", "says not to"),
        ("--fsdp hybrid+auto_wrap", "--fsdp hybrid is refused"),
        ("--learning_rate nan", "--learning_rate nan must be a number"),
        ("--num_processes 0", "--num_processes 0 must be a whole number, 1 or more"),
        ("--num_processes 100000", "at most 256"),
        ("--logging_steps 0", "needs --logging_steps above 0"),
        ("--num_train_epochs 0", "nothing to train"),
        ("--warmup_ratio 100", "--warmup_steps"),
        ("--adam_epsilon 0", "--adam_epsilon must be above 0"),
        (
            "--report_to wandb mlfow",
            "is refused: give --report_to any of wandb, tensorboard, trackio, all, none",
        ),
        ("--max_length 1", "at least 2"),
        ("--packing --max_length None", "cannot be None"),
        ("--use_cpu --device cuda", "contradict"),
        ("--multi_gpu --parallelism_config_dp_shard_size 2", "says not to"),
        ("--parallelism_config_dp_shard_size 2 --num_processes 3", "must equal --num_processes"),
        (r#"--parallelism_config {"dp_shard_size":2,"sp_size":2} --num_processes 2"#, "multiply to 4"),
        ("--parallelism_config_cp_size 2 --parallelism_config_sp_size 2", "exclude each other"),
    ] {
        assert!(error(flags).contains(message), "{}", error(flags));
    }
}

#[test]
fn a_flag_that_another_makes_ineffective_gets_a_note() {
    for flags in [
        "--warmup_steps 5 --lr_scheduler_type constant",
        "--warmup_ratio 0.1 --warmup_steps 5",
        "--eval_steps 5 --eval_strategy epoch",
        "--eval_dataset_name held.jsonl --eval_strategy no",
        "--packing_strategy wrapped",
        "--truncation_mode keep_end --packing",
        "--gpu_ids 0 --device cpu",
        "--project tuning",
        "--wandb_project tuning",
        "--ignore_data_skip",
        "--nproc_per_node 4 --num_processes 2",
        "--model_revision v2 --model_name_or_path .",
        "--max_length 8 --skip_prepare_dataset",
    ] {
        let (notes, first) = (sft(flags).notes, flags.split(' ').next().unwrap());
        assert!(
            matches!(&notes[..], [note] if note.starts_with(&format!("{first} has no effect"))),
            "{notes:?}"
        );
    }
    let device = with_file("use_cpu: true", |path| options(&format!("--config {path} --device cuda")).device);
    assert_eq!(device, Device::Cuda);
}

#[test]
fn a_hub_strategy_that_asks_for_checkpoints_gets_a_note() {
    let has_note = |flags: &str| sft(flags).notes.concat().contains("uploads no checkpoint");
    assert!(has_note("--push_to_hub --hub_strategy every_save"));
    assert!(has_note("--push_to_hub --hub_strategy all_checkpoints"));
    assert!(!has_note("--push_to_hub --hub_strategy end") && !has_note("--push_to_hub"));
}

#[test]
fn secrets_reach_no_option_note_or_error() {
    assert!(!error("--use_auth_token s3cret").contains("s3cret"));
    let TrainArgs { values, job, notes, .. } = sft("--push_to_hub --hub_token hf_secret");
    assert!(!format!("{values:?} {job:?} {notes:?}").contains("hf_secret"));
    assert!(!error(r#"--model_init_kwargs {"token":"s3cret"}"#).contains("s3cret"));
    assert!(!error("--model_init_kwargs token=s3cret").contains("s3cret"));
    let TrainArgs { values, job, notes, .. } = sft(
        r#"--aws_secret_access_key s3cret --push_to_hub_token s3cret --deepspeed {"comet":{"api_key":"s3cret"}}"#,
    );
    assert!(!format!("{values:?} {job:?} {notes:?}").contains("s3cret"));
    assert!(!with_file("hub_token: [s3cret", |path| error(&format!("--config {path}"))).contains("s3cret"));
}

#[test]
fn a_request_that_is_not_met_gets_one_note_and_changes_nothing() {
    let plain = options("");
    for (flags, note) in [
        ("--group_by_length", "groups no rows"),
        ("--train_sampling_strategy group_by_length", "groups no rows"),
        ("--no_average_tokens_across_devices", "mean over all targets"),
        ("--report_to mlflow swanlab", "nothing is reported to mlflow or swanlab"),
        ("--save_safetensors false", "no pytorch_model.bin"),
        (r#"--dataset_mixer {"a":1}"#, "--dataset_mixture is not read"),
        ("--cache_dir here", "HF_HOME"),
        (
            "--bf16_full_eval --fp8_backend te --label_names labels",
            "--label_names, --bf16_full_eval, --fp8_backend",
        ),
        ("--deepspeed_multinode_launcher pdsh", "without effect: --deepspeed_multinode_launcher"),
    ] {
        let TrainArgs { mut job, notes, .. } = sft(flags);
        assert!(matches!(&notes[..], [only] if only.contains(note)), "{flags}: {notes:?}");
        job.options.effective_flags.clone_from(&plain.effective_flags);
        assert_eq!(job.options, plain, "{flags}");
    }
}
