//! Prints a line for each check, and remembers whether any failed.

use anyhow::Result;

use crate::console::print;

#[derive(Default)]
pub(super) struct Checklist {
    pub(super) failed: bool,
}

impl Checklist {
    /// A check that passed may come with a detail to show.
    pub(super) fn record(&mut self, what: &str, outcome: Result<String>) {
        self.failed |= outcome.is_err();
        _ = print(match outcome {
            Ok(detail) if detail.is_empty() => format!("ok    {what}\n"),
            Ok(detail) => format!("ok    {what}: {detail}\n"),
            Err(error) => format!("FAIL  {what}: {error:#}\n"),
        });
    }
}
