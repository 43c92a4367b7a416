//! The file stream: history, summary, system metrics and console, sent as numbered lines.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};

use super::client::Client;
use super::remote_run::RemoteRun;
use crate::format::format_count;
use crate::journal::{RecordReader, float, format_time};
use crate::sinks::context::Status;
use crate::sinks::wandb::delivery::Delivery;
use crate::sinks::wandb::history::History;
use crate::sinks::wandb::python_json::{self, Object};
use crate::sinks::wandb::run_files;
use crate::sinks::wandb::segment::{CONSOLE, HISTORY, LineCounts, SYSTEM};
use crate::sinks::wandb::system::SystemMetricsReader;

const FILES: [&str; 3] = ["wandb-history.jsonl", "wandb-events.jsonl", run_files::CONSOLE];

/// A batch is posted once it has this many bytes. That bounds the reporter's memory, whatever the backlog.
const MAX_BATCH_BYTES: usize = 1 << 20;
const POST_INTERVAL: Duration = Duration::from_secs(15);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(30);

pub(super) struct FileStream<'a> {
    client: &'a Client<'a>,
    remote: &'a RemoteRun,
    records: RecordReader,
    system: SystemMetricsReader,
    pub(super) history: History,
    /// How many of our lines have been read, whether or not they are delivered.
    lines_read: LineCounts,
    /// The lines that wait for the next post, by stream.
    batch: [Vec<String>; 3],
    batch_bytes: usize,
    last_post: Option<Instant>,
    /// The pause that the server's rate limit asks for between the last post and the next.
    pause: Duration,
}

impl<'a> FileStream<'a> {
    pub(super) fn new(delivery: &Delivery, client: &'a Client, remote: &'a RemoteRun) -> Self {
        Self {
            client,
            remote,
            records: delivery.run.records(),
            system: SystemMetricsReader::new(delivery.run),
            history: remote.history(delivery),
            lines_read: [0; 3],
            batch: Default::default(),
            batch_bytes: 0,
            last_post: None,
            pause: Duration::ZERO,
        }
    }

    /// Sends lines as the journal grows, until the run has ended and all are sent.
    pub(super) fn follow(&mut self) -> Result<()> {
        let mut ended = self.client.ctx.has_ended();
        loop {
            let had_no_row = self.lines_read[HISTORY] <= self.remote.delivered[HISTORY];
            let is_full = self.fill_batch()?;
            let has_first_row = had_no_row && !self.batch[HISTORY].is_empty();
            let interval = if self.batch_bytes > 0 { POST_INTERVAL } else { HEARTBEAT_INTERVAL };
            if is_full
                || ended
                || has_first_row
                || self.last_post.is_none_or(|last_post| last_post.elapsed() >= interval)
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
    pub(super) fn close(&mut self, uploaded: &[String], exit_code: Option<i32>) -> Result<()> {
        let mut body = json!({"uploaded": uploaded});
        if let Some(code) = exit_code {
            (body["complete"], body["exitcode"]) = (true.into(), code.into());
        }
        // An exit code that is sent ahead of stuck uploads reuses the name of the post before it. It then does not
        // count as progress, and does not prolong the wait for them.
        self.post(if uploaded.is_empty() { "sending" } else { "closing the run after" }, body, false)
    }

    /// Reads records into the batch, and returns whether it is full.
    fn fill_batch(&mut self) -> Result<bool> {
        while self.batch_bytes < MAX_BATCH_BYTES {
            if let Some(reading) = self.system.next()? {
                let runtime = reading.runtime + self.remote.segment.runtime;
                let mut row: Object = reading
                    .metrics
                    .into_iter()
                    .map(|(key, x)| (format!("system.{key}"), float::to_json(x)))
                    .collect();
                row.insert("_wandb".into(), true.into());
                row.insert("_runtime".into(), runtime.into());
                row.insert("_timestamp".into(), reading.time.into());
                self.push(SYSTEM, || python_json::object_to_string(&row));
            } else if let Some(record) = self.records.next()? {
                let (time, seq) = (record.header.time, record.header.seq);
                let update = self.history.feed(record);
                if let Some(row) = update.row {
                    self.push(HISTORY, || python_json::object_to_string(&row));
                }
                for line in update.console {
                    let stream = if line.is_stderr() { "ERROR " } else { "" };
                    self.push(CONSOLE, || {
                        format!("{stream}{} {line}", format_time(time, "%Y-%m-%dT%H:%M:%S%.6f"))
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
        self.lines_read[stream] += 1;
        if self.lines_read[stream] > self.remote.delivered[stream] {
            let line = line();
            self.batch_bytes += line.len();
            self.batch[stream].push(line);
        }
    }

    fn post(&mut self, verb: &str, mut body: Value, with_summary: bool) -> Result<()> {
        let segment = &self.remote.segment;
        let is_current = self.lines_read[HISTORY] >= self.remote.delivered[HISTORY];
        if is_current && (with_summary || !self.batch[HISTORY].is_empty()) {
            let summary = run_files::summary(&self.history);
            body["files"][run_files::SUMMARY] = json!({"offset": 0, "content": [summary]});
        }
        for (stream, lines) in std::mem::take(&mut self.batch).into_iter().enumerate() {
            if !lines.is_empty() {
                let offset = segment.remote_start[stream]
                    + (self.lines_read[stream] - lines.len() as u64 - segment.local_start[stream]);
                body["files"][FILES[stream]] = json!({"offset": offset, "content": lines});
            }
        }
        self.batch_bytes = 0;
        if let Some(last_post) = self.last_post {
            thread::sleep(self.pause.saturating_sub(last_post.elapsed()));
        }
        let what = format!("{verb} {}", format_count(self.lines_read[HISTORY], "row"));
        let (reply, pause) = self.client.post_file_stream(&what, &self.remote.stream_path(), &body)?;
        (self.last_post, self.pause) = (Some(Instant::now()), pause);
        self.client
            .ctx
            .send(Status::RowsDelivered(self.lines_read[HISTORY].max(self.remote.delivered[HISTORY])));
        if reply["stopped"] == true {
            self.client.ctx.send(Status::StopRequested);
        }
        Ok(())
    }
}
