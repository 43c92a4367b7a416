//! Command lines, and the options that they must give.

use config::options::{Cadence, Device, ExportDtype, Length, Precision, Steps, Strategy};
use config::validate::JobConfig;
use config::validate::placement::Placement;
use data::Sampling;

use super::{REQUIRED_FLAGS, TrainArgs, options, parse, sft, with_file};
use crate::commands::program;

#[test]
fn the_defaults_are_trls() {
    let JobConfig { options, placement: Placement { ranks, .. }, .. } = sft("").job;
    assert_eq!((ranks, options.strategy, options.precision), (None, Strategy::FullShard, Precision::Bf16));
    assert_eq!((options.length, options.schedule.lr(5, 10)), (Length::Epochs(3.0), 1e-5));
    assert_eq!((options.batch.per_device_train, options.batch.sampling), (8, Sampling::Random { seed: 42 }));
    assert_eq!(options.data, data::DataOptions { dataset_name: Some("d".into()), ..Default::default() });
    assert_eq!((options.logging.cadence, options.recompute), (Cadence::Every(Steps::Count(10)), None));
    assert!(sft("").notes.is_empty());
}

#[test]
fn the_command_of_may_2024_is_understood() {
    let args = with_file("", |none| {
        parse(&format!(
            "launch --config_file {none} --use_fsdp --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP \
             --num_processes 8 --num_machines 1 trl/examples/scripts/sft.py --model_name_or_path facebook/opt-350m \
             --dataset_text_field text --output_dir out"
        ))
    });
    let TrainArgs { job: JobConfig { options, placement: Placement { ranks, .. }, .. }, notes, .. } =
        args.unwrap();
    assert_eq!((ranks, options.strategy), (Some(8), Strategy::FullShard));
    assert_eq!(options.data.dataset_name.unwrap(), "timdettmers/openassistant-guanaco");
    assert!(notes[0].contains("openassistant-guanaco") && notes[1].ends_with("--fsdp_auto_wrap_policy"));
}

#[test]
fn spellings_of_one_job_give_the_same_options() {
    for spellings in [
        &["--max_length 7", "--max-length=7", "--max_seq_length 7", "--max-seq-length 9 --max_length 7"][..],
        &["--packing", "--packing True", "--packing=1", "--packing YES", "--packing f --packing"],
        &["--bf16 False", "--bf16 0", "--no_bf16", "--bf16 --no-bf16"],
        &["", "--bf16", "--no_bf16 --bf16", "--max_steps -1", "--fp16 false", "--lora_r 16", "--gpu_ids all"],
        &["", "--resume_from_checkpoint None", "--deepspeed=", "--save_steps 500", "--fsdp_config="],
        &["--eval_strategy steps --torch_dtype bfloat16", "--evaluation_strategy STEPS --dtype bfloat16"],
        &["--per_device_train_batch_size 2 --max_steps 20000", "--batch_size 2 --max_steps 20_000"],
        &["", "--eval_steps None", "--torch_dtype None", "--fsdp_config None", "--deepspeed None"],
        &["--dtype bfloat16", "--dtype bf16", "--torch_dtype torch.bfloat16"],
        &["--packing --packing_strategy bfd_split", "--packing --packing_strategy bfd-requeue"],
        &[
            "--num_machines 2 --machine_rank 1 --main_process_port 9",
            "--nnodes 2 --node_rank 1 --master_port 9",
        ],
        &["--gradient_checkpointing", "--activation_checkpointing t"],
        &["--report_to wandb tensorboard", "--report_to wandb,tensorboard"],
        &["--report_to trackio --project tuning", "--report_to trackio --trackio_project tuning"],
        &[
            "--use_peft --lora_r 4 --lora_alpha 8 --lora_target_modules k_proj",
            "--use_peft --peft_lora_r 4 --peft_lora_alpha 8 --target_modules k_proj",
        ],
    ] {
        for flags in &spellings[1..] {
            assert_eq!(options(flags), options(spellings[0]), "{flags}");
        }
    }
}

