//! The files of accelerate and TRL, TRL's presets, and the objects that flags hold.

use config::Options;
use config::options::{ExportDtype, FourBitType, Quantization, Strategy};
use serde_json::json;

use super::{REQUIRED_FLAGS, error, options, parse, sft, with_file};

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
fn accelerates_files_are_read_and_the_command_line_wins() {
    let job = |content: &str, flags: &str| {
        let line =
            |path: &str| format!("launch --config_file {path} {flags} -m trl.scripts.sft {REQUIRED_FLAGS}");
        with_file(content, |path| parse(&line(path)))
            .map(|args| (args.job.placement.ranks, args.job.options.strategy))
    };
    assert_eq!(job(ACCELERATE_FILE, "").unwrap(), (Some(6), Strategy::ShardGradOp));
    assert_eq!(job(ACCELERATE_FILE, "--num_processes 2 --multi_gpu").unwrap(), (Some(2), Strategy::NoShard));

    let replicas = "distributed_type: MULTI_GPU\nnum_processes: 4\nmixed_precision: fp8";
    assert!(job(replicas, "").unwrap_err().message.starts_with("mixed_precision: fp8 in /"));
    assert_eq!(job(replicas, "--mixed_precision bf16").unwrap(), (Some(4), Strategy::NoShard));
    assert_eq!(job(replicas, "--mixed_precision bf16 --use_fsdp").unwrap(), (Some(4), Strategy::FullShard));

    let alone = "distributed_type: NO\nnum_processes: 8";
    assert_eq!(job(alone, "").unwrap().0, Some(1));
    assert_eq!(job(alone, "--use_fsdp").unwrap().0, Some(8));
    assert_eq!(job("parallelism_config:\n  parallelism_config_dp_shard_size: 3", "").unwrap().0, Some(3));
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
        ("zzz: 1\noptim: sgd\ntpu: true", "3 flags cannot be used"),
        ("seq_length: 1\nmax_seq_length: 2", "max_length is given twice"),
        ("lora_rank: 8", "did you mean lora_r?"),
        ("finetuning_type: lora", "for lora give --use_peft"),
        ("seed: [1", "cannot read"),
        ("output_dir: 1e-4", "put it in quotes"),
        ("learning_rate: .inf", "must be a number"),
        ("- seed", "`flag: value`"),
        ("config: other.yaml", "config cannot be given"),
        ("fsdp_config:\n  config: other.yaml", "config cannot be given"),
        ("env:\n  A=B: c", "cannot be an environment variable"),
        ("datasets:\n  - pth: a", "unknown field `pth`"),
        ("distributed_type: MEGATRON_LM", "Use FSDP"),
        ("deepspeed_config:\n  deepspeed_config_file: zero.json", "cannot open zero.json"),
        ("deepspeed_config:\n  offload_param_device: disk", "none, cpu, nvme"),
    ] {
        let error = with_file(content, |path| error(&format!("--config {path}")));
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn accelerate_config_takes_a_preset_or_a_path() {
    let job = |flags: &str| {
        let job = sft(flags).job;
        (job.placement.ranks, job.options.strategy)
    };
    assert_eq!(job("--accelerate_config fsdp2"), (Some(8), Strategy::FullShard));
    assert_eq!(job("--accelerate_config zero2 --num_processes 2"), (Some(2), Strategy::ShardGradOp));
    assert_eq!(job("--accelerate_config deepspeed_zero3"), (Some(8), Strategy::FullShard));
    assert_eq!(job("--accelerate_config single_gpu").0, Some(1));
    let from_key = with_file("accelerate_config: multi_gpu", |path| job(&format!("--config {path}")));
    assert_eq!(from_key, (Some(8), Strategy::NoShard));
    let from_path = with_file(ACCELERATE_FILE, |path| job(&format!("--accelerate_config {path}")));
    assert_eq!(from_path, (Some(6), Strategy::ShardGradOp));
}

#[test]
fn a_key_that_is_given_twice_has_the_value_that_trl_takes() {
    let args = with_file("seed: 1\nmax_length: 7\nmax_seq_length: 9\nseed: 2", |path| {
        sft(&format!("--config {path}"))
    });
    assert_eq!((args.job.options.seed, args.job.options.data.max_length), (2, Some(7)));
    assert!(args.notes[0].ends_with("without effect: max_seq_length beside max_length"), "{:?}", args.notes);
}

#[test]
fn model_init_kwargs_act_as_their_flags() {
    let file = "dtype: float16\nmodel_init_kwargs:\n  torch_dtype: bfloat16\n  revision: v2\n  use_cache: true\n  \
                device_map: {'': 0}\n  attn_implementation: null";
    let args = with_file(file, |path| sft(&format!("--config {path} --model_revision v3")));
    let model = args.job.options.model;
    assert_eq!((model.export_dtype, model.use_cache), (ExportDtype::Bfloat16, true));
    assert_eq!(model.revision.unwrap(), "v3");
    assert_eq!(args.notes, ["not needed here, and without effect: device_map in --model_init_kwargs"]);

    let named = r#"--use_peft --bnb_4bit_quant_type nf4 --model_init_kwargs {"quantization_config":{"load_in_4bit":true}}"#;
    assert_eq!(
        options(named).model.quantization,
        Some(Quantization::FourBit { values: FourBitType::Nf4, nested: false })
    );
    let quantization = |keys: &str| {
        options(&format!(r#"--use_peft --model_init_kwargs {{"quantization_config":{{{keys}}}}}"#))
            .model
            .quantization
    };
    assert_eq!(
        quantization(r#""load_in_4bit":true"#),
        Some(Quantization::FourBit { values: FourBitType::Fp4, nested: false })
    );
    assert_eq!(
        quantization(r#""bnb_4bit_quant_type":"nf4","load_in_4bit":true,"bnb_4bit_use_double_quant":true"#),
        Some(Quantization::FourBit { values: FourBitType::Nf4, nested: true })
    );
}

#[test]
fn dataset_kwargs_and_accelerator_config_act_as_in_trl() {
    let data = options(r#"--packing --dataset_kwargs {"skip_prepare_dataset":true}"#).data;
    assert_eq!((data.max_length, data.packing), (None, false));
    let args = sft(r#"--dataset_kwargs {"add_special_tokens":false}"#);
    assert_eq!(args.job.options, options(""));
    assert!(args.notes[0].ends_with("add_special_tokens in --dataset_kwargs"));
    let file = r#"{"split_batches": false, "gradient_accumulation_kwargs": {"num_steps": 3, "sync_each_batch": true}}"#;
    assert_eq!(
        with_file(file, |path| options(&format!("--accelerator_config {path}"))).batch.accumulation,
        3
    );
}

#[test]
fn a_nested_key_that_would_change_the_result_is_refused_by_name() {
    for (flags, message) in [
        (
            r#"--model_init_kwargs {"rope_scaling":{"factor":2}}"#,
            r#""rope_scaling.factor" is refused. To change the model"#,
        ),
        (r#"--model_init_kwargs {"dtype":"int4"}"#, "--dtype int4 is refused"),
        (r#"--accelerator_config {"split_batches":true}"#, "Divide --per_device_train_batch_size"),
        ("--dataset_kwargs {'a':1}", "--dataset_kwargs: it must be a file, or a JSON object"),
    ] {
        assert!(error(flags).contains(message), "{}", error(flags));
    }
}
