//! Command lines and files as people write them, and the options that they must give.

use std::collections::BTreeSet;
use std::io::Write;

use clap::Arg;
use config::Options;
use config::flags::Position;
use config::options::{Cadence, Device, ExportDtype, Length, Precision, Steps, Strategy};
use config::validate::JobConfig;
use config::validate::placement::Placement;
use data::Sampling;
use serde_json::json;
use tempfile::NamedTempFile;

use super::train_args::TrainArgs;
use super::{launch, program};
use crate::exit::Failure;

const REQUIRED_FLAGS: &str = "--model_name_or_path m --dataset_name d";

/// `+` stands for a space inside a word.
fn parse(line: &str) -> Result<TrainArgs, Failure> {
    let words = line.split_whitespace().map(|word| word.replace('+', " "));
    let matches = program().try_get_matches_from(["shardtune".into()].into_iter().chain(words)).unwrap();
    match matches.subcommand().unwrap() {
        ("launch", matches) => launch::train_args(matches),
        (_, matches) => TrainArgs::from_matches(matches),
    }
}

fn sft(flags: &str) -> TrainArgs {
    parse(&format!("sft {REQUIRED_FLAGS} {flags}")).unwrap()
}

fn options(flags: &str) -> Options {
    sft(flags).job.options
}

fn error(flags: &str) -> String {
    parse(&format!("sft {REQUIRED_FLAGS} {flags}")).err().expect(flags).message
}

/// Runs `check` with the path of a file that holds `content`.
fn with_file<T>(content: impl AsRef<[u8]>, check: impl FnOnce(&str) -> T) -> T {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(content.as_ref()).unwrap();
    check(file.path().to_str().unwrap())
}

const ACCELERATE_FILE: &str = "\
compute_environment: LOCAL_MACHINE
debug: false
deepspeed_config: {}
distributed_type: FSDP
downcast_bf16: 'no'
dynamo_config:
  dynamo_backend: INDUCTOR
fsdp_config:
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_backward_prefetch_policy: BACKWARD_PRE
  fsdp_offload_params: false
  fsdp_sharding_strategy: 2
  fsdp_state_dict_type: SHARDED_STATE_DICT
  transformer_layer_cls_to_wrap: OPTDecoderLayer
