//! Scores the rows that the run will use under its starting weights, which are the reference model.

use std::time::{Duration, Instant};

use anyhow::Result;
use data::{Prepared, Split};
use report::Event;
use serde_json::{Value, json};

use super::Trainer;
use super::phase::REFERENCE_PHASE;
use crate::distributed::consensus::broadcast;
use crate::distributed::stop::Stopped;
use crate::objective::answer::LogProb;
use crate::reference::{self, CacheFile};

/// The journal gets the progress this often.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
const PIECE_BYTES: usize = 1024 * reference::RECORD_BYTES;

/// The rows that one split still lacks, and where their values are kept.
struct Work {
    split: Split,
    batches: Vec<Vec<u32>>,
    /// Only rank 0 has the cache, and only while it can write it.
    cache: Option<CacheFile>,
}

impl Trainer<'_> {
    /// All ranks call this, with the starting weights loaded.
    pub(crate) fn run_reference_pass(&mut self) -> Result<()> {
        self.phase.enter(REFERENCE_PHASE.to_owned());
        let started = Instant::now();
        let rows = self.data.rows_lacking();
        let mut work = Vec::new();
        for (prepared, split) in self.inputs.splits().zip([Split::Train, Split::Eval]) {
            work.push(self.read_cache(prepared, split)?);
        }
        let rows_cached = rows - self.data.rows_lacking();
        let mut progress = report::Reference { rows, rows_cached, rows_done: rows_cached, seconds: 0.0 };
        let mut reported = Instant::now();
        self.emit(Event::Reference(progress.clone()));
        for Work { split, batches, mut cache } in work {
            for rows in batches {
                let records = reference::records(rows.iter().copied().zip(self.score(split, &rows)?));
                self.data.add_reference(split, &records);
                if let Some(Err(error)) = cache.as_ref().map(|cache| cache.append(&records)) {
                    self.emit(Event::warning(format!("The reference pass is not cached: {error:#}.")));
                    cache = None;
                }
                progress.rows_done += rows.len() as u64;
                progress.seconds = started.elapsed().as_secs_f64();
                if reported.elapsed() > REPORT_INTERVAL || progress.is_done() {
                    self.emit(Event::Reference(progress.clone()));
                    reported = Instant::now();
                }
                self.stop_pass_if_asked()?;
            }
        }
        Ok(())
    }

    /// Adds what rank 0's cache has of a split, and returns what is then left to do.
    fn read_cache(&mut self, prepared: &Prepared, split: Split) -> Result<Work> {
        let mut cache = None;
        if !self.data.get(split).reference.lacking().is_empty() {
            let key = self.cache_key(prepared, split)?;
            cache = (self.engine.world.rank() == 0).then(|| CacheFile::new(&prepared.path, &key));
            let records = cache.as_ref().map(CacheFile::read).unwrap_or_default();
            // An all-gather takes memory for every rank's share, so the records go in pieces.
            let (world, mut pieces) = (self.engine.world, records.chunks(PIECE_BYTES));
            for _ in 0..broadcast(world, 0, &pieces.len())? {
                self.data
                    .add_reference(split, &world.all_gather_bytes(pieces.next().unwrap_or_default())?[0]);
            }
        }
        Ok(Work { split, batches: self.data.get(split).reference.lacking(), cache })
    }

    /// Rewards are small differences of large sums, so the reference must round as the model that trains does. The bits
    /// of one row's values stand for all that decides this: the dtype, the quantisation, the kernels and the hardware.
    fn cache_key(&self, prepared: &Prepared, split: Split) -> Result<Value> {
        let first_row = reference::records([0].into_iter().zip(self.score(split, &[0])?));
        // On a GPU, and where a fork moves the delta rule's chunks, a row's rounding also depends on its micro-batch.
        let shared_budget = self.data.get(split).shared_budget;
        let moves_chunks = shared_budget.is_some() && self.plan.decoder.spec.has_delta_net();
        let batching = (self.plan.capacity.hardware.is_gpu() || moves_chunks).then(|| {
            let rows = (split, self.plan.steps.rows_per_step, self.options.batch.sampling);
            (rows, self.plan.ranks, self.engine.micro_batch_tokens, shared_budget)
        });
        let model = (&self.provenance.base.identity, &self.inputs.adapter_hash);
        Ok(json!((model, &prepared.fingerprint, first_row, batching)))
    }

    fn score(&self, split: Split, rows: &[u32]) -> Result<Vec<[LogProb; 2]>> {
        self.engine.score_reference(self.data.get(split), rows)
    }

    fn stop_pass_if_asked(&self) -> Result<()> {
        let Some(signal) = self.stop_requests.agreed(self.engine.world)? else { return Ok(()) };
        Err(Stopped { signal, saved: None }.into())
    }
}
