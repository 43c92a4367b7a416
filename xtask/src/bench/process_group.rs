//! A command and its children, which are stopped and continued together, and never outlive xtask.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process_group, set_parent_process_death_signal};

pub(super) struct ProcessGroup(Child);

impl ProcessGroup {
    /// Ctrl-C does not reach the group, so the kernel kills the command when the calling thread ends.
    /// The ranks of every trainer follow their parent in the same way.
    #[allow(unsafe_code)]
    pub(super) fn spawn(command: &mut Command) -> Result<Self> {
        // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let child = command.process_group(0).stdin(Stdio::null()).spawn();
        Ok(Self(child.with_context(|| format!("cannot start {}", command.get_program().display()))?))
    }

    pub(super) fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process_group(Pid::from_child(&self.0), signal)?)
    }

    pub(super) fn exit_status(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.0.try_wait()?)
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        _ = self.signal(Signal::KILL);
        _ = self.0.wait();
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Read};
    use std::thread;

    use super::*;

    /// Starts a stopped group, and returns the pipe that its processes hold open for as long as they live.
    fn stopped(script: &str) -> (ProcessGroup, impl Read + use<>) {
        let mut command = Command::new("sh");
        let mut group = ProcessGroup::spawn(command.args(["-c", script]).stdout(Stdio::piped())).unwrap();
        let mut pipe = BufReader::new(group.0.stdout.take().unwrap());
        pipe.read_line(&mut String::new()).unwrap();
        group.signal(Signal::STOP).unwrap();
        (group, pipe)
    }

    #[test]
    fn dropping_a_stopped_group_ends_its_children_too() {
        let (group, mut pipe) = stopped("(sleep 20; echo survived) & echo started; wait");
        drop(group);
        assert_eq!(pipe.read(&mut [0; 8]).unwrap(), 0);
    }

    #[test]
    fn a_stopped_command_dies_with_its_parent() {
        let (mut group, _pipe) = thread::spawn(|| stopped("echo started; exec sleep 20")).join().unwrap();
        group.signal(Signal::CONT).unwrap();
        assert!(!group.0.wait().unwrap().success());
    }
}
