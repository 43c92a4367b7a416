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

use super::artifact::STORAGE_POLICY;
use super::place::{STRETCHES_KEY, Stretch};
use super::rows::{Object, Rows, X_AXIS, is_stderr};
use super::snapshot::{self, Snapshot, Snapshots};
use super::system::Samples;
use super::target::Resume;
use super::{Job, dialect, files, quote};
use crate::journal::{format_time, random_id};
use crate::link::Status;
use crate::number;
use crate::protobuf::{Message, message};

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
pub(crate) fn write_offline(job: &Job) -> Result<i32> {
    // Legs that begin within one second must still differ.
    let time = job.run.last().stamp.time + (job.run.legs.len() - 1) as f64;
    let name = format!("offline-run-{}-{}", format_time(time, "%Y%m%d_%H%M%S"), job.id());
    let root = job.settings.wandb_dir();
    let dir = root.join(&name);
    fs::create_dir_all(dir.join("files")).with_context(|| format!("cannot make {}", dir.display()))?;
    let _ = fs::remove_file(root.join("latest-run"));
    let _ = std::os::unix::fs::symlink(&name, root.join("latest-run"));
    job.say(format!("offline; to upload the run: wandb sync {}", quote(&dir.to_string_lossy())));
    write_run(job, &dir).with_context(|| format!("cannot write {}", dir.display()))
}

fn write_run(job: &Job, dir: &Path) -> Result<i32> {
    let leg = job.run.last();
    let mut log = RecordLog::new(BufWriter::new(File::create(dir.join(format!("run-{}.wandb", job.id())))?))?;
    log.write(RUN, run_record(job))?;
    log.write(METRIC, message().bytes(1, X_AXIS).bytes(6, message().int(3, 1)))?;
    log.write(METRIC, message().bytes(2, "*").bytes(4, X_AXIS).bytes(6, message().int(1, 1)))?;
    fs::write(dir.join("files").join(files::METADATA), files::metadata(job)?)?;
    log.write(FILES, message().bytes(1, message().bytes(1, files::METADATA)))?;

    let (mut records, mut samples, mut snapshots) =
        (leg.records(&job.run.dir), Samples::new(job.run), Snapshots::new(job));
    let mut rows = Rows::new(&job.target, Object::new(), 0, -leg.stamp.runtime);
    let mut over = false;
    loop {
        let summary_before = rows.summary.clone();
        while let Some(sample) = samples.next()? {
            if sample.time >= leg.stamp.time {
                let metrics = sample.metrics.into_iter().map(|(key, x)| (key, number(x))).collect();
                log.write(STATS, message().bytes(2, timestamp(sample.time)).each(3, items(&metrics)))?;
            }
        }
        while let Some(record) = records.next()? {
            if let Some(checkpoint) = snapshots.observe(&record, &rows) {
                log.write(ARTIFACT, artifact_record(job, &checkpoint)?)?;
            }
            let (time, seq) = (record.stamp.time, record.stamp.seq);
            let output = rows.feed(record);
            if let Some(row) = output.row {
                let step = message().int(1, row["_step"].as_i64().unwrap_or(0));
                log.write(HISTORY, message().each(1, items(&row)).bytes(2, step))?;
            }
            for line in output.console {
                let stream = message().int(1, i64::from(!is_stderr(&line)));
                log.write(OUTPUT_RAW, stream.bytes(2, timestamp(time)).bytes(3, format!("{line}\n")))?;
            }
            if seq % 10_000 == 0 {
                job.link.tell(Status::Progress(format!("writing up to event {seq}")));
            }
        }
        // `wandb sync` does not work the summary out from the history.
        if rows.summary != summary_before {
            log.write(SUMMARY, message().each(1, items(&rows.summary)))?;
        }
        log.out.flush()?;
        if over {
            break;
        }
        over = job.link.nap(Duration::from_secs(2));
    }
    if let Some(model) = snapshots.final_model(&rows)? {
        log.write(ARTIFACT, artifact_record(job, &model)?)?;
    }
    log.write(EXIT, message().int(1, rows.exit_code.into()))?;
    log.out.flush()?;
    Ok(rows.exit_code)
}

fn run_record(job: &Job) -> Message {
    let (target, leg) = (&job.target, job.run.last());
    let is_asked_to = target.address.id.is_some() && !matches!(target.resume, None | Some(Resume::Never));
    let joins_another = is_asked_to || job.run.legs[0].start.original_run_id.is_some();
    let goes_on = job.run.legs.iter().filter(|leg| leg.start.sinks.wandb.is_some()).count() > 1;
    let mut config = job.config();
    if !joins_another {
        // With this, `shardtune sync` after `wandb sync` finds its rows there.
        config.insert(STRETCHES_KEY.into(), json!([Stretch::first(job.run.id())]));
    }
    message()
        .bytes(1, job.id())
        .each(2, &target.address.entity)
        .bytes(3, job.project())
        .bytes(4, message().each(1, items(&config)))
        .each(6, &target.group)
        .each(7, &target.job_type)
        .each(8, &target.name)
        .each(9, &target.notes)
        .each(10, &target.tags)
        .each(12, &target.sweep)
        .bytes(13, &leg.start.sinks.machine.host)
        .bytes(17, timestamp(leg.stamp.time))
        .int(24, i64::from(joins_another || goes_on))
}

/// The files stay where they are until `wandb sync` reads them.
fn artifact_record(job: &Job, snapshot: &Snapshot) -> Result<Message> {
    let entries = snapshot.entries(job.link)?;
    let contents = entries.iter().map(|entry| {
        let described = message().bytes(1, &entry.name).bytes(2, &entry.digest).int(4, entry.size as i64);
        described.bytes(6, entry.path.as_os_str().as_encoded_bytes()).int(8, 1)
    });
    Ok(message()
        .bytes(1, job.id())
        .bytes(2, job.project())
        .each(3, &job.target.address.entity)
        .bytes(4, "model")
        .bytes(5, &snapshot.collection)
        .bytes(6, snapshot::digest(&entries))
        .bytes(8, dialect::object_to_string(&snapshot.metadata))
        .each(11, snapshot.aliases.iter().map(String::as_str).chain(["latest"]))
        .bytes(12, message().int(1, 1).bytes(2, STORAGE_POLICY).each(4, contents))
        .int(14, 1)
        .bytes(15, random_id(128))
        .bytes(16, random_id(128)))
}

fn items(object: &Object) -> impl Iterator<Item = Message> {
    object.iter().map(|(key, value)| message().bytes(1, key).bytes(16, dialect::to_string(value)))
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
