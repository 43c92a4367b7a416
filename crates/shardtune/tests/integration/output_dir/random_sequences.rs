//! Random runs, reruns, changed flags, refusals and kills over one output folder.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use crate::common::output::Files;
use crate::common::{Sandbox, TestCommand};

const BASES: [&str; 2] = ["base", "other"];
const OVERWRITE: &str = "--overwrite_output_dir";
const RESUME: &str = "--resume_from_checkpoint true";
const STARTS: &[&str] =
    &["", "", RESUME, RESUME, RESUME, OVERWRITE, OVERWRITE, "--resume_from_checkpoint out/checkpoint-1"];
/// None of these changes the first step's loss.
const CHANGES: &[&str] = &[
    "--use_peft",
    "--use_peft false",
    "--use_peft --lora_alpha 256",
    "--learning_rate 1e-3",
    "--max_steps 1",
    "--max_steps 3",
    "--max_steps 4",
    "--model_name_or_path base",
    "--model_name_or_path other",
    "--save_strategy no",
    "--save_strategy steps --save_total_limit 1",
    "--dtype bfloat16",
    "--report_to tensorboard",
    "--num_processes 2 --per_device_train_batch_size 4",
];
const MISTAKES: &[&str] =
    &["--dataset_text_field absent", "--resume_from_checkpoint absent", "--do_train false"];
const USERS_FILES: &[&str] = &[
    "README.md",
    "report.html",
    "runs/notes.txt",
    "checkpoint-1/notes.txt",
    "checkpoint-3/notes.txt",
    "previous-1/notes.txt",
];

