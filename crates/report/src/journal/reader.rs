//! Reads a journal, finished or still growing, in constant memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::journal::{Event, FILE, Header, Start, VERSION};

/// Longer lines are not ours, and are passed over in pieces.
const LONGEST_LINE: u64 = 64 << 20;

/// Follows a file of JSON objects, one a line, that need not exist yet.
pub(crate) struct JsonlTail {
    path: PathBuf,
    file: Option<BufReader<File>>,
    /// Where `line` begins in the file.
    offset: u64,
    line: Vec<u8>,
    line_is_used: bool,
    /// Whether to start again when another file takes the name.
    follows_name: bool,
}

impl JsonlTail {
    pub(crate) fn new(path: PathBuf, offset: u64) -> Self {
        Self { path, file: None, offset, line: Vec::new(), line_is_used: false, follows_name: false }
    }

    /// What is appended from now on; or all of a new file, if a new run moves this one aside.
    pub(crate) fn from_now(path: PathBuf) -> Self {
        let at_end = |mut file: File| Ok((file.seek(SeekFrom::End(0))?, BufReader::new(file)));
        let (offset, file) = File::open(&path).and_then(at_end).ok().unzip();
        Self { follows_name: file.is_some(), file, ..Self::new(path, offset.unwrap_or(0)) }
    }

    /// The next line that `parse` makes something of, or `None` at the present end of the file. Other lines
    /// are passed over, except an unfinished last one, which is tried again when it has grown.
    pub(crate) fn next<T>(&mut self, mut parse: impl FnMut(&str) -> Option<T>) -> Result<Option<T>> {
        while self.read().with_context(|| format!("cannot read {}", self.path.display()))? {
            let parsed =
                str::from_utf8(&self.line).ok().and_then(|line| parse(line.trim_start_matches('\u{feff}')));
            self.line_is_used =
                parsed.is_some() || self.line.ends_with(b"\n") || self.line.len() as u64 >= LONGEST_LINE;
            if parsed.is_some() {
                return Ok(parsed);
            }
        }
        Ok(None)
    }

    /// Reads more into `line`; false if there is no more.
    fn read(&mut self) -> io::Result<bool> {
        if std::mem::take(&mut self.line_is_used) {
            self.offset += self.line.len() as u64;
            self.line.clear();
        }
        let file = match &mut self.file {
            Some(file) => file,
            None => match File::open(&self.path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
                opened => {
                    let mut file = opened?;
                    file.seek(SeekFrom::Start(self.offset))?;
                    self.file.insert(BufReader::with_capacity(1 << 16, file))
                }
            },
        };
        let grew = file.take(LONGEST_LINE - self.line.len() as u64).read_until(b'\n', &mut self.line)? > 0;
        if !grew && self.follows_name {
            let own = file.get_ref().metadata()?.ino();
            if self.path.metadata().is_ok_and(|named| named.ino() != own) {
                *self = Self::new(self.path.clone(), 0);
                return self.read();
            }
        }
        Ok(grew)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Record {
    pub(crate) header: Header,
    pub(crate) event: Event,
}

impl Record {
    /// Two passes, one for the stamp and one for the event, are several times quicker than the buffering
    /// behind serde's tagged enums.
    fn parse(line: &str) -> Option<Self> {
        #[derive(Deserialize)]
        struct Head<'a> {
            event: &'a str,
            version: u32,
            run: String,
            seq: u64,
            time: f64,
            runtime: f64,
        }
        fn body<T: DeserializeOwned>(line: &str, kind: fn(T) -> Event) -> Option<Event> {
            serde_json::from_str(line).ok().map(kind)
        }
        let Head { event, version, run, seq, time, runtime } = serde_json::from_str(line).ok()?;
        let event = match event {
            "start" => body(line, Event::Start),
            "step" => body(line, Event::Step),
            "log" => body(line, Event::Log),
            "histograms" => body(line, Event::Histograms),
            "notice" => body(line, Event::Notice),
            "skipped" => body(line, Event::Skipped),
            "saved" => body(line, Event::Saved),
            "end" => body(line, Event::End),
            _ => None,
        }?;
        let header = Header { version, run, seq, time, runtime };
        header.is_valid().then_some(Self { header, event })
    }
}

/// The records of one run.
pub(crate) struct RecordReader {
    tail: JsonlTail,
    run: String,
}

impl RecordReader {
    pub(crate) fn next(&mut self) -> Result<Option<Record>> {
        self.tail.next(|line| Record::parse(line).filter(|record| record.header.run == self.run))
    }

