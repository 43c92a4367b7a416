//! `WANDB_MODE=offline`: a run folder that W&B's own `wandb sync` uploads. Each leg of a run gets its own.
//!
//! Field numbers are those of `Record` in wandb's `wandb_internal.proto`.

mod record_log;

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;

use self::record_log::RecordLog;
use super::artifact::{self, ArtifactCollector, ModelArtifact, STORAGE_POLICY};
use super::delivery::Delivery;
use super::history::{History, X_AXIS, is_stderr};
use super::init_args::{NAME, Resume};
use super::python_json::{self, Object};
use super::run_files;
use super::segment::{SEGMENTS_KEY, Segment};
use super::system::SampleReader;
use crate::journal::{float, format_time, random_id};
use crate::protobuf::{Message, message};
use crate::sinks::context::Status;
use crate::text::shell_quote;

const HISTORY: u32 = 2;
const SUMMARY: u32 = 3;
const FILES: u32 = 6;
const STATS: u32 = 7;
const ARTIFACT: u32 = 8;
const METRIC: u32 = 12;
const OUTPUT_RAW: u32 = 13;
const RUN: u32 = 17;
const EXIT: u32 = 18;

/// Follows the run's last leg until it is over, and returns its exit code. A restart writes it all again.
pub(crate) fn write_offline(delivery: &Delivery) -> Result<i32> {
    // Legs that begin within one second must still differ.
    let time = delivery.run.last_attempt().header.time + (delivery.run.attempts.len() - 1) as f64;
    let name = format!("offline-run-{}-{}", format_time(time, "%Y%m%d_%H%M%S"), delivery.id());
    let root = delivery.settings.wandb_dir();
    let dir = root.join(&name);
    fs::create_dir_all(dir.join("files")).with_context(|| format!("cannot make {}", dir.display()))?;
    let _ = fs::remove_file(root.join("latest-run"));
    let _ = std::os::unix::fs::symlink(&name, root.join("latest-run"));
    delivery.info(format!("offline; to upload the run: wandb sync {}", shell_quote(&dir.to_string_lossy())));
    write_run(delivery, &dir).with_context(|| format!("cannot write {}", dir.display()))
}

fn write_run(delivery: &Delivery, dir: &Path) -> Result<i32> {
    let attempt = delivery.run.last_attempt();
    let mut log =
        RecordLog::new(BufWriter::new(File::create(dir.join(format!("run-{}.wandb", delivery.id())))?))?;
    log.write(encode(RUN, run_record(delivery)).as_ref())?;
    log.write(encode(METRIC, message().bytes(1, X_AXIS).bytes(6, message().int(3, 1))).as_ref())?;
    log.write(
        encode(METRIC, message().bytes(2, "*").bytes(4, X_AXIS).bytes(6, message().int(1, 1))).as_ref(),
    )?;
    fs::write(dir.join("files").join(run_files::METADATA), run_files::metadata(delivery)?)?;
    log.write(encode(FILES, message().bytes(1, message().bytes(1, run_files::METADATA))).as_ref())?;

    let (mut records, mut samples, mut collector) = (
        attempt.records(&delivery.run.dir),
        SampleReader::new(delivery.run),
        ArtifactCollector::new(delivery),
    );
    let mut history = History::new(&delivery.args, Object::new(), 0, -attempt.header.runtime);
    let mut ended = false;
    loop {
        let summary_before = history.summary.clone();
        while let Some(sample) = samples.next()? {
            if sample.time >= attempt.header.time {
                let metrics = sample.metrics.into_iter().map(|(key, x)| (key, float::to_json(x))).collect();
                log.write(
                    encode(STATS, message().bytes(2, timestamp(sample.time)).each(3, items(&metrics)))
                        .as_ref(),
                )?;
            }
        }
        while let Some(record) = records.next()? {
            if let Some(checkpoint) = collector.observe(&record, &history) {
                log.write(encode(ARTIFACT, artifact_record(delivery, &checkpoint)?).as_ref())?;
            }
            let (time, seq) = (record.header.time, record.header.seq);
            let output = history.feed(record);
            if let Some(row) = output.row {
                let step = message().int(1, row["_step"].as_i64().unwrap_or(0));
                log.write(encode(HISTORY, message().each(1, items(&row)).bytes(2, step)).as_ref())?;
            }
            for line in output.console {
                let stream = message().int(1, i64::from(!is_stderr(&line)));
                log.write(
                    encode(OUTPUT_RAW, stream.bytes(2, timestamp(time)).bytes(3, format!("{line}\n")))
                        .as_ref(),
                )?;
            }
            if seq % 10_000 == 0 {
                delivery.ctx.send(Status::Progress(format!("writing up to event {seq}")));
            }
        }
        // `wandb sync` does not work the summary out from the history.
        if history.summary != summary_before {
            log.write(encode(SUMMARY, message().each(1, items(&history.summary))).as_ref())?;
        }
        log.flush()?;
        if ended {
            break;
        }
        ended = delivery.ctx.wait_for_end(Duration::from_secs(2));
    }
    if let Some(model) = collector.final_model(&history)? {
        log.write(encode(ARTIFACT, artifact_record(delivery, &model)?).as_ref())?;
    }
    log.write(encode(EXIT, message().int(1, history.exit_code.into())).as_ref())?;
    log.flush()?;
    Ok(history.exit_code)
}

