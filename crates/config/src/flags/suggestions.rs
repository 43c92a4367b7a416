//! What to tell a user who gives a flag that does not exist.
//!
//! People take any suggestion, so none names a flag without effect, and none advises leaving out an unknown setting.

use super::{Flag, Support};
use crate::Method;

/// Each flag, with its names in axolotl, LlamaFactory and scripts that extend TRL's.
const OTHER_NAMES: &[(&str, &[&str])] = &[
    ("model_name_or_path", &["base_model", "model_id", "model_path"]),
    ("model_revision", &["revision", "revision_of_model"]),
    ("dataset_name", &["dataset", "train_dataset", "dataset_path", "data_path", "train_file"]),
    ("eval_dataset_name", &["eval_dataset", "test_datasets", "validation_file"]),
    ("test_split_size", &["val_set_size", "val_size"]),
    ("max_length", &["block_size", "cutoff_len", "model_max_length", "sequence_len"]),
    ("packing", &["sample_packing", "neat_packing"]),
    ("eval_packing", &["eval_sample_packing"]),
    ("shuffle_dataset", &["shuffle_merged_datasets"]),
    ("dataset_num_proc", &["dataset_processes"]),
    ("chat_template", &["chat_template_jinja"]),
    ("additional_special_tokens", &["tokens", "add_special_tokens", "new_special_tokens"]),
    ("per_device_train_batch_size", &["micro_batch_size"]),
    ("per_device_eval_batch_size", &["eval_batch_size"]),
    ("num_train_epochs", &["num_epochs"]),
    ("learning_rate", &["lr"]),
    ("lr_scheduler_type", &["lr_scheduler"]),
    ("optim", &["optimizer"]),
    ("lora_r", &["lora_rank"]),
    ("lora_target_modules", &["lora_target"]),
    ("lora_modules_to_save", &["additional_target"]),
    ("adapter_name_or_path", &["lora_model_dir"]),
    ("use_dora", &["peft_use_dora"]),
    ("use_rslora", &["peft_use_rslora"]),
    ("use_bnb_nested_quant", &["double_quantization"]),
    ("bnb_4bit_quant_type", &["quantization_type"]),
    ("unfrozen_parameters", &["freeze_trainable_layers", "freeze_trainable_modules"]),
    ("beta", &["pref_beta", "dpo_beta", "kto_beta", "rl_beta"]),
    ("loss_type", &["pref_loss", "dpo_loss", "dpo_loss_type"]),
    ("label_smoothing", &["dpo_label_smoothing"]),
    ("use_weighting", &["dpo_use_weighting"]),
    ("rpo_alpha", &["pref_ftx", "dpo_ftx"]),
    ("desirable_weight", &["kto_chosen_weight", "kto_desirable_weight"]),
    ("undesirable_weight", &["kto_rejected_weight", "kto_undesirable_weight"]),
    ("max_prompt_length", &["max_prompt_len"]),
    ("bf16", &["pure_bf16"]),
    ("run_name", &["wandb_name"]),
    ("project", &["trackio_project_name"]),
    ("parallelism_config_dp_shard_size", &["dp_shard_size"]),
    ("parallelism_config_dp_replicate_size", &["dp_replicate_size"]),
];

