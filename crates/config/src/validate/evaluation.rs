//! The flags by which a run is judged: evaluation, the best model, early stopping and samples.

use anyhow::{Result, ensure};

use super::{cadence, expand_home, rows, steps};
use crate::Method;
use crate::flags::key;
use crate::flags::value_types::IntervalStrategy;
use crate::options::{BestModel, Cadence, EarlyStopping, Evaluation, Samples};
use crate::values::FlagValues;

pub(super) fn evaluation(values: &FlagValues) -> Result<Evaluation> {
    // A user who names evaluation data wants it evaluated.
    let is_implied = !values.is_given(key::eval_strategy) && rows::eval_dataset_name(values).is_some();
    let cadence = match (implied_cadence(values), values.get(key::eval_strategy)) {
        (implied, _) if is_implied => implied,
        (interval @ Cadence::Every(_), IntervalStrategy::Steps) => interval,
        _ => cadence(values, key::eval_strategy, key::logging_steps)?,
    };
    let threshold = values.get(key::early_stopping_threshold);
    let early_stopping =
        values.get(key::early_stopping_patience).map(|patience| EarlyStopping { patience, threshold });
    ensure!(
        early_stopping.is_none() || cadence != Cadence::Never,
        "--early_stopping_patience counts evaluations, so it needs --eval_strategy steps or epoch"
    );
    Ok(Evaluation {
        cadence,
        on_start: values.get(key::eval_on_start),
        delay: values.get(key::eval_delay),
        early_stopping,
    })
}

/// Returns the cadence of something that is asked for without `--eval_strategy`.
fn implied_cadence(values: &FlagValues) -> Cadence {
    values.get(key::eval_steps).and_then(steps).map_or(Cadence::EveryEpoch, Cadence::Every)
}

pub(super) fn samples(values: &FlagValues) -> Result<Option<Samples>> {
    let max_new_tokens = values.get(key::sample_max_new_tokens);
    let cadence = match evaluation(values)?.cadence {
        Cadence::Never => implied_cadence(values),
        cadence => cadence,
    };
    let prompts = values.get(key::sample_prompts).filter(|path| !path.as_os_str().is_empty());
    Ok(prompts.map(|path| Samples { prompts: expand_home(path), max_new_tokens, cadence }))
}

pub(super) fn best_model(values: &FlagValues) -> Result<Option<BestModel>> {
    let (strategy, load_at_end) = (values.get(key::save_strategy), values.get(key::load_best_model_at_end));
    let always_saved = load_at_end || strategy == IntervalStrategy::Best;
    let flag = if load_at_end { "--load_best_model_at_end" } else { "--save_strategy best" };
    let evaluates = evaluation(values)?.cadence != Cadence::Never;
    ensure!(evaluates || !always_saved, "{flag} needs --eval_strategy steps or epoch");
    ensure!(
        strategy != IntervalStrategy::No || !load_at_end,
        "{flag} needs checkpoints; give --save_strategy best"
    );
    let metric = values.get(key::metric_for_best_model);
    let needs_metric = always_saved || values.get(key::early_stopping_patience).is_some();
    let Some(metric) = metric.or(needs_metric.then(|| "loss".into())).filter(|_| evaluates) else {
        return Ok(None);
    };
    let should_rise = match values.method {
        // transformers' rule would make the highest perplexity the best.
        Method::Sft => metric.ends_with("accuracy"),
        Method::Dpo | Method::Kto => !metric.ends_with("loss"),
    };
    Ok(Some(BestModel {
        greater_is_better: values.get(key::greater_is_better).unwrap_or(should_rise),
        metric: format!("eval_{}", metric.strip_prefix("eval_").unwrap_or(&metric)),
        always_saved,
        load_at_end,
    }))
}
