//! Starts a process for each rank, and watches them until all have finished or one has failed.
//!
//! Ranks print nothing but their downloads. Each writes its phase and its error to its [`ControlFile`], so that the
//! user reads the root cause once, and not its consequences on every other rank.

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use comm::Identity;
use config::values::FlagValues;
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGINT, SIGKILL};
use signal_hook::low_level::signal_name;

use super::control_file::{ControlFile, RankArgs};
use super::signals::SignalListener;
use crate::exit::{FAILED, Failure, PEER_LOST, RANK_DIED, SIGNALLED};
use crate::{console, subprocess};

/// How long the rank that failed first may take to say why, once the others have noticed.
const ROOT_CAUSE_TIMEOUT: Duration = Duration::from_secs(5);
/// `timeout` and other wrappers deliver one Ctrl-C twice, and a second keypress takes longer than this.
const SAME_KEYPRESS: Duration = Duration::from_millis(30);

pub(super) struct Launcher<'a> {
    values: &'a FlagValues,
    /// This machine's number, and the number of machines.
    machine: (usize, usize),
    local_ranks: usize,
    listener: SignalListener,
    /// Whether a rank has started to train, so that the output folder is this job's.
    has_trained: bool,
    /// The first signal that asked the job to stop.
    stop: Option<(i32, Instant)>,
}

impl<'a> Launcher<'a> {
    pub(super) fn new(values: &'a FlagValues, machine: (usize, usize), local_ranks: usize) -> Result<Self> {
        let listener = SignalListener::new().context("cannot listen for signals")?;
        Ok(Self { values, machine, local_ranks, listener, has_trained: false, stop: None })
    }

    /// Runs the job, from its last checkpoint if it has run before. No rank outlives the call.
    pub(super) fn run(&mut self) -> Result<(), Failure> {
        self.listener.catch(true);
        let outcome = self.start().map_err(Failure::from).and_then(|ranks| self.watch(ranks));
        self.listener.catch(false);
        outcome
    }

    /// An error before training comes from the flags, the data or the weights, and a restart would only repeat it.
    pub(super) fn may_restart_after(&self, failure: &Failure) -> bool {
        self.stop.is_none() && (failure.status == RANK_DIED || failure.status == FAILED && self.has_trained)
    }

    fn start(&self) -> Result<Vec<Rank>> {
        // Containers that share a network can have equal process ids, so the time is in the name too.
        let launcher_pid = std::process::id();
        let job = format!("{launcher_pid} {:?}", SystemTime::now());
        let args = RankArgs { launcher_pid, is_restart: self.has_trained, values: self.values };
        let start = |number| {
            Rank::start(&Identity::on_machine(self.machine, (number, self.local_ranks), &job), &args)
                .with_context(|| format!("cannot start rank {number}"))
        };
        (0..self.local_ranks).map(start).collect()
    }

    fn watch(&mut self, mut ranks: Vec<Rank>) -> Result<(), Failure> {
        let oom_kills_before = oom_kills();
        // A rank that lost a peer is not the root cause, so its failure is reported only if no other one comes.
        let mut peer_lost: Option<(Failure, Instant)> = None;
        while !ranks.is_empty() {
            let timeout = peer_lost
                .as_ref()
                .map_or(Duration::MAX, |(_, since)| ROOT_CAUSE_TIMEOUT.saturating_sub(since.elapsed()));
            let Some(signals) = self.listener.wait(timeout) else { break };
            for signal in signals.into_iter().filter(|&signal| signal != SIGCHLD) {
                self.forward_signal(signal, &ranks)?;
            }
            self.has_trained |= ranks.iter().any(Rank::has_trained);
            for mut rank in std::mem::take(&mut ranks) {
                match (rank.process.try_wait().context("cannot watch the ranks")?, self.stop) {
                    (None, _) => ranks.push(rank),
                    (Some(status), _) if status.success() => {}
                    (Some(status), Some((signal, _))) if status.signal() == Some(signal) => {
                        return Err(stopped(signal, ""));
                    }
                    (Some(status), _) => match rank.failure(status, oom_kills_before) {
                        failure if failure.status != PEER_LOST => return Err(failure),
                        failure => drop(peer_lost.get_or_insert((failure, Instant::now()))),
                    },
                }
            }
        }
        peer_lost.map_or(Ok(()), |(failure, _)| Err(Failure { status: RANK_DIED, ..failure }))
    }

