//! What becomes of a head that is tied to the embedding, when an adapter touches either.

use anyhow::{Result, ensure};

use super::config::LoraConfig;
use super::{HEAD, LoraSource};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tie {
    /// Also if there was none.
    Kept,
    /// The head starts as a copy of the embedding, and goes its own way.
    Parted,
    /// Likewise, and both have an adapter if either is named: PEFT stores its tied adapter once for each.
    PartedWithBothAdapted,
}

impl Tie {
    /// As PEFT decides it. `embedding` is the name of that module.
    pub(super) fn of(embedding: &str, settings: &LoraConfig, origin: LoraSource) -> Result<Self> {
        let modules = [embedding, HEAD];
        let saved = modules.map(|module| settings.saves(&format!("{module}.weight")));
        let adapted =
            [0, 1].map(|at| !saved[at] && settings.blocks.is_empty() && settings.targets(modules[at]));
        let [embedding_ids, head_ids] = settings.trainable_tokens(embedding)?;
        let (is_saved, is_adapted) = (saved.contains(&true), adapted.contains(&true));

        if is_saved && settings.keeps_tie {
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
                Self::Parted
            });
        }
        // From flags, the tie is asked for only on behalf of saved modules. TRL gives each target its own adapter.
        if is_adapted && settings.keeps_tie && origin == LoraSource::File {
            return Ok(Self::PartedWithBothAdapted);
        }
        Ok(if is_saved || is_adapted || !head_ids.is_empty() { Self::Parted } else { Self::Kept })
    }
}
