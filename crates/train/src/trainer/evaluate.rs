//! Evaluation. Every mean is over all targets of the set, so none depends on the batch size or the ranks.

use std::time::Instant;

use anyhow::Result;
use data::Dataset;

use crate::engine::{Engine, Mode};

/// Rows dealt at once for each rank: enough to fill the micro-batches evenly.
const ROWS_PER_RANK: usize = 256;

/// TRL's keys, and ours. `sources` names the data sets of a mixture; `rows_per_batch` only scales a speed.
pub(crate) fn evaluate(
    engine: &Engine,
    dataset: &Dataset,
    sources: &[String],
    rows_per_batch: usize,
    tokens_trained: u64,
) -> Result<Vec<(String, f64)>> {
    let (start, rows_at_once) = (Instant::now(), ROWS_PER_RANK * engine.world.size());
    let (mut losses, mut targets) = (vec![0.0; sources.len()], vec![0.0; sources.len()]);
    let (mut hits, mut entropy) = (0.0, 0.0);
    for first in (0..dataset.len()).step_by(rows_at_once) {
        let rows: Vec<u32> = (first as u32..dataset.len().min(first + rows_at_once) as u32).collect();
        for (&row, scores) in rows.iter().zip(engine.run(dataset, &rows, Mode::Evaluate)?) {
            let row = dataset.row(row as usize);
            losses[row.source()] += scores.loss;
            targets[row.source()] += row.target_count() as f64;
            hits += scores.hits;
            entropy += scores.entropy;
        }
    }
    let sums = engine.world.all_reduce_f64(&[&[hits, entropy], &losses[..]].concat())?;
    let (hits, entropy, losses) = (sums[0], sums[1], &sums[2..]);
    let (all_targets, seconds) = (targets.iter().sum::<f64>(), start.elapsed().as_secs_f64());
    let loss = losses.iter().sum::<f64>() / all_targets;
    let overall = [
        ("loss", loss),
        ("runtime", seconds),
        ("samples_per_second", dataset.len() as f64 / seconds),
        ("steps_per_second", dataset.len().div_ceil(rows_per_batch) as f64 / seconds),
        ("entropy", entropy / all_targets),
        ("num_tokens", tokens_trained as f64),
        ("mean_token_accuracy", hits / all_targets),
        ("perplexity", loss.exp()),
    ];
    let mut metrics = overall.map(|(key, value)| (format!("eval_{key}"), value)).to_vec();
    for ((source, loss), targets) in sources.iter().zip(losses).zip(targets) {
        if sources.len() > 1 && targets > 0.0 {
            metrics.push((format!("eval_{source}_loss"), loss / targets));
        }
    }
    Ok(metrics)
}
