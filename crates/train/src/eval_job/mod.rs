//! Scores stored models on a data set, one after another, each sharded over all ranks. Nothing is written.

mod inputs;
mod worst_rows;

use anyhow::{Context, Result};
use comm::{Identity, Peers};
use config::Options;
use config::options::EvalJob;
use cuda::GpuInfo;
use data::{Prepared, Statistics};
use fsdp::ShardedParams;

use crate::distributed::capacity::Capacity;
use crate::distributed::cluster;
use crate::distributed::consensus::{agree, on_rank0};
use crate::distributed::devices::Devices;
use crate::distributed::gpus::Gpus;
use crate::engine::Engine;
use crate::engine::sharded_model::ShardedModel;
use crate::engine::splits::SplitData;
use crate::evaluation::Evaluation;
use crate::plan::eval::EvalPlan;
use crate::reference::{self, Table};
use inputs::{Candidate, EvalInputs, Stored};
pub use worst_rows::WorstRow;

/// One model's result.
pub struct Scored {
    /// The model as the user named it.
    pub model: String,
    /// The metrics of an evaluation during training, under the same keys.
    pub metrics: Vec<(String, f64)>,
    /// Only rank 0 has these. The highest loss comes first.
    pub worst_rows: Vec<WorstRow>,
    pub data: Statistics,
}

/// What there is to tell the user while the job runs.
pub enum EvalEvent<'a> {
    Note(&'a str),
    Warning(&'a str),
    /// This many of a model's rows are done.
    Progress {
        model: &'a str,
        done: usize,
        rows: usize,
    },
}

/// Does one rank's part of the job. Only rank 0 calls `tell`.
pub fn run(
    options: &Options,
    job: &EvalJob,
    identity: &Identity,
    tell: &dyn Fn(EvalEvent),
) -> Result<Vec<Scored>> {
    let gpu_info = Gpus::take(options.device, options.gpu_ids.as_deref(), identity)?;
    let peers = cluster::join(options, identity, gpu_info.is_some())?;
    let tell = if identity.rank == 0 { tell } else { &|_: EvalEvent| {} };
    let scored = Evaluator { options, job, peers: &peers, gpu_info, tell }.run();
    let scored = scored.map_err(|error| peers.fail(error))?;
    // The result is known by now, so a failure to shut down cleanly changes nothing.
    _ = peers.finish();
    Ok(scored)
}

struct Evaluator<'a> {
    options: &'a Options,
    job: &'a EvalJob,
    peers: &'a Peers,
    gpu_info: Option<GpuInfo>,
    tell: &'a dyn Fn(EvalEvent),
}

