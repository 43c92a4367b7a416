//! The flags of accelerate's launcher and the keys of its files, with the trainer's that say the same.

use super::Kind::{Bool, Choice, Group, List, Number, Object, Switch, Text, Words};
use super::unsupported::OWN_COMMAND;
use super::{COUNT, Flag, INTEGER, POSITIVE, Section, accepted, honoured, partial, refused};

pub(super) const SECTIONS: &[Section] = &[
    Section { title: "Configuration files", flags: FILES },
    Section { title: "Ranks and devices", flags: RANKS },
    Section { title: "Sharding", flags: SHARDING },
    Section { title: "DeepSpeed's settings, carried out by FSDP", flags: DEEPSPEED },
];

#[rustfmt::skip]
const FILES: &[Flag] = &[
    honoured("config", Text, "", "A YAML file of flags, as TRL takes it. The command line wins."),
    honoured("config_file", Text, "", "A file as `accelerate config` writes it. --config and the command line win."),
    refused("accelerate_config", Text, "", "Give the path of that file to --config_file."),
];

const RENDEZVOUS: &str = "Machines always meet at --main_process_ip.";
const TRANSPORT: &str = "GPUs always use NCCL, and CPUs shared memory or MPI.";
const NO_PYTORCH: &str = "It tunes a part of PyTorch that has no counterpart here.";

#[rustfmt::skip]
const RANKS: &[Flag] = &[
    honoured("num_processes", POSITIVE, "", "The number of ranks on all machines, each a process; if unset, one for each GPU, or 1 a machine."),
    honoured("num_cpu_threads_per_process", POSITIVE, "", "Threads of each rank; its share of the cores if unset."),
    honoured("device", Choice(&["auto", "cpu", "cuda"]), "auto", "What to train on; auto takes the GPUs if there are any."),
    honoured("use_cpu", Switch, "false", "The same as --device cpu.").also(&["cpu", "no_cuda"]),
    honoured("ddp_timeout", POSITIVE, "1800", "Seconds that a rank waits for the others in one collective."),
    honoured("module", Switch, "false", "SCRIPT is the name of a Python module.").short('m'),
    honoured("gpu_ids", List, "all", "The GPUs to use, numbered among those that CUDA_VISIBLE_DEVICES leaves."),
    honoured("num_machines", POSITIVE, "1", "The machines of the job. Each runs this command, with as many ranks."),
    honoured("machine_rank", COUNT, "", "Which of them this is, from 0. With several machines it must be given."),
    honoured("main_process_ip", Text, "", "The address of machine 0; if unset, MASTER_ADDR or Slurm's first node."),
    honoured("main_process_port", COUNT, "", "Where machines meet; if unset, MASTER_PORT, one for the Slurm job, or 29500."),
    refused("save_on_each_node", Bool, "false", "Each rank writes its own part, so --output_dir must be a shared folder."),
    refused("mpirun_hostfile", Text, "", "Give it to mpirun itself: mpirun -hostfile FILE shardtune sft FLAGS."),
    accepted("rdzv_backend", Text, "static", RENDEZVOUS),
    accepted("rdzv_conf", Text, "", RENDEZVOUS),
    accepted("same_network", Switch, "false", RENDEZVOUS),
    accepted("ddp_backend", Text, "", TRANSPORT),
    accepted("mpirun_config", Group("mpirun_"), "", TRANSPORT),
    accepted("mpirun_ccl", Text, "", TRANSPORT),
    accepted("local_rank", INTEGER, "-1", "A rank learns its number from the environment."),
    accepted("monitor_interval", Number, "0.1", "The launcher hears of a rank's end at once."),
    accepted("enable_cpu_affinity", Switch, "false", "Ranks keep the affinity of the command; use taskset."),
    accepted("no_python", Switch, "false", "SCRIPT is only a name."),
    accepted("compute_environment", Choice(&["LOCAL_MACHINE"]), "LOCAL_MACHINE", "The job runs on this machine."),
    accepted("ddp_find_unused_parameters", Bool, "", NO_PYTORCH),
    accepted("ddp_bucket_cap_mb", COUNT, "", NO_PYTORCH),
    accepted("ddp_broadcast_buffers", Bool, "", NO_PYTORCH),
    accepted("ddp_static_graph", Bool, "", NO_PYTORCH),
    accepted("ignore_bias_buffers", Bool, "false", NO_PYTORCH),
];

const UNITS: &str = "The units of sharding are always the blocks, the embedding and the head.";
const PREFETCH: &str = "Gathers are always prefetched.";
const LOADING: &str = "Each rank always reads its own slice of the weights.";
const ONE_BATCH: &str = "No row is split, so a long row must still fit on one rank. \
                         This many ranks count as one device and share its batch, which divides the rows of a step by as much.";
const WHOLE_ROWS: &str = "A row is never cut over ranks.";

