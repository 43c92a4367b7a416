//! Keeps the reporter process alive during training, and bounds the wait for it afterwards.
//!
//! The reporter writes a [`Status`] a line to its stdout. Its stdin is closed when training is over.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::process::{Signal, getpid, kill_process};

use super::tracker::StatusTracker;
use crate::journal::{Attempt, JsonlTail, Run};
use crate::sinks::context::Status;
use crate::sinks::wandb::{self, InitArgs, WandbSettings};
use crate::text::{Line, LineKind};

/// After training, the longest wait without progress.
const PATIENCE: Duration = Duration::from_secs(15);
/// A reporter that says nothing for this long is hung, and is replaced.
const LONGEST_SILENCE: Duration = Duration::from_secs(8);
const TICK: Duration = Duration::from_millis(200);

enum Message {
    Status(Status),
    Exited,
    Over,
    Abandon,
}

/// Dropping it kills the reporter.
pub(crate) struct Supervisor {
    mailbox: Sender<Message>,
    thread: Option<JoinHandle<()>>,
}

impl Supervisor {
    /// Reports the next run to begin in `journal`.
    pub(crate) fn start(
        dir: &Path,
        mut journal: JsonlTail,
        mut command: Command,
        screen: Sender<Vec<Line>>,
    ) -> Self {
        let (mailbox, inbox) = mpsc::channel();
        let (dir, sender) = (dir.to_owned(), mailbox.clone());
        let thread = thread::spawn(move || {
            let Some((attempt, ended)) = await_start(&mut journal, &inbox) else { return };
            command.args([&attempt.header.run, &getpid().as_raw_nonzero().to_string()]);
            command.arg(Path::new(".").join(&dir));
            // Its own process group keeps Ctrl-C from it: it must deliver the end of an interrupted run.
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0);
            let now = Instant::now();
            let mut monitor = Monitor {
                dir,
                attempt,
                command,
                screen,
                mailbox: sender,
                tracker: StatusTracker::new(),
                reporter: None,
                heard: now,
                next_start: now,
                pause: TICK,
                ended: ended.then_some(now),
                stop_passed_on: false,
            };
            let undelivered = monitor.watch(&inbox);
            monitor.kill_reporter();
            if let Some(why) = undelivered {
                monitor.explain(&why);
            }
        });
        Self { mailbox, thread: Some(thread) }
    }

    pub(crate) fn finish(mut self) {
        self.end(Message::Over);
    }

    fn end(&mut self, how: Message) {
        let _ = self.mailbox.send(how);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.end(Message::Abandon);
    }
}

/// The leg to report, and whether it is over already.
fn await_start(journal: &mut JsonlTail, inbox: &Receiver<Message>) -> Option<(Attempt, bool)> {
    loop {
        let message = inbox.recv_timeout(TICK / 4).ok();
        match (message, Attempt::next(journal).ok()?) {
            (None, None) => {}
            (None, Some(attempt)) => return Some((attempt, false)),
            (Some(Message::Over), Some(attempt)) => return Some((attempt, true)),
            _ => return None,
        }
    }
}

struct Monitor {
    dir: PathBuf,
    attempt: Attempt,
    command: Command,
    screen: Sender<Vec<Line>>,
    mailbox: Sender<Message>,
    tracker: StatusTracker,
    reporter: Option<Child>,
    heard: Instant,
    next_start: Instant,
    /// Before the next restart; it grows, so that a reporter that always crashes costs training little.
    pause: Duration,
    ended: Option<Instant>,
    stop_passed_on: bool,
}

