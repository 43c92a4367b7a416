//! The flags of features that shardtune does not have.

use crate::flags::declaration::{accepted, declare_flags, refused};
use crate::flags::kind::INTEGER;
use crate::flags::kind::Kind::*;

const MEGATRON: &str = "It matters only under --use_megatron_lm.";
const FP8: &str = "It matters only under --mixed_precision fp8, which is refused.";
const TPU: &str = "TPUs and XLA are not supported; leave it out.";
const ONLY_TPU: &str = "It matters only on a TPU.";
const SAGEMAKER: &str = "It matters only for SageMaker jobs, which are not started from here.";

declare_flags! {
    "Other tasks" {
        lora_task_type = refused(Text, "CAUSAL_LM", "Only causal language models can be trained.");
    }

    "Other engines" {
        use_megatron_lm = refused(Switch, "false", "Megatron-LM is not used; shard with --use_fsdp.");
        megatron_lm_config = accepted(Object, "", MEGATRON);
        megatron_lm_tp_degree = accepted(INTEGER, "1", MEGATRON);
        megatron_lm_use_custom_fsdp = accepted(Bool, "false", MEGATRON);
        megatron_lm_no_load_optim = accepted(Bool, "false", MEGATRON);
        megatron_lm_eod_mask_loss = accepted(Bool, "false", MEGATRON);
        megatron_lm_overlap_cpu_optimizer_d2h_h2d = accepted(Bool, "false", MEGATRON);
        megatron_lm_no_save_optim = accepted(Bool, "false", MEGATRON);
        megatron_lm_optimizer_cpu_offload = accepted(Bool, "false", MEGATRON);
        megatron_lm_use_precision_aware_optimizer = accepted(Bool, "false", MEGATRON);
        megatron_lm_decoder_last_pipeline_num_layers = accepted(INTEGER, "", MEGATRON);
        megatron_lm_pp_degree = accepted(INTEGER, "1", MEGATRON);
        megatron_lm_num_micro_batches = accepted(INTEGER, "", MEGATRON);
        megatron_lm_sequence_parallelism = accepted(Text, "", MEGATRON);
        megatron_lm_recompute_activations = accepted(Text, "", MEGATRON);
        megatron_lm_use_distributed_optimizer = accepted(Text, "", MEGATRON);
        megatron_lm_gradient_clipping = accepted(Number, "1.0", MEGATRON);
        megatron_lm_recompute_granularity = accepted(Text, "", MEGATRON);
        megatron_lm_recompute_method = accepted(Text, "", MEGATRON);
        megatron_lm_recompute_num_layers = accepted(INTEGER, "", MEGATRON);
        megatron_lm_attention_backend = accepted(Text, "", MEGATRON);
        megatron_lm_expert_model_parallel_size = accepted(INTEGER, "", MEGATRON);
        megatron_lm_context_parallel_size = accepted(INTEGER, "", MEGATRON);
        megatron_lm_attention_dropout = accepted(Number, "", MEGATRON);
        megatron_lm_hidden_dropout = accepted(Number, "", MEGATRON);
        megatron_lm_attention_softmax_in_fp32 = accepted(Text, "", MEGATRON);
        megatron_lm_expert_tensor_parallel_size = accepted(INTEGER, "", MEGATRON);
        megatron_lm_calculate_per_token_loss = accepted(Text, "", MEGATRON);
        megatron_lm_use_rotary_position_embeddings = accepted(Text, "", MEGATRON);
        fp8_config = accepted(Object, "", FP8);
        fp8_backend = accepted(Text, "", FP8);
        fp8_use_autocast_during_eval = accepted(Switch, "false", FP8);
        fp8_margin = accepted(INTEGER, "0", FP8);
        fp8_interval = accepted(INTEGER, "1", FP8);
        fp8_format = accepted(Text, "HYBRID", FP8);
        fp8_amax_history_len = accepted(INTEGER, "1024", FP8);
        fp8_amax_compute_algo = accepted(Text, "most_recent", FP8);
        fp8_override_linear_precision = accepted(List, "False,False,False", FP8);
        fp8_enable_fsdp_float8_all_gather = accepted(Bool, "true", FP8);
        fp8_opt_level = accepted(Text, "", FP8);
        fp8_pad_inner_dim = accepted(Bool, "true", FP8);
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
        tpu_num_cores = accepted(INTEGER, "", ONLY_TPU);
        tpu_metrics_debug = accepted(Bool, "false", ONLY_TPU);
        command_file = accepted(Text, "", ONLY_TPU);
        commands = accepted(Secret, "", ONLY_TPU);
        main_training_function = accepted(Text, "main", ONLY_TPU);
        downcast_bf16 = accepted(Switch, "false", ONLY_TPU);
        fsdp_xla_fsdp_v2 = accepted(Bool, "false", ONLY_TPU);
        fsdp_xla_fsdp_grad_ckpt = accepted(Bool, "false", ONLY_TPU);
        fsdp_xla_fsdp_settings = accepted(Object, "", ONLY_TPU);
        mp_parameters = accepted(Text, "", SAGEMAKER);
        aws_access_key_id = accepted(Secret, "", SAGEMAKER);
        aws_secret_access_key = accepted(Secret, "", SAGEMAKER);
    }
}
