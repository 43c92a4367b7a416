"""The flags as dataclasses. This file is the output of `shardtune flags --python`."""

from __future__ import annotations

from dataclasses import dataclass
from os import PathLike
from typing import Any

from ._config import Config


@dataclass(repr=False, eq=False)
class CommonConfig(Config):
    """The flags that all commands share."""

    output_dir: str | PathLike[str] = "trainer_output"
    "The folder that gets the model and the log."
    model_name_or_path: str | PathLike[str] | None = None
    "The model to start from: a folder, or a name on the Hub."
    model_name: str | PathLike[str] | None = None
    "Another name for model_name_or_path."
    model_revision: str | PathLike[str] | None = None
    "The branch, tag or commit of a model on the Hub."
    dtype: str = "float32"
    "The type of the exported weights; auto keeps the starting model's. Master weights are always fp32."
    torch_dtype: str | None = None
    "Another name for dtype."
    attn_implementation: Any = None
    "No effect. Attention is always exact and tiled."
    trust_remote_code: bool = False
    "No effect. A model's code is never run; an unknown family is an error."
    use_auth_token: bool | None = None
    "No effect. The token of HF_TOKEN or `hf auth login` is always used."
    model_init_kwargs: dict[str, Any] | str | None = None
    "Arguments of from_pretrained that have a flag, such as dtype, revision and quantization_config."
    use_cache: bool = False
    "The value of use_cache in the exported config.json."
    pad_token: str | PathLike[str] | None = None
    "The pad token of the exported tokenizer and configs. Training pads nothing."
    router_aux_loss_coef: float | None = None
    "The weight of the loss that balances a mixture of experts. The default is the model's own, and 0 is off."
    dataset_name: str | PathLike[str] | None = None
    "The data: a file, a folder, or a name on the Hub."
    dataset_id_or_path: str | PathLike[str] | None = None
    "Another name for dataset_name."
    dataset_config: str | PathLike[str] | None = None
    "The data set's configuration."
    dataset_config_name: str | PathLike[str] | None = None
    "Another name for dataset_config."
    dataset_configs: str | PathLike[str] | None = None
    "Another name for dataset_config."
    dataset_train_split: str | PathLike[str] = "train"
    "The split to train on."
    dataset_train_name: str | PathLike[str] | None = None
    "Another name for dataset_train_split."
    dataset_test_split: str | PathLike[str] = "test"
    "The split to evaluate on."
    dataset_test_name: str | PathLike[str] | None = None
    "Another name for dataset_test_split."
    data_files: list[Any] | str | None = None
    "Patterns that choose the training files in a folder or a Hub data set."
    eval_dataset_name: str | PathLike[str] | None = None
    "Separate evaluation data: a file, a folder, or a name on the Hub. It implies evaluation after each epoch."
    dataset_streaming: bool = False
    "With --max_steps, take the rows in order and fetch only the files that the run needs."
    streaming: bool | None = None
    "Another name for dataset_streaming."
    datasets: list[dict[str, Any]] | None = None
    "A mixture of data sets, listed in a --config file."
    test_split_size: float | None = None
    "The share of the rows, or their number, held out for evaluation."
    allow_lost_content: bool = False
    "Train chats of which the chat template leaves out a text, a call or a tool, as TRL does."
    max_length: int | None = 1024
    "Longer rows are truncated to this many tokens; None truncates nothing."
    max_seq_length: int | None = None
    "Another name for max_length."
    seq_length: int | None = None
    "Another name for max_length."
    chat_template_path: str | PathLike[str] | None = None
    "A Jinja file, or a model whose chat template is borrowed."
    chat_template: str | PathLike[str] | None = None
    "The chat template itself, as the alignment handbook's recipes give it."
    eos_token: str | PathLike[str] | None = None
    "The token that ends a row, in place of the tokenizer's."
    additional_special_tokens: list[Any] | str | None = None
    "Special tokens to add to the vocabulary."
    group_by_length: bool = False
    "Rows are shuffled but not grouped, since nothing is padded. A step holds other rows than TRL's."
    data_seed: int | None = None
    "The seed of the order of rows; follows --seed if unset."
    dataloader_drop_last: bool = False
    "Drop the rows that do not fill an epoch's last batches."
    dataset_num_proc: int | None = None
    "Threads that tokenize; every core if unset."
    preprocessing_num_workers: int | None = None
    "Another name for dataset_num_proc."
    padding_free: bool = False
    "No effect. No padding is ever computed."
    pad_to_multiple_of: Any = "auto"
    "No effect. No padding is ever computed."
    length_column_name: Any = "length"
    "No effect. No padding is ever computed."
    dataloader_num_workers: int = 0
    "No effect. Ranks read their rows straight from the tokenized file."
    dataloader_pin_memory: bool = True
    "No effect. Ranks read their rows straight from the tokenized file."
    dataloader_persistent_workers: bool = False
    "No effect. Ranks read their rows straight from the tokenized file."
    dataloader_prefetch_factor: int | None = None
    "No effect. Ranks read their rows straight from the tokenized file."
    dataloader_multiprocessing_context: Any = None
    "No effect. Ranks read their rows straight from the tokenized file."
    dataloader_in_order: bool = True
    "No effect. Ranks read their rows straight from the tokenized file."
    dataset_batch_size: int | None = None
    "No effect. Ranks read their rows straight from the tokenized file."
    remove_unused_columns: bool = True
    "No effect. The plan lists the fields of a row that are not read."
    label_names: Any = None
    "No effect. Ready labels are always read from the field named labels."
    per_device_train_batch_size: int = 8
    "Rows per rank in each gradient accumulation step."
    batch_size: int | None = None
    "Another name for per_device_train_batch_size."
    per_gpu_train_batch_size: int | None = None
    "Another name for per_device_train_batch_size."
    gradient_accumulation_steps: int = 1
    "Batches per optimizer step."
    num_train_epochs: float = 3.0
    "Passes over the data."
    max_steps: int = -1
    "If positive, the number of steps, in place of --num_train_epochs."
    lr_scheduler_type: str = "linear"
    "The learning rate schedule: one of transformers', or of DeepSpeed's, whose names start with Warmup."
    lr_scheduler_kwargs: dict[str, Any] | str | None = None
    "The schedule's arguments, under transformers' or DeepSpeed's names."
    warmup_steps: float = 0
    "Steps of warmup; below 1, a share of the run."
    warmup_ratio: float = 0.0
    "Warmup as a share of the run, if --warmup_steps is 0."
    optim: str = "adamw_torch_fused"
    "AdamW, with 8-bit moments under the names that end in 8bit or 4bit, and fp32 ones otherwise. Nothing is paged."
    adam_beta1: float = 0.9
    "The decay of AdamW's first moment."
    adam_beta2: float = 0.999
    "The decay of AdamW's second moment."
    adam_epsilon: float = 1e-8
    "AdamW's epsilon."
    weight_decay: float = 0.0
    "Weight decay, for everything but biases and norm weights."
    max_grad_norm: float = 1.0
    "Clip the gradient's global norm to this; 0 turns clipping off."
    seed: int = 42
    "The seed of dropout, of a new adapter and of the order of rows."
    neftune_noise_alpha: float | None = None
    "The size of NEFTune's noise, which is added to the embeddings in training."
    frozen_parameters: list[str] | str | None = None
    "Regular expressions: a parameter whose name has a match is not trained."
    unfrozen_parameters: list[str] | str | None = None
    "Regular expressions: only the parameters whose names have a match are trained."
    full_determinism: bool = False
    "No effect. On the CPU the same command always gives the same bits."
    optim_args: Any = None
    "No effect. It is for optimizers other than AdamW."
    optim_target_modules: Any = None
    "No effect. It is for optimizers other than AdamW."
    average_tokens_across_devices: bool = True
    "The loss is always the mean over the whole step, and never a mean of each rank's mean."
    accelerator_config: dict[str, Any] | str | None = None
    "In JSON or a file. gradient_accumulation_kwargs.num_steps and split_batches act as their flags."
    use_peft: bool = False
    "Freeze the model and train a LoRA adapter."
    adapter_name_or_path: str | PathLike[str] | None = None
    "An adapter to continue training, with its own settings: a folder, or a name on the Hub. It implies --use_peft."
    lora_r: int = 16
    "The rank of each adapter."
    peft_lora_r: int | None = None
    "Another name for lora_r."
    lora_alpha: float = 32.0
    "An adapter's output is scaled by this divided by the rank."
    peft_lora_alpha: float | None = None
    "Another name for lora_alpha."
    lora_dropout: float = 0.05
    "Dropout on each adapter's input."
    lora_target_modules: list[Any] | str | None = None
    "The layers to adapt: names, one regular expression, or all-linear; the queries and values if unset."
    target_modules: list[Any] | str | None = None
    "Another name for lora_target_modules."
    lora_target_parameters: list[Any] | str | None = None
    "Weights to adapt that are no linear layer's, such as experts.gate_up_proj and experts.down_proj."
    lora_modules_to_save: list[Any] | str | None = None
    "Modules that are trained in full and saved with the adapter."
    lora_trainable_token_indices: list[Any] | str = "auto"
    "Tokens whose rows of the embedding and the head train too: auto for those that the model cannot tell apart, none, or ids."
    use_rslora: bool = False
    "Divide --lora_alpha by the square root of the rank instead."
    use_dora: bool = False
    "DoRA: the adapter sets the direction of each row of a weight, and a trained vector its length."
    load_in_4bit: bool = False
    "QLoRA: hold the frozen weights of linear layers and experts in bitsandbytes' 4-bit blocks."
    bnb_4bit_quant_type: str = "nf4"
    "The 16 values that a 4-bit weight can take."
    use_bnb_nested_quant: bool = False
    "Hold the scales of the 4-bit blocks in 8 bits, which saves 0.37 bits a weight."
    bnb_4bit_use_double_quant: bool | None = None
    "Another name for use_bnb_nested_quant."
    use_nested_quant: bool | None = None
    "Another name for use_bnb_nested_quant."
    load_in_8bit: bool = False
    "Hold those weights as bitsandbytes' row-wise int8 instead."
    bnb_4bit_quant_storage: Any = None
    "No effect. 4-bit weights are sharded whatever type they are packed in."
    bnb_4bit_compute_dtype: Any = None
    "No effect. Weights are decoded to the type that --bf16 chooses."
    bf16: bool = True
    "Compute in bf16 over fp32 master weights; false computes in fp32."
    mixed_precision: str | None = None
    "bf16 and fp16 turn --bf16 on. As in TRL, no does not turn it off."
    fp16: bool = False
    "Compute in 16 bits, but in bf16, which has the range of fp32 and needs no loss scaling."
    activation_checkpointing: bool | None = None
    "Recompute each block's activations in the backward pass, to save memory; if unset, only as many blocks as the memory plan needs."
    gradient_checkpointing: bool | None = None
    "Another name for activation_checkpointing."
    micro_batch_tokens: int | None = None
    "The most tokens that a rank computes at once. It changes memory and speed, not the step."
    share_prefixes: bool = True
    "Compute the tokens with which several rows of a step begin only once. It changes speed, not the step."
    max_resident_units: int | None = None
    "On GPUs, the most blocks, embedding and head included, whose weights stay all-gathered between micro-batches; if unset, as many as fit and save time."
    max_memory: int | str | None = None
    "Plan for no more memory than this, such as 16GB: in total for a machine's CPU ranks, or for each GPU."
    tf32: bool | None = None
    "On GPUs, round the operands of fp32 matmuls to TF32."
    activation_checkpointing_kwargs: Any = None
    "No effect. Recomputation gives the same numbers either way."
    gradient_checkpointing_kwargs: Any = None
    "Another name for activation_checkpointing_kwargs."
    gradient_checkpointing_use_reentrant: bool = False
    "No effect. Recomputation gives the same numbers either way."
    use_reentrant: bool | None = None
    "Another name for gradient_checkpointing_use_reentrant."
    activation_offloading: bool = False
    "No effect. Activations stay on the device, or are recomputed."
    auto_find_batch_size: bool = False
    "No effect. A step is split into micro-batches, whatever its size."
    torch_empty_cache_steps: int | None = None
    "No effect. There is no PyTorch cache to empty."
    torch_compile: bool = False
    "No effect. shardtune has its own fused kernels, and compiles nothing."
    torch_compile_backend: Any = None
    "No effect. shardtune has its own fused kernels, and compiles nothing."
    torch_compile_mode: Any = None
    "No effect. shardtune has its own fused kernels, and compiles nothing."
    use_liger_kernel: bool = False
    "No effect. shardtune has its own fused kernels, and compiles nothing."
    use_liger: bool | None = None
    "Another name for use_liger_kernel."
    liger_kernel_config: Any = None
    "No effect. shardtune has its own fused kernels, and compiles nothing."
    dynamo_config: Any = None
    "No effect. shardtune has its own fused kernels, and compiles nothing."
    dynamo_backend: Any = None
    "No effect. shardtune has its own fused kernels, and compiles nothing."
    dynamo_mode: Any = "default"
    "No effect. shardtune has its own fused kernels, and compiles nothing."
    dynamo_use_fullgraph: bool = False
    "No effect. shardtune has its own fused kernels, and compiles nothing."
    dynamo_use_dynamic: bool = False
    "No effect. shardtune has its own fused kernels, and compiles nothing."
    dynamo_use_regional_compilation: bool = False
    "No effect. shardtune has its own fused kernels, and compiles nothing."
    ipex_config: Any = None
    "No effect. shardtune has its own fused kernels, and compiles nothing."
    fp16_full_eval: bool = False
    "No effect. Evaluation computes as training does."
    bf16_full_eval: bool = False
    "No effect. Evaluation computes as training does."
    eval_strategy: str = "no"
    "When to evaluate."
    evaluation_strategy: str | None = None
    "Another name for eval_strategy."
    eval_steps: float | None = None
    "Steps between evaluations; follows --logging_steps if unset."
    eval_on_start: bool = False
    "Evaluate before the first step too."
    eval_delay: float = 0.0
    "Steps or epochs to wait before evaluations begin."
    per_device_eval_batch_size: int = 8
    "Sets what eval_steps_per_second counts; evaluation itself runs in micro-batches that fit."
    per_gpu_eval_batch_size: int | None = None
    "Another name for per_device_eval_batch_size."
    early_stopping_patience: int | None = None
    "Stop once --metric_for_best_model has not improved in this many evaluations in a row."
    early_stopping_threshold: float = 0.0
    "An evaluation improves only if it beats the best so far by more than this."
    sample_prompts: str | PathLike[str] | None = None
    "A file of prompts or chats, which the model answers at each evaluation, or else after each epoch."
    sample_max_new_tokens: int = 128
    "The most tokens in each of those answers."
    do_train: bool = True
    "With false and --do_eval, the model is only evaluated, as by `shardtune eval`."
    do_eval: bool = False
    "No effect. As in TRL's script, it turns evaluation during training neither on nor off; --eval_strategy does."
    do_predict: bool = False
    "No effect. As in TRL's script, nothing is predicted; `shardtune generate` runs a model."
    prediction_loss_only: bool = False
    "No effect. Evaluation keeps sums, not predictions."
    eval_accumulation_steps: int | None = None
    "No effect. Evaluation keeps sums, not predictions."
    eval_do_concat_batches: bool = True
    "No effect. Evaluation keeps sums, not predictions."
    eval_use_gather_object: bool = False
    "No effect. Evaluation keeps sums, not predictions."
    include_for_metrics: Any = None
    "No effect. Evaluation keeps sums, not predictions."
    batch_eval_metrics: bool = False
    "No effect. Evaluation keeps sums, not predictions."
    report_to: list[Any] | str = "none"
    "Where to report: wandb, tensorboard, trackio, all (the first two) or none. transformers' other loggers get nothing, and the run says so."
    log_with: list[Any] | str | None = None
    "Another name for report_to."
    run_name: str | PathLike[str] | None = None
    "The run's name in reports."
    wandb_run_name: str | PathLike[str] | None = None
    "Another name for run_name."
    project: str | PathLike[str] = "huggingface"
    "Trackio's project."
    trackio_project: str | PathLike[str] | None = None
    "Another name for project."
    wandb_project: str | PathLike[str] | None = None
    "W&B's project, in place of WANDB_PROJECT."
    wandb_entity: str | PathLike[str] | None = None
    "W&B's team or user, in place of WANDB_ENTITY."
    wandb_run_group: str | PathLike[str] | None = None
    "W&B's group, in place of WANDB_RUN_GROUP."
    logging_strategy: str = "steps"
    "When to log."
    logging_steps: float = 10
    "Steps between logs; below 1, a share of the run."
    logging_first_step: bool = False
    "Log the first step too."
    disable_tqdm: bool = False
    "Print plain lines in place of a progress bar."
    profile: bool = False
    "Measure where the time of a step goes."
    logging_dir: Any = None
    "No effect. TensorBoard's files go under --output_dir."
    logging_nan_inf_filter: bool = True
    "No effect. A step that is not finite is skipped, and the run says so."
    include_num_input_tokens_seen: Any = "no"
    "No effect. num_tokens is always logged."
    include_tokens_per_second: bool = False
    "No effect. Tokens per second are always logged."
    log_level: Any = "passive"
    "No effect. The job has one log, which holds everything."
    log_level_replica: Any = "warning"
    "No effect. The job has one log, which holds everything."
    log_on_each_node: bool = True
    "No effect. The job has one log, which holds everything."
    skip_memory_metrics: bool = True
    "No effect. The job has one log, which holds everything."
    debug: Any = None
    "No effect. The job has one log, which holds everything."
    quiet: bool = False
    "No effect. The job has one log, which holds everything."
    tee: Any = "0"
    "No effect. The job has one log, which holds everything."
    redirects: Any = "0"
    "No effect. The job has one log, which holds everything."
    local_ranks_filter: Any = None
    "No effect. The job has one log, which holds everything."
    log_dir: Any = None
    "No effect. The job has one log, which holds everything."
    role: Any = "default"
    "No effect. The job has one log, which holds everything."
    trackio_space_id: Any = None
    "No effect. Trackio's logs stay on this machine, and `trackio sync` sends them to a Space."
    trackio_bucket_id: Any = None
    "No effect. Trackio's logs stay on this machine, and `trackio sync` sends them to a Space."
    trackio_static_space_id: Any = None
    "No effect. Trackio's logs stay on this machine, and `trackio sync` sends them to a Space."
    overwrite_output_dir: bool = False
    "Delete an earlier run's files from the output folder, instead of moving them to a subfolder."
    save_strategy: str = "steps"
    "When to write a checkpoint; best is after each evaluation that beats the earlier ones."
    save_steps: float = 500
    "Steps between checkpoints. The last step gets one too."
    save_total_limit: int | None = None
    "If positive, keep this many checkpoints; the newest and the best always stay."
    save_only_model: bool = False
    "Leave the optimizer out of checkpoints, which then cannot be resumed."
    resume_from_checkpoint: str | PathLike[str] | bool | None = None
    "A checkpoint's folder; or true for the output folder's newest valid one, if it has any."
    load_best_model_at_end: bool = False
    "Export the best checkpoint's weights instead of the last."
    metric_for_best_model: str | PathLike[str] | None = None
    "The evaluation metric that chooses the best checkpoint; loss if unset."
    greater_is_better: bool | None = None
    "Whether that metric should rise; if unset, under sft only an accuracy should, and otherwise all but a loss."
    max_restarts: int = 0
    "How many times a job that fails in training restarts from its last checkpoint."
    enable_jit_checkpoint: bool = False
    "No effect. SIGTERM always saves a checkpoint."
    restore_callback_states_from_checkpoint: bool = False
    "No effect. There are no callbacks."
    ignore_data_skip: bool = False
    "A resumed run starts at once, but from its place in the data, and not from the start of the epoch."
    save_safetensors: bool = True
    "No effect. Weights are always written as safetensors."
    push_to_hub: bool = False
    "Upload the finished model to the Hub."
    hub_model_id: str | PathLike[str] | None = None
    "The repository to upload to; the output folder's name if unset."
    push_to_hub_model_id: str | PathLike[str] | None = None
    "Another name for hub_model_id."
    push_to_hub_organization: str | PathLike[str] | None = None
    "The repository's owner, if --hub_model_id names none."
    hub_revision: str | PathLike[str] | None = None
    "The branch to upload to."
    hub_model_revision: str | PathLike[str] | None = None
    "Another name for hub_revision."
    hub_private_repo: bool | None = None
    "Make the repository private, if it is new."
    hub_token: str | None = None
    "The token to upload with, in place of HF_TOKEN or the saved one."
    push_to_hub_token: str | None = None
    "Another name for hub_token."
    hub_strategy: Any = "every_save"
    "No effect. Only the finished model is uploaded."
    hub_always_push: bool = False
    "No effect. Only the finished model is uploaded."
    config_file: str | PathLike[str] | None = None
    "A file as `accelerate config` writes it, or one of TRL's presets: fsdp1, fsdp2, zero1, zero2, zero3, multi_gpu or single_gpu. --config and the command line win."
    accelerate_config: str | PathLike[str] | None = None
    "Another name for config_file."
    num_processes: int | None = None
    "The number of ranks on all machines, each a process; if unset, one for each GPU, or 1 per machine."
    nproc_per_node: str | PathLike[str] | None = None
    "torchrun's spelling: the number of ranks on each machine, or gpu or auto for one on each GPU."
    num_gpus: str | PathLike[str] | None = None
    "Another name for nproc_per_node."
    num_cpu_threads_per_process: int | None = None
    "Threads of each rank; its share of the cores if unset."
    device: str = "auto"
    "What to train on; auto takes the GPUs if there are any."
    use_cpu: bool = False
    "The same as --device cpu."
    cpu: bool | None = None
    "Another name for use_cpu."
    no_cuda: bool | None = None
    "Another name for use_cpu."
    ddp_timeout: int = 1800
    "Seconds that a rank waits for the others in one collective."
    module: bool = False
    "SCRIPT is the name of a Python module."
    gpu_ids: list[Any] | str = "all"
    "The GPUs to use, numbered among those that CUDA_VISIBLE_DEVICES leaves."
    num_machines: int = 1
    "The number of machines. Each runs this command, with the same number of ranks."
    nnodes: int | None = None
    "Another name for num_machines."
    machine_rank: int | None = None
    "This machine's number, from 0. With several machines it must be given."
    node_rank: int | None = None
    "Another name for machine_rank."
    main_process_ip: str | PathLike[str] | None = None
    "The address of machine 0; if unset, MASTER_ADDR or Slurm's first node."
    master_addr: str | PathLike[str] | None = None
    "Another name for main_process_ip."
    main_process_port: int | None = None
    "The port of the rendezvous; if unset, MASTER_PORT, one for the Slurm job, or 29500."
    master_port: int | None = None
    "Another name for main_process_port."
    rdzv_endpoint: str | PathLike[str] | None = None
    "torchrun's spelling of those two, as HOST or HOST:PORT. It wins over them."
    save_on_each_node: bool = False
    "No effect. Each rank writes its own part, so --output_dir must be a shared folder."
    mpirun_hostfile: Any = None
    "No effect. Each machine runs the command itself, with its --machine_rank."
    rdzv_backend: Any = "static"
    "No effect. The rendezvous is always at --main_process_ip."
    rdzv_conf: Any = None
    "No effect. The rendezvous is always at --main_process_ip."
    rdzv_id: Any = None
    "No effect. The rendezvous is always at --main_process_ip."
    standalone: bool = False
    "No effect. The rendezvous is always at --main_process_ip."
    local_addr: Any = None
    "No effect. The rendezvous is always at --main_process_ip."
    same_network: bool = False
    "No effect. The rendezvous is always at --main_process_ip."
    ddp_backend: Any = None
    "No effect. GPUs always use NCCL, and CPUs shared memory or MPI."
    mpirun_config: Any = None
    "No effect. GPUs always use NCCL, and CPUs shared memory or MPI."
    mpirun_ccl: Any = None
    "No effect. GPUs always use NCCL, and CPUs shared memory or MPI."
    local_rank: int = -1
    "No effect. A rank learns its number from the environment."
    monitor_interval: float = 0.1
    "No effect. The launcher notices at once when a rank exits."
    enable_cpu_affinity: bool = False
    "No effect. Ranks keep the affinity of the command; use taskset."
    start_method: Any = "spawn"
    "No effect. Each rank is always a new process."
    no_python: bool = False
    "No effect. SCRIPT is only a name."
    compute_environment: Any = "LOCAL_MACHINE"
    "No effect. The job runs on this machine."
    ddp_find_unused_parameters: bool | None = None
    "No effect. It tunes a part of PyTorch that has no counterpart here."
    ddp_bucket_cap_mb: int | None = None
    "No effect. It tunes a part of PyTorch that has no counterpart here."
    ddp_broadcast_buffers: bool | None = None
    "No effect. It tunes a part of PyTorch that has no counterpart here."
    ddp_static_graph: bool | None = None
    "No effect. It tunes a part of PyTorch that has no counterpart here."
    ignore_bias_buffers: bool = False
    "No effect. It tunes a part of PyTorch that has no counterpart here."
    use_fsdp: bool | None = None
    "Shard the model over the ranks, which is the default; false replicates it."
    multi_gpu: bool = False
    "Replicate the model on every rank, as NO_SHARD does."
    distributed_type: str | None = None
    "How accelerate's files say --use_fsdp, --use_deepspeed, --multi_gpu, or one process."
    fsdp_sharding_strategy: str = "FULL_SHARD"
    "What is sharded; the hybrids shard within each machine. The numbers mean the names, in order."
    fsdp_reshard_after_forward: str = "true"
    "FSDP2's spelling of the strategy: true is FULL_SHARD and false is SHARD_GRAD_OP."
    fsdp_version: str = "1"
    "Which flag wins if both are given: --fsdp_sharding_strategy under 1, --fsdp_reshard_after_forward under 2."
    fsdp: list[str] | str | bool | None = None
    "The trainer's spelling of the strategy: bare, or with a strategy in lower case, auto_wrap and offload."
    fsdp_config: dict[str, Any] | str | None = None
    "The fsdp_* flags, in JSON or a file; the prefix is optional."
    fsdp_activation_checkpointing: bool = False
    "True turns --activation_checkpointing on."
    fsdp_auto_wrap_policy: Any = None
    "No effect. The units of sharding are always the blocks, the embedding and the head."
    fsdp_transformer_layer_cls_to_wrap: Any = None
    "No effect. The units of sharding are always the blocks, the embedding and the head."
    fsdp_min_num_params: int = 100000000
    "No effect. The units of sharding are always the blocks, the embedding and the head."
    fsdp_use_orig_params: bool = True
    "No effect. The units of sharding are always the blocks, the embedding and the head."
    fsdp_ignored_modules: Any = None
    "No effect. The units of sharding are always the blocks, the embedding and the head."
    fsdp_backward_prefetch: Any = None
    "No effect. Gathers are always prefetched."
    fsdp_backward_prefetch_policy: Any = None
    "Another name for fsdp_backward_prefetch."
    fsdp_forward_prefetch: bool = False
    "No effect. Gathers are always prefetched."
    fsdp_limit_all_gathers: bool | None = None
    "No effect. Gathers are always prefetched."
    fsdp_cpu_ram_efficient_loading: bool = True
    "No effect. Each rank always reads its own slice of the weights."
    fsdp_sync_module_states: bool = True
    "No effect. Each rank always reads its own slice of the weights."
    fsdp_state_dict_type: Any = None
    "No effect. The final save always writes a whole model."
    fsdp_offload_params: bool = False
    "On GPUs, keep master weights and moments in host memory, and if several share the model, as many frozen weights as it takes to fit."
    fsdp_cpu_offload: bool | None = None
    "Another name for fsdp_offload_params."
    fsdp_activation_checkpointing_offload: bool = False
    "No effect. Activations stay on the device, or are recomputed."
    use_parallelism_config: bool = False
    "No effect. The sizes below are always read."
    parallelism_config: dict[str, Any] | str | None = None
    "The parallelism_config_* flags, in JSON or a file; the prefix is optional."
    parallelism_config_dp_shard_size: int = 1
    "If above 1, the number of data-parallel ranks that shard one replica of the model."
    parallelism_config_dp_replicate_size: int = 1
    "If above 1, the number of replicas. If either of these two is given, all sizes must multiply to the number of ranks."
    parallelism_config_tp_size: int = 1
    "No layer is split. This many ranks count as one device and share its batch, which divides the rows of a step by as much."
    tp_size: int | None = None
    "Another name for parallelism_config_tp_size."
    parallelism_config_cp_size: int = 1
    "No row is split, so a long row must still fit on one rank. This many ranks count as one device and share its batch, which divides the rows of a step by as much."
    parallelism_config_sp_size: int = 1
    "No row is split, so a long row must still fit on one rank. This many ranks count as one device and share its batch, which divides the rows of a step by as much."
    parallelism_config_cp_backend: Any = "torch"
    "No effect. A row is never split across ranks."
    parallelism_config_cp_comm_strategy: Any = "allgather"
    "No effect. A row is never split across ranks."
    parallelism_config_sp_backend: Any = "deepspeed"
    "No effect. A row is never split across ranks."
    parallelism_config_sp_seq_length: Any = None
    "No effect. A row is never split across ranks."
    parallelism_config_sp_seq_length_is_variable: bool = True
    "No effect. A row is never split across ranks."
    parallelism_config_sp_attn_implementation: Any = "sdpa"
    "No effect. A row is never split across ranks."
    use_deepspeed: bool = False
    "Shard as --zero_stage says."
    deepspeed: str | PathLike[str] | None = None
    "DeepSpeed's configuration, in JSON or a file. It implies --use_deepspeed."
    deepspeed_config_file: str | PathLike[str] | None = None
    "accelerate's spelling of that file, which needs --use_deepspeed."
    deepspeed_config: dict[str, Any] | str | None = None
    "How accelerate's files hold the flags of this section. A path means --deepspeed."
    zero_stage: str | None = None
    "0 is NO_SHARD, 3 is FULL_SHARD, and the rest, or none, SHARD_GRAD_OP."
    offload_optimizer_device: str | None = None
    "cpu is --fsdp_offload_params, and so is nvme: nothing is offloaded to disk."
    offload_param_device: str | None = None
    "cpu is --fsdp_offload_params, and so is nvme: nothing is offloaded to disk."
    gradient_clipping: float | None = None
    "--max_grad_norm, where that is not given."
    zero3_init_flag: bool | None = None
    "No effect. Each rank always reads its own slice of the weights."
    zero3_save_16bit_model: bool | None = None
    "No effect. The final save always writes a whole model, of the type in --dtype."
    seq_parallel_communication_data_type: Any = None
    "No effect. A row is never split across ranks."
    offload_optimizer_nvme_path: Any = None
    "No effect. Nothing is offloaded to disk."
    offload_param_nvme_path: Any = None
    "No effect. Nothing is offloaded to disk."
    deepspeed_moe_layer_cls_names: Any = None
    "No effect. Experts are found by the model's family, and sharded like any other weights."
    deepspeed_multinode_launcher: Any = None
    "No effect. Each machine runs the command itself, with its --machine_rank."
    deepspeed_hostfile: Any = None
    "No effect. Each machine runs the command itself, with its --machine_rank."
    deepspeed_exclusion_filter: Any = None
    "No effect. Each machine runs the command itself, with its --machine_rank."
    deepspeed_inclusion_filter: Any = None
    "No effect. Each machine runs the command itself, with its --machine_rank."
    adafactor: bool = False
    "Refused. The optimizer is AdamW; --optim adamw_8bit needs less memory."
    split_batches: bool = False
    "Refused. Divide --per_device_train_batch_size by the number of ranks instead, which gives the same steps."
    dispatch_batches: bool | None = None
    "No effect. Ranks read their rows straight from the tokenized file."
    sharded_ddp: Any = None
    "No effect. Several ranks are sharded unless another flag says not to."
    fp16_opt_level: Any = "O1"
    "No effect. It tunes fp16, whose place bf16 takes."
    half_precision_backend: Any = "auto"
    "No effect. It tunes fp16, whose place bf16 takes."
    fp16_backend: Any = None
    "Another name for half_precision_backend."
    use_mps_device: bool = False
    "No effect. --device chooses what trains."
    use_xpu: bool = False
    "No effect. --device chooses what trains."
    ipex: bool = False
    "No effect. shardtune has its own fused kernels, and compiles nothing."
    use_ipex: bool | None = None
    "Another name for ipex."
    jit_mode_eval: bool = False
    "No effect. shardtune has its own fused kernels, and compiles nothing."
    torchdynamo: Any = None
    "No effect. shardtune has its own fused kernels, and compiles nothing."
    use_legacy_prediction_loop: bool = False
    "No effect. Evaluation keeps sums, not predictions."
    include_inputs_for_metrics: bool = False
    "No effect. Evaluation keeps sums, not predictions."
    past_index: int = -1
    "No effect. No family here carries a memory from one step to the next."
    ray_scope: Any = "last"
    "No effect. It matters only in a search with Ray."
    use_flash_attention_2: bool = False
    "No effect. Attention is always exact and tiled."
    use_flash_attn: bool | None = None
    "Another name for use_flash_attention_2."
    tokenizer_name_or_path: Any = None
    "No effect. The tokenizer is always the model's own, so this must be the same as --model_name_or_path."
    dataset_mixture: Any = None
    "No effect. As in TRL's script, only --dataset_name or a datasets: list names the data."
    dataset_mixer: Any = None
    "Another name for dataset_mixture."
    dataset_splits: Any = None
    "No effect. As in TRL's script, only --dataset_name or a datasets: list names the data."
    use_kernels: bool = False
    "No effect. shardtune has its own fused kernels, and compiles nothing."
    experts_implementation: Any = None
    "No effect. shardtune has its own fused kernels, and compiles nothing."
    device_map: Any = None
    "No effect. Each rank reads its own slice of the weights onto its own device."
    low_cpu_mem_usage: bool | None = None
    "No effect. Each rank reads its own slice of the weights onto its own device."
    cache_dir: Any = None
    "No effect. Downloads go where the variable HF_HOME says."
    overwrite_cache: bool = False
    "No effect. Rows are tokenized again whenever anything that shapes them changes."
    lora_task_type: Any = "CAUSAL_LM"
    "Refused. Only causal language models can be trained."
    use_megatron_lm: bool = False
    "Refused. Megatron-LM is not used; shard with --use_fsdp."
    megatron_lm_config: Any = None
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_tp_degree: int = 1
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_use_custom_fsdp: bool = False
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_no_load_optim: bool = False
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_eod_mask_loss: bool = False
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_overlap_cpu_optimizer_d2h_h2d: bool = False
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_no_save_optim: bool = False
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_optimizer_cpu_offload: bool = False
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_use_precision_aware_optimizer: bool = False
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_decoder_last_pipeline_num_layers: int | None = None
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_pp_degree: int = 1
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_num_micro_batches: int | None = None
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_sequence_parallelism: Any = None
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_recompute_activations: Any = None
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_use_distributed_optimizer: Any = None
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_gradient_clipping: float = 1.0
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_recompute_granularity: Any = None
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_recompute_method: Any = None
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_recompute_num_layers: int | None = None
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_attention_backend: Any = None
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_expert_model_parallel_size: int | None = None
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_context_parallel_size: int | None = None
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_attention_dropout: float | None = None
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_hidden_dropout: float | None = None
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_attention_softmax_in_fp32: Any = None
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_expert_tensor_parallel_size: int | None = None
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_calculate_per_token_loss: Any = None
    "No effect. It matters only under --use_megatron_lm."
    megatron_lm_use_rotary_position_embeddings: Any = None
    "No effect. It matters only under --use_megatron_lm."
    fp8_config: Any = None
    "No effect. It matters only under --mixed_precision fp8, which is refused."
    fp8_backend: Any = None
    "No effect. It matters only under --mixed_precision fp8, which is refused."
    fp8_use_autocast_during_eval: bool = False
    "No effect. It matters only under --mixed_precision fp8, which is refused."
    fp8_margin: int = 0
    "No effect. It matters only under --mixed_precision fp8, which is refused."
    fp8_interval: int = 1
    "No effect. It matters only under --mixed_precision fp8, which is refused."
    fp8_format: Any = "HYBRID"
    "No effect. It matters only under --mixed_precision fp8, which is refused."
    fp8_amax_history_len: int = 1024
    "No effect. It matters only under --mixed_precision fp8, which is refused."
    fp8_amax_compute_algo: Any = "most_recent"
    "No effect. It matters only under --mixed_precision fp8, which is refused."
    fp8_override_linear_precision: Any = "False,False,False"
    "No effect. It matters only under --mixed_precision fp8, which is refused."
    fp8_enable_fsdp_float8_all_gather: bool = True
    "No effect. It matters only under --mixed_precision fp8, which is refused."
    fp8_opt_level: Any = None
    "No effect. It matters only under --mixed_precision fp8, which is refused."
    fp8_pad_inner_dim: bool = True
    "No effect. It matters only under --mixed_precision fp8, which is refused."
    tpu: bool = False
    "Refused. TPUs and XLA are not supported; leave it out."
    fsdp_xla: bool = False
    "Refused. TPUs and XLA are not supported; leave it out."
    tpu_cluster: bool = False
    "No effect. It matters only on a TPU."
    tpu_use_cluster: bool | None = None
    "Another name for tpu_cluster."
    no_tpu_cluster: bool = False
    "No effect. It matters only on a TPU."
    tpu_use_sudo: bool = False
    "No effect. It matters only on a TPU."
    tpu_name: Any = None
    "No effect. It matters only on a TPU."
    tpu_zone: Any = None
    "No effect. It matters only on a TPU."
    vm: Any = None
    "No effect. It matters only on a TPU."
    tpu_vm: Any = None
    "Another name for vm."
    env: Any = None
    "No effect. It matters only on a TPU."
    tpu_env: Any = None
    "Another name for env."
    tpu_num_cores: int | None = None
    "No effect. It matters only on a TPU."
    tpu_metrics_debug: bool = False
    "No effect. It matters only on a TPU."
    command_file: Any = None
    "No effect. It matters only on a TPU."
    commands: Any = None
    "No effect. It matters only on a TPU."
    main_training_function: Any = "main"
    "No effect. It matters only on a TPU."
    downcast_bf16: bool = False
    "No effect. It matters only on a TPU."
    fsdp_xla_fsdp_v2: bool = False
    "No effect. It matters only on a TPU."
    fsdp_xla_fsdp_grad_ckpt: bool = False
    "No effect. It matters only on a TPU."
    fsdp_xla_fsdp_settings: Any = None
    "No effect. It matters only on a TPU."
    mp_parameters: Any = None
    "No effect. It matters only for SageMaker jobs, which are not started from here."
    aws_access_key_id: Any = None
    "No effect. It matters only for SageMaker jobs, which are not started from here."
    aws_secret_access_key: Any = None
    "No effect. It matters only for SageMaker jobs, which are not started from here."


