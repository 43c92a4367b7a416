//! Reads DeepSpeed's JSON configuration into flags, as transformers joins it with the trainer's arguments.
//!
//! `auto` leaves a setting to its flag. Any other value becomes the flag's, unless the user gave another.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Zero, idle_keys};
use crate::compat::nested::flatten;
use crate::flags::{Flag, Kind, is_unset, key};
use crate::layering::MAX_UNKNOWN_KEYS;
use crate::options::OptimizerName;
use crate::values::{FlagValues, Layer};

const SCHEDULERS: [&str; 3] = ["WarmupLR", "WarmupDecayLR", "WarmupCosineLR"];
/// The parameters of those that have no flag, and go into `--lr_scheduler_kwargs`.
const SCHEDULER_KWARGS: [&str; 5] =
    ["warmup_type", "warmup_min_lr", "warmup_min_ratio", "cos_min_ratio", "total_num_steps"];
const DEFAULT_LR: f64 = 1e-3;

pub(crate) struct DeepSpeedFile {
    /// What messages call it.
    name: String,
    keys: Map<String, Value>,
    /// The layer of the flag that named it.
    layer: Layer,
    /// Whether that flag implies `--use_deepspeed`.
    turns_on: bool,
}

/// What the file says that no flag can hold.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Findings {
    pub(crate) train_batch_size: Option<usize>,
    pub(crate) notes: Vec<String>,
}

impl DeepSpeedFile {
    pub(crate) fn new(name: String, mut keys: Map<String, Value>, layer: Layer, turns_on: bool) -> Self {
        // A feature that is switched off does nothing, whatever else its section says.
        let is_precision = |name: &str| ["fp16", "bf16", "bfloat16"].contains(&name);
        let is_off = |name: &str, value: &Value| {
            value["enabled"] == false && !is_precision(name) || name == "amp" && value["enabled"] == "auto"
        };
        // JSON has no comments, so people write them as keys.
        keys.retain(|name, value| !is_off(name, value) && !name.starts_with('_'));
        Self { name, keys: flatten(keys), layer, turns_on }
    }

    /// Does nothing if another engine is asked for. The error has a line for each key at fault.
    pub(crate) fn apply(&self, values: &mut FlagValues) -> Result<()> {
        if self.turns_on {
            // accelerate's --multi_gpu only starts the processes in which the trainer then sets up DeepSpeed.
            let layer = self.layer.max(values.layer(key::multi_gpu).unwrap_or(self.layer));
            if values.layer(key::use_deepspeed) <= Some(layer) {
                values.insert(key::use_deepspeed, true.into(), layer);
            }
        }
        if Zero::from_flags(values).is_none() {
            return Ok(());
        }
        ensure!(
            !self.keys.is_empty(),
            "{} holds no settings; it must at least give zero_optimization.stage",
            self.name
        );
        let mut reader = Reader { file: self, unread: self.keys.clone(), values, errors: Vec::new() };
        reader.sharding();
        reader.batch();
        reader.precision();
        let optimizer_lacks_lr = reader.optimizer();
        reader.scheduler(optimizer_lacks_lr);
        reader.other_keys();
        match reader.errors.as_slice() {
            [] => Ok(()),
            [error] => bail!("in {}, {error}", self.name),
            errors => bail!("{} cannot be used as it is:\n  {}", self.name, errors.join("\n  ")),
        }
    }
}

struct Reader<'a> {
    file: &'a DeepSpeedFile,
    unread: Map<String, Value>,
    values: &'a mut FlagValues,
    errors: Vec<String>,
}

