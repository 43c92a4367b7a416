//! The file stream: history, summary, system metrics and console, sent as numbered lines.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};

use super::client::Client;
use super::place::{Counts, Place};
use super::rows::{Object, Rows, is_stderr};
use super::system::Samples;
use super::{Job, dialect};
use crate::journal::format_time;
use crate::link::Status;
use crate::number;
use crate::reader::Records;

const FILES: [&str; 3] = ["wandb-history.jsonl", "wandb-events.jsonl", "output.log"];
const HISTORY: usize = 0;
const SYSTEM: usize = 1;
const CONSOLE: usize = 2;

/// A post is sent once it has this much. That bounds the reporter's memory, whatever the backlog.
const POST_BYTES: usize = 1 << 20;
const INTERVAL: Duration = Duration::from_secs(15);
const HEARTBEAT: Duration = Duration::from_secs(30);

pub(super) struct Stream<'a> {
    client: &'a Client<'a>,
    place: &'a Place,
    records: Records,
    samples: Samples,
    pub(super) rows: Rows,
    /// Our lines read so far, delivered or not, and of those the ones that wait for the next post.
    read: Counts,
    batch: [Vec<String>; 3],
    batch_bytes: usize,
    posted: Option<Instant>,
    /// What the rate limit asks for between the last post and the next.
    pause: Duration,
}

impl<'a> Stream<'a> {
    pub(super) fn new(job: &Job, client: &'a Client, place: &'a Place) -> Self {
        Self {
            client,
            place,
            records: job.run.records(),
            samples: Samples::new(job.run),
            rows: place.rows(job),
            read: [0; 3],
            batch: Default::default(),
            batch_bytes: 0,
            posted: None,
            pause: Duration::ZERO,
        }
    }

    /// Sends lines as the journal grows, until the run is over and all are sent.
    pub(super) fn follow(&mut self) -> Result<()> {
        let mut over = self.client.link.is_over();
        loop {
            let had_no_row = self.read[HISTORY] <= self.place.delivered[HISTORY];
            let is_full = self.fill()?;
            let has_first_row = had_no_row && !self.batch[HISTORY].is_empty();
            let patience = if self.batch_bytes > 0 { INTERVAL } else { HEARTBEAT };
            if is_full
                || over
                || has_first_row
                || self.posted.is_none_or(|posted| posted.elapsed() >= patience)
            {
                self.post("sending", json!({}), over)?;
            }
            if !is_full {
                if over {
                    return Ok(());
                }
                over = self.client.link.nap(Duration::from_millis(500));
            }
        }
    }

    /// Tells the server which run files were uploaded and, given an exit code, that the run has ended.
    pub(super) fn close(&mut self, uploaded: &[&str], exit_code: Option<i32>) -> Result<()> {
        let mut body = json!({"uploaded": uploaded});
        if let Some(code) = exit_code {
            (body["complete"], body["exitcode"]) = (true.into(), code.into());
        }
        // An end sent ahead of stuck uploads is named like the post before it, so that it does not count as
        // progress and prolong the wait for them.
        self.post(if uploaded.is_empty() { "sending" } else { "closing the run after" }, body, false)
    }

    /// Reads on until the batch is full, which it says, or there is no more.
    fn fill(&mut self) -> Result<bool> {
        while self.batch_bytes < POST_BYTES {
            if let Some(sample) = self.samples.next()? {
                let runtime = sample.runtime + self.place.stretch.runtime;
                let mut row: Object =
                    sample.metrics.into_iter().map(|(key, x)| (format!("system.{key}"), number(x))).collect();
                row.extend(
                    [
                        ("_wandb", true.into()),
                        ("_runtime", runtime.into()),
                        ("_timestamp", sample.time.into()),
                    ]
                    .map(|(k, v)| (k.into(), v)),
                );
                self.push(SYSTEM, || dialect::object_to_string(&row));
            } else if let Some(record) = self.records.next()? {
                let (time, seq) = (record.stamp.time, record.stamp.seq);
                let output = self.rows.feed(record);
                if let Some(row) = output.row {
                    self.push(HISTORY, || dialect::object_to_string(&row));
                }
                for line in output.console {
                    let stream = if is_stderr(&line) { "ERROR " } else { "" };
                    self.push(CONSOLE, || {
                        format!("{stream}{} {line}", format_time(time, "%Y-%m-%dT%H:%M:%S%.6f"),)
                    });
                }
                if seq % 50_000 == 49_999 {
                    self.client.link.tell(Status::Progress(format!("reading up to event {seq}")));
                }
            } else {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn push(&mut self, stream: usize, line: impl FnOnce() -> String) {
        self.read[stream] += 1;
        if self.read[stream] > self.place.delivered[stream] {
            let line = line();
            self.batch_bytes += line.len();
            self.batch[stream].push(line);
        }
    }

    fn post(&mut self, verb: &str, mut body: Value, with_summary: bool) -> Result<()> {
        let stretch = &self.place.stretch;
        let is_current = self.read[HISTORY] >= self.place.delivered[HISTORY];
        if is_current && (with_summary || !self.batch[HISTORY].is_empty()) {
            let summary = dialect::object_to_string(&self.rows.summary);
            body["files"]["wandb-summary.json"] = json!({"offset": 0, "content": [summary]});
        }
        for (stream, lines) in std::mem::take(&mut self.batch).into_iter().enumerate() {
            if !lines.is_empty() {
                let offset =
                    stretch.at[stream] + (self.read[stream] - lines.len() as u64 - stretch.from[stream]);
                body["files"][FILES[stream]] = json!({"offset": offset, "content": lines});
            }
        }
        self.batch_bytes = 0;
        thread::sleep(
            self.posted.map_or(Duration::ZERO, |posted| self.pause.saturating_sub(posted.elapsed())),
        );
        let what = format!("{verb} {}", crate::lines::count(self.read[HISTORY], "row"));
        let (reply, pause) = self.client.stream(&what, &self.place.stream_path(), &body)?;
        (self.posted, self.pause) = (Some(Instant::now()), pause);
        self.client.link.tell(Status::Rows(self.read[HISTORY].max(self.place.delivered[HISTORY])));
        if reply["stopped"] == true {
            self.client.link.tell(Status::Stop);
        }
        Ok(())
    }
}
