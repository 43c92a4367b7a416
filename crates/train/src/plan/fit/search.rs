//! Shrinks a job until it fits: smaller micro-batches first, which cost little, and then as few recomputed blocks as
//! it takes.

use anyhow::{Result, bail};
use serde::Serialize;

use super::workload::binary_search;
use super::{Choices, Usage, Workload};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(crate) struct Fit {
    #[serde(flatten)]
    pub(crate) choices: Choices,
    /// The memory that each rank needs.
    pub(crate) usage: Usage,
}

impl Workload<'_> {
    pub(crate) fn fit(&self) -> Result<Fit> {
        let (budgets, blocks) = self.open_ranges();
        let fits = |micro_batch_tokens, recomputed_blocks| {
            self.fits(Choices { micro_batch_tokens, recomputed_blocks })
        };
        let Some(recomputed_blocks) = binary_search(blocks.clone(), |blocks| fits(*budgets.start(), blocks))?
        else {
            bail!(self.refusal()?);
        };
        // Where blocks are recomputed only to fit, the memory left is less than one block's.
        let (smallest, largest) = budgets.into_inner();
        let reduction =
            binary_search(0..=largest - smallest, |reduction| fits(largest - reduction, recomputed_blocks))?;
        let micro_batch_tokens = reduction.map_or(smallest, |reduction| largest - reduction);
        let choices = Choices { micro_batch_tokens, recomputed_blocks };
        Ok(Fit { choices, usage: self.usage(choices)? })
    }
}
