//! The flags of accelerate's launcher, the keys of its files, and the trainer's flags on the same subjects.

use serde_json::{Map, Value};

use crate::flags::OnResume::Unchecked;
use crate::flags::declaration::{accepted, declare_flags, honoured, partial};
use crate::flags::kind::Kind::{self, *};
use crate::flags::kind::{COUNT, INTEGER, POSITIVE};
use crate::flags::value_types::DistributedType;
use crate::options::Device;

const RENDEZVOUS: &str = "The rendezvous is always at --main_process_ip.";
const TRANSPORT: &str = "GPUs always use NCCL, and CPUs shared memory or MPI.";
const NO_PYTORCH: &str = "It tunes a part of PyTorch that has no counterpart here.";
const UNITS: &str = "The units of sharding are always the blocks, the embedding and the head.";
const PREFETCH: &str = "Gathers are always prefetched.";
const LOADING: &str = "Each rank always reads its own slice of the weights.";
const SHARED_BATCH: &str = "No row is split, so a long row must still fit on one rank. \
                            This many ranks count as one device and share its batch, \
                            which divides the rows of a step by as much.";
const WHOLE_ROWS: &str = "A row is never split across ranks.";
const OFFLOAD: &str = "cpu is --fsdp_offload_params, and so is nvme: nothing is offloaded to disk.";
const OFFLOAD_DEVICE: Kind = Choice(&["none", "cpu", "nvme"]);
const NO_DISK: &str = "Nothing is offloaded to disk.";
const NO_REMOTE_START: &str = "Each machine runs the command itself, with its --machine_rank.";
const OTHER_CARDS: &[(&str, &str)] =
    &[("MULTI_XPU", "MULTI_GPU"), ("MULTI_NPU", "MULTI_GPU"), ("MULTI_MLU", "MULTI_GPU"), ("MPS", "NO")];

