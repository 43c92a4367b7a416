//! The entity, project and id that name a W&B run.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// W&B's `entity/project/id`. By default the entity is the API key's own, the project is `huggingface`, and the id
/// is that of the journal's run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WandbRunPath {
    pub entity: Option<String>,
    pub project: Option<String>,
    pub id: Option<String>,
}

impl WandbRunPath {
    pub(crate) fn validate(&self) -> Result<()> {
        let check = |what: &str, name: &Option<String>, forbidden: &str| {
            let Some(name) = name else { return Ok(()) };
            let is_valid = (1..=128).contains(&name.chars().count())
                && !name.contains(|c: char| forbidden.contains(c) || c.is_control())
                && !["", ".", ".."].contains(&name.trim());
            ensure!(
                is_valid,
                "{name:?} cannot be a W&B {what}: use 1 to 128 characters, and none of {forbidden}"
            );
            Ok(())
        };
        check("entity (WANDB_ENTITY or --wandb_entity)", &self.entity, "/")?;
        check("project (WANDB_PROJECT or --wandb_project)", &self.project, "/\\#?%:")?;
        check("run id (WANDB_RUN_ID)", &self.id, ":;,#?/'")?;
        ensure!(self.id.iter().all(|id| id.trim() == id), "WANDB_RUN_ID must not begin or end with a space");
        Ok(())
    }

    /// Fills each part that is unset from `other`.
    pub(super) fn or(self, other: Self) -> Self {
        Self {
            entity: self.entity.or(other.entity),
            project: self.project.or(other.project),
            id: self.id.or(other.id),
        }
    }

    /// Whether each part that is set here has the same value in `other`.
    pub(super) fn is_subset_of(&self, other: &Self) -> bool {
        self.clone().or(other.clone()) == *other
    }
}
