//! Reads this process's rank and the world size from the variables that its launcher set.

use std::os::fd::BorrowedFd;

use anyhow::{Context, Result, ensure};

/// This process's place in its job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub rank: usize,
    pub world_size: usize,
    /// The rank among those on this machine.
    pub local_rank: usize,
    pub local_size: usize,
    /// A name that the job's ranks on this machine share, and that no other live job has.
    pub job_id: String,
    pub launcher: LauncherKind,
}

/// The kind of program that started a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LauncherKind {
    /// Our launcher, or torchrun. Any variables of MPI's are inherited, and describe something else.
    NonMpi,
    /// mpirun or srun.
    Mpi,
}

/// The environment variables that one kind of launcher sets.
struct LauncherVariables {
    /// The variables for the rank, the world size, the local rank and the local size.
    numbers: [&'static str; 4],
    /// Together, those that are set name the job.
    job_id: &'static [&'static str],
    launcher: LauncherKind,
}

const OURS: LauncherVariables = LauncherVariables {
    numbers: ["SHARDTUNE_RANK", "SHARDTUNE_WORLD_SIZE", "SHARDTUNE_LOCAL_RANK", "SHARDTUNE_LOCAL_SIZE"],
    job_id: &["SHARDTUNE_JOB"],
    launcher: LauncherKind::NonMpi,
};

