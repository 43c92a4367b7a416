//! `WANDB_MODE=offline`: a run folder that W&B's own `wandb sync` uploads. Each leg of a run gets its own.
//!
//! Field numbers are those of `Record` in wandb's `wandb_internal.proto`.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use crc::{CRC_32_ISO_HDLC, Crc};
use serde_json::json;

use crate::journal::{float, format_time, random_id};
use crate::protobuf::{Message, message};
use crate::sinks::context::Status;
use crate::sinks::wandb::artifact::{self, ArtifactCollector, ModelArtifact};
use crate::sinks::wandb::delivery::{Delivery, Resume};
use crate::sinks::wandb::history::{History, Object, X_AXIS, is_stderr};
use crate::sinks::wandb::online::artifact_upload::STORAGE_POLICY;
use crate::sinks::wandb::online::remote_run::{SEGMENTS_KEY, Segment};
use crate::sinks::wandb::online::run_files;
use crate::sinks::wandb::system::SampleReader;
use crate::sinks::wandb::{python_json, shell_quote};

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
    let time = delivery.run.last().header.time + (delivery.run.attempts.len() - 1) as f64;
    let name = format!("offline-run-{}-{}", format_time(time, "%Y%m%d_%H%M%S"), delivery.id());
    let root = delivery.settings.wandb_dir();
    let dir = root.join(&name);
    fs::create_dir_all(dir.join("files")).with_context(|| format!("cannot make {}", dir.display()))?;
    let _ = fs::remove_file(root.join("latest-run"));
    let _ = std::os::unix::fs::symlink(&name, root.join("latest-run"));
    delivery.say(format!("offline; to upload the run: wandb sync {}", shell_quote(&dir.to_string_lossy())));
    write_run(delivery, &dir).with_context(|| format!("cannot write {}", dir.display()))
}

fn write_run(delivery: &Delivery, dir: &Path) -> Result<i32> {
    let attempt = delivery.run.last();
    let mut log =
        RecordLog::new(BufWriter::new(File::create(dir.join(format!("run-{}.wandb", delivery.id())))?))?;
    log.write(RUN, run_record(delivery))?;
    log.write(METRIC, message().bytes(1, X_AXIS).bytes(6, message().int(3, 1)))?;
    log.write(METRIC, message().bytes(2, "*").bytes(4, X_AXIS).bytes(6, message().int(1, 1)))?;
    fs::write(dir.join("files").join(run_files::METADATA), run_files::metadata(delivery)?)?;
    log.write(FILES, message().bytes(1, message().bytes(1, run_files::METADATA)))?;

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
                log.write(STATS, message().bytes(2, timestamp(sample.time)).each(3, items(&metrics)))?;
            }
        }
        while let Some(record) = records.next()? {
            if let Some(checkpoint) = collector.observe(&record, &history) {
                log.write(ARTIFACT, artifact_record(delivery, &checkpoint)?)?;
            }
            let (time, seq) = (record.header.time, record.header.seq);
            let output = history.feed(record);
            if let Some(row) = output.row {
                let step = message().int(1, row["_step"].as_i64().unwrap_or(0));
                log.write(HISTORY, message().each(1, items(&row)).bytes(2, step))?;
            }
            for line in output.console {
                let stream = message().int(1, i64::from(!is_stderr(&line)));
                log.write(OUTPUT_RAW, stream.bytes(2, timestamp(time)).bytes(3, format!("{line}\n")))?;
            }
            if seq % 10_000 == 0 {
                delivery.ctx.send(Status::Progress(format!("writing up to event {seq}")));
            }
        }
        // `wandb sync` does not work the summary out from the history.
        if history.summary != summary_before {
            log.write(SUMMARY, message().each(1, items(&history.summary)))?;
        }
        log.out.flush()?;
        if ended {
            break;
        }
        ended = delivery.ctx.wait_for_end(Duration::from_secs(2));
    }
    if let Some(model) = collector.final_model(&history)? {
        log.write(ARTIFACT, artifact_record(delivery, &model)?)?;
    }
    log.write(EXIT, message().int(1, history.exit_code.into()))?;
    log.out.flush()?;
    Ok(history.exit_code)
}

fn run_record(delivery: &Delivery) -> Message {
    let (args, attempt) = (&delivery.args, delivery.run.last());
    let is_asked_to = args.address.id.is_some() && !matches!(args.resume, None | Some(Resume::Never));
    let joins_another = is_asked_to || delivery.run.attempts[0].start.original_run_id.is_some();
    let goes_on =
        delivery.run.attempts.iter().filter(|attempt| attempt.start.sinks.wandb.is_some()).count() > 1;
    let mut config = delivery.config();
    if !joins_another {
        // With this, `shardtune sync` after `wandb sync` finds its rows there.
        config.insert(SEGMENTS_KEY.into(), json!([Segment::first(delivery.run.id())]));
    }
    message()
        .bytes(1, delivery.id())
        .each(2, &args.address.entity)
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
        .each(3, &delivery.args.address.entity)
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

fn items(object: &Object) -> impl Iterator<Item = Message> {
    object.iter().map(|(key, value)| message().bytes(1, key).bytes(16, python_json::to_string(value)))
}

fn timestamp(time: f64) -> Message {
    message().int(1, time as i64).int(2, (time.fract() * 1e9) as i64)
}

/// LevelDB's log format, with W&B's header and checksum: records cut into chunks that never cross a block.
struct RecordLog<W> {
    out: W,
    /// Bytes written to the present block.
    used: usize,
}

impl<W: Write> RecordLog<W> {
    const BLOCK: usize = 32_768;
    const CHUNK_HEADER: usize = 7;

    fn new(mut out: W) -> io::Result<Self> {
        let header = b":W&B\xE1\xBE\0";
        out.write_all(header)?;
        Ok(Self { out, used: header.len() })
    }

    fn write(&mut self, field: u32, content: Message) -> io::Result<()> {
        static CRC_32: Crc<u32> = Crc::<u32>::new(&CRC_32_ISO_HDLC);
        let record = message().bytes(field, content);
        let (mut rest, mut is_first) = (record.as_ref(), true);
        while !rest.is_empty() {
            if Self::BLOCK - self.used < Self::CHUNK_HEADER {
                self.out.write_all(&[0; 7][..Self::BLOCK - self.used])?;
                self.used = 0;
            }
            let payload;
            (payload, rest) = rest.split_at(rest.len().min(Self::BLOCK - self.used - Self::CHUNK_HEADER));
            let kind = match (std::mem::take(&mut is_first), rest.is_empty()) {
                (true, true) => 1,
                (true, false) => 2,
                (false, false) => 3,
                (false, true) => 4,
            };
            let body = [&[kind], payload].concat();
            self.out.write_all(&CRC_32.checksum(&body).to_le_bytes())?;
            self.out.write_all(&(payload.len() as u16).to_le_bytes())?;
            self.out.write_all(&body)?;
            self.used += Self::CHUNK_HEADER + payload.len();
        }
        Ok(())
    }
}
