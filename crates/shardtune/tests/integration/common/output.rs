//! Prepares jobs that save checkpoints, and reads what they leave in an output folder.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::{RunningCommand, Sandbox, TestCommand, fixture};

/// A step has ten rows, so that each epoch of 24 ends on a short one.
const JOB: &str = "--model_name_or_path model --num_processes 2 --per_device_train_batch_size 5 --max_steps 8 \
                   --save_steps 2 --logging_steps 3 --learning_rate 3e-3";

/// Each file's content, by its path inside a folder.
pub(crate) type Files = BTreeMap<String, Vec<u8>>;

impl Sandbox {
    /// Returns a sandbox with the tiny Llama in `base`, and the same model with other weights in `other`.
    pub(crate) fn with_bases() -> Self {
        let sandbox = Self::new();
        ["base", "other"].iter().for_each(|name| sandbox.copy_in(&fixture("llama").join("model"), name));
        sandbox.copy_in(&fixture("llama").join("final/model.safetensors"), "other/model.safetensors");
        sandbox
    }

    /// Returns a job that trains `base` for two steps into `out`, and saves after each.
    pub(crate) fn tune(&self, flags: &str) -> TestCommand {
        self.sft("llama", "--model_name_or_path base --max_steps 2 --save_steps 1 --learning_rate 3e-3")
            .words(flags)
    }

    /// Returns a sandbox with the tiny GPT-2 in `model`, with dropout on.
    pub(crate) fn with_dropout() -> Self {
        let sandbox = Self::new();
        sandbox.copy_in(&fixture("gpt2").join("model"), "model");
        sandbox.edit_json("model/config.json", |config| {
            ["embd_pdrop", "attn_pdrop", "resid_pdrop"].iter().for_each(|name| config[name] = json!(0.1));
        });
        sandbox
    }

    /// Returns a job that trains `model` for eight steps on two ranks into `out`, and saves after every second step.
    pub(crate) fn job(&self, flags: &str) -> TestCommand {
        self.sft("gpt2", JOB).words(flags)
    }

