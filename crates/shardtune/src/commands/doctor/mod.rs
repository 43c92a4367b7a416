//! `shardtune doctor`: what this machine has, and whether it computes and communicates correctly.
//!
//! Each part runs in processes of its own, so that a crash or a hang in one is a failure and not the end.

mod collectives;
mod training;

use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::{Arg, ArgMatches, value_parser};
use comm::Identity;
use config::options::Device;
use kernels::{Backend, Cpu, Dtype, Isa, conformance};
use train::Gpus;

use crate::commands::{self, device, option};
use crate::print;

pub(crate) const NAME: &str = "doctor";
/// For one part. The longest takes some seconds on a GPU, and a minute or two on a simulated one.
const PATIENCE: Duration = Duration::from_secs(600);
/// A part ends with this when it has printed its own failures.
const TOLD: i32 = 5;

pub(crate) fn command() -> clap::Command {
    clap::Command::new(NAME)
        .about("Show this machine's CPU, GPUs and libraries, and check that they work")
        .args([
            device("What to check"),
            option(
                "num_processes",
                "N",
                "Ranks to check together [default: one for each GPU, or 2 on the CPU]",
            )
            .value_parser(value_parser!(u8).range(1..)),
            Arg::new("part").long("part").hide(true),
        ])
}

/// Prints verdicts, and remembers whether any was bad.
#[derive(Default)]
struct Verdicts {
    failed: bool,
}

impl Verdicts {
    /// A good outcome may come with a remark.
    fn tell(&mut self, what: &str, outcome: Result<String>) {
        self.failed |= outcome.is_err();
        _ = print(match outcome {
            Ok(remark) if remark.is_empty() => format!("ok    {what}\n"),
            Ok(remark) => format!("ok    {what}: {remark}\n"),
            Err(error) => format!("FAIL  {what}: {error:#}\n"),
        });
    }

    /// Runs a part on so many ranks. They print their own verdicts.
    fn delegate(&mut self, part: &str, device: &str, ranks: usize) {
        let job = format!("doctor-{}", std::process::id());
        let start = |rank| {
            let mut command = commands::again(NAME)?;
            command.args(["--part", part, "--device", device]);
            Running::start(command.envs(Identity::on_one_machine(rank, ranks, &job).variables()))
        };
        match (0..ranks).map(start).collect::<Result<Vec<_>>>().and_then(Running::finish) {
            Ok(passed) => self.failed |= !passed,
            Err(error) => self.tell(part, Err(error)),
        }
    }
}

/// A process that does not outlive this value.
struct Running(Child);

impl Running {
    fn start(command: &mut Command) -> Result<Self> {
        Ok(Self(command.spawn().context("cannot start a process")?))
    }

    /// False as soon as one has told of a failure.
    fn finish(mut all: Vec<Self>) -> Result<bool> {
        let began = Instant::now();
        while began.elapsed() < PATIENCE {
            let statuses =
                all.iter_mut().map(|process| process.0.try_wait()).collect::<Result<Vec<_>, _>>()?;
            match statuses.iter().flatten().find(|status| !status.success()) {
                Some(status) if status.code() == Some(TOLD) => return Ok(false),
                Some(status) => bail!("it ended with {status}"),
                None if statuses.iter().all(Option::is_some) => return Ok(true),
                None => std::thread::sleep(Duration::from_millis(20)),
            }
        }
        bail!("it did not end within {} s", PATIENCE.as_secs())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

pub(crate) fn run(matches: &ArgMatches) -> Result<()> {
    let device: Device = serde_json::from_value(matches.get_one::<String>("device").cloned().into())?;
    let mut verdicts = Verdicts::default();
    if let Some(part) = matches.get_one::<String>("part") {
        if let Err(error) = run_part(part, device, &mut verdicts) {
            verdicts.tell(part, Err(error));
        }
        std::process::exit(if verdicts.failed { TOLD } else { 0 });
    }

    verdicts.tell("CPU", cpu().map(|cpu| cpu.describe()));
    let gpus = survey(device, &mut verdicts);
    verdicts.delegate("kernels", "cpu", 1);
    let (device, ranks) = if gpus > 0 { ("cuda", gpus) } else { ("cpu", 2) };
    let ranks = matches.get_one::<u8>("num_processes").map_or(ranks, |&ranks| ranks.into());
    if gpus > 0 {
        verdicts.delegate("kernels", device, 1);
    }
    if let Err(error) = training::check(device, ranks, &mut verdicts) {
        verdicts.tell("training", Err(error));
    }
    if ranks > 1 {
        verdicts.delegate("collectives", device, ranks);
    }
    ensure!(!verdicts.failed, "some checks failed");
    print("All checks passed.\n")
}

fn cpu() -> Result<Cpu> {
    Cpu::new(Isa::choose()?, std::thread::available_parallelism()?.get())
}

/// Lists the GPUs and their libraries, and returns how many of them can be checked.
fn survey(device: Device, verdicts: &mut Verdicts) -> usize {
    let gpus = match Gpus::choose(device, None) {
        Ok(gpus) if !gpus.cards().is_empty() => gpus,
        none => {
            let remark = if device == Device::Cpu { "not looked for" } else { "none" };
            verdicts.tell("GPUs", none.map(|_| remark.to_owned()));
            return 0;
        }
    };
    let cards = gpus.cards();
    cards.iter().for_each(|card| verdicts.tell(&format!("GPU {}", card.ordinal), Ok(card.to_string())));
    for library in cuda::libraries(cards.len() > 1) {
        match library {
            Ok(found) => {
                verdicts.tell(found.name, Ok(format!("{}, {}", found.version, found.path.display())))
            }
            Err(error) => verdicts.tell("libraries", Err(error)),
        }
    }
    // Without the libraries, each part would only say the same again.
    if cuda::libraries(false).iter().all(Result::is_ok) { cards.len() } else { 0 }
}

fn run_part(part: &str, device: Device, verdicts: &mut Verdicts) -> Result<()> {
    let identity = Identity::discover()?;
    let card = Gpus::take(device, None, &identity)?;
    if part == "collectives" {
        return collectives::check(&identity, card.as_ref(), verdicts);
    }
    if let Some(card) = card {
        let mut report = |name: &str, outcome: Result<()>| {
            verdicts.tell(&format!("GPU {name}"), outcome.map(|()| String::new()))
        };
        return cuda::self_check(&card, train::kernel_cache(), &mut report);
    }
    for (dtype, label) in [(Dtype::F32, "fp32"), (Dtype::Bf16, "bf16")] {
        let mut outcomes = conformance::check(&cpu()?, dtype).into_iter();
        let outcome = outcomes.try_for_each(|(name, outcome)| outcome.context(name));
        verdicts.tell(&format!("CPU kernels in {label}"), outcome.map(|()| String::new()));
    }
    Ok(())
}
