//! Runs the processes of one check, with a timeout.

use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

/// The longest check takes some seconds on a GPU, and a minute or two on a simulated one.
const TIMEOUT: Duration = Duration::from_secs(600);
/// The exit status of a process that has printed its own failures.
pub(super) const FAILURE_PRINTED: i32 = 5;

/// Dropping this kills the process.
pub(super) struct CheckProcess(Child);

impl CheckProcess {
    pub(super) fn spawn(command: &mut Command) -> Result<Self> {
        Ok(Self(command.spawn().context("cannot start a process")?))
    }

    /// Returns true if all succeed, and false as soon as one exits with [`FAILURE_PRINTED`].
    pub(super) fn wait_all(mut all: Vec<Self>) -> Result<bool> {
        let began = Instant::now();
        while began.elapsed() < TIMEOUT {
            let statuses =
                all.iter_mut().map(|process| process.0.try_wait()).collect::<Result<Vec<_>, _>>()?;
            match statuses.iter().flatten().find(|status| !status.success()) {
                Some(status) if status.code() == Some(FAILURE_PRINTED) => return Ok(false),
                Some(status) => bail!("it ended with {status}"),
                None if statuses.iter().all(Option::is_some) => return Ok(true),
                None => std::thread::sleep(Duration::from_millis(20)),
            }
        }
        bail!("it did not end within {} s", TIMEOUT.as_secs())
    }
}

impl Drop for CheckProcess {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