    /// A rank that is training saves and then stops. One that is still starting dies of the signal.
    fn forward_signal(&mut self, signal: i32, ranks: &[Rank]) -> Result<(), Failure> {
        match self.stop {
            Some((_, since)) if signal == SIGINT && since.elapsed() > SAME_KEYPRESS => {
                return Err(stopped(signal, ", without waiting for a checkpoint"));
            }
            Some(_) => return Ok(()),
            None => self.stop = Some((signal, Instant::now())),
        }
        if let Some(signal) = Signal::from_named_raw(signal) {
            for rank in ranks {
                let _ = kill_process(Pid::from_child(&rank.process), signal);
            }
        }
        if ranks.iter().all(Rank::has_trained) {
            let is_scoring = ranks.iter().all(|rank| rank.control_file.phase() == train::REFERENCE_PHASE);
            let work = if is_scoring { "this batch" } else { "this step and saving" };
            // The note is printed on a thread of its own, since the terminal may be blocked.
            let note = format!(
                "{}: finishing {work}; a further Ctrl-C ends the job at once, without that",
                describe_signal(signal)
            );
            let _ = std::thread::Builder::new().spawn(move || console::note(&note));
        }
        Ok(())
    }
}

fn stopped(signal: i32, how: &str) -> Failure {
    Failure {
        status: SIGNALLED + signal as u8,
        message: format!("stopped by {}{how}", describe_signal(signal)),
    }
}

/// A running rank. Dropping it ends the process.
struct Rank {
    number: usize,
    process: Child,
    control_file: ControlFile,
}

impl Rank {
    fn start(identity: &Identity, args: &RankArgs<&FlagValues>) -> Result<Self> {
        let control_file = ControlFile::new(args)?;
        let process = subprocess::shardtune(subprocess::RANK)?
            .envs(identity.variables())
            .stdin(control_file.as_stdin()?)
            .spawn()?;
        Ok(Self { number: identity.rank, process, control_file })
    }

    fn has_trained(&self) -> bool {
        !self.control_file.phase().is_empty()
    }

    fn failure(&self, status: ExitStatus, oom_kills_before: Option<u64>) -> Failure {
        let error = self.control_file.error();
        let phase = if self.has_trained() { self.control_file.phase() } else { "before training".into() };
        let what = match (status.code().map(|code| code as u8), status.signal()) {
            (Some(status @ (FAILED | RANK_DIED | PEER_LOST | SIGNALLED..)), _) if !error.is_empty() => {
                return Failure { status, message: error };
            }
            (_, Some(SIGKILL)) if oom_kills() > oom_kills_before => format!(
                "was killed {phase} because memory ran out. Try a lower --micro_batch_tokens, or \
                 --activation_checkpointing"
            ),
            (_, Some(signal)) => format!("was killed by {} {phase}", describe_signal(signal)),
            _ if error.is_empty() => format!("crashed {phase} ({status})"),
            _ => format!("crashed {phase}, which is a bug in shardtune: {error}"),
        };
        Failure {
            status: RANK_DIED,
            message: format!("rank {} (pid {}) {what}", self.number, self.process.id()),
        }
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn describe_signal(signal: i32) -> String {
    signal_name(signal).map_or_else(|| format!("signal {signal}"), str::to_owned)
}

/// How many processes the kernel has killed for lack of memory, a cgroup's included.
fn oom_kills() -> Option<u64> {
    let counters = std::fs::read_to_string("/proc/vmstat").ok()?;
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}
