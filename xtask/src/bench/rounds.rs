//! What two trainers did side by side, the ratio of their speeds, and how far that ratio can be trusted.

use super::timeline::{Timeline, Work};

/// The spread is that of this many consecutive parts of the rounds.
pub(super) const PARTS: usize = 3;

/// Each round holds the work of one trainer, or of two that are compared.
#[derive(Default)]
pub(super) struct Rounds(Vec<Vec<Work>>);

impl Rounds {
    /// A round is a step of the trainer that has finished fewer, with what the other did meanwhile.
    pub(super) fn of_turns(timelines: &[Timeline]) -> Self {
        let Some(slowest) = timelines.iter().min_by_key(|timeline| timeline.steps.len()) else {
            return Self::default();
        };
        let mut rounds = Self::default();
        for step in &slowest.steps {
            rounds.push(timelines.iter().map(|timeline| timeline.work_in(&step.span)).collect());
        }
        rounds
    }

    /// Ignores a round in which a trainer has no finished work.
    pub(super) fn push(&mut self, round: Vec<Work>) {
        if round.iter().all(|work| work.seconds > 0.0) {
            self.0.push(round);
        }
    }

    pub(super) fn count(&self) -> usize {
        self.0.len()
    }

    pub(super) fn work(&self, trainer: usize) -> Work {
        total(&self.0, trainer)
    }

    pub(super) fn ratio(&self) -> f64 {
        ratio(&self.0)
    }

    /// Returns the range of the parts' ratios over their median, once each part has a round.
    pub(super) fn spread(&self) -> Option<f64> {
        if self.count() < PARTS {
            return None;
        }
        let bound = |part: usize| part * self.count() / PARTS;
        let ratios: Vec<_> = (0..PARTS).map(|part| ratio(&self.0[bound(part)..bound(part + 1)])).collect();
        spread(&ratios)
    }
}

fn total(rounds: &[Vec<Work>], trainer: usize) -> Work {
    Work::total(rounds.iter().map(|round| round[trainer]))
}

/// Returns the first trainer's speed over the second's, or its speed itself if it ran alone.
fn ratio(rounds: &[Vec<Work>]) -> f64 {
    let speed = |trainer| total(rounds, trainer).tokens_per_second();
    if rounds[0].len() == 1 { speed(0) } else { speed(0) / speed(1) }
}

/// Returns the range of the figures over their median, if there are several.
pub(super) fn spread(figures: &[f64]) -> Option<f64> {
    let least = figures.iter().copied().reduce(f64::min)?;
    let most = figures.iter().copied().reduce(f64::max)?;
    (figures.len() > 1).then(|| (most - least) / median(figures))
}

pub(super) fn median(figures: &[f64]) -> f64 {
    let mut sorted = figures.to_vec();
    sorted.sort_by(f64::total_cmp);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

#[cfg(test)]
mod tests {
    use super::super::timeline::Step;
    use super::*;

    /// Simulates a trainer that runs in every other second, and whose steps of 100 tokens take `cost`
    /// seconds at first. After a minute the machine falls to half its speed.
    fn simulate(first_turn: u32, cost: f64) -> Timeline {
        let turns: Vec<_> = (first_turn..120).step_by(2).map(|at| f64::from(at)..f64::from(at + 1)).collect();
        let (mut steps, mut began, mut done) = (Vec::new(), 0.0, 0.0);
        for turn in &turns {
            done += if turn.start < 60.0 { 1.0 } else { 0.5 };
            if done == cost {
                steps.push(Step { span: began..turn.end, tokens: 100.0, tokens_computed: 100.0 });
                (began, done) = (turn.end, 0.0);
            }
        }
        Timeline { turns, steps, reference_seconds: 0.0 }
    }

    fn rounds_at(speeds: &[&[f64]]) -> Rounds {
        let work = |&tokens: &f64| Work { tokens, tokens_computed: tokens, seconds: 1.0 };
        Rounds(speeds.iter().map(|round| round.iter().map(work).collect()).collect())
    }

    #[test]
    fn a_change_in_the_machines_speed_leaves_the_ratio_alone() {
        let rounds = Rounds::of_turns(&[simulate(0, 3.0), simulate(1, 15.0)]);
        assert_eq!((rounds.count(), rounds.ratio()), (3, 5.0));
        assert!(rounds.spread().unwrap() < 1e-12);
        assert_eq!(Rounds::of_turns(&[simulate(1, 15.0)]).spread(), Some(0.5));
    }

    #[test]
    fn a_round_needs_finished_work_of_both() {
        let mut late = simulate(0, 3.0);
        late.steps.drain(..5);
        assert_eq!(Rounds::of_turns(&[late, simulate(1, 15.0)]).count(), 2);
    }

    #[test]
    fn the_spread_is_that_of_three_consecutive_parts() {
        assert_eq!(rounds_at(&[&[20.0, 10.0], &[20.0, 10.0]]).spread(), None);
        assert_eq!(rounds_at(&[&[30.0, 10.0], &[10.0, 10.0], &[40.0, 20.0]]).spread(), Some(1.0));
        let noisy = rounds_at(&[&[8.0], &[12.0], &[7.0], &[13.0], &[10.0], &[12.0]]);
        assert_eq!(noisy.spread(), Some(0.1));
    }
}
