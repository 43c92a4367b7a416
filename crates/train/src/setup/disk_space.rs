//! How much of its volume a job will take.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use config::options::Cadence;
use hub::Dtype;
use report::Event;

use crate::checkpoint::{CheckpointKind, Checkpoints};
use crate::metrics::log_history::LogHistory;
use crate::records::Contents;

/// This much is always kept free for small files.
const MARGIN_BYTES: u64 = 32 << 20;
/// A checkpoint's config and records, and the unused ends of its files' blocks.
const RECORD_BYTES: u64 = 32 << 10;

/// The disk space for what a job has yet to write.
pub(crate) struct DiskSpace {
    /// The most new checkpoints that exist at once, and the most bytes, the logs included.
    pub(crate) peak: (u64, u64),
    /// The same if every checkpoint replaced the one before it, and nothing were logged.
    minimum: (u64, u64),
    contents: Contents,
    /// Whether the bytes include fp32 weights beside a 16-bit export.
    has_fp32_copy: bool,
}

impl DiskSpace {
    /// The job resumes from step `done`, with `present` checkpoints of its own in the folder.
    pub(crate) fn new(checkpoints: &Checkpoints, done: u64, present: usize) -> Self {
        let (saving, steps, exporter) =
            (&checkpoints.options.saving, checkpoints.plan.steps, checkpoints.exporter);
        let interval = interval(checkpoints, saving.cadence);
        let saves_left = match interval {
            _ if done == steps.total => 0,
            Some(interval) => steps.total.div_ceil(interval) - done / interval,
            None => saving.best.as_ref().is_some_and(|best| best.always_saved).into(),
        };
        // An old one goes only once the new one is whole.
        let kept = saving.total_limit.map(|limit| limit.max(1 + usize::from(saving.best.is_some())));
        let at_once = saves_left.min(kept.map_or(u64::MAX, |kept| kept.saturating_sub(present) as u64 + 1));

        let kind = checkpoints.usual_kind();
        let each = checkpoints.tensor_bytes(kind) + exporter.small_file_bytes() + RECORD_BYTES;
        // Beside a 16-bit export, the fp32 weights may have to be kept.
        let ends_in_fp32 = exporter.dtype == Dtype::F32 || interval.is_some() && kind.dtype == Dtype::F32;
        let fp32_copy = if ends_in_fp32 { 0 } else { checkpoints.tensor_bytes(CheckpointKind::FP32_MODEL) };
        let bytes = |count: u64| {
            each.saturating_mul(count).saturating_add(exporter.bytes() + fp32_copy + MARGIN_BYTES)
        };

        let logs = log_bytes(checkpoints, done, [saves_left, at_once]) as u64;
        let fewest = at_once.min(if present == 0 { 2 } else { 1 });
        Self {
            peak: (at_once, bytes(at_once).saturating_add(logs)),
            minimum: (fewest, bytes(fewest)),
            contents: kind.contents,
            has_fp32_copy: fp32_copy > 0,
        }
    }

    /// Whether `more` free bytes turn a refusal or a warning of [`check`](Self::check) into something better.
    pub(super) fn fits_better(&self, free: u64, more: u64) -> bool {
        [self.minimum.1, self.peak.1].iter().any(|&needed| free < needed && needed <= more)
    }

    /// Refuses a volume on which a checkpoint could not be replaced by the next, and warns of one that will fill.
    pub(super) fn check(&self, dir: &Path, free: u64) -> Result<Option<Event>> {
        let shortage = |(count, bytes): (u64, u64)| {
            let model = if self.has_fp32_copy { "the model (in fp32 too)" } else { "the model" };
            let what = match count {
                0 => format!("{model} needs"),
                _ => format!("{model} and {count} checkpoint(s) need"),
            };
            format!(
                "{what} {} MiB in {}, which has {} MiB free",
                bytes.div_ceil(1 << 20),
                dir.display(),
                free >> 20
            )
        };
        let smaller = match (self.minimum.0, self.contents) {
            (0, _) => "",
            (_, Contents::Everything) => ", or save less through --save_only_model or --save_strategy no",
            (_, Contents::Model) => ", or give --save_strategy no",
        };
        ensure!(
            free >= self.minimum.1,
            "{}; free some space, choose another --output_dir{smaller}",
            shortage(self.minimum)
        );
        let remedy =
            if self.peak.0 > self.minimum.0 { "Set --save_total_limit" } else { "Raise --logging_steps" };
        let warning = || {
            Event::warning(format!("The disk will fill: {}, with the logs. {remedy}.", shortage(self.peak)))
        };
        Ok((free < self.peak.1).then(warning))
    }
}

fn interval(checkpoints: &Checkpoints, cadence: Cadence) -> Option<u64> {
    let steps = checkpoints.plan.steps;
    cadence.interval(steps.total).or((cadence == Cadence::EveryEpoch).then_some(steps.per_epoch))
}

/// Counts the journal from step `done` on, and `log_history` in the export and in the `kept` newest of the `saves`.
fn log_bytes(checkpoints: &Checkpoints, done: u64, [saves, kept]: [u64; 2]) -> f64 {
    let (options, plan) = (checkpoints.options, checkpoints.plan);
    let per_step = |cadence| interval(checkpoints, cadence).map_or(0.0, |interval| 1.0 / interval as f64);
    let (logs, evaluations) = (per_step(options.logging.cadence), per_step(options.evaluation.cadence));
    let [log_bytes, evaluation_bytes] = LogHistory::ENTRY_BYTES.map(|bytes| bytes as f64);
    let (total, kept) = (plan.steps.total as f64, kept as f64);

    // Each checkpoint holds the log up to its step, and the kept ones are evenly spaced up to the last step.
    let spacing = interval(checkpoints, options.saving.cadence).unwrap_or(0) as f64;
    let steps_in_checkpoints = kept * total - spacing * kept * (kept - 1.0) / 2.0;
    let history = (steps_in_checkpoints + total) * (logs * log_bytes + evaluations * evaluation_bytes);
    let steps = total - done as f64;
    let sampling = options.samples.as_ref().map_or(0.0, |samples| per_step(samples.cadence));
    // The journal has each sample, and a sink may keep a copy.
    let samples = 2.0 * steps * sampling * plan.samples.map_or(0, |samples| samples.journal_bytes) as f64;
    history
        + samples
        + report::estimate_bytes(
            &options.sinks,
            plan.ranks,
            [steps, steps * (logs + evaluations), saves as f64],
        )
}

/// Returns the bytes that deleting these files of `dir` frees. A file with a link elsewhere frees none.
pub(super) fn freed_bytes(dir: &Path, files: &[PathBuf]) -> u64 {
    let mut links_seen: HashMap<u64, u64> = HashMap::new();
    let mut freed = 0;
    for file in files.iter().filter_map(|file| dir.join(file).symlink_metadata().ok()) {
        let seen = links_seen.entry(file.ino()).or_default();
        *seen += 1;
        if *seen == file.nlink() {
            freed += file.blocks() * 512;
        }
    }
    freed
}
