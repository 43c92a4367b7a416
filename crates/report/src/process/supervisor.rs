//! Keeps the reporter process alive during training, and bounds the wait for it afterwards.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::process::{Signal, getpid, kill_process};

use super::delivery_status::DeliveryStatus;
use crate::journal::{Attempt, JsonlTail, Run};
use crate::sinks::context::Status;
use crate::sinks::wandb::{self, InitArgs, WandbSettings};
use crate::text::Line;

/// After training, the wait for the reporter ends when it has made no progress for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(15);
/// A reporter that sends nothing for this long is hung, and is replaced.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(8);
const TICK: Duration = Duration::from_millis(200);

/// What the supervisor's thread waits for.
enum Input {
    Status(Status),
    ReporterExited,
    TrainingEnded,
    Abort,
}

/// Dropping the supervisor kills the reporter.
pub(crate) struct Supervisor {
    inputs: Sender<Input>,
    thread: Option<JoinHandle<()>>,
}

impl Supervisor {
    /// Starts a reporter for the next run to begin in `journal`.
    pub(crate) fn start(
        dir: &Path,
        mut journal: JsonlTail,
        mut command: Command,
        to_terminal: Sender<Vec<Line>>,
    ) -> Self {
        let (inputs, receiver) = mpsc::channel();
        let (dir, sender) = (dir.to_owned(), inputs.clone());
        let thread = thread::spawn(move || {
            let Some((attempt, ended)) = wait_for_start(&mut journal, &receiver) else { return };
            command.args([&attempt.header.run, &getpid().as_raw_nonzero().to_string()]);
            command.arg(Path::new(".").join(&dir));
            // A separate process group shields the reporter from Ctrl-C, so that it can deliver the end of an
            // interrupted run.
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0);
            let now = Instant::now();
            let mut monitor = Monitor {
                dir,
                attempt,
                command,
                to_terminal,
                inputs: sender,
                delivery_status: DeliveryStatus::new(),
                reporter: None,
                last_heard: now,
                next_start: now,
                restart_delay: TICK,
                ended: ended.then_some(now),
                stop_forwarded: false,
            };
            let undelivered = monitor.run(&receiver);
            monitor.kill_reporter();
            if let Some(why) = undelivered {
                monitor.warn_undelivered(&why);
            }
        });
        Self { inputs, thread: Some(thread) }
    }

    pub(crate) fn finish(mut self) {
        self.end(Input::TrainingEnded);
    }

    fn end(&mut self, input: Input) {
        let _ = self.inputs.send(input);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.end(Input::Abort);
    }
}

/// Returns the attempt to report, and whether training has ended already.
fn wait_for_start(journal: &mut JsonlTail, receiver: &Receiver<Input>) -> Option<(Attempt, bool)> {
    loop {
        let input = receiver.recv_timeout(TICK / 4).ok();
        match (input, Attempt::next(journal).ok()?) {
            (None, None) => {}
            (None, Some(attempt)) => return Some((attempt, false)),
            (Some(Input::TrainingEnded), Some(attempt)) => return Some((attempt, true)),
            _ => return None,
        }
    }
}

/// The state of the supervisor's thread.
struct Monitor {
    dir: PathBuf,
    attempt: Attempt,
    command: Command,
    to_terminal: Sender<Vec<Line>>,
    inputs: Sender<Input>,
    delivery_status: DeliveryStatus,
    reporter: Option<Child>,
    last_heard: Instant,
    next_start: Instant,
    /// The delay before the next restart. It doubles, so that a reporter that always crashes costs training little.
    restart_delay: Duration,
    /// When training ended.
    ended: Option<Instant>,
    stop_forwarded: bool,
}

