//! System metrics, under W&B's names.
//!
//! Readings go to a file beside the journal, so that they too can be delivered late, and only once.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use serde::{Deserialize, Serialize};

use crate::journal::{JsonlTail, Run, STATE_DIR, end_partial_line, float, now, open_for_append};
use crate::procfs::{cpu_count, cpu_seconds, field, network_bytes, read};
use crate::sinks::context::{SinkContext, Status};

const INTERVAL: Duration = Duration::from_secs(15);
const MIB: f64 = (1 << 20) as f64;

#[derive(Serialize, Deserialize)]
pub(super) struct SystemMetrics {
    pub(super) time: f64,
    pub(super) runtime: f64,
    #[serde(with = "float::map")]
    pub(super) metrics: Vec<(String, f64)>,
}

pub(super) struct SystemMetricsReader(JsonlTail);

impl SystemMetricsReader {
    pub(super) fn new(run: &Run) -> Self {
        Self(JsonlTail::new(metrics_file(run), 0))
    }

    pub(super) fn next(&mut self) -> Result<Option<SystemMetrics>> {
        self.0.next(|line| serde_json::from_str(line).ok())
    }
}

fn metrics_file(run: &Run) -> PathBuf {
    run.dir.join(STATE_DIR).join(format!("{}.system.jsonl", run.id()))
}

/// Reads the metrics until the run ends, on a thread that is never joined, because a GPU's driver can hang.
///
/// This waits up to a second for the first reading, so that even the shortest run has one.
pub(super) fn start_monitor(run: &Run, ctx: &SinkContext) {
    let (has_read, first_reading) = mpsc::channel();
    let (run, ctx) = (run.clone(), ctx.clone());
    thread::spawn(move || {
        if let Err(error) = write_metrics(&run, &ctx, || _ = has_read.send(())) {
            let path = metrics_file(&run);
            ctx.send(Status::Warning(format!(
                "no more system metrics: cannot write {}: {error}",
                path.display()
            )));
        }
    });
    let _ = first_reading.recv_timeout(Duration::from_secs(1));
}

fn write_metrics(run: &Run, ctx: &SinkContext, on_reading: impl Fn()) -> Result<()> {
    let attempt = run.last_attempt();
    fs::create_dir_all(run.dir.join(STATE_DIR))?;
    let mut file = open_for_append(&metrics_file(run))?;
    end_partial_line(&file)?;
    let mut monitor = SystemMonitor::new(&attempt.start.rank_pids, &run.dir);
    // CPU utilisation is a difference between two readings.
    thread::sleep(Duration::from_millis(50));
    loop {
        let (metrics, time) = (monitor.read(), now());
        let reading =
            SystemMetrics { time, runtime: attempt.header.runtime + time - attempt.header.time, metrics };
        file.write_all(format!("{}\n", serde_json::to_string(&reading)?).as_bytes())?;
        on_reading();
        if ctx.wait_for_end(INTERVAL) {
            return Ok(());
        }
    }
}

struct SystemMonitor<'a> {
    ranks: &'a [u32],
    output_dir: &'a Path,
    gpus: Option<Nvml>,
    /// The ranks' CPU seconds at the last reading.
    cpu: (f64, Instant),
    /// The bytes received and sent before the first reading.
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

    /// W&B's client reports on its own process. This reports on all ranks together.
    fn read(&mut self) -> Vec<(String, f64)> {
        let (seconds, since) = std::mem::replace(&mut self.cpu, (cpu_seconds(self.ranks), Instant::now()));
        let cpu = (self.cpu.0 - seconds) / since.elapsed().as_secs_f64() / cpu_count() as f64;
        let statuses: Vec<_> = self.ranks.iter().map(|pid| read(&format!("/proc/{pid}/status"))).collect();
        let each = |name| statuses.iter().map(move |status| field(status, name));
        // Shared memory and mapped files are common to the ranks, so they count once.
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

/// Reads each GPU's metrics, and leaves out those that it does not support.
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
