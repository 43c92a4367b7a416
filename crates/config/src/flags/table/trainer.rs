//! The flags of TRL's script, and ours that belong with them.

use crate::LrSchedule;

use super::Kind::{Bool, Choice, Fraction, Limit, List, Mappings, Number, Object, Secret, Size, Steps, Text};
use super::{COUNT, Flag, INTEGER, Kind, POSITIVE, Section, accepted, honoured, refused};

pub(super) const SECTIONS: &[Section] = &[
    Section { title: "Model", flags: MODEL },
    Section { title: "Data", flags: DATA },
    Section { title: "Training", flags: TRAINING },
    Section { title: "LoRA", flags: LORA },
    Section { title: "Precision and memory", flags: PRECISION },
    Section { title: "Evaluation", flags: EVALUATION },
    Section { title: "Logging", flags: LOGGING },
    Section { title: "Output", flags: OUTPUT },
];

const CADENCE: Kind = Choice(&["no", "steps", "epoch"]);

#[rustfmt::skip]
const MODEL: &[Flag] = &[
    honoured("model_name_or_path", Text, "", "The model to start from: a folder, or a name on the Hub.")
        .also(&["model_name"]),
    honoured("model_revision", Text, "", "The branch, tag or commit of a model on the Hub."),
    honoured("dtype", Choice(&["float32", "bfloat16", "float16", "auto"]), "float32",
        "The type of the exported weights; auto keeps the starting model's. Master weights are always fp32.")
        .also(&["torch_dtype"]),
    accepted("attn_implementation", Text, "", "Attention is always exact and tiled."),
    accepted("trust_remote_code", Bool, "false", "A model's code is never run; an unknown family is an error."),
    accepted("use_auth_token", Bool, "", "The token of HF_TOKEN or `hf auth login` is always used."),
    refused("model_init_kwargs", Object, "",
        "Use --model_revision and --dtype, or edit config.json in a copy of the model."),
    refused("use_cache", Bool, "false", "Set use_cache in the exported config.json instead."),
    refused("pad_token", Text, "", "Leave it out: nothing is padded. To export one, set it in tokenizer_config.json."),
    refused("router_aux_loss_coef", Number, "", "Mixtures of experts are not supported."),
];

const NO_PADDING: &str = "No padding is ever computed.";
const NO_LOADER: &str = "Ranks read their rows straight from the tokenised file.";