@dataclass(repr=False, eq=False)
class SFTConfig(CommonConfig):
    """The flags of `shardtune sft`."""

    dataset_text_field: str | PathLike[str] = "text"
    "The field that holds a row's text."
    prompt_template: str | PathLike[str] | None = None
    "Jinja over a row's fields that makes the user's turn, such as '{{ question }}'."
    completion_template: str | PathLike[str] | None = None
    "Jinja over a row's fields that makes the reply, such as '{{ answer }}'."
    truncation_mode: str = "keep_start"
    "Which end of a long row is kept."
    packing: bool = False
    "Join short rows into rows of --max_length."
    packing_strategy: str = "bfd"
    "How rows are joined."
    eval_packing: bool | None = None
    "Pack the evaluation rows; follows --packing if unset."
    completion_only_loss: bool | None = None
    "Train on completions only; on if unset and rows have a prompt and a completion."
    assistant_only_loss: bool = False
    "Train on the assistant's turns only."
    shuffle_dataset: bool = False
    "Shuffle the rows once, before packing."
    train_sampling_strategy: str = "random"
    "The order of the rows in an epoch. batch_rebalance is random under the seed 42, as in TRL, and group_by_length is as --group_by_length."
    num_of_sequences: int | None = None
    "No effect. Ranks read their rows straight from the tokenized file."
    chars_per_token: float | None = None
    "No effect. Ranks read their rows straight from the tokenized file."
    dataset_kwargs: dict[str, Any] | str | None = None
    "As in TRL, only its key skip_prepare_dataset has an effect."
    skip_prepare_dataset: bool = False
    "Take rows of input_ids as they are: do not truncate, pack or shuffle them first."
    learning_rate: float = 0.00002
    "The peak learning rate."
    loss_type: str = "nll"
    "Cross-entropy under either of its names, or dft, which weights each target's by its probability."
    label_smoothing_factor: float = 0.0
    "The share of each target's probability that is spread over the whole vocabulary."


