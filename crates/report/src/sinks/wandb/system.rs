//! The machine: its description, and the system metrics under W&B's names.
//!
//! Samples go to a file beside the journal, so that they too can be delivered late, and only once.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::mpsc::Sender;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use serde::{Deserialize, Serialize};

use super::state_path;
use crate::journal::{JsonlTail, Run, end_partial_line, float, now, open_for_append};
use crate::sinks::context::{SinkContext, Status};

const INTERVAL: Duration = Duration::from_secs(15);
const MIB: f64 = (1 << 20) as f64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct HostInfo {
    pub(crate) host: String,
    pub(super) os: String,
    pub(super) cpu_count: usize,
    /// Bytes.
    pub(super) memory: u64,
    pub(super) program: String,
    pub(super) args: Vec<String>,
}

impl HostInfo {
    pub(crate) fn this() -> Self {
        let uname = rustix::system::uname();
        Self {
            host: uname.nodename().to_string_lossy().into(),
            os: [uname.sysname(), uname.release(), uname.machine()]
                .map(|part| part.to_string_lossy())
                .join("-"),
            cpu_count: cpu_count(),
            memory: (field(&read("/proc/meminfo"), "MemTotal:") * 1024.0) as u64,
            ..Self::default()
        }
    }

    pub(crate) fn record_command_line(&mut self, pid: u32, is_secret: fn(&str) -> bool) {
        let line = read(&format!("/proc/{pid}/cmdline"));
        let mut words = line.split_terminator('\0').map(String::from);
        (self.program, self.args) = (words.next().unwrap_or_default(), mask(words, is_secret));
    }
}

/// Hides the value of every flag whose name `is_secret`.
fn mask(args: impl Iterator<Item = String>, is_secret: fn(&str) -> bool) -> Vec<String> {
    let is_secret = |flag: &str| flag.strip_prefix("--").is_some_and(is_secret);
    let mut follows_secret = false;
    let mask =
        |arg: String| match (std::mem::replace(&mut follows_secret, is_secret(&arg)), arg.split_once('=')) {
            (_, Some((flag, _))) if is_secret(flag) => format!("{flag}=<HIDDEN>"),
            (true, _) if !arg.starts_with("--") => "<HIDDEN>".into(),
            _ => arg,
        };
    args.map(mask).collect()
}

#[derive(Serialize, Deserialize)]
pub(super) struct Sample {
    pub(super) time: f64,
    pub(super) runtime: f64,
    #[serde(with = "float::map")]
    pub(super) metrics: Vec<(String, f64)>,
}

pub(super) struct SampleReader(JsonlTail);

impl SampleReader {
    pub(super) fn new(run: &Run) -> Self {
        Self(JsonlTail::new(Self::path(run), 0))
    }

    fn path(run: &Run) -> PathBuf {
        state_path(&run.dir, format!("{}.system.jsonl", run.id()))
    }

    pub(super) fn next(&mut self) -> Result<Option<Sample>> {
        self.0.next(|line| serde_json::from_str(line).ok())
    }
}

/// Samples until the run is over. `first` is dropped once the first sample is on disk.
pub(crate) fn sample_system(run: &Run, ctx: &SinkContext, first: Sender<()>) {
    let (attempt, path, mut first) = (run.last(), SampleReader::path(run), Some(first));
    let mut sample = || -> Result<()> {
        path.parent().map(fs::create_dir_all).transpose()?;
        let mut file = open_for_append(&path)?;
        end_partial_line(&file)?;
        let mut monitor = SystemMonitor::new(&attempt.start.rank_pids, &run.dir);
        // The use of the CPU is a difference between two readings.
        thread::sleep(Duration::from_millis(50));
        loop {
            let (metrics, time) = (monitor.read(), now());
            let sample =
                Sample { time, runtime: attempt.header.runtime + time - attempt.header.time, metrics };
            file.write_all(format!("{}\n", serde_json::to_string(&sample)?).as_bytes())?;
            first.take();
            if ctx.wait_for_end(INTERVAL) {
                return Ok(());
            }
        }
    };
    if let Err(error) = sample() {
        ctx.send(Status::Warning(format!(
            "no more system metrics: cannot write {}: {error}",
            path.display()
        )));
    }
}

struct SystemMonitor<'a> {
    ranks: &'a [u32],
    output_dir: &'a Path,
    gpus: Option<Nvml>,
    /// The ranks' CPU seconds at the last reading.
    cpu: (f64, Instant),
    /// Bytes received and sent before the first.
    network: [f64; 2],
}

impl<'a> SystemMonitor<'a> {
    fn new(ranks: &'a [u32], output_dir: &'a Path) -> Self {
        Self {
            ranks,
            output_dir,
            gpus: Nvml::init().ok(),
            cpu: (cpu_seconds(ranks), Instant::now()),
            network: network_bytes(),
        }
    }

