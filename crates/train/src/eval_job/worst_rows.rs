//! Lists the rows on which a model does worst, which is where bad data shows.

use anyhow::Result;
use config::Options;
use data::RowPreview;

use super::inputs::Candidate;
use crate::objective::Objective;

pub struct WorstRow {
    /// The row's file, and its line or number there.
    pub place: String,
    /// In SFT this is the mean over the row's targets.
    pub loss: f64,
    pub targets: usize,
    pub text: RowPreview,
}

/// Returns the `count` rows with the highest loss, given each row's summed loss. One that is not a number comes first.
pub(super) fn list(
    options: &Options,
    candidate: &Candidate,
    objective: &dyn Objective,
    summed_losses: &[f64],
    count: usize,
) -> Result<Vec<WorstRow>> {
    if count == 0 {
        return Ok(Vec::new());
    }
    let (dataset, places) = (candidate.data.open()?, candidate.data.places()?);
    let mean = |(row, sum): (usize, &f64)| match objective.denominator(&dataset.row(row)) {
        0 => None,
        denominator => Some((row, sum / denominator as f64)),
    };
    let mut losses: Vec<(usize, f64)> = summed_losses.iter().enumerate().filter_map(mean).collect();
    let badness = |loss: f64| if loss.is_nan() { f64::INFINITY } else { loss };
    losses.sort_by(|(_, a), (_, b)| badness(*b).total_cmp(&badness(*a)));

    let (tokenizer, _) = candidate.model.tokenizer_for(options)?;
    let describe = |&(row, loss): &(usize, f64)| {
        let text = RowPreview::new(dataset.row(row), candidate.data.statistics.row_kind, &tokenizer)?;
        let targets = text.documents.iter().map(|document| document.targets).sum();
        Ok(WorstRow { place: places[row].clone(), loss, targets, text })
    };
    losses.iter().take(count).map(describe).collect()
}