@dataclass(repr=False, eq=False)
class DPOConfig(CommonConfig):
    """The flags of `shardtune dpo`."""

    truncation_mode: str = "keep_start"
    "Which end of a long row is kept."
    train_sampling_strategy: str = "random"
    "The order of the rows in an epoch. batch_rebalance is random under the seed 42, as in TRL, and group_by_length is as --group_by_length."
    learning_rate: float = 1e-6
    "The peak learning rate."
    loss_type: list[str] | str = "sigmoid"
    "The losses, which are summed with --loss_weights."
    label_smoothing_factor: float = 0.0
    "No effect. As in TRL, it smooths no preference loss. DPO's own flag is --label_smoothing."
    beta: float = 0.1
    "How strongly the model is held to the reference. Under the ipo loss it is tau."
    loss_weights: list[float] | None = None
    "The weight of each --loss_type; 1 if unset."
    label_smoothing: float = 0.0
    "The probability that a preference is flipped, for robust, udpo, exo_pair, aot and aot_unpaired."
    f_divergence_type: str = "reverse_kl"
    "The divergence from the reference that is penalised (f-DPO)."
    f_alpha_divergence_coef: float = 0.5
    "The alpha of alpha_divergence: 0 is forward_kl, and 1 is reverse_kl."
    ld_alpha: float | None = None
    "The weight, from 0 to 1, of the tokens by which one answer is longer than the other (LD-DPO); 1 if unset."
    use_weighting: bool = False
    "Weight each pair by how likely the model is to produce it (WPO)."
    discopop_tau: float = 0.05
    "The temperature of the discopop loss."
    disable_dropout: bool = True
    "Turn off the dropout of the model and of its adapter."
    precompute_ref_log_probs: bool = False
    "No effect. The reference's log-probabilities are always computed before training, in the steps' own micro-batches."
    precompute_ref_batch_size: int | None = None
    "No effect. The reference's log-probabilities are always computed before training, in the steps' own micro-batches."
    sync_ref_model: bool = False
    "Refused. There is no second model to update. To move the reference, start another run from this one's result."
    ref_model_mixup_alpha: float = 0.6
    "No effect. It matters only under --sync_ref_model, which is refused."
    ref_model_sync_steps: int = 512
    "No effect. It matters only under --sync_ref_model, which is refused."
    max_prompt_length: int | None = None
    "Of a longer prompt, only the last so many tokens are kept. --max_length applies afterwards."
    max_completion_length: int | None = None
    "Of a longer answer, only the first so many tokens are kept."
    max_target_length: int | None = None
    "Another name for max_completion_length."
    rpo_alpha: float | None = None
    "Adds the sft loss on the chosen answers, with this weight (RPO)."
    sanity_check: bool = False
    "Take only the first 50 rows of each split."
    generate_during_eval: bool = False
    "No effect. Samples are generated only from --sample_prompts."
    reference_free: bool | None = None
    "Refused. Today's TRL has no such loss either; leave it out to train against the starting model."
    force_use_ref_model: bool = False
    "No effect. The reference is always the model that the run starts from."
    ref_model_init_kwargs: Any = None
    "No effect. The reference is the model that the run starts from, so a key that would make it another is refused."
    model_adapter_name: Any = None
    "No effect. A run has one adapter, which needs no name."
    ref_adapter_name: Any = None
    "Refused. Give the adapter as --adapter_name_or_path: it trains further, and its first weights are the reference."
    tools: Any = None
    "Refused. Put the tools in a field of each row, named tools."
    is_encoder_decoder: bool | None = None
    "Refused. Only causal language models can be trained."
    label_pad_token_id: int | None = None
    "No effect. No padding is ever computed."
    padding_value: int | None = None
    "No effect. No padding is ever computed."
    use_logits_to_keep: bool = False
    "No effect. Logits are only ever computed for the answers' tokens."
    use_num_logits_to_keep: bool | None = None
    "Another name for use_logits_to_keep."
    use_liger_loss: bool = False
    "No effect. shardtune has its own fused kernels, and compiles nothing."
    base_model_attribute_name: Any = None
    "No effect. shardtune has its own fused kernels, and compiles nothing."