    /// Like `next`, but quick to pass over most records whose event is not `kind`.
    fn skim(&mut self, kind: &str) -> Result<Option<Record>> {
        let quoted = format!("\"{kind}\"");
        self.tail.next(|line| {
            line.contains(&quoted).then(|| Record::parse(line))?.filter(|r| r.header.run == self.run)
        })
    }
}

/// A run from one start event to the next: a run that was resumed has several.
#[derive(Clone, Debug)]
pub(crate) struct Attempt {
    offset: u64,
    pub(crate) header: Header,
    pub(crate) start: Start,
}

impl Attempt {
    /// The first leg that begins in the rest of `journal`.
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
        let newer = |version| {
            anyhow::anyhow!("{} has format version {version}: use a newer shardtune", journal.path.display())
        };
        Ok(found.transpose().map_err(newer)?.map(|(header, start)| Self {
            offset: journal.offset,
            header,
            start,
        }))
    }

    /// The run's records from this leg's start on.
    pub(crate) fn records(&self, output_dir: &Path) -> RecordReader {
        RecordReader {
            tail: JsonlTail::new(output_dir.join(FILE), self.offset),
            run: self.header.run.clone(),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Run {
    pub(crate) dir: PathBuf,
    /// Never empty.
    pub(crate) attempts: Vec<Attempt>,
}

impl Run {
    /// The runs in a folder's journal, oldest first; at least one.
    pub(crate) fn all(output_dir: &Path) -> Result<Vec<Self>> {
        let mut journal = JsonlTail::new(output_dir.join(FILE), 0);
        ensure!(journal.path.is_file(), "{} has no {FILE}: give a run's --output_dir", output_dir.display());
        let mut runs: Vec<Self> = Vec::new();
        while let Some(attempt) = Attempt::next(&mut journal)? {
            match runs.last_mut() {
                Some(run) if run.id() == attempt.header.run => run.attempts.push(attempt),
                _ => runs.push(Self { dir: output_dir.into(), attempts: vec![attempt] }),
            }
        }
        ensure!(!runs.is_empty(), "{} has no start event: no run has begun there", journal.path.display());
        Ok(runs)
    }

    pub(crate) fn newest(output_dir: &Path) -> Result<Self> {
        Ok(Self::all(output_dir)?.pop().expect("a journal has a run"))
    }

    pub(crate) fn find(output_dir: &Path, id: &str) -> Result<Self> {
        Self::all(output_dir)?.into_iter().rfind(|run| run.id() == id).context("the run has left its journal")
    }

    pub(crate) fn id(&self) -> &str {
        &self.attempts[0].header.run
    }

    pub(crate) fn last(&self) -> &Attempt {
        &self.attempts[self.attempts.len() - 1]
    }

    pub(crate) fn name(&self) -> Option<&str> {
        self.attempts.iter().rev().find_map(|attempt| attempt.start.run_name.as_deref())
    }

    pub(crate) fn records(&self) -> RecordReader {
        self.attempts[0].records(&self.dir)
    }

    pub(crate) fn count_logs(&self) -> Result<u64> {
        let (mut records, mut count) = (self.records(), 0);
        while let Some(record) = records.skim("log")? {
            count += u64::from(matches!(record.event, Event::Log(_)));
        }
        Ok(count)
    }
}
