//! `WANDB_MODE=offline`: a run folder for each attempt, which W&B's own `wandb sync` uploads.

mod proto;
mod record_log;

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;

use self::proto::Record;
use self::record_log::RecordLog;
use super::artifact::{Artifact, STORAGE_POLICY};
use super::delivery::Delivery;
use super::history::{History, X_AXIS};
use super::init_args::{NAME, Resume};
use super::model_artifact::ModelCollector;
use super::python_json::{self, Object};
use super::run_files;
use super::run_path::WandbRunPath;
use super::segment::{SEGMENTS_KEY, Segment};
use super::system::{SystemMetrics, SystemMetricsReader};
use super::table::Table;
use crate::format::shell_quote;
use crate::journal::{float, format_time};
use crate::sinks::context::Status;
use crate::text::Line;

/// Follows the run's last attempt until it ends, and returns its exit code. A restarted reporter writes it all again.
pub(crate) fn write_offline(delivery: &Delivery) -> Result<i32> {
    // The attempt's index keeps the folders of two attempts apart if they start within one second.
    let time = delivery.run.last_attempt().header.time + (delivery.run.attempts.len() - 1) as f64;
    let name = format!("offline-run-{}-{}", format_time(time, "%Y%m%d_%H%M%S"), delivery.id());
    let root = delivery.settings.wandb_dir();
    let dir = root.join(&name);
    fs::create_dir_all(&dir).with_context(|| format!("cannot make {}", dir.display()))?;
    let _ = fs::remove_file(root.join("latest-run"));
    let _ = std::os::unix::fs::symlink(&name, root.join("latest-run"));
    delivery.info(format!("offline; to upload the run: wandb sync {}", shell_quote(&dir.to_string_lossy())));
    write_run(delivery, &dir).with_context(|| format!("cannot write {}", dir.display()))
}

fn write_run(delivery: &Delivery, dir: &Path) -> Result<i32> {
    let attempt = delivery.run.last_attempt();
    let file = File::create(dir.join(format!("run-{}.wandb", delivery.id())))?;
    let mut log = RecordLog::new(BufWriter::new(file))?;
    log.write(run_record(delivery))?;
    for record in x_axis_records() {
        log.write(record)?;
    }
    log.write(write_file(dir, run_files::METADATA, &run_files::metadata(delivery)?)?)?;

    let mut records = attempt.records(&delivery.run.dir);
    let mut system = SystemMetricsReader::new(delivery.run);
    let mut models = ModelCollector::new(delivery);
    let path = WandbRunPath {
        entity: delivery.args.path.entity.clone(),
        project: Some(delivery.project().into()),
        id: Some(delivery.id().into()),
    };
    let mut history = History::new(&delivery.args, path, Object::new(), 0, -attempt.header.runtime);
    delivery.ctx.poll(Duration::from_secs(2), || {
        let summary_before = history.summary.clone();
        while let Some(reading) = system.next()? {
            if reading.time >= attempt.header.time {
                log.write(stats_record(reading))?;
            }
        }
        while let Some(record) = records.next()? {
            if let Some(checkpoint) = models.observe(&record, &history) {
                log.write(artifact_record(delivery, checkpoint.read(delivery.ctx)?))?;
            }
            let (time, seq) = (record.header.time, record.header.seq);
            let update = history.feed(record);
            if let Some(table) = update.table {
                write_table(delivery, dir, &table)?.into_iter().try_for_each(|record| log.write(record))?;
            }
            if let Some(row) = update.row {
                log.write(history_record(&row))?;
            }
            for line in update.console {
                log.write(console_record(&line, time))?;
            }
            if seq % 10_000 == 0 {
                delivery.ctx.send(Status::Progress(format!("writing up to event {seq}")));
            }
        }
        // `wandb sync` does not derive the summary from the history.
        if history.summary != summary_before {
            log.write(Record::Summary(proto::Update { update: items(&history.summary) }))?;
        }
        Ok(log.flush()?)
    })?;
    if let Some(model) = models.final_model(&history)? {
        log.write(artifact_record(delivery, model.read(delivery.ctx)?))?;
    }
    log.write(Record::Exit(proto::RunExitRecord { exit_code: history.exit_code }))?;
    log.flush()?;
    Ok(history.exit_code)
}

/// Writes one of the run's files, and returns the record that announces it.
fn write_file(dir: &Path, name: &str, text: &str) -> Result<Record> {
    let path = dir.join("files").join(name);
    fs::create_dir_all(path.parent().expect("the path is inside a folder"))?;
    fs::write(path, text)?;
    Ok(Record::Files(proto::FilesRecord { files: vec![proto::FilesItem { path: name.into() }] }))
}

