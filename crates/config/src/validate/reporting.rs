//! The flags that choose and set up the sinks.

use anyhow::{Result, ensure};
use report::SinkConfig;

use crate::flags::{Key, key};
use crate::values::FlagValues;

/// The loggers of transformers that have no sink here. A missing logger cannot change the result.
const OTHER_LOGGERS: &[&str] = &[
    "azure_ml",
    "clearml",
    "codecarbon",
    "comet_ml",
    "dagshub",
    "dvclive",
    "flyte",
    "kubeflow",
    "mlflow",
    "neptune",
    "swanlab",
];
/// Each flag takes the place of a variable.
const WANDB_FLAGS: [(&Key<Option<String>>, &str); 3] = [
    (key::wandb_project, "WANDB_PROJECT"),
    (key::wandb_entity, "WANDB_ENTITY"),
    (key::wandb_run_group, "WANDB_RUN_GROUP"),
];

pub(super) fn sinks(values: &FlagValues) -> Result<SinkConfig> {
    let (sinks, others) = loggers(values);
    for name in others {
        ensure!(
            OTHER_LOGGERS.contains(&name.as_str()),
            "--report_to {name} is refused: give --report_to any of {}",
            SinkConfig::NAMES.join(", ")
        );
    }
    let given = WANDB_FLAGS.iter().filter_map(|&(flag, variable)| Some((variable, values.get(flag)?)));
    // As in W&B's own client, a trial stays where its agent has put it.
    let variables: Vec<_> = given.filter(|(_, value)| !value.is_empty() && !is_in_sweep()).collect();
    SinkConfig::new(&sinks, &values.get(key::project), &hub::hf_home(), &variables)
}

pub(super) fn notes(values: &FlagValues, sinks: &SinkConfig) -> Vec<String> {
    let mut notes = Vec::new();
    let (_, others) = loggers(values);
    if !others.is_empty() {
        notes.push(format!(
            "nothing is reported to {}: --report_to serves wandb, tensorboard and trackio, and events.jsonl in \
             --output_dir has every metric",
            others.join(" or ")
        ));
    }
    notes.extend(sinks.trackio().map(|report::TrackioConfig { project, folder }| {
        format!("Trackio's project {project:?} is written to {folder} and to no Space or server; `trackio show` opens it")
    }));
    let reports_to_wandb = reports_to(values, "wandb");
    if is_in_sweep() && !reports_to_wandb {
        notes.push("WANDB_SWEEP_ID is set, but without --report_to wandb the sweep gets no results".into());
    }
    if is_in_sweep() || !reports_to_wandb {
        let why = if reports_to_wandb { "in a sweep" } else { "without --report_to wandb" };
        let given = WANDB_FLAGS.iter().filter(|(flag, _)| values.is_given(flag));
        notes.extend(given.map(|(flag, _)| format!("--{} has no effect {why}", flag.name)));
    }
    notes
}

/// `sink` must be one of those that `all` stands for.
pub(super) fn reports_to(values: &FlagValues, sink: &str) -> bool {
    loggers(values).0.iter().any(|name| name == sink || name == "all")
}

/// Splits `--report_to` into the names that [`SinkConfig`] takes and the rest.
fn loggers(values: &FlagValues) -> (Vec<String>, Vec<String>) {
    let names = values.get(key::report_to).into_iter().map(|name| name.to_lowercase());
    names.partition(|name| SinkConfig::NAMES.contains(&name.as_str()))
}

fn is_in_sweep() -> bool {
    std::env::var_os("WANDB_SWEEP_ID").is_some_and(|id| !id.is_empty())
}
