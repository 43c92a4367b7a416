//! Split expressions, as `datasets` reads them: `train`, `train[:1000]`, `train[-10%:]+test`.

use std::ops::Range;

use anyhow::{Context, Result};
use serde::Serialize;

/// A range of a split's rows.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct Slice {
    start: Option<Bound>,
    end: Option<Bound>,
}

/// A negative bound counts from the end.
#[derive(Clone, Copy, Debug, Serialize)]
enum Bound {
    Rows(i64),
    Percent(i8),
}

/// The name and the slice of each term.
pub(super) fn parse(expression: &str) -> Result<Vec<(&str, Slice)>> {
    let terms: Option<_> = expression.split('+').map(|text| term(text.trim())).collect();
    terms.with_context(|| {
        format!("`{expression}` is not a split such as train, train[:1000] or train[90%:]+test")
    })
}

fn term(text: &str) -> Option<(&str, Slice)> {
    let Some((name, bounds)) = text.split_once('[') else { return Some((text, Slice::default())) };
    let (start, end) = bounds.strip_suffix(']')?.split_once(':')?;
    let bound = |text: &str| match text.trim().replace('_', "").as_str() {
        "" => Some(None),
        text => Some(Some(match text.strip_suffix('%') {
            Some(percent) => {
                Bound::Percent(percent.parse().ok().filter(|percent| (-100..=100).contains(percent))?)
            }
            None => Bound::Rows(text.parse().ok()?),
        })),
    };
    Some((name, Slice { start: bound(start)?, end: bound(end)? }))
}

impl Slice {
    pub(crate) fn rows(range: Range<usize>) -> Self {
        let bound = |rows| i64::try_from(rows).ok().map(Bound::Rows);
        Self { start: bound(range.start), end: bound(range.end) }
    }

    /// Returns the range if it does not depend on the split's size. It may then run past the end.
    pub(crate) fn without_count(self) -> Option<Range<usize>> {
        let rows = |bound, default| match bound {
            None => Some(default),
            Some(Bound::Rows(rows)) => usize::try_from(rows).ok(),
            Some(Bound::Percent(_)) => None,
        };
        Some(rows(self.start, 0)?..rows(self.end, usize::MAX)?)
    }

    /// Returns the range in a split of `total` rows.
    pub(crate) fn of(self, total: usize) -> Range<usize> {
        let place = |bound| {
            let rows = match bound {
                Bound::Rows(rows) => rows,
                Bound::Percent(percent) => {
                    (f64::from(percent) * total as f64 / 100.0).round_ties_even() as i64
                }
            };
            if rows < 0 {
                total.saturating_sub(rows.unsigned_abs() as usize)
            } else {
                total.min(rows as usize)
            }
        };
        self.start.map_or(0, place)..self.end.map_or(total, place)
    }
}
