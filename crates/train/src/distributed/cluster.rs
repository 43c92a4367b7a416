//! What a job on several machines makes sure of before its first step: that all were asked for the same, have the
//! same model and data, and write to the same folder.

use std::io::Write;

use anyhow::{Result, bail};
use comm::{Address, Fact, Identity, Peers, Rendezvous};
use config::Options;
use hub::{ModelFiles, Weights};

use crate::distributed::devices;
use crate::setup::inputs::Inputs;

/// Flags that may differ between machines. Of those that name files, the contents are compared instead.
#[rustfmt::skip]
const OWN_FLAGS: &[&str] = &[
    "machine_rank", "num_machines", "num_processes", "local_rank", "main_process_ip", "main_process_port", "rdzv_conf",
    "device", "use_cpu", "gpu_ids", "num_cpu_threads_per_process", "dataset_num_proc", "max_memory",
    "config", "config_file", "model_name_or_path", "dataset_name", "datasets", "chat_template_path", "output_dir",
    "adapter_name_or_path", "report_to", "run_name", "logging_dir", "log_dir", "disable_tqdm",
];
/// Elements compared at each end of each tensor. Reading a model whole would take as long as loading it.
const SAMPLE: usize = 256;

/// Returns once all ranks of the job have called it. A machine that does not share the output folder cannot join.
pub(crate) fn join(options: &Options, identity: &Identity, on_gpu: bool) -> Result<Peers> {
    if identity.rank == 0 {
        comm::remove_stale_secrets(&options.output_dir);
    }
    Peers::join(identity, options.collective_timeout, || {
        let flags = options.settings.iter().filter(|(name, _)| !OWN_FLAGS.contains(&name.as_str()));
        let mut facts: Vec<_> = flags.map(|(name, value)| Fact::new(format!("--{name}"), value)).collect();
        facts.extend([
            Fact::new("the kind of device (see --device)", &on_gpu),
            Fact::new("WANDB_WATCH", &options.sinks.watch()),
            Fact::new(
                "the number of shards (hybrid sharding needs as many ranks on each machine)",
                &options.shards(identity.world_size, identity.local_size),
            ),
        ]);
        Ok(Rendezvous {
            address: Address::find(options.cluster.main_address.as_deref(), options.cluster.main_port)?,
            folder: options.output_dir.clone(),
            facts,
            needs_mpi: !on_gpu,
            warn: |warning| _ = std::io::stderr().write_all(format!("warning: {warning}\n").as_bytes()),
            last_words: devices::last_words,
        })
    })
}

/// All ranks call it. It waits for as long as the slowest machine takes to prepare its inputs.
pub(crate) fn compare_inputs(options: &Options, inputs: &Inputs, peers: &Peers) -> Result<()> {
    if !peers.identity().spans_machines() {
        return Ok(());
    }
    let by_machine = peers.of_each_machine(|| {
        let adapter =
            inputs.adapter.as_ref().map(|files| sample(files).map(|sample| (files.config(), sample)));
        Ok([
            Fact::new("the training data", &inputs.train.fingerprint),
            Fact::new("the evaluation data", &inputs.eval.as_ref().map(|eval| &eval.fingerprint)),
            Fact::new("the model's config.json", inputs.files.config()),
            Fact::new("the model's weights", &sample(&inputs.files)?),
            Fact::new("the adapter", &adapter.transpose()?),
            Fact::new("the added and trainable tokens", &inputs.vocabulary),
            Fact::new("whether it resumes (--max_restarts)", &options.saving.resume.newest),
        ])
    })?;
    for (machine, theirs) in by_machine.iter().enumerate() {
        if let Some(names) = Fact::differences(&by_machine[0], theirs) {
            bail!("machine {machine} differs from machine 0 in {names}; give all machines the same files");
        }
    }
    Ok(())
}

fn sample(files: &ModelFiles) -> Result<Vec<Fact>> {
    let weights = Weights::open(files)?;
    let ends = |name: &str| {
        let len: usize = weights.shape(name).unwrap_or_default().iter().product();
        let mut ends = [0, 1].map(|_| vec![0.0; len.min(SAMPLE)]);
        weights.read(name, 0, &mut ends[0])?;
        weights.read(name, len.saturating_sub(SAMPLE), &mut ends[1])?;
        anyhow::Ok(ends)
    };
    // A tensor that cannot be read, such as a table of integers, is refused later if the model needs it.
    Ok(weights.names().map(|name| Fact::new(name, &(weights.shape(name), ends(name).ok()))).collect())
}
