//! The flags of features that shardtune does not have.

use crate::flags::declaration::{accepted, declare_flags, refused};
use crate::flags::kind::INTEGER;
use crate::flags::kind::Kind::*;

const DEEPSPEED: &str =
    "DeepSpeed's own files are not read. Leave it out, and give the stage as --use_deepspeed --zero_stage N.";
const NVME: &str = "Nothing is offloaded to disk; leave it out, and offload to cpu.";
pub(super) const RUN_ON_EACH_MACHINE: &str = "Each machine runs the command itself, with its --machine_rank.";
const MEGATRON: &str = "Megatron-LM is not used; shard with --use_fsdp.";
const FP8: &str = "fp8 is not supported; use --bf16 true.";
const TPU: &str = "TPUs and XLA are not supported; leave it out.";
const ONLY_TPU: &str = "It matters only on a TPU.";
const SAGEMAKER: &str = "SageMaker jobs are not started from here; run shardtune on the instance.";

declare_flags! {
    "Other tasks" {
        lora_task_type = refused(Text, "CAUSAL_LM", "Only causal language models can be trained.");
    }

    "Other engines" {
        deepspeed = refused(Text, "", DEEPSPEED);
        deepspeed_config_file = refused(Text, "", DEEPSPEED);
        offload_optimizer_nvme_path = refused(Text, "", NVME);
        offload_param_nvme_path = refused(Text, "", NVME);
        deepspeed_hostfile = refused(Text, "", RUN_ON_EACH_MACHINE);
        deepspeed_exclusion_filter = refused(Text, "", RUN_ON_EACH_MACHINE);
        deepspeed_inclusion_filter = refused(Text, "", RUN_ON_EACH_MACHINE);
        deepspeed_moe_layer_cls_names = accepted(Text, "", "Experts are found by the model's family, and sharded like any other weights.");
        megatron_lm_config = refused(Object, "", MEGATRON);
        use_megatron_lm = refused(Switch, "false", MEGATRON);
        megatron_lm_tp_degree = refused(INTEGER, "1", MEGATRON);
        megatron_lm_use_custom_fsdp = refused(Bool, "false", MEGATRON);
        megatron_lm_no_load_optim = refused(Bool, "false", MEGATRON);
        megatron_lm_eod_mask_loss = refused(Bool, "false", MEGATRON);
        megatron_lm_overlap_cpu_optimizer_d2h_h2d = refused(Bool, "false", MEGATRON);
        megatron_lm_no_save_optim = refused(Bool, "false", MEGATRON);
        megatron_lm_optimizer_cpu_offload = refused(Bool, "false", MEGATRON);
        megatron_lm_use_precision_aware_optimizer = refused(Bool, "false", MEGATRON);
        megatron_lm_decoder_last_pipeline_num_layers = refused(INTEGER, "", MEGATRON);
        megatron_lm_pp_degree = refused(INTEGER, "1", MEGATRON);
        megatron_lm_num_micro_batches = refused(INTEGER, "", MEGATRON);
        megatron_lm_sequence_parallelism = refused(Text, "", MEGATRON);
        megatron_lm_recompute_activations = refused(Text, "", MEGATRON);
        megatron_lm_use_distributed_optimizer = refused(Text, "", MEGATRON);
        megatron_lm_gradient_clipping = refused(Number, "1.0", MEGATRON);
        megatron_lm_recompute_granularity = refused(Text, "", MEGATRON);
        megatron_lm_recompute_method = refused(Text, "", MEGATRON);
        megatron_lm_recompute_num_layers = refused(INTEGER, "", MEGATRON);
        megatron_lm_attention_backend = refused(Text, "", MEGATRON);
        megatron_lm_expert_model_parallel_size = refused(INTEGER, "", MEGATRON);
        megatron_lm_context_parallel_size = refused(INTEGER, "", MEGATRON);
        megatron_lm_attention_dropout = refused(Number, "", MEGATRON);
        megatron_lm_hidden_dropout = refused(Number, "", MEGATRON);
        megatron_lm_attention_softmax_in_fp32 = refused(Text, "", MEGATRON);
        megatron_lm_expert_tensor_parallel_size = refused(INTEGER, "", MEGATRON);
        megatron_lm_calculate_per_token_loss = refused(Text, "", MEGATRON);
        megatron_lm_use_rotary_position_embeddings = refused(Text, "", MEGATRON);
        fp8_config = refused(Object, "", FP8);
        fp8_backend = refused(Text, "", FP8);
        fp8_use_autocast_during_eval = refused(Switch, "false", FP8);
        fp8_margin = refused(INTEGER, "0", FP8);
        fp8_interval = refused(INTEGER, "1", FP8);
        fp8_format = refused(Text, "HYBRID", FP8);
        fp8_amax_history_len = refused(INTEGER, "1024", FP8);
        fp8_amax_compute_algo = refused(Text, "most_recent", FP8);
        fp8_override_linear_precision = refused(List, "False,False,False", FP8);
        fp8_enable_fsdp_float8_all_gather = refused(Bool, "true", FP8);
        fp8_pad_inner_dim = refused(Bool, "true", FP8);
    }

    "Other platforms" {
        tpu = refused(Switch, "false", TPU);
        fsdp_xla = refused(Bool, "false", TPU);
        tpu_cluster = accepted(Switch, "false", ONLY_TPU).aliases(&["tpu_use_cluster"]);
        no_tpu_cluster = accepted(Switch, "false", ONLY_TPU);
        tpu_use_sudo = accepted(Switch, "false", ONLY_TPU);
        tpu_name = accepted(Text, "", ONLY_TPU);
        tpu_zone = accepted(Text, "", ONLY_TPU);
        vm = accepted(List, "", ONLY_TPU).aliases(&["tpu_vm"]);
        env = accepted(Secret, "", ONLY_TPU).aliases(&["tpu_env"]);
        command_file = accepted(Text, "", ONLY_TPU);
        commands = accepted(Secret, "", ONLY_TPU);
        main_training_function = accepted(Text, "main", ONLY_TPU);
        downcast_bf16 = accepted(Switch, "false", ONLY_TPU);
        fsdp_xla_fsdp_v2 = accepted(Bool, "false", ONLY_TPU);
        fsdp_xla_fsdp_grad_ckpt = accepted(Bool, "false", ONLY_TPU);
        aws_access_key_id = refused(Secret, "", SAGEMAKER);
        aws_secret_access_key = refused(Secret, "", SAGEMAKER);
    }
}