#[rustfmt::skip]
const DATA: &[Flag] = &[
    honoured("dataset_name", Text, "", "The data: a file, a folder, or a name on the Hub."),
    honoured("dataset_config", Text, "", "The data set's configuration.").also(&["dataset_config_name"]),
    honoured("dataset_train_split", Text, "train", "The split to train on.").also(&["dataset_train_name"]),
    honoured("dataset_test_split", Text, "test", "The split to evaluate on.").also(&["dataset_test_name"]),
    honoured("data_files", List, "", "Patterns that choose the training files in a folder or a Hub data set."),
    honoured("eval_dataset_name", Text, "",
        "Evaluation data of its own: a file, a folder, or a name on the Hub. It implies evaluation after each epoch."),
    honoured("dataset_streaming", Bool, "false",
        "With --max_steps, take the rows in order and fetch only the files that the run needs.")
        .also(&["streaming"]),
    honoured("datasets", Mappings, "", "A mixture of data sets, listed in a --config file."),
    honoured("test_split_size", Number, "", "The share of the rows, or their number, held out for evaluation."),
    honoured("dataset_text_field", Text, "text", "The field that holds a row's text."),
    honoured("prompt_template", Text, "", "Jinja over a row's fields that makes the user's turn, such as '{{ question }}'."),
    honoured("completion_template", Text, "", "Jinja over a row's fields that makes the reply, such as '{{ answer }}'."),
    honoured("allow_lost_content", Bool, "false",
        "Train chats of which the chat template leaves out a text, a call or a tool, as TRL does."),
    honoured("max_length", Limit, "1024", "Longer rows are cut to this many tokens; None cuts nothing.")
        .also(&["max_seq_length", "seq_length"]),
    honoured("truncation_mode", Choice(&["keep_start", "keep_end"]), "keep_start",
        "Which end of a long row is kept."),
    honoured("packing", Bool, "false", "Join short rows into rows of --max_length."),
    honoured("packing_strategy", Choice(&["bfd", "bfd_split", "wrapped"]), "bfd", "How rows are joined."),
    honoured("eval_packing", Bool, "", "Pack the evaluation rows; follows --packing if unset."),
    honoured("completion_only_loss", Bool, "",
        "Train on completions only; on if unset and rows have a prompt and a completion."),
    honoured("assistant_only_loss", Bool, "false", "Train on the assistant's turns only."),
    honoured("chat_template_path", Text, "", "A Jinja file, or a model whose chat template is borrowed."),
    honoured("eos_token", Text, "", "The token that ends a row, in place of the tokenizer's."),
    honoured("additional_special_tokens", List, "", "Special tokens to add to the vocabulary."),
    honoured("shuffle_dataset", Bool, "false", "Shuffle the rows once, before packing."),
    honoured("train_sampling_strategy", Choice(&["random", "sequential"]), "random",
        "The order in which an epoch walks the rows.")
        .otherwise("Nothing is padded, so grouping by length would gain nothing."),
    honoured("data_seed", COUNT, "", "The seed of the order of rows; follows --seed if unset."),
    honoured("dataloader_drop_last", Bool, "false", "Drop the rows that do not fill an epoch's last batches."),
    honoured("dataset_num_proc", POSITIVE, "", "Threads that tokenise; every core if unset."),
    accepted("padding_free", Bool, "false", NO_PADDING),
    accepted("pad_to_multiple_of", Text, "auto", NO_PADDING),
    accepted("length_column_name", Text, "length", NO_PADDING),
    accepted("dataloader_num_workers", COUNT, "0", NO_LOADER),
    accepted("dataloader_pin_memory", Bool, "true", NO_LOADER),
    accepted("dataloader_persistent_workers", Bool, "false", NO_LOADER),
    accepted("dataloader_prefetch_factor", COUNT, "", NO_LOADER),
    accepted("dataloader_multiprocessing_context", Text, "", NO_LOADER),
    accepted("dataloader_in_order", Bool, "true", NO_LOADER),
    accepted("dataset_batch_size", POSITIVE, "", NO_LOADER),
    accepted("num_of_sequences", POSITIVE, "", NO_LOADER),
    accepted("chars_per_token", Number, "", NO_LOADER),
    accepted("remove_unused_columns", Bool, "true", "The plan lists the fields of a row that are not read."),
    refused("group_by_length", Bool, "false", "Leave it out: nothing is padded, so it would gain nothing."),
    refused("dataset_kwargs", Object, "", "Leave it out: rows with an input_ids field are used as they are."),
    refused("label_names", List, "", "Leave it out: ready labels are read from the field named labels."),
];

const ONLY_ADAMW: &str = "The optimizer is AdamW, with fp32 moments; use --optim adamw_torch.";
const PLAIN_LOSS: &str = "Leave it out: the loss is plain cross-entropy over the step's targets.";

