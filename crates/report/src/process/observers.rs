//! Everything that watches a run, started and finished around training.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use super::supervisor::Supervisor;
use crate::journal::{self, Attempt, End, JOURNAL_FILE, Journal, JsonlTail, SinkConfig};
use crate::sinks::terminal;
use crate::text::{Line, LineKind};

/// The terminal view and the reporter of the next run to begin in a folder.
pub struct Observers {
    dir: PathBuf,
    /// The journal from where it ended before that run.
    journal: JsonlTail,
    screen: mpsc::Sender<Vec<Line>>,
    terminal: JoinHandle<()>,
    supervisor: Option<Supervisor>,
}

impl Observers {
    /// For the launcher, or for rank 0 if it has another launcher; before training begins its journal.
    ///
    /// `reporter` runs a program that hands the arguments added here to [`reporter_main`](crate::reporter_main).
    /// W&B's Stop button arrives at this process as SIGINT.
    pub fn start(output_dir: &Path, sinks: &SinkConfig, reporter: Command, progress_bar: bool) -> Self {
        let dir = output_dir.to_owned();
        let journal = || JsonlTail::from_now(dir.join(JOURNAL_FILE));
        let (screen, status_lines) = mpsc::channel();
        let terminal = thread::spawn({
            let (dir, journal) = (dir.clone(), journal());
            move || {
                if let Err(error) = terminal::follow(&dir, journal, status_lines, progress_bar) {
                    terminal::print(&Line::from_text(LineKind::Warning, "warning", &format!("{error:#}")));
                }
            }
        });
        let supervisor = sinks
            .enabled_sinks()
            .next()
            .is_some()
            .then(|| Supervisor::start(&dir, journal(), reporter, screen.clone()));
        Self { journal: journal(), dir, screen, terminal, supervisor }
    }

    /// Records how the run ended, and waits for the sinks while they make progress. The run's [`Journal`]
    /// must have been dropped, or its process be gone. Does nothing if no run began.
    pub fn finish(mut self, end: End) {
        let begun = Attempt::next(&mut self.journal).ok().flatten();
        // A journal that is still being written is another job's: ours was refused the folder.
        let ours = begun.filter(|_| !journal::is_being_written(&self.dir));
        if ours.is_some()
            && let Err(error) = Journal::close(&self.dir, end)
        {
            let _ = self.screen.send(Line::from_text(LineKind::Warning, "warning", &format!("{error:#}")));
        }
        if let Some(supervisor) = self.supervisor.filter(|_| ours.is_some()) {
            supervisor.finish();
        }
        drop(self.screen);
        let _ = self.terminal.join();
    }
}
