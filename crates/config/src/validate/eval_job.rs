//! A job that only evaluates: `shardtune eval`, or `--do_train false`. It takes the flags of a job that trains.

use std::path::Path;

use anyhow::{Result, ensure};
use data::{Packing, Truncation};

use super::rows;
use crate::Method;
use crate::flags::{self, Flag, key};
use crate::options::{EvalJob, EvalRequest, Options};
use crate::values::{FlagValues, Layer};

/// Returns `None` for a job that trains.
pub(super) fn job(values: &FlagValues) -> Result<Option<EvalJob>> {
    let name = |key| values.get::<Option<String>>(key).filter(|name| !name.is_empty());
    let base = name(key::model_name_or_path);
    let request = match &values.eval_request {
        Some(request) => request.clone(),
        None if values.get(key::do_train) => return Ok(None),
        None => {
            ensure!(
                values.get(key::do_eval),
                "--do_train false leaves nothing to do; add --do_eval to evaluate the model"
            );
            let model = name(key::adapter_name_or_path).or(base.clone());
            EvalRequest { models: Vec::from_iter(model), worst_rows: 0, as_json: false }
        }
    };
    ensure!(
        base.is_some() || request.models.len() == 1 || !values.is_given(key::model_revision),
        "--model_revision is that of one model; name that one with --model_name_or_path"
    );
    ensure!(
        base.is_some() || values.method == Method::Sft,
        "{} compares a model with a reference; give --model_name_or_path the model that its run began from",
        values.method
    );
    Ok(Some(EvalJob { request, base }))
}

/// Has the evaluation split be the rows to score.
pub(super) fn choose_rows(values: &FlagValues, job: &EvalJob, options: &mut Options) -> Result<()> {
    let data = &mut options.data;
    let names_rows = rows::eval_dataset_name(values).is_some()
        || data.test_split_size.is_some()
        || values.is_given(key::dataset_test_split);
    let is_one_file = data.dataset_name.as_ref().is_some_and(|name| Path::new(name).is_file());
    let wants_test_split = (options.evaluation.is_wanted() || values.get(key::do_eval)) && !is_one_file;
    data.evaluates_train_split = !names_rows && !wants_test_split;

    data.records_places = job.request.worst_rows > 0;
    if data.records_places && data.eval_packing.unwrap_or(data.packing) {
        ensure!(
            data.packing_strategy == Packing::Bfd,
            "--worst_rows lists whole rows, which this --packing_strategy cuts; add --eval_packing false"
        );
        // Best-fit packing keeps the start of each row and changes no loss.
        (data.eval_packing, data.truncation_mode) = (Some(false), Truncation::KeepStart);
    }
    Ok(())
}

/// Lists the flags that only training reads.
fn training_flags(values: &FlagValues) -> Vec<&'static Flag> {
    let whole_sections = ["Training", "LoRA", "Logging", "Output"].into_iter().flat_map(flags::in_section);
    let others: [&Flag; 12] = [
        key::dtype,
        key::use_cache,
        key::shuffle_dataset,
        key::data_seed,
        key::dataloader_drop_last,
        key::activation_checkpointing,
        key::eval_steps,
        key::eval_delay,
        key::early_stopping_patience,
        key::early_stopping_threshold,
        key::sample_prompts,
        key::sample_max_new_tokens,
    ];
    let mut read: Vec<&Flag> =
        vec![key::seed, key::loss_type, key::label_smoothing_factor, key::disable_tqdm];
    if values.method != Method::Sft {
        read.extend::<[&Flag; 2]>([key::per_device_train_batch_size, key::gradient_accumulation_steps]);
    }
    if values.method != Method::Sft || values.eval_request.is_none() {
        read.push(key::adapter_name_or_path);
    }
    // Several machines meet through that folder.
    if values.get(key::num_machines) > 1 {
        read.push(key::output_dir);
    }
    whole_sections.chain(others).filter(|flag| read.iter().all(|read| read.name != flag.name)).collect()
}

/// Returns the values that the job reads, so that no rule of training refuses it or notes anything.
pub(super) fn own_values(values: &FlagValues) -> FlagValues {
    let mut unread = training_flags(values);
    // The job may be one rank of torchrun's, whose machines --num_machines does not count.
    unread.retain(|flag| flag.name != key::output_dir.name);
    values.without(&unread)
}

/// Names the flags on the command line that only training reads. A configuration file is meant to have such flags.
pub(super) fn notes(values: &FlagValues) -> Vec<String> {
    let is_typed = |flag: &&Flag| values.layer(flag) == Some(Layer::CommandLine);
    let idle = Vec::from_iter(
        training_flags(values).into_iter().filter(is_typed).map(|flag| format!("--{}", flag.name)),
    );
    let mut notes = Vec::new();
    if values.eval_request.is_none() {
        notes.push("do_train is false, so the model is only evaluated".to_owned());
    }
    if !idle.is_empty() {
        notes.push(format!("nothing is trained, so these have no effect: {}", idle.join(", ")));
    }
    notes
}
