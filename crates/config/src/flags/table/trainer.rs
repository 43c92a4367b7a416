//! The flags of TRL's scripts, and shardtune's own flags on the same subjects.

use std::path::PathBuf;

use data::{Packing, SourceOptions, Truncation};
use serde_json::{Map, Value};

use super::SFT;
use super::preferences::{KTO_TRUNCATION_MODE, LOSS_TYPES, SMOOTHING_FACTORS};
use crate::Method::{Dpo, Kto};
use crate::flags::OnResume::*;
use crate::flags::declaration::{accepted, declare_flags, honoured, partial};
use crate::flags::kind::Kind::{self, *};
use crate::flags::kind::{COUNT, INTEGER, POSITIVE};
use crate::flags::value_types::{IntervalStrategy, LossType, MixedPrecision, Redacted, SamplingStrategy};
use crate::options::{ExportDtype, FourBitType, LrSchedule, OptimizerName};

const INTERVAL_STRATEGY: Kind = Choice(&["no", "steps", "epoch"]);
pub(super) const NO_PADDING: &str = "No padding is ever computed.";
pub(super) const NO_LOADER: &str = "Ranks read their rows straight from the tokenized file.";
const OPTIMIZERS: Kind = Choice(&[
    "adamw_torch_fused",
    "adamw_torch",
    "paged_adamw_32bit",
    "adamw_torch_xla",
    "adamw_torch_npu_fused",
    "adamw_apex_fused",
    "adamw_anyprecision",
    "adamw_hf",
    "adamw_bnb_8bit",
    "adamw_8bit",
    "paged_adamw_8bit",
    "adamw_torch_8bit",
    "adamw_torch_4bit",
]);
const ONLY_ADAMW: &str = "The optimizer is AdamW: use --optim adamw_torch, or adamw_8bit for less memory.";
const OTHER_OPTIMIZERS: &str = "It is for optimizers other than AdamW.";
const DTYPE_SPELLINGS: &[(&str, &str)] = &[
    ("None", "float32"),
    ("float", "float32"),
    ("fp32", "float32"),
    ("torch.float32", "float32"),
    ("bf16", "bfloat16"),
    ("torch.bfloat16", "bfloat16"),
    ("half", "float16"),
    ("fp16", "float16"),
    ("torch.float16", "float16"),
];
const SAME_PRECISION: &str = "Evaluation computes as training does.";
pub(super) const OWN_KERNELS: &str = "shardtune has its own fused kernels, and compiles nothing.";
pub(super) const NO_PREDICTIONS: &str = "Evaluation keeps sums, not predictions.";
const ONE_LOG: &str = "The job has one log, which holds everything.";
const TRACKIO: &str = "Trackio's logs stay on this machine, and `trackio sync` sends them to a Space.";
const FINAL_UPLOAD_ONLY: &str = "Only the finished model is uploaded.";