/// Writes the table's two files, and returns the records that announce them.
fn write_table(delivery: &Delivery, dir: &Path, table: &Table) -> Result<[Record; 2]> {
    let artifact_file = dir.join("artifacts").join(&table.media_path);
    fs::create_dir_all(artifact_file.parent().expect("the path is inside a folder"))?;
    let artifact = table.write_artifact(&artifact_file, delivery.ctx)?;
    Ok([artifact_record(delivery, artifact), write_file(dir, &table.media_path, &table.media_text)?])
}

fn run_record(delivery: &Delivery) -> Record {
    let Delivery { run, args, .. } = delivery;
    let attempt = run.last_attempt();
    let asks_to_resume = args.path.id.is_some() && !matches!(args.resume, None | Some(Resume::Never));
    let joins_another_run = asks_to_resume || run.attempts[0].start.original_run_id.is_some();
    let is_later_attempt =
        run.attempts.iter().filter(|attempt| attempt.start.sinks.is_enabled(NAME)).count() > 1;
    let mut config = delivery.config();
    if !joins_another_run {
        // This lets `shardtune sync` find the rows that `wandb sync` has already sent.
        config.insert(SEGMENTS_KEY.into(), json!([Segment::first(run.id())]));
    }
    Record::Run(proto::RunRecord {
        run_id: delivery.id().into(),
        entity: args.path.entity.clone(),
        project: delivery.project().into(),
        config: Some(proto::Update { update: items(&config) }),
        run_group: args.group.clone(),
        job_type: args.job_type.clone(),
        display_name: args.name.clone(),
        notes: args.notes.clone(),
        tags: args.tags.clone(),
        sweep_id: args.sweep.clone(),
        host: attempt.start.sinks.machine.host.clone(),
        start_time: Some(timestamp(attempt.header.time)),
        resume: joins_another_run || is_later_attempt,
    })
}

/// The records of `define_metric(X_AXIS)` and `define_metric("*", step_metric=X_AXIS, step_sync=True)`.
fn x_axis_records() -> [Record; 2] {
    let axis = proto::MetricRecord {
        name: X_AXIS.into(),
        options: Some(proto::MetricOptions { defined: true, step_sync: false }),
        ..Default::default()
    };
    let others = proto::MetricRecord {
        glob_name: "*".into(),
        step_metric: X_AXIS.into(),
        options: Some(proto::MetricOptions { defined: false, step_sync: true }),
        ..Default::default()
    };
    [axis, others].map(Record::Metric)
}

fn history_record(row: &Object) -> Record {
    let step = proto::HistoryStep { num: row["_step"].as_i64().unwrap_or(0) };
    Record::History(proto::HistoryRecord { item: items(row), step: Some(step) })
}

fn stats_record(reading: SystemMetrics) -> Record {
    let metrics = reading.metrics.into_iter().map(|(key, x)| (key, float::to_json(x))).collect();
    Record::Stats(proto::StatsRecord { timestamp: Some(timestamp(reading.time)), item: items(&metrics) })
}

fn console_record(line: &Line, time: f64) -> Record {
    let output_type = if line.is_stderr() { proto::OutputType::Stderr } else { proto::OutputType::Stdout };
    Record::OutputRaw(proto::OutputRawRecord {
        output_type: output_type.into(),
        timestamp: Some(timestamp(time)),
        line: format!("{line}\n"),
    })
}

/// The record names the files by their paths, so they must stay in place until `wandb sync` reads them.
fn artifact_record(delivery: &Delivery, artifact: Artifact) -> Record {
    let contents = artifact.entries.iter().map(|entry| proto::ArtifactManifestEntry {
        path: entry.name.clone(),
        digest: entry.digest.clone(),
        size: entry.size as i64,
        local_path: entry.path.as_os_str().as_encoded_bytes().into(),
        skip_cache: true,
    });
    let manifest = proto::ArtifactManifest {
        version: 1,
        storage_policy: STORAGE_POLICY.into(),
        contents: contents.collect(),
    };
    Record::Artifact(proto::ArtifactRecord {
        run_id: delivery.id().into(),
        project: delivery.project().into(),
        entity: delivery.args.path.entity.clone(),
        r#type: artifact.kind.into(),
        digest: artifact.digest(),
        name: artifact.collection,
        metadata: artifact.metadata.unwrap_or_default(),
        aliases: artifact.aliases,
        manifest: Some(manifest),
        finalize: true,
        client_id: artifact.client_id,
        sequence_client_id: artifact.sequence_client_id,
    })
}

fn items(object: &Object) -> Vec<proto::Item> {
    let item = |(key, value): (&String, _)| proto::Item {
        key: key.clone(),
        value_json: python_json::to_string(value),
    };
    object.iter().map(item).collect()
}

fn timestamp(time: f64) -> proto::Timestamp {
    proto::Timestamp { seconds: time as i64, nanos: (time.fract() * 1e9) as i32 }
}
