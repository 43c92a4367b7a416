//! What a checkpoint holds besides a loadable model. `docs/checkpoints.md` describes it for other readers.

use model::Decoder;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::metrics::Progress;
use crate::records::Recipe;
use crate::weights::identity::Base;

pub(crate) const CHECKPOINT_VERSION: u32 = 1;
/// This file lists every other file of the folder.
pub(crate) const CHECKSUMS: &str = "checksums.json";
pub(crate) const RECORD: &str = "shardtune_state.json";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Contents {
    /// The fp32 weights and the optimizer's states.
    Everything,
    /// Only the weights.
    Model,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Record<P = Progress> {
    pub(crate) format_version: u32,
    /// The journal's id for the run when it first began. Every resume keeps it.
    pub(crate) run: String,
    pub(crate) contents: Contents,
    /// A version 1 checkpoint may lack the base.
    #[serde(default)]
    pub(crate) base: Option<Base>,
    /// Only a partial fine-tune has this [`frozen_hash`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) frozen: Option<String>,
    pub(crate) recipe: Recipe,
    pub(crate) progress: P,
}

/// Returns a hash of the names of the parameters that a run with no adapter freezes, if there are any.
pub(crate) fn frozen_hash(decoder: &Decoder) -> Option<String> {
    let frozen = decoder.parameters.iter().filter(|parameter| parameter.is_counted() && !parameter.trainable);
    let mut names: Vec<&str> = frozen.map(|parameter| parameter.name.as_str()).collect();
    names.sort_unstable();
    let hash = format!("{:016x}", XxHash3_64::oneshot(names.join("\n").as_bytes()));
    (decoder.adapter_config.is_none() && !names.is_empty()).then_some(hash)
}

impl Record {
    /// Whether the base's weights are on record. If so, they decide whether a model is the base, and its name does not.
    pub(crate) fn knows_base(&self) -> bool {
        self.base.as_ref().is_some_and(|base| base.identity.weights_hash.is_some())
    }
}
