//! Kills a job at random, again and again, and checks that it ends where an unbroken one does.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::tools::{Binary, json_lines, output, repository};

/// Twenty rows in steps of six make a ragged epoch, and the three cadences share no factor.
const FLAGS: &str = "sft --model_name_or_path model --dataset_name train.jsonl --test_split_size 4 --max_length 48 \
    --num_processes 2 --per_device_train_batch_size 3 --learning_rate 1e-3 --logging_steps 5 --eval_strategy steps \
    --eval_steps 2 --save_steps 3 --save_total_limit 3 --load_best_model_at_end --resume_from_checkpoint true \
    --report_to tensorboard";
const EVAL_STEPS: u64 = 2;
/// More than a job gets done between two kills, so that one run takes them all.
const STEPS_PER_KILL: u64 = 6;
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub(crate) struct Options {
    #[arg(long, default_value_t = 200)]
    kills: u64,
    /// Repeats the choices of an earlier soak, though not its timing [default: a new one]
    #[arg(long, env = "SHARDTUNE_SEED")]
    seed: Option<u64>,
    #[command(flatten)]
    binary: Binary,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Blow {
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

pub(crate) fn run(options: &Options) -> Result<()> {
    let seed = options.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    println!("SHARDTUNE_SEED={seed}");
    let (mut random, scratch) = (fastrand::Rng::with_seed(seed), tempfile::tempdir()?);
    let steps = STEPS_PER_KILL * options.kills + 12;
    let soak = Soak { binary: options.binary.built()?, dir: scratch.path().canonicalize()?, steps };
    soak.write_case()?;
    output(&mut soak.command("unbroken"))?;

    let mut dealt: BTreeMap<(Blow, Phase), u64> = BTreeMap::new();
    let mut runs = 0;
    while dealt.values().sum::<u64>() < options.kills {
        runs += 1;
        let out = format!("broken-{runs}");
        while dealt.values().sum::<u64>() < options.kills {
            let Some(kill) = soak.kill_once(&out, &mut random)? else { break };
            *dealt.entry(kill).or_default() += 1;
        }
        output(&mut soak.command(&out))?;
        soak.compare(&out)?;
    }
    dealt.iter().for_each(|((blow, phase), count)| println!("{count:4} x {blow:?} in {phase:?}"));
    println!(
        "{} kills in {runs} run(s) of {steps} steps: the same bits and losses, and no process left",
        options.kills
    );
    Ok(())
}

impl Soak {
    /// The tiny GPT-2, with dropout at all three of its sites.
    fn write_case(&self) -> Result<()> {
        let (case, model) =
            (repository().join("crates/shardtune/tests/fixtures/gpt2"), self.dir.join("model"));
        fs::create_dir(&model)?;
        fs::copy(case.join("train.jsonl"), self.dir.join("train.jsonl"))?;
        for file in fs::read_dir(case.join("model"))? {
            let file = file?;
            fs::copy(file.path(), model.join(file.file_name()))?;
        }
        let mut config = read_json(&model.join("config.json"))?;
        ["embd_pdrop", "attn_pdrop", "resid_pdrop"].iter().for_each(|rate| config[rate] = 0.1.into());
        Ok(fs::write(model.join("config.json"), config.to_string())?)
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

    /// Starts the job and strikes it. Returns how, and in which phase; `None` if it finished first.
    fn kill_once(&self, out: &str, random: &mut fastrand::Rng) -> Result<Option<(Blow, Phase)>> {
        let blow = [Blow::KillLauncher, Blow::KillRank, Blow::Sigterm][random.usize(..3)];
        let aim = [Phase::Step, Phase::Evaluation, Phase::Save].repeat(3).get(random.usize(..10)).copied();
        let (aim, least_steps) = aim.map_or((Phase::Resuming, 0), |aim| (aim, random.u64(1..=4)));
        let mut job = Job::start(self.command(out), self.dir.join(out))?;
        while job.ranks.is_empty()
            || job.steps_done < least_steps
            || aim != Phase::Resuming && job.phase()? != aim
        {
            if let Some(status) = job.process.try_wait()? {
                ensure!(status.success(), "the job ended by itself, with {status}:\n{}", job.said()?);
                return Ok(None);
            }
            job.follow()?;
        }
        sleep(Duration::from_micros(random.u64(..2000)));
        job.follow()?;
        let phase = job.phase()?;
        let (victim, signal, expected) = match blow {
            Blow::KillLauncher => (Pid::from_child(&job.process), Signal::KILL, None),
            Blow::KillRank => (job.ranks[random.usize(..job.ranks.len())], Signal::KILL, Some(3)),
            Blow::Sigterm => (Pid::from_child(&job.process), Signal::TERM, Some(143)),
        };
        // A rank that has just finished is no longer there.
        let _ = kill_process(victim, signal);
        let status = job.wait()?;
        // A launcher that lives reaps its children; those of one that was killed need a moment to follow it.
        let since = Instant::now();
        while let Some(pid) = self.live_process()? {
            let may_wait = status.code().is_none() && since.elapsed() < Duration::from_secs(10);
            ensure!(may_wait, "process {pid} was left behind after {blow:?} in {phase:?}");
            sleep(Duration::from_millis(2));
        }
        if self.dir.join(out).join("trainer_state.json").exists() {
            return Ok(None);
        }
        let said = job.said()?;
        ensure!(status.code() == expected, "{blow:?} in {phase:?} ended the job with {status}:\n{said}");
        ensure!(!said.contains("warning"), "an earlier kill did damage:\n{said}");
        Ok(Some((blow, phase)))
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
        ensure!(timeless_state(&folders[0])? == timeless_state(&folders[1])?, "trainer_state.json differs");
        let unbroken = step_losses(&folders[0])?;
        for step in step_losses(&folders[1])? {
            ensure!(unbroken.contains(&step), "step {} once had the loss {}", step.0, step.1);
        }
        Ok(())
    }
}

/// One start of the job, and what its journal has told so far. Dropping it kills the job.
struct Job {
    process: Child,
    out: PathBuf,
    started: Instant,
    /// How much of the journal has been read.
    offset: u64,
    ranks: Vec<Pid>,
    steps_done: u64,
    evaluates: bool,
}

impl Job {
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
            evaluates: false,
        })
    }

    fn follow(&mut self) -> Result<()> {
        ensure!(self.started.elapsed() < PATIENCE, "the job hangs:\n{}", self.said()?);
        sleep(Duration::from_micros(300));
        let Ok(mut journal) = File::open(self.out.join("events.jsonl")).map(BufReader::new) else {
            return Ok(());
        };
        journal.seek(SeekFrom::Start(self.offset))?;
        let mut line = String::new();
        while journal.read_line(&mut line)? > 0 && line.ends_with('\n') {
            self.offset += line.len() as u64;
            json_lines(&std::mem::take(&mut line)).for_each(|event| self.hear(&event));
        }
        Ok(())
    }

    fn hear(&mut self, event: &Value) {
        if let Some(pids) = event["rank_pids"].as_array() {
            self.ranks = pids.iter().filter_map(|pid| Pid::from_raw(pid.as_i64()? as i32)).collect();
        } else if event["event"] == "step" {
            self.steps_done += 1;
            self.evaluates = event["step"].as_u64().is_some_and(|step| step % EVAL_STEPS == 0);
        } else if event["metrics"].get("eval_loss").is_some() {
            self.evaluates = false;
        }
    }

    fn phase(&self) -> Result<Phase> {
        let is_partial = |entry: fs::DirEntry| entry.file_name().to_string_lossy().ends_with(".partial");
        Ok(match (self.steps_done, self.evaluates) {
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
                None => self.follow()?,
            }
        }
    }

    fn said(&self) -> Result<String> {
        Ok(fs::read_to_string(self.out.with_extension("log"))?)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn read_json(path: &Path) -> Result<Value> {
    serde_json::from_slice(&fs::read(path)?).with_context(|| format!("{} is damaged", path.display()))
}

/// `trainer_state.json` without what depends on the clock or on the folder's name.
fn timeless_state(out: &Path) -> Result<Value> {
    let mut state = read_json(&out.join("trainer_state.json"))?;
    state["best_model_checkpoint"].take();
    let Some(history) = state["log_history"].as_array_mut() else { bail!("there is no log_history") };
    for entry in history.iter_mut().filter_map(Value::as_object_mut) {
        entry.retain(|key, _| !key.ends_with("_runtime") && !key.ends_with("_per_second"));
    }
    Ok(state)
}

fn step_losses(out: &Path) -> Result<Vec<(Value, Value)>> {
    let journal = fs::read_to_string(out.join("events.jsonl"))?;
    let steps = json_lines(&journal).filter(|event| event["event"] == "step");
    Ok(steps.map(|mut event| (event["step"].take(), event["loss"].take())).collect())
}
