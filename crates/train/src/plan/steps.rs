//! Which rows make up each step: those that TRL's step holds, less the ones it repeats to fill an epoch's end.

use anyhow::{Result, ensure};
use config::options::{Batch, Length};
use data::{Sampling, epoch_order};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Steps {
    rows: usize,
    /// This is fewer than `rows` under `--dataloader_drop_last`.
    pub(crate) rows_per_epoch: usize,
    /// The rows in one of TRL's dataloader batches, over all ranks. They matter only to how epochs and accuracy are
    /// logged.
    rows_per_batch: usize,
    pub(crate) rows_per_step: usize,
    pub(crate) per_epoch: u64,
    pub(crate) total: u64,
    sampling: Sampling,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Step {
    /// Steps count from 1.
    pub(crate) number: u64,
    pub(crate) rows: Vec<u32>,
    pub(crate) rows_per_batch: usize,
    /// The epochs that are done after this step.
    pub(crate) epoch: f64,
    pub(crate) ends_epoch: bool,
}

impl Steps {
    pub(crate) fn new(rows: usize, ranks: usize, batch: Batch, length: Length) -> Result<Self> {
        ensure!(
            ranks.is_multiple_of(batch.ranks_per_batch),
            "context, sequence or tensor parallelism has groups of {} ranks, but the job has {ranks}; \
             make --num_processes a multiple of that size",
            batch.ranks_per_batch
        );
        let rows_per_batch = batch.train_rows(ranks);
        let rows_per_epoch = if batch.drop_last { rows - rows % rows_per_batch } else { rows };
        ensure!(
            rows_per_epoch > 0,
            "--dataloader_drop_last drops all {rows} rows, since {ranks} rank(s) take {rows_per_batch} at once; \
             turn it off or lower --per_device_train_batch_size"
        );
        let rows_per_step = batch.step_rows(ranks);
        let per_epoch = rows_per_epoch.div_ceil(rows_per_step) as u64;
        let total = length.total_steps(per_epoch);
        Ok(Self {
            rows,
            rows_per_epoch,
            rows_per_batch,
            rows_per_step,
            per_epoch,
            total,
            sampling: batch.sampling,
        })
    }

    /// Returns all steps of the first epoch, even if the run ends within it.
    pub(crate) fn first_epoch(self) -> impl Iterator<Item = Step> {
        Self { total: self.per_epoch, ..self }.after(0)
    }

    /// Returns the rows that the run uses, each once, in the steps in which it first does.
    pub(crate) fn first_uses(self) -> Vec<Vec<u32>> {
        let first_epoch = self.after(0).take(self.per_epoch as usize);
        let mut batches: Vec<Vec<u32>> = first_epoch.map(|step| step.rows).collect();
        // A later epoch drops other rows than the first.
        if self.total > self.per_epoch
            && self.rows_per_epoch < self.rows
            && self.sampling != Sampling::Sequential
        {
            batches.push(epoch_order(self.rows, self.sampling, 0).split_off(self.rows_per_epoch));
        }
        batches
    }

    /// Returns the steps that follow the first `done`.
    pub(crate) fn after(self, done: u64) -> impl Iterator<Item = Step> {
        let mut order = Vec::new();
        (done..self.total).map(move |index| {
            let (epoch, within) = (index / self.per_epoch, (index % self.per_epoch) as usize);
            if within == 0 || index == done {
                order = epoch_order(self.rows, self.sampling, epoch);
            }
            let start = within * self.rows_per_step;
            let end = self.rows_per_epoch.min(start.saturating_add(self.rows_per_step));
            let batches = |rows: usize| rows.div_ceil(self.rows_per_batch) as f64;
            Step {
                number: index + 1,
                rows: order[start..end].to_vec(),
                rows_per_batch: self.rows_per_batch,
                epoch: epoch as f64 + batches(end) / batches(self.rows_per_epoch),
                ends_epoch: end == self.rows_per_epoch,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batch(per_device_train: usize, accumulation: usize, drop_last: bool) -> Batch {
        let sampling = Sampling::Random { seed: 7 };
        Batch { per_device_train, per_device_eval: 1, accumulation, ranks_per_batch: 1, drop_last, sampling }
    }

    fn steps(rows: usize, ranks: usize, size: usize, accumulation: usize, drop_last: bool) -> Result<Steps> {
        Steps::new(rows, ranks, batch(size, accumulation, drop_last), Length::Epochs(2.0))
    }

    #[test]
    fn an_epoch_holds_each_row_once_and_its_last_step_is_short() {
        let all: Vec<Step> = steps(29, 2, 3, 2, false).unwrap().after(0).collect();
        let shape: Vec<_> = all.iter().map(|step| (step.rows.len(), step.epoch, step.ends_epoch)).collect();
        assert_eq!(shape[..4], [(12, 0.4, false), (12, 0.8, false), (5, 1.0, true), (12, 1.4, false)]);
        for (epoch, steps) in (0..).zip(all.chunks(3)) {
            let rows: Vec<u32> = steps.iter().flat_map(|step| step.rows.clone()).collect();
            assert_eq!(rows, epoch_order(29, Sampling::Random { seed: 7 }, epoch));
        }
    }

    #[test]
    fn rows_depend_only_on_the_global_batch_and_the_step() {
        let rows =
            |steps: Result<Steps>, done| steps.unwrap().after(done).map(|step| step.rows).collect::<Vec<_>>();
        assert_eq!(rows(steps(29, 2, 3, 2, false), 0)[4..], rows(steps(29, 3, 4, 1, false), 4));
    }

    #[test]
    fn ranks_that_share_a_batch_count_as_one_and_come_in_whole_groups() {
        let batch = Batch { ranks_per_batch: 2, ..batch(3, 5, false) };
        let rows = |ranks| Steps::new(99, ranks, batch, Length::Steps(1)).map(|steps| steps.rows_per_step);
        assert_eq!((rows(4).unwrap(), batch.eval_rows(4)), (30, 2));
        for ranks in [1, 3] {
            assert!(rows(ranks).unwrap_err().to_string().contains("groups of 2 ranks"));
        }
    }

    #[test]
    fn first_uses_cover_every_step_and_no_row_past_the_last() {
        for (drop_last, total, used) in [(false, 2, 24), (false, 7, 35), (true, 3, 30), (true, 9, 35)] {
            let steps = Steps::new(35, 2, batch(3, 2, drop_last), Length::Steps(total)).unwrap();
            let rows = steps.first_uses().concat();
            assert_eq!(rows.len(), used);
            assert!(steps.after(0).flat_map(|step| step.rows).all(|row| rows.contains(&row)));
        }
    }

    #[test]
    fn drop_last_keeps_only_full_batches() {
        let lengths: Vec<_> =
            steps(35, 2, 3, 2, true).unwrap().after(3).map(|step| step.rows.len()).collect();
        assert_eq!(lengths, [12, 12, 6]);
        assert!(steps(5, 2, 3, 1, true).unwrap_err().to_string().contains("drops all 5 rows"));
    }
}
