//! What tells one base model from another: a hash of its config and a hash of its weights.
//!
//! Neither depends on where the files lie, on their format, or on the rank count. Checkpoints and adapters store
//! both, so their definition in `docs/checkpoints.md` is part of those formats.

use std::fmt;

use anyhow::{Result, ensure};
use comm::Collectives;
use hub::{ModelFiles, Weights};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use twox_hash::XxHash3_128;

/// Fields that change when a model is saved again, and that have no bearing on what its weights compute.
const IGNORED_FIELDS: [&str; 9] = [
    "_name_or_path",
    "auto_map",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "pad_token_id",
    "torch_dtype",
    "transformers_version",
    "use_cache",
];
/// The configs within a multimodal model's, which have such fields too.
const INNER_CONFIGS: [&str; 3] = ["audio_config", "text_config", "vision_config"];
/// The keys in a safetensors header. There the hashes go wherever the weights go, and PEFT ignores them.
const CONFIG_KEY: &str = "shardtune.base_config_hash";
const WEIGHTS_KEY: &str = "shardtune.base_weights_hash";
/// The number of a tensor's elements that are hashed together.
const BLOCK: usize = 4096;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BaseIdentity {
    config_hash: String,
    /// This is `None` if the weights have not been read.
    pub(crate) weights_hash: Option<String>,
}

/// The model that a run began from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Base {
    /// A name on the Hub, or the last part of a path.
    pub(crate) name: String,
    pub(crate) on_hub: bool,
    #[serde(flatten)]
    pub(crate) identity: BaseIdentity,
}

impl Base {
    pub fn new(files: &ModelFiles, identity: BaseIdentity) -> Self {
        Self { name: files.public_name().to_owned(), on_hub: files.hub_name().is_some(), identity }
    }
}

impl BaseIdentity {
    pub fn of_config(config: &Value) -> Self {
        let mut config = config.clone();
        remove_ignored_fields(&mut config);
        config.sort_all_objects();
        make_numbers_floats(&mut config);
        Self { config_hash: hex(XxHash3_128::oneshot(config.to_string().as_bytes())), weights_hash: None }
    }

    /// `hash` must cover every element once.
    pub fn new(config: &Value, hash: WeightsHash) -> Self {
        Self { weights_hash: Some(hash.to_string()), ..Self::of_config(config) }
    }

    /// Returns the identity of the base of these weights, if shardtune has recorded it in them.
    pub(crate) fn recorded_in(weights: &Weights) -> Option<Self> {
        let config_hash = weights.metadata(CONFIG_KEY)?.to_owned();
        Some(Self { config_hash, weights_hash: weights.metadata(WEIGHTS_KEY).map(str::to_owned) })
    }

    /// Returns the entries for a safetensors header.
    pub(crate) fn metadata(&self) -> Vec<(&str, &str)> {
        let weights = self.weights_hash.as_deref().map(|hash| (WEIGHTS_KEY, hash));
        [(CONFIG_KEY, self.config_hash.as_str())].into_iter().chain(weights).collect()
    }

    /// Fails unless the model `name`, which has this identity, is the one that was `recorded`, as far as both are
    /// known.
    pub(crate) fn check(&self, name: &str, recorded: &Self) -> Result<()> {
        let both_hashes = self.weights_hash.as_ref().zip(recorded.weights_hash.as_ref());
        let same_config = self.config_hash == recorded.config_hash;
        let part = if same_config { "weights" } else { "config.json" };
        ensure!(
            same_config && both_hashes.is_none_or(|(found, recorded)| found == recorded),
            "its base model differs from {name} in {part}\n  trained on: {recorded}\n  found:      {self}"
        );
        Ok(())
    }
}

impl fmt::Display for BaseIdentity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        // A recorded hash is untrusted text.
        write!(f, "config {}", self.config_hash.escape_debug())?;
        self.weights_hash.iter().try_for_each(|hash| write!(f, ", weights {}", hash.escape_debug()))
    }
}

fn remove_ignored_fields(config: &mut Value) {
    let Some(fields) = config.as_object_mut() else { return };
    fields.retain(|key, _| !IGNORED_FIELDS.contains(&key.as_str()));
    for key in INNER_CONFIGS {
        fields.get_mut(key).into_iter().for_each(remove_ignored_fields);
    }
}

/// Writers differ in whether they put 10000 or 10000.0.
fn make_numbers_floats(value: &mut Value) {
    match value {
        Value::Number(number) => *value = number.as_f64().into(),
        Value::Array(items) => items.iter_mut().for_each(make_numbers_floats),
        Value::Object(fields) => fields.values_mut().for_each(make_numbers_floats),
        _ => {}
    }
}

fn hex(hash: u128) -> String {
    format!("{hash:032x}")
}

/// A sum with one term for each block of each tensor, so that ranks add the blocks that they load, in any order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WeightsHash(u128);

