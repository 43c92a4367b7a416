//! The benchmark. Machines differ and drift, so the trainers take turns, and what counts is their ratio.

mod checkpoints;
mod limit;
mod options;
mod table;
mod trainer;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tempfile::NamedTempFile;

use crate::tools::{self, Python, existing_file};
pub(crate) use options::BenchOptions;
use options::{Data, MEMORY_PARTS, Peer, Precision, name};
use table::ResultRow;
use trainer::Bench;

/// What every trainer of one table is asked to do.
#[derive(Clone)]
struct BenchJob {
    model: PathBuf,
    data: PathBuf,
    precision: Precision,
    batch: usize,
    max_length: u16,
    steps: usize,
    warmup: usize,
}

pub(crate) fn run(options: &BenchOptions) -> Result<()> {
    let (steps, warmup) = (options.steps(), options.warmup());
    let (rounds, batch, max_length) = (options.rounds(), options.batch(), options.max_length);
    ensure!(warmup < steps && rounds > 0, "no step would be timed: see --steps, --warmup and --rounds");
    for &ranks in &options.ranks {
        ensure!(
            batch > 0 && batch.is_multiple_of(ranks),
            "--batch {batch} cannot be shared by {ranks} ranks"
        );
    }
    for &peer in options.peers() {
        ensure!(peer.is_trl() || !options.dpo, "the peer {} has no DPO", name(peer));
        ensure!(options.dpo || !peer.precomputes(), "the peer {} needs --dpo", name(peer));
    }
    let baseline = options.baseline.as_deref().map(existing_file).transpose()?;
    let python = Python::pinned()?;
    let binary = options.binary.given_or_release()?;
    if !options.measures_training() {
        if let Some(baseline) = &baseline {
            println!("## The baseline, {}", baseline.display());
            measure_other_cost(options, &python, baseline, rounds)?;
            println!("\n## {}", binary.display());
        }
        return measure_other_cost(options, &python, &binary, rounds);
    }
    let mut needed = options.models();
    needed.extend(options.data().iter().map(|data| data.file().to_owned()));
    let workloads = options.workloads.prepare_with(&python, &needed)?;
    let flags = options.flags.clone();
    let bench = Bench {
        python,
        binary,
        baseline,
        flags,
        dpo: options.dpo,
        avx2: options.avx2,
        widen: options.widen,
        lora: options.lora || options.qlora,
        qlora: options.qlora,
    };

    for &precision in &options.precision {
        let peak = limit::peak_flops(precision).filter(|_| !options.avx2 && !bench.lora);
        for model in &options.models() {
            for &data in options.data() {
                let lora = if bench.qlora {
                    ", QLoRA"
                } else if bench.lora {
                    ", LoRA"
                } else {
                    ""
                };
                let title = format!("{model}, {}, {}{lora}", data.title(), name(precision));
                let model = workloads.join(model);
                let file = workloads.join(data.file());
                // TRL precomputes the reference for a whole file, so every trainer gets just the run's rows.
                let used = options.dpo.then(|| first_rows(&file, batch * steps)).transpose()?;
                let file = used.as_ref().map_or(file, |used| used.path().to_owned());
                let limit = match peak.filter(|_| data == Data::Full) {
                    Some(peak) => Some(limit::SpeedLimit::new(peak, &model, max_length)?),
                    None => None,
                };
                let job = BenchJob { model, data: file, precision, batch, max_length, steps, warmup };
                let rows = measure(&bench, &job, options, rounds)?;
                println!("\n### {title}: {batch} rows a step, steps {} to {steps}, {rounds} x\n", warmup + 1);
                print!("{}", table::render(&rows, limit));
                if options.measures_costs() && options.baseline.is_none() && !options.dpo {
                    let share = 100.0 * bench.reporter_share(options.ranks[0], &job)?;
                    println!("Reporting each step to W&B takes {share:.2}% of the ranks' CPU time.");
                }
            }
        }
    }
    Ok(())
}

fn first_rows(file: &Path, count: usize) -> Result<NamedTempFile> {
    let text = fs::read_to_string(file)?;
    let rows: Vec<_> = text.split_inclusive('\n').take(count).collect();
    ensure!(rows.len() == count, "{} has too few rows for --batch and --steps", file.display());
    let copy = NamedTempFile::with_suffix(".jsonl")?;
    fs::write(&copy, rows.concat())?;
    Ok(copy)
}

/// Runs the measurement that `options` names in place of training speed.
fn measure_other_cost(options: &BenchOptions, python: &Python, binary: &Path, rounds: usize) -> Result<()> {
    let mut script = if let Some(chats) = options.preparation {
        let mut script = python.module("bench.preparation");
        script.args(["--chats", &chats.to_string()]);
        script
    } else if options.journals {
        python.module("bench.journals")
    } else if options.checkpoints {
        let workloads = options.workloads.prepare(python)?;
        checkpoints::run_many(binary, options.ranks[0])?;
        return checkpoints::run(binary, &workloads, options.ranks[0], rounds, &options.flags);
    } else {
        let mut script = python.module("bench.memory");
        script.arg(options.workloads.prepare_with(python, &options.models())?);
        match &options.memory {
            Some(parts) if !parts.is_empty() => script.args(parts),
            _ => script.args(MEMORY_PARTS),
        };
        script.arg("--models").args(options.models());
        script
    };
    tools::run(script.env("SHARDTUNE_BIN", binary))
}

fn measure(bench: &Bench, job: &BenchJob, options: &BenchOptions, rounds: usize) -> Result<Vec<ResultRow>> {
    let mut rows: Vec<_> = options.trainers().into_iter().map(ResultRow::new).collect();
    let mut order: Vec<_> = (0..rows.len()).collect();
    // Two builds differ by little, so their memory is measured in every round. It peaks by the second step.
    let compares_builds = options.baseline.is_some();
    let memory_job = BenchJob { steps: if compares_builds { 2 } else { job.steps }, ..job.clone() };
    for round in 1..=rounds {
        for &index in &order {
            let row = &mut rows[index];
            let timing = bench.time(row.trainer, job)?;
            eprintln!("round {round}: {}: {:.1} tokens/s", row.trainer, timing.tokens_per_second);
            row.timings.push(timing);
            if options.measures_costs() && (round == 1 || compares_builds) {
                row.peak_megabytes.push(bench.peak_megabytes(row.trainer, &memory_job)?);
            }
        }
        // A machine that drifts then favours no trainer.
        order.reverse();
    }
    if options.measures_costs() {
        for row in &mut rows {
            row.planned_megabytes = bench.planned_megabytes(row.trainer, &memory_job)?;
        }
    }
    Ok(rows)
}