#[rustfmt::skip]
const TRAINING: &[Flag] = &[
    honoured("per_device_train_batch_size", POSITIVE, "8", "Rows of a step, for each rank and accumulation.")
        .also(&["batch_size"]),
    honoured("gradient_accumulation_steps", POSITIVE, "1", "Batches that make one step."),
    honoured("num_train_epochs", Number, "3", "Passes over the data."),
    honoured("max_steps", INTEGER, "-1", "If positive, the number of steps, in place of --num_train_epochs."),
    honoured("learning_rate", Number, "2e-5", "The peak learning rate."),
    honoured("lr_scheduler_type", Choice(LrSchedule::NAMES), "linear", "How the rate changes over the run."),
    honoured("lr_scheduler_kwargs", Object, "", "The schedule's arguments, under transformers' names."),
    honoured("warmup_steps", Steps, "0", "Steps of warm-up; below 1, a share of the run."),
    honoured("warmup_ratio", Number, "0", "Warm-up as a share of the run, if --warmup_steps is 0."),
    honoured("optim", Choice(&["adamw_torch_fused", "adamw_torch"]), "adamw_torch_fused",
        "The optimizer. Both names mean the same AdamW.").otherwise(ONLY_ADAMW),
    honoured("adam_beta1", Fraction, "0.9", "The decay of AdamW's first moment."),
    honoured("adam_beta2", Fraction, "0.999", "The decay of AdamW's second moment."),
    honoured("adam_epsilon", Number, "1e-8", "AdamW's epsilon."),
    honoured("weight_decay", Number, "0", "The decay of everything but biases and norm weights."),
    honoured("max_grad_norm", Number, "1", "The limit of the gradient's global norm; 0 turns clipping off."),
    honoured("seed", COUNT, "42", "The seed of dropout, of a new adapter and of the order of rows."),
    accepted("loss_type", Choice(&["nll", "chunked_nll"]), "nll", "The loss is always computed in chunks.")
        .otherwise(PLAIN_LOSS),
    accepted("do_train", Bool, "", "The command always trains.")
        .never_false("There is no evaluation without training; leave it out to train, or run `shardtune plan` to check a job."),
    accepted("full_determinism", Bool, "false", "On the CPU the same command always gives the same bits."),
    refused("optim_args", Text, "", ONLY_ADAMW),
    refused("optim_target_modules", Text, "", ONLY_ADAMW),
    refused("label_smoothing_factor", Number, "0", PLAIN_LOSS),
    refused("average_tokens_across_devices", Bool, "true", PLAIN_LOSS),
    refused("neftune_noise_alpha", Number, "", "NEFTune is not supported; leave it out."),
    refused("accelerator_config", Object, "", "Set the batch with --per_device_train_batch_size instead."),
];

#[rustfmt::skip]
const LORA: &[Flag] = &[
    honoured("use_peft", Bool, "false", "Freeze the model and train a LoRA adapter."),
    honoured("adapter_name_or_path", Text, "",
        "An adapter to go on training, with its own settings: a folder, or a name on the Hub. It implies --use_peft."),
    honoured("lora_r", POSITIVE, "16", "The rank of each adapter.").also(&["peft_lora_r"]),
    honoured("lora_alpha", Number, "32", "An adapter's output is multiplied by this over the rank.").also(&["peft_lora_alpha"]),
    honoured("lora_dropout", Fraction, "0.05", "Dropout on each adapter's input."),
    honoured("lora_target_modules", List, "",
        "The layers to adapt: names, one regular expression, or all-linear; the queries and values if unset.")
        .also(&["target_modules"]),
    honoured("lora_modules_to_save", List, "", "Modules that train whole, and are saved with the adapter."),
    honoured("lora_trainable_token_indices", List, "auto",
        "Tokens whose rows of the embedding and the head train too: auto for those that the model cannot tell apart, none, or ids."),
    honoured("use_rslora", Bool, "false", "Divide --lora_alpha by the square root of the rank instead."),
];

const USE_BF16: &str = "Use bf16, which needs no loss scaling: --bf16 true, or --mixed_precision bf16.";
const OWN_KERNELS: &str = "shardtune has its own fused kernels, and compiles nothing.";

