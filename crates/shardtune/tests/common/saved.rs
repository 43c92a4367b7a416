//! What the tests of checkpoints and signals look at in an output folder.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::{Running, Sandbox, Shardtune, fixture};

/// Ten rows a step, so that each epoch of 24 ends on a short one.
const JOB: &str = "--model_name_or_path model --num_processes 2 --per_device_train_batch_size 5 --max_steps 8 \
                   --save_steps 2 --logging_steps 3 --learning_rate 3e-3";

impl Sandbox {
    /// Holds the tiny GPT-2 in `model`, with dropout on.
    pub(crate) fn with_dropout() -> Self {
        let sandbox = Self::new();
        sandbox.copy_in(&fixture("gpt2").join("model"), "model");
        sandbox.edit_json("model/config.json", |config| {
            ["embd_pdrop", "attn_pdrop", "resid_pdrop"].iter().for_each(|rate| config[rate] = json!(0.1));
        });
        sandbox
    }

    /// Eight steps of that model on two ranks into `out`, saved after every second.
    pub(crate) fn job(&self, flags: &str) -> Shardtune {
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

    /// The N of each `checkpoint-N`, in rising order.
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
    pub(crate) fn assert_same_end(&self, a: &str, b: &str) {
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

    /// Waits until start number `start`, from 1, has done a step past `step`. Returns its ranks' process ids.
    pub(crate) fn once_past(&self, job: &mut Running, start: usize, step: u64) -> Vec<u32> {
        job.until("a step", || {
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

pub(crate) fn send(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}
