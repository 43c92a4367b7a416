//! `shardtune doctor`: what this machine has, and whether it computes and communicates correctly.
//!
//! Each part runs in processes of its own, so that a crash or a hang fails only that part.

mod checklist;
mod collectives;
mod gpu_kernels;
mod process;
mod training;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Arg, ArgMatches, Command, value_parser};
use comm::Identity;
use config::options::Device;
use kernels::{Backend, Cpu, Dtype, Isa, conformance};
use train::Gpus;

use super::args::{device, device_of, option};
use crate::console::print;
use crate::subprocess;
use checklist::Checklist;
use gpu_kernels::CURSOR;
use process::{CheckProcess, FAILURE_PRINTED};

pub(super) const NAME: &str = "doctor";

pub(super) fn command() -> Command {
    Command::new(NAME).about("Show this machine's CPU, GPUs and libraries, and check that they work").args([
        device("What to check"),
        option("num_processes", "N", "Ranks to check together [default: one for each GPU, or 2 on the CPU]")
            .value_parser(value_parser!(u8).range(1..)),
        Arg::new("part").long("part").hide(true),
        Arg::new(CURSOR).long(CURSOR).value_parser(value_parser!(PathBuf)).hide(true),
    ])
}

pub(super) fn run(matches: &ArgMatches) -> Result<()> {
    let device = device_of(matches)?;
    let mut checklist = Checklist::default();
    if let Some(part) = matches.get_one::<String>("part") {
        if let Err(error) = run_part(part, device, matches.get_one(CURSOR), &mut checklist) {
            checklist.record(part, Err(error));
        }
        std::process::exit(if checklist.failed { FAILURE_PRINTED } else { 0 });
    }

    checklist.record("CPU", cpu().map(|cpu| cpu.describe()));
    let gpus = list_gpus(device, &mut checklist);
    spawn_part("kernels", "cpu", 1, &mut checklist);
    let (device, ranks) = if gpus > 0 { ("cuda", gpus) } else { ("cpu", 2) };
    let ranks = matches.get_one::<u8>("num_processes").map_or(ranks, |&ranks| ranks.into());
    if gpus > 0
        && let Err(error) = gpu_kernels::check(&mut checklist)
    {
        checklist.record("kernels", Err(error));
    }
    if let Err(error) = training::check(device, ranks, &mut checklist) {
        checklist.record("training", Err(error));
    }
    if ranks > 1 {
        spawn_part("collectives", device, ranks, &mut checklist);
    }
    ensure!(!checklist.failed, "some checks failed");
    print("All checks passed.\n")
}

/// Runs a part in a process for each of `ranks`. The processes print their own results.
fn spawn_part(part: &str, device: &str, ranks: usize, checklist: &mut Checklist) {
    let job = format!("doctor-{}", std::process::id());
    let spawn = |rank| {
        let mut command = subprocess::shardtune(NAME)?;
        command.args(["--part", part, "--device", device]);
        CheckProcess::spawn(command.envs(Identity::on_one_machine(rank, ranks, &job).variables()))
    };
    match (0..ranks).map(spawn).collect::<Result<Vec<_>>>().and_then(CheckProcess::wait_all) {
        Ok(passed) => checklist.failed |= !passed,
        Err(error) => checklist.record(part, Err(error)),
    }
}

fn cpu() -> Result<Cpu> {
    Cpu::new(Isa::choose()?, std::thread::available_parallelism()?.get())
}

/// Lists the GPUs and their libraries, and returns how many of them can be checked.
fn list_gpus(device: Device, checklist: &mut Checklist) -> usize {
    let gpus = match Gpus::choose(device, None) {
        Ok(gpus) if !gpus.gpu_infos().is_empty() => gpus,
        none => {
            let detail = if device == Device::Cpu { "not looked for" } else { "none" };
            checklist.record("GPUs", none.map(|_| detail.to_owned()));
            return 0;
        }
    };
    let gpu_infos = gpus.gpu_infos();
    gpu_infos.iter().for_each(|gpu_info| {
        checklist.record(&format!("GPU {}", gpu_info.ordinal), Ok(gpu_info.to_string()))
    });
    for library in cuda::libraries(gpu_infos.len() > 1) {
        match library {
            Ok(found) => {
                checklist.record(found.name, Ok(format!("{}, {}", found.version, found.path.display())))
            }
            Err(error) => checklist.record("libraries", Err(error)),
        }
    }
    // Without the libraries, each part would only say the same again.
    if cuda::libraries(false).iter().all(Result::is_ok) { gpu_infos.len() } else { 0 }
}

fn run_part(part: &str, device: Device, cursor: Option<&PathBuf>, checklist: &mut Checklist) -> Result<()> {
    let identity = Identity::discover()?;
    let gpu_info = Gpus::take(device, None, &identity)?;
    if part == "collectives" {
        return collectives::check(&identity, gpu_info.as_ref(), checklist);
    }
    if let Some((gpu_info, cursor)) = gpu_info.zip(cursor) {
        return gpu_kernels::run_until_failure(&gpu_info, cursor, checklist);
    }
    for (dtype, label) in [(Dtype::F32, "fp32"), (Dtype::Bf16, "bf16")] {
        let mut outcomes = conformance::check(&cpu()?, dtype).into_iter();
        let outcome = outcomes.try_for_each(|(name, outcome)| outcome.context(name));
        checklist.record(&format!("CPU kernels in {label}"), outcome.map(|()| String::new()));
    }
    Ok(())
}
