//! Starts the terminal view and the reporter before training, and waits for them after it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use super::supervisor::Supervisor;
use crate::journal::{self, Attempt, End, JOURNAL_FILE, Journal, JsonlTail, SinkConfig};
use crate::sinks::terminal;
use crate::text::Line;

/// The terminal view and the reporter of the next run to begin in a folder.
pub struct Observers {
    dir: PathBuf,
    /// Reads the journal from where it ended before that run.
    journal: JsonlTail,
    to_terminal: mpsc::Sender<Vec<Line>>,
    terminal: JoinHandle<()>,
    supervisor: Option<Supervisor>,
}

impl Observers {
    /// Call this before training begins its journal: in shardtune's launcher, or in rank 0 under another launcher.
    ///
    /// `reporter` must run a program that passes the arguments added here to [`reporter_main`](crate::reporter_main).
    /// W&B's Stop button reaches this process as SIGINT.
    pub fn start(output_dir: &Path, sinks: &SinkConfig, reporter: Command, progress_bar: bool) -> Self {
        let dir = output_dir.to_owned();
        let journal = || JsonlTail::from_end(dir.join(JOURNAL_FILE));
        let (to_terminal, status_lines) = mpsc::channel();
        let terminal = thread::spawn({
            let (dir, journal) = (dir.clone(), journal());
            move || {
                if let Err(error) = terminal::follow(&dir, journal, status_lines, progress_bar) {
                    terminal::print(&Line::warning(&format!("{error:#}")));
                }
            }
        });
        let supervisor = sinks
            .enabled_sinks()
            .next()
            .is_some()
            .then(|| Supervisor::start(&dir, journal(), reporter, to_terminal.clone()));
        Self { journal: journal(), dir, to_terminal, terminal, supervisor }
    }

    /// Records how the run ended, and waits for the sinks while they make progress. It does nothing if no run began.
    ///
    /// The run's [`Journal`] must have been dropped, or its process must have exited.
    pub fn finish(mut self, end: End) {
        let begun = Attempt::next(&mut self.journal).ok().flatten();
        // A journal that is still being written belongs to another job, which kept ours out of the folder.
        let ours = begun.filter(|_| !journal::is_being_written(&self.dir));
        if ours.is_some()
            && let Err(error) = Journal::close(&self.dir, end)
        {
            let _ = self.to_terminal.send(Line::warning(&format!("{error:#}")));
        }
        if let Some(supervisor) = self.supervisor.filter(|_| ours.is_some()) {
            supervisor.finish();
        }
        drop(self.to_terminal);
        let _ = self.terminal.join();
    }
}