/// Their keys that have no single flag here, with what to do.
const ADVICE: &[(&[&str], &str)] = &[
    (
        &["finetuning_type"],
        "for lora give --use_peft, for freeze --unfrozen_parameters, and for full neither: every weight is then tuned",
    ),
    (
        &["adapter"],
        "for lora give --use_peft, and for qlora --load_in_4bit too; without them every weight is tuned",
    ),
    (&["use_lora", "lora", "use_peft_lora"], "give --use_peft; without it every weight is tuned"),
    (
        &[
            "quantization_bit",
            "quantization_config",
            "quantization_method",
            "use_4bit_quantization",
            "use_qlora",
        ],
        "give --load_in_4bit or --load_in_8bit, with --use_peft",
    ),
    (&["lora_target_linear"], "give --lora_target_modules all-linear"),
    (&["stage", "rl"], "the command chooses the method: remove it, and run `shardtune sft`, `dpo` or `kto`"),
    (
        &["ref_model", "ref_model_name_or_path", "ref_model_adapters"],
        "the reference is always the model that the run starts from, so remove it if that is what it names",
    ),
    (&["template"], "the model's own chat template is used, or the one that --chat_template_path names"),
    (
        &["train_on_inputs", "train_on_prompt", "roles_to_train"],
        "every turn of a chat is trained unless --assistant_only_loss is given; prompts follow --completion_only_loss",
    ),
    (&["special_tokens", "eot_tokens"], "give --eos_token, --pad_token and --additional_special_tokens"),
    (&["max_samples", "max_train_samples"], "slice the split, as in --dataset_train_split 'train[:1000]'"),
    (&["dataset_dir"], "give --dataset_name the file or the folder itself"),
    (
        &["evals_per_epoch"],
        "give --eval_strategy epoch, or steps with --eval_steps, which may be a share of the run",
    ),
    (&["saves_per_epoch"], "give --save_strategy epoch, or --save_steps, which may be a share of the run"),
    (&["auto_resume_from_checkpoints"], "give --resume_from_checkpoint true"),
    (
        &["cosine_min_lr_ratio"],
        "give --lr_scheduler_type cosine_with_min_lr, and min_lr_rate in --lr_scheduler_kwargs",
    ),
    (&["use_dft_loss"], "give --loss_type dft"),
    (&["disable_gradient_checkpointing"], "give --activation_checkpointing false"),
    (&["tokenizer_name", "tokenizer_config"], "the tokenizer is always the one beside the model"),
    (&["token", "hf_token", "hf_hub_token"], "set the variable HF_TOKEN"),
    (&["wandb_watch"], "set the variable WANDB_WATCH"),
    (&["wandb_log_model"], "set the variable WANDB_LOG_MODEL"),
    (&["use_wandb"], "give --report_to wandb"),
    (&["plot_loss"], "`shardtune report` draws the loss"),
    (
        &["dataset_prepared_path", "tokenized_path"],
        "tokens are cached where the variable SHARDTUNE_CACHE says",
    ),
    (&["model_type", "tokenizer_type", "processor_type"], "it is read from the model's files, so remove it"),
    (
        &[
            "flash_attention",
            "flash_attn",
            "sdp_attention",
            "xformers_attention",
            "enable_liger_kernel",
            "use_unsloth",
        ],
        "shardtune always uses its own fused kernels, so remove it",
    ),
    (&["pad_to_sequence_len"], "nothing is padded, so remove it"),
];

/// Returns what follows "unknown flag NAME; ". `dashes` goes before the name of a flag that is suggested.
pub fn hint(name: &str, dashes: &str, method: Method) -> String {
    // A comparison takes time in proportion to the word's length, and no flag's name is this long.
    let word = name.chars().take(100).collect::<String>().replace('-', "_").to_lowercase();
    let advice = ADVICE.iter().find(|(names, _)| names.contains(&word.as_str()));
    let fits =
        |advice: &str| advised_flags(advice).filter_map(super::find).all(|flag| flag.is_taken_by(method));
    if let Some((_, advice)) = advice.filter(|(_, advice)| fits(advice)) {
        return (*advice).into();
    }
    let renamed = OTHER_NAMES.iter().find(|(_, names)| names.contains(&word.as_str()));
    let renamed = renamed.map(|&(flag, _)| flag);
    if let Some(flag) = super::find(renamed.unwrap_or(&word)).filter(|flag| !flag.is_taken_by(method)) {
        return of_other_commands(flag, dashes, method);
    }
    match renamed.or_else(|| nearest(&word, method)) {
        Some(flag) => format!("did you mean {dashes}{flag}?"),
        None if method == Method::Sft => "`shardtune flags` lists those that exist".into(),
        None => format!("`shardtune flags {method}` lists those that exist"),
    }
}