declare_flags! {
    "Model" {
        model_name_or_path: Option<String> = honoured(Text, "", BaseModel,
            "The model to start from: a folder, or a name on the Hub.").aliases(&["model_name"]).per_machine();
        model_revision: Option<String> = honoured(Text, "", BaseModel,
            "The branch, tag or commit of a model on the Hub.");
        dtype: ExportDtype = honoured(Choice(&["float32", "bfloat16", "float16", "auto"]), "float32", FinalResult,
            "The type of the exported weights; auto keeps the starting model's. Master weights are always fp32.")
            .aliases(&["torch_dtype"]).synonyms(DTYPE_SPELLINGS);
        attn_implementation = accepted(Text, "", "Attention is always exact and tiled.");
        trust_remote_code = accepted(Bool, "false", "A model's code is never run; an unknown family is an error.");
        use_auth_token: Option<bool> = accepted(Bool, "", "The token of HF_TOKEN or `hf auth login` is always used.")
            .remedy("Give the token itself as the variable HF_TOKEN.").may_hold_secret();
        model_init_kwargs = honoured(Object, "", Unchecked,
            "Arguments of from_pretrained that have a flag, such as dtype, revision and quantization_config.")
            .may_hold_secret();
        use_cache: bool = honoured(Bool, "false", FinalResult, "The value of use_cache in the exported config.json.");
        pad_token: Option<String> = honoured(Text, "", RedactedResult,
            "The pad token of the exported tokenizer and configs. Training pads nothing.");
        router_aux_loss_coef: Option<f64> = honoured(Number, "", Hyperparameter,
            "The weight of the loss that balances a mixture of experts. The default is the model's own, and 0 is off.");
    }

    "Data" {
        dataset_name: Option<String> = honoured(Text, "", Data, "The data: a file, a folder, or a name on the Hub.")
            .aliases(&["dataset_id_or_path"]).per_machine();
        dataset_config: Option<String> = honoured(Text, "", Data, "The data set's configuration.")
            .aliases(&["dataset_config_name", "dataset_configs"]);
        dataset_train_split: String = honoured(Text, "train", Data, "The split to train on.")
            .aliases(&["dataset_train_name"]);
        dataset_test_split: String = honoured(Text, "test", Unchecked, "The split to evaluate on.")
            .aliases(&["dataset_test_name"]);
        data_files: Option<Vec<String>> = honoured(List, "", Data,
            "Patterns that choose the training files in a folder or a Hub data set.").per_machine();
        eval_dataset_name: Option<String> = honoured(Text, "", Unchecked,
            "Separate evaluation data: a file, a folder, or a name on the Hub. It implies evaluation after each epoch.")
            .per_machine();
        dataset_streaming: bool = honoured(Bool, "false", Data,
            "With --max_steps, take the rows in order and fetch only the files that the run needs.")
            .aliases(&["streaming"]);
        datasets: Option<Vec<SourceOptions>> = honoured(Mappings, "", Data,
            "A mixture of data sets, listed in a --config file.").per_machine();
        test_split_size: Option<f64> = honoured(Number, "", Data,
            "The share of the rows, or their number, held out for evaluation.");
        dataset_text_field: String = honoured(Text, "text", Data, "The field that holds a row's text.").only(SFT);
        prompt_template: Option<String> = honoured(Text, "", Data,
            "Jinja over a row's fields that makes the user's turn, such as '{{ question }}'.").only(SFT);
        completion_template: Option<String> = honoured(Text, "", Data,
            "Jinja over a row's fields that makes the reply, such as '{{ answer }}'.").only(SFT);
        allow_lost_content: bool = honoured(Bool, "false", Unchecked,
            "Train chats of which the chat template leaves out a text, a call or a tool, as TRL does.");
        max_length: Option<usize> = honoured(Limit, "1024", Data,
            "Longer rows are truncated to this many tokens; None truncates nothing.")
            .aliases(&["max_seq_length", "seq_length"]);
        truncation_mode: Option<Truncation> = honoured(Choice(&["keep_start", "keep_end"]), "keep_start", Data,
            "Which end of a long row is kept.").variants(&[(Kto, KTO_TRUNCATION_MODE)]);
        packing: bool = honoured(Bool, "false", Data, "Join short rows into rows of --max_length.").only(SFT);
        packing_strategy: Packing = honoured(Choice(&["bfd", "bfd_split", "wrapped"]), "bfd", Data,
            "How rows are joined.").synonyms(&[("ffd", "bfd"), ("bfd-requeue", "bfd_split")]).only(SFT);
        eval_packing: Option<bool> = honoured(Bool, "", Unchecked,
            "Pack the evaluation rows; follows --packing if unset.").only(SFT);
        completion_only_loss: Option<bool> = honoured(Bool, "", Data,
            "Train on completions only; on if unset and rows have a prompt and a completion.").only(SFT);
        assistant_only_loss: bool = honoured(Bool, "false", Data, "Train on the assistant's turns only.").only(SFT);
        chat_template_path: Option<String> = honoured(Text, "", FinalResult,
            "A Jinja file, or a model whose chat template is borrowed.").per_machine();
        chat_template: Option<String> = honoured(Text, "", Unchecked,
            "The chat template itself, as the alignment handbook's recipes give it.");
        eos_token: Option<String> = honoured(Text, "", RedactedResult,
            "The token that ends a row, in place of the tokenizer's.");
        additional_special_tokens: Option<Vec<String>> = honoured(List, "", FinalResult,
            "Special tokens to add to the vocabulary.");
        shuffle_dataset: bool = honoured(Bool, "false", Data, "Shuffle the rows once, before packing.").only(SFT);
        train_sampling_strategy: SamplingStrategy = honoured(
            Choice(&["random", "sequential", "batch_rebalance", "group_by_length"]), "random", Data,
            "The order of the rows in an epoch. batch_rebalance is random under the seed 42, as in TRL, and \
             group_by_length is as --group_by_length.").defaults(&[(Kto, "sequential")]);
        group_by_length: bool = partial(Bool, "false", Unchecked,
            "Rows are shuffled but not grouped, since nothing is padded. A step holds other rows than TRL's.");
        data_seed: Option<u64> = honoured(COUNT, "", Data, "The seed of the order of rows; follows --seed if unset.");
        dataloader_drop_last: bool = honoured(Bool, "false", Data,
            "Drop the rows that do not fill an epoch's last batches.");
        dataset_num_proc: Option<usize> = honoured(POSITIVE, "", Unchecked,
            "Threads that tokenize; every core if unset.").aliases(&["preprocessing_num_workers"]).per_machine();
        padding_free = accepted(Bool, "false", NO_PADDING);
        pad_to_multiple_of = accepted(Text, "auto", NO_PADDING);
        length_column_name = accepted(Text, "length", NO_PADDING);
        dataloader_num_workers = accepted(COUNT, "0", NO_LOADER);
        dataloader_pin_memory = accepted(Bool, "true", NO_LOADER);
        dataloader_persistent_workers = accepted(Bool, "false", NO_LOADER);
        dataloader_prefetch_factor = accepted(COUNT, "", NO_LOADER);
        dataloader_multiprocessing_context = accepted(Text, "", NO_LOADER);
        dataloader_in_order = accepted(Bool, "true", NO_LOADER);
        dataset_batch_size = accepted(POSITIVE, "", NO_LOADER);
        num_of_sequences = accepted(POSITIVE, "", NO_LOADER).only(SFT);
        chars_per_token = accepted(Number, "", NO_LOADER).only(SFT);
        remove_unused_columns = accepted(Bool, "true", "The plan lists the fields of a row that are not read.");
        label_names = accepted(List, "", "Ready labels are always read from the field named labels.");
        dataset_kwargs = honoured(Object, "", Unchecked,
            "As in TRL, only its key skip_prepare_dataset has an effect.").only(SFT);
        skip_prepare_dataset: bool = honoured(Bool, "false", Data,
            "Take rows of input_ids as they are: do not truncate, pack or shuffle them first.").only(SFT);
    }

    "Training" {
        per_device_train_batch_size: usize = honoured(POSITIVE, "8", Data,
            "Rows per rank in each gradient accumulation step.").aliases(&["batch_size", "per_gpu_train_batch_size"]);
        gradient_accumulation_steps: usize = honoured(POSITIVE, "1", Data, "Batches per optimizer step.");
        num_train_epochs: f64 = honoured(Number, "3", RunLength, "Passes over the data.");
        max_steps: i64 = honoured(INTEGER, "-1", RunLength,
            "If positive, the number of steps, in place of --num_train_epochs.");
        learning_rate: f64 = honoured(Number, "2e-5", Hyperparameter, "The peak learning rate.")
            .defaults(&[(Dpo, "1e-6"), (Kto, "1e-6")]);
        lr_scheduler_type: String = honoured(Choice(LrSchedule::NAMES), "linear", Hyperparameter,
            "The learning rate schedule: one of transformers', or of DeepSpeed's, whose names start with Warmup.");
        lr_scheduler_kwargs: Option<Map<String, Value>> = honoured(Object, "", Hyperparameter,
            "The schedule's arguments, under transformers' or DeepSpeed's names.");
        warmup_steps: f64 = honoured(Steps, "0", Hyperparameter, "Steps of warmup; below 1, a share of the run.");
        warmup_ratio: f64 = honoured(Number, "0", Hyperparameter,
            "Warmup as a share of the run, if --warmup_steps is 0.");
        optim: OptimizerName = honoured(OPTIMIZERS, "adamw_torch_fused", Hyperparameter,
            "AdamW, with 8-bit moments under the names that end in 8bit or 4bit, and fp32 ones otherwise. Nothing is paged.")
            .remedy(ONLY_ADAMW);
        adam_beta1: f64 = honoured(Fraction, "0.9", Hyperparameter, "The decay of AdamW's first moment.");
        adam_beta2: f64 = honoured(Fraction, "0.999", Hyperparameter, "The decay of AdamW's second moment.");
        adam_epsilon: f64 = honoured(Number, "1e-8", Hyperparameter, "AdamW's epsilon.");
        weight_decay: f64 = honoured(Number, "0", Hyperparameter,
            "Weight decay, for everything but biases and norm weights.");
        max_grad_norm: f64 = honoured(Number, "1", Hyperparameter,
            "Clip the gradient's global norm to this; 0 turns clipping off.");
        seed: u64 = honoured(COUNT, "42", Hyperparameter,
            "The seed of dropout, of a new adapter and of the order of rows.");
        loss_type: LossType = honoured(Choice(&["nll", "chunked_nll", "dft"]), "nll", Hyperparameter,
            "Cross-entropy under either of its names, or dft, which weights each target's by its probability.")
            .variants(LOSS_TYPES);
        label_smoothing_factor: f64 = honoured(Fraction, "0", Hyperparameter,
            "The share of each target's probability that is spread over the whole vocabulary.")
            .variants(SMOOTHING_FACTORS);
        neftune_noise_alpha: Option<f64> = honoured(Number, "", Hyperparameter,
            "The size of NEFTune's noise, which is added to the embeddings in training.");
        frozen_parameters: Option<Vec<String>> = honoured(Patterns, "", FinalResult,
            "Regular expressions: a parameter whose name has a match is not trained.");
        unfrozen_parameters: Option<Vec<String>> = honoured(Patterns, "", FinalResult,
            "Regular expressions: only the parameters whose names have a match are trained.");
        full_determinism = accepted(Bool, "false", "On the CPU the same command always gives the same bits.");
        optim_args = accepted(Text, "", OTHER_OPTIMIZERS);
        optim_target_modules = accepted(List, "", OTHER_OPTIMIZERS);
        average_tokens_across_devices: bool = partial(Bool, "true", Unchecked,
            "The loss is always the mean over the whole step, and never a mean of each rank's mean.");
        accelerator_config = honoured(Object, "", Unchecked,
            "In JSON or a file. gradient_accumulation_kwargs.num_steps and split_batches act as their flags.");
    }

    "LoRA" {
        use_peft: bool = honoured(Bool, "false", FinalResult, "Freeze the model and train a LoRA adapter.");
        adapter_name_or_path: Option<String> = honoured(Text, "", Hyperparameter,
            "An adapter to continue training, with its own settings: a folder, or a name on the Hub. It implies --use_peft.")
            .per_machine();
        lora_r: usize = honoured(POSITIVE, "16", FinalResult, "The rank of each adapter.").aliases(&["peft_lora_r"]);
        lora_alpha: f64 = honoured(Number, "32", FinalResult,
            "An adapter's output is scaled by this divided by the rank.").aliases(&["peft_lora_alpha"]);
        lora_dropout: f64 = honoured(Fraction, "0.05", Hyperparameter, "Dropout on each adapter's input.");
        lora_target_modules: Option<Vec<String>> = honoured(List, "", FinalResult,
            "The layers to adapt: names, one regular expression, or all-linear; the queries and values if unset.")
            .aliases(&["target_modules"]);
        lora_target_parameters: Option<Vec<String>> = honoured(List, "", FinalResult,
            "Weights to adapt that are no linear layer's, such as experts.gate_up_proj and experts.down_proj.");
        lora_modules_to_save: Option<Vec<String>> = honoured(List, "", FinalResult,
            "Modules that are trained in full and saved with the adapter.");
        lora_trainable_token_indices: Vec<String> = honoured(List, "auto", FinalResult,
            "Tokens whose rows of the embedding and the head train too: auto for those that the model cannot tell apart, none, or ids.");
        use_rslora: bool = honoured(Bool, "false", FinalResult,
            "Divide --lora_alpha by the square root of the rank instead.");
        use_dora: bool = honoured(Bool, "false", FinalResult,
            "DoRA: the adapter sets the direction of each row of a weight, and a trained vector its length.");
    }

    "Quantisation" {
        load_in_4bit: bool = honoured(Bool, "false", FinalResult,
            "QLoRA: hold the frozen weights of linear layers and experts in bitsandbytes' 4-bit blocks.");
        bnb_4bit_quant_type: FourBitType = honoured(Choice(&["nf4", "fp4"]), "nf4", FinalResult,
            "The 16 values that a 4-bit weight can take.");
        use_bnb_nested_quant: bool = honoured(Bool, "false", FinalResult,
            "Hold the scales of the 4-bit blocks in 8 bits, which saves 0.37 bits a weight.")
            .aliases(&["bnb_4bit_use_double_quant", "use_nested_quant"]);
        load_in_8bit: bool = honoured(Bool, "false", FinalResult,
            "Hold those weights as bitsandbytes' row-wise int8 instead.");
        bnb_4bit_quant_storage = accepted(Text, "", "4-bit weights are sharded whatever type they are packed in.");
        bnb_4bit_compute_dtype = accepted(Text, "", "Weights are decoded to the type that --bf16 chooses.");
    }

    "Precision and memory" {
        bf16: bool = honoured(Bool, "true", Hyperparameter,
            "Compute in bf16 over fp32 master weights; false computes in fp32.");
        mixed_precision: Option<MixedPrecision> = honoured(Choice(&["no", "bf16", "fp16"]), "", Unchecked,
            "bf16 and fp16 turn --bf16 on. As in TRL, no does not turn it off.").remedy("Use bf16.");
        fp16: bool = partial(Bool, "false", Unchecked,
            "Compute in 16 bits, but in bf16, which has the range of fp32 and needs no loss scaling.");
        activation_checkpointing: Option<bool> = honoured(Bool, "", Unchecked,
            "Recompute each block's activations in the backward pass, to save memory; if unset, only as many blocks as the memory plan needs.")
            .aliases(&["gradient_checkpointing"]);
        micro_batch_tokens: Option<usize> = honoured(POSITIVE, "", Unchecked,
            "The most tokens that a rank computes at once. It changes memory and speed, not the step.");
        share_prefixes: bool = honoured(Bool, "true", Unchecked,
            "Compute the tokens with which several rows of a step begin only once. It changes speed, not the step.");
        max_resident_units: Option<usize> = honoured(COUNT, "", Unchecked,
            "On GPUs, the most blocks, embedding and head included, whose weights stay all-gathered between \
             micro-batches; if unset, as many as fit and save time.");
        max_memory: Option<usize> = honoured(Size, "", Unchecked,
            "Plan for no more memory than this, such as 16GB: in total for a machine's CPU ranks, or for each GPU.")
            .per_machine();
        tf32: Option<bool> = honoured(Bool, "", Hyperparameter, "On GPUs, round the operands of fp32 matmuls to TF32.");
        activation_checkpointing_kwargs = accepted(Object, "", "Recomputation gives the same numbers either way.")
            .aliases(&["gradient_checkpointing_kwargs"]);
        gradient_checkpointing_use_reentrant = accepted(Bool, "false",
            "Recomputation gives the same numbers either way.").aliases(&["use_reentrant"]);
        activation_offloading = accepted(Bool, "false", "Activations stay on the device, or are recomputed.");
        auto_find_batch_size = accepted(Bool, "false", "A step is split into micro-batches, whatever its size.");
        torch_empty_cache_steps = accepted(POSITIVE, "", "There is no PyTorch cache to empty.");
        torch_compile = accepted(Bool, "false", OWN_KERNELS);
        torch_compile_backend = accepted(Text, "", OWN_KERNELS);
        torch_compile_mode = accepted(Text, "", OWN_KERNELS);
        use_liger_kernel = accepted(Bool, "false", OWN_KERNELS).aliases(&["use_liger"]);
        liger_kernel_config = accepted(Object, "", OWN_KERNELS);
        dynamo_config = accepted(Group("dynamo_"), "", OWN_KERNELS);
        dynamo_backend = accepted(Text, "", OWN_KERNELS);
        dynamo_mode = accepted(Text, "default", OWN_KERNELS);
        dynamo_use_fullgraph = accepted(Switch, "false", OWN_KERNELS);
        dynamo_use_dynamic = accepted(Switch, "false", OWN_KERNELS);
        dynamo_use_regional_compilation = accepted(Switch, "false", OWN_KERNELS);
        ipex_config = accepted(Object, "", OWN_KERNELS);
        fp16_full_eval = accepted(Bool, "false", SAME_PRECISION);
        bf16_full_eval = accepted(Bool, "false", SAME_PRECISION);
    }

    "Evaluation" {
        eval_strategy: IntervalStrategy = honoured(INTERVAL_STRATEGY, "no", FinalResult, "When to evaluate.")
            .aliases(&["evaluation_strategy"]);
        eval_steps: Option<f64> = honoured(Steps, "", FinalResult,
            "Steps between evaluations; follows --logging_steps if unset.");
        eval_on_start: bool = honoured(Bool, "false", FinalResult, "Evaluate before the first step too.");
        eval_delay: f64 = honoured(Number, "0", FinalResult, "Steps or epochs to wait before evaluations begin.");
        per_device_eval_batch_size: usize = honoured(POSITIVE, "8", Unchecked,
            "Sets what eval_steps_per_second counts; evaluation itself runs in micro-batches that fit.")
            .aliases(&["per_gpu_eval_batch_size"]);
        early_stopping_patience: Option<u64> = honoured(POSITIVE, "", FinalResult,
            "Stop once --metric_for_best_model has not improved in this many evaluations in a row.");
        early_stopping_threshold: f64 = honoured(Number, "0", FinalResult,
            "An evaluation improves only if it beats the best so far by more than this.");
        sample_prompts: Option<PathBuf> = honoured(Text, "", LogOrSave,
            "A file of prompts or chats, which the model answers at each evaluation, or else after each epoch.")
            .per_machine();
        sample_max_new_tokens: usize = honoured(POSITIVE, "128", LogOrSave, "The most tokens in each of those answers.");
        do_train: bool = honoured(Bool, "true", Unchecked,
            "With false and --do_eval, the model is only evaluated, as by `shardtune eval`.");
        do_eval: bool = accepted(Bool, "false",
            "As in TRL's script, it turns evaluation during training neither on nor off; --eval_strategy does.");
        do_predict: bool = accepted(Bool, "false",
            "As in TRL's script, nothing is predicted; `shardtune generate` runs a model.");
        prediction_loss_only = accepted(Bool, "false", NO_PREDICTIONS);
        eval_accumulation_steps = accepted(COUNT, "", NO_PREDICTIONS);
        eval_do_concat_batches = accepted(Bool, "true", NO_PREDICTIONS);
        eval_use_gather_object = accepted(Bool, "false", NO_PREDICTIONS);
        include_for_metrics = accepted(List, "", NO_PREDICTIONS);
        batch_eval_metrics = accepted(Bool, "false", NO_PREDICTIONS);
    }

    "Logging" {
        report_to: Vec<String> = honoured(List, "none", LogOrSave,
            "Where to report: wandb, tensorboard, trackio, all (the first two) or none. \
             transformers' other loggers get nothing, and the run says so.").aliases(&["log_with"]).per_machine();
        run_name: Option<String> = honoured(Text, "", Unchecked, "The run's name in reports.")
            .aliases(&["wandb_run_name"]).per_machine();
        project: String = honoured(Text, "huggingface", Unchecked,
            "Trackio's project.").aliases(&["trackio_project"]);
        wandb_project: Option<String> = honoured(Text, "", Unchecked, "W&B's project, in place of WANDB_PROJECT.");
        wandb_entity: Option<String> = honoured(Text, "", Unchecked, "W&B's team or user, in place of WANDB_ENTITY.");
        wandb_run_group: Option<String> = honoured(Text, "", Unchecked, "W&B's group, in place of WANDB_RUN_GROUP.");
        logging_strategy: IntervalStrategy = honoured(INTERVAL_STRATEGY, "steps", LogOrSave, "When to log.");
        logging_steps: f64 = honoured(Steps, "10", LogOrSave, "Steps between logs; below 1, a share of the run.");
        logging_first_step: bool = honoured(Bool, "false", Unchecked, "Log the first step too.");
        disable_tqdm: bool = honoured(Bool, "false", Unchecked, "Print plain lines in place of a progress bar.")
            .per_machine();
        profile: bool = honoured(Bool, "false", Unchecked, "Measure where the time of a step goes.");
        logging_dir: Option<String> = accepted(Text, "", "TensorBoard's files go under --output_dir.").per_machine();
        logging_nan_inf_filter = accepted(Bool, "true", "A step that is not finite is skipped, and the run says so.");
        include_num_input_tokens_seen = accepted(Words, "no", "num_tokens is always logged.");
        include_tokens_per_second = accepted(Bool, "false", "Tokens per second are always logged.");
        log_level = accepted(Text, "passive", ONE_LOG);
        log_level_replica = accepted(Text, "warning", ONE_LOG);
        log_on_each_node = accepted(Bool, "true", ONE_LOG);
        skip_memory_metrics = accepted(Bool, "true", ONE_LOG);
        debug = accepted(Words, "", ONE_LOG);
        quiet = accepted(Switch, "false", ONE_LOG).short('q');
        tee = accepted(Text, "0", ONE_LOG).short('t');
        redirects = accepted(Text, "0", ONE_LOG);
        local_ranks_filter = accepted(Text, "", ONE_LOG);
        log_dir = accepted(Text, "", ONE_LOG).per_machine();
        role = accepted(Text, "default", ONE_LOG);
        trackio_space_id = accepted(Text, "", TRACKIO);
        trackio_bucket_id = accepted(Text, "", TRACKIO);
        trackio_static_space_id = accepted(Text, "", TRACKIO);
    }

    "Output" {
        output_dir: PathBuf = honoured(Text, "trainer_output", Unchecked,
            "The folder that gets the model and the log.").per_machine();
        overwrite_output_dir: bool = honoured(Bool, "false", Unchecked,
            "Delete an earlier run's files from the output folder, instead of moving them to a subfolder.");
        save_strategy: IntervalStrategy = honoured(Choice(&["no", "steps", "epoch", "best"]), "steps", LogOrSave,
            "When to write a checkpoint; best is after each evaluation that beats the earlier ones.");
        save_steps: f64 = honoured(Steps, "500", LogOrSave, "Steps between checkpoints. The last step gets one too.");
        save_total_limit: Option<i64> = honoured(INTEGER, "", LogOrSave,
            "If positive, keep this many checkpoints; the newest and the best always stay.");
        save_only_model: bool = honoured(Bool, "false", LogOrSave,
            "Leave the optimizer out of checkpoints, which then cannot be resumed.");
        resume_from_checkpoint: Option<String> = honoured(Text, "", Unchecked,
            "A checkpoint's folder; or true for the output folder's newest valid one, if it has any.");
        load_best_model_at_end: bool = honoured(Bool, "false", FinalResult,
            "Export the best checkpoint's weights instead of the last.");
        metric_for_best_model: Option<String> = honoured(Text, "", FinalResult,
            "The evaluation metric that chooses the best checkpoint; loss if unset.");
        greater_is_better: Option<bool> = honoured(Bool, "", FinalResult,
            "Whether that metric should rise; if unset, under sft only an accuracy should, and otherwise all but a loss.");
        max_restarts: u64 = honoured(COUNT, "0", Unchecked,
            "How many times a job that fails in training restarts from its last checkpoint.");
        enable_jit_checkpoint = accepted(Bool, "false", "SIGTERM always saves a checkpoint.");
        restore_callback_states_from_checkpoint = accepted(Bool, "false", "There are no callbacks.");
        ignore_data_skip: bool = partial(Bool, "false", Unchecked,
            "A resumed run starts at once, but from its place in the data, and not from the start of the epoch.");
        save_safetensors: bool = accepted(Bool, "true", "Weights are always written as safetensors.");
        push_to_hub: bool = honoured(Bool, "false", Unchecked, "Upload the finished model to the Hub.");
        hub_model_id: Option<String> = honoured(Text, "", Unchecked,
            "The repository to upload to; the output folder's name if unset.").aliases(&["push_to_hub_model_id"]);
        push_to_hub_organization: Option<String> = honoured(Text, "", Unchecked,
            "The repository's owner, if --hub_model_id names none.");
        hub_revision: Option<String> = honoured(Text, "", Unchecked, "The branch to upload to.")
            .aliases(&["hub_model_revision"]);
        hub_private_repo: Option<bool> = honoured(Bool, "", Unchecked, "Make the repository private, if it is new.");
        hub_token: Option<Redacted> = honoured(Secret, "", Unchecked,
            "The token to upload with, in place of HF_TOKEN or the saved one.").aliases(&["push_to_hub_token"]);
        hub_strategy: String = accepted(Text, "every_save", FINAL_UPLOAD_ONLY);
        hub_always_push = accepted(Bool, "false", FINAL_UPLOAD_ONLY);
    }
}
