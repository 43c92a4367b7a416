//! The flags that name the data, and that shape its rows.

use anyhow::{Result, ensure};
use data::{DataOptions, RowKind, Truncation};

use super::threads;
use crate::Method;
use crate::flags::{Key, key};
use crate::values::FlagValues;

/// The rows of each split that `--sanity_check` kept in TRL 0.8 and 0.9.
const SANITY_CHECK_ROWS: usize = 50;

pub(super) fn data(values: &FlagValues, only_evaluates: bool) -> Result<DataOptions> {
    let datasets = values.get(key::datasets).unwrap_or_default();
    let dataset_name = values.get(key::dataset_name).filter(|name| !name.is_empty());
    let names_data = dataset_name.is_some() || !datasets.is_empty();
    ensure!(
        names_data || !values.is_given(key::dataset_mixture),
        "dataset_mixture and dataset_mixer are not read: list the data under datasets:, each entry with its path and \
         split, or give --dataset_name"
    );
    let needs_no_more = only_evaluates && eval_dataset_name(values).is_some();
    ensure!(
        names_data || needs_no_more,
        "--dataset_name is required: a file, a folder, or a name on the Hub"
    );
    let prepares = !values.get(key::skip_prepare_dataset);
    let (chat_template, chat_template_path) = chat_template(values)?;
    Ok(DataOptions {
        row_kind: match values.method {
            Method::Sft => RowKind::Supervised,
            Method::Dpo => RowKind::Paired,
            Method::Kto => RowKind::Unpaired,
        },
        max_prompt_length: values.get(key::max_prompt_length),
        max_completion_length: values.get(key::max_completion_length),
        dataset_name: dataset_name.filter(|_| datasets.is_empty()),
        dataset_config: values.get(key::dataset_config),
        data_files: values.get(key::data_files),
        eval_dataset_name: eval_dataset_name(values),
        dataset_streaming: values.get(key::dataset_streaming),
        dataset_train_split: split(values, key::dataset_train_split)?,
        dataset_test_split: split(values, key::dataset_test_split)?,
        datasets,
        test_split_size: values.get(key::test_split_size),
        dataset_text_field: values.get(key::dataset_text_field),
        prompt_template: values.get(key::prompt_template),
        completion_template: values.get(key::completion_template),
        allow_lost_content: values.get(key::allow_lost_content),
        max_length: values.get(key::max_length).filter(|_| prepares),
        truncation_mode: truncation(values)?,
        packing: values.get(key::packing) && prepares,
        packing_strategy: values.get(key::packing_strategy),
        eval_packing: values.get(key::eval_packing).filter(|_| prepares),
        completion_only_loss: values.get(key::completion_only_loss),
        assistant_only_loss: values.get(key::assistant_only_loss),
        chat_template,
        chat_template_path,
        eos_token: values.get(key::eos_token),
        pad_token: values.get(key::pad_token).filter(|token| !token.is_empty()),
        additional_special_tokens: values.get(key::additional_special_tokens).unwrap_or_default(),
        shuffle_dataset: values.get(key::shuffle_dataset) && prepares,
        seed: values.get(key::seed),
        dataset_num_proc: threads(values, key::dataset_num_proc)?,
        ..DataOptions::default()
    })
}

fn split(values: &FlagValues, key: &Key<String>) -> Result<String> {
    let split = values.get(key);
    if !values.get(key::sanity_check) {
        return Ok(split);
    }
    let is_plain = !split.contains(['[', '+'])
        && !values.is_given(key::datasets)
        && !values.is_given(key::test_split_size)
        && eval_dataset_name(values).is_none();
    ensure!(
        is_plain,
        "--sanity_check takes the first rows of two whole splits of --dataset_name; leave it out, and slice each split \
         yourself, as in 'train[:{SANITY_CHECK_ROWS}]'"
    );
    Ok(format!("{split}[:{SANITY_CHECK_ROWS}]"))
}

/// Returns which end of a row `--max_length` keeps.
fn truncation(values: &FlagValues) -> Result<Truncation> {
    let mode = values.get(key::truncation_mode);
    if values.method != Method::Kto {
        return Ok(mode.unwrap_or(Truncation::KeepStart));
    }
    // Every release of KTO that had the flag applied it to the prompt alone.
    ensure!(
        mode != Some(Truncation::KeepStart) || values.get(key::max_prompt_length).is_none(),
        "--truncation_mode keep_start would keep the start of a long prompt, but --max_prompt_length always keeps its \
         end; leave one out"
    );
    Ok(Truncation::KeepStart)
}

/// Returns the text of a chat template and the path of one. If both are given, the later source wins.
fn chat_template(values: &FlagValues) -> Result<(Option<String>, Option<String>)> {
    let (text, path) = (values.get(key::chat_template), values.get(key::chat_template_path));
    let (text_layer, path_layer) = (values.layer(key::chat_template), values.layer(key::chat_template_path));
    let Some(text) = text.filter(|_| text_layer >= path_layer) else { return Ok((None, path)) };
    ensure!(
        text_layer > path_layer,
        "--chat_template and --chat_template_path each give a template; leave one out"
    );
    ensure!(
        text.contains("{{") || text.contains("{%"),
        "--chat_template takes Jinja, and not a template's name. Leave it out for the model's own, or give \
         --chat_template_path a file or a model that has the template"
    );
    Ok((Some(text), None))
}

pub(super) fn eval_dataset_name(values: &FlagValues) -> Option<String> {
    values.get(key::eval_dataset_name).filter(|name| !name.is_empty())
}
