//! Starts a process for each rank, and watches them until all have finished or one has failed.
//!
//! A rank's standard input is a socket. The launcher writes its orders there, and the rank writes back
//! why it failed, so that the user reads the first cause once instead of its echo from every rank.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitStatus};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use comm::Identity;
use signal_hook::consts::{SIGCHLD, SIGINT, SIGKILL, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;
use signal_hook::low_level::{emulate_default_handler, signal_name};

use crate::command;
use crate::exit::{FAILED, Failure, PEER_LOST, RANK_DIED};
use crate::settings::Settings;

/// How long the rank that failed first may take to say why, once the others have noticed.
const LAST_WORDS: Duration = Duration::from_secs(5);

pub(crate) fn run(settings: &Settings, count: usize) -> Result<(), Failure> {
    let signals = listen().context("cannot listen for signals")?;
    let oom_kills_before = oom_kills();
    // Containers that share a network can have equal process ids, so the time is in the name too.
    let pid = std::process::id();
    let job = format!("{pid} {:?}", SystemTime::now());
    let orders = serde_json::to_vec(&(pid, settings)).context("cannot write the ranks' orders")?;
    let start = |number| {
        Rank::start(&Identity::on_one_machine(number, count, &job), &orders)
            .with_context(|| format!("cannot start rank {number}"))
    };
    let mut ranks = (0..count).map(start).collect::<Result<Vec<_>>>()?;

    let mut echo: Option<(Failure, Instant)> = None;
    while !ranks.is_empty() {
        let patience =
            echo.as_ref().map_or(Duration::MAX, |(_, since)| LAST_WORDS.saturating_sub(since.elapsed()));
        let Ok(signal) = signals.recv_timeout(patience) else { break };
        // Ctrl-C reaches the ranks too, and their deaths are then no news.
        if let Some(signal) = [signal].into_iter().chain(signals.try_iter()).find(|&signal| signal != SIGCHLD)
        {
            return Err(Failure {
                status: 128 + signal as u8,
                message: format!("stopped by {}", name(signal)),
            });
        }
        for mut rank in std::mem::take(&mut ranks) {
            match rank.process.try_wait().context("cannot watch the ranks")? {
                None => ranks.push(rank),
                Some(status) if status.success() => {}
                Some(status) => match rank.failure(status, oom_kills_before) {
                    failure if failure.status != PEER_LOST => return Err(failure),
                    failure => drop(echo.get_or_insert((failure, Instant::now()))),
                },
            }
        }
    }
    echo.map_or(Ok(()), |(failure, _)| Err(Failure { status: RANK_DIED, ..failure }))
}

/// Once the receiver is dropped, signals have their usual effect again. SIGHUP is left alone, for `nohup`.
fn listen() -> Result<Receiver<i32>> {
    let mut signals = Signals::new([SIGCHLD, SIGINT, SIGTERM, SIGUSR1])?;
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new().spawn(move || {
        for signal in signals.forever() {
            if sender.send(signal).is_err() {
                let _ = emulate_default_handler(signal);
            }
        }
    })?;
    Ok(receiver)
}

/// A running rank. Dropping it ends the process.
struct Rank {
    number: usize,
    process: Child,
    socket: UnixStream,
}

impl Rank {
    fn start(identity: &Identity, orders: &[u8]) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let process =
            command::again(command::RANK)?.envs(identity.variables()).stdin(OwnedFd::from(theirs)).spawn()?;
        let mut rank = Self { number: identity.rank, process, socket };
        // This fails only if the rank is dead already, and then its exit status says more.
        let _ = rank.socket.write_all(orders).and_then(|()| rank.socket.shutdown(Shutdown::Write));
        rank.socket.set_nonblocking(true)?;
        Ok(rank)
    }

    fn failure(&mut self, status: ExitStatus, oom_kills_before: Option<u64>) -> Failure {
        let mut words = Vec::new();
        let _ = self.socket.read_to_end(&mut words);
        let words = String::from_utf8_lossy(&words).trim().to_owned();
        let what = match (status.code().map(|code| code as u8), status.signal()) {
            (Some(status @ (FAILED | PEER_LOST)), _) if !words.is_empty() => return Failure { status, message: words },
            (_, Some(SIGKILL)) if oom_kills() > oom_kills_before => {
                "was killed because memory ran out. Try a lower --micro_batch_tokens, or --activation_checkpointing".into()
            }
            (_, Some(signal)) => format!("was killed by {}", name(signal)),
            _ if words.is_empty() => format!("crashed ({status})"),
            _ => format!("crashed, which is a bug in shardtune: {words}"),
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
