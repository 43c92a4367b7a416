//! The flags of features that shardtune does not have.

use super::Kind::{Bool, List, Number, Object, Secret, Switch, Text};
use super::{Flag, INTEGER, Section, accepted, refused};

pub(super) const SECTIONS: &[Section] = &[
    Section { title: "Other adapters, and quantisation", flags: ADAPTERS },
    Section { title: "Other engines", flags: ENGINES },
    Section { title: "Other platforms", flags: PLATFORMS },
];

const QUANTISED: &str = "Leave it out: quantised models are not supported. Under LoRA the base is sharded in bf16, 2 bytes a weight.";

#[rustfmt::skip]
const ADAPTERS: &[Flag] = &[
    refused("lora_target_parameters", List, "", "Name the layers with --lora_target_modules."),
    refused("lora_task_type", Text, "CAUSAL_LM", "Only causal language models can be trained."),
    refused("use_dora", Bool, "false", "DoRA is not supported; leave it out."),
    refused("load_in_8bit", Bool, "false", QUANTISED),
    refused("load_in_4bit", Bool, "false", QUANTISED),
    refused("bnb_4bit_quant_type", Text, "nf4", QUANTISED),
    refused("bnb_4bit_quant_storage", Text, "", QUANTISED),
    refused("use_bnb_nested_quant", Bool, "false", QUANTISED),
];

const DEEPSPEED: &str =
    "DeepSpeed's own files are not read. Leave it out, and give the stage as --use_deepspeed --zero_stage N.";
const NVME: &str = "Nothing is offloaded to disk; leave it out, and offload to cpu.";
pub(super) const OWN_COMMAND: &str = "Each machine runs the command itself, with its --machine_rank.";
const MEGATRON: &str = "Megatron-LM is not used; shard with --use_fsdp.";
const FP8: &str = "fp8 is not supported; use --bf16 true.";

#[rustfmt::skip]
const ENGINES: &[Flag] = &[
    refused("deepspeed", Text, "", DEEPSPEED),
    refused("deepspeed_config_file", Text, "", DEEPSPEED),
    refused("offload_optimizer_nvme_path", Text, "", NVME),
    refused("offload_param_nvme_path", Text, "", NVME),
    refused("deepspeed_hostfile", Text, "", OWN_COMMAND),
    refused("deepspeed_exclusion_filter", Text, "", OWN_COMMAND),
    refused("deepspeed_inclusion_filter", Text, "", OWN_COMMAND),
    accepted("deepspeed_moe_layer_cls_names", Text, "", "No supported family has such layers."),
    refused("megatron_lm_config", Object, "", MEGATRON),
    refused("use_megatron_lm", Switch, "false", MEGATRON),
    refused("megatron_lm_tp_degree", INTEGER, "1", MEGATRON),
    refused("megatron_lm_use_custom_fsdp", Bool, "false", MEGATRON),
    refused("megatron_lm_no_load_optim", Bool, "false", MEGATRON),
    refused("megatron_lm_eod_mask_loss", Bool, "false", MEGATRON),
    refused("megatron_lm_overlap_cpu_optimizer_d2h_h2d", Bool, "false", MEGATRON),
    refused("megatron_lm_no_save_optim", Bool, "false", MEGATRON),
    refused("megatron_lm_optimizer_cpu_offload", Bool, "false", MEGATRON),
    refused("megatron_lm_use_precision_aware_optimizer", Bool, "false", MEGATRON),
    refused("megatron_lm_decoder_last_pipeline_num_layers", INTEGER, "", MEGATRON),
    refused("megatron_lm_pp_degree", INTEGER, "1", MEGATRON),
    refused("megatron_lm_num_micro_batches", INTEGER, "", MEGATRON),
    refused("megatron_lm_sequence_parallelism", Text, "", MEGATRON),
    refused("megatron_lm_recompute_activations", Text, "", MEGATRON),
    refused("megatron_lm_use_distributed_optimizer", Text, "", MEGATRON),
    refused("megatron_lm_gradient_clipping", Number, "1.0", MEGATRON),
    refused("megatron_lm_recompute_granularity", Text, "", MEGATRON),
    refused("megatron_lm_recompute_method", Text, "", MEGATRON),
    refused("megatron_lm_recompute_num_layers", INTEGER, "", MEGATRON),
    refused("megatron_lm_attention_backend", Text, "", MEGATRON),
    refused("megatron_lm_expert_model_parallel_size", INTEGER, "", MEGATRON),
    refused("megatron_lm_context_parallel_size", INTEGER, "", MEGATRON),
    refused("megatron_lm_attention_dropout", Number, "", MEGATRON),
    refused("megatron_lm_hidden_dropout", Number, "", MEGATRON),
    refused("megatron_lm_attention_softmax_in_fp32", Text, "", MEGATRON),
    refused("megatron_lm_expert_tensor_parallel_size", INTEGER, "", MEGATRON),
    refused("megatron_lm_calculate_per_token_loss", Text, "", MEGATRON),
    refused("megatron_lm_use_rotary_position_embeddings", Text, "", MEGATRON),
    refused("fp8_config", Object, "", FP8),
    refused("fp8_backend", Text, "", FP8),
    refused("fp8_use_autocast_during_eval", Switch, "false", FP8),
    refused("fp8_margin", INTEGER, "0", FP8),
    refused("fp8_interval", INTEGER, "1", FP8),
    refused("fp8_format", Text, "HYBRID", FP8),
    refused("fp8_amax_history_len", INTEGER, "1024", FP8),
    refused("fp8_amax_compute_algo", Text, "most_recent", FP8),
    refused("fp8_override_linear_precision", List, "False,False,False", FP8),
    refused("fp8_enable_fsdp_float8_all_gather", Bool, "true", FP8),
    refused("fp8_pad_inner_dim", Bool, "true", FP8),
];

const TPU: &str = "TPUs and XLA are not supported; leave it out.";
const ONLY_TPU: &str = "It matters only on a TPU.";
const SAGEMAKER: &str = "SageMaker jobs are not started from here; run shardtune on the instance.";

#[rustfmt::skip]
const PLATFORMS: &[Flag] = &[
    refused("tpu", Switch, "false", TPU),
    refused("fsdp_xla", Bool, "false", TPU),
    accepted("tpu_cluster", Switch, "false", ONLY_TPU).also(&["tpu_use_cluster"]),
    accepted("no_tpu_cluster", Switch, "false", ONLY_TPU),
    accepted("tpu_use_sudo", Switch, "false", ONLY_TPU),
    accepted("tpu_name", Text, "", ONLY_TPU),
    accepted("tpu_zone", Text, "", ONLY_TPU),
    accepted("vm", List, "", ONLY_TPU).also(&["tpu_vm"]),
    accepted("env", Secret, "", ONLY_TPU).also(&["tpu_env"]),
    accepted("command_file", Text, "", ONLY_TPU),
    accepted("commands", Secret, "", ONLY_TPU),
    accepted("main_training_function", Text, "main", ONLY_TPU),
    accepted("downcast_bf16", Switch, "false", ONLY_TPU),
    accepted("fsdp_xla_fsdp_v2", Bool, "false", ONLY_TPU),
    accepted("fsdp_xla_fsdp_grad_ckpt", Bool, "false", ONLY_TPU),
    refused("aws_access_key_id", Secret, "", SAGEMAKER),
    refused("aws_secret_access_key", Secret, "", SAGEMAKER),
];