impl Monitor {
    /// Returns when there is nothing more to wait for. If something is undelivered, it returns the reason.
    fn run(&mut self, receiver: &Receiver<Input>) -> Option<String> {
        let finish_timeout =
            WandbSettings::load().and_then(|settings| settings.finish_timeout()).ok().flatten();
        loop {
            self.keep_reporter_running();
            match receiver.recv_timeout(TICK) {
                Ok(Input::Status(Status::Done(undelivered))) => return undelivered,
                Ok(Input::Status(status)) => self.on_status(status),
                Ok(Input::ReporterExited) => self.schedule_restart("died or hung"),
                Ok(Input::TrainingEnded) => {
                    (self.ended, self.next_start) = (Some(Instant::now()), Instant::now())
                }
                Ok(Input::Abort) => return None,
                Err(_) if self.last_heard.elapsed() > HEARTBEAT_TIMEOUT => {
                    let _ = self.reporter.as_mut().map(Child::kill);
                }
                Err(_) => {}
            }
            let Some(waited) = self.ended.map(|ended| ended.elapsed()) else { continue };
            if waited.min(self.delivery_status.stall_time()) >= STALL_TIMEOUT {
                return Some(self.delivery_status.stall_reason(STALL_TIMEOUT));
            }
            if finish_timeout.is_some_and(|timeout| waited >= timeout) {
                return Some("WANDB_FINISH_TIMEOUT has passed".into());
            }
            if waited > Duration::from_secs(2) && self.attempt.start.sinks.is_enabled(wandb::NAME) {
                self.show(Status::Info("training is over; waiting while the rest is delivered".into()));
            }
        }
    }

    fn keep_reporter_running(&mut self) {
        if self.reporter.is_none() && Instant::now() >= self.next_start {
            match self.command.spawn() {
                Ok(mut child) => {
                    let (output, inputs) = (child.stdout.take().map(BufReader::new), self.inputs.clone());
                    thread::spawn(move || {
                        let lines = output.into_iter().flat_map(BufRead::lines).map_while(Result::ok);
                        for status in lines.filter_map(|line| serde_json::from_str(&line).ok()) {
                            let _ = inputs.send(Input::Status(status));
                        }
                        let _ = inputs.send(Input::ReporterExited);
                    });
                    (self.reporter, self.last_heard) = (Some(child), Instant::now());
                }
                Err(error) => self.schedule_restart(&format!("cannot be started: {error}")),
            }
        }
        if let (Some(child), Some(_)) = (&mut self.reporter, self.ended) {
            child.stdin = None;
        }
    }

    fn on_status(&mut self, status: Status) {
        self.last_heard = Instant::now();
        if let Status::RowsDelivered(_) = status {
            self.restart_delay = TICK;
        }
        // The request is forwarded only once, because a second interrupt would end the job without its checkpoint.
        if status == Status::StopRequested
            && self.ended.is_none()
            && !std::mem::replace(&mut self.stop_forwarded, true)
        {
            self.show(Status::Info("Stop was pressed on the run's page".into()));
            let _ = kill_process(getpid(), Signal::INT);
        }
        self.show(status);
    }

    fn schedule_restart(&mut self, cause: &str) {
        self.kill_reporter();
        self.next_start = Instant::now() + if self.ended.is_some() { TICK } else { self.restart_delay };
        self.restart_delay = (self.restart_delay * 2).min(Duration::from_secs(10));
        self.show(Status::Warning(format!("the reporter process {cause}; starting it again")));
        self.delivery_status.reporter_died(format!("the reporter process {cause}"));
    }

    fn kill_reporter(&mut self) {
        if let Some(mut child) = self.reporter.take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    fn show(&mut self, status: Status) {
        let lines = self.delivery_status.update(status);
        if !lines.is_empty() {
            let _ = self.to_terminal.send(lines);
        }
    }

    fn warn_undelivered(&self, why: &str) {
        let wandb_args = InitArgs::recorded_in(&self.attempt.start.sinks);
        let text = match (wandb_args, Run::find(&self.dir, &self.attempt.header.run)) {
            (Some(args), Ok(run)) if !args.offline => {
                let command = wandb::sync_command(&self.dir, &args);
                format!(
                    "{}\nNothing is lost. To send the rest, run:\n{command}",
                    self.delivery_status.describe_undelivered(&run, why)
                )
            }
            _ => format!("the run's report is incomplete: {why}"),
        };
        let _ = self.to_terminal.send(Line::warning(&text));
    }
}