impl WeightsHash {
    /// Adds the blocks that begin within `values`, the elements from `first` on of a tensor that has `len`.
    /// If the last of those blocks reaches past `values`, `read(first element, block)` is asked for it.
    pub(crate) fn add(
        &mut self,
        (name, len): (&str, usize),
        first: usize,
        values: &[f32],
        mut read: impl FnMut(usize, &mut [f32]) -> Result<()>,
    ) -> Result<()> {
        for start in (first.next_multiple_of(BLOCK)..first + values.len()).step_by(BLOCK) {
            let end = len.min(start + BLOCK);
            if let Some(block) = values.get(start - first..end - first) {
                self.add_block(name, start, block);
            } else {
                let mut block = vec![0.0; end - start];
                read(start, &mut block)?;
                self.add_block(name, start, &block);
            }
        }
        Ok(())
    }

    fn add_block(&mut self, name: &str, start: usize, block: &[f32]) {
        let contents = XxHash3_128::oneshot(bytemuck::cast_slice(block));
        let term = [name.as_bytes(), &(start as u64).to_le_bytes(), &contents.to_le_bytes()].concat();
        self.0 = self.0.wrapping_add(XxHash3_128::oneshot(&term));
    }

    /// Returns each rank's hash, by rank. All ranks of the group call it.
    fn gather(self, group: &dyn Collectives) -> Result<Vec<Self>> {
        let by_rank = group.all_gather_u64(&[(self.0 >> 64) as u64, self.0 as u64])?;
        Ok(by_rank.iter().map(|halves| Self(u128::from(halves[0]) << 64 | u128::from(halves[1]))).collect())
    }

    /// Returns the hash of all that the ranks of `group` have added. All of them call it.
    pub(crate) fn sum(self, group: &dyn Collectives) -> Result<Self> {
        Ok(Self(self.gather(group)?.iter().fold(0, |sum, part| sum.wrapping_add(part.0))))
    }

    /// Whether all ranks of `group` have this hash. All of them call it.
    pub(crate) fn is_shared(self, group: &dyn Collectives) -> Result<bool> {
        Ok(self.gather(group)?.iter().all(|&hash| hash == self))
    }
}

impl fmt::Display for WeightsHash {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&hex(self.0))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    const LEN: usize = 3 * BLOCK + 5;

    fn hash(name: &str, values: &[f32], boundaries: &[usize]) -> WeightsHash {
        let mut hash = WeightsHash::default();
        let read = |first: usize, block: &mut [f32]| {
            block.copy_from_slice(&values[first..first + block.len()]);
            Ok(())
        };
        for piece in boundaries.windows(2).rev() {
            hash.add((name, values.len()), piece[0], &values[piece[0]..piece[1]], read).unwrap();
        }
        hash
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 48, ..ProptestConfig::default() })]

        #[test]
        fn the_hash_follows_every_element_and_no_shard_border(
            mut boundaries in prop::collection::vec(0..=LEN, 0..6),
            changed in 0..LEN,
        ) {
            let mut values: Vec<f32> = (0..LEN).map(|at| (at % BLOCK) as f32).collect();
            let whole = hash("w", &values, &[0, LEN]);
            boundaries.extend([0, LEN]);
            boundaries.sort_unstable();
            prop_assert_eq!(hash("w", &values, &boundaries), whole);
            prop_assert_ne!(hash("v", &values, &boundaries), whole);
            values[changed] = values[changed].next_up();
            prop_assert_ne!(hash("w", &values, &boundaries), whole);
        }
    }

    #[test]
    fn blocks_in_another_order_are_other_weights() {
        let mut values: Vec<f32> = (0..2 * BLOCK).map(|at| at as f32).collect();
        let before = hash("w", &values, &[0, 2 * BLOCK]);
        values.rotate_left(BLOCK);
        assert_ne!(hash("w", &values, &[0, 2 * BLOCK]), before);
    }

    #[test]
    fn a_config_that_was_only_saved_again_is_the_same() {
        let identity = |config: Value| BaseIdentity::of_config(&config);
        let first =
            identity(json!({"rope": {"theta": 10000, "type": "yarn"}, "layers": 2, "dtype": "bfloat16"}));
        assert_eq!(
            first,
            identity(json!({"layers": 2, "use_cache": false, "rope": {"type": "yarn", "theta": 1e4}}))
        );
        assert_ne!(first, identity(json!({"layers": 2, "rope": {"type": "yarn", "theta": 10001}})));
        let wrapper = |text: Value| identity(json!({"text_config": text}));
        assert_eq!(wrapper(json!({"layers": 2})), wrapper(json!({"layers": 2, "use_cache": false})));
        assert_ne!(wrapper(json!({"layers": 2})), wrapper(json!({"layers": 3})));
    }
}
