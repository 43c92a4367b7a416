//! Evaluation. Every mean is over the whole set, so none depends on the batch size or the ranks.

use std::time::Instant;

use anyhow::Result;
use model::ExpertLoad;

use crate::engine::splits::SplitData;
use crate::engine::{Engine, Mode};
use crate::metrics::experts::Balance;
use crate::metrics::with_num_tokens;
use crate::objective::{Mean, Scores};

/// Returns TRL's metrics, and ours. `sources` names the data sets of a mixture, and the engine gets `batches` one at a
/// time. `rows_per_batch` only scales a speed.
pub(crate) fn evaluate(
    engine: &Engine,
    split: &SplitData,
    sources: &[String],
    batches: &[Vec<u32>],
    rows_per_batch: usize,
    tokens_trained: u64,
) -> Result<Vec<(String, f64)>> {
    let start = Instant::now();
    let (objective, spec) = (engine.model.objective, &engine.model.decoder.spec);
    let dataset = &split.dataset;
    // The losses and their denominators are by source.
    let mut losses = vec![0.0; sources.len()];
    let mut denominators = vec![0.0; sources.len()];
    let mut total = Scores::zero(objective);
    let mut load = ExpertLoad::new(spec);
    for rows in batches {
        let measured = engine.run(split, rows, Mode::Evaluate)?;
        if let Some((load, more)) = load.as_mut().zip(measured.load) {
            load.merge(&more);
        }
        for (&row, scores) in rows.iter().zip(measured.scores) {
            let row = dataset.row(row as usize);
            losses[row.source()] += scores.loss;
            denominators[row.source()] += objective.denominator(&row) as f64;
            total.add(&scores);
        }
    }
    let sums = engine
        .world
        .all_reduce_f64(&Vec::from_iter(losses.into_iter().chain(Mean::flatten(&total.metrics))))?;
    let (losses, metric_sums) = sums.split_at(sources.len());
    let balance = Balance::of(engine.world, spec, load)?;
    let seconds = start.elapsed().as_secs_f64();

    let denominator: f64 = denominators.iter().sum();
    let loss = losses.iter().sum::<f64>() / denominator;
    let mut overall = vec![
        // As in TRL, this includes any auxiliary loss. The perplexity and the losses by source do not.
        ("loss", loss + balance.loss),
        ("runtime", seconds),
        ("samples_per_second", dataset.len() as f64 / seconds),
        ("steps_per_second", dataset.len().div_ceil(rows_per_batch) as f64 / seconds),
    ];
    let values = objective.metric_values(&Mean::unflatten(metric_sums));
    let means =
        objective.metrics().iter().zip(values).filter_map(|(metric, value)| Some((metric.name, value?)));
    overall.extend(with_num_tokens(means.collect(), tokens_trained));
    overall.extend(balance.metrics.into_iter().map(|(metric, value)| (metric.name, value)));
    overall.extend(objective.derived_metrics(loss));
    let mut metrics: Vec<_> =
        overall.into_iter().map(|(key, value)| (format!("eval_{key}"), value)).collect();
    for ((source, loss), denominator) in sources.iter().zip(losses).zip(denominators) {
        if sources.len() > 1 && denominator > 0.0 {
            metrics.push((format!("eval_{source}_loss"), loss / denominator));
        }
    }
    Ok(metrics)
}