#[test]
fn flags_reach_their_options() {
    assert_eq!(options("--max_length None").data.max_length, None);
    assert_eq!(options("--max_steps 5 --num_train_epochs 2").length, Length::Steps(5));
    assert_eq!(options("--max_grad_norm 0").optimizer.max_grad_norm, None);
    assert_eq!(options("--seed 1 --data_seed 2").batch.sampling, Sampling::Random { seed: 2 });
    assert_eq!(options("--train_sampling_strategy sequential").batch.sampling, Sampling::Sequential);
    assert_eq!(
        options("--seed 1 --train_sampling_strategy batch_rebalance").batch.sampling,
        Sampling::Random { seed: 42 }
    );
    assert_eq!(options("--save_total_limit -1").saving.total_limit, None);
    assert_eq!(options("--dtype auto").model.export_dtype, ExportDtype::Auto);
    assert_eq!(options("--cpu").device, Device::Cpu);
    assert_eq!(options("--fsdp_activation_checkpointing").recompute, Some(true));
    assert_eq!(options("--gradient_checkpointing false").recompute, Some(false));
    assert_eq!(options("--output_dir=~/out").output_dir, std::env::home_dir().unwrap().join("out"));
    let warmup = |flags| options(flags).schedule.warmup_steps(100);
    assert_eq!(
        ["--warmup_ratio .1", "--warmup_steps .1", "--warmup_ratio .1 --warmup_steps 3"].map(warmup),
        [10, 10, 3]
    );
    let evaluation = |flags| options(&format!("--eval_strategy steps {flags}")).evaluation.cadence;
    assert_eq!(evaluation("--logging_steps 4"), Cadence::Every(Steps::Count(4)));
    assert_eq!(evaluation("--eval_steps 0.5"), Cadence::Every(Steps::Ratio(0.5)));
}

#[test]
fn precision_follows_trl_and_says_so() {
    for (flags, precision, note) in [
        ("--mixed_precision no", Precision::Bf16, "leaves bf16 on"),
        ("--mixed_precision bf16 --bf16 false", Precision::Bf16, "wins over"),
        ("--mixed_precision no --bf16 false", Precision::Fp32, ""),
        ("--fp16 --bf16 false", Precision::Bf16, "trains in bf16"),
        ("--mixed_precision fp16 --bf16 false", Precision::Bf16, "trains in bf16"),
        ("--fp16 --mixed_precision fp16", Precision::Bf16, "trains in bf16"),
    ] {
        let TrainArgs { job, notes, .. } = sft(flags);
        assert_eq!((job.options.precision, notes.len()), (precision, usize::from(!note.is_empty())));
        assert_eq!(job.options.effective_flags["bf16"], precision == Precision::Bf16);
        assert!(notes.concat().contains(note));
    }
}

