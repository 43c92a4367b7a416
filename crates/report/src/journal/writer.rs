//! Appends to the journal.
//!
//! The writer holds a lock on the file. That keeps a second job out of the folder, and tells readers that the run
//! is alive.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Serialize;

use super::event::{End, Event, Start};
use super::record::{Header, JOURNAL_FILE, VERSION, random_id};
use super::staging;
use super::tail::MAX_LINE_BYTES;
use super::time::now;

#[derive(Serialize)]
struct JournalLine<'a> {
    #[serde(flatten)]
    event: &'a Event,
    #[serde(flatten)]
    header: &'a Header,
}

/// The one writer of an output folder's journal.
pub struct Journal {
    dir: PathBuf,
    file: File,
    /// The header of the next record.
    next: Header,
    /// The time at which `runtime` would have been 0.
    runtime_zero: f64,
    stage_checkpoints: bool,
    /// Whether the last write failed, and so may have left a partial line.
    last_write_failed: bool,
    warned: bool,
}

impl Journal {
    /// Opens the journal in `output_dir` and records `start`.
    ///
    /// A resume continues the journal's last run. Any other start begins a new run.
    pub fn begin(output_dir: &Path, mut start: Start) -> Result<Self> {
        let mut journal = Self::open(output_dir)?;
        if let Some(last) = last_header(&journal.file)?.filter(|_| start.resumed_from.is_some()) {
            journal.runtime_zero -= last.runtime;
            journal.continue_after(last);
        }
        for (key, value) in &mut start.config {
            if key.ends_with("_token") {
                *value = format!("<{}>", key.to_uppercase()).into();
            }
        }
        journal.stage_checkpoints = start.sinks.stage_checkpoints;
        let warnings = std::mem::take(&mut start.sinks.warnings);
        journal.append(Event::Start(Box::new(start)));
        warnings.into_iter().for_each(|text| journal.append(Event::warning(text)));
        Ok(journal)
    }

    /// The id of the run that is being recorded.
    pub fn run_id(&self) -> &str {
        &self.next.run
    }

    /// Appends `end` to the journal's last run. Fails if that run's writer is still alive.
    pub(crate) fn close(output_dir: &Path, end: End) -> Result<()> {
        let mut journal = Self::open(output_dir)?;
        let last = last_header(&journal.file)?.context("the journal is empty")?;
        journal.runtime_zero = last.time - last.runtime;
        journal.continue_after(last);
        journal.append(Event::End(end));
        Ok(())
    }

    fn continue_after(&mut self, last: Header) {
        self.next = Header { seq: last.seq + 1, version: VERSION, ..last };
    }

    /// Records `event`. This cannot fail: after one warning, training continues without a journal.
    pub fn append(&mut self, event: Event) {
        let evicted = match &event {
            Event::Saved(saved) if self.stage_checkpoints => staging::stage(&self.dir, &self.next, saved),
            _ => 0,
        };
        self.next.time = now();
        self.next.runtime = ((self.next.time - self.runtime_zero) * 1e6).round() / 1e6;
        let written = self.write(&event);
        self.next.seq += 1;
        self.last_write_failed = written.is_err();
        if let Err(error) = written
            && !std::mem::replace(&mut self.warned, true)
        {
            let path = self.dir.join(JOURNAL_FILE);
            // The warning gets a thread of its own, since the terminal may be blocked.
            let _ = thread::Builder::new().spawn(move || {
                let path = path.display();
                writeln!(io::stderr(), "warning: cannot write {path}: {error}; training goes on unreported")
            });
        }
        if evicted > 0 {
            self.append(Event::warning(format!(
                "The disk is nearly full, so {evicted} earlier checkpoint(s) will not be uploaded to W&B."
            )));
        }
    }

    fn write(&mut self, event: &Event) -> io::Result<()> {
        let mut line = if self.last_write_failed { vec![b'\n'] } else { Vec::new() };
        serde_json::to_writer(&mut line, &JournalLine { event, header: &self.next })?;
        line.push(b'\n');
        if line.len() as u64 > MAX_LINE_BYTES {
            return self.write(&Event::warning(format!(
                "An event of more than {} MiB was left out of the journal. If it held samples, use fewer or shorter \
                 --sample_prompts.",
                MAX_LINE_BYTES >> 20
            )));
        }
        self.file.write_all(&line)
    }

    fn open(dir: &Path) -> Result<Self> {
        let path = dir.join(JOURNAL_FILE);
        let file = fs::create_dir_all(dir)
            .and_then(|()| open_for_append(&path))
            .with_context(|| format!("cannot write {}", path.display()))?;
        // A reader that asks whether the run is alive holds the lock for an instant.
        let mut tries = 0;
        while let Err(TryLockError::WouldBlock) = file.try_lock() {
            tries += 1;
            if tries == 50 {
                bail!("another job is training into {}: give this one its own --output_dir", dir.display());
            }
            thread::sleep(Duration::from_millis(20));
        }
        end_partial_line(&file).with_context(|| format!("cannot write {}", path.display()))?;
        let next = Header { version: VERSION, run: random_id(8), seq: 0, time: 0.0, runtime: 0.0 };
        Ok(Self {
            dir: dir.into(),
            file,
            next,
            runtime_zero: now(),
            stage_checkpoints: false,
            last_write_failed: false,
            warned: false,
        })
    }
}

/// Whether a job is training into `output_dir` now.
pub(crate) fn is_being_written(output_dir: &Path) -> bool {
    File::open(output_dir.join(JOURNAL_FILE))
        .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

pub(crate) fn open_for_append(path: &Path) -> io::Result<File> {
    File::options().read(true).append(true).create(true).open(path)
}

/// Ends a last line that a crash left incomplete, so that it does not corrupt the next.
pub(crate) fn end_partial_line(mut file: &File) -> io::Result<()> {
    let mut last = [b'\n'];
    if let Some(offset) = file.metadata()?.len().checked_sub(1) {
        file.read_exact_at(&mut last, offset)?;
    }
    if last == [b'\n'] { Ok(()) } else { file.write_all(b"\n") }
}

/// Finds the header of the last complete record, without reading a long journal from its start.
fn last_header(file: &File) -> io::Result<Option<Header>> {
    let length = file.metadata()?.len();
    let mut window = 1 << 16;
    loop {
        let mut tail = vec![0; length.min(window) as usize];
        let offset = length - tail.len() as u64;
        file.read_exact_at(&mut tail, offset)?;
        let mut headers = tail.rsplit(|&byte| byte == b'\n').flat_map(serde_json::from_slice::<Header>);
        let found = headers.find(Header::is_valid);
        if found.is_some() || offset == 0 {
            return Ok(found);
        }
        window *= 4;
    }
}
