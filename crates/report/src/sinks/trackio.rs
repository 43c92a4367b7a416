//! Trackio, through its inbox: files of JSON lines that its dashboard moves into its database and then deletes.
//!
//! Trackio takes each `log_id` once, so a restarted reporter simply writes the whole run again.

use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tempfile::NamedTempFile;

use super::context::{SinkContext, Status};
use super::sink::{Outcome, Sink, SinkOptions};
use crate::journal::{Event, Record, Run, Samples, SinkConfig, float, format_time};

pub(super) const NAME: &str = "trackio";

const INBOX_VERSION: u32 = 1;
/// The dashboard polls its inbox this often.
const WRITE_INTERVAL: Duration = Duration::from_secs(15);
const MAX_ROWS_PER_FILE: usize = 1000;
/// Trackio uses the project as a file name, and one that it cannot open blocks its whole inbox.
const MAX_PROJECT_BYTES: usize = 200;

pub(crate) struct Trackio;

impl Sink for Trackio {
    fn configure(&self, options: &SinkOptions, config: &mut SinkConfig) -> Result<()> {
        let project = options.project;
        ensure!(
            (1..=MAX_PROJECT_BYTES).contains(&project.len()),
            "--project must be a name of 1 to {MAX_PROJECT_BYTES} bytes"
        );
        ensure!(
            !project.starts_with("registry-"),
            "--project must not begin with `registry-`, which Trackio keeps for itself"
        );
        let folder = options.env.get(OsStr::new("TRACKIO_DIR")).filter(|folder| !folder.is_empty());
        let folder = folder.map_or_else(|| options.hf_home.join("trackio"), PathBuf::from);
        config
            .enable(NAME, TrackioConfig { project: project.into(), folder: folder.to_string_lossy().into() });
        Ok(())
    }

    fn follow(&self, run: &Run, ctx: &SinkContext) -> Result<Outcome> {
        let config =
            run.last_attempt().start.sinks.trackio().context("the journal names no Trackio project")?;
        write_run(&config, run, ctx).context("Trackio's copy of the run is incomplete")?;
        Ok(Outcome::Delivered)
    }
}

/// Where a run goes in Trackio.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrackioConfig {
    pub project: String,
    /// Trackio's own folder, which holds its databases and its inbox.
    pub folder: String,
}

impl SinkConfig {
    pub fn trackio(&self) -> Option<TrackioConfig> {
        self.settings(NAME)
    }
}

/// Writes every attempt of the run, because the reporter of an earlier one may have been killed.
fn write_run(config: &TrackioConfig, run: &Run, ctx: &SinkContext) -> Result<()> {
    let mut builder = RowBuilder::new(&config.project, run);
    let mut records = run.records();
    ctx.poll(WRITE_INTERVAL, || {
        loop {
            let mut batch = Vec::new();
            while batch.len() < MAX_ROWS_PER_FILE
                && let Some(record) = records.next()?
            {
                batch.extend(builder.feed(record));
            }
            let Some((first, last)) = batch.first().zip(batch.last()) else { return Ok(()) };
            // A name always has the same content, so the dashboard never deletes rows that it has not read.
            let name = format!("shardtune-{}-{:012}-{:012}.jsonl", run.id(), first.seq, last.seq);
            write_to_inbox(config, &name, &batch)
                .with_context(|| format!("cannot write in {}", config.folder))?;
            ctx.send(Status::Progress(format!("Trackio up to event {}", last.seq)));
            if batch.len() < MAX_ROWS_PER_FILE {
                return Ok(());
            }
        }
    })
}

fn write_to_inbox(config: &TrackioConfig, name: &str, rows: &[Row]) -> Result<()> {
    let inbox = Path::new(&config.folder).join("inbox");
    fs::create_dir_all(&inbox)?;
    let mut file = NamedTempFile::new_in(&inbox)?;
    file.write_all(rows.iter().map(|row| row.line.as_str()).collect::<String>().as_bytes())?;
    file.persist(inbox.join(name))?;
    Ok(())
}

struct Row {
    seq: u64,
    line: String,
}

/// Turns events into the rows that transformers' `TrackioCallback` would log.
struct RowBuilder<'a> {
    project: &'a str,
    id: &'a str,
    name: &'a str,
    created: f64,
    /// The config of the last start event, until a row has carried it.
    config: Option<Map<String, Value>>,
}

impl<'a> RowBuilder<'a> {
    fn new(project: &'a str, run: &'a Run) -> Self {
        let first = &run.attempts[0];
        let id = first.start.original_run_id.as_deref().unwrap_or(run.id());
        // Trackio would list the run once under each name, so a resume cannot rename it.
        let name = first.start.run_name.as_deref().filter(|name| !name.is_empty()).unwrap_or(id);
        Self { project, id, name, created: first.header.time, config: None }
    }

    fn feed(&mut self, Record { header, event }: Record) -> Option<Row> {
        let (step, mut metrics): (_, Map<_, _>) = match event {
            Event::Log(mut log) => {
                log.take_totals();
                (log.step, log.logger_metrics().map(|(key, x)| (key, untagged(float::to_json(x)))).collect())
            }
            Event::Samples(samples) => (samples.step, Map::from_iter([("samples".into(), table(&samples))])),
            Event::Start(start) => {
                let config = start.logger_config().into_iter().map(|(key, x)| (key, untagged(x)));
                self.config = Some(config.chain([("_Created".into(), timestamp(self.created))]).collect());
                return None;
            }
            _ => return None,
        };
        metrics.insert("train/global_step".into(), step.into());
        let row = json!({
            "v": INBOX_VERSION,
            "kind": "metric",
            "project": self.project,
            "run": self.name,
            "run_id": self.id,
            "log_id": format!("{}-{}", header.run, header.seq),
            "step": step,
            "timestamp": timestamp(header.time),
            "metrics": metrics,
            "config": self.config.take(),
        });
        Some(Row { seq: header.seq, line: format!("{row}\n") })
    }
}

/// The samples as `trackio.Table` stores them, with an object for each row.
fn table(samples: &Samples) -> Value {
    let object = |row| Value::from_iter(Samples::COLUMNS.into_iter().zip(row));
    json!({"_type": "trackio.table", "_value": samples.rows().map(object).collect::<Value>()})
}

/// Trackio writes NaN and the infinities as plain strings, without the journal's `$float` wrapper.
fn untagged(value: Value) -> Value {
    value.get(float::TAG).cloned().unwrap_or(value)
}

fn timestamp(seconds: f64) -> Value {
    format_time(seconds, "%Y-%m-%dT%H:%M:%S%.6f+00:00").into()
}
