//! Notes for the user about flags that do less than they seem to, or something else.

use data::Truncation;

use super::{asks_for_fp16, eval_job, loss, placement, reporting, weights};
use crate::Method;
use crate::compat::{deepspeed, peft};
use crate::flags::value_types::{DistributedType, MixedPrecision, SamplingStrategy};
use crate::flags::{self, Flag, Support, key};
use crate::options::{Cadence, Device, Options, Resume};
use crate::values::{FlagValues, Layer};

pub fn collect(values: &FlagValues, options: &Options) -> Vec<String> {
    let mut notes = accepted_flags(values, options);
    notes.extend(precision(values).map(str::to_owned));
    notes.extend(ineffective_flags(values, options));
    notes.extend(deepspeed::notes(values, options));
    notes.extend(peft::note(values, options));
    notes.extend(weights::note(values, options));
    notes.extend(placement::notes(values));
    notes.extend(reporting::notes(values, &options.sinks));
    if values.is_given(key::test_split_size) && !options.evaluation.is_wanted() {
        let note = "--test_split_size holds rows out of training, but without --eval_strategy nothing evaluates them";
        notes.push(note.into());
    }
    if options.evaluation.early_stopping.is_some() && !options.saving.loads_best() {
        notes
            .push("an early stop exports the last weights; --load_best_model_at_end exports the best".into());
    }
    if values.is_given(key::dataset_name) && !options.data.datasets.is_empty() {
        notes.push("the datasets: list is used in place of --dataset_name, as in TRL".into());
    }
    notes
}

/// Returns the notes for a job that only evaluates.
pub fn of_eval_job(values: &FlagValues, options: &Options) -> Vec<String> {
    let mut notes = eval_job::notes(values);
    // These choose the rows here, whatever they do in training.
    let choosing: [&Flag; 3] = [key::do_eval, key::test_split_size, key::eval_dataset_name];
    notes.extend(collect(&eval_job::own_values(values).without(&choosing), options));
    notes
}

/// Returns the note for a machine on which no GPU is visible.
pub fn without_gpus(values: &FlagValues, options: &Options) -> Option<&'static str> {
    let names_gpus =
        values.get(key::multi_gpu) || values.get(key::distributed_type) == Some(DistributedType::MultiGpu);
    (names_gpus && options.device == Device::Auto).then_some(
        "the job is set up for GPUs, but none is visible, so it runs on the CPU; --device cuda forbids that",
    )
}

/// Lists in one note the accepted flags that the user changed. An unmet request gets a note of its own.
fn accepted_flags(values: &FlagValues, options: &Options) -> Vec<String> {
    let is_changed = |flag: &Flag| {
        // `accelerate config` writes many such keys that nobody chose.
        let is_chosen = values.layer(flag) > Some(Layer::AccelerateFile);
        let (value, default) = (values.inspect(flag), flag.default_value());
        let is_turned_off = default == true && value == false;
        is_chosen && value != default && (is_turned_off || !flags::is_unset(&value))
    };
    let unmet = unmet_requests(values, options);
    let unneeded: Vec<_> = flags::of(values.method)
        .filter(|flag| flag.support == Support::Accepted && is_changed(flag))
        .filter(|flag| unmet.iter().all(|(name, _)| *name != flag.name))
        .map(Flag::spellings)
        .chain(values.idle_keys.iter().cloned())
        .collect();
    let mut notes = Vec::new();
    if !unneeded.is_empty() {
        notes.push(format!("not needed here, and without effect: {}", unneeded.join(", ")));
    }
    notes.extend(unmet.iter().map(|(name, what)| format!("--{name} {what}")));
    notes
}

fn precision(values: &FlagValues) -> Option<&'static str> {
    if asks_for_fp16(values) {
        return Some("fp16 is asked for, but the job trains in bf16, which needs no loss scaling");
    }
    match (values.get(key::mixed_precision)?, values.get(key::bf16)) {
        (MixedPrecision::No, true) if !values.is_given(key::bf16) => {
            Some("mixed_precision no leaves bf16 on, as in TRL; --bf16 false computes in fp32")
        }
        (MixedPrecision::Bf16, false) => {
            Some("mixed_precision bf16 wins over --bf16 false, as in TRL; add --mixed_precision no for fp32")
        }
        _ => None,
    }
}

