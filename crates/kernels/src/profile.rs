//! Where the rank's main thread spends its time. Spans cost two clock reads, so they are always on.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// The label of time that is spent waiting for a collective.
pub const WAITING_FOR_RANKS: &str = "waiting for other ranks";

thread_local! {
    static TOTALS: RefCell<BTreeMap<&'static str, Duration>> = const { RefCell::new(BTreeMap::new()) };
    static INSIDE_SPAN: Cell<bool> = const { Cell::new(false) };
}

#[must_use = "the span ends when this is dropped"]
pub struct Span(Option<(&'static str, Instant)>);

/// Starts timing `name`. A span inside another counts as part of the outer one.
pub fn span(name: &'static str) -> Span {
    Span((!INSIDE_SPAN.replace(true)).then(|| (name, Instant::now())))
}

impl Drop for Span {
    fn drop(&mut self) {
        if let Some((name, start)) = self.0 {
            TOTALS.with_borrow_mut(|totals| *totals.entry(name).or_default() += start.elapsed());
            INSIDE_SPAN.set(false);
        }
    }
}

/// Returns the time under each name since the last call.
pub fn take() -> Vec<(String, Duration)> {
    TOTALS.take().into_iter().map(|(name, time)| (name.to_owned(), time)).collect()
}

/// Formats a line for each of `spans`, longest first, and one for the rest of `seconds`.
pub fn table(mut spans: Vec<(String, Duration)>, seconds: f64) -> String {
    spans.sort_by_key(|&(_, time)| std::cmp::Reverse(time));
    let spans = spans.iter().map(|(name, time)| (name.as_str(), time.as_secs_f64()));
    let rest = (seconds - spans.clone().map(|(_, time)| time).sum::<f64>()).max(0.0);
    let line =
        |(name, time): (&str, f64)| format!("{:9.1} ms {:5.1}%  {name}", 1e3 * time, 100.0 * time / seconds);
    spans.chain([("everything else", rest)]).map(line).collect::<Vec<_>>().join("\n")
}
