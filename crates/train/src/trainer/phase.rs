//! What a rank is busy with, so that the message about its failure, or its death, can say so.

use std::cell::RefCell;

use crate::distributed::stop::Stopped;

/// A signal in this phase saves no checkpoint.
pub const REFERENCE_PHASE: &str = "in the reference pass";

pub(crate) struct Phase<'a> {
    latest: RefCell<Option<String>>,
    announce: &'a dyn Fn(&str),
}

impl<'a> Phase<'a> {
    pub(crate) fn new(announce: &'a dyn Fn(&str)) -> Self {
        Self { latest: RefCell::default(), announce }
    }

    /// `phase` completes the sentence "It failed …".
    pub(crate) fn enter(&self, phase: String) {
        (self.announce)(&phase);
        self.latest.replace(Some(phase));
    }

    pub(crate) fn locate(&self, error: anyhow::Error) -> anyhow::Error {
        match self.latest.take() {
            Some(phase) if !error.is::<Stopped>() => error.context(phase),
            _ => error,
        }
    }
}
