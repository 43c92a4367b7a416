//! Kills or pauses a job at a chosen change to the file system, which no timing could hit twice.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use rustix::process::Signal;

use super::output::send_signal;
use super::{CommandOutput, Sandbox, TestCommand};

static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let (source, folder) = (Path::new(env!("CARGO_MANIFEST_DIR")), Path::new(env!("CARGO_TARGET_TMPDIR")));
    // Another test process may be loading the library meanwhile.
    let partial = folder.join(format!("interrupt-{}.so", std::process::id()));
    let mut compiler = Command::new("cc");
    compiler
        .args(["-shared", "-fPIC", "-o"])
        .arg(&partial)
        .arg(source.join("tests/integration/common/interrupt.c"));
    assert!(compiler.arg("-ldl").status().unwrap().success());
    fs::rename(partial, folder.join("interrupt.so")).unwrap();
    folder.join("interrupt.so")
});

impl TestCommand {
    fn interrupted(self, signal: Signal, path: &str, call: usize) -> Self {
        let command = self.env("LD_PRELOAD", &*LIBRARY).env("INTERRUPT_SIGNAL", signal.as_raw().to_string());
        command.env("INTERRUPT_PATH", path).env("INTERRUPT_CALL", call.to_string())
    }

    /// Kills each process just before its `call`-th change to the file system, counted from 1.
    pub(crate) fn killed_at(self, call: usize) -> Self {
        self.interrupted(Signal::KILL, "", call)
    }

    /// Kills the process that is about to make a name which contains `path`.
    pub(crate) fn killed_before(self, path: &str) -> Self {
        self.interrupted(Signal::KILL, path, 1)
    }

    /// Runs a job into `out`, and does `act` while it is about to publish `checkpoint-1`.
    pub(crate) fn run_pausing_after_step_1(self, sandbox: &Sandbox, act: impl FnOnce()) -> CommandOutput {
        let mut job = self.interrupted(Signal::STOP, "out/checkpoint-1", 1).spawn();
        let first = sandbox.wait_past_step(&mut job, 1, 0)[0];
        let is_stopped = || fs::read_to_string(format!("/proc/{first}/stat")).unwrap().contains(") T ");
        job.wait_for("the pause", || is_stopped().then_some(()));
        act();
        send_signal(first, Signal::CONT);
        job.finish()
    }
}

impl CommandOutput {
    pub(crate) fn was_killed(&self) -> bool {
        matches!(self.status, None | Some(3))
    }
}