#[rustfmt::skip]
const PRECISION: &[Flag] = &[
    honoured("bf16", Bool, "true", "Compute in bf16 over fp32 master weights; false computes in fp32."),
    honoured("mixed_precision", Choice(&["no", "bf16"]), "",
        "bf16 turns --bf16 on. As in TRL, no does not turn it off.").otherwise(USE_BF16),
    honoured("activation_checkpointing", Bool, "",
        "Recompute each block's activations in the backward pass, to save memory; as few as must be if unset.")
        .also(&["gradient_checkpointing"]),
    honoured("micro_batch_tokens", POSITIVE, "",
        "The most tokens that a rank computes at once. It changes memory and speed, not the step."),
    honoured("max_memory", Size, "",
        "Plan for no more memory than this, such as 16GB: in all on a machine's CPU, or on each GPU."),
    honoured("tf32", Bool, "", "On GPUs, round the operands of fp32 products to TF32."),
    accepted("activation_checkpointing_kwargs", Object, "", "Recomputation gives the same numbers either way.")
        .also(&["gradient_checkpointing_kwargs"]),
    accepted("gradient_checkpointing_use_reentrant", Bool, "false", "Recomputation gives the same numbers either way."),
    accepted("activation_offloading", Bool, "false", "Activations stay on the device, or are recomputed."),
    accepted("auto_find_batch_size", Bool, "false", "A step is cut into micro-batches, whatever its size."),
    accepted("torch_empty_cache_steps", POSITIVE, "", "There is no PyTorch cache to empty."),
    accepted("torch_compile", Bool, "false", OWN_KERNELS),
    accepted("torch_compile_backend", Text, "", OWN_KERNELS),
    accepted("torch_compile_mode", Text, "", OWN_KERNELS),
    accepted("use_liger_kernel", Bool, "false", OWN_KERNELS).also(&["use_liger"]),
    accepted("liger_kernel_config", Object, "", OWN_KERNELS),
    accepted("dynamo_config", Kind::Group("dynamo_"), "", OWN_KERNELS),
    accepted("dynamo_backend", Text, "", OWN_KERNELS),
    accepted("dynamo_mode", Text, "default", OWN_KERNELS),
    accepted("dynamo_use_fullgraph", Kind::Switch, "false", OWN_KERNELS),
    accepted("dynamo_use_dynamic", Kind::Switch, "false", OWN_KERNELS),
    accepted("dynamo_use_regional_compilation", Kind::Switch, "false", OWN_KERNELS),
    accepted("ipex_config", Object, "", OWN_KERNELS),
    refused("fp16", Bool, "false", USE_BF16),
    refused("fp16_full_eval", Bool, "false", USE_BF16),
    refused("bf16_full_eval", Bool, "false", "Leave it out: evaluation computes as training does."),
];

const NO_PREDICTIONS: &str = "Evaluation keeps sums, not predictions.";

#[rustfmt::skip]
const EVALUATION: &[Flag] = &[
    honoured("eval_strategy", CADENCE, "no", "When to evaluate.").also(&["evaluation_strategy"]),
    honoured("eval_steps", Steps, "", "Steps between evaluations; follows --logging_steps if unset."),
    honoured("eval_on_start", Bool, "false", "Evaluate before the first step too."),
    honoured("eval_delay", Number, "0", "Steps or epochs to wait before evaluations begin."),
    honoured("per_device_eval_batch_size", POSITIVE, "8", "Sets what eval_steps_per_second counts; evaluation itself runs in micro-batches that fit."),
    accepted("do_eval", Bool, "false", "As in TRL's script, it turns evaluation neither on nor off; --eval_strategy does."),
    accepted("do_predict", Bool, "false", "As in TRL's script, nothing is predicted; `shardtune generate` runs a model."),
    accepted("prediction_loss_only", Bool, "false", NO_PREDICTIONS),
    accepted("eval_accumulation_steps", COUNT, "", NO_PREDICTIONS),
    accepted("eval_do_concat_batches", Bool, "true", NO_PREDICTIONS),
    accepted("eval_use_gather_object", Bool, "false", NO_PREDICTIONS),
    accepted("include_for_metrics", List, "", NO_PREDICTIONS),
    accepted("batch_eval_metrics", Bool, "false", NO_PREDICTIONS),
];

const ONE_LOG: &str = "The job has one log, which holds everything.";
const TRACKIO: &str = "Trackio's logs stay on this machine, and `trackio sync` sends them to a Space.";

