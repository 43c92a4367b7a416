//! Stacked experts that a checkpoint stores expert by expert.

use anyhow::Result;
use hub::Weights;
use model::{Decoder, Parameter};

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
            if parts.clone().take(1).any(|first| weights.shape(&first).is_some()) {
                weights.join((&stacked, shape), parts, &part_shape)?;
                joined.push(name.clone());
            }
        }
    }
    Ok(joined)
}
