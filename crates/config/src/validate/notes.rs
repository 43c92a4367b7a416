//! What the user should know about flags that do less, or other, than they seem to.

use crate::Options;
use crate::options::{Cadence, Device};
use anyhow::Result;
use data::Truncation;

use crate::compat::{deepspeed, peft};
use crate::flags::{self, Fate};
use crate::layering::{Layer, Settings};
use crate::validate::placement;

pub fn about(settings: &Settings, options: &Options) -> Result<Vec<String>> {
    let mut notes = Vec::new();
    // `accelerate config` writes many such keys that nobody chose.
    let is_changed = |flag: &&flags::Flag| {
        let (value, is_chosen) =
            (settings.value(flag), settings.layer(flag.name) > Some(Layer::AccelerateFile));
        let is_turned_off = flag.default_value() == true && value == false;
        is_chosen && value != flag.default_value() && (is_turned_off || !flags::says_nothing(&value))
    };
    let unmet = unmet(settings, options)?;
    let idle = flags::all().filter(|flag| flag.fate == Fate::Accepted).filter(is_changed);
    let idle = idle.filter(|flag| unmet.iter().all(|(name, _)| *name != flag.name));
    let idle: Vec<_> = idle.map(flags::Flag::spellings).collect();
    if !idle.is_empty() {
        notes.push(format!("not needed here, and without effect: {}", idle.join(", ")));
    }
    notes.extend(unmet.iter().map(|(flag, what)| format!("--{flag} {what}")));
    let mixed: Option<String> = settings.get("mixed_precision")?;
    match (mixed.as_deref(), settings.get("bf16")?) {
        (Some("no"), true) if settings.layer("bf16").is_none() => {
            notes.push("mixed_precision no leaves bf16 on, as in TRL; --bf16 false computes in fp32".into());
        }
        (Some("bf16"), false) => {
            notes.push(
                "mixed_precision bf16 wins over --bf16 false, as in TRL; add --mixed_precision no for fp32"
                    .into(),
            );
        }
        _ => {}
    }
    notes.extend(outweighed(settings, options)?);
    notes.extend(deepspeed::note(settings, options)?);
    notes.extend(peft::note(settings, options));
    notes.extend(placement::note(settings)?);
    notes.extend(options.sinks.trackio().map(|report::TrackioConfig { project, folder }| {
        format!("Trackio's project {project:?} is written to {folder} and to no Space or server; `trackio show` opens it")
    }));
    if is_in_sweep() && !reports_to(settings, "wandb")? {
        notes.push("WANDB_SWEEP_ID is set, but without --report_to wandb the sweep gets no results".into());
    }
    if settings.layer("test_split_size").is_some() && !options.evaluation.is_wanted() {
        notes.push("--test_split_size holds rows out of training, but without --eval_strategy nothing evaluates them".into());
    }
    if settings.layer("dataset_name").is_some() && !options.data.datasets.is_empty() {
        notes.push("the datasets: list is used in place of --dataset_name, as in TRL".into());
    }
    Ok(notes)
}

/// For a machine on which no GPU is visible.
pub fn without_gpus(settings: &Settings, options: &Options) -> Result<Option<&'static str>> {
    let kind: Option<String> = settings.get("distributed_type")?;
    let names_gpus = settings.get("multi_gpu")? || kind.as_deref() == Some("MULTI_GPU");
    Ok((names_gpus && options.device == Device::Auto).then_some(
        "the job is set up for GPUs, but none is visible, so it runs on the CPU; --device cuda forbids that",
    ))
}

fn is_in_sweep() -> bool {
    std::env::var_os("WANDB_SWEEP_ID").is_some_and(|id| !id.is_empty())
}

/// For the sinks that `all` stands for.
fn reports_to(settings: &Settings, sink: &str) -> Result<bool> {
    Ok(settings.get::<Vec<String>>("report_to")?.iter().any(|name| name == sink || name == "all"))
}