#[derive(Clone, Debug)]
enum Action {
    Run {
        start: &'static str,
        killed_at: Option<usize>,
    },
    Mistake {
        start: &'static str,
        flags: &'static str,
    },
    /// The flags are added to all later jobs.
    Change(&'static str),
    /// The two bases trade folders.
    SwapBases,
    Write(&'static str),
}

fn action() -> impl Strategy<Value = Action> {
    let kill = prop::option::weighted(0.5, 1..60usize);
    prop_oneof![
        8 => (select(STARTS), kill).prop_map(|(start, killed_at)| Action::Run { start, killed_at }),
        1 => (select(STARTS), select(MISTAKES)).prop_map(|(start, flags)| Action::Mistake { start, flags }),
        4 => select(CHANGES).prop_map(Action::Change),
        1 => Just(Action::SwapBases),
        2 => select(USERS_FILES).prop_map(Action::Write),
    ]
}

/// The base model that a run's folder was trained from. The first step's loss does not depend on any record.
#[derive(Clone, Debug)]
struct BaseIdentity {
    first_loss: f64,
    weights_hash: Value,
}

impl BaseIdentity {
    fn of(sandbox: &Sandbox, folder: &str) -> Self {
        let json = |name: &str| sandbox.json(&format!("{folder}/{name}"));
        Self {
            first_loss: json("trainer_state.json")["log_history"][0]["loss"].as_f64().unwrap(),
            weights_hash: json("shardtune_export.json")["base"]["weights_hash"].take(),
        }
    }

    fn is(&self, other: &Self) -> bool {
        (self.first_loss - other.first_loss).abs() < 1e-3 && self.weights_hash == other.weights_hash
    }
}

struct FinishedModel {
    files: Files,
    /// Whether a job with `--overwrite_output_dir` was accepted while this was the folder's model.
    is_overwritten: bool,
}

struct OutputDir {
    sandbox: Sandbox,
    /// The models that the folders of [`BASES`] hold now.
    bases: [BaseIdentity; 2],
    flags: String,
    models: Vec<FinishedModel>,
    users_files: Vec<&'static str>,
    /// After a kill, even a job that is refused completes the move that was interrupted.
    was_killed: bool,
}

fn job(sandbox: &Sandbox, flags: &str) -> TestCommand {
    sandbox.tune("--bf16 false --logging_steps 1").words(flags)
}

impl OutputDir {
    fn new(bases: [BaseIdentity; 2]) -> Self {
        let sandbox = Sandbox::with_bases();
        sandbox.write("out/notes.txt", "mine");
        Self {
            sandbox,
            bases,
            flags: String::new(),
            models: Vec::new(),
            users_files: vec!["notes.txt"],
            was_killed: false,
        }
    }

    fn act(&mut self, action: &Action) {
        let sandbox = &self.sandbox;
        match *action {
            Action::Run { start, killed_at } => self.run(start, killed_at),
            Action::Mistake { start, flags } => {
                assert!(matches!(self.run_job(&format!("{start} {flags}"), None), Some(1 | 2)))
            }
            Action::Change(flags) => self.flags += &format!(" {flags}"),
            Action::SwapBases => {
                [("base", "aside"), ("other", "base"), ("aside", "other")]
                    .iter()
                    .for_each(|(from, to)| sandbox.rename(from, to));
                self.bases.reverse();
            }
            Action::Write(name) => {
                sandbox.write(&format!("out/{name}"), "mine");
                self.users_files.push(name);
            }
        }
    }

    /// Returns the status, or `None` after a kill.
    fn run_job(&mut self, flags: &str, killed_at: Option<usize>) -> Option<i32> {
        let (job, before) = (job(&self.sandbox, &self.flags).words(flags), self.sandbox.files("out"));
        let finished = if let Some(call) = killed_at { job.killed_at(call) } else { job }.run();
        let status = finished.status.filter(|_| !finished.was_killed());
        assert!(matches!(status, Some(0..=2)) || killed_at.is_some() && status.is_none(), "{finished:?}");
        let is_idle = matches!(status, Some(1 | 2)) || finished.stdout.contains("is complete");
        assert!(!is_idle || self.was_killed || self.sandbox.files("out") == before, "{finished:?}");
        self.was_killed = status.is_none() || self.was_killed && is_idle;
        status
    }

    fn run(&mut self, start: &str, killed_at: Option<usize>) {
        let at_top = self.sandbox.model("out");
        let status = self.run_job(start, killed_at);
        if start == OVERWRITE && matches!(status, None | Some(0)) {
            self.models.iter_mut().for_each(|model| model.is_overwritten |= model.files == at_top);
        }
        if status == Some(0) {
            self.models.push(FinishedModel { files: self.sandbox.model("out"), is_overwritten: false });
        }
        if status == Some(0) && self.sandbox.path("out/adapter_config.json").exists() {
            // An adapter resumes only with its own base, so that is the one which this job named.
            let named = self
                .flags
                .split_whitespace()
                .rev()
                .find_map(|word| BASES.iter().position(|base| *base == word));
            assert!(BaseIdentity::of(&self.sandbox, "out").is(&self.bases[named.unwrap_or(0)]));
        }
    }

    fn check(&mut self) {
        let sandbox = &self.sandbox;
        let is_export = |folder: &str| {
            ["shardtune_export.json", "trainer_state.json"]
                .iter()
                .all(|name| sandbox.path(folder).join(name).exists())
        };
        self.models.retain(|model| {
            let is_there = sandbox.holds_model("out", &model.files);
            assert!(is_there || model.is_overwritten && is_export("out"), "a finished model is lost");
            is_there
        });

        let folders = sandbox.folder_and_previous("out");
        for name in &self.users_files {
            let is_in = |folder: &str| {
                std::fs::read(sandbox.path(folder).join(name)).is_ok_and(|bytes| bytes == b"mine")
            };
            // A file in a checkpoint moves with it.
            assert!(
                is_in("out") || name.starts_with("checkpoint-") && folders.iter().any(|folder| is_in(folder)),
                "{name}"
            );
        }
        for folder in folders.iter().filter(|folder| is_export(folder)) {
            let base = BaseIdentity::of(sandbox, folder);
            assert!(self.bases.iter().any(|known| known.is(&base)), "{folder} names another base: {base:?}");
        }
    }
}

#[test]
fn no_finished_model_and_no_users_file_is_lost_and_every_export_names_its_base() {
    let sandbox = Sandbox::with_bases();
    let bases = BASES.map(|base| {
        job(&sandbox, "").flag("model_name_or_path", base).succeeds();
        BaseIdentity::of(&sandbox, "out")
    });
    assert!(
        (bases[0].first_loss - bases[1].first_loss).abs() > 0.01
            && bases[0].weights_hash != bases[1].weights_hash
    );

    // PROPTEST_CASES asks for more.
    let cases =
        if std::env::var_os("PROPTEST_CASES").is_some() { ProptestConfig::default().cases } else { 24 };
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases,
        max_shrink_iters: 100,
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    proptest!(config, |(actions in prop::collection::vec(action(), 8..20))| {
        let mut folder = OutputDir::new(bases.clone());
        for action in &actions {
            folder.act(action);
            folder.check();
        }
        // Whatever has happened, the folder can be used again.
        assert_eq!(folder.run_job(OVERWRITE, None), Some(0));
    });
}