impl Evaluator<'_> {
    fn run(&self) -> Result<Vec<Scored>> {
        let EvalInputs { candidates, notes, warnings } = &self.share_inputs()?;
        notes.iter().for_each(|note| (self.tell)(EvalEvent::Note(note)));
        warnings.iter().for_each(|warning| (self.tell)(EvalEvent::Warning(warning)));
        let mut devices = Devices::open(self.options, self.peers, self.gpu_info.clone())?;
        // Each model takes the memory that the one before has left.
        let mut largest = 0;
        for (candidate, model) in candidates.iter().flat_map(Candidate::models) {
            largest = largest.max(self.plan(model, candidate, devices.capacity)?.fit.usage.gpu_tensors());
        }
        devices.reserve(largest)?;

        let (mut scored, mut records) = (Vec::new(), Vec::new());
        for (index, candidate) in candidates.iter().enumerate() {
            if index > 0 {
                devices = devices.without_shards(self.options, self.peers)?;
            }
            let is_known = index > 0 && candidate.has_reference_of(&candidates[index - 1]);
            if let Some(reference) = candidate.reference.as_ref().filter(|_| !is_known) {
                records =
                    self.score_reference(&devices, reference, candidate).context("in the reference model")?;
                devices = devices.without_shards(self.options, self.peers)?;
            }
            let result = self.score(&devices, candidate, &records);
            scored.push(result.with_context(|| format!("cannot evaluate {}", candidate.name))?);
        }
        devices.gather_warnings()?.iter().for_each(|warning| (self.tell)(EvalEvent::Warning(warning)));
        devices.close()?;
        Ok(scored)
    }

    /// Every model is found, planned and checked before the first is loaded.
    fn share_inputs(&self) -> Result<EvalInputs> {
        let &Identity { world_size, local_size, .. } = self.peers.identity();
        let inputs = self.peers.on_local_rank0(|| {
            let mut inputs = EvalInputs::find(self.options, self.job, world_size)?;
            let here = Capacity::here(self.options, local_size, self.gpu_info.as_ref())?;
            for (candidate, model) in inputs.candidates.iter().flat_map(Candidate::models) {
                let check = || {
                    let plan = self.plan(model, candidate, here)?;
                    let weights = model.files.weights(&plan.decoder)?;
                    anyhow::Ok([weights.check_unused()?, weights.compare_quantization()?])
                };
                let warnings = check().with_context(|| format!("cannot evaluate {}", model.name()))?;
                inputs.warnings.extend(warnings.into_iter().flatten());
            }
            Ok(inputs)
        })?;
        inputs.compare(self.job, self.peers)?;
        Ok(inputs)
    }

    fn plan(&self, model: &Stored, candidate: &Candidate, capacity: Capacity) -> Result<EvalPlan> {
        let &Identity { world_size, local_size, .. } = self.peers.identity();
        let (decoder, stored) = model.decoder()?;
        let data = (&candidate.data, candidate.rows_per_step);
        EvalPlan::new(self.options, (decoder, &stored), data, (world_size, local_size), capacity)
    }

    /// Returns the records of the reference's log-probabilities for the candidate's rows.
    fn score_reference(&self, devices: &Devices, model: &Stored, candidate: &Candidate) -> Result<Vec<u8>> {
        self.with_engine(devices, model, candidate, |engine, plan| {
            let (split, mut records) = (open(&candidate.data, plan, &[])?, Vec::new());
            for rows in &plan.batches {
                records.extend(reference::records(
                    rows.iter().copied().zip(engine.score_reference(&split, rows)?),
                ));
                self.show_progress("the reference", &candidate.data, rows);
            }
            Ok(records)
        })
    }

    fn score(&self, devices: &Devices, candidate: &Candidate, reference_records: &[u8]) -> Result<Scored> {
        let (data, listed) = (&candidate.data, self.job.request.worst_rows);
        self.with_engine(devices, &candidate.model, candidate, |engine, plan| {
            let split = open(data, plan, reference_records)?;
            let (mut evaluation, mut row_losses) =
                (Evaluation::new(engine, &split, &data.sources), Vec::new());
            for rows in &plan.batches {
                let own = evaluation.add(rows)?;
                if listed > 0 {
                    row_losses.extend(engine.world.all_reduce_f64(&own)?);
                }
                self.show_progress(&candidate.name, data, rows);
            }
            let metrics = evaluation.metrics(self.options.batch.eval_rows(engine.world.size()), None)?;
            let list = || worst_rows::list(self.options, candidate, &*plan.objective, &row_losses, listed);
            let worst_rows = on_rank0(engine.world, list)?;
            Ok(Scored { model: candidate.name.clone(), metrics, worst_rows, data: data.statistics.clone() })
        })
    }

    fn show_progress(&self, model: &str, data: &Prepared, latest: &[u32]) {
        let done = latest.last().map_or(0, |&row| row as usize + 1);
        (self.tell)(EvalEvent::Progress { model, done, rows: data.statistics.rows });
    }

    /// Loads `model` for the time of `work`.
    fn with_engine<T>(
        &self,
        devices: &Devices,
        model: &Stored,
        candidate: &Candidate,
        work: impl FnOnce(&Engine, &EvalPlan) -> Result<T>,
    ) -> Result<T> {
        let (world, device) = (&*devices.world, &devices.device);
        let plan = self.plan(model, candidate, devices.capacity)?;
        let (decoder, choices) = (&plan.decoder, plan.fit.choices);
        let mesh = devices.mesh(
            self.options,
            self.peers,
            plan.layout.shards,
            choices.resident_units,
            plan.fit.offloaded_units,
        )?;
        devices.expect_sequences(plan.expected_sequences);
        let shards = mesh.shards.clone();
        let params = ShardedParams::new(device.clone(), mesh, plan.layout.clone(), plan.compute, &[])?;
        let weights = model.files.weights(decoder)?;
        let found = weights.load_sharded(&model.files.base, &params, &*shards, world)?;
        agree(world, model.files.check_base(weights.recorded_base().as_ref(), &found, ""))?;
        let longest = candidate.data.statistics.longest_document.max(1);
        let model = ShardedModel {
            decoder,
            objective: &*plan.objective,
            device: device.clone(),
            runtime: decoder.runtime(device.clone(), plan.compute, longest)?,
            params,
            recomputation: choices.recomputation(),
        };
        let engine = Engine {
            model,
            world,
            micro_batch_tokens: choices.micro_batch_tokens,
            initial_weights: &weights,
        };
        work(&engine, &plan)
    }
}

fn open(data: &Prepared, plan: &EvalPlan, reference_records: &[u8]) -> Result<SplitData> {
    let mut reference =
        Table::new(if reference_records.is_empty() { 0 } else { data.statistics.rows }, Vec::new());
    reference.add(reference_records);
    Ok(SplitData { dataset: data.open()?, reference, shared_budget: plan.shared_budget })
}
