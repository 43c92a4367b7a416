//! What becomes of a head that is tied to the embedding, when an adapter touches either.

use anyhow::{Result, ensure};

use super::config::{LoraConfig, LoraSource};
use crate::layers::head::HEAD_MODULE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tie {
    /// The tie stays as it is. A model that has none counts as this too.
    Kept,
    /// The head starts as a copy of the embedding, and then differs from it.
    Untied,
    /// The same, and both have an adapter if either is named: PEFT stores its tied adapter once for each.
    UntiedWithBothAdapted,
}

impl Tie {
    /// Follows PEFT's rules. `embedding` is the name of that module.
    pub(super) fn of(embedding: &str, lora: &LoraConfig, source: LoraSource) -> Result<Self> {
        let modules = [embedding, HEAD_MODULE];
        let saved = modules.map(|module| lora.saves(&format!("{module}.weight")));
        let adapted = [0, 1].map(|i| !saved[i] && lora.adapts(modules[i], None));
        let [embedding_ids, head_ids] = lora.trainable_tokens(embedding)?;
        let (is_saved, is_adapted) = (saved.contains(&true), adapted.contains(&true));

        if is_saved && lora.ensure_weight_tying {
            ensure!(
                !is_adapted && embedding_ids.is_empty() && head_ids.is_empty(),
                "this model's head is its embedding, which trains whole, so neither can have an adapter or \
                 trainable tokens as well"
            );
            return Ok(Self::Kept);
        }
        if !embedding_ids.is_empty() {
            ensure!(
                !saved[1] && !adapted[1],
                "rows of the embedding are to train, which PEFT cannot combine with an adapter or a saved copy of the \
                 head that is tied to it; name both modules in --lora_target_modules or --lora_modules_to_save, or \
                 neither"
            );
            return Ok(if head_ids.is_empty() || head_ids == embedding_ids {
                Self::Kept
            } else {
                Self::Untied
            });
        }
        // From flags, the tie is asked for only on behalf of saved modules. TRL gives each target its own adapter.
        if is_adapted && lora.ensure_weight_tying && source == LoraSource::File {
            return Ok(Self::UntiedWithBothAdapted);
        }
        Ok(if is_saved || is_adapted || !head_ids.is_empty() { Self::Untied } else { Self::Kept })
    }
}