@dataclass(repr=False, eq=False)
class KTOConfig(CommonConfig):
    """The flags of `shardtune kto`."""

    truncation_mode: Any = None
    "No effect. --max_prompt_length keeps a prompt's end, so keep_start is refused beside it. --max_length keeps a row's start."
    train_sampling_strategy: str = "sequential"
    "The order of the rows in an epoch. batch_rebalance is random under the seed 42, as in TRL, and group_by_length is as --group_by_length."
    learning_rate: float = 1e-6
    "The peak learning rate."
    loss_type: str = "kto"
    "KTO's loss, or APO-zero's for unpaired answers, which has no KL term."
    label_smoothing_factor: float = 0.0
    "No effect. As in TRL, it smooths no preference loss. DPO's own flag is --label_smoothing."
    beta: float = 0.1
    "How strongly the model is held to the reference. Under the ipo loss it is tau."
    desirable_weight: float = 1.0
    "The weight of a desirable answer's loss."
    undesirable_weight: float = 1.0
    "The weight of an undesirable answer's loss."
    disable_dropout: bool = True
    "Turn off the dropout of the model and of its adapter."
    precompute_ref_log_probs: bool = False
    "No effect. The reference's log-probabilities are always computed before training, in the steps' own micro-batches."
    precompute_ref_batch_size: int | None = None
    "No effect. The reference's log-probabilities are always computed before training, in the steps' own micro-batches."
    sync_ref_model: bool = False
    "Refused. There is no second model to update. To move the reference, start another run from this one's result."
    ref_model_mixup_alpha: float = 0.6
    "No effect. It matters only under --sync_ref_model, which is refused."
    ref_model_sync_steps: int = 512
    "No effect. It matters only under --sync_ref_model, which is refused."
    max_prompt_length: int | None = None
    "Of a longer prompt, only the last so many tokens are kept. --max_length applies afterwards."
    max_completion_length: int | None = None
    "Of a longer answer, only the first so many tokens are kept."
    max_target_length: int | None = None
    "Another name for max_completion_length."
    sanity_check: bool = False
    "Take only the first 50 rows of each split."
    generate_during_eval: bool = False
    "No effect. Samples are generated only from --sample_prompts."
    ref_model_init_kwargs: Any = None
    "No effect. The reference is the model that the run starts from, so a key that would make it another is refused."
    model_adapter_name: Any = None
    "No effect. A run has one adapter, which needs no name."
    ref_adapter_name: Any = None
    "Refused. Give the adapter as --adapter_name_or_path: it trains further, and its first weights are the reference."
    is_encoder_decoder: bool | None = None
    "Refused. Only causal language models can be trained."
    label_pad_token_id: int | None = None
    "No effect. No padding is ever computed."
    padding_value: int | None = None
    "No effect. No padding is ever computed."
    use_liger_loss: bool = False
    "No effect. shardtune has its own fused kernels, and compiles nothing."
    base_model_attribute_name: Any = None
    "No effect. shardtune has its own fused kernels, and compiles nothing."
    prompt_sample_size: int | None = None
    "No effect. It mattered only under --loss_type bco, which is refused."
    min_density_ratio: float | None = None
    "No effect. It mattered only under --loss_type bco, which is refused."
    max_density_ratio: float | None = None
    "No effect. It mattered only under --loss_type bco, which is refused."


