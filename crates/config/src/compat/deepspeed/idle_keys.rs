//! The keys of DeepSpeed's file that cannot change the result: they tune its memory, its traffic or its logs.

use serde_json::Value;

use crate::compat::nested::is_within;

/// Each is a key, or a section with all that it holds.
const GENERAL: &[&str] = &[
    "activation_checkpointing",
    "aio",
    "bf16",
    "bfloat16",
    "checkpoint",
    "comet",
    "comms_config",
    "comms_logger",
    "communication_data_type",
    "compile",
    "csv_monitor",
    "data_types",
    "disable_allgather",
    "dump_state",
    "flops_profiler",
    "fp16",
    "fp32_allreduce",
    "gradient_predivide_factor",
    "memory_breakdown",
    "monitor_config",
    "optimizer.legacy_fusion",
    "optimizer.params.fp32_optimizer_states",
    "optimizer.params.fused",
    "prescale_gradients",
    "scheduler.params.last_batch_iteration",
    "seq_parallel_communication_data_type",
    "sparse_gradients",
    "steps_per_print",
    "tensorboard",
    "timers",
    "wall_clock_breakdown",
    "wandb",
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
];

/// The same within `zero_optimization`, where many keys may also start with `stage3_`.
const ZERO: &[&str] = &[
    "adaptive_prefetch_bucket_size",
    "adaptive_prefetch_max_size",
    "adaptive_prefetch_min_size",
    "allgather_bucket_size",
    "allgather_partitions",
    "allgather_sequential",
    "contiguous_gradients",
    "cpu_offload_use_pin_memory",
    "elastic_checkpoint",
    "gather_16bit_weights_on_model_save",
    "gather_fp16_weights_on_model_save",
    "ignore_unused_parameters",
    "leaf_module",
    "legacy_stage1",
    "load_from_fp32_weights",
    "log_trace_cache_warnings",
    "max_live_parameters",
    "max_reuse_distance",
    "memory_efficient_linear",
    "mics_hierarchical_params_gather",
    "mics_shard_size",
    "model_persistence_threshold",
    "module_granularity_threshold",
    "offload_optimizer",
    "offload_param",
    "overlap_comm",
    "override_module_apply",
    "param_persistence_threshold",
    "parameter_alignment",
    "prefetch_bucket_size",
    "reduce_bucket_size",
    "reduce_scatter",
    "round_robin_gradients",
    "sub_group_size",
    "use_all_reduce_for_fetch_params",
    "use_multi_rank_bucket_allreduce",
    "zero_hpz_partition_size",
];

/// The sections of which one key does act.
const PARTLY_READ: &[&str] = &["bf16", "bfloat16", "fp16", "offload_optimizer", "offload_param"];

/// Switches that change the result, unless they have this value.
const NEUTRAL: &[(&str, bool)] = &[
    ("optimizer.params.amsgrad", false),
    ("optimizer.params.bias_correction", true),
    ("zero_optimization.zero_quantized_gradients", false),
    ("zero_optimization.zero_quantized_nontrainable_weights", false),
    ("zero_optimization.zero_quantized_weights", false),
];

/// Returns the name under which a note lists the key at `path`, or `None` if the key may change the result.
pub(super) fn name(path: &str, value: &Value) -> Option<String> {
    if let Some(&(key, _)) = NEUTRAL.iter().find(|&&(key, neutral)| key == path && *value == neutral) {
        return Some(key.into());
    }
    let (path, keys) = match path.strip_prefix("zero_optimization.") {
        Some(inner) => (inner.strip_prefix("stage3_").unwrap_or(inner), ZERO),
        None => (path, GENERAL),
    };
    let key = keys.iter().find(|key| is_within(path, key))?;
    Some(if PARTLY_READ.contains(key) { format!("the rest of {key}") } else { (*key).into() })
}
