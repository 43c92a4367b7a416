//! Starts a process for each rank, and watches them until all have finished or one has failed.
//!
//! Ranks print nothing but their downloads. Each leaves word on its [`Slate`] of where it is and why it
//! failed, so that the user reads the first cause once instead of its echo from every rank.

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use comm::Identity;
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGINT, SIGKILL};
use signal_hook::low_level::signal_name;

use crate::commands;
use crate::exit::{self, FAILED, Failure, PEER_LOST, RANK_DIED, SIGNALLED};
use crate::launch::control_file::{Orders, Slate};
use crate::launch::signals::Listener;
use config::values::FlagValues;

/// How long the rank that failed first may take to say why, once the others have noticed.
const LAST_WORDS: Duration = Duration::from_secs(5);
/// `timeout` and other wrappers deliver one Ctrl-C twice, and no finger is this quick.
const SAME_KEYPRESS: Duration = Duration::from_millis(30);

pub(crate) struct Launcher<'a> {
    values: &'a FlagValues,
    /// Which this is, of how many.
    machine: (usize, usize),
    /// The ranks on it.
    count: usize,
    listener: Listener,
    /// Whether a rank has come as far as to train, so that the output folder is this job's.
    has_begun: bool,
    /// The first signal that asked the job to stop.
    stop: Option<(i32, Instant)>,
}

impl<'a> Launcher<'a> {
    pub(crate) fn new(values: &'a FlagValues, machine: (usize, usize), count: usize) -> Result<Self> {
        let listener = Listener::new().context("cannot listen for signals")?;
        Ok(Self { values, machine, count, listener, has_begun: false, stop: None })
    }

    /// Runs the job; if it has run before, from its last checkpoint. No rank outlives the call.
    pub(crate) fn run(&mut self) -> Result<(), Failure> {
        self.listener.catch(true);
        let ending = self.start().map_err(Failure::from).and_then(|ranks| self.watch(ranks));
        self.listener.catch(false);
        ending
    }

    /// Bad flags, data or weights show before training, and would only show again.
    pub(crate) fn may_restart_after(&self, failure: &Failure) -> bool {
        self.stop.is_none() && (failure.status == RANK_DIED || failure.status == FAILED && self.has_begun)
    }

    fn start(&self) -> Result<Vec<Rank>> {
        // Containers that share a network can have equal process ids, so the time is in the name too.
        let launcher = std::process::id();
        let job = format!("{launcher} {:?}", SystemTime::now());
        let orders = Orders { launcher, restart: self.has_begun, values: self.values };
        let start = |number| {
            Rank::start(&Identity::on_machine(self.machine, (number, self.count), &job), &orders)
                .with_context(|| format!("cannot start rank {number}"))
        };
        (0..self.count).map(start).collect()
    }

    fn watch(&mut self, mut ranks: Vec<Rank>) -> Result<(), Failure> {
        let oom_kills_before = oom_kills();
        let mut echo: Option<(Failure, Instant)> = None;
        while !ranks.is_empty() {
            let patience =
                echo.as_ref().map_or(Duration::MAX, |(_, since)| LAST_WORDS.saturating_sub(since.elapsed()));
            let Some(signals) = self.listener.wait(patience) else { break };
            for signal in signals.into_iter().filter(|&signal| signal != SIGCHLD) {
                self.pass_on(signal, &ranks)?;
            }
            self.has_begun |= ranks.iter().any(Rank::has_begun);
            for mut rank in std::mem::take(&mut ranks) {
                match (rank.process.try_wait().context("cannot watch the ranks")?, self.stop) {
                    (None, _) => ranks.push(rank),
                    (Some(status), _) if status.success() => {}
                    (Some(status), Some((signal, _))) if status.signal() == Some(signal) => {
                        return Err(stopped(signal, ""));
                    }
                    (Some(status), _) => match rank.failure(status, oom_kills_before) {
                        failure if failure.status != PEER_LOST => return Err(failure),
                        failure => drop(echo.get_or_insert((failure, Instant::now()))),
                    },
                }
            }
        }
        echo.map_or(Ok(()), |(failure, _)| Err(Failure { status: RANK_DIED, ..failure }))
    }

    /// A rank that is training saves and then stops; one that is not yet dies of the signal.
    fn pass_on(&mut self, signal: i32, ranks: &[Rank]) -> Result<(), Failure> {
        match self.stop {
            Some((_, since)) if signal == SIGINT && since.elapsed() > SAME_KEYPRESS => {
                return Err(stopped(signal, ", without waiting for a checkpoint"));
            }
            Some(_) => return Ok(()),
            None => self.stop = Some((signal, Instant::now())),
        }
        for (rank, signal) in ranks.iter().zip(std::iter::repeat(Signal::from_named_raw(signal))) {
            let _ = signal.map(|signal| kill_process(Pid::from_child(&rank.process), signal));
        }
        if ranks.iter().all(Rank::has_begun) {
            // On a thread of its own, since the terminal may be blocked.
            let note =
                format!("{}: finishing this step and saving; Ctrl-C now ends the job at once", name(signal));
            let _ = std::thread::Builder::new().spawn(move || exit::tell("note", &note));
        }
        Ok(())
    }
}

fn stopped(signal: i32, how: &str) -> Failure {
    Failure { status: SIGNALLED + signal as u8, message: format!("stopped by {}{how}", name(signal)) }
}

/// A running rank. Dropping it ends the process.
struct Rank {
    number: usize,
    process: Child,
    slate: Slate,
}

impl Rank {
    fn start(identity: &Identity, orders: &Orders<&FlagValues>) -> Result<Self> {
        let slate = Slate::new(orders)?;
        let process =
            commands::again(commands::RANK)?.envs(identity.variables()).stdin(slate.as_stdin()?).spawn()?;
        Ok(Self { number: identity.rank, process, slate })
    }

    fn has_begun(&self) -> bool {
        !self.slate.whereabouts().is_empty()
    }

    fn failure(&self, status: ExitStatus, oom_kills_before: Option<u64>) -> Failure {
        let words = self.slate.last_words();
        let place = if self.has_begun() { self.slate.whereabouts() } else { "before training".into() };
        let what = match (status.code().map(|code| code as u8), status.signal()) {
            (Some(status @ (FAILED | RANK_DIED | PEER_LOST | SIGNALLED..)), _) if !words.is_empty() => {
                return Failure { status, message: words };
            }
            (_, Some(SIGKILL)) if oom_kills() > oom_kills_before => format!(
                "was killed {place} because memory ran out. Try a lower --micro_batch_tokens, or \
                 --activation_checkpointing"
            ),
            (_, Some(signal)) => format!("was killed by {} {place}", name(signal)),
            _ if words.is_empty() => format!("crashed {place} ({status})"),
            _ => format!("crashed {place}, which is a bug in shardtune: {words}"),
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

fn name(signal: i32) -> String {
    signal_name(signal).map_or_else(|| format!("signal {signal}"), str::to_owned)
}

/// How many processes the kernel has killed for lack of memory, a cgroup's included.
fn oom_kills() -> Option<u64> {
    let counters = std::fs::read_to_string("/proc/vmstat").ok()?;
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}