ALIASES = {
    "model_name": "model_name_or_path",
    "torch_dtype": "dtype",
    "dataset_id_or_path": "dataset_name",
    "dataset_config_name": "dataset_config",
    "dataset_configs": "dataset_config",
    "dataset_train_name": "dataset_train_split",
    "dataset_test_name": "dataset_test_split",
    "streaming": "dataset_streaming",
    "max_seq_length": "max_length",
    "seq_length": "max_length",
    "preprocessing_num_workers": "dataset_num_proc",
    "batch_size": "per_device_train_batch_size",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "peft_lora_r": "lora_r",
    "peft_lora_alpha": "lora_alpha",
    "target_modules": "lora_target_modules",
    "bnb_4bit_use_double_quant": "use_bnb_nested_quant",
    "use_nested_quant": "use_bnb_nested_quant",
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
    "use_reentrant": "gradient_checkpointing_use_reentrant",
    "use_liger": "use_liger_kernel",
    "evaluation_strategy": "eval_strategy",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "log_with": "report_to",
    "wandb_run_name": "run_name",
    "trackio_project": "project",
    "push_to_hub_model_id": "hub_model_id",
    "hub_model_revision": "hub_revision",
    "push_to_hub_token": "hub_token",
    "accelerate_config": "config_file",
    "num_gpus": "nproc_per_node",
    "cpu": "use_cpu",
    "no_cuda": "use_cpu",
    "nnodes": "num_machines",
    "node_rank": "machine_rank",
    "master_addr": "main_process_ip",
    "master_port": "main_process_port",
    "fsdp_backward_prefetch_policy": "fsdp_backward_prefetch",
    "fsdp_cpu_offload": "fsdp_offload_params",
    "tp_size": "parallelism_config_tp_size",
    "fp16_backend": "half_precision_backend",
    "use_ipex": "ipex",
    "max_target_length": "max_completion_length",
    "use_num_logits_to_keep": "use_logits_to_keep",
    "use_flash_attn": "use_flash_attention_2",
    "dataset_mixer": "dataset_mixture",
    "tpu_use_cluster": "tpu_cluster",
    "tpu_vm": "vm",
    "tpu_env": "env",
}
MAY_HOLD_SECRET = {
    "use_auth_token",
    "model_init_kwargs",
    "hub_token",
    "deepspeed",
    "deepspeed_config_file",
    "ref_model_init_kwargs",
    "env",
    "commands",
    "aws_access_key_id",
    "aws_secret_access_key",
}
ONLY_IN_A_FILE = {
    "datasets",
}
NONE_IS_NO_LIMIT = {
    "max_length",
    "max_prompt_length",
    "max_completion_length",
}
