//! Rank 0 applies `--save_total_limit`. The folder is listed once, so pruning takes no longer with many checkpoints.

use std::collections::VecDeque;
use std::path::Path;

use anyhow::Result;
use config::Options;
use report::Event;

use crate::metrics::Progress;
use crate::output::{InputFiles, checkpoints};

pub(crate) struct Pruner<'a> {
    dir: &'a Path,
    limit: usize,
    run: String,
    inputs: &'a InputFiles,
    /// The steps of this run's checkpoints, in rising order.
    steps: VecDeque<u64>,
}

impl<'a> Pruner<'a> {
    /// Returns `None` if there is no limit.
    pub(crate) fn new(options: &'a Options, run: &str, inputs: &'a InputFiles) -> Result<Option<Self>> {
        let Some(limit) = options.saving.total_limit else { return Ok(None) };
        let dir = &options.output_dir;
        let mut steps = checkpoints::steps(dir)?;
        steps.retain(|&step| checkpoints::is_of_run(&checkpoints::path(dir, step), run));
        Ok(Some(Self { dir, limit, run: run.to_owned(), inputs, steps: steps.into() }))
    }

    pub(crate) fn add(&mut self, step: u64) {
        if self.steps.back() != Some(&step) {
            self.steps.push_back(step);
        }
    }

    /// Removes the oldest checkpoints over the limit, but never the newest, the best, or an input. Returns warnings.
    pub(crate) fn prune(&mut self, progress: &Progress) -> Vec<Event> {
        let (mut warnings, mut index) = (Vec::new(), 0);
        while self.steps.len() > self.limit && index + 1 < self.steps.len() {
            let step = self.steps[index];
            let path = checkpoints::path(self.dir, step);
            let is_best = progress.best.as_ref().is_some_and(|best| best.step == step);
            if is_best || self.inputs.reached_through(&path).is_some() {
                index += 1;
                continue;
            }
            self.steps.remove(index);
            // The user may have moved it, or put another in its place.
            if checkpoints::is_of_run(&path, &self.run)
                && let Err(error) = checkpoints::remove(self.dir, step)
            {
                warnings.push(Event::warning(format!("An old checkpoint stays: {error:#}.")));
            }
        }
        warnings
    }
}