impl Reader<'_> {
    fn sharding(&mut self) {
        self.read_or("zero_optimization.stage", key::zero_stage, json!(0));
        for (section, old_switch, flag) in [
            ("offload_optimizer", "cpu_offload", key::offload_optimizer_device),
            ("offload_param", "cpu_offload_param", key::offload_param_device),
        ] {
            let is_on = self.take(&format!("zero_optimization.{old_switch}")) == Some(json!(true));
            let default = if is_on { "cpu" } else { "none" };
            self.read_or(&format!("zero_optimization.{section}.device"), flag, json!(default));
        }
        // 0 turns it off.
        if let Some(size) = self.take("tensor_parallel.autotp_size").filter(|size| !is_unset(size)) {
            self.agree("tensor_parallel.autotp_size", key::parallelism_config_tp_size, &size);
        }
    }

    fn batch(&mut self) {
        self.read("train_micro_batch_size_per_gpu", key::per_device_train_batch_size);
        self.read("gradient_accumulation_steps", key::gradient_accumulation_steps);
        self.read("gradient_clipping", key::max_grad_norm);
        match self.take("train_batch_size").map(|size| Kind::Integer(1).parse(&size)) {
            Some(Ok(size)) => self.values.deepspeed.train_batch_size = serde_json::from_value(size).ok(),
            Some(Err(error)) => self.errors.push(format!("train_batch_size {error}")),
            None => {}
        }
    }

    fn precision(&mut self) {
        self.read("fp16.enabled", key::fp16);
        self.read("bf16.enabled", key::bf16);
        self.read("bfloat16.enabled", key::bf16);
    }

    /// Returns whether there is an optimizer that names no learning rate, not even `auto`.
    fn optimizer(&mut self) -> bool {
        let Some(kind) = self.take("optimizer.type") else { return false };
        let name = kind.as_str().unwrap_or_default().to_lowercase();
        if name != "adamw" && name != "adam" {
            self.refuse_section("optimizer", &kind, "the optimizer is AdamW");
            return false;
        }
        if self.values.get(key::optim) != OptimizerName::AdamW {
            self.impose("its optimizer", key::optim, json!("adamw_torch"));
        }
        self.read("optimizer.params.lr", key::learning_rate);
        self.betas();
        self.read_or("optimizer.params.eps", key::adam_epsilon, json!(1e-8));
        let is_from_torch = self.take("optimizer.params.torch_adam") == Some(json!(true));
        let is_coupled = self.take("optimizer.params.adam_w_mode") == Some(json!(false)) && name == "adam";
        let default_decay = if is_from_torch && !is_coupled { 0.01 } else { 0.0 };
        self.read_or("optimizer.params.weight_decay", key::weight_decay, json!(default_decay));
        if self.values.get(key::weight_decay) > 0.0 {
            if is_coupled {
                let error = "optimizer.params.adam_w_mode false is refused: weight decay is always AdamW's. Set it to true";
                self.errors.push(error.into());
            }
            self.note("its optimizer would decay biases and norm weights too, which shardtune spares");
        }
        !self.has("optimizer.params.lr")
    }

    fn betas(&mut self) {
        let (path, flags) = ("optimizer.params.betas", [key::adam_beta1, key::adam_beta2]);
        match self.take(path) {
            Some(Value::Array(betas)) if betas.len() == 2 => {
                for (flag, beta) in flags.into_iter().zip(betas).filter(|(_, beta)| beta != "auto") {
                    self.agree(path, flag, &beta);
                }
            }
            Some(_) => self.errors.push(format!("{path} must be two numbers, or \"auto\"")),
            None if self.has(path) => {}
            None => {
                for (flag, default) in flags.into_iter().zip([0.9, 0.999]) {
                    self.impose(&format!("the default of {path}"), flag, json!(default));
                }
            }
        }
    }

    fn scheduler(&mut self, optimizer_lacks_lr: bool) {
        let kind = self.take("scheduler.type");
        let name = kind.as_ref().and_then(Value::as_str).unwrap_or_default();
        let peak = "scheduler.params.warmup_max_lr";
        if !self.has(peak) && (optimizer_lacks_lr || name == "WarmupDecayLR") {
            self.impose("the default learning rate", key::learning_rate, json!(DEFAULT_LR));
        }
        let Some(kind) = &kind else { return };
        if !SCHEDULERS.contains(&name) {
            return self.refuse_section(
                "scheduler",
                kind,
                &format!("the choices are {}", SCHEDULERS.join(", ")),
            );
        }
        self.impose("its scheduler", key::lr_scheduler_type, kind.clone());
        self.read(peak, key::learning_rate);
        self.read_or("scheduler.params.warmup_num_steps", key::warmup_steps, json!(1000));
        let kwargs: Map<String, Value> = SCHEDULER_KWARGS
            .iter()
            .filter_map(|&name| Some((name.to_owned(), self.take(&format!("scheduler.params.{name}"))?)))
            .collect();
        if let Some(total) = kwargs.get("total_num_steps").filter(|_| self.values.get(key::max_steps) > 0) {
            self.agree("scheduler.params.total_num_steps", key::max_steps, total);
        }
        self.impose("its scheduler", key::lr_scheduler_kwargs, kwargs.into());
    }

    fn other_keys(&mut self) {
        let (mut idle, mut refused) = (Vec::new(), Vec::new());
        for (path, value) in &self.unread {
            match idle_keys::name(path, value) {
                Some(name) if idle.contains(&name) => {}
                Some(name) => idle.push(name),
                None => refused.push(path),
            }
        }
        let refusal = |path| {
            format!("the key {path:?} is refused: FSDP has nothing like it. Remove it to train without it")
        };
        self.errors.extend(refused.iter().take(MAX_UNKNOWN_KEYS).map(refusal));
        if refused.len() > MAX_UNKNOWN_KEYS {
            self.errors.push("and more".into());
        }
        if !idle.is_empty() {
            self.note(&format!("these only tune DeepSpeed, and have no effect: {}", idle.join(", ")));
        }
    }

    fn has(&self, path: &str) -> bool {
        self.file.keys.contains_key(path)
    }

    /// Marks a key as read. Returns `None` if it is absent or `auto`.
    fn take(&mut self, path: &str) -> Option<Value> {
        self.unread.shift_remove(path).filter(|value| value != "auto")
    }

    fn read(&mut self, path: &str, flag: &Flag) {
        if let Some(raw) = self.take(path) {
            self.agree(path, flag, &raw);
        }
    }

    /// As `read`, for a key whose absence means DeepSpeed's `default`, whatever the flag says.
    fn read_or(&mut self, path: &str, flag: &Flag, default: Value) {
        match self.has(path) {
            true => self.read(path, flag),
            false => self.impose(&format!("the default of {path}"), flag, default),
        }
    }

    /// Gives `flag` the file's value, which must not contradict the user's.
    fn agree(&mut self, path: &str, flag: &Flag, raw: &Value) {
        let value = match flag.validate(raw) {
            Ok(value) => value,
            Err(error) => return self.errors.push(format!("{path} {error}")),
        };
        if let Some(given) = self.replace(flag, value) {
            let remedy = "Make them agree, or set it to \"auto\"";
            self.errors.push(format!("{path} is {raw}, but --{} is {given}. {remedy}", flag.name));
        }
    }

    /// As `agree`, where transformers lets the file win without a word.
    fn impose(&mut self, what: &str, flag: &Flag, raw: Value) {
        let value = flag.validate(&raw).expect("this module imposes only values that their flags take");
        if let Some(given) = self.replace(flag, value.clone()) {
            self.note(&format!("{what} makes --{} {value} and not {given}, as under DeepSpeed", flag.name));
        }
    }

    /// Returns the user's value, if it was another. What accelerate's file says gives way in silence, as it is shared
    /// between jobs.
    fn replace(&mut self, flag: &Flag, value: Value) -> Option<Value> {
        let (given, layer) = (self.values.inspect(flag), self.values.layer(flag));
        let is_contradicted = layer > Some(Layer::AccelerateFile) && given != value && !given.is_null();
        self.values.insert(flag, value, self.file.layer.max(layer.unwrap_or(self.file.layer)));
        is_contradicted.then_some(given)
    }

    fn refuse_section(&mut self, section: &str, kind: &Value, why: &str) {
        self.errors.push(format!(
            "{section}.type {kind} is refused: {why}. Without that section, the trainer's flags decide"
        ));
        self.unread.retain(|path, _| !path.starts_with(section));
    }

    fn note(&mut self, text: &str) {
        self.values.deepspeed.notes.push(format!("in {}, {text}", self.file.name));
    }
}
