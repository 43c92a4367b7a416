//! Joins the ranks of a job. Several machines must have the same flags, and share the output folder for the rendezvous.

use std::io::Write;

use anyhow::Result;
use comm::{Fingerprint, Identity, MasterAddress, Peers, RendezvousConfig};
use config::{Options, flags};

use crate::distributed::devices;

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
