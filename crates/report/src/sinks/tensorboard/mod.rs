//! TensorBoard's event files, as transformers writes them: one for each attempt, under `OUTPUT_DIR/runs`.

mod proto;

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use crc::{CRC_32_ISCSI, Crc};
use prost::Message;

use super::context::{SinkContext, Status};
use super::sink::{Outcome, Sink, SinkOptions};
use crate::journal::{Attempt, Event, Record, Run, Sample, SinkConfig, format_time};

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
    let version = proto::What::FileVersion("brain.Event:2".into());
    write_tfrecord(&mut file, &proto::Event { wall_time: time, step: 0, what: Some(version) })?;
    let mut records = attempt.records(&run.dir);
    ctx.poll(Duration::from_secs(1), || {
        while let Some(record) = records.next()? {
            to_events(&record).iter().try_for_each(|event| write_tfrecord(&mut file, event))?;
            if record.header.seq % 10_000 == 0 {
                ctx.send(Status::Progress(format!("TensorBoard up to event {}", record.header.seq)));
            }
        }
        Ok(file.flush()?)
    })
}

fn to_events(record: &Record) -> Vec<proto::Event> {
    let event = |step: u64, value| proto::Event {
        wall_time: record.header.time,
        step: step as i64,
        what: Some(proto::What::Summary(proto::Summary { value: vec![value] })),
    };
    match &record.event {
        Event::Start(start) => {
            let config = serde_json::Value::from(start.config.clone());
            vec![event(0, text("args/text_summary", format!("{config:#}")))]
        }
        Event::Log(log) => log.logger_metrics().map(|(tag, x)| event(log.step, scalar(tag, x))).collect(),
        // Each prompt has a tag of its own, under which TensorBoard lists its completions by step.
        Event::Samples(samples) => {
            let value = |(number, sample)| text(&format!("samples/{number}/text_summary"), markdown(sample));
            (1..).zip(&samples.samples).map(value).map(|value| event(samples.step, value)).collect()
        }
        _ => Vec::new(),
    }
}

/// TensorBoard renders text as Markdown, so the prompt and the completion are code blocks, which no text can end.
fn markdown(Sample { prompt, text, ending, .. }: &Sample) -> String {
    let code = |text: &str| format!("    {}", text.replace("\r\n", "\n").replace(['\r', '\n'], "\n    "));
    let completion = format!("{text}\n[{ending}]");
    format!("Prompt\n\n{}\n\nCompletion\n\n{}", code(prompt), code(&completion))
}

fn scalar(tag: String, x: f64) -> proto::SummaryValue {
    proto::SummaryValue { tag, value: Some(proto::Value::Simple(x as f32)), metadata: None }
}

/// TensorBoard's text plugin reads a tensor that holds one string.
fn text(tag: &str, text: String) -> proto::SummaryValue {
    let tensor = proto::TensorProto {
        dtype: proto::DT_STRING,
        tensor_shape: Some(proto::TensorShapeProto { dim: vec![proto::Dim { size: 1 }] }),
        string_val: vec![text],
    };
    let plugin_data = Some(proto::PluginData { plugin_name: "text".into() });
    proto::SummaryValue {
        tag: tag.into(),
        value: Some(proto::Value::Tensor(tensor)),
        metadata: Some(proto::SummaryMetadata { plugin_data }),
    }
}

/// A TFRecord is the length and then the data, each followed by its masked checksum.
fn write_tfrecord(file: &mut impl Write, event: &proto::Event) -> io::Result<()> {
    let data = event.encode_to_vec();
    for part in [&(data.len() as u64).to_le_bytes(), data.as_slice()] {
        file.write_all(part)?;
        file.write_all(&CRC_32C.checksum(part).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes())?;
    }
    Ok(())
}
