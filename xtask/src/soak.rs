//! Kills a job at random, again and again, and checks that it ends where an uninterrupted one does.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::tools::{
    Binary, copy_model_with_dropout, fixtures, journal_events, json_lines, output, read_json, run_seed,
};

/// Twenty rows in steps of six make a ragged epoch, and the three cadences share no factor.
const FLAGS: &str = "sft --model_name_or_path model --dataset_name train.jsonl --test_split_size 4 --max_length 48 \
    --num_processes 2 --per_device_train_batch_size 3 --learning_rate 1e-3 --logging_steps 5 --eval_strategy steps \
    --eval_steps 2 --save_steps 3 --save_total_limit 3 --load_best_model_at_end --resume_from_checkpoint true \
    --report_to tensorboard";
const EVAL_STEPS: u64 = 2;
/// This is more than a job gets done between two kills, so that one run takes them all.
const STEPS_PER_KILL: u64 = 6;
const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub(crate) struct SoakOptions {
    #[arg(long, default_value_t = 200)]
    kills: u64,
    /// Repeats the choices of an earlier soak, though not its timing [default: $SHARDTUNE_SEED, or a new one]
    #[arg(long)]
    seed: Option<u64>,
    #[command(flatten)]
    binary: Binary,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum KillKind {
    KillLauncher,
    KillRank,
    Sigterm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Resuming,
    Step,
    Evaluation,
    Save,
}

struct Soak {
    binary: PathBuf,
    /// Every process of a job works in this folder, which is how one that is left behind is found.
    dir: PathBuf,
    steps: u64,
}

pub(crate) fn run(options: &SoakOptions) -> Result<()> {
    let seed = options.seed.map_or_else(run_seed, Ok)?;
    println!("SHARDTUNE_SEED={seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let scratch = tempfile::tempdir()?;
    let steps = STEPS_PER_KILL * options.kills + 12;
    let soak =
        Soak { binary: options.binary.given_or_release()?, dir: scratch.path().canonicalize()?, steps };
    soak.write_case()?;
    output(&mut soak.command("unbroken"))?;

    let mut kill_counts: BTreeMap<(KillKind, Phase), u64> = BTreeMap::new();
    let mut runs = 0;
    while kill_counts.values().sum::<u64>() < options.kills {
        runs += 1;
        let out = format!("broken-{runs}");
        while kill_counts.values().sum::<u64>() < options.kills {
            let Some(kill) = soak.kill_once(&out, &mut random)? else { break };
            *kill_counts.entry(kill).or_default() += 1;
        }
        output(&mut soak.command(&out))?;
        soak.compare(&out)?;
    }
    kill_counts.iter().for_each(|((kind, phase), count)| println!("{count:4} x {kind:?} in {phase:?}"));
    println!(
        "{} kills in {runs} run(s) of {steps} steps: the same bits and losses, and no process left",
        options.kills
    );
    Ok(())
}

impl Soak {
    /// Writes the tiny GPT-2, with dropout at all three of its sites.
    fn write_case(&self) -> Result<()> {
        let case = fixtures().join("gpt2");
        fs::copy(case.join("train.jsonl"), self.dir.join("train.jsonl"))?;
        copy_model_with_dropout(&case, &self.dir.join("model"))
    }

    fn command(&self, out: &str) -> Command {
        let mut command = Command::new(&self.binary);
        command.current_dir(&self.dir).env("SHARDTUNE_CACHE", self.dir.join("cache")).stdin(Stdio::null());
        command.env("CUDA_VISIBLE_DEVICES", "");
        command.args(FLAGS.split_whitespace()).args([
            "--output_dir",
            out,
            "--max_steps",
            &self.steps.to_string(),
        ]);
        command
    }

    /// Starts the job and kills it. Returns how and in which phase, or `None` if it finished first.
    fn kill_once(&self, out: &str, random: &mut fastrand::Rng) -> Result<Option<(KillKind, Phase)>> {
        let kind = [KillKind::KillLauncher, KillKind::KillRank, KillKind::Sigterm][random.usize(..3)];
        // One kill in ten meets the job while it resumes.
        let (target_phase, min_steps) = match random.usize(..10) {
            9 => (Phase::Resuming, 0),
            draw => ([Phase::Step, Phase::Evaluation, Phase::Save][draw % 3], random.u64(1..=4)),
        };
        let mut job = RunningJob::start(self.command(out), self.dir.join(out))?;
        while job.ranks.is_empty()
            || job.steps_done < min_steps
            || target_phase != Phase::Resuming && job.phase()? != target_phase
        {
            if let Some(status) = job.process.try_wait()? {
                ensure!(status.success(), "the job ended by itself, with {status}:\n{}", job.stderr()?);
                return Ok(None);
            }
            job.poll_journal()?;
        }
        sleep(Duration::from_micros(random.u64(..2000)));
        job.poll_journal()?;
        let phase = job.phase()?;
        let (pid, signal, expected) = match kind {
            KillKind::KillLauncher => (Pid::from_child(&job.process), Signal::KILL, None),
            KillKind::KillRank => (job.ranks[random.usize(..job.ranks.len())], Signal::KILL, Some(3)),
            KillKind::Sigterm => (Pid::from_child(&job.process), Signal::TERM, Some(143)),
        };
        // A rank that has just finished is no longer there.
        let _ = kill_process(pid, signal);
        let status = job.wait()?;
        // A launcher that lives reaps its children; those of one that was killed need a moment to follow it.
        let since = Instant::now();
        while let Some(pid) = self.live_process()? {
            let may_wait = status.code().is_none() && since.elapsed() < Duration::from_secs(10);
            ensure!(may_wait, "process {pid} was left behind after {kind:?} in {phase:?}");
            sleep(Duration::from_millis(2));
        }
        if self.dir.join(out).join("trainer_state.json").exists() {
            return Ok(None);
        }
        let stderr = job.stderr()?;
        ensure!(status.code() == expected, "{kind:?} in {phase:?} ended the job with {status}:\n{stderr}");
        ensure!(!stderr.contains("warning"), "an earlier kill did damage:\n{stderr}");
        Ok(Some((kind, phase)))
    }

    fn live_process(&self) -> Result<Option<String>> {
        let works_here =
            |entry: &fs::DirEntry| entry.path().join("cwd").read_link().is_ok_and(|cwd| cwd == self.dir);
        Ok(fs::read_dir("/proc")?
            .flatten()
            .find(works_here)
            .map(|entry| entry.file_name().display().to_string()))
    }

    fn compare(&self, out: &str) -> Result<()> {
        let folders = ["unbroken", out].map(|name| self.dir.join(name));
        let last = ["model", "exp_avg", "exp_avg_sq"].map(|stem| format!("checkpoint-{}/{stem}", self.steps));
        for file in last.iter().map(String::as_str).chain(["model"]).map(|stem| format!("{stem}.safetensors"))
        {
            ensure!(fs::read(folders[0].join(&file))? == fs::read(folders[1].join(&file))?, "{file} differs");
        }
        ensure!(
            state_without_times(&folders[0])? == state_without_times(&folders[1])?,
            "trainer_state.json differs"
        );
        let unbroken = step_losses(&folders[0])?;
        for step in step_losses(&folders[1])? {
            ensure!(unbroken.contains(&step), "step {} once had the loss {}", step.0, step.1);
        }
        Ok(())
    }
}

/// One start of the job, and what its journal has told so far. Dropping it kills the job.
struct RunningJob {
    process: Child,
    out: PathBuf,
    started: Instant,
    /// The number of bytes of the journal that have been read.
    offset: u64,
    ranks: Vec<Pid>,
    steps_done: u64,
    is_evaluating: bool,
}

impl RunningJob {
    fn start(mut command: Command, out: PathBuf) -> Result<Self> {
        let offset = out.join("events.jsonl").metadata().map_or(0, |journal| journal.len());
        let process =
            command.stdout(Stdio::null()).stderr(File::create(out.with_extension("log"))?).spawn()?;
        Ok(Self {
            process,
            out,
            started: Instant::now(),
            offset,
            ranks: Vec::new(),
            steps_done: 0,
            is_evaluating: false,
        })
    }

    fn poll_journal(&mut self) -> Result<()> {
        ensure!(self.started.elapsed() < TIMEOUT, "the job hangs:\n{}", self.stderr()?);
        sleep(Duration::from_micros(300));
        let Ok(mut journal) = File::open(self.out.join("events.jsonl")).map(BufReader::new) else {
            return Ok(());
        };
        journal.seek(SeekFrom::Start(self.offset))?;
        let mut line = String::new();
        while journal.read_line(&mut line)? > 0 && line.ends_with('\n') {
            self.offset += line.len() as u64;
            json_lines(&std::mem::take(&mut line)).for_each(|event| self.record(&event));
        }
        Ok(())
    }

    fn record(&mut self, event: &Value) {
        if let Some(pids) = event["rank_pids"].as_array() {
            self.ranks = pids.iter().filter_map(|pid| Pid::from_raw(pid.as_i64()? as i32)).collect();
        } else if event["event"] == "step" {
            self.steps_done += 1;
            self.is_evaluating = event["step"].as_u64().is_some_and(|step| step % EVAL_STEPS == 0);
        } else if event["metrics"].get("eval_loss").is_some() {
            self.is_evaluating = false;
        }
    }

    fn phase(&self) -> Result<Phase> {
        let is_partial = |entry: fs::DirEntry| entry.file_name().to_string_lossy().ends_with(".partial");
        Ok(match (self.steps_done, self.is_evaluating) {
            (0, _) => Phase::Resuming,
            (_, true) => Phase::Evaluation,
            _ if fs::read_dir(&self.out)?.flatten().any(is_partial) => Phase::Save,
            _ => Phase::Step,
        })
    }

    fn wait(&mut self) -> Result<std::process::ExitStatus> {
        loop {
            match self.process.try_wait()? {
                Some(status) => return Ok(status),
                None => self.poll_journal()?,
            }
        }
    }

    fn stderr(&self) -> Result<String> {
        Ok(fs::read_to_string(self.out.with_extension("log"))?)
    }
}

impl Drop for RunningJob {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Returns `trainer_state.json` without what depends on the clock or on the folder's name.
fn state_without_times(out: &Path) -> Result<Value> {
    let mut state = read_json(&out.join("trainer_state.json"))?;
    state["best_model_checkpoint"].take();
    let Some(history) = state["log_history"].as_array_mut() else { bail!("there is no log_history") };
    for entry in history.iter_mut().filter_map(Value::as_object_mut) {
        entry.retain(|key, _| !key.ends_with("_runtime") && !key.ends_with("_per_second"));
    }
    Ok(state)
}

fn step_losses(out: &Path) -> Result<Vec<(Value, Value)>> {
    let steps = journal_events(out, "step")?.into_iter();
    Ok(steps.map(|mut event| (event["step"].take(), event["loss"].take())).collect())
}
