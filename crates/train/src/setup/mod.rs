//! Sets a rank up, from its options to its first step.

mod base_checks;
mod cleanup;
mod disk_space;
mod finished;
pub(crate) mod preview;

use anyhow::{Context, Result};
use comm::{Identity, Peers};
use config::Options;
use cuda::GpuInfo;
use fsdp::ShardedParams;
use hub::Tokenizer;
use report::{Event, Journal};

use crate::checkpoint::{self, Checkpoints, Pruner};
use crate::distributed::capacity::Capacity;
use crate::distributed::cluster;
use crate::distributed::consensus::{agree, on_rank0};
use crate::distributed::devices::Devices;
use crate::distributed::gpus::Gpus;
use crate::distributed::stop::{StopRequests, Stopped};
use crate::engine::Engine;
use crate::engine::sharded_model::ShardedModel;
use crate::export::Exporter;
use crate::inputs::{Inputs, compare_inputs};
use crate::objective;
use crate::output::{self};
use crate::plan::Plan;
use crate::plan::steps::Steps;
use crate::records::{Provenance, Recipe};
use crate::setup::base_checks::BaseChecks;
use crate::setup::cleanup::Cleanup;
use crate::trainer::Trainer;
use crate::trainer::phase::Phase;
use crate::trainer::speed::Speed;
use crate::weights::identity::BaseIdentity;
use crate::weights::initial::InitialWeights;

pub enum Outcome {
    Trained,
    /// The output folder holds this job's result already. The text tells the user so.
    WasComplete(String),
}

/// Trains as one rank of a job, and returns once the model is saved. A signal makes it fail with
/// [`Stopped`](crate::distributed::stop::Stopped).
///
/// Once the output folder is this run's, `announce` is called with each phase, such as "in step 7".
pub fn run(options: &Options, identity: &Identity, announce: &dyn Fn(&str)) -> Result<Outcome> {
    let phase = Phase::new(announce);
    let gpu_info = Gpus::take(options.device, options.gpu_ids.as_deref(), identity)?;
    let peers = cluster::join(options, identity, gpu_info.is_some())?;
    match set_up_and_train(options, &peers, gpu_info, &phase) {
        Err(error) if !error.is::<Stopped>() => Err(peers.fail(phase.locate(error))),
        // Everything is saved by now, so a failure to shut down cleanly changes nothing.
        ending => {
            _ = peers.finish();
            ending
        }
    }
}

