//! What saving and resuming cost: each rank's peak memory, and time beside a plain synced write.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::Value;
use tempfile::TempDir;

use super::rounds::median;
use crate::tools::{cache, fixtures, json_lines, output};

/// Rows this short need next to no activations, so that their memory cannot hide a save's.
const FLAGS: &str = "sft --max_length=8 --per_device_train_batch_size=1 --max_steps=2 --logging_steps=1";

pub(super) fn run(
    binary: &Path,
    workloads: &Path,
    ranks: usize,
    rounds: usize,
    flags: &[String],
) -> Result<()> {
    let scratch = TempDir::new_in(cache()?)?;
    let train = |out: &str, saving: &str| -> Result<Vec<Value>> {
        let mut command = Command::new(binary);
        command.current_dir(&scratch).args(FLAGS.split(' ')).args(saving.split(' ')).args(flags);
        command.arg("--model_name_or_path").arg(workloads.join("opt-350m"));
        command.arg("--dataset_name").arg(workloads.join("full.jsonl"));
        output(command.args([format!("--output_dir={out}"), format!("--num_processes={ranks}")]))?;
        Ok(json_lines(&fs::read_to_string(scratch.path().join(out).join("events.jsonl"))?).collect())
    };
    let plain = train("plain", "--save_strategy=no")?;
    let parameters = plain[0]["plan"]["trainable_parameters"].as_u64().context("the journal has no plan")?;
    let bytes = 3 * 4 * parameters;
    let (mut saves, mut writes, mut saved) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..rounds {
        // Freeing blocks is work for the disk too, which must be over before anything is timed.
        _ = fs::remove_dir_all(scratch.path().join("saved"));
        output(&mut Command::new("sync"))?;
        saved = train("saved", "--save_steps=1")?;
        saves.extend(save_seconds(&saved));
        for name in ["saved/a", "saved/b"] {
            writes.push(synced_write(&scratch.path().join(name), bytes)?);
        }
    }
    let resumed = train("resumed", "--save_strategy=no --resume_from_checkpoint=saved/checkpoint-1")?;

    println!("\n### opt-350m, checkpoints of {} MiB from {ranks} rank(s)\n", bytes >> 20);
    println!("| run | peak MiB of each rank | largest rise |\n|---|---|---|");
    for (name, events) in [("no checkpoints", &plain), ("saving", &saved), ("resuming", &resumed)] {
        let rises = peaks(events)?.into_iter().zip(peaks(&plain)?).map(|(peak, plain)| peak / plain - 1.0);
        let listed: Vec<_> = peaks(events)?.iter().map(|peak| format!("{:.0}", peak / 1048576.0)).collect();
        println!("| {name} | {} | {:+.1}% |", listed.join(", "), 100.0 * rises.fold(f64::MIN, f64::max));
    }
    saves.sort_by(f64::total_cmp);
    writes.sort_by(f64::total_cmp);
    let ratio = median(&saves) / median(&writes);
    println!(
        "\nSaves took {saves:.2?} s, and plain synced writes {writes:.2?} s. The medians' ratio is {ratio:.2}."
    );
    Ok(())
}

/// Saves a tiny model after each step, and compares the last saves with the first.
pub(super) fn run_many(binary: &Path, ranks: usize) -> Result<()> {
    const STEPS: usize = 2000;
    let scratch = TempDir::new_in(cache()?)?;
    let case = fixtures().join("format-1");
    let mut command = Command::new(binary);
    command.current_dir(&scratch).args(FLAGS.split(' ')).args(["--output_dir=out", "--save_steps=1"]);
    command.arg("--model_name_or_path").arg(case.join("out/checkpoint-2"));
    command.arg("--dataset_name").arg(case.join("train.jsonl"));
    output(command.args([format!("--max_steps={STEPS}"), format!("--num_processes={ranks}")]))?;

    let events: Vec<Value> =
        json_lines(&fs::read_to_string(scratch.path().join("out/events.jsonl"))?).collect();
    let saves = save_seconds(&events);
    let [first, last] = [&saves[..STEPS / 10], &saves[STEPS - STEPS / 10..]].map(|saves| 1e3 * median(saves));
    println!(
        "Of {STEPS} saves of a tiny model, the first tenth took {first:.1} ms each and the last tenth {last:.1} ms. \
         The medians' ratio is {:.2}.",
        last / first
    );
    Ok(())
}

/// Returns each rank's peak memory at the last step, which follows the first save or the resume.
fn peaks(events: &[Value]) -> Result<Vec<f64>> {
    let peaks = events.iter().rev().find_map(|event| event["peak_memory"].as_array());
    Ok(peaks.context("no peak was logged")?.iter().filter_map(Value::as_f64).collect())
}

/// Returns how long each save took. A save begins at the event before the one that announces it.
fn save_seconds(events: &[Value]) -> Vec<f64> {
    let saves = events.windows(2).filter(|pair| pair[1]["checkpoint"].is_string());
    saves.filter_map(|pair| Some(pair[1]["time"].as_f64()? - pair[0]["time"].as_f64()?)).collect()
}

/// Returns the seconds that it takes to write one file from start to end and sync it.
fn synced_write(path: &Path, bytes: u64) -> Result<f64> {
    let mut piece = vec![0; 1 << 20];
    fastrand::fill(&mut piece);
    let (start, mut file) = (Instant::now(), File::create(path)?);
    (0..bytes.div_ceil(piece.len() as u64)).try_for_each(|_| file.write_all(&piece))?;
    file.sync_all()?;
    Ok(start.elapsed().as_secs_f64())
}
