//! How long delivery has been stalled.
//!
//! New work ends a stall. A restarted reporter first repeats requests that were answered before. That is no progress,
//! but on a slow server it can take longer than the wait for progress, so its time is left out of the stall.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

/// After this many restarts without new work, repeated requests count as a stall, so that a crash loop ends.
const FREE_RESTARTS: u32 = 3;

pub(crate) struct StallTimer {
    since: Instant,
    hasher: RandomState,
    done: HashSet<u64>,
    done_by_this_reporter: HashSet<u64>,
    /// When the current reporter began its current piece of work.
    work_began: Instant,
    restarts: u32,
}

impl StallTimer {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            since: now,
            hasher: RandomState::new(),
            done: HashSet::new(),
            done_by_this_reporter: HashSet::new(),
            work_began: now,
            restarts: 0,
        }
    }

    pub(crate) fn work_done(&mut self, work: &str, now: Instant) {
        let hash = self.hasher.hash_one(work);
        if !self.done_by_this_reporter.insert(hash) {
            return;
        }
        if self.done.insert(hash) {
            self.since = now;
            self.restarts = 0;
        } else if self.restarts <= FREE_RESTARTS {
            self.since += now - self.work_began;
        }
        self.work_began = now;
    }

    pub(crate) fn reporter_died(&mut self, now: Instant) {
        self.done_by_this_reporter.clear();
        self.work_began = now;
        self.restarts += 1;
    }

    pub(crate) fn elapsed(&self, now: Instant) -> Duration {
        now - self.since
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The stall in seconds after `events`, which take 5 s each. `!` is the reporter's death.
    fn stall_after(events: &str) -> u64 {
        let mut now = Instant::now();
        let mut stall = StallTimer::new(now);
        for event in events.split(' ') {
            now += Duration::from_secs(5);
            match event {
                "!" => stall.reporter_died(now),
                work => stall.work_done(work, now),
            }
        }
        stall.elapsed(now).as_secs()
    }

    #[test]
    fn only_new_work_ends_a_stall() {
        assert_eq!(stall_after("a b a b a"), 15);
        assert_eq!(stall_after("a b a b a c"), 0);
    }

    #[test]
    fn the_time_that_a_restarted_reporter_takes_to_catch_up_is_left_out() {
        assert_eq!(stall_after("a b c d !"), 5);
        assert_eq!(stall_after("a b c d ! a b c d"), 5);
        assert_eq!(stall_after("a b c d ! a b c d d d"), 15);
    }

    #[test]
    fn a_crash_loop_is_excused_three_times_since_the_last_new_work() {
        assert_eq!(stall_after("a ! a ! a ! a"), 15);
        assert_eq!(stall_after("a ! a ! a ! a ! a"), 25);
        assert_eq!(stall_after("a ! a ! a ! a b ! a b"), 5);
    }
}