#[rustfmt::skip]
const SHARDING: &[Flag] = &[
    honoured("use_fsdp", Switch, "", "Shard the model over the ranks, which is the default; false replicates it."),
    honoured("multi_gpu", Switch, "false", "Replicate the model on every rank, as NO_SHARD does."),
    honoured("distributed_type", Choice(&["FSDP", "DEEPSPEED", "MULTI_GPU", "MULTI_CPU", "NO"]), "",
        "How accelerate's files say --use_fsdp, --use_deepspeed, --multi_gpu, or one process.")
        .otherwise("Use FSDP."),
    honoured("fsdp_sharding_strategy",
        Choice(&["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2", "1", "2", "3", "4", "5"]),
        "FULL_SHARD", "What is sharded; the hybrids shard within each machine. The numbers mean the names, in order."),
    honoured("fsdp_reshard_after_forward",
        Choice(&["true", "false", "FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2"]),
        "true", "FSDP2's way to say it: true is FULL_SHARD and false is SHARD_GRAD_OP."),
    honoured("fsdp_version", Choice(&["1", "2"]), "1",
        "Which of the two flags above wins where both are given: 1 the first, 2 the second."),
    honoured("fsdp", Words, "",
        "The trainer's way to say it: bare, or with a strategy in lower case, auto_wrap and offload."),
    honoured("fsdp_config", Group("fsdp_"), "", "The fsdp_* flags, in JSON or a file; the prefix is optional."),
    honoured("fsdp_activation_checkpointing", Bool, "false", "True turns --activation_checkpointing on."),
    accepted("fsdp_auto_wrap_policy", Choice(&["TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP"]), "", UNITS),
    accepted("fsdp_transformer_layer_cls_to_wrap", List, "", UNITS),
    accepted("fsdp_min_num_params", COUNT, "100000000", UNITS),
    accepted("fsdp_use_orig_params", Bool, "true", UNITS),
    accepted("fsdp_ignored_modules", List, "", UNITS),
    accepted("fsdp_backward_prefetch", Text, "", PREFETCH).also(&["fsdp_backward_prefetch_policy"]),
    accepted("fsdp_forward_prefetch", Bool, "false", PREFETCH),
    accepted("fsdp_limit_all_gathers", Bool, "", PREFETCH),
    accepted("fsdp_cpu_ram_efficient_loading", Bool, "true", LOADING),
    accepted("fsdp_sync_module_states", Bool, "true", LOADING),
    accepted("fsdp_state_dict_type", Choice(&["FULL_STATE_DICT", "SHARDED_STATE_DICT", "LOCAL_STATE_DICT"]), "",
        "The final save always writes a whole model."),
    honoured("fsdp_offload_params", Bool, "false", "On GPUs, keep master weights and moments in host memory.")
        .also(&["fsdp_cpu_offload"]),
    accepted("fsdp_activation_checkpointing_offload", Bool, "false", "Activations stay on the device, or are recomputed."),
    accepted("use_parallelism_config", Switch, "false", "The sizes below are always read."),
    honoured("parallelism_config", Group("parallelism_config_"), "",
        "The parallelism_config_* flags, in JSON or a file; the prefix is optional."),
    honoured("parallelism_config_dp_shard_size", POSITIVE, "1", "If above 1, the batches that one copy of the model takes, each with ranks of its own."),
    honoured("parallelism_config_dp_replicate_size", POSITIVE, "1",
        "If above 1, the number of copies. Given either of these two, all sizes multiply to the number of ranks."),
    refused("parallelism_config_tp_size", POSITIVE, "1", "Leave it out: a layer is always computed on one rank."),
    partial("parallelism_config_cp_size", POSITIVE, "1", ONE_BATCH),
    partial("parallelism_config_sp_size", POSITIVE, "1", ONE_BATCH),
    accepted("parallelism_config_cp_backend", Text, "torch", WHOLE_ROWS),
    accepted("parallelism_config_cp_comm_strategy", Text, "allgather", WHOLE_ROWS),
    accepted("parallelism_config_sp_backend", Text, "deepspeed", WHOLE_ROWS),
    accepted("parallelism_config_sp_seq_length", Text, "", WHOLE_ROWS),
    accepted("parallelism_config_sp_seq_length_is_variable", Bool, "true", WHOLE_ROWS),
    accepted("parallelism_config_sp_attn_implementation", Text, "sdpa", WHOLE_ROWS),
];

const OFFLOAD: &str = "cpu is --fsdp_offload_params.";

#[rustfmt::skip]
const DEEPSPEED: &[Flag] = &[
    honoured("use_deepspeed", Switch, "false", "Shard as --zero_stage says."),
    honoured("deepspeed_config", Object, "", "How accelerate's files hold the flags of this section.")
        .otherwise("DeepSpeed's own files are not read; give the stage as --use_deepspeed --zero_stage N."),
    honoured("zero_stage", Choice(&["0", "1", "2", "3"]), "", "0 is NO_SHARD, 3 is FULL_SHARD, and the rest, or none, SHARD_GRAD_OP."),
    honoured("offload_optimizer_device", Choice(&["none", "cpu"]), "", OFFLOAD),
    honoured("offload_param_device", Choice(&["none", "cpu"]), "", OFFLOAD),
    honoured("gradient_clipping", Number, "", "--max_grad_norm, where that is not given."),
    accepted("zero3_init_flag", Bool, "", LOADING),
    accepted("zero3_save_16bit_model", Bool, "", "The final save always writes a whole model, of the type in --dtype."),
    accepted("seq_parallel_communication_data_type", Text, "", WHOLE_ROWS),
    accepted("deepspeed_multinode_launcher", Choice(&["standard", "nossh"]), "", "Neither starts anything elsewhere.")
        .otherwise(OWN_COMMAND),
];
