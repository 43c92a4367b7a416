//! A rank's way from its options to its first step.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::rc::Rc;

use anyhow::{Context, Result};
use comm::{Identity, Meeting, SharedMemory};
use data::Dataset;
use fsdp::{Sharded, State};
use hub::{Need, Tokenizer};
use model::Environment;
use report::{Event, Journal};

use crate::Options;
use crate::devices::Devices;
use crate::engine::Engine;
use crate::export::Exporter;
use crate::inputs::Inputs;
use crate::metrics::Progress;
use crate::plan::Plan;
use crate::starting_weights::StartingWeights;
use crate::trainer::Trainer;

/// Trains as one rank of a job, and returns once the model is saved.
pub fn run(options: &Options, identity: &Identity) -> Result<()> {
    let meeting = Rc::new(Meeting::open(identity, options.collective_timeout)?);
    let (inputs, tokenizer, shared) = share_inputs(options, identity, &meeting)?;
    let devices = Devices::open(options, identity, meeting, shared)?;
    let plan = Plan::new(options, &inputs, identity.world_size, devices.capacity)?;
    let weights = StartingWeights::open(&inputs.files, &plan.decoder)?;
    let exporter =
        Exporter::new(options, &inputs, &plan, weights.dtype(), tokenizer.filter(|_| identity.rank == 0));

    let pids = devices.world.exchange(&[std::process::id().into()])?;
    let mut journal = None;
    if identity.rank == 0 {
        exporter.check_room()?;
        let unused = weights.check_unused(&plan.decoder)?;
        let start = report::Start {
            rank_pids: pids.iter().map(|pid| pid[0] as u32).collect(),
            plan: plan.summary(options, &inputs, devices.device.describe()),
            ..start_event(options, &inputs)
        };
        let journal = journal.insert(Journal::begin(&options.output_dir, start)?);
        let warnings = inputs.splits().flat_map(|split| split.warnings.clone()).chain(unused);
        warnings.for_each(|warning| journal.append(Event::warning(warning)));
    }

    let device = &devices.device;
    let sharded =
        Sharded::new(device.clone(), devices.mesh(options.strategy), plan.layout.clone(), plan.compute)?;
    sharded.load(
        State::Weights,
        |_| true,
        |parameter, first, values| weights.read(parameter, first, values),
    )?;
    drop(weights);
    let environment =
        Environment::new(device.clone(), plan.compute, &plan.decoder.description, plan.longest_document)?;
    let trainer = Trainer {
        options,
        inputs: &inputs,
        devices: &devices,
        engine: Engine { plan: &plan, device: &**device, world: &*devices.world, environment, sharded },
        exporter,
        train_data: Dataset::open(&inputs.train)?,
        eval_data: inputs.eval.as_ref().map(Dataset::open).transpose()?,
        journal,
        progress: Progress::default(),
    };
    kernels::profile::take();
    trainer.run()
}

/// Local rank 0 downloads and tokenises, outside any collective's deadline. It alone gets the tokenizer.
fn share_inputs(
    options: &Options,
    identity: &Identity,
    meeting: &Meeting,
) -> Result<(Inputs, Option<Tokenizer>, File)> {
    if identity.local_rank > 0 {
        let (message, mut files) = meeting.receive()?;
        return Ok((
            serde_json::from_slice(&message)?,
            None,
            files.pop().context("no shared memory was handed over")?.into(),
        ));
    }
    let dir = &options.output_dir;
    fs::create_dir_all(dir)
        .with_context(|| format!("cannot make {}; choose another --output_dir", dir.display()))?;
    let ((inputs, tokenizer), shared) =
        (Inputs::find(options, Need::Weights)?, SharedMemory::create_file(identity.local_size)?);
    meeting.hand_out(&serde_json::to_vec(&inputs)?, &[shared.as_fd()])?;
    Ok((inputs, Some(tokenizer), shared))
}

fn start_event(options: &Options, inputs: &Inputs) -> report::Start {
    let mut config = inputs.files.config().as_object().cloned().unwrap_or_default();
    config.extend(options.settings.clone());
    report::Start {
        run_name: options.run_name.clone(),
        config,
        sinks: options.sinks.clone(),
        ..report::Start::default()
    }
}
