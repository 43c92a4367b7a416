//! A series of any length, downsampled to a bounded number of points.

use serde::{Serialize, Serializer};

const MAX_POINTS: usize = 500;

/// A bucket of consecutive values. It keeps their range, so that no spike is averaged away.
#[derive(Clone, Copy)]
struct Point {
    last_step: u64,
    count: u64,
    sum: f64,
    min: f64,
    max: f64,
}

impl Point {
    fn merge(self, next: Self) -> Self {
        let (min, max) = (self.min.min(next.min), self.max.max(next.max));
        Self { last_step: next.last_step, count: self.count + next.count, sum: self.sum + next.sum, min, max }
    }
}

#[derive(Default)]
pub(super) struct Curve {
    points: Vec<Point>,
    /// A point holds up to `2^halvings` values.
    halvings: u32,
}

impl Curve {
    pub(super) fn push(&mut self, step: u64, value: f64) {
        let point = Point { last_step: step, count: 1, sum: value, min: value, max: value };
        match self.points.last_mut() {
            Some(last) if last.count < 1 << self.halvings => *last = last.merge(point),
            _ => self.points.push(point),
        }
        if self.points.len() > MAX_POINTS {
            self.points =
                self.points.chunks(2).filter_map(|pair| pair.iter().copied().reduce(Point::merge)).collect();
            self.halvings += 1;
        }
    }
}

/// A curve is serialized as a list of `[step, mean, min, max]`.
impl Serialize for Curve {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        // Rounding halves the size of the page.
        let round = |x: f64| format!("{x:.5e}").parse().unwrap_or(x);
        to.collect_seq(
            self.points
                .iter()
                .map(|p| (p.last_step, round(p.sum / p.count as f64), round(p.min), round(p.max))),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_million_values_keep_their_mean_their_spike_and_their_end() {
        let mut curve = Curve::default();
        (1..=1_000_000).for_each(|step| curve.push(step, if step == 777_777 { 9.0 } else { 1.0 }));
        assert!((MAX_POINTS / 2..=MAX_POINTS).contains(&curve.points.len()));
        let all = curve.points.iter().copied().reduce(Point::merge).unwrap();
        assert_eq!(
            (all.last_step, all.count, all.sum, all.min, all.max),
            (1_000_000, 1_000_000, 1_000_008.0, 1.0, 9.0)
        );
    }
}
