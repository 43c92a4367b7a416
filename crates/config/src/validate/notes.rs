//! Notes for the user about flags that do less than they seem to, or something else.

use data::Truncation;

use super::{method, placement};
use crate::compat::{deepspeed, peft};
use crate::flags::value_types::{DistributedType, MixedPrecision};
use crate::flags::{self, Flag, Support, key};
use crate::options::{Cadence, Device, Options};
use crate::values::{FlagValues, Layer};

pub fn collect(values: &FlagValues, options: &Options) -> Vec<String> {
    let mut notes = accepted_flags(values, options);
    notes.extend(precision(values).map(str::to_owned));
    notes.extend(ineffective_flags(values, options));
    notes.extend(deepspeed::note(values, options));
    notes.extend(peft::note(values, options));
    notes.extend(method::note(values, options));
    notes.extend(placement::note(values));
    notes.extend(options.sinks.trackio().map(|report::TrackioConfig { project, folder }| {
        format!("Trackio's project {project:?} is written to {folder} and to no Space or server; `trackio show` opens it")
    }));
    if is_in_sweep() && !reports_to(values, "wandb") {
        notes.push("WANDB_SWEEP_ID is set, but without --report_to wandb the sweep gets no results".into());
    }
    if values.is_given(key::test_split_size) && !options.evaluation.is_wanted() {
        let note = "--test_split_size holds rows out of training, but without --eval_strategy nothing evaluates them";
        notes.push(note.into());
    }
    if values.is_given(key::dataset_name) && !options.data.datasets.is_empty() {
        notes.push("the datasets: list is used in place of --dataset_name, as in TRL".into());
    }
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
    let unneeded: Vec<_> = flags::all()
        .filter(|flag| flag.support == Support::Accepted && is_changed(flag))
        .filter(|flag| unmet.iter().all(|(name, _)| *name != flag.name))
        .map(Flag::spellings)
        .collect();
    let mut notes = Vec::new();
    if !unneeded.is_empty() {
        notes.push(format!("not needed here, and without effect: {}", unneeded.join(", ")));
    }
    notes.extend(unmet.iter().map(|(name, what)| format!("--{name} {what}")));
    notes
}

fn precision(values: &FlagValues) -> Option<&'static str> {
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

fn is_in_sweep() -> bool {
    std::env::var_os("WANDB_SWEEP_ID").is_some_and(|id| !id.is_empty())
}

/// `sink` must be one of those that `all` stands for.
fn reports_to(values: &FlagValues, sink: &str) -> bool {
    values.get(key::report_to).iter().any(|name| name == sink || name == "all")
}

/// A flag, a condition, and the text of the note that applies if the flag is given and the condition holds.
type Rule = (&'static Flag, bool, &'static str);

fn applicable(values: &FlagValues, rules: &[Rule]) -> Vec<(&'static str, &'static str)> {
    let rules = rules.iter().filter(|&&(flag, holds, _)| holds && values.is_given(flag));
    rules.map(|&(flag, _, text)| (flag.name, text)).collect()
}

/// Returns the accepted flags that ask for something that does not happen, each with what happens instead.
fn unmet_requests(values: &FlagValues, options: &Options) -> Vec<(&'static str, &'static str)> {
    let evaluates = options.evaluation.is_wanted();
    let pushes_checkpoints = values.get(key::push_to_hub) && values.get(key::hub_strategy) != "end";
    let rules: &[Rule] = &[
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
            reports_to(values, "tensorboard"),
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
    let Options { evaluation, saving, data, .. } = options;
    let by_steps = |cadence: &Cadence| matches!(cadence, Cadence::Every(_));
    let is_constant = values.get(key::lr_scheduler_type) == "constant";
    let (warmup_steps, warmup_ratio) =
        (values.get(key::warmup_steps) > 0.0, values.get(key::warmup_ratio) > 0.0);
    let no_warmup = "under --lr_scheduler_type constant; use constant_with_warmup";
    let (pushes, no_upload) = (values.get(key::push_to_hub), "without --push_to_hub");
    let rules: &[Rule] = &[
        (key::metric_for_best_model, evaluation.cadence == Cadence::Never, "without --eval_strategy"),
        (
            key::greater_is_better,
            saving.best.is_none(),
            "without --metric_for_best_model and --eval_strategy",
        ),
        (key::save_steps, !by_steps(&saving.cadence), "without --save_strategy steps"),
        (key::eval_steps, !by_steps(&evaluation.cadence), "without --eval_strategy steps"),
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
            "without --report_to trackio; W&B reads WANDB_PROJECT",
        ),
        (key::hub_model_id, !pushes, no_upload),
        (key::hub_revision, !pushes, no_upload),
        (key::hub_private_repo, !pushes, no_upload),
        (key::hub_token, !pushes, no_upload),
    ];
    applicable(values, rules).iter().map(|(name, why)| format!("--{name} has no effect {why}")).collect()
}