    pub(crate) fn copy_in(&self, from: &std::path::Path, name: &str) {
        if from.is_file() {
            return self.write(name, fs::read(from).unwrap());
        }
        for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
            self.copy_in(&entry.path(), &format!("{name}/{}", entry.file_name().display()));
        }
    }

    pub(crate) fn edit_json(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut value = self.json(name);
        edit(&mut value);
        self.write(name, value.to_string());
    }

    pub(crate) fn bytes(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).expect(name)
    }

    pub(crate) fn names(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).expect(folder);
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    pub(crate) fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).expect(from);
    }

    /// Reads every file below a folder, except its lock.
    pub(crate) fn files(&self, folder: &str) -> Files {
        let mut files = Files::new();
        for name in self.names(folder).into_iter().filter(|name| name != ".lock") {
            let path = format!("{folder}/{name}");
            if self.path(&path).is_dir() {
                files.extend(
                    self.files(&path).into_iter().map(|(below, bytes)| (format!("{name}/{below}"), bytes)),
                );
            } else {
                files.insert(name, self.bytes(&path));
            }
        }
        files
    }

    /// Asserts that `act` leaves each file below `folder` as it is, does not write it anew, and adds none.
    #[track_caller]
    pub(crate) fn assert_untouched<T>(&self, folder: &str, act: impl FnOnce() -> T) -> T {
        let snapshot = || -> BTreeMap<_, _> {
            let stamp = |(name, bytes): (String, Vec<u8>)| {
                let file = self.path(folder).join(&name).metadata().unwrap();
                (name, (crc32fast::hash(&bytes), file.ino(), file.modified().unwrap()))
            };
            self.files(folder).into_iter().map(stamp).collect()
        };
        let (before, outcome) = (snapshot(), act());
        assert_eq!(snapshot(), before);
        outcome
    }

    /// Lists each `previous-N` in `folder`, and then `folder` itself.
    pub(crate) fn folder_and_previous(&self, folder: &str) -> Vec<String> {
        let previous = self.names(folder).into_iter().filter(|name| name.starts_with("previous-"));
        previous.map(|name| format!("{folder}/{name}")).chain([folder.to_owned()]).collect()
    }

    /// Reads the model at the top of `folder`, with its `trainer_state.json`, which differs from run to run.
    pub(crate) fn model(&self, folder: &str) -> Files {
        let starts = ["model.", "adapter_", "config.", "generation_config.", "tokenizer", "trainer_state."];
        let mut names = self.names(folder);
        names.retain(|name| starts.iter().any(|start| name.starts_with(start)));
        names.into_iter().map(|name| (name.clone(), self.bytes(&format!("{folder}/{name}")))).collect()
    }

    /// Returns whether `model` is complete in `folder` or in one of its `previous-N`.
    pub(crate) fn holds_model(&self, folder: &str, model: &Files) -> bool {
        self.folder_and_previous(folder).iter().any(|folder| self.model(folder) == *model)
    }

    pub(crate) fn step_losses(&self, folder: &str) -> Vec<f64> {
        self.events_of(folder, "step").iter().map(|step| step["loss"].as_f64().unwrap()).collect()
    }

    /// Returns every logged value of a metric.
    pub(crate) fn logged(&self, folder: &str, key: &str) -> Vec<f64> {
        self.events_of(folder, "log").iter().filter_map(|log| log["metrics"][key].as_f64()).collect()
    }

    /// Returns the N of each `checkpoint-N`, in rising order.
    pub(crate) fn checkpoints(&self, folder: &str) -> Vec<u64> {
        let step = |name: &String| name.strip_prefix("checkpoint-")?.parse().ok();
        let mut steps: Vec<u64> = self.names(folder).iter().filter_map(step).collect();
        steps.sort_unstable();
        steps
    }

    pub(crate) fn events_of(&self, folder: &str, kind: &str) -> Vec<Value> {
        self.events(folder).into_iter().filter(|event| event["event"] == kind).collect()
    }

    /// Asserts that two finished runs have the same weights, and the same log but for its times.
    #[track_caller]
    pub(crate) fn assert_same_result(&self, a: &str, b: &str) {
        let end = |folder: &str| {
            let mut history = self.json(&format!("{folder}/trainer_state.json"))["log_history"].take();
            for entry in history.as_array_mut().unwrap() {
                entry
                    .as_object_mut()
                    .unwrap()
                    .retain(|key, _| !key.contains("runtime") && !key.contains("second"));
            }
            (history, self.bytes(&format!("{folder}/model.safetensors")))
        };
        let (a, b) = (end(a), end(b));
        assert_eq!(a.0, b.0);
        assert!(a.1 == b.1, "the weights differ");
    }

    /// Waits until the job's `start`-th start, counted from 1, is past `step`. Returns its ranks' process ids.
    pub(crate) fn wait_past_step(&self, job: &mut RunningCommand, start: usize, step: u64) -> Vec<u32> {
        job.wait_for("a step", || {
            let events = self.events("out");
            let (at, event) =
                events.iter().enumerate().filter(|(_, event)| event["event"] == "start").nth(start - 1)?;
            let is_past = |event: &Value| event["event"] == "step" && event["step"].as_u64().unwrap() > step;
            events[at..]
                .iter()
                .any(is_past)
                .then(|| serde_json::from_value(event["rank_pids"].clone()).unwrap())
        })
    }
}

pub(crate) fn send_signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

#[track_caller]
pub(crate) fn assert_close(got: &[f64], want: &[f64]) {
    let close = got.iter().zip(want).all(|(got, want)| (got - want).abs() <= 1e-5);
    assert!(close && got.len() == want.len() && !got.is_empty(), "{got:?} is not {want:?}");
}
