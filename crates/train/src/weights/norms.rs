//! The norms of a weight's rows, from which DoRA starts.

use std::ops::Range;

use anyhow::Result;
use model::Adapter;

use crate::weights::CHUNK;

/// Returns the norm of the weights of each of these `outputs`. `read` gives the elements, from the given one on, of the
/// adapter's weight, which has this `shape`.
pub fn output_norms(
    adapter: &Adapter,
    shape: &[usize],
    outputs: Range<usize>,
    mut read: impl FnMut(usize, &mut [f32]) -> Result<()>,
) -> Result<Vec<f32>> {
    let (cols, mut sums) = (shape[1], vec![0.0; outputs.len()]);
    let rows = if adapter.fan_in_fan_out { 0..shape[0] } else { outputs.clone() };
    let (at_once, square) = (CHUNK.div_ceil(cols), |value: &f32| f64::from(*value).powi(2));
    let mut buffer = vec![0.0; at_once.min(rows.len()) * cols];
    for first in rows.clone().step_by(at_once) {
        let values = &mut buffer[..at_once.min(rows.end - first) * cols];
        read(first * cols, values)?;
        for (row, index) in values.chunks(cols).zip(first..) {
            if adapter.fan_in_fan_out {
                sums.iter_mut().zip(&row[outputs.clone()]).for_each(|(sum, value)| *sum += square(value));
            } else {
                sums[index - outputs.start] = row.iter().map(square).sum();
            }
        }
    }
    Ok(sums.into_iter().map(|sum| sum.sqrt() as f32).collect())
}
