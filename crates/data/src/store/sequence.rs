//! Tokens with their labels, while a row is being made.

/// The label of a token that is not trained.
pub(crate) const UNTRAINED: u32 = u32::MAX;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Sequence {
    pub tokens: Vec<u32>,
    /// There is one label for each token, unshifted. A document's first token keeps its label, because wrapped
    /// packing trains it.
    pub labels: Vec<u32>,
    /// The start of each document except the first.
    pub breaks: Vec<u32>,
    pub source: u32,
    pub is_undesirable: bool,
}

impl Sequence {
    /// Makes one document in which every token is trained.
    pub(crate) fn new(tokens: Vec<u32>) -> Self {
        Self { labels: tokens.clone(), tokens, ..Self::default() }
    }

    /// Appends a document in which only `answer` is trained.
    pub(crate) fn push_document(&mut self, prompt: &[u32], answer: &[u32]) {
        if !self.tokens.is_empty() {
            self.breaks.push(self.len() as u32);
        }
        self.tokens.extend_from_slice(prompt);
        self.labels.resize(self.len(), UNTRAINED);
        self.tokens.extend_from_slice(answer);
        self.labels.extend_from_slice(answer);
    }

    pub(crate) fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Stops training the tokens whose entry in `trained` is false.
    pub(crate) fn mask(&mut self, trained: impl IntoIterator<Item = bool>) {
        for (label, is_trained) in self.labels.iter_mut().zip(trained) {
            if !is_trained {
                *label = UNTRAINED;
            }
        }
    }

    pub(crate) fn has_label(&self) -> bool {
        self.labels.iter().any(|&label| label != UNTRAINED)
    }

    /// The number of labels that some earlier token of the same document predicts.
    pub(crate) fn target_count(&self) -> usize {
        let is_trained = |label: &&u32| **label != UNTRAINED;
        let at_breaks =
            self.breaks.iter().map(|&start| &self.labels[start as usize]).filter(is_trained).count();
        self.labels.iter().skip(1).filter(is_trained).count() - at_breaks
    }

    /// Removes the label of each document's first token.
    pub(crate) fn mask_document_starts(&mut self) {
        for &start in [0].iter().chain(&self.breaks) {
            if let Some(label) = self.labels.get_mut(start as usize) {
                *label = UNTRAINED;
            }
        }
    }
}