impl Monitor {
    /// Returns when there is nothing more to wait for; with the reason, if something is undelivered.
    fn watch(&mut self, inbox: &Receiver<Message>) -> Option<String> {
        let limit = WandbSettings::load().and_then(|settings| settings.finish_timeout()).ok().flatten();
        loop {
            self.tend_reporter();
            match inbox.recv_timeout(TICK) {
                Ok(Message::Status(Status::Done(undelivered))) => return undelivered,
                Ok(Message::Status(status)) => self.hear(status),
                Ok(Message::Exited) => self.bury("died or hung"),
                Ok(Message::Over) => (self.ended, self.next_start) = (Some(Instant::now()), Instant::now()),
                Ok(Message::Abandon) => return None,
                Err(_) if self.heard.elapsed() > LONGEST_SILENCE => {
                    let _ = self.reporter.as_mut().map(Child::kill);
                }
                Err(_) => {}
            }
            let Some(waited) = self.ended.map(|ended| ended.elapsed()) else { continue };
            if waited.min(self.tracker.idle()) >= PATIENCE {
                return Some(self.tracker.stalled(PATIENCE));
            }
            if limit.is_some_and(|limit| waited >= limit) {
                return Some("WANDB_FINISH_TIMEOUT has passed".into());
            }
            if waited > Duration::from_secs(2) && self.attempt.start.sinks.is_enabled(wandb::NAME) {
                self.show(Status::Info("training is over; waiting while the rest is delivered".into()));
            }
        }
    }

    fn tend_reporter(&mut self) {
        if self.reporter.is_none() && Instant::now() >= self.next_start {
            match self.command.spawn() {
                Ok(mut child) => {
                    let (output, mailbox) = (child.stdout.take().map(BufReader::new), self.mailbox.clone());
                    thread::spawn(move || {
                        let lines = output.into_iter().flat_map(BufRead::lines).map_while(Result::ok);
                        for status in lines.filter_map(|line| serde_json::from_str(&line).ok()) {
                            let _ = mailbox.send(Message::Status(status));
                        }
                        let _ = mailbox.send(Message::Exited);
                    });
                    (self.reporter, self.heard) = (Some(child), Instant::now());
                }
                Err(error) => self.bury(&format!("cannot be started: {error}")),
            }
        }
        if let (Some(child), Some(_)) = (&mut self.reporter, self.ended) {
            child.stdin = None;
        }
    }

    fn hear(&mut self, status: Status) {
        self.heard = Instant::now();
        if let Status::RowsDelivered(_) = status {
            self.pause = TICK;
        }
        // Once only: a second interrupt would end the job without its checkpoint.
        if status == Status::StopRequested
            && self.ended.is_none()
            && !std::mem::replace(&mut self.stop_passed_on, true)
        {
            self.show(Status::Info("Stop was pressed on the run's page".into()));
            let _ = kill_process(getpid(), Signal::INT);
        }
        self.show(status);
    }

    fn bury(&mut self, fate: &str) {
        self.kill_reporter();
        self.next_start = Instant::now() + if self.ended.is_some() { TICK } else { self.pause };
        self.pause = (self.pause * 2).min(Duration::from_secs(10));
        self.show(Status::Warning(format!("the reporter process {fate}; starting it again")));
        self.tracker.reporter_died(format!("the reporter process {fate}"));
    }

    fn kill_reporter(&mut self) {
        if let Some(mut child) = self.reporter.take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    fn show(&mut self, status: Status) {
        let lines = self.tracker.note(status);
        if !lines.is_empty() {
            let _ = self.screen.send(lines);
        }
    }

    fn explain(&self, why: &str) {
        let wandb_args = InitArgs::recorded_in(&self.attempt.start.sinks);
        let text = match (wandb_args, Run::find(&self.dir, &self.attempt.header.run)) {
            (Some(args), Ok(run)) if !args.offline => {
                let command = wandb::sync_command(&self.dir, &args);
                format!(
                    "{}\nNothing is lost. To send the rest, run:\n{command}",
                    self.tracker.shortfall(&run, why)
                )
            }
            _ => format!("the run's report is incomplete: {why}"),
        };
        let _ = self.screen.send(Line::from_text(LineKind::Warning, "warning", &text));
    }
}