/// A flag, a condition, and the text of the note that applies if the flag is given and the condition holds.
pub(super) type Rule = (&'static Flag, bool, &'static str);

fn applicable(values: &FlagValues, rules: &[Rule]) -> Vec<(&'static str, &'static str)> {
    let rules = rules.iter().filter(|&&(flag, holds, _)| holds && values.is_given(flag));
    rules.map(|&(flag, _, text)| (flag.name, text)).collect()
}

/// Returns the flags that ask for something that does not happen, each with what happens instead.
fn unmet_requests(values: &FlagValues, options: &Options) -> Vec<(&'static str, &'static str)> {
    let evaluates = options.evaluation.is_wanted();
    let pushes_checkpoints = values.get(key::push_to_hub) && values.get(key::hub_strategy) != "end";
    let resumes = options.saving.resume != Resume::default();
    let optim = values.inspect(key::optim);
    let rules: &[Rule] = &[
        (
            key::group_by_length,
            values.get(key::group_by_length),
            "groups no rows, since nothing is padded; each step takes random rows",
        ),
        (
            key::train_sampling_strategy,
            values.get(key::train_sampling_strategy) == SamplingStrategy::GroupByLength,
            "group_by_length groups no rows, since nothing is padded; each step takes random rows",
        ),
        (
            key::average_tokens_across_devices,
            !values.get(key::average_tokens_across_devices),
            match values.method {
                Method::Sft => {
                    "false does not weight the ranks equally: the loss is the mean over all targets of the step"
                }
                _ => {
                    "false does not weight the ranks equally: the loss is the mean over all rows of the step"
                }
            },
        ),
        (
            key::label_smoothing_factor,
            values.method != Method::Sft && values.get(key::label_smoothing_factor) > 0.0,
            "smooths no preference loss, as in TRL; DPO's own flag is --label_smoothing",
        ),
        (
            key::generate_during_eval,
            values.get(key::generate_during_eval),
            "generates no samples; give --sample_prompts a file of prompts",
        ),
        (
            key::truncation_mode,
            values.method == Method::Kto
                && values.get(key::truncation_mode) == Some(Truncation::KeepEnd)
                && options.data.max_prompt_length.is_none(),
            "keep_end is about the prompt, which only --max_prompt_length shortens; --max_length keeps a row's start",
        ),
        (
            key::truncation_mode,
            values.method == Method::Dpo
                && options.data.truncation_mode == Truncation::KeepStart
                && options.data.max_prompt_length.is_some(),
            "keep_start is about --max_length; --max_prompt_length always keeps a prompt's end",
        ),
        (
            key::ignore_data_skip,
            values.get(key::ignore_data_skip),
            match resumes {
                true => {
                    "does not start the epoch again: a resumed run finds its place in the data at no cost"
                }
                false => "has no effect without --resume_from_checkpoint",
            },
        ),
        (
            key::optim,
            optim == "adamw_hf",
            "adamw_hf is PyTorch's AdamW here, in which epsilon counts for less at first",
        ),
        (
            key::optim,
            optim == "adamw_torch_8bit" || optim == "adamw_torch_4bit",
            "holds the moments as bitsandbytes' adamw_8bit does, and not as torchao does",
        ),
        (
            key::save_safetensors,
            !values.get(key::save_safetensors),
            "false writes no pytorch_model.bin: weights are always safetensors",
        ),
        (
            key::save_on_each_node,
            values.get(key::save_on_each_node) && values.get(key::num_machines) > 1,
            "saves only once, so --output_dir must be a folder that all machines share",
        ),
        (key::dataset_mixture, true, "is not read, as in TRL: --dataset_name or datasets: names the data"),
        (key::cache_dir, true, "does not move the downloads; the variable HF_HOME does"),
        (
            key::do_eval,
            values.get(key::do_eval) && !evaluates,
            "evaluates nothing, as in TRL; add --eval_strategy steps or epoch",
        ),
        (
            key::do_eval,
            !values.get(key::do_eval) && evaluates,
            "false does not stop evaluation, as in TRL; leave out --eval_strategy and --eval_on_start",
        ),
        (
            key::do_predict,
            values.get(key::do_predict),
            "predicts nothing, as in TRL; `shardtune generate` runs a model",
        ),
        (
            key::hub_strategy,
            pushes_checkpoints,
            "uploads no checkpoint: only the finished model goes to the Hub",
        ),
        (
            key::logging_dir,
            reporting::reports_to(values, "tensorboard"),
            "does not move TensorBoard's files; the variable TENSORBOARD_LOGGING_DIR does",
        ),
        (
            key::use_auth_token,
            values.get(key::use_auth_token) == Some(false),
            "false does not hold back the token of HF_TOKEN or `hf auth login`",
        ),
        (
            key::use_parallelism_config,
            !values.get(key::use_parallelism_config),
            "false does not turn the --parallelism_config_* sizes off; leave them out",
        ),
    ];
    applicable(values, rules)
}