/// Every check that can refuse the job comes before the output folder is changed.
fn set_up_and_train(
    options: &Options,
    peers: &Peers,
    gpu_info: Option<GpuInfo>,
    phase: &Phase,
) -> Result<Outcome> {
    let (identity, dir) = (peers.identity(), &options.output_dir);
    let _lock = (identity.rank == 0).then(|| output::lock(dir)).transpose()?;
    if identity.rank == 0 {
        output::moves::recover(dir)?;
    }
    let (inputs, tokenizer) = share_inputs(options, peers, gpu_info.as_ref())?;
    compare_inputs(options, &inputs, peers)?;
    let devices = Devices::open(options, peers, gpu_info)?;
    let (world, device) = (&*devices.world, &devices.device);
    let plan = Plan::new(options, &inputs, (identity.world_size, identity.local_size), devices.capacity)?;
    let mesh = devices.mesh(
        options,
        peers,
        plan.layout.shards,
        plan.fit.choices.resident_units,
        plan.fit.offloaded_units,
    )?;
    let weights = InitialWeights::open(&inputs.files, inputs.adapter.as_ref(), &plan.decoder, options.seed)?;
    let base_checks = BaseChecks { options, inputs: &inputs, plan: &plan, weights: &weights, world };
    let Steps { rows_per_step, rows_per_epoch, .. } = plan.steps;
    let adapter = inputs.adapter_hash.clone().filter(|_| plan.objective.has_reference());
    let recipe =
        Recipe::new(options, &inputs.train, inputs.eval.as_ref(), rows_per_step, rows_per_epoch, adapter);
    if let Some(message) = base_checks.is_complete(&recipe)? {
        drop(mesh);
        devices.close()?;
        return Ok(Outcome::WasComplete(message));
    }

    let tokenizer = tokenizer.filter(|_| identity.rank == 0);
    let exporter = Exporter::new(options, &inputs, &plan, weights.dtype(), weights.saved_model(), tokenizer);
    let checkpoints = Checkpoints { options, plan: &plan, exporter: &exporter };
    let resume_from = checkpoints.find_resume_point(world, &inputs.files, &recipe)?;
    let input_files = inputs.input_files(options);
    // Loading takes long, so the cleanup is planned first for its refusals, and again when it is applied.
    let warnings = on_rank0(world, || {
        base_checks.check_base(&resume_from, BaseIdentity::of_config(inputs.files.config()))?;
        Cleanup::plan(&checkpoints, &resume_from, &input_files)?;
        weights.check_towers_unchanged()?;
        Ok([weights.check_unused()?, weights.compare_quantization()?, plan.shortage(identity.local_size)])
    })?;

    let mut data = agree(world, plan.open_data(&inputs))?;
    agree(world, resume_from.read_reference(&recipe, &mut data))?;
    let has_reference_pass = data.rows_lacking() > 0;

    devices.expect_sequences(plan.expected_sequences);
    devices.reserve(plan.fit.usage.gpu_tensors())?;
    let shards = mesh.shards.clone();
    let params =
        ShardedParams::new(device.clone(), mesh, plan.layout.clone(), plan.compute, plan.optimizer.states())?;
    let base = base_checks.load_base(&resume_from, &recipe, has_reference_pass, &params, &*shards);
    let base = match resume_from.step() {
        Some(_) if has_reference_pass => base.context(
            "the checkpoint has no reference for some rows, so the starting weights must score them",
        ),
        _ => base,
    }?;
    drop(shards);
    let model = ShardedModel {
        decoder: &plan.decoder,
        objective: &*plan.objective,
        device: device.clone(),
        runtime: plan.decoder.runtime(device.clone(), plan.compute, plan.longest_document)?,
        params,
        recomputation: plan.fit.choices.recomputation(),
    };
    let engine = Engine {
        model,
        world,
        micro_batch_tokens: plan.fit.choices.micro_batch_tokens,
        initial_weights: &weights,
    };
    // The reference pass needs the starting weights, so a checkpoint's then wait until it is over.
    if !has_reference_pass {
        checkpoints.restore(&resume_from, &engine)?;
    }
    let stop_requests = StopRequests::listen()?;

    let pids = world.all_gather_u64(&[std::process::id().into()])?;
    let (journal, run, pruner) = on_rank0(world, || {
        let notices = Cleanup::plan(&checkpoints, &resume_from, &input_files)?.apply()?;
        let own_pids = pids.iter().zip(peers.machines()).filter(|(_, machine)| **machine == 0);
        let start = report::Start {
            rank_pids: own_pids.map(|(pid, _)| pid[0] as u32).collect(),
            resumed_from: resume_from.step(),
            original_run_id: resume_from.run(),
            plan: plan.summary(options, &inputs, device.describe()),
            ..start_event(options, &inputs, &plan)
        };
        let mut journal = Journal::begin(dir, start)?;
        let of_data = inputs.splits().flat_map(|split| &split.warnings);
        let of_objective = plan.objective.check_data(&inputs.train.statistics, &data.train.labels());
        let warnings =
            of_data.chain(&of_objective).chain(warnings.iter().flatten()).chain(&resume_from.warnings);
        let notes = plan.short_run_notes(options).into_iter().map(Event::info);
        warnings.map(Event::warning).chain(notes).chain(notices).for_each(|notice| journal.append(notice));
        let run = resume_from.run().unwrap_or_else(|| journal.run_id().to_owned());
        let pruner = Pruner::new(options, &run, &input_files)?;
        Ok((Some(journal), run, pruner))
    })?;

    let mut trainer = Trainer {
        options,
        inputs: &inputs,
        devices: &devices,
        plan: &plan,
        engine,
        input_files: &input_files,
        provenance: Provenance { run, base, recipe },
        checkpoints: &checkpoints,
        newest: resume_from.saved_in(dir),
        last_good_step: None,
        pruner,
        data,
        journal,
        progress: resume_from.progress(),
        speed: Speed::new(options, &plan),
        profile: None,
        stop_requests,
        phase,
    };
    if has_reference_pass {
        trainer.run_reference_pass()?;
        checkpoints.restore(&resume_from, &trainer.engine)?;
    }
    drop(resume_from);
    trainer.discard_profile()?;
    trainer.run()?;
    devices.close()?;
    Ok(Outcome::Trained)
}

/// Local rank 0 downloads and tokenizes, outside any collective's deadline. It alone gets the tokenizer.
fn share_inputs(
    options: &Options,
    peers: &Peers,
    gpu_info: Option<&GpuInfo>,
) -> Result<(Inputs, Option<Tokenizer>)> {
    let (&Identity { world_size, local_size, .. }, mut tokenizer) = (peers.identity(), None);
    let inputs = peers.on_local_rank0(|| {
        let (mut inputs, found) = Inputs::find(options, world_size)?;
        let tokenizer = tokenizer.insert(found);
        // Weights may take long to download, so a job that cannot work even here is refused first.
        checkpoint::check_metric(options, &inputs, &*objective::choose(&options.loss.objective))?;
        let here = Capacity::here(options, local_size, gpu_info)?;
        Plan::new(options, &inputs, (world_size, local_size), here)?;
        inputs.fetch_weights(options, tokenizer)?;
        Ok(inputs)
    })?;
    Ok((inputs, tokenizer))
}

fn start_event(options: &Options, inputs: &Inputs, plan: &Plan) -> report::Start {
    let mut config = inputs.files.config().as_object().cloned().unwrap_or_default();
    config.extend(options.effective_flags.clone());
    if let Some(adapter) = &plan.decoder.adapter_config {
        config.insert("peft_config".into(), serde_json::json!({"default": adapter}));
    }
    report::Start {
        run_name: options.run_name.clone(),
        config,
        sinks: options.sinks.clone(),
        ..report::Start::default()
    }
}