gpu_ids: all
machine_rank: 0
main_process_ip: null
main_training_function: main
megatron_lm_config: {}
mixed_precision: no
num_machines: 1
num_processes: 6
rdzv_backend: static
same_network: true
tpu_env: []
tpu_use_cluster: false
use_cpu: false
";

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
    ] {
        let TrainArgs { job, notes, .. } = sft(flags);
        assert_eq!((job.options.precision, notes.is_empty()), (precision, note.is_empty()));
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
fn accelerates_files_are_read_and_the_command_line_wins() {
    let job = |content: &str, flags: &str| {
        let line =
            |path: &str| format!("launch --config_file {path} {flags} -m trl.scripts.sft {REQUIRED_FLAGS}");
        with_file(content, |path| parse(&line(path)))
            .map(|args| (args.job.placement.ranks, args.job.options.strategy))
    };
    assert_eq!(job(ACCELERATE_FILE, "").unwrap(), (Some(6), Strategy::ShardGradOp));
    assert_eq!(job(ACCELERATE_FILE, "--num_processes 2 --multi_gpu").unwrap(), (Some(2), Strategy::NoShard));

    let replicas = "distributed_type: MULTI_GPU\nnum_processes: 4\nmixed_precision: fp16";
    assert!(job(replicas, "").unwrap_err().message.starts_with("mixed_precision: fp16 in /"));
    assert_eq!(job(replicas, "--mixed_precision bf16").unwrap(), (Some(4), Strategy::NoShard));
    assert_eq!(job(replicas, "--mixed_precision bf16 --use_fsdp").unwrap(), (Some(4), Strategy::FullShard));

    let alone = "distributed_type: NO\nnum_processes: 8";
    assert_eq!(job(alone, "").unwrap().0, Some(1));
    assert_eq!(job(alone, "--use_fsdp").unwrap().0, Some(8));
    assert_eq!(job("parallelism_config:\n  parallelism_config_dp_shard_size: 3", "").unwrap().0, Some(3));
}

#[test]
fn module_false_means_that_the_script_is_a_file() {
    let launch = |script| parse(&format!("launch --cpu --module=false {script} {REQUIRED_FLAGS}"));
    assert!(launch("sft.py").is_ok() && launch("trl.scripts.sft").is_err());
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
fn a_config_file_means_what_its_flags_mean_however_it_was_saved() {
    let yaml = "# a comment\nlearning_rate: 1e-4\nmax_seq_length: null\neval_strategy: no\nshuffle_dataset: yes\n\
                run_name: 007\nlr_scheduler_type: cosine\nlr_scheduler_kwargs:\n  num_cycles: 2\n\
                report_to: [tensorboard]\nseed: 1\nrdzv_conf:\n";
    let expected = options(
        r#"--learning_rate 1e-4 --max_length None --shuffle_dataset --run_name 007 --lr_scheduler_type cosine
           --lr_scheduler_kwargs {"num_cycles":2} --report_to tensorboard --seed 2"#,
    );
    let windows = format!("\u{feff}{}", yaml.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for content in [yaml.into(), yaml.trim_end().into(), windows.into_bytes(), utf16] {
        let mut options =
            with_file::<Options>(content as Vec<u8>, |path| options(&format!("--seed 2 --config {path}")));
        options.effective_flags["config"] = json!(null);
        assert_eq!(options, expected);
    }
}

#[test]
fn a_mixture_comes_from_a_config_file() {
    let mixture = "datasets:\n  - path: a\n    split: small\n  - path: json\n    data_files: [b.jsonl]";
    let data = with_file(mixture, |path| options(&format!("--config {path}")).data);
    assert_eq!((data.dataset_name, data.datasets.len()), (None, 2));
    assert_eq!(data.datasets[0].split.as_deref(), Some("small"));
}

#[test]
fn errors_in_a_file_are_named() {
    for (content, message) in [
        ("lerning_rate: 1", "did you mean learning_rate?"),
        ("fsdp_config:\n  shardng_strategy: 1", "did you mean fsdp_sharding_strategy?"),
        ("zzz: 1\nreport_to: mlflow\nfp16: true", "3 flags cannot be used"),
        ("max_length: 1\nmax_seq_length: 2", "max_length is given twice"),
        ("seed: 1\nseed: 2", "cannot read"),
        ("seed: [1", "cannot read"),
        ("output_dir: 1e-4", "put it in quotes"),
        ("learning_rate: .inf", "must be a number"),
        ("- seed", "`flag: value`"),
        ("config: other.yaml", "config cannot be given"),
        ("fsdp_config:\n  config: other.yaml", "config cannot be given"),
        ("env:\n  A=B: c", "cannot be an environment variable"),
        ("datasets:\n  - pth: a", "unknown field `pth`"),
        ("distributed_type: MEGATRON_LM", "Use FSDP"),
        ("deepspeed_config:\n  deepspeed_config_file: zero.json", "--use_deepspeed --zero_stage N"),
        ("deepspeed_config:\n  offload_param_device: nvme", "none, cpu"),
    ] {
        let error = with_file(content, |path| error(&format!("--config {path}")));
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn refusals_give_the_flag_the_value_and_the_remedy() {
    for (flags, message) in [
        ("--fp16", "--fp16 true is refused. Use bf16"),
        ("--mixed_precision fp16", "--mixed_precision fp16 is refused: the choices are no, bf16. Use bf16"),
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
        ("--no_average_tokens_across_devices", "--average_tokens_across_devices false is refused"),
        ("--learning_rate nan", "--learning_rate nan must be a number"),
        ("--num_processes 0", "--num_processes 0 must be a whole number, 1 or more"),
        ("--num_processes 100000", "at most 256"),
        ("--logging_steps 0", "needs --logging_steps above 0"),
        ("--num_train_epochs 0", "nothing to train"),
        ("--warmup_ratio 100", "--warmup_steps"),
        ("--adam_epsilon 0", "--adam_epsilon must be above 0"),
        (
            "--report_to wandb mlflow",
            "is refused: give --report_to any of wandb, tensorboard, trackio, all, none",
        ),
        ("--max_length 1", "at least 2"),
        ("--packing --max_length None", "cannot be None"),
        ("--use_cpu --device cuda", "contradict"),
        ("--multi_gpu --parallelism_config_dp_shard_size 2", "says not to"),
        ("--parallelism_config_dp_shard_size 2 --num_processes 3", "must equal --num_processes"),
        (r#"--parallelism_config {"dp_shard_size":2,"sp_size":2} --num_processes 2"#, "multiply to 4"),
        ("--parallelism_config_cp_size 2 --parallelism_config_sp_size 2", "exclude each other"),
        ("--parallelism_config_tp_size 2", "a layer is always computed on one rank"),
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
fn naming_evaluation_data_turns_evaluation_on() {
    let cadence =
        |flags: &str| options(&format!("--eval_dataset_name held.jsonl {flags}")).evaluation.cadence;
    assert_eq!(cadence(""), Cadence::EveryEpoch);
    assert_eq!(cadence("--eval_steps 5"), Cadence::Every(Steps::Count(5)));
}

#[test]
fn a_hub_strategy_that_asks_for_checkpoints_gets_a_note() {
    let has_note = |flags: &str| sft(flags).notes.concat().contains("uploads no checkpoint");
    assert!(has_note("--push_to_hub --hub_strategy every_save"));
    assert!(!has_note("--push_to_hub --hub_strategy end") && !has_note("--push_to_hub"));
}

#[test]
fn a_switch_of_a_command_may_be_written_with_dashes() {
    let words = "shardtune merge adapter --output-dir out --allow-different-base".split(' ');
    let matches = program().try_get_matches_from(words).unwrap();
    assert!(matches.subcommand().unwrap().1.get_flag("allow_different_base"));
}

#[test]
fn secrets_reach_no_option_note_or_error() {
    assert!(!error("--use_auth_token s3cret").contains("s3cret"));
    let TrainArgs { values, job, notes, .. } = sft("--push_to_hub --hub_token hf_secret");
    assert!(!format!("{values:?} {job:?} {notes:?}").contains("hf_secret"));
    assert!(
        !error(r#"--aws_secret_access_key s3cret --model_init_kwargs {"token":"s3cret"}"#).contains("s3cret")
    );
    assert!(!with_file("hub_token: [s3cret", |path| error(&format!("--config {path}"))).contains("s3cret"));
}

/// Lists each spelling in the table that is not refused, and then each command with the flags that are its own.
fn offered() -> BTreeSet<String> {
    let table = config::flags::json();
    let working = table.as_array().unwrap().iter().filter(|flag| flag["fate"] != "refused");
    let spellings = working.flat_map(|flag| flag["spellings"].as_array().unwrap());
    let mut lines: BTreeSet<_> = spellings.map(|word| word.as_str().unwrap().to_owned()).collect();
    let of_table: Vec<Arg> = config::flags::arguments(Position::Anywhere).into_iter().collect();
    for command in program().get_subcommands().filter(|command| !command.is_hide_set()) {
        let name = command.get_name();
        let takes_table = ["sft", "launch", "plan"].contains(&name);
        let is_own = |arg: &&Arg| {
            !(arg.is_hide_set() || takes_table && of_table.iter().any(|a| a.get_id() == arg.get_id()))
        };
        let own = command.get_arguments().filter(is_own).filter_map(Arg::get_long);
        lines.extend(own.map(|long| format!("{name} --{long}")).chain([name.to_owned()]));
    }
    lines
}

#[test]
fn what_a_release_offered_is_still_offered() {
    let pinned = include_str!("../../tests/fixtures/offered.txt").lines().map(str::to_owned).collect();
    let offered = offered();
    let lines =
        |from: &BTreeSet<String>, without| from.difference(without).cloned().collect::<Vec<_>>().join("\n");
    let (gone, new) = (lines(&pinned, &offered), lines(&offered, &pinned));
    assert!(gone.is_empty(), "users' commands would break without:\n{gone}");
    assert!(new.is_empty(), "add these to tests/fixtures/offered.txt:\n{new}\n");
}
