//! Finds the tokens of the data that a frozen embedding or head cannot tell from others.
//!
//! A token that pretraining never saw keeps a blank row, or drifts to one point with all the other unseen ones. Its
//! logit then equals theirs whatever the layers below do, so LoRA cannot learn to write it.

use std::collections::BTreeSet;

use anyhow::Result;
use data::Dataset;
use hub::Tokenizer;
use model::Decoder;

use crate::weights::initial::InitialWeights;

/// Rows count as alike within this share of the distance from a typical row to the mean row. The chat tokens of
/// SmolLM2-135M lie 0.02 and 0.03 from their nearest rows, those of its Instruct model 0.17 and 0.20, and words 0.4
/// or more.
const SAME_ROW_DISTANCE: f32 = 0.08;
/// The most rows that a token's is compared with, of each kind: added tokens, other candidates, and the whole table.
const MAX_COMPARED_ROWS: usize = 512;
/// The most rows of data in which tokens are counted, to find those that a template writes.
const MAX_COUNTED_ROWS: usize = 1024;

/// Returns the tokens worth testing, ascending: the added tokens in the data, and any other that most of its rows have.
/// A stray rare token, such as a control character, is no reason to change the adapter's form.
pub(crate) fn candidates(data: &Dataset, tokenizer: &Tokenizer, vocab_size: usize) -> Vec<u32> {
    let (mut is_used, mut rows_with) = (vec![false; vocab_size], vec![0; vocab_size]);
    for row in 0..data.len() {
        data.row(row).tokens().iter().for_each(|&id| is_used[id as usize] = true);
    }
    let counted = evenly_spaced(data.len(), MAX_COUNTED_ROWS);
    for row in counted.clone() {
        BTreeSet::from_iter(data.row(row).tokens()).into_iter().for_each(|&id| rows_with[id as usize] += 1);
    }
    let (added, half) = (tokenizer.inner().get_added_tokens_decoder(), counted.len() / 2);
    let is_candidate =
        |id: &u32| is_used[*id as usize] && (added.contains_key(id) || rows_with[*id as usize] > half);
    (0..vocab_size as u32).filter(is_candidate).collect()
}

/// Returns those of the `candidates` whose row of the parameter `table` is blank, or like another's.
pub(crate) fn find(
    (decoder, weights): (&Decoder, &InitialWeights),
    table: usize,
    candidates: &[u32],
    tokenizer: &Tokenizer,
) -> Result<Vec<u32>> {
    let (vocab_size, embedding_size) =
        (decoder.parameters[table].shape[0], decoder.parameters[table].shape[1]);
    let read = |id: u32| {
        let mut row = vec![0.0; embedding_size];
        weights.read_untrained(table, id as usize * embedding_size, &mut row).map(|()| (id, row))
    };
    let anywhere = evenly_spaced(vocab_size, MAX_COMPARED_ROWS).map(|id| read(id as u32));
    let mut compared: Vec<(u32, Vec<f32>)> = anywhere.collect::<Result<_>>()?;
    let limit = SAME_ROW_DISTANCE * SAME_ROW_DISTANCE * typical_squared_distance(&compared, embedding_size);

    // Unseen tokens gather among the added ones, and in the spare rows at the end.
    let added = tokenizer.added_tokens().map(|(id, _)| id);
    let added: Vec<u32> = added.filter(|&id| (id as usize) < vocab_size).collect();
    for ids in [&added[..], candidates, &[vocab_size as u32 - 1]] {
        for at in evenly_spaced(ids.len(), MAX_COMPARED_ROWS) {
            compared.push(read(ids[at])?);
        }
    }

    let (blank, mut found) = (vec![0.0; embedding_size], Vec::new());
    for &candidate in candidates {
        let (_, row) = read(candidate)?;
        // The padding token's row is blank by design.
        let is_blank = Some(candidate) != decoder.spec.padding_token() && is_within(&row, &blank, limit);
        if is_blank || compared.iter().any(|(id, other)| *id != candidate && is_within(&row, other, limit)) {
            found.push(candidate);
        }
    }
    Ok(found)
}

/// Returns up to `max_count` of the numbers below `len`, evenly spaced.
fn evenly_spaced(len: usize, max_count: usize) -> std::iter::StepBy<std::ops::Range<usize>> {
    (0..len).step_by(len.div_ceil(max_count).max(1))
}

/// Returns the median of the squared distances from the `rows` to their mean.
fn typical_squared_distance(rows: &[(u32, Vec<f32>)], embedding_size: usize) -> f32 {
    let mean = |col: usize| rows.iter().map(|(_, row)| row[col]).sum::<f32>() / rows.len() as f32;
    let mean: Vec<f32> = (0..embedding_size).map(mean).collect();
    let mut distances: Vec<f32> = rows.iter().map(|(_, row)| squared_differences(row, &mean).sum()).collect();
    distances.sort_by(f32::total_cmp);
    distances[distances.len() / 2]
}

/// Whether the squared distance is at most `limit`. For most pairs, the first few columns show that it is not.
fn is_within(a: &[f32], b: &[f32], limit: f32) -> bool {
    let mut sum = 0.0;
    squared_differences(a, b).all(|term| {
        sum += term;
        sum <= limit
    })
}

fn squared_differences(a: &[f32], b: &[f32]) -> impl Iterator<Item = f32> {
    a.iter().zip(b).map(|(a, b)| (a - b) * (a - b))
}