fn run_record(delivery: &Delivery) -> Message {
    let (args, attempt) = (&delivery.args, delivery.run.last_attempt());
    let is_asked_to = args.path.id.is_some() && !matches!(args.resume, None | Some(Resume::Never));
    let joins_another = is_asked_to || delivery.run.attempts[0].start.original_run_id.is_some();
    let goes_on =
        delivery.run.attempts.iter().filter(|attempt| attempt.start.sinks.is_enabled(NAME)).count() > 1;
    let mut config = delivery.config();
    if !joins_another {
        // With this, `shardtune sync` after `wandb sync` finds its rows there.
        config.insert(SEGMENTS_KEY.into(), json!([Segment::first(delivery.run.id())]));
    }
    message()
        .bytes(1, delivery.id())
        .each(2, &args.path.entity)
        .bytes(3, delivery.project())
        .bytes(4, message().each(1, items(&config)))
        .each(6, &args.group)
        .each(7, &args.job_type)
        .each(8, &args.name)
        .each(9, &args.notes)
        .each(10, &args.tags)
        .each(12, &args.sweep)
        .bytes(13, &attempt.start.sinks.machine.host)
        .bytes(17, timestamp(attempt.header.time))
        .int(24, i64::from(joins_another || goes_on))
}

/// The files stay where they are until `wandb sync` reads them.
fn artifact_record(delivery: &Delivery, snapshot: &ModelArtifact) -> Result<Message> {
    let entries = snapshot.entries(delivery.ctx)?;
    let contents = entries.iter().map(|entry| {
        let described = message().bytes(1, &entry.name).bytes(2, &entry.digest).int(4, entry.size as i64);
        described.bytes(6, entry.path.as_os_str().as_encoded_bytes()).int(8, 1)
    });
    Ok(message()
        .bytes(1, delivery.id())
        .bytes(2, delivery.project())
        .each(3, &delivery.args.path.entity)
        .bytes(4, "model")
        .bytes(5, &snapshot.collection)
        .bytes(6, artifact::digest(&entries))
        .bytes(8, python_json::object_to_string(&snapshot.metadata))
        .each(11, snapshot.aliases.iter().map(String::as_str).chain(["latest"]))
        .bytes(12, message().int(1, 1).bytes(2, STORAGE_POLICY).each(4, contents))
        .int(14, 1)
        .bytes(15, random_id(128))
        .bytes(16, random_id(128)))
}

fn encode(field: u32, content: Message) -> Message {
    message().bytes(field, content)
}

fn items(object: &Object) -> impl Iterator<Item = Message> {
    object.iter().map(|(key, value)| message().bytes(1, key).bytes(16, python_json::to_string(value)))
}

fn timestamp(time: f64) -> Message {
    message().int(1, time as i64).int(2, (time.fract() * 1e9) as i64)
}