    /// Where W&B's client describes its one process, this describes all ranks together.
    fn read(&mut self) -> Vec<(String, f64)> {
        let (seconds, since) = std::mem::replace(&mut self.cpu, (cpu_seconds(self.ranks), Instant::now()));
        let cpu = (self.cpu.0 - seconds) / since.elapsed().as_secs_f64() / cpu_count() as f64;
        let statuses: Vec<_> = self.ranks.iter().map(|pid| read(&format!("/proc/{pid}/status"))).collect();
        let each = |name| statuses.iter().map(move |status| field(status, name));
        // Ranks share their shared memory and their mapped files: those count once.
        let resident = each("RssAnon:").sum::<f64>()
            + each("RssShmem:").fold(0.0, f64::max)
            + each("RssFile:").fold(0.0, f64::max);
        let memory = read("/proc/meminfo");
        let (total, available) = (field(&memory, "MemTotal:"), field(&memory, "MemAvailable:"));
        let network = network_bytes();
        let mut metrics: Vec<_> = [
            ("cpu", (100.0 * cpu).clamp(0.0, 100.0)),
            ("memory_percent", 100.0 * (1.0 - available / total)),
            ("proc.memory.rssMB", resident * 1024.0 / MIB),
            ("proc.memory.percent", 100.0 * resident / total),
            ("proc.memory.availableMB", available * 1024.0 / MIB),
            ("proc.cpu.threads", each("Threads:").sum()),
            ("network.recv", network[0] - self.network[0]),
            ("network.sent", network[1] - self.network[1]),
        ]
        .map(|(key, x)| (key.to_owned(), x))
        .into();
        for (name, path) in [("/", Path::new("/")), ("output_dir", self.output_dir)] {
            if let Ok(disk) = rustix::fs::statvfs(path) {
                let used = disk.f_blocks.saturating_sub(disk.f_bfree) as f64;
                metrics.push((
                    format!("disk.{name}.usagePercent"),
                    100.0 * used / (used + disk.f_bavail as f64),
                ));
                metrics.push((format!("disk.{name}.usageGB"), used * disk.f_frsize as f64 / MIB / 1024.0));
            }
        }
        metrics.extend(self.gpus.iter().flat_map(gpu_metrics));
        metrics.retain(|(_, x)| x.is_finite());
        metrics
    }
}

/// Whatever each GPU can tell.
fn gpu_metrics(nvml: &Nvml) -> Vec<(String, f64)> {
    let mut metrics = Vec::new();
    for (index, gpu) in
        (0..nvml.device_count().unwrap_or(0)).filter_map(|i| Some((i, nvml.device_by_index(i).ok()?)))
    {
        let (busy, memory) = (gpu.utilization_rates().ok(), gpu.memory_info().ok());
        let [power, limit] =
            [gpu.power_usage(), gpu.enforced_power_limit()].map(|mw| mw.ok().map(|mw| f64::from(mw) / 1e3));
        let readings = [
            ("gpu", busy.as_ref().map(|busy| busy.gpu.into())),
            ("memory", busy.as_ref().map(|busy| busy.memory.into())),
            (
                "memoryAllocated",
                memory.as_ref().map(|memory| 100.0 * memory.used as f64 / memory.total as f64),
            ),
            ("memoryAllocatedBytes", memory.as_ref().map(|memory| memory.used as f64)),
            ("temp", gpu.temperature(TemperatureSensor::Gpu).ok().map(f64::from)),
            ("powerWatts", power),
            ("powerPercent", power.zip(limit).map(|(power, limit)| 100.0 * power / limit)),
            ("smClock", gpu.clock_info(Clock::SM).ok().map(f64::from)),
        ];
        metrics.extend(readings.into_iter().filter_map(|(key, x)| Some((format!("gpu.{index}.{key}"), x?))));
    }
    metrics
}

fn cpu_count() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

fn cpu_seconds(pids: &[u32]) -> f64 {
    // utime and stime are the 12th and 13th fields after the command's name, which may hold anything.
    let ticks = |pid| {
        numbers(read(&format!("/proc/{pid}/stat")).rsplit(')').next().unwrap_or_default())
            .skip(11)
            .take(2)
            .sum::<f64>()
    };
    pids.iter().map(ticks).sum::<f64>() / rustix::param::clock_ticks_per_second() as f64
}

fn network_bytes() -> [f64; 2] {
    let table = read("/proc/net/dev");
    [0, 8].map(|column| table.lines().filter_map(|line| numbers(line.split_once(':')?.1).nth(column)).sum())
}

fn read(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// The number after `name` in a file of `Name: 123 kB` lines; 0 if there is none.
fn field(text: &str, name: &str) -> f64 {
    text.lines().find_map(|line| numbers(line.strip_prefix(name)?).next()).unwrap_or(0.0)
}

fn numbers(text: &str) -> impl Iterator<Item = f64> {
    text.split_whitespace().map(|word| word.parse().unwrap_or(0.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_on_the_command_line_are_masked() {
        let args = "sft --key a=b --key=c --key --seed 1".split(' ').map(String::from);
        let masked = mask(args, |name| name == "key").join(" ");
        assert_eq!(masked, "sft --key <HIDDEN> --key=<HIDDEN> --key --seed 1");
    }
}