const TORCH: LauncherVariables = LauncherVariables {
    numbers: ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"],
    job_id: &["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
    launcher: LauncherKind::NonMpi,
};

const SLURM: LauncherVariables = LauncherVariables {
    numbers: ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"],
    job_id: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    launcher: LauncherKind::Mpi,
};

/// The innermost launcher comes first, since `srun` may start `mpirun` or `torchrun`, whose children inherit its
/// variables.
const LAUNCHERS: [LauncherVariables; 6] = [
    OURS,
    TORCH,
    LauncherVariables {
        numbers: [
            "OMPI_COMM_WORLD_RANK",
            "OMPI_COMM_WORLD_SIZE",
            "OMPI_COMM_WORLD_LOCAL_RANK",
            "OMPI_COMM_WORLD_LOCAL_SIZE",
        ],
        job_id: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
        launcher: LauncherKind::Mpi,
    },
    LauncherVariables {
        numbers: [
            "MV2_COMM_WORLD_RANK",
            "MV2_COMM_WORLD_SIZE",
            "MV2_COMM_WORLD_LOCAL_RANK",
            "MV2_COMM_WORLD_LOCAL_SIZE",
        ],
        job_id: &["MPIRUN_ID"],
        launcher: LauncherKind::Mpi,
    },
    LauncherVariables {
        numbers: ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
        job_id: &[],
        launcher: LauncherKind::Mpi,
    },
    SLURM,
];

impl Identity {
    /// Returns the identity of a job's only rank.
    pub fn single_rank() -> Self {
        Self::on_one_machine(0, 1, "")
    }

    pub fn on_one_machine(rank: usize, world_size: usize, job_id: &str) -> Self {
        Self::on_machine((0, 1), (rank, world_size), job_id)
    }

    /// Assumes that every machine has the same number of ranks. Each pair is an index and a count.
    pub fn on_machine(
        (machine, machines): (usize, usize),
        (local_rank, local_size): (usize, usize),
        job_id: &str,
    ) -> Self {
        let (rank, world_size) = (machine * local_size + local_rank, machines * local_size);
        Self {
            rank,
            world_size,
            local_rank,
            local_size,
            job_id: job_id.to_owned(),
            launcher: LauncherKind::NonMpi,
        }
    }

    pub fn spans_machines(&self) -> bool {
        self.local_size < self.world_size
    }

    /// Reads the environment. A process that no launcher started is [`Identity::single_rank`].
    pub fn discover() -> Result<Self> {
        Self::from_variables(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    }

    /// Returns the variables that make a child process discover this identity.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, String)> {
        let numbers = [self.rank, self.world_size, self.local_rank, self.local_size].map(|n| n.to_string());
        OURS.numbers.into_iter().zip(numbers).chain([(OURS.job_id[0], self.job_id.clone())])
    }

    fn from_variables(get: impl Fn(&str) -> Option<String>) -> Result<Self> {
        // A batch script has Slurm's rank but no step, and a cluster operator may export RANK and
        // WORLD_SIZE for a launcher to read. Neither makes this process a rank.
        let is_set =
            |launcher: &&LauncherVariables| launcher.numbers[..3].iter().all(|name| get(name).is_some());
        let is_copy = |launcher: &&LauncherVariables| launcher.numbers == TORCH.numbers && copies_slurm(&get);
        let mut launchers = LAUNCHERS.iter().filter(|launcher| !is_copy(launcher));
        let Some(variables) = launchers.find(is_set) else { return Ok(Self::single_rank()) };
        let slurm = variables.numbers == SLURM.numbers;
        if slurm && get("SLURM_PTY_PORT").is_some() {
            // This is the shell of `srun --pty`, whose sibling tasks do not run what is typed into it.
            return Ok(Self::single_rank());
        }

        let text = |name: &str| {
            get(name).with_context(|| format!("{} is set, but {name} is not", variables.numbers[0]))
        };
        let number = |name: &str| {
            let text = text(name)?;
            text.parse::<usize>().with_context(|| format!("{name} is {text:?}, not a whole number"))
        };
        let [rank_name, world_name, local_name, size_name] = variables.numbers;
        let (rank, world_size, local_rank) = (number(rank_name)?, number(world_name)?, number(local_name)?);
        let local_size = if slurm {
            let counts = text(size_name)?;
            tasks_on_node(&counts, number("SLURM_NODEID")?)
                .with_context(|| format!("{size_name} is {counts:?}, which gives no count for this node"))?
        } else {
            number(size_name)?
        };
        ensure!(
            rank < world_size && local_rank < local_size && local_size <= world_size,
            "these variables contradict each other: {rank_name}={rank}, {world_name}={world_size}, \
             {local_name}={local_rank}, {size_name}={local_size}"
        );

        let mut job_id = variables.job_id.iter().filter_map(|name| get(name)).collect::<Vec<_>>().join("/");
        if job_id.is_empty() {
            // MPICH names no job, but one proxy process starts all the ranks of a machine.
            let proxy = get("PMI_FD").and_then(|socket| process_behind(socket.parse().ok()?));
            job_id = format!("children of {}", proxy.unwrap_or_else(std::os::unix::process::parent_id));
        }
        Ok(Self { rank, world_size, local_rank, local_size, job_id, launcher: variables.launcher })
    }
}

/// Whether PyTorch's variables only repeat Slurm's, as enroot's hook makes them in NVIDIA's containers.
///
/// The hook gives no local size, names no step, and also runs for a batch script or a shell. Slurm's own variables
/// tell all of that.
fn copies_slurm(get: impl Fn(&str) -> Option<String>) -> bool {
    let same = |copy, original| get(copy) == get(original);
    // The tasks of a step must not each be taken for a job of their own.
    let lacks_counts = get("SLURM_STEP_ID").is_some() && get("SLURM_STEP_NUM_TASKS").is_none();
    !lacks_counts
        && get("LOCAL_WORLD_SIZE").is_none()
        && same("RANK", "SLURM_PROCID")
        && same("LOCAL_RANK", "SLURM_LOCALID")
        && (same("WORLD_SIZE", "SLURM_NTASKS") || same("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))
}

/// Returns the process at the other end of an inherited socket. Unlike the parent, it is the same behind a wrapper
/// script.
#[expect(unsafe_code)]
fn process_behind(socket: u16) -> Option<u32> {
    // SAFETY: the launcher left the descriptor open for this process. If it is not, the one query below fails.
    let socket = unsafe { BorrowedFd::borrow_raw(socket.into()) };
    let peer = rustix::net::sockopt::socket_peercred(socket).ok()?;
    Some(peer.pid.as_raw_nonzero().get().unsigned_abs())
}

/// Reads Slurm's run-length form: `4(x2),3` is four tasks on nodes 0 and 1, and three on node 2.
fn tasks_on_node(counts: &str, mut node: usize) -> Option<usize> {
    for run in counts.split(',') {
        let (tasks, nodes) = run.trim_end_matches(')').split_once("(x").unwrap_or((run, "1"));
        match node.checked_sub(nodes.parse().ok()?) {
            Some(rest) => node = rest,
            None => return tasks.parse().ok(),
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn discover(variables: &str) -> Result<Identity> {
        let pairs = || variables.split_whitespace().filter_map(|pair| pair.split_once('='));
        Identity::from_variables(|name| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned()))
    }

    const TORCHRUN: &str = "RANK=5 WORLD_SIZE=11 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4";
    const SRUN: &str = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=11 SLURM_LOCALID=1 SLURM_NODEID=1 \
                        SLURM_STEP_TASKS_PER_NODE=4(x2),3";

    #[test]
    fn every_launcher_is_understood() {
        for variables in [
            TORCHRUN,
            SRUN,
            "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=11 OMPI_COMM_WORLD_LOCAL_RANK=1 \
             OMPI_COMM_WORLD_LOCAL_SIZE=4",
            "PMI_RANK=5 PMI_SIZE=11 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4",
        ] {
            let found = discover(variables).unwrap();
            assert_eq!((found.rank, found.world_size, found.local_rank, found.local_size), (5, 11, 1, 4));
        }
        assert_eq!([0, 2, 3].map(|node| tasks_on_node("4(x2),3", node)), [Some(4), Some(3), None]);
    }

    #[test]
    fn the_innermost_launcher_wins() {
        let ours = Identity::on_one_machine(2, 3, "job");
        let variables: String = ours.variables().map(|(name, value)| format!("{name}={value} ")).collect();
        assert_eq!(discover(&format!("{variables} {TORCHRUN} {SRUN}")).unwrap(), ours);
    }

    #[test]
    fn a_shell_on_a_cluster_is_not_a_rank() {
        let pty = format!("{SRUN} SLURM_PTY_PORT=4000");
        for variables in ["", "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0", "RANK=0 WORLD_SIZE=2", &pty] {
            assert_eq!(discover(variables).unwrap(), Identity::single_rank());
        }
    }

    #[test]
    fn enroots_copies_of_slurms_variables_change_nothing() {
        let copies = "RANK=5 WORLD_SIZE=11 LOCAL_RANK=1 MASTER_ADDR=n1 MASTER_PORT=61007";
        let batch_script = "SLURM_JOB_ID=7 SLURM_PROCID=5 SLURM_NTASKS=11 SLURM_LOCALID=1";
        let step = format!("{batch_script} {SRUN} SLURM_STEP_ID=2");
        let shell = format!("{step} SLURM_PTY_PORT=4000");
        let mpirun = format!("{batch_script} PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2");
        for variables in [batch_script, &step, &shell, &mpirun] {
            assert_eq!(discover(&format!("{copies} {variables}")).unwrap(), discover(variables).unwrap());
        }
    }

    #[test]
    fn slurms_count_is_not_lent_to_other_ranks() {
        for own in ["RANK=6 WORLD_SIZE=11 LOCAL_RANK=1", "RANK=5 WORLD_SIZE=22 LOCAL_RANK=1"] {
            let error = discover(&format!("{own} {SRUN}")).unwrap_err();
            assert!(error.to_string().contains("LOCAL_WORLD_SIZE is not"));
        }
        let copies = "RANK=5 WORLD_SIZE=11 LOCAL_RANK=1 SLURM_PROCID=5 SLURM_NTASKS=11 SLURM_LOCALID=1";
        assert!(discover(&format!("{copies} SLURM_STEP_ID=2")).is_err());
        let torchrun = discover(&format!("RANK=5 WORLD_SIZE=11 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 {SRUN}"));
        assert_eq!(torchrun.unwrap().local_size, 2);
    }

    #[test]
    fn two_torchrun_jobs_have_different_names() {
        let job_id = |port| discover(&format!("{TORCHRUN} MASTER_PORT={port}")).unwrap().job_id;
        assert_ne!(job_id(29500), job_id(29501));
    }

    #[test]
    fn an_mpich_job_is_named_for_its_proxy_and_not_for_a_wrapper() {
        let (ours, _proxys) = std::os::unix::net::UnixStream::pair().unwrap();
        let socket = std::os::fd::AsRawFd::as_raw_fd(&ours);
        let found =
            discover(&format!("PMI_RANK=0 PMI_SIZE=2 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2 PMI_FD={socket}"));
        assert_eq!(found.unwrap().job_id, format!("children of {}", std::process::id()));
    }

    #[test]
    fn bad_variables_are_named() {
        let error = |variables| discover(variables).unwrap_err().to_string();
        assert!(error("RANK=x WORLD_SIZE=2 LOCAL_RANK=0").contains("RANK is \"x\""));
        assert!(error("RANK=0 WORLD_SIZE=2 LOCAL_RANK=0").contains("LOCAL_WORLD_SIZE is not"));
        assert!(
            error("RANK=2 WORLD_SIZE=2 LOCAL_RANK=0 LOCAL_WORLD_SIZE=2").contains("RANK=2, WORLD_SIZE=2")
        );
    }
}
