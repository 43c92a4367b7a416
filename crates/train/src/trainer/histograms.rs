//! The histograms of `WANDB_WATCH`. Each rank bins its own slices, and only the counts are all-reduced.

use anyhow::Result;
use fsdp::State;
use report::{Histogram, Watch};

use crate::engine::Engine;

/// Gradients are those of the whole step before clipping; weights are those that the step ran with.
pub(crate) fn histograms(engine: &Engine, watch: Watch) -> Result<Vec<Histogram>> {
    let mut histograms = Vec::new();
    for (wanted, state, prefix) in
        [(watch.gradients, State::Gradients, "gradients"), (watch.parameters, State::Weights, "parameters")]
    {
        if wanted {
            histograms.extend(of_state(engine, state, prefix)?);
        }
    }
    Ok(histograms)
}

fn of_state(engine: &Engine, state: State, prefix: &str) -> Result<Vec<Histogram>> {
    let parameters = &engine.model.decoder.parameters;
    let mut ranges = vec![[f64::INFINITY, f64::NEG_INFINITY]; parameters.len()];
    let widen =
        |[min, max]: &mut [f64; 2], [low, high]: [f64; 2]| (*min, *max) = (min.min(low), max.max(high));
    engine.model.params.save(
        state,
        |_| true,
        |parameter, _, values| {
            finite(values).for_each(|value| widen(&mut ranges[parameter], [value.into(); 2]));
            Ok(())
        },
    )?;
    for theirs in engine.world.all_gather_f64(ranges.as_flattened())? {
        ranges.iter_mut().zip(theirs.as_chunks().0).for_each(|(range, &theirs)| widen(range, theirs));
    }

    let mut counts = vec![[0.0; Watch::BINS]; parameters.len()];
    engine.model.params.save(
        state,
        |_| true,
        |parameter, _, values| {
            // The arithmetic is fp32 and in this order, as in `torch.histc`, so that values at an edge fall the same
            // way.
            let [min, max] = ranges[parameter].map(|bound| bound as f32);
            let bin = |value: f32| {
                (((value - min) * Watch::BINS as f32 / (max - min)) as usize).min(Watch::BINS - 1)
            };
            finite(values).for_each(|value| counts[parameter][bin(value)] += 1.0);
            Ok(())
        },
    )?;
    let counts = engine.world.all_reduce_f64(counts.as_flattened())?;

    let each = parameters.iter().zip(ranges).zip(counts.chunks(Watch::BINS));
    let histogram =
        each.filter(|((_, [min, max]), _)| min <= max).map(|((parameter, [min, max]), counts)| Histogram {
            name: format!("{prefix}/{}", parameter.name),
            min,
            max,
            counts: counts[..if min == max { 1 } else { Watch::BINS }]
                .iter()
                .map(|&count| count as u64)
                .collect(),
        });
    Ok(histogram.collect())
}

fn finite(values: &[f32]) -> impl Iterator<Item = f32> + '_ {
    values.iter().copied().filter(|value| value.is_finite())
}
