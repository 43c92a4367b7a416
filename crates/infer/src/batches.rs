//! Splits prompts into batches that fit the device's memory.

use std::ops::Range;

use anyhow::{Result, ensure};
use model::Generation;

/// Takes the bytes of the weights, of each text and of the device. Returns runs of consecutive texts.
pub(crate) fn split(weights: usize, texts: &[usize], total: usize) -> Result<Vec<Range<usize>>> {
    let needed = weights.saturating_add(texts.iter().copied().max().unwrap_or(0));
    let [shown_needed, shown_total] = [needed, total].map(train::size);
    ensure!(
        needed <= total,
        "the weights and the cache need {shown_needed}, and the device has {shown_total}; give --bf16, \
         --base_quantization nf4, fewer --max_new_tokens or another --device"
    );
    // The other half is for the activations, and for whatever else uses the device.
    let room = (total - weights) / 2;
    let (mut batches, mut used) = (Vec::<Range<usize>>::new(), 0);
    for (text, &bytes) in texts.iter().enumerate() {
        match batches.last_mut() {
            Some(batch) if batch.len() < Generation::MAX_TEXTS && used + bytes <= room => batch.end += 1,
            _ => {
                batches.push(text..text + 1);
                used = 0;
            }
        }
        used += bytes;
    }
    Ok(batches)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn texts_that_do_not_fit_together_take_turns() {
        assert_eq!(split(100, &[20, 30, 1, 100, 25, 25], 200).unwrap(), [0..2, 2..3, 3..4, 4..6]);
        assert_eq!(split(100, &[0; 65], 200).unwrap(), [0..64, 64..65]);
        assert!(split(100, &[1, 101], 200).unwrap_err().to_string().contains("fewer --max_new_tokens"));
    }
}
