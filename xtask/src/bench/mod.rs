//! The benchmark. Machines differ and drift, so the trainers take turns, and what counts is their ratio.

mod checkpoints;
mod comparison;
mod costs;
mod job;
mod journal;
mod limit;
mod options;
mod peak;
mod process_group;
mod rounds;
mod run;
mod table;
mod timeline;
mod trainer;

use std::path::Path;

use anyhow::Result;

use crate::tools::{self, Python, existing_file};
use comparison::Comparison;
use job::BenchJob;
pub(crate) use options::BenchOptions;
use options::{Data, MEMORY_PARTS, Peer, Precision, Schedule, name};
use table::Table;
use trainer::Bench;

pub(crate) fn run(options: &BenchOptions) -> Result<()> {
    if options.measures_training() {
        options.data().iter().try_for_each(|&data| job::validate(options, data))?;
    }
    let baseline = options.baseline.as_deref().map(existing_file).transpose()?;
    let python = Python::pinned()?;
    let binary = options.binary.given_or_release()?;
    if !options.measures_training() {
        if let Some(baseline) = &baseline {
            println!("## The baseline, {}", baseline.display());
            measure_other_cost(options, &python, baseline)?;
            println!("\n## {}", binary.display());
        }
        return measure_other_cost(options, &python, &binary);
    }
    let mut needed = Vec::new();
    for &data in options.data() {
        needed.extend(options.models(data));
        needed.push(data.file().to_owned());
    }
    let workloads = options.workloads.prepare_with(&python, &needed)?;
    let bench = Bench {
        python,
        binary,
        baseline,
        flags: options.flags.clone(),
        dpo: options.dpo,
        avx2: options.avx2,
        widen: options.widen,
        lora: options.lora || options.qlora,
        qlora: options.qlora,
    };
    for &precision in &options.precision {
        for &data in options.data() {
            for model in options.models(data) {
                let job = BenchJob::new(options, &workloads, &model, data, precision)?;
                measure_training(options, &bench, &job)?;
            }
        }
    }
    Ok(())
}

/// Each other trainer runs beside the first, so that no more than two hold memory at once.
fn measure_training(options: &BenchOptions, bench: &Bench, job: &BenchJob) -> Result<()> {
    let trainers = options.trainers(job.data);
    let compare = |pair: &[_]| Comparison::measure(bench, pair, job, &options.schedule);
    let comparisons = match trainers[1..] {
        [] => vec![compare(&trainers)?],
        ref others => others.iter().map(|&other| compare(&[trainers[0], other])).collect::<Result<_>>()?,
    };
    let mut table = Table::new(&trainers, &comparisons);
    if options.measures_costs() {
        // Two builds differ by little, so their memory has a spread too.
        let runs = if options.baseline.is_some() { rounds::PARTS } else { 1 };
        for row in &mut table.rows {
            row.peak_megabytes =
                (0..runs).map(|_| bench.peak_megabytes(row.trainer, job)).collect::<Result<_>>()?;
            row.planned_megabytes = bench.planned_megabytes(row.trainer, job)?;
        }
    }
    print!("{}", table.render(job, &options.schedule));
    if options.measures_costs() && options.baseline.is_none() && !options.dpo {
        let share = 100.0 * bench.reporter_share(trainers[0], job)?;
        println!("Reporting each step to W&B takes {share:.2}% of the ranks' CPU time.");
    }
    Ok(())
}

/// Runs the measurement that `options` names in place of training speed.
fn measure_other_cost(options: &BenchOptions, python: &Python, binary: &Path) -> Result<()> {
    let mut script = if let Some(chats) = options.preparation {
        let mut script = python.module("bench.preparation");
        script.args(["--chats", &chats.to_string()]);
        script
    } else if options.journals {
        python.module("bench.journals")
    } else if options.generation {
        let mut script = python.module("bench.generation");
        script.arg(options.workloads.prepare(python)?);
        script
    } else if options.checkpoints {
        let workloads = options.workloads.prepare(python)?;
        checkpoints::run_many(binary, options.ranks[0])?;
        return checkpoints::run(
            binary,
            &workloads,
            options.ranks[0],
            options.schedule.rounds,
            &options.flags,
        );
    } else {
        let mut script = python.module("bench.memory");
        script.arg(options.workloads.prepare_with(python, &options.models(Data::Full))?);
        match &options.memory {
            Some(parts) if !parts.is_empty() => script.args(parts),
            _ => script.args(MEMORY_PARTS),
        };
        script.arg("--models").args(options.models(Data::Full));
        script
    };
    tools::run(script.env("SHARDTUNE_BIN", binary))
}
