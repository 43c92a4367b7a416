//! The file stream: history, summary, system metrics and console, sent as numbered lines.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};

use super::client::Client;
use super::remote_run::RemoteRun;
use crate::journal::{RecordReader, float, format_time};
use crate::sinks::context::Status;
use crate::sinks::wandb::delivery::Delivery;
use crate::sinks::wandb::history::History;
use crate::sinks::wandb::python_json::{self, Object};
use crate::sinks::wandb::segment::LineCounts;
use crate::sinks::wandb::system::SampleReader;

const FILES: [&str; 3] = ["wandb-history.jsonl", "wandb-events.jsonl", "output.log"];
const HISTORY: usize = 0;
const SYSTEM: usize = 1;
const CONSOLE: usize = 2;

/// A post is sent once it has this much. That bounds the reporter's memory, whatever the backlog.
const POST_BYTES: usize = 1 << 20;
const INTERVAL: Duration = Duration::from_secs(15);
const HEARTBEAT: Duration = Duration::from_secs(30);

pub(super) struct FileStream<'a> {
    client: &'a Client<'a>,
    remote: &'a RemoteRun,
    records: RecordReader,
    samples: SampleReader,
    pub(super) history: History,
    /// Our lines read so far, delivered or not, and of those the ones that wait for the next post.
    read: LineCounts,
    batch: [Vec<String>; 3],
    batch_bytes: usize,
    posted: Option<Instant>,
    /// What the rate limit asks for between the last post and the next.
    pause: Duration,
}

impl<'a> FileStream<'a> {
    pub(super) fn new(delivery: &Delivery, client: &'a Client, remote: &'a RemoteRun) -> Self {
        Self {
            client,
            remote,
            records: delivery.run.records(),
            samples: SampleReader::new(delivery.run),
            history: remote.history(delivery),
            read: [0; 3],
            batch: Default::default(),
            batch_bytes: 0,
            posted: None,
            pause: Duration::ZERO,
        }
    }

    /// Sends lines as the journal grows, until the run is over and all are sent.
    pub(super) fn follow(&mut self) -> Result<()> {
        let mut ended = self.client.ctx.has_ended();
        loop {
            let had_no_row = self.read[HISTORY] <= self.remote.delivered[HISTORY];
            let is_full = self.fill()?;
            let has_first_row = had_no_row && !self.batch[HISTORY].is_empty();
            let patience = if self.batch_bytes > 0 { INTERVAL } else { HEARTBEAT };
            if is_full
                || ended
                || has_first_row
                || self.posted.is_none_or(|posted| posted.elapsed() >= patience)
            {
                self.post("sending", json!({}), ended)?;
            }
            if !is_full {
                if ended {
                    return Ok(());
                }
                ended = self.client.ctx.wait_for_end(Duration::from_millis(500));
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
                let runtime = sample.runtime + self.remote.segment.runtime;
                let mut row: Object = sample
                    .metrics
                    .into_iter()
                    .map(|(key, x)| (format!("system.{key}"), float::to_json(x)))
                    .collect();
                row.extend(
                    [
                        ("_wandb", true.into()),
                        ("_runtime", runtime.into()),
                        ("_timestamp", sample.time.into()),
                    ]
                    .map(|(k, v)| (k.into(), v)),
                );
                self.push(SYSTEM, || python_json::object_to_string(&row));
            } else if let Some(record) = self.records.next()? {
                let (time, seq) = (record.header.time, record.header.seq);
                let output = self.history.feed(record);
                if let Some(row) = output.row {
                    self.push(HISTORY, || python_json::object_to_string(&row));
                }
                for line in output.console {
                    let stream = if line.is_stderr() { "ERROR " } else { "" };
                    self.push(CONSOLE, || {
                        format!("{stream}{} {line}", format_time(time, "%Y-%m-%dT%H:%M:%S%.6f"),)
                    });
                }
                if seq % 50_000 == 49_999 {
                    self.client.ctx.send(Status::Progress(format!("reading up to event {seq}")));
                }
            } else {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn push(&mut self, stream: usize, line: impl FnOnce() -> String) {
        self.read[stream] += 1;
        if self.read[stream] > self.remote.delivered[stream] {
            let line = line();
            self.batch_bytes += line.len();
            self.batch[stream].push(line);
        }
    }

    fn post(&mut self, verb: &str, mut body: Value, with_summary: bool) -> Result<()> {
        let segment = &self.remote.segment;
        let is_current = self.read[HISTORY] >= self.remote.delivered[HISTORY];
        if is_current && (with_summary || !self.batch[HISTORY].is_empty()) {
            let summary = python_json::object_to_string(&self.history.summary);
            body["files"]["wandb-summary.json"] = json!({"offset": 0, "content": [summary]});
        }
        for (stream, lines) in std::mem::take(&mut self.batch).into_iter().enumerate() {
            if !lines.is_empty() {
                let offset = segment.remote_start[stream]
                    + (self.read[stream] - lines.len() as u64 - segment.local_start[stream]);
                body["files"][FILES[stream]] = json!({"offset": offset, "content": lines});
            }
        }
        self.batch_bytes = 0;
        thread::sleep(
            self.posted.map_or(Duration::ZERO, |posted| self.pause.saturating_sub(posted.elapsed())),
        );
        let what = format!("{verb} {}", crate::text::format_count(self.read[HISTORY], "row"));
        let (reply, pause) = self.client.stream(&what, &self.remote.stream_path(), &body)?;
        (self.posted, self.pause) = (Some(Instant::now()), pause);
        self.client.ctx.send(Status::RowsDelivered(self.read[HISTORY].max(self.remote.delivered[HISTORY])));
        if reply["stopped"] == true {
            self.client.ctx.send(Status::StopRequested);
        }
        Ok(())
    }
}
