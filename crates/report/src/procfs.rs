//! Facts about the machine and its processes, from `/proc`. What cannot be read counts as zero.

use std::{fs, thread};

pub(crate) fn cpu_count() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// The user and system CPU time of these processes.
pub(crate) fn cpu_seconds(pids: &[u32]) -> f64 {
    // utime and stime are the 12th and 13th fields after the command's name, which may hold anything.
    let ticks = |pid| {
        numbers(read(&format!("/proc/{pid}/stat")).rsplit(')').next().unwrap_or_default())
            .skip(11)
            .take(2)
            .sum::<f64>()
    };
    pids.iter().map(ticks).sum::<f64>() / rustix::param::clock_ticks_per_second() as f64
}

/// The bytes received and sent on all interfaces.
pub(crate) fn network_bytes() -> [f64; 2] {
    let table = read("/proc/net/dev");
    [0, 8].map(|column| table.lines().filter_map(|line| numbers(line.split_once(':')?.1).nth(column)).sum())
}

pub(crate) fn read(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// The number after `name` in a file of `Name: 123 kB` lines, or 0 if there is none.
pub(crate) fn field(text: &str, name: &str) -> f64 {
    text.lines().find_map(|line| numbers(line.strip_prefix(name)?).next()).unwrap_or(0.0)
}

fn numbers(text: &str) -> impl Iterator<Item = f64> {
    text.split_whitespace().map(|word| word.parse().unwrap_or(0.0))
}
