//! The values of flags as checkpoints and exports store them, and what has changed since.

use anyhow::{Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Method;
use crate::flags::value_types::LossType;
use crate::flags::{self, Flag, OnResume, key};
use crate::options::OptimizerName;
use crate::remedy::Remedy;

/// Values of flags, by name. Which flags are stored and compared follows from each one's [`OnResume`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RecordedFlags(Map<String, Value>);

impl RecordedFlags {
    /// Takes the flags of the given `classes` from `Options::effective_flags`, or from a journal's copy of it.
    pub fn new(effective_flags: &Map<String, Value>, classes: &[OnResume]) -> Self {
        let entry = |flag: &Flag| Some((flag.name.to_owned(), effective_flags.get(flag.name)?.clone()));
        Self(flags_of(method_of(effective_flags), classes).filter_map(entry).collect())
    }

    pub fn get(&self, flag: &Flag) -> Option<&Value> {
        self.0.get(flag.name)
    }

    pub fn set(&mut self, flag: &Flag, value: impl Into<Value>) {
        self.0.insert(flag.name.to_owned(), value.into());
    }

    /// Completes a record of all flags from a release that lacked some. Its runs behaved as their defaults do.
    pub fn with_defaults(mut self) -> Self {
        for flag in flags::of(method_of(&self.0)) {
            self.0.entry(flag.name).or_insert_with(|| flag.default_value());
        }
        self
    }

    /// Fails if `earlier` is of another command. Two commands differ in their defaults too, and a list of those changes
    /// would hide the cause.
    pub fn check_same_method(&self, earlier: &Self) -> Result<()> {
        let (was, now) = (method_of(&earlier.0), method_of(&self.0));
        ensure!(
            was == now,
            "it is a run of {was}, which {now} cannot continue; go on with `shardtune {was}`. To tune its weights \
             with {now}, give it as --model_name_or_path or --adapter_name_or_path, with another --output_dir"
        );
        Ok(())
    }

    /// Whether the run had the command of the job that has these `effective_flags`.
    pub fn is_of_same_method(&self, effective_flags: &Map<String, Value>) -> bool {
        method_of(&self.0) == method_of(effective_flags)
    }

    /// Fails if KTO's loss has changed. Only one of the two has the KL term, whose documents are part of the data.
    pub fn check_same_kto_loss(&self, earlier: &Self) -> Result<()> {
        let change = self.change(earlier, key::loss_type).filter(|_| method_of(&self.0) == Method::Kto);
        let remedy = Remedy::new(self).restore(earlier, [key::loss_type as &Flag]).clause();
        change.zip(remedy).map_or(Ok(()), |(change, remedy)| {
            bail!("KTO cannot change {change}, since only one of them has the KL term's rows; {remedy}")
        })
    }

    /// Describes each change after which an evaluation's metrics cannot be compared with `earlier`'s.
    pub fn changes_of_loss(&self, earlier: &Self) -> Vec<String> {
        let of_loss: [&Flag; 14] = [
            key::loss_type,
            key::label_smoothing_factor,
            key::router_aux_loss_coef,
            key::beta,
            key::loss_weights,
            key::label_smoothing,
            key::f_divergence_type,
            key::f_alpha_divergence_coef,
            key::ld_alpha,
            key::use_weighting,
            key::discopop_tau,
            key::rpo_alpha,
            key::desirable_weight,
            key::undesirable_weight,
        ];
        of_loss.into_iter().filter_map(|flag| self.change(earlier, flag)).collect()
    }

    /// Describes each change among the flags of `classes`. A flag that `earlier` did not record has not changed.
    pub fn changes_since(&self, earlier: &Self, classes: &[OnResume]) -> Vec<String> {
        flags_of(method_of(&self.0), classes).filter_map(|flag| self.change(earlier, flag)).collect()
    }

    fn change(&self, earlier: &Self, flag: &Flag) -> Option<String> {
        let (was, now) = (earlier.0.get(flag.name)?, self.0.get(flag.name)?);
        (!mean_the_same(flag, was, now)).then(|| format!("--{} from {was} to {now}", flag.name))
    }

    pub fn renames_base(&self, earlier: &Self) -> bool {
        !self.changes_since(earlier, &[OnResume::BaseModel]).is_empty()
    }
}

pub(crate) fn mean_the_same(flag: &Flag, a: &Value, b: &Value) -> bool {
    fn read_alike<T: DeserializeOwned + PartialEq>(a: &Value, b: &Value) -> bool {
        T::deserialize(a).is_ok_and(|a| T::deserialize(b).is_ok_and(|b| a == b))
    }
    // A switch that is not given is off.
    let is_off = |value: &Value| value.is_null() || *value == false;
    a == b
        || is_off(a) && is_off(b)
        || flag.name == key::optim.name && read_alike::<OptimizerName>(a, b)
        || flag.name == key::loss_type.name && read_alike::<LossType>(a, b)
}

/// A release that recorded no `--loss_type` had only `sft`.
fn method_of(values: &Map<String, Value>) -> Method {
    let loss_type = values.get(key::loss_type.name).and_then(|value| LossType::deserialize(value).ok());
    loss_type.map_or(Method::Sft, |loss_type| loss_type.method())
}

fn flags_of(method: Method, classes: &[OnResume]) -> impl Iterator<Item = &'static Flag> {
    classes.iter().flat_map(move |&class| flags::of(method).filter(move |flag| flag.on_resume == class))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::OnResume::{FinalResult, Hyperparameter, RunLength};
    use super::*;

    fn recorded(values: Value) -> RecordedFlags {
        RecordedFlags::new(values.as_object().unwrap(), &[RunLength, Hyperparameter])
    }

    #[test]
    fn only_the_flags_of_the_given_classes_are_stored() {
        let stored = recorded(json!({"dtype": "auto", "seed": 1, "max_steps": 4, "vocab_size": 8}));
        assert_eq!(json!(stored), json!({"max_steps": 4, "seed": 1}));
    }

    #[test]
    fn two_names_of_one_thing_are_no_change_and_a_later_flag_had_its_default() {
        let earlier = recorded(json!({"optim": "adamw_torch", "loss_type": "chunked_nll"})).with_defaults();
        let changes = |now| recorded(now).changes_since(&earlier, &[Hyperparameter]);
        assert!(changes(json!({"optim": "paged_adamw_32bit", "loss_type": "nll", "seed": 42})).is_empty());
        assert_eq!(changes(json!({"optim": "adamw_8bit", "neftune_noise_alpha": 5})).len(), 2);
    }

    #[test]
    fn a_record_has_the_flags_and_the_defaults_of_its_own_command() {
        // A journal's copy of the flags also holds the keys of the model's config.
        let sft = recorded(json!({"loss_type": "ForCausalLM", "beta": 1.0})).with_defaults();
        assert_eq!((sft.0.get("beta"), &sft.0["learning_rate"]), (None, &json!(2e-5)));
        let dpo = recorded(json!({"loss_type": ["sft"], "beta": 0.2})).with_defaults();
        assert_eq!((dpo.0.get("packing"), &dpo.0["learning_rate"]), (None, &json!(1e-6)));
        let now = recorded(json!({"loss_type": ["sft"], "beta": 0.1}));
        assert_eq!(now.changes_since(&dpo, &[Hyperparameter]), ["--beta from 0.2 to 0.1"]);
    }

    #[test]
    fn a_run_of_another_command_is_refused() {
        let kto = recorded(json!({"loss_type": "kto", "seed": 1}));
        for (earlier, command) in [(json!({"seed": 2}), "sft"), (json!({"loss_type": ["sigmoid"]}), "dpo")] {
            let refusal = kto.check_same_method(&recorded(earlier)).unwrap_err().to_string();
            assert!(refusal.starts_with(&format!("it is a run of {command}, which kto cannot")));
        }
        kto.check_same_method(&recorded(json!({"loss_type": "apo_zero_unpaired"}))).unwrap();
    }

    #[test]
    fn a_flag_that_was_not_recorded_or_is_still_off_has_not_changed() {
        let earlier = recorded(json!({"seed": 1, "max_steps": 4, "tf32": null}));
        let now = recorded(json!({"seed": 2, "max_steps": 5, "tf32": false, "weight_decay": 0.1}));
        assert_eq!(now.changes_since(&earlier, &[Hyperparameter, FinalResult]), ["--seed from 1 to 2"]);
    }
}
