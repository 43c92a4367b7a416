//! Stacked experts, and adapters on them, that a file stores expert by expert.

use anyhow::Result;
use hub::Weights;
use model::{Adapter, Decoder, Parameter};

/// Makes each such parameter one tensor of `weights`, and returns the names of those parameters. `spellings` gives the
/// names that a parameter may be stored under.
pub(crate) fn join(
    weights: &mut Weights,
    decoder: &Decoder,
    spellings: impl Fn(usize) -> Vec<String>,
) -> Result<Vec<String>> {
    let mut joined = Vec::new();
    for (index, parameter) in decoder.parameters.iter().enumerate().filter(|(_, p)| p.experts().is_some()) {
        let Parameter { name, shape, .. } = parameter;
        for stacked in spellings(index) {
            let Some((parts, part_shape)) = decoder.spec.expert_by_expert(&stacked, shape) else { continue };
            if parts.clone().next().is_some_and(|first| weights.shape(&first).is_some()) {
                weights.join((&stacked, shape), parts, &part_shape)?;
                joined.push(name.clone());
            }
        }
    }
    Ok(joined)
}

/// The matrices B of an adapter from transformers 4, in which each expert's gate, up and down had an adapter each.
#[derive(Clone, Copy)]
pub(crate) struct SeparateB {
    /// The joined tensor is [experts, out, rank].
    pub(crate) shape: [usize; 3],
    /// The rows of one projection: half of `out` for gate and up.
    height: usize,
}

/// Joins such an adapter's A, which is then PEFT's own, and its B. Returns `None` if it is not stored so. `stored_name`
/// gives the name that the adapter's file would have for a parameter.
pub(crate) fn join_adapter(
    weights: &mut Weights,
    (decoder, adapter): (&Decoder, &Adapter),
    stored_name: impl Fn(usize) -> String,
) -> Result<Option<SeparateB>> {
    let [weight, a] = [adapter.weight, adapter.a].map(|index| &decoder.parameters[index]);
    let stacked = stored_name(adapter.weight);
    let Some((parts, [height, cols])) = decoder.spec.expert_by_expert(&stacked, &weight.shape) else {
        return Ok(None);
    };
    let named = |matrix: &'static str| {
        parts.clone().map(move |part| format!("{}{matrix}.weight", part.trim_end_matches("weight")))
    };
    let count = parts.clone().count();
    if named("lora_A").all(|name| weights.shape(&name).is_none()) || !a.shape[0].is_multiple_of(count) {
        return Ok(None);
    }
    let rank = a.shape[0] / count;
    let shape = [weight.shape[0], weight.shape[1], rank];
    weights.join((&stored_name(adapter.a), &a.shape), named("lora_A"), &[rank, cols])?;
    weights.join((&stored_name(adapter.b), &shape), named("lora_B"), &[height, rank])?;
    Ok(Some(SeparateB { shape, height }))
}

impl SeparateB {
    /// Reads PEFT's B. There, an expert's gate and up form a block-diagonal matrix, and the experts' columns alternate.
    pub(crate) fn read(self, weights: &Weights, name: &str, first: usize, values: &mut [f32]) -> Result<()> {
        let [experts, out, rank] = self.shape;
        let cols = out / self.height * rank * experts;
        let rows = first / cols..(first + values.len()).div_ceil(cols);
        let mut own = vec![0.0; rows.len() * rank];
        values.fill(0.0);
        for expert in 0..experts {
            weights.read(name, (expert * out + rows.start) * rank, &mut own)?;
            for (at, &value) in own.iter().enumerate() {
                let row = rows.start + at / rank;
                let col = (row / self.height * rank + at % rank) * experts + expert;
                if let Some(place) = (row * cols + col).checked_sub(first).and_then(|at| values.get_mut(at)) {
                    *place = value;
                }
            }
        }
        Ok(())
    }
}
