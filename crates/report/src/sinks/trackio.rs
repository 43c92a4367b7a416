//! Trackio's inbox: files of JSON lines that its dashboard moves into its database, and then deletes.
//!
//! Trackio takes each `log_id` once, so a reporter that starts again just writes the whole run again.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tempfile::NamedTempFile;

use crate::journal::{Event, Record, Run, float, format_time};
use crate::sinks::context::{SinkContext, Status};

const INBOX_VERSION: u32 = 1;
/// How often the dashboard looks into its inbox.
const PERIOD: Duration = Duration::from_secs(15);
const MOST_ROWS_IN_A_FILE: usize = 1000;
/// A project is a file name to Trackio, and one that it cannot open holds up its whole inbox.
const LONGEST_PROJECT: usize = 200;

/// Where a run goes in Trackio.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TrackioConfig {
    pub project: String,
    /// Trackio's own folder, which holds its databases and its inbox.
    pub folder: String,
}

impl TrackioConfig {
    pub(crate) fn new(project: String, hf_home: &Path) -> Self {
        let named = env::var_os("TRACKIO_DIR").filter(|folder| !folder.is_empty());
        let folder = named.map_or_else(|| hf_home.join("trackio"), PathBuf::from);
        Self { project, folder: folder.to_string_lossy().into_owned() }
    }

    pub(crate) fn check(&self) -> Result<()> {
        ensure!(
            (1..=LONGEST_PROJECT).contains(&self.project.len()),
            "--project must be a name of 1 to {LONGEST_PROJECT} bytes"
        );
        ensure!(
            !self.project.starts_with("registry-"),
            "--project must not begin with `registry-`, which Trackio keeps for itself"
        );
        Ok(())
    }

    /// Follows the run until it is over. It begins with the first leg, whose reporter may have been killed.
    pub(crate) fn write(&self, run: &Run, ctx: &SinkContext) -> Result<()> {
        let mut rows = Rows::new(&self.project, run);
        let (mut records, mut ended) = (run.records(), false);
        loop {
            let mut waiting = Vec::new();
            while waiting.len() < MOST_ROWS_IN_A_FILE
                && let Some(record) = records.next()?
            {
                waiting.extend(rows.feed(record));
            }
            if let [first, .., last] | [first @ last] = &waiting[..] {
                // One name has one content, so the dashboard never deletes rows that it has not read.
                let name = format!("shardtune-{}-{:012}-{:012}.jsonl", run.id(), first.seq, last.seq);
                self.post(&name, &waiting).with_context(|| format!("cannot write in {}", self.folder))?;
                ctx.send(Status::Progress(format!("Trackio up to event {}", last.seq)));
            }
            if waiting.len() < MOST_ROWS_IN_A_FILE {
                if ended {
                    return Ok(());
                }
                ended = ctx.wait_for_end(PERIOD);
            }
        }
    }

    fn post(&self, name: &str, rows: &[Row]) -> Result<()> {
        let inbox = Path::new(&self.folder).join("inbox");
        fs::create_dir_all(&inbox)?;
        let mut file = NamedTempFile::new_in(&inbox)?;
        file.write_all(rows.iter().map(|row| row.line.as_str()).collect::<String>().as_bytes())?;
        file.persist(inbox.join(name))?;
        Ok(())
    }
}

struct Row {
    seq: u64,
    line: String,
}

/// Turns events into what transformers' callback would log.
struct Rows<'a> {
    project: &'a str,
    id: &'a str,
    name: &'a str,
    created: f64,
    /// Of the last start, until a row has carried it.
    config: Option<Map<String, Value>>,
}

impl<'a> Rows<'a> {
    fn new(project: &'a str, run: &'a Run) -> Self {
        let first = &run.attempts[0];
        let id = first.start.original_run_id.as_deref().unwrap_or(run.id());
        // Trackio would list the run once under each name, so a resume cannot rename it.
        let name = first.start.run_name.as_deref().filter(|name| !name.is_empty()).unwrap_or(id);
        Self { project, id, name, created: first.header.time, config: None }
    }

    fn feed(&mut self, Record { header, event }: Record) -> Option<Row> {
        let mut log = match event {
            Event::Log(log) => log,
            Event::Start(start) => {
                let settings = start.logger_config().into_iter().map(|(key, x)| (key, untagged(x)));
                self.config = Some(settings.chain([("_Created".into(), time(self.created))]).collect());
                return None;
            }
            _ => return None,
        };
        log.take_totals();
        let mut metrics: Map<_, _> =
            log.logger_metrics().map(|(key, x)| (key, untagged(float::to_json(x)))).collect();
        metrics.insert("train/global_step".into(), log.step.into());
        let row = json!({
            "v": INBOX_VERSION,
            "kind": "metric",
            "project": self.project,
            "run": self.name,
            "run_id": self.id,
            "log_id": format!("{}-{}", header.run, header.seq),
            "step": log.step,
            "timestamp": time(header.time),
            "metrics": metrics,
            "config": self.config.take(),
        });
        Some(Row { seq: header.seq, line: format!("{row}\n") })
    }
}

/// Trackio writes NaN and the infinities as the bare strings that the journal wraps.
fn untagged(value: Value) -> Value {
    value.get(float::TAG).cloned().unwrap_or(value)
}

fn time(seconds: f64) -> Value {
    format_time(seconds, "%Y-%m-%dT%H:%M:%S%.6f+00:00").into()
}
