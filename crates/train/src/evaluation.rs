//! Evaluation. Every mean is over the whole set, so none depends on the batch size or the ranks.

use std::time::Instant;

use anyhow::Result;
use model::ExpertLoad;

use crate::engine::splits::SplitData;
use crate::engine::{Engine, Mode};
use crate::metrics::experts::Balance;
use crate::metrics::with_num_tokens;
use crate::objective::{Mean, Scores};

/// One rank's sums over the rows that have run. All ranks make the same calls.
pub(crate) struct Evaluation<'a> {
    engine: &'a Engine<'a>,
    split: &'a SplitData,
    /// These name the data sets of a mixture. The losses and their denominators are by source.
    sources: &'a [String],
    losses: Vec<f64>,
    denominators: Vec<f64>,
    total: Scores,
    load: Option<ExpertLoad>,
    started: Instant,
}

impl<'a> Evaluation<'a> {
    pub(crate) fn new(engine: &'a Engine<'a>, split: &'a SplitData, sources: &'a [String]) -> Self {
        Self {
            engine,
            split,
            sources,
            losses: vec![0.0; sources.len()],
            denominators: vec![0.0; sources.len()],
            total: Scores::zero(engine.model.objective),
            load: ExpertLoad::new(&engine.model.decoder.spec),
            started: Instant::now(),
        }
    }

    /// Runs a batch of rows, and returns this rank's part of each one's summed loss.
    pub(crate) fn add(&mut self, rows: &[u32]) -> Result<Vec<f64>> {
        let measured = self.engine.run(self.split, rows, Mode::Evaluate)?;
        if let Some((load, more)) = self.load.as_mut().zip(measured.load) {
            load.merge(&more);
        }
        for (&row, scores) in rows.iter().zip(&measured.scores) {
            let row = self.split.dataset.row(row as usize);
            self.losses[row.source()] += scores.loss;
            self.denominators[row.source()] += self.engine.model.objective.denominator(&row) as f64;
            self.total.add(scores);
        }
        Ok(measured.scores.iter().map(|scores| scores.loss).collect())
    }

    /// Returns TRL's metrics, and ours. `rows_per_batch` only scales a speed.
    pub(crate) fn metrics(
        self,
        rows_per_batch: usize,
        tokens_trained: Option<u64>,
    ) -> Result<Vec<(String, f64)>> {
        let Self { engine, split, sources, losses, denominators, total, load, started } = self;
        let (objective, rows) = (engine.model.objective, split.dataset.len());
        let own = Vec::from_iter(losses.into_iter().chain(Mean::flatten(&total.metrics)));
        let sums = engine.world.all_reduce_f64(&own)?;
        let (losses, metric_sums) = sums.split_at(sources.len());
        let balance = Balance::of(engine.world, &engine.model.decoder.spec, load)?;
        let seconds = started.elapsed().as_secs_f64();

        let denominator: f64 = denominators.iter().sum();
        let loss = losses.iter().sum::<f64>() / denominator;
        let mut overall = vec![
            // As in TRL, this includes any auxiliary loss. The perplexity and the losses by source do not.
            ("loss", loss + balance.loss),
            ("runtime", seconds),
            ("samples_per_second", rows as f64 / seconds),
            ("steps_per_second", rows.div_ceil(rows_per_batch) as f64 / seconds),
        ];
        let values = objective.metric_values(&Mean::unflatten(metric_sums));
        let means =
            objective.metrics().iter().zip(values).filter_map(|(metric, value)| Some((metric.name, value?)));
        overall.extend(match tokens_trained {
            Some(tokens) => with_num_tokens(means.collect(), tokens),
            None => means.collect(),
        });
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
}
