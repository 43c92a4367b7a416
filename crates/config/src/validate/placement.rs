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
        check_no_remote_start(values, machines)?;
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

/// Such a command is typed on one machine only, where it would wait in vain for the others.
fn check_no_remote_start(values: &FlagValues, machines: usize) -> Result<()> {
    let launcher = values.get(key::deepspeed_multinode_launcher);
    let uses_ssh = launcher.is_some_and(|name| !["standard", "nossh"].contains(&name.as_str()));
    let has_hostfile = values.get(key::mpirun_hostfile).is_some_and(|path| !path.is_empty());
    let flag = if uses_ssh { key::deepspeed_multinode_launcher } else { key::mpirun_hostfile };
    ensure!(
        machines == 1 || !(uses_ssh || has_hostfile) || values.layer(key::machine_rank) > values.layer(flag),
        "--{} would start the other machines, which shardtune does not. Run the command on each, with its \
         --machine_rank, or under mpirun or srun",
        flag.name
    );
    Ok(())
}

/// Of `--num_processes` and `--nproc_per_node`, the later source wins, and within one source the former.
fn asked_ranks(values: &FlagValues, machines: usize) -> Result<Option<usize>> {
    let per_machine = values.get(key::nproc_per_node);
    let Some(word) =
        per_machine.filter(|_| values.layer(key::nproc_per_node) > values.layer(key::num_processes))
    else {
        return Ok(values.get(key::num_processes));
    };
    match (word.as_str(), word.parse::<usize>()) {
        ("gpu" | "auto", _) => Ok(None),
        (_, Ok(ranks @ 1..=MAX_LOCAL_RANKS)) => Ok(Some(ranks * machines)),
        _ => bail!("--nproc_per_node {word} must be gpu, auto, or a number from 1 to {MAX_LOCAL_RANKS}"),
    }
}

fn world_size(values: &FlagValues, machines: usize) -> Result<Option<usize>> {
    // A file that says `distributed_type: NO` gets one process from accelerate, whatever number it holds.
    let is_not_distributed = values.get(key::distributed_type) == Some(DistributedType::No);
    let overriding: [&Flag; _] =
        [key::num_processes, key::nproc_per_node, key::use_fsdp, key::multi_gpu, key::use_deepspeed];
    let is_overridden =
        overriding.iter().any(|flag| values.layer(flag) > values.layer(key::distributed_type));
    let is_single_process = is_not_distributed && !is_overridden && machines == 1;
    let asked = asked_ranks(values, machines)?.filter(|_| !is_single_process);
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

/// Tensor, context and sequence parallelism have several ranks compute one batch together. The step has the same
/// result if those ranks get whole rows of that batch instead.
pub(super) fn ranks_per_batch(values: &FlagValues) -> Result<usize> {
    let (cp_size, sp_size) =
        (values.get(key::parallelism_config_cp_size), values.get(key::parallelism_config_sp_size));
    ensure!(
        cp_size == 1 || sp_size == 1,
        "--parallelism_config_cp_size and --parallelism_config_sp_size exclude each other; leave one out"
    );
    Ok((cp_size * sp_size).saturating_mul(values.get(key::parallelism_config_tp_size)))
}

pub(super) fn notes(values: &FlagValues) -> Vec<String> {
    let whole_rows = "splits no row, so each row must fit on one rank";
    let sizes = [
        (key::parallelism_config_cp_size, whole_rows),
        (key::parallelism_config_sp_size, whole_rows),
        (key::parallelism_config_tp_size, "splits no layer"),
    ];
    let mut notes = Vec::new();
    for (flag, what) in sizes {
        if let size @ 2.. = values.get(flag) {
            notes.push(format!(
                "--{} {size} {what}; {size} ranks count as one device and share its batch, which divides the rows of \
                 a step by {size}",
                flag.name
            ));
        }
    }
    if values.is_given(key::nproc_per_node)
        && values.layer(key::nproc_per_node) == values.layer(key::num_processes)
    {
        notes.push("--nproc_per_node has no effect beside --num_processes".into());
    }
    notes
}

pub(super) fn cluster(values: &FlagValues) -> Result<Cluster> {
    let port = |port: u64| {
        let valid = u16::try_from(port).ok().filter(|&port| port > 0);
        valid.with_context(|| format!("--main_process_port {port} must be from 1 to 65535"))
    };
    // accelerate takes 0 for any free port, which only the ranks of one machine could find.
    let is_single_machine = values.get(key::num_machines) == 1;
    let (host, endpoint_port) = endpoint(values)?;
    let given = endpoint_port.or(values.get(key::main_process_port));
    let given = given.filter(|&port| port > 0 || !is_single_machine);
    Ok(Cluster {
        main_address: host.or(values.get(key::main_process_ip)).filter(|host| !host.is_empty()),
        main_port: given.map(port).transpose()?,
        hybrid_shards: ranks_per_replica(values)?,
    })
}

/// Returns the host and the port of `--rdzv_endpoint`. An IPv6 address is in brackets.
fn endpoint(values: &FlagValues) -> Result<(Option<String>, Option<u64>)> {
    let Some(endpoint) = values.get(key::rdzv_endpoint).filter(|text| !text.is_empty()) else {
        return Ok((None, None));
    };
    let (host, port) = match endpoint.rsplit_once(':').filter(|_| !endpoint.ends_with(']')) {
        Some((host, port)) => (host, Some(port)),
        None => (endpoint.as_str(), None),
    };
    let port = port.map(str::parse).transpose().ok();
    let port = port.with_context(|| format!("--rdzv_endpoint {endpoint} must be HOST or HOST:PORT"))?;
    Ok((Some(host.trim_matches(['[', ']']).to_owned()), port))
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
