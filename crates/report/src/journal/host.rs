//! The machine and the command line of a run, as the start event records them.

use serde::{Deserialize, Serialize};

use crate::procfs::{cpu_count, field, read};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct HostInfo {
    pub(crate) host: String,
    pub(crate) os: String,
    pub(crate) cpu_count: usize,
    /// The total memory, in bytes.
    pub(crate) memory: u64,
    pub(crate) program: String,
    pub(crate) args: Vec<String>,
}

impl HostInfo {
    pub(crate) fn current() -> Self {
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
    let mut masked = Vec::new();
    for arg in args {
        let is_secret_value = std::mem::replace(&mut follows_secret, is_secret(&arg));
        masked.push(match arg.split_once('=') {
            Some((flag, _)) if is_secret(flag) => format!("{flag}=<HIDDEN>"),
            _ if is_secret_value && !arg.starts_with("--") => "<HIDDEN>".into(),
            _ => arg,
        });
    }
    masked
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
