//! When a trainer ran, and what it had trained by then. Time in which it was stopped does not count.

use std::ops::Range;

/// Tokens, and the running time that they took.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Work {
    pub tokens: f64,
    /// A token that several rows share counts once here.
    pub tokens_computed: f64,
    pub seconds: f64,
}

impl Work {
    pub(super) fn total(parts: impl IntoIterator<Item = Self>) -> Self {
        parts.into_iter().fold(Self::default(), |sum, part| Self {
            tokens: sum.tokens + part.tokens,
            tokens_computed: sum.tokens_computed + part.tokens_computed,
            seconds: sum.seconds + part.seconds,
        })
    }

    pub(super) fn tokens_per_second(self) -> f64 {
        self.tokens / self.seconds
    }

    pub(super) fn computed_per_second(self) -> f64 {
        self.tokens_computed / self.seconds
    }
}

/// An optimizer step, or a micro-batch of a peer that accumulates.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Step {
    /// It begins where the step before it ends, so that the gap between them counts.
    pub span: Range<f64>,
    pub tokens: f64,
    pub tokens_computed: f64,
}

/// All times are seconds since the Unix epoch, as in the journal.
pub(super) struct Timeline {
    pub turns: Vec<Range<f64>>,
    /// The finished steps after the warm-up.
    pub steps: Vec<Step>,
    /// A step's share of DPO's reference pass.
    pub reference_seconds: f64,
}

impl Timeline {
    /// Returns what was trained in `span`. A step that lies partly in it is divided by its running time.
    pub(super) fn work_in(&self, span: &Range<f64>) -> Work {
        Work::total(self.steps.iter().filter_map(|step| {
            let seconds = self.running_seconds(&overlap(&step.span, span)?);
            if seconds == 0.0 {
                return None;
            }
            let share = seconds / self.running_seconds(&step.span);
            Some(Work {
                tokens: share * step.tokens,
                tokens_computed: share * step.tokens_computed,
                seconds: seconds + share * self.reference_seconds,
            })
        }))
    }

    pub(super) fn all_work(&self) -> Work {
        self.work_in(&(0.0..f64::INFINITY))
    }

    fn running_seconds(&self, span: &Range<f64>) -> f64 {
        self.turns.iter().filter_map(|turn| overlap(turn, span)).map(|part| part.end - part.start).sum()
    }
}

fn overlap(a: &Range<f64>, b: &Range<f64>) -> Option<Range<f64>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|common| !common.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first step runs for two seconds in two turns, and the second for four in three.
    fn timeline(reference_seconds: f64) -> Timeline {
        let step = |span, tokens: f64| Step { span, tokens, tokens_computed: tokens / 4.0 };
        Timeline {
            turns: vec![0.0..11.0, 20.0..22.0, 30.0..32.0, 40.0..42.0],
            steps: vec![step(10.0..21.0, 100.0), step(21.0..41.0, 400.0)],
            reference_seconds,
        }
    }

    #[test]
    fn neither_the_warm_up_nor_stops_nor_an_unfinished_step_count() {
        assert_eq!(timeline(0.0).all_work(), Work { tokens: 500.0, tokens_computed: 125.0, seconds: 6.0 });
    }

    #[test]
    fn a_step_is_divided_by_its_running_time() {
        let work = timeline(0.0).work_in(&(15.0..25.0));
        assert_eq!(work, Work { tokens: 50.0 + 100.0, tokens_computed: 37.5, seconds: 2.0 });
        assert_eq!(timeline(0.0).work_in(&(23.0..29.0)), Work::default());
    }

    #[test]
    fn a_step_pays_for_its_share_of_the_reference_pass() {
        assert_eq!(timeline(2.0).all_work().seconds, 6.0 + 4.0);
        assert_eq!(timeline(2.0).work_in(&(15.0..25.0)).seconds, 2.0 + 1.0 + 0.5);
    }
}
