//! Runs the real binary in a sandbox. Every test drives it through these helpers.

pub(crate) mod interrupt;
pub(crate) mod output;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

/// Only a hang takes this long, even on a busy machine.
const TIMEOUT: Duration = Duration::from_secs(120);

/// Returns a folder of `tests/fixtures`. A parity case holds `model/`, `train.jsonl`, `expected.json`, `greedy.json`
/// and `final/`.
pub(crate) fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// Lists the parity cases, which are the fixtures that have an `expected.json`. `SHARDTUNE_CASE` chooses one.
pub(crate) fn parity_cases() -> Vec<String> {
    let chosen = std::env::var("SHARDTUNE_CASE").ok();
    let entries = fs::read_dir(fixture("")).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.retain(|name| fixture(name).join("expected.json").is_file());
    names.retain(|name| chosen.as_ref().is_none_or(|chosen| chosen == name));
    names.sort();
    assert!(!names.is_empty(), "there is no parity case, or none that SHARDTUNE_CASE names");
    names
}

/// `SHARDTUNE_BIN` names another binary to test, such as a release build.
pub(crate) fn binary() -> PathBuf {
    std::env::var_os("SHARDTUNE_BIN").map_or(env!("CARGO_BIN_EXE_shardtune").into(), PathBuf::from)
}

/// A folder that is a command's home, caches and working directory, so that no test sees the user's.
pub(crate) struct Sandbox(TempDir);

impl Sandbox {
    pub(crate) fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub(crate) fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(name)).expect(name)).expect(name)
    }

    /// Returns the complete events that the journal of the output folder `name` holds so far.
    pub(crate) fn events(&self, name: &str) -> Vec<Value> {
        let journal = fs::read_to_string(self.path(name).join("events.jsonl")).unwrap_or_default();
        journal.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    /// Returns the command `shardtune LINE`. It is offline, and its `HF_HOME` is the folder `hf`.
    pub(crate) fn shardtune(&self, line: &str) -> TestCommand {
        let mut command = Command::new(binary());
        command.current_dir(self.0.path()).env_clear().stdin(Stdio::null());
        command.env("HOME", self.0.path()).env("HF_HOME", self.path("hf")).env("HF_HUB_OFFLINE", "1");
        command.env("CUDA_VISIBLE_DEVICES", "");
        // Should a test forget its own server, nothing listens on the discard port.
        command.env("WANDB_BASE_URL", "http://127.0.0.1:9");
        TestCommand(command).words(line)
    }

    /// Returns `shardtune sft` on a parity case, into the folder `out`. `flags` override these defaults.
    pub(crate) fn sft(&self, family: &str, flags: &str) -> TestCommand {
        self.shardtune("sft --output_dir out --max_length 48").on_case(family).words(flags)
    }
}

pub(crate) struct TestCommand(Command);

impl TestCommand {
    pub(crate) fn words(mut self, line: &str) -> Self {
        self.0.args(line.split_whitespace());
        self
    }

    pub(crate) fn flag(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.arg(format!("--{name}")).arg(value);
        self
    }

    pub(crate) fn argument(mut self, word: impl AsRef<OsStr>) -> Self {
        self.0.arg(word);
        self
    }

    /// Adds the flags that name a parity case's model and data.
    pub(crate) fn on_case(self, family: &str) -> Self {
        let case = fixture(family);
        self.flag("model_name_or_path", case.join("model")).flag("dataset_name", case.join("train.jsonl"))
    }

    pub(crate) fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    pub(crate) fn stdin(mut self, input: impl Into<Stdio>) -> Self {
        self.0.stdin(input);
        self
    }

    /// Sets the variables that torchrun gives a rank. The sandbox's name keeps the tests' jobs apart.
    pub(crate) fn into_rank(self, rank: usize, ranks: usize, sandbox: &Sandbox) -> Self {
        let (rank, ranks) = (rank.to_string(), ranks.to_string());
        let command =
            self.env("TORCHELASTIC_RUN_ID", sandbox.path("")).env("RANK", &rank).env("LOCAL_RANK", rank);
        command.env("WORLD_SIZE", &ranks).env("LOCAL_WORLD_SIZE", ranks)
    }

