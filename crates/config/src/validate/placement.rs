//! How many ranks a job has, on which machines, and in what groups they shard the model.

use anyhow::{Context, Result, bail, ensure};
use comm::{Identity, MasterAddress};

use crate::flags::value_types::DistributedType;
use crate::flags::{Flag, key};
use crate::options::{Cluster, Strategy};
use crate::values::FlagValues;

/// Each rank holds a file descriptor for every other rank on its machine, and the usual limit is 1,024.
const MAX_LOCAL_RANKS: usize = 256;
const MAX_MACHINES: usize = 4096;

#[derive(Debug)]
pub struct Placement {
    /// The world size, over all machines. It is `None` if the user did not give it.
    pub ranks: Option<usize>,
    pub machines: usize,
    machine_rank: Option<usize>,
}

impl Placement {
    pub(super) fn new(values: &FlagValues) -> Result<Self> {
        let (machines, machine_rank) = (values.get(key::num_machines), values.get(key::machine_rank));
        ensure!(machines <= MAX_MACHINES, "--num_machines must be at most {MAX_MACHINES}");
        if let Some(machine) = machine_rank.filter(|&machine| machine >= machines) {
            bail!("--machine_rank {machine} must be below --num_machines {machines}: machines count from 0");
        }
        let (ranks, max_ranks) = (world_size(values, machines)?, MAX_LOCAL_RANKS * machines);
        if let Some(ranks) = ranks {
            ensure!(
                ranks <= max_ranks,
                "--num_processes must be at most {max_ranks}, which is {MAX_LOCAL_RANKS} for each of --num_machines"
            );
            ensure!(
                ranks.is_multiple_of(machines),
                "--num_processes {ranks} counts the ranks of all machines, so it must be a multiple of \
                 --num_machines {machines}"
            );
        }
        Ok(Self { ranks, machines, machine_rank })
    }

    pub fn local_ranks(&self) -> Option<usize> {
        self.ranks.map(|ranks| ranks / self.machines)
    }

    /// Returns this machine's number and the number of machines, for shardtune's own launcher.
    pub fn machine(&self, cluster: &Cluster) -> Result<(usize, usize)> {
        if self.machines == 1 {
            return Ok((0, 1));
        }
        MasterAddress::find(cluster.main_address.as_deref(), cluster.main_port)?;
        let last = self.machines - 1;
        let machine = self
            .machine_rank
            .with_context(|| format!("each machine needs its own --machine_rank, from 0 to {last}"))?;
        Ok((machine, self.machines))
    }

    /// Fails unless the flags describe the job that another launcher has started.
    pub fn check_against(&self, identity: &Identity, cluster: &Cluster) -> Result<()> {
        let ranks = identity.world_size;
        if let Some(asked) = self.ranks.filter(|&asked| asked != ranks) {
            bail!("the flags make --num_processes {asked}, but the launcher started {ranks} ranks");
        }
        ensure!(
            self.machines == 1 || self.machines * identity.local_size == ranks,
            "--num_machines is {}, but the launcher started {} of its {ranks} ranks here",
            self.machines,
            identity.local_size
        );
        ensure!(
            self.machine_rank.unwrap_or(0) == 0,
            "--machine_rank is for `shardtune launch`; here another launcher has numbered the ranks"
        );
        if identity.spans_machines() {
            MasterAddress::find(cluster.main_address.as_deref(), cluster.main_port)?;
        }
        Ok(())
    }
}

