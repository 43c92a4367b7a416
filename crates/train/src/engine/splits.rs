//! The rows that a run trains on and evaluates, each with its log-probabilities under the reference model.

use data::{Dataset, Split};

use crate::reference::Table;

pub(crate) struct Data {
    pub(crate) train: SplitData,
    pub(crate) eval: Option<SplitData>,
}

pub(crate) struct SplitData {
    pub(crate) dataset: Dataset,
    /// It wants no row unless the objective has a reference model.
    pub(crate) reference: Table,
    /// If its documents share prefixes, the most tokens that a micro-batch then computes.
    pub(crate) shared_budget: Option<usize>,
}

impl SplitData {
    /// Returns whether each row that needs a reference is desirable.
    pub(crate) fn labels(&self) -> Vec<bool> {
        self.reference.wanted().map(|row| self.dataset.row(row as usize).is_desirable()).collect()
    }
}

impl Data {
    pub(crate) fn splits(&self) -> impl Iterator<Item = (Split, &SplitData)> {
        [(Split::Train, &self.train)].into_iter().chain(self.eval.iter().map(|eval| (Split::Eval, eval)))
    }

    /// The run must have the `split`.
    pub(crate) fn get(&self, split: Split) -> &SplitData {
        if split == Split::Train { &self.train } else { self.eval.as_ref().expect("the run evaluates") }
    }

    /// Adds to the split's reference, if the run has that split.
    pub(crate) fn add_reference(&mut self, split: Split, records: &[u8]) {
        let data = if split == Split::Train { Some(&mut self.train) } else { self.eval.as_mut() };
        data.into_iter().for_each(|data| data.reference.add(records));
    }

    /// Counts the rows that the reference pass has yet to score.
    pub(crate) fn rows_lacking(&self) -> u64 {
        let batches = self.splits().flat_map(|(_, data)| data.reference.lacking());
        batches.map(|rows| rows.len() as u64).sum()
    }
}