/// Accepted flags whose value asks for something that does not happen, each with what happens instead.
fn unmet(settings: &Settings, options: &Options) -> Result<Vec<(&'static str, &'static str)>> {
    let is = |flag: &str, value: bool| anyhow::Ok(settings.get::<Option<bool>>(flag)? == Some(value));
    let evaluates = options.evaluation.is_wanted();
    let pushes_checkpoints = is("push_to_hub", true)? && settings.get::<String>("hub_strategy")? != "end";
    let rules = [
        (
            "do_eval",
            is("do_eval", true)? && !evaluates,
            "evaluates nothing, as in TRL; add --eval_strategy steps or epoch",
        ),
        (
            "do_eval",
            is("do_eval", false)? && evaluates,
            "false does not stop evaluation, as in TRL; leave out --eval_strategy and --eval_on_start",
        ),
        (
            "do_predict",
            is("do_predict", true)?,
            "predicts nothing, as in TRL; `shardtune generate` runs a model",
        ),
        (
            "hub_strategy",
            pushes_checkpoints,
            "uploads no checkpoint: only the finished model goes to the Hub",
        ),
        (
            "logging_dir",
            reports_to(settings, "tensorboard")?,
            "does not move TensorBoard's files; the variable TENSORBOARD_LOGGING_DIR does",
        ),
        (
            "use_auth_token",
            is("use_auth_token", false)?,
            "false does not hold back the token of HF_TOKEN or `hf auth login`",
        ),
        (
            "use_parallelism_config",
            is("use_parallelism_config", false)?,
            "false does not turn the --parallelism_config_* sizes off; leave them out",
        ),
    ];
    let given = rules.into_iter().filter(|&(flag, is_unmet, _)| is_unmet && settings.layer(flag).is_some());
    Ok(given.map(|(flag, _, what)| (flag, what)).collect())
}

/// Flags that are honoured, but that others leave with nothing to do.
fn outweighed(settings: &Settings, options: &Options) -> Result<Vec<String>> {
    let Options { evaluation, saving, data, .. } = options;
    let by_steps = |cadence: &Cadence| matches!(cadence, Cadence::Every(_));
    let is_constant = settings.get::<String>("lr_scheduler_type")? == "constant";
    let (warmup_steps, warmup_ratio) =
        (settings.get::<f64>("warmup_steps")? > 0.0, settings.get::<f64>("warmup_ratio")? > 0.0);
    let no_warmup = "under --lr_scheduler_type constant; use constant_with_warmup";
    let rules = [
        ("metric_for_best_model", evaluation.cadence == Cadence::Never, "without --eval_strategy"),
        ("greater_is_better", saving.best.is_none(), "without --metric_for_best_model and --eval_strategy"),
        ("save_steps", !by_steps(&saving.cadence), "without --save_strategy steps"),
        ("eval_steps", !by_steps(&evaluation.cadence), "without --eval_strategy steps"),
        ("eval_dataset_name", !evaluation.is_wanted(), "under --eval_strategy no"),
        ("warmup_steps", warmup_steps && is_constant, no_warmup),
        ("warmup_ratio", warmup_ratio && is_constant, no_warmup),
        ("warmup_ratio", warmup_ratio && warmup_steps && !is_constant, "beside --warmup_steps"),
        ("packing_strategy", !data.packing && data.eval_packing != Some(true), "without --packing"),
        ("truncation_mode", data.packing && data.truncation_mode == Truncation::KeepEnd, "on packed rows"),
        ("gpu_ids", options.gpu_ids.is_some() && options.device == Device::Cpu, "on the CPU"),
        (
            "project",
            options.sinks.trackio().is_none(),
            "without --report_to trackio; W&B reads WANDB_PROJECT",
        ),
    ];
    let pushes: bool = settings.get("push_to_hub")?;
    let of_upload = ["hub_model_id", "hub_revision", "hub_private_repo", "hub_token"]
        .map(|flag| (flag, !pushes, "without --push_to_hub"));
    let broken = rules
        .into_iter()
        .chain(of_upload)
        .filter(|&(flag, is_idle, _)| is_idle && settings.layer(flag).is_some());
    Ok(broken.map(|(flag, _, why)| format!("--{flag} has no effect {why}")).collect())
}