fn world_size(values: &FlagValues, machines: usize) -> Result<Option<usize>> {
    // A file that says `distributed_type: NO` gets one process from accelerate, whatever number it holds.
    let is_not_distributed = values.get(key::distributed_type) == Some(DistributedType::No);
    let overriding: [&Flag; _] = [key::num_processes, key::use_fsdp, key::multi_gpu, key::use_deepspeed];
    let is_overridden =
        overriding.iter().any(|flag| values.layer(flag) > values.layer(key::distributed_type));
    let is_single_process = is_not_distributed && !is_overridden && machines == 1;
    let asked = values.get(key::num_processes).filter(|_| !is_single_process);
    let (replicas, shards) = dp_sizes(values);
    let batches = replicas.saturating_mul(shards);
    match batches.saturating_mul(ranks_per_batch(values)?) {
        // With neither size of data parallelism, the number of batches follows from the ranks.
        _ if batches == 1 => Ok(if is_single_process { Some(1) } else { asked }),
        ranks if asked.is_none_or(|asked| asked == ranks) => Ok(Some(ranks)),
        ranks => bail!(
            "the --parallelism_config_* sizes multiply to {ranks}, and must equal --num_processes, which is {}",
            asked.unwrap_or(1)
        ),
    }
}

/// Returns the sizes of FSDP2's data-parallel mesh: the number of replicas, and the number of shards of each.
fn dp_sizes(values: &FlagValues) -> (usize, usize) {
    (values.get(key::parallelism_config_dp_replicate_size), values.get(key::parallelism_config_dp_shard_size))
}

/// Context and sequence parallelism split each row of one batch across several ranks. The step has the same
/// result if those ranks get whole rows of that batch instead.
pub(super) fn ranks_per_batch(values: &FlagValues) -> Result<usize> {
    let (cp_size, sp_size) =
        (values.get(key::parallelism_config_cp_size), values.get(key::parallelism_config_sp_size));
    ensure!(
        cp_size == 1 || sp_size == 1,
        "--parallelism_config_cp_size and --parallelism_config_sp_size exclude each other; leave one out"
    );
    Ok(cp_size * sp_size)
}

pub(super) fn note(values: &FlagValues) -> Option<String> {
    let sizes = [key::parallelism_config_cp_size, key::parallelism_config_sp_size];
    let (flag, size) =
        sizes.into_iter().map(|key| (key.name, values.get(key))).find(|&(_, size)| size > 1)?;
    Some(format!(
        "--{flag} {size} splits no row, so each row must fit on one rank; {size} ranks count as one device and \
         share its batch, which divides the rows of a step by {size}"
    ))
}

pub(super) fn cluster(values: &FlagValues) -> Result<Cluster> {
    let port = |port: u64| {
        let valid = u16::try_from(port).ok().filter(|&port| port > 0);
        valid.with_context(|| format!("--main_process_port {port} must be from 1 to 65535"))
    };
    // accelerate takes 0 for any free port, which only the ranks of one machine could find.
    let is_single_machine = values.get(key::num_machines) == 1;
    let given = values.get(key::main_process_port).filter(|&port| port > 0 || !is_single_machine);
    Ok(Cluster {
        main_address: values.get(key::main_process_ip).filter(|host| !host.is_empty()),
        main_port: given.map(port).transpose()?,
        hybrid_shards: ranks_per_replica(values)?,
    })
}

/// Returns the number of ranks that shard one replica, if the mesh sizes give one above 1.
fn ranks_per_replica(values: &FlagValues) -> Result<Option<usize>> {
    let (replicas, shards) = dp_sizes(values);
    let ranks = shards.saturating_mul(ranks_per_batch(values)?);
    Ok((ranks > 1 && (replicas, shards) != (1, 1)).then_some(ranks))
}

/// Adjusts the strategy that the other flags have `named` to FSDP2's mesh sizes.
pub(super) fn apply_mesh_sizes(values: &FlagValues, named: Strategy) -> Result<Strategy> {
    let (replicas, shards) = dp_sizes(values);
    Ok(match (replicas, shards, named) {
        (_, 2.., Strategy::NoShard) => {
            bail!(
                "--parallelism_config_dp_shard_size {shards} shards the model, but another flag says not to"
            )
        }
        (1, ..) | (.., Strategy::NoShard) => named,
        _ if ranks_per_replica(values)?.is_none() => Strategy::NoShard,
        _ if named.reshards_after_forward() => Strategy::HybridShard,
        _ => Strategy::HybridShardZero2,
    })
}
