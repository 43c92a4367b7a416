//! How many ranks a job has, on which machines, and in what groups they share the model.

use crate::options::{Cluster, Strategy};
use anyhow::{Context, Result, bail, ensure};
use comm::{Address, Identity};

use crate::layering::Settings;

/// On one machine, each rank holds a file for every other one, and a process may commonly hold 1,024.
const MOST_LOCAL_RANKS: usize = 256;
const MOST_MACHINES: usize = 4096;
const REPLICAS: &str = "parallelism_config_dp_replicate_size";
const SHARDS: &str = "parallelism_config_dp_shard_size";
const CONTEXT: &str = "parallelism_config_cp_size";
const SEQUENCE: &str = "parallelism_config_sp_size";

#[derive(Debug)]
pub struct Placement {
    /// On all machines together; `None` if the user did not say.
    pub ranks: Option<usize>,
    pub machines: usize,
    /// `--machine_rank`.
    machine: Option<usize>,
}

impl Placement {
    pub fn new(settings: &Settings) -> Result<Self> {
        let (machines, machine): (usize, Option<usize>) =
            (settings.get("num_machines")?, settings.get("machine_rank")?);
        ensure!(machines <= MOST_MACHINES, "--num_machines must be at most {MOST_MACHINES}");
        if let Some(machine) = machine.filter(|&machine| machine >= machines) {
            bail!("--machine_rank {machine} must be below --num_machines {machines}: machines count from 0");
        }
        let (ranks, most) = (ranks(settings, machines)?, MOST_LOCAL_RANKS * machines);
        if let Some(ranks) = ranks {
            ensure!(
                ranks <= most,
                "--num_processes must be at most {most}, which is {MOST_LOCAL_RANKS} for each of --num_machines"
            );
            ensure!(
                ranks.is_multiple_of(machines),
                "--num_processes {ranks} counts the ranks of all machines, so it must be a multiple of \
                 --num_machines {machines}"
            );
        }
        Ok(Self { ranks, machines, machine })
    }

    pub fn local_ranks(&self) -> Option<usize> {
        self.ranks.map(|ranks| ranks / self.machines)
    }

    /// For our launcher: this machine's number, and how many there are.
    pub fn machine(&self, cluster: &Cluster) -> Result<(usize, usize)> {
        if self.machines == 1 {
            return Ok((0, 1));
        }
        Address::find(cluster.main_address.as_deref(), cluster.main_port)?;
        let last = self.machines - 1;
        let machine = self
            .machine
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
            self.machine.unwrap_or(0) == 0,
            "--machine_rank is for `shardtune launch`; here another launcher has numbered the ranks"
        );
        if identity.spans_machines() {
            Address::find(cluster.main_address.as_deref(), cluster.main_port)?;
        }
        Ok(())
    }
}

fn ranks(settings: &Settings, machines: usize) -> Result<Option<usize>> {
    // A file that says `distributed_type: NO` gets one process from accelerate, whatever number it holds.
    let says_alone = settings.get::<Option<String>>("distributed_type")?.as_deref() == Some("NO");
    let is_overruled = ["num_processes", "use_fsdp", "multi_gpu", "use_deepspeed"]
        .iter()
        .any(|name| settings.layer(name) > settings.layer("distributed_type"));
    let alone = says_alone && !is_overruled && machines == 1;
    let asked = settings.get::<Option<usize>>("num_processes")?.filter(|_| !alone);
    let (replicas, shards): (usize, usize) = (settings.get(REPLICAS)?, settings.get(SHARDS)?);
    let batches = replicas.saturating_mul(shards);
    match batches.saturating_mul(ranks_per_batch(settings)?) {
        // With neither size of data parallelism, the number of batches follows from the ranks.
        _ if batches == 1 => Ok(if alone { Some(1) } else { asked }),
        ranks if asked.is_none_or(|asked| asked == ranks) => Ok(Some(ranks)),
        ranks => bail!(
            "the --parallelism_config_* sizes multiply to {ranks}, and must equal --num_processes, which is {}",
            asked.unwrap_or(1)
        ),
    }
}

/// Context and sequence parallelism cut each row of one batch over several ranks. The step has the same
/// result if those ranks get whole rows of that batch instead.
pub fn ranks_per_batch(settings: &Settings) -> Result<usize> {
    let (context, sequence): (usize, usize) = (settings.get(CONTEXT)?, settings.get(SEQUENCE)?);
    ensure!(context == 1 || sequence == 1, "--{CONTEXT} and --{SEQUENCE} exclude each other; leave one out");
    Ok(context * sequence)
}

pub fn note(settings: &Settings) -> Result<Option<String>> {
    let sharing = ranks_per_batch(settings)?;
    let flag = if settings.get::<usize>(CONTEXT)? > 1 { CONTEXT } else { SEQUENCE };
    Ok((sharing > 1).then(|| {
        format!(
            "--{flag} {sharing} splits no row, so each row must fit on one rank; {sharing} ranks count as one \
             device and share its batch, which divides the rows of a step by {sharing}"
        )
    }))
}

pub fn cluster(settings: &Settings) -> Result<Cluster> {
    let port = |port: u64| {
        let fitting = u16::try_from(port).ok().filter(|&port| port > 0);
        fitting.with_context(|| format!("--main_process_port {port} must be from 1 to 65535"))
    };
    // accelerate takes 0 for any free port, which only the ranks of one machine could find.
    let is_alone = settings.get::<usize>("num_machines")? == 1;
    let given = settings.get::<Option<u64>>("main_process_port")?.filter(|&port| port > 0 || !is_alone);
    Ok(Cluster {
        main_address: settings.get::<Option<String>>("main_process_ip")?.filter(|host| !host.is_empty()),
        main_port: given.map(port).transpose()?,
        hybrid_shards: ranks_per_copy(settings)?,
    })
}

/// Among how many ranks the sizes cut one copy of the model, if they cut it.
fn ranks_per_copy(settings: &Settings) -> Result<Option<usize>> {
    let (replicas, shards): (usize, usize) = (settings.get(REPLICAS)?, settings.get(SHARDS)?);
    let ranks = shards.saturating_mul(ranks_per_batch(settings)?);
    Ok((ranks > 1 && (replicas, shards) != (1, 1)).then_some(ranks))
}

/// What FSDP2's sizes make of the strategy that the other flags name.
pub fn with_sizes(settings: &Settings, named: Strategy) -> Result<Strategy> {
    Ok(match (settings.get::<usize>(REPLICAS)?, settings.get::<usize>(SHARDS)?, named) {
        (_, shards @ 2.., Strategy::NoShard) => {
            bail!("--{SHARDS} {shards} shards the model, but another flag says not to")
        }
        (1, ..) | (.., Strategy::NoShard) => named,
        _ if ranks_per_copy(settings)?.is_none() => Strategy::NoShard,
        _ if named.reshards_after_forward() => Strategy::HybridShard,
        _ => Strategy::HybridShardZero2,
    })
}
