//! What the user should know about flags that do less, or other, than they seem to.

use anyhow::Result;
use train::Options;
use train::options::Cadence;

use crate::flags::{self, Fate};
use crate::settings::{Layer, Settings};
use crate::{deepspeed, lora};

pub(crate) fn about(settings: &Settings, options: &Options) -> Result<Vec<String>> {
    let mut notes = Vec::new();
    // `accelerate config` writes many such keys that nobody chose.
    let is_changed = |flag: &&flags::Flag| {
        let (value, is_chosen) =
            (settings.value(flag), settings.layer(flag.name) > Some(Layer::AccelerateFile));
        is_chosen && value != flag.default_value() && !flags::says_nothing(&value)
    };
    let idle = flags::all().filter(|flag| flag.fate == Fate::Accepted).filter(is_changed);
    let idle: Vec<_> = idle.map(|flag| format!("--{}", flag.name)).collect();
    if !idle.is_empty() {
        notes.push(format!("not needed here, and without effect: {}", idle.join(", ")));
    }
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
    if settings.layer("metric_for_best_model").is_some() && options.evaluation.cadence == Cadence::Never {
        notes.push("--metric_for_best_model has no effect without --eval_strategy".into());
    }
    if settings.layer("test_split_size").is_some() && !options.evaluation.is_wanted() {
        notes.push("--test_split_size holds rows out of training, but without --eval_strategy nothing evaluates them".into());
    }
    if settings.layer("greater_is_better").is_some() && options.saving.best.is_none() {
        notes.push(
            "--greater_is_better has no effect without --metric_for_best_model and --eval_strategy".into(),
        );
    }
    if settings.layer("save_steps").is_some() && !matches!(options.saving.cadence, Cadence::Every(_)) {
        notes.push("--save_steps has no effect without --save_strategy steps".into());
    }
    notes.extend(deepspeed::note(settings, options)?);
    notes.extend(lora::note(settings, options));
    if settings.layer("eval_steps").is_some() && options.evaluation.cadence == Cadence::Never {
        notes.push("--eval_steps has no effect without --eval_strategy steps".into());
    }
    if settings.layer("dataset_name").is_some() && !options.data.datasets.is_empty() {
        notes.push("the datasets: list is used in place of --dataset_name, as in TRL".into());
    }
    Ok(notes)
}