fn advised_flags(advice: &str) -> impl Iterator<Item = &str> {
    advice.split([' ', ',', ';']).filter_map(|word| word.strip_prefix("--"))
}

fn of_other_commands(flag: &Flag, dashes: &str, method: Method) -> String {
    let commands: Vec<_> = flag.methods.iter().map(|method| format!("`shardtune {method}`")).collect();
    let hint = format!("{dashes}{} is for {}, and not for {method}", flag.name, commands.join(" and "));
    // TRL's sft.py takes --label_smoothing as short for --label_smoothing_factor.
    match super::of(method).find(|own| acts(own) && own.name.starts_with(flag.name)) {
        Some(own) => format!("{hint}; did you mean {dashes}{}?", own.name),
        None => hint,
    }
}

fn nearest(word: &str, method: Method) -> Option<&'static str> {
    let similarity = |candidate: &str| {
        let spelling = strsim::normalized_damerau_levenshtein(word, candidate);
        // argparse takes abbreviations, so people write --gradient_accumulation.
        if word.len() >= 4 && candidate.contains(word) { 0.75 + spelling / 4.0 } else { spelling }
    };
    // A flag that acts is more likely to be meant. The others compete so that their typos get no wrong suggestion.
    let score = |flag: &Flag, similarity: f64| if acts(flag) { similarity } else { similarity - 0.1 };
    super::of(method)
        .flat_map(|flag| flag.names().map(move |name| (flag, similarity(name))))
        // A shared ending such as _config must not be enough.
        .filter(|&(_, similarity)| similarity >= 0.7)
        .map(|(flag, similarity)| (flag, score(flag, similarity)))
        .reduce(|best, next| if next.1 > best.1 { next } else { best })
        .filter(|(flag, _)| acts(flag))
        .map(|(flag, _)| flag.name)
}

fn acts(flag: &Flag) -> bool {
    matches!(flag.support, Support::Honoured | Support::Partial)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flags;

    #[test]
    fn typos_abbreviations_and_other_trainers_names_find_their_flag() {
        for (written, meant) in [
            ("lerning-rate", "learning_rate"),
            ("model", "model_name_or_path"),
            ("train_batch_size", "per_device_train_batch_size"),
            ("gradient_accumulation", "gradient_accumulation_steps"),
            ("max_seq_len", "max_length"),
            ("Output_Dir", "output_dir"),
            ("epochs", "num_train_epochs"),
            ("block_size", "max_length"),
            ("lora_rank", "lora_r"),
            ("micro-batch-size", "per_device_train_batch_size"),
        ] {
            assert_eq!(hint(written, "--", Method::Sft), format!("did you mean --{meant}?"));
        }
        assert_eq!(
            ["zzzzqqq", "peft_config", "swanlab_workspace"].map(|word| nearest(word, Method::Sft)),
            [None; 3]
        );
    }

    #[test]
    fn a_typo_never_leads_to_a_flag_without_effect() {
        for method in Method::ALL {
            for flag in flags::of(method).filter(|flag| !acts(flag)) {
                let suggested = nearest(&format!("{}x", flag.name), method).and_then(flags::find);
                assert!(suggested.is_none_or(|flag| acts(&flag.under(method))), "{}", flag.name);
            }
        }
    }

    #[test]
    fn the_tables_lead_from_unknown_names_to_flags_that_act() {
        let unknown =
            OTHER_NAMES.iter().flat_map(|entry| entry.1).chain(ADVICE.iter().flat_map(|entry| entry.0));
        for name in unknown {
            assert!(flags::find(name).is_none(), "{name} is a flag");
        }
        let advised = ADVICE.iter().flat_map(|entry| advised_flags(entry.1));
        for name in OTHER_NAMES.iter().map(|entry| entry.0).chain(advised) {
            assert!(flags::find(name).is_some_and(acts), "{name}");
        }
    }
}