    /// Runs it as the last arguments of another command, such as `nohup`.
    pub(crate) fn under(self, wrapper: &[&str]) -> Self {
        let mut command = Command::new(wrapper[0]);
        command.args(&wrapper[1..]).arg(self.0.get_program()).args(self.0.get_args());
        command.current_dir(self.0.get_current_dir().unwrap()).env_clear().stdin(Stdio::null());
        command.envs(self.0.get_envs().map(|(name, value)| (name, value.unwrap())));
        Self(command).env("PATH", std::env::var_os("PATH").unwrap())
    }

    pub(crate) fn spawn(mut self) -> RunningCommand {
        let output = TempDir::new().unwrap();
        let file = |name| File::create(output.path().join(name)).unwrap();
        let process = self.0.stdout(file("stdout")).stderr(file("stderr")).spawn().unwrap();
        RunningCommand { process, output }
    }

    pub(crate) fn run(self) -> CommandOutput {
        self.spawn().finish()
    }

    #[track_caller]
    pub(crate) fn succeeds(self) -> CommandOutput {
        self.run().with_status(0)
    }
}

/// Dropping it kills the command, so that a failed test leaves nothing running.
pub(crate) struct RunningCommand {
    process: Child,
    output: TempDir,
}

impl RunningCommand {
    pub(crate) fn pid(&self) -> u32 {
        self.process.id()
    }

    /// Waits until `poll` returns a value. It panics if the command ends first.
    #[track_caller]
    pub(crate) fn wait_for<T>(&mut self, what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
        wait_for(what, || {
            let ended = self.process.try_wait().unwrap();
            let found = poll();
            assert!(found.is_some() || ended.is_none(), "it ended before {what}:\n{}", self.read("stderr"));
            found
        })
    }

    /// Waits until the `stream`, which is `stdout` or `stderr`, holds `text`.
    #[track_caller]
    pub(crate) fn wait_for_output(&mut self, stream: &str, text: &str) {
        let path = self.output.path().join(stream);
        self.wait_for(text, || {
            String::from_utf8_lossy(&fs::read(&path).unwrap()).contains(text).then_some(())
        });
    }

    pub(crate) fn finish(mut self) -> CommandOutput {
        let status = wait_for("the command to end", || self.process.try_wait().unwrap());
        CommandOutput { status: status.code(), stdout: self.read("stdout"), stderr: self.read("stderr") }
    }

    fn read(&self, stream: &str) -> String {
        fs::read_to_string(self.output.path().join(stream)).unwrap()
    }
}

impl Drop for RunningCommand {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

#[derive(Debug)]
pub(crate) struct CommandOutput {
    /// The status is `None` if a signal killed the command.
    pub(crate) status: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl CommandOutput {
    #[track_caller]
    pub(crate) fn with_status(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "{}{}", self.stdout, self.stderr);
        self
    }

    /// Asserts the status, and that there is exactly one error, which holds `message`.
    #[track_caller]
    pub(crate) fn failed(self, status: i32, message: &str) -> Self {
        let errors: Vec<_> = self.stderr.split("error: ").skip(1).collect();
        assert!(
            matches!(errors[..], [error] if error.contains(message)),
            "no {message:?} in:\n{}",
            self.stderr
        );
        self.with_status(status)
    }

    /// Asserts the status of a signal, and that a note, which holds `message`, says so in place of an error.
    #[track_caller]
    pub(crate) fn stopped(self, status: i32, message: &str) -> Self {
        let notes =
            self.stderr.lines().filter(|line| line.starts_with("note: stopped by") && line.contains(message));
        assert!(notes.count() == 1 && !self.stderr.contains("error"), "no {message:?} in:\n{}", self.stderr);
        self.with_status(status)
    }
}

#[track_caller]
pub(crate) fn wait_for<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = poll() {
            return found;
        }
        assert!(start.elapsed() < TIMEOUT, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