#[test]
fn every_way_to_name_a_strategy_works() {
    for (flags, strategy) in [
        ("--use_fsdp", Strategy::FullShard),
        ("--multi_gpu", Strategy::NoShard),
        ("--use_fsdp false", Strategy::NoShard),
        ("--multi_gpu --fsdp", Strategy::FullShard),
        ("--fsdp_sharding_strategy 3", Strategy::NoShard),
        ("--fsdp_sharding_strategy 4", Strategy::HybridShard),
        ("--fsdp hybrid_shard_zero2+auto_wrap", Strategy::HybridShardZero2),
        ("--parallelism_config_dp_replicate_size 2", Strategy::NoShard),
        (r#"--parallelism_config {"dp_replicate_size":2,"cp_size":2}"#, Strategy::HybridShard),
        (r#"--parallelism_config {"dp_replicate_size":2,"dp_shard_size":3}"#, Strategy::HybridShard),
        (
            r#"--fsdp shard_grad_op --parallelism_config {"dp_replicate_size":2,"dp_shard_size":3}"#,
            Strategy::HybridShardZero2,
        ),
        ("--fsdp shard_grad_op+auto_wrap", Strategy::ShardGradOp),
        ("--fsdp_version 2 --fsdp_reshard_after_forward False", Strategy::ShardGradOp),
        ("--fsdp_reshard_after_forward NO_SHARD", Strategy::NoShard),
        ("--fsdp_reshard_after_forward true --fsdp_sharding_strategy SHARD_GRAD_OP", Strategy::ShardGradOp),
        (
            "--fsdp_reshard_after_forward true --fsdp_sharding_strategy 2 --fsdp_version 2",
            Strategy::FullShard,
        ),
        (r#"--fsdp --fsdp_config {"reshard_after_forward":false,"cpu_offload":true}"#, Strategy::ShardGradOp),
    ] {
        assert_eq!(options(flags).strategy, strategy, "{flags}");
    }
    with_file("{\n\t\"fsdp_sharding_strategy\": \"NO_SHARD\"\n}", |path| {
        assert_eq!(options(&format!("--fsdp --fsdp_config {path}")).strategy, Strategy::NoShard);
    });
}

#[test]
fn module_false_means_that_the_script_is_a_file() {
    let launch = |script| parse(&format!("launch --cpu --module=false {script} {REQUIRED_FLAGS}"));
    assert!(launch("sft.py").is_ok() && launch("trl.scripts.sft").is_err());
}

#[test]
fn naming_evaluation_data_turns_evaluation_on() {
    let cadence =
        |flags: &str| options(&format!("--eval_dataset_name held.jsonl {flags}")).evaluation.cadence;
    assert_eq!(cadence(""), Cadence::EveryEpoch);
    assert_eq!(cadence("--eval_steps 5"), Cadence::Every(Steps::Count(5)));
}

#[test]
fn a_switch_of_a_command_may_be_written_with_dashes() {
    let words = "shardtune merge adapter --output-dir out --allow-different-base".split(' ');
    let matches = program().try_get_matches_from(words).unwrap();
    assert!(matches.subcommand().unwrap().1.get_flag("allow_different_base"));
}

#[test]
fn torchruns_flags_place_the_ranks() {
    let ranks = |flags| sft(flags).job.placement.ranks;
    assert_eq!(ranks("--nproc-per-node 4 --nnodes 2 --standalone"), Some(8));
    assert_eq!(ranks("--accelerate_config fsdp2 --nproc_per_node gpu"), None);
    assert_eq!(ranks("--accelerate_config single_gpu --num_gpus 2"), Some(2));
    for (endpoint, host, port) in
        [("a:7", "a", Some(7)), ("a", "a", None), ("[::1]:7", "::1", Some(7)), ("[::1]", "::1", None)]
    {
        let cluster = options(&format!("--rdzv_endpoint {endpoint}")).cluster;
        assert_eq!((cluster.main_address.as_deref(), cluster.main_port), (Some(host), port));
    }
}

#[test]
fn the_ranks_of_tensor_parallelism_share_one_batch() {
    let args = sft("--parallelism_config_tp_size 2 --parallelism_config_dp_shard_size 3");
    assert_eq!((args.job.placement.ranks, args.job.options.batch.train_rows(6)), (Some(6), 24));
    assert!(args.notes[0].contains("splits no layer"));
}

#[test]
fn the_script_of_2023_has_its_data_set() {
    let args = parse("launch --cpu trl/examples/scripts/sft_trainer.py --model_name m").unwrap();
    assert_eq!(args.job.options.data.dataset_name.unwrap(), "timdettmers/openassistant-guanaco");
}

#[test]
fn the_old_flags_of_the_hub_name_the_repository() {
    let repository =
        |flags| sft(&format!("--push_to_hub --push_to_hub_organization lab {flags}")).upload.unwrap().repo_id;
    assert_eq!(
        ["--push_to_hub_model_id tuned", "--hub_model_id me/tuned"].map(repository),
        ["lab/tuned", "me/tuned"]
    );
}
