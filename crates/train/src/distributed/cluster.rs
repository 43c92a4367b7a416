//! Checks before the first step that all machines of a job have the same flags, the same model and data, and the
//! same output folder.

use std::io::Write;

use anyhow::{Result, bail};
use comm::{Fingerprint, Identity, MasterAddress, Peers, RendezvousConfig};
use config::{Options, flags};
use hub::{ModelFiles, Weights};

use crate::distributed::devices;
use crate::setup::inputs::Inputs;

/// The number of elements compared at each end of each tensor. Reading them all would take as long as loading.
const SAMPLE_LEN: usize = 256;

/// Returns once all ranks of the job have called it. A machine that does not share the output folder cannot join.
pub(crate) fn join(options: &Options, identity: &Identity, on_gpu: bool) -> Result<Peers> {
    if identity.rank == 0 {
        comm::remove_stale_secrets(&options.output_dir);
    }
    Peers::join(identity, options.collective_timeout, || {
        // Where a per-machine flag names a file, `compare_inputs` compares the file's contents instead.
        let is_per_machine = |name: &str| flags::find(name).is_some_and(|flag| flag.is_per_machine);
        let flags = options.effective_flags.iter().filter(|(name, _)| !is_per_machine(name));
        let mut fingerprints: Vec<_> =
            flags.map(|(name, value)| Fingerprint::new(format!("--{name}"), value)).collect();
        fingerprints.extend([
            Fingerprint::new("the kind of device (see --device)", &on_gpu),
            Fingerprint::new("WANDB_WATCH", &options.sinks.watch()),
            Fingerprint::new(
                "the number of shards (hybrid sharding needs as many ranks on each machine)",
                &options.shards(identity.world_size, identity.local_size),
            ),
        ]);
        Ok(RendezvousConfig {
            address: MasterAddress::find(options.cluster.main_address.as_deref(), options.cluster.main_port)?,
            shared_dir: options.output_dir.clone(),
            fingerprints,
            needs_mpi: !on_gpu,
            warn: |warning| _ = std::io::stderr().write_all(format!("warning: {warning}\n").as_bytes()),
            on_abort: devices::report_abort,
        })
    })
}

/// All ranks call it. It waits for as long as the slowest machine takes to prepare its inputs.
pub(crate) fn compare_inputs(options: &Options, inputs: &Inputs, peers: &Peers) -> Result<()> {
    if !peers.identity().spans_machines() {
        return Ok(());
    }
    let by_machine = peers.gather_per_machine(|| {
        let adapter =
            inputs.adapter.as_ref().map(|files| sample_weights(files).map(|sample| (files.config(), sample)));
        Ok([
            Fingerprint::new("the training data", &inputs.train.fingerprint),
            Fingerprint::new("the evaluation data", &inputs.eval.as_ref().map(|eval| &eval.fingerprint)),
            Fingerprint::new("the model's config.json", inputs.files.config()),
            Fingerprint::new("the model's weights", &sample_weights(&inputs.files)?),
            Fingerprint::new("the adapter", &adapter.transpose()?),
            Fingerprint::new("the added and trainable tokens", &inputs.vocabulary),
            Fingerprint::new("whether it resumes (--max_restarts)", &options.saving.resume.newest),
        ])
    })?;
    for (machine, theirs) in by_machine.iter().enumerate() {
        if let Some(names) = Fingerprint::differences(&by_machine[0], theirs) {
            bail!("machine {machine} differs from machine 0 in {names}; give all machines the same files");
        }
    }
    Ok(())
}

fn sample_weights(files: &ModelFiles) -> Result<Vec<Fingerprint>> {
    let weights = Weights::open(files)?;
    let ends = |name: &str| {
        let len: usize = weights.shape(name).unwrap_or_default().iter().product();
        let mut ends = [0, 1].map(|_| vec![0.0; len.min(SAMPLE_LEN)]);
        weights.read(name, 0, &mut ends[0])?;
        weights.read(name, len.saturating_sub(SAMPLE_LEN), &mut ends[1])?;
        anyhow::Ok(ends)
    };
    // A tensor that cannot be read, such as a table of integers, is refused later if the model needs it.
    Ok(weights.names().map(|name| Fingerprint::new(name, &(weights.shape(name), ends(name).ok()))).collect())
}