declare_flags! {
    "Configuration files" {
        config: Option<String> = honoured(Text, "", Unchecked,
            "A YAML file of flags, as TRL takes it. The command line wins.").per_machine();
        config_file: Option<String> = honoured(Text, "", Unchecked,
            "A file as `accelerate config` writes it, or one of TRL's presets: fsdp1, fsdp2, zero1, zero2, zero3, \
             multi_gpu or single_gpu. --config and the command line win.").aliases(&["accelerate_config"]).per_machine();
    }

    "Ranks and devices" {
        num_processes: Option<usize> = honoured(POSITIVE, "", Unchecked,
            "The number of ranks on all machines, each a process; if unset, one for each GPU, or 1 per machine.")
            .per_machine();
        nproc_per_node: Option<String> = honoured(Text, "", Unchecked,
            "torchrun's spelling: the number of ranks on each machine, or gpu or auto for one on each GPU.")
            .aliases(&["num_gpus"]).per_machine();
        num_cpu_threads_per_process: Option<usize> = honoured(POSITIVE, "", Unchecked,
            "Threads of each rank; its share of the cores if unset.").per_machine();
        device: Device = honoured(Choice(&["auto", "cpu", "cuda"]), "auto", Unchecked,
            "What to train on; auto takes the GPUs if there are any.").per_machine();
        use_cpu: bool = honoured(Switch, "false", Unchecked, "The same as --device cpu.").aliases(&["cpu", "no_cuda"])
            .per_machine();
        ddp_timeout: u64 = honoured(POSITIVE, "1800", Unchecked,
            "Seconds that a rank waits for the others in one collective.");
        module: bool = honoured(Switch, "false", Unchecked, "SCRIPT is the name of a Python module.").short('m');
        gpu_ids: Vec<String> = honoured(List, "all", Unchecked,
            "The GPUs to use, numbered among those that CUDA_VISIBLE_DEVICES leaves.").per_machine();
        num_machines: usize = honoured(POSITIVE, "1", Unchecked,
            "The number of machines. Each runs this command, with the same number of ranks.")
            .aliases(&["nnodes"]).per_machine();
        machine_rank: Option<usize> = honoured(COUNT, "", Unchecked,
            "This machine's number, from 0. With several machines it must be given.")
            .aliases(&["node_rank"]).per_machine();
        main_process_ip: Option<String> = honoured(Text, "", Unchecked,
            "The address of machine 0; if unset, MASTER_ADDR or Slurm's first node.")
            .aliases(&["master_addr"]).per_machine();
        main_process_port: Option<u64> = honoured(COUNT, "", Unchecked,
            "The port of the rendezvous; if unset, MASTER_PORT, one for the Slurm job, or 29500.")
            .aliases(&["master_port"]).per_machine();
        rdzv_endpoint: Option<String> = honoured(Text, "", Unchecked,
            "torchrun's spelling of those two, as HOST or HOST:PORT. It wins over them.").per_machine();
        save_on_each_node: bool = accepted(Bool, "false",
            "Each rank writes its own part, so --output_dir must be a shared folder.");
        mpirun_hostfile: Option<String> = accepted(Text, "", NO_REMOTE_START);
        rdzv_backend = accepted(Text, "static", RENDEZVOUS);
        rdzv_conf = accepted(Text, "", RENDEZVOUS).per_machine();
        rdzv_id = accepted(Text, "", RENDEZVOUS).per_machine();
        standalone = accepted(Switch, "false", RENDEZVOUS);
        local_addr = accepted(Text, "", RENDEZVOUS).per_machine();
        same_network = accepted(Switch, "false", RENDEZVOUS);
        ddp_backend = accepted(Text, "", TRANSPORT);
        mpirun_config = accepted(Group("mpirun_"), "", TRANSPORT);
        mpirun_ccl = accepted(Text, "", TRANSPORT);
        local_rank = accepted(INTEGER, "-1", "A rank learns its number from the environment.").per_machine();
        monitor_interval = accepted(Number, "0.1", "The launcher notices at once when a rank exits.");
        enable_cpu_affinity = accepted(Switch, "false", "Ranks keep the affinity of the command; use taskset.");
        start_method = accepted(Text, "spawn", "Each rank is always a new process.");
        no_python = accepted(Switch, "false", "SCRIPT is only a name.");
        compute_environment = accepted(Choice(&["LOCAL_MACHINE"]), "LOCAL_MACHINE", "The job runs on this machine.");
        ddp_find_unused_parameters = accepted(Bool, "", NO_PYTORCH);
        ddp_bucket_cap_mb = accepted(COUNT, "", NO_PYTORCH);
        ddp_broadcast_buffers = accepted(Bool, "", NO_PYTORCH);
        ddp_static_graph = accepted(Bool, "", NO_PYTORCH);
        ignore_bias_buffers = accepted(Bool, "false", NO_PYTORCH);
    }

    "Sharding" {
        use_fsdp: Option<bool> = honoured(Switch, "", Unchecked,
            "Shard the model over the ranks, which is the default; false replicates it.");
        multi_gpu: bool = honoured(Switch, "false", Unchecked, "Replicate the model on every rank, as NO_SHARD does.");
        distributed_type: Option<DistributedType> = honoured(
            Choice(&["FSDP", "DEEPSPEED", "MULTI_GPU", "MULTI_CPU", "NO"]),
            "", Unchecked, "How accelerate's files say --use_fsdp, --use_deepspeed, --multi_gpu, or one process.")
            .synonyms(OTHER_CARDS).remedy("Use FSDP.");
        fsdp_sharding_strategy: String = honoured(
            Choice(&["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2", "1", "2", "3", "4", "5"]),
            "FULL_SHARD", Unchecked,
            "What is sharded; the hybrids shard within each machine. The numbers mean the names, in order.");
        fsdp_reshard_after_forward: String = honoured(
            Choice(&["true", "false", "FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2"]),
            "true", Unchecked, "FSDP2's spelling of the strategy: true is FULL_SHARD and false is SHARD_GRAD_OP.");
        fsdp_version: String = honoured(Choice(&["1", "2"]), "1", Unchecked,
            "Which flag wins if both are given: --fsdp_sharding_strategy under 1, --fsdp_reshard_after_forward under 2.");
        fsdp: Option<Vec<String>> = honoured(Words, "", Unchecked,
            "The trainer's spelling of the strategy: bare, or with a strategy in lower case, auto_wrap and offload.");
        fsdp_config = honoured(Group("fsdp_"), "", Unchecked,
            "The fsdp_* flags, in JSON or a file; the prefix is optional.");
        fsdp_activation_checkpointing: bool = honoured(Bool, "false", Unchecked,
            "True turns --activation_checkpointing on.");
        fsdp_auto_wrap_policy = accepted(Choice(&["TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP"]), "", UNITS);
        fsdp_transformer_layer_cls_to_wrap = accepted(List, "", UNITS);
        fsdp_min_num_params = accepted(COUNT, "100000000", UNITS);
        fsdp_use_orig_params = accepted(Bool, "true", UNITS);
        fsdp_ignored_modules = accepted(List, "", UNITS);
        fsdp_backward_prefetch = accepted(Text, "", PREFETCH).aliases(&["fsdp_backward_prefetch_policy"]);
        fsdp_forward_prefetch = accepted(Bool, "false", PREFETCH);
        fsdp_limit_all_gathers = accepted(Bool, "", PREFETCH);
        fsdp_cpu_ram_efficient_loading = accepted(Bool, "true", LOADING);
        fsdp_sync_module_states = accepted(Bool, "true", LOADING);
        fsdp_state_dict_type = accepted(Choice(&["FULL_STATE_DICT", "SHARDED_STATE_DICT", "LOCAL_STATE_DICT"]), "",
            "The final save always writes a whole model.");
        fsdp_offload_params: bool = honoured(Bool, "false", Unchecked,
            "On GPUs, keep master weights and moments in host memory, and if several share the model, as many frozen weights as it takes to fit.").aliases(&["fsdp_cpu_offload"]);
        fsdp_activation_checkpointing_offload = accepted(Bool, "false",
            "Activations stay on the device, or are recomputed.");
        use_parallelism_config: bool = accepted(Switch, "false", "The sizes below are always read.");
        parallelism_config = honoured(Group("parallelism_config_"), "", Unchecked,
            "The parallelism_config_* flags, in JSON or a file; the prefix is optional.");
        parallelism_config_dp_shard_size: usize = honoured(POSITIVE, "1", Unchecked,
            "If above 1, the number of data-parallel ranks that shard one replica of the model.");
        parallelism_config_dp_replicate_size: usize = honoured(POSITIVE, "1", Unchecked,
            "If above 1, the number of replicas. If either of these two is given, all sizes must multiply to the number of ranks.");
        parallelism_config_tp_size: usize = partial(POSITIVE, "1", Unchecked,
            "No layer is split. This many ranks count as one device and share its batch, which divides the rows of a \
             step by as much.").aliases(&["tp_size"]);
        parallelism_config_cp_size: usize = partial(POSITIVE, "1", Unchecked, SHARED_BATCH);
        parallelism_config_sp_size: usize = partial(POSITIVE, "1", Unchecked, SHARED_BATCH);
        parallelism_config_cp_backend = accepted(Text, "torch", WHOLE_ROWS);
        parallelism_config_cp_comm_strategy = accepted(Text, "allgather", WHOLE_ROWS);
        parallelism_config_sp_backend = accepted(Text, "deepspeed", WHOLE_ROWS);
        parallelism_config_sp_seq_length = accepted(Text, "", WHOLE_ROWS);
        parallelism_config_sp_seq_length_is_variable = accepted(Bool, "true", WHOLE_ROWS);
        parallelism_config_sp_attn_implementation = accepted(Text, "sdpa", WHOLE_ROWS);
    }

    "DeepSpeed's settings, mapped to FSDP" {
        use_deepspeed: bool = honoured(Switch, "false", Unchecked, "Shard as --zero_stage says.");
        deepspeed: Option<String> = honoured(Text, "", Unchecked,
            "DeepSpeed's configuration, in JSON or a file. It implies --use_deepspeed.").may_hold_secret().per_machine();
        deepspeed_config_file: Option<String> = honoured(Text, "", Unchecked,
            "accelerate's spelling of that file, which needs --use_deepspeed.").may_hold_secret().per_machine();
        deepspeed_config: Option<Map<String, Value>> = honoured(Object, "", Unchecked,
            "How accelerate's files hold the flags of this section. A path means --deepspeed.");
        zero_stage: Option<String> = honoured(Choice(&["0", "1", "2", "3"]), "", Unchecked,
            "0 is NO_SHARD, 3 is FULL_SHARD, and the rest, or none, SHARD_GRAD_OP.");
        offload_optimizer_device: Option<String> = honoured(OFFLOAD_DEVICE, "", Unchecked, OFFLOAD);
        offload_param_device: Option<String> = honoured(OFFLOAD_DEVICE, "", Unchecked, OFFLOAD);
        gradient_clipping: Option<f64> = honoured(Number, "", Unchecked, "--max_grad_norm, where that is not given.");
        zero3_init_flag = accepted(Bool, "", LOADING);
        zero3_save_16bit_model = accepted(Bool, "",
            "The final save always writes a whole model, of the type in --dtype.");
        seq_parallel_communication_data_type = accepted(Text, "", WHOLE_ROWS);
        offload_optimizer_nvme_path = accepted(Text, "", NO_DISK);
        offload_param_nvme_path = accepted(Text, "", NO_DISK);
        deepspeed_moe_layer_cls_names = accepted(Text, "",
            "Experts are found by the model's family, and sharded like any other weights.");
        deepspeed_multinode_launcher: Option<String> = accepted(Text, "", NO_REMOTE_START);
        deepspeed_hostfile = accepted(Text, "", NO_REMOTE_START);
        deepspeed_exclusion_filter = accepted(Text, "", NO_REMOTE_START);
        deepspeed_inclusion_filter = accepted(Text, "", NO_REMOTE_START);
    }
}
