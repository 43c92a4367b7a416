//! Reads a journal, finished or still growing, in constant memory.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::event::{Event, Start};
use super::record::{Header, JOURNAL_FILE, Record, VERSION};
use super::tail::JsonlTail;

/// Reads the records of one run.
pub(crate) struct RecordReader {
    tail: JsonlTail,
    run: String,
}

impl RecordReader {
    pub(crate) fn next(&mut self) -> Result<Option<Record>> {
        self.tail.next(|line| Record::parse(line).filter(|record| record.header.run == self.run))
    }
}

/// The part of a run from one start event to the next. Each resume begins another attempt.
#[derive(Clone, Debug)]
pub(crate) struct Attempt {
    offset: u64,
    pub(crate) header: Header,
    pub(crate) start: Start,
}

impl Attempt {
    /// Finds the next attempt that begins in `journal`.
    pub(crate) fn next(journal: &mut JsonlTail) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let found = journal.next(|line| {
            let Versioned { version } =
                serde_json::from_str(line.contains("\"start\"").then_some(line)?).ok()?;
            match Record::parse(line) {
                _ if version > VERSION => Some(Err(version)),
                Some(Record { header, event: Event::Start(start) }) => Some(Ok((header, *start))),
                _ => None,
            }
        })?;
        match found {
            None => Ok(None),
            Some(Ok((header, start))) => Ok(Some(Self { offset: journal.offset(), header, start })),
            Some(Err(version)) => {
                bail!("{} has format version {version}: use a newer shardtune", journal.path().display())
            }
        }
    }

    /// The run's records, from this attempt's start event on.
    pub(crate) fn records(&self, output_dir: &Path) -> RecordReader {
        RecordReader {
            tail: JsonlTail::new(output_dir.join(JOURNAL_FILE), self.offset),
            run: self.header.run.clone(),
        }
    }
}

/// One run in a journal, with all of its resumes.
#[derive(Clone, Debug)]
pub(crate) struct Run {
    /// The output folder.
    pub(crate) dir: PathBuf,
    /// A run has at least one attempt.
    pub(crate) attempts: Vec<Attempt>,
}

impl Run {
    /// The runs in a folder's journal, oldest first. It is an error if there is none.
    pub(crate) fn all(output_dir: &Path) -> Result<Vec<Self>> {
        let mut journal = JsonlTail::new(output_dir.join(JOURNAL_FILE), 0);
        ensure!(
            journal.path().is_file(),
            "{} has no {JOURNAL_FILE}: give a run's --output_dir",
            output_dir.display()
        );
        let mut runs: Vec<Self> = Vec::new();
        while let Some(attempt) = Attempt::next(&mut journal)? {
            match runs.last_mut() {
                Some(run) if run.id() == attempt.header.run => run.attempts.push(attempt),
                _ => runs.push(Self { dir: output_dir.into(), attempts: vec![attempt] }),
            }
        }
        ensure!(!runs.is_empty(), "{} has no start event: no run has begun there", journal.path().display());
        Ok(runs)
    }

    pub(crate) fn newest(output_dir: &Path) -> Result<Self> {
        Ok(Self::all(output_dir)?.pop().expect("a journal has a run"))
    }

    pub(crate) fn find(output_dir: &Path, id: &str) -> Result<Self> {
        Self::all(output_dir)?
            .into_iter()
            .rfind(|run| run.id() == id)
            .context("the run is no longer in the journal")
    }

    pub(crate) fn id(&self) -> &str {
        &self.attempts[0].header.run
    }

    pub(crate) fn last_attempt(&self) -> &Attempt {
        &self.attempts[self.attempts.len() - 1]
    }

    pub(crate) fn name(&self) -> Option<&str> {
        self.attempts.iter().rev().find_map(|attempt| attempt.start.run_name.as_deref())
    }

    pub(crate) fn records(&self) -> RecordReader {
        self.attempts[0].records(&self.dir)
    }
}