/// Returns a note for each honoured flag that the other flags leave with nothing to do.
fn ineffective_flags(values: &FlagValues, options: &Options) -> Vec<String> {
    let Options { evaluation, samples, saving, data, .. } = options;
    let judging = samples.as_ref().map_or(evaluation.cadence, |samples| samples.cadence);
    let by_steps = |cadence: &Cadence| matches!(cadence, Cadence::Every(_));
    let is_constant = values.get(key::lr_scheduler_type) == "constant";
    let (warmup_steps, warmup_ratio) =
        (values.get(key::warmup_steps) > 0.0, values.get(key::warmup_ratio) > 0.0);
    let no_warmup = "under --lr_scheduler_type constant; use constant_with_warmup";
    let (pushes, no_upload) = (values.get(key::push_to_hub), "without --push_to_hub");
    let (is_ready, not_prepared) = (values.get(key::skip_prepare_dataset), "under skip_prepare_dataset");
    let has_revision = values.get(key::model_revision).is_some_and(|revision| revision != "main");
    let rules: &[Rule] = &[
        (key::model_revision, has_revision && options.model.revision.is_none(), "on a model in a folder"),
        (key::max_length, is_ready, not_prepared),
        (key::packing, is_ready && values.get(key::packing), not_prepared),
        (key::shuffle_dataset, is_ready && values.get(key::shuffle_dataset), not_prepared),
        (key::metric_for_best_model, evaluation.cadence == Cadence::Never, "without --eval_strategy"),
        (
            key::greater_is_better,
            saving.best.is_none(),
            "without --metric_for_best_model and --eval_strategy",
        ),
        (key::save_steps, !by_steps(&saving.cadence), "without --save_strategy steps"),
        (key::eval_steps, !by_steps(&judging), "without --eval_strategy steps"),
        (
            key::early_stopping_threshold,
            evaluation.early_stopping.is_none(),
            "without --early_stopping_patience",
        ),
        (key::sample_max_new_tokens, samples.is_none(), "without --sample_prompts"),
        (key::eval_dataset_name, !evaluation.is_wanted(), "under --eval_strategy no"),
        (key::warmup_steps, warmup_steps && is_constant, no_warmup),
        (key::warmup_ratio, warmup_ratio && is_constant, no_warmup),
        (key::warmup_ratio, warmup_ratio && warmup_steps && !is_constant, "beside --warmup_steps"),
        (key::packing_strategy, !data.packing && data.eval_packing != Some(true), "without --packing"),
        (key::truncation_mode, data.packing && data.truncation_mode == Truncation::KeepEnd, "on packed rows"),
        (key::gpu_ids, options.gpu_ids.is_some() && options.device == Device::Cpu, "on the CPU"),
        (
            key::project,
            options.sinks.trackio().is_none(),
            "without --report_to trackio; W&B takes --wandb_project",
        ),
        (key::hub_model_id, !pushes, no_upload),
        (key::push_to_hub_organization, !pushes, no_upload),
        (key::hub_revision, !pushes, no_upload),
        (key::hub_private_repo, !pushes, no_upload),
        (key::hub_token, !pushes, no_upload),
    ];
    let rules = [rules, &loss::ineffective_flags(values, options)].concat();
    applicable(values, &rules).iter().map(|(name, why)| format!("--{name} has no effect {why}")).collect()
}
