//! TensorBoard's event files, as transformers writes them: one for each attempt, under `OUTPUT_DIR/runs`.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use crc::{CRC_32_ISCSI, Crc};

use super::context::{SinkContext, Status};
use super::sink::{Outcome, Sink, SinkOptions};
use crate::journal::{Attempt, Event, Record, Run, SinkConfig, format_time};
use crate::protobuf::{Message, message};

pub(super) const NAME: &str = "tensorboard";

static CRC_32C: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);

pub(crate) struct TensorBoard;

impl Sink for TensorBoard {
    fn configure(&self, _: &SinkOptions, config: &mut SinkConfig) -> Result<()> {
        config.enable(NAME, true);
        Ok(())
    }

    fn follow(&self, run: &Run, ctx: &SinkContext) -> Result<Outcome> {
        write_last_attempt(run, ctx).context("TensorBoard's file is incomplete")?;
        Ok(Outcome::Delivered)
    }

    fn written_files(&self, output_dir: &Path, runs: &[Run]) -> Vec<PathBuf> {
        let files = runs.iter().flat_map(|run| &run.attempts).map(event_file);
        files.map(|(folder, name)| folder.join(name)).filter(|file| output_dir.join(file).is_file()).collect()
    }

    fn bytes_per_log_entry(&self, ranks: usize) -> usize {
        // Each rank adds a scalar for its peak memory.
        640 + 72 * ranks
    }
}

/// The folder of an attempt's event file, relative to the output folder, and the file's name.
fn event_file(attempt: &Attempt) -> (PathBuf, String) {
    let (header, host) = (&attempt.header, attempt.start.sinks.machine.host.replace('/', "_"));
    let folder = Path::new("runs").join(format!("{}_{host}", format_time(header.time, "%b%d_%H-%M-%S")));
    (folder, format!("events.out.tfevents.{}.{host}.{}.{}", header.time as u64, header.run, header.seq))
}

fn write_last_attempt(run: &Run, ctx: &SinkContext) -> Result<()> {
    let attempt = run.last_attempt();
    let (time, (folder, name)) = (attempt.header.time, event_file(attempt));
    let dir = match std::env::var_os("TENSORBOARD_LOGGING_DIR").filter(|dir| !dir.is_empty()) {
        Some(dir) => PathBuf::from(dir),
        None => run.dir.join(folder),
    };
    let path = dir.join(name);
    // A restart writes the same bytes over the old ones, so a TensorBoard that is reading notices nothing.
    let opened = fs::create_dir_all(&dir)
        .and_then(|()| File::options().write(true).create(true).truncate(false).open(&path));
    let mut file = BufWriter::new(opened.with_context(|| format!("cannot write {}", path.display()))?);
    write_record(&mut file, message().double(1, time).bytes(3, "brain.Event:2"))?;
    let (mut records, mut ended) = (attempt.records(&run.dir), false);
    loop {
        while let Some(record) = records.next()? {
            events(&record).into_iter().try_for_each(|event| write_record(&mut file, event))?;
            if record.header.seq % 10_000 == 0 {
                ctx.send(Status::Progress(format!("TensorBoard up to event {}", record.header.seq)));
            }
        }
        file.flush()?;
        if ended {
            return Ok(());
        }
        ended = ctx.wait_for_end(Duration::from_secs(1));
    }
}

/// Field numbers are those of TensorFlow's `Event`, `Summary` and `TensorProto`.
fn events(record: &Record) -> Vec<Message> {
    let event = |step: u64, value| {
        message().double(1, record.header.time).int(2, step as i64).bytes(5, message().bytes(1, value))
    };
    match &record.event {
        Event::Start(start) => {
            const STRING: i64 = 7;
            let text = format!("{:#}", serde_json::Value::from(start.config.clone()));
            let shape = message().bytes(2, message().int(1, 1));
            let tensor = message().int(1, STRING).bytes(2, shape).bytes(8, text);
            let plugin = message().bytes(1, message().bytes(1, "text"));
            vec![event(0, message().bytes(1, "args/text_summary").bytes(8, tensor).bytes(9, plugin))]
        }
        Event::Log(log) => log
            .logger_metrics()
            .map(|(tag, x)| event(log.step, message().bytes(1, tag).float(2, x as f32)))
            .collect(),
        _ => Vec::new(),
    }
}

/// A TFRecord: the length and the data, each followed by its masked checksum.
fn write_record(file: &mut impl Write, event: Message) -> io::Result<()> {
    for part in [&(event.as_ref().len() as u64).to_le_bytes(), event.as_ref()] {
        file.write_all(part)?;
        file.write_all(&CRC_32C.checksum(part).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes())?;
    }
    Ok(())
}