#[rustfmt::skip]
const LOGGING: &[Flag] = &[
    honoured("report_to", List, "none", "Where to report: wandb, tensorboard, trackio, all (the first two) or none.")
        .also(&["log_with"])
        .among(report::SinkConfig::NAMES),
    honoured("run_name", Text, "", "The run's name in reports."),
    honoured("project", Text, "huggingface", "Trackio's project. W&B's is the variable WANDB_PROJECT.")
        .also(&["trackio_project"]),
    honoured("logging_strategy", CADENCE, "steps", "When to log."),
    honoured("logging_steps", Steps, "10", "Steps between logs; below 1, a share of the run."),
    honoured("logging_first_step", Bool, "false", "Log the first step too."),
    honoured("disable_tqdm", Bool, "false", "Print plain lines in place of a progress bar."),
    honoured("profile", Bool, "false", "Measure where the time of a step goes."),
    accepted("logging_dir", Text, "", "TensorBoard's files go under --output_dir."),
    accepted("logging_nan_inf_filter", Bool, "true", "A step that is not finite is skipped, and the run says so."),
    accepted("include_num_input_tokens_seen", Kind::Words, "no", "num_tokens is always logged."),
    accepted("include_tokens_per_second", Bool, "false", "Tokens a second are always logged."),
    refused("wandb_project", Text, "", "Set the variable WANDB_PROJECT instead."),
    refused("wandb_entity", Text, "", "Set the variable WANDB_ENTITY instead."),
    accepted("log_level", Text, "passive", ONE_LOG),
    accepted("log_level_replica", Text, "warning", ONE_LOG),
    accepted("log_on_each_node", Bool, "true", ONE_LOG),
    accepted("skip_memory_metrics", Bool, "true", ONE_LOG),
    accepted("debug", Kind::Words, "", ONE_LOG),
    accepted("quiet", Kind::Switch, "false", ONE_LOG).short('q'),
    accepted("tee", Text, "0", ONE_LOG).short('t'),
    accepted("log_dir", Text, "", ONE_LOG),
    accepted("role", Text, "default", ONE_LOG),
    accepted("trackio_space_id", Text, "", TRACKIO),
    accepted("trackio_bucket_id", Text, "", TRACKIO),
    accepted("trackio_static_space_id", Text, "", TRACKIO),
];

const AT_THE_END: &str = "Only the finished model is uploaded.";

#[rustfmt::skip]
const OUTPUT: &[Flag] = &[
    honoured("output_dir", Text, "trainer_output", "The folder that gets the model and the log."),
    honoured("overwrite_output_dir", Bool, "false",
        "Delete an earlier run's files from the output folder, instead of moving them to a subfolder."),
    honoured("save_strategy", Choice(&["no", "steps", "epoch", "best"]), "steps",
        "When to write a checkpoint; best is after each evaluation that beats the earlier ones."),
    honoured("save_steps", Steps, "500", "Steps between checkpoints. The last step gets one too."),
    honoured("save_total_limit", COUNT, "", "Keep so many checkpoints; the newest and the best always stay."),
    honoured("save_only_model", Bool, "false", "Leave the optimizer out of checkpoints, which then cannot be resumed."),
    honoured("resume_from_checkpoint", Text, "",
        "A checkpoint's folder; or true for the output folder's newest sound one, if it has any."),
    honoured("load_best_model_at_end", Bool, "false", "Export the best checkpoint's weights instead of the last."),
    honoured("metric_for_best_model", Text, "", "The evaluation's metric that says which is best; loss if unset."),
    honoured("greater_is_better", Bool, "", "Whether that metric should rise; if unset, only an accuracy should."),
    honoured("max_restarts", COUNT, "0", "How often a job that fails in training starts again from its last checkpoint."),
    accepted("enable_jit_checkpoint", Bool, "false", "SIGTERM always saves a checkpoint."),
    accepted("restore_callback_states_from_checkpoint", Bool, "false", "There are no callbacks."),
    refused("ignore_data_skip", Bool, "false", "Leave it out: a resumed run finds its place in the data at no cost."),
    refused("save_safetensors", Bool, "true", "Leave it out: weights are always written as safetensors."),
    honoured("push_to_hub", Bool, "false", "Upload the finished model to the Hub."),
    honoured("hub_model_id", Text, "", "The repository to upload to; the output folder's name if unset."),
    honoured("hub_revision", Text, "", "The branch to upload to."),
    honoured("hub_private_repo", Bool, "", "Make the repository private, if it is new."),
    honoured("hub_token", Secret, "", "The token to upload with, in place of HF_TOKEN or the saved one."),
    accepted("hub_strategy", Text, "every_save", AT_THE_END),
    accepted("hub_always_push", Bool, "false", AT_THE_END),
];
