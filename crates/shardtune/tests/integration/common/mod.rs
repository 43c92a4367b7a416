//! The one way in which tests drive the real binary.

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
const PATIENCE: Duration = Duration::from_secs(120);

/// The folder of a family's tiny parity case: `model/`, `train.jsonl`, `expected.json`, `greedy.json` and `final/`.
pub(crate) fn fixture(family: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(family)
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

    /// The whole events in the journal of the output folder `name`, so far.
    pub(crate) fn events(&self, name: &str) -> Vec<Value> {
        let journal = fs::read_to_string(self.path(name).join("events.jsonl")).unwrap_or_default();
        journal.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    /// `shardtune` and the words of `line`. It is offline, and its `HF_HOME` is the folder `hf`.
    pub(crate) fn shardtune(&self, line: &str) -> Shardtune {
        let mut command = Command::new(binary());
        command.current_dir(self.0.path()).env_clear().stdin(Stdio::null());
        command.env("HOME", self.0.path()).env("HF_HOME", self.path("hf")).env("HF_HUB_OFFLINE", "1");
        // Should a test forget its own server, nothing listens on the discard port.
        command.env("CUDA_VISIBLE_DEVICES", "");
        command.env("WANDB_BASE_URL", "http://127.0.0.1:9");
        Shardtune(command).words(line)
    }

    /// `shardtune sft` on a family's fixture, into the folder `out`. The words of `flags` win.
    pub(crate) fn sft(&self, family: &str, flags: &str) -> Shardtune {
        self.shardtune("sft --output_dir out --max_length 48").on(family).words(flags)
    }
}

pub(crate) struct Shardtune(Command);

impl Shardtune {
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

    /// Names the model and the data of a family's fixture.
    pub(crate) fn on(self, family: &str) -> Self {
        let case = fixture(family);
        self.flag("model_name_or_path", case.join("model")).flag("dataset_name", case.join("train.jsonl"))
    }

    pub(crate) fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    /// As torchrun would start it. The sandbox's name keeps the tests' jobs apart.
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

    pub(crate) fn spawn(mut self) -> Running {
        let output = TempDir::new().unwrap();
        let file = |name| File::create(output.path().join(name)).unwrap();
        let process = self.0.stdout(file("stdout")).stderr(file("stderr")).spawn().unwrap();
        Running { process, output }
    }

    pub(crate) fn run(self) -> Finished {
        self.spawn().finish()
    }

    #[track_caller]
    pub(crate) fn succeeds(self) -> Finished {
        self.run().with_status(0)
    }
}

/// Dropping it kills the command, so that a failed test leaves nothing running.
pub(crate) struct Running {
    process: Child,
    output: TempDir,
}

impl Running {
    pub(crate) fn pid(&self) -> u32 {
        self.process.id()
    }

    /// Waits until `look` finds something, for as long as the command runs.
    #[track_caller]
    pub(crate) fn until<T>(&mut self, what: &str, mut look: impl FnMut() -> Option<T>) -> T {
        eventually(what, || {
            let ended = self.process.try_wait().unwrap();
            let found = look();
            assert!(found.is_some() || ended.is_none(), "it ended before {what}:\n{}", self.read("stderr"));
            found
        })
    }

    pub(crate) fn finish(mut self) -> Finished {
        let status = eventually("the command to end", || self.process.try_wait().unwrap());
        Finished { status: status.code(), stdout: self.read("stdout"), stderr: self.read("stderr") }
    }

    fn read(&self, stream: &str) -> String {
        fs::read_to_string(self.output.path().join(stream)).unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

#[derive(Debug)]
pub(crate) struct Finished {
    /// `None` if a signal killed it.
    pub(crate) status: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Finished {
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
}

#[track_caller]
pub(crate) fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
