//! Tokens to the residual stream: dropout(project(table[token]) + positions[position]).

use anyhow::Result;
use kernels::{Dtype, Gradient, Tensor};

use super::linear::{self, Destination, Linear};
use crate::context::DropoutSite;
use crate::description::Positions;
use crate::parameters::{Handle, Role, Scope};
use crate::{Context, Description};

pub struct Embedding {
    pub(crate) tokens: Handle,
    tied: bool,
    projection: Option<Linear>,
    /// The learned table, and the row of position 0.
    positions: Option<(Handle, usize)>,
    width: usize,
    dropout: DropoutSite,
}

/// What the projection keeps, if there is one.
pub struct Saved(Option<linear::Saved>);

impl Embedding {
    pub(crate) fn declare(mut scope: Scope, model: &Description) -> Self {
        let Description { names, vocabulary, width, embedding_width, tied, .. } = *model;
        let tokens = scope.within(names.tokens).matrix(Role::Table, vocabulary, embedding_width);
        let positions = match model.positions {
            Positions::Learned { count, offset } => {
                Some((scope.within(names.positions).matrix(Role::Table, count + offset, width), offset))
            }
            Positions::Rotary(_) => None,
        };
        let projection = (embedding_width != width)
            .then(|| Linear::declare(scope.within("project_in"), embedding_width, width, false, false));
        Self {
            tokens,
            tied,
            projection,
            positions,
            width,
            dropout: DropoutSite::new(model.dropout.embedding, &scope.prefix),
        }
    }

    fn look_up(&self, cx: Context, dtype: Dtype) -> Result<Tensor> {
        let found = cx.device().allocate(cx.batch.tokens.rows.len(), self.tokens.cols, dtype)?;
        cx.device().gather_rows(&cx.weight(self.tokens), &cx.batch.tokens.rows, None, &found)?;
        Ok(found)
    }

    pub fn forward(&self, cx: Context) -> Result<(Tensor, Saved)> {
        let (x, saved) = match &self.projection {
            None => (self.look_up(cx, Dtype::F32)?, None),
            Some(projection) => {
                let x = cx.device().allocate(cx.batch.tokens.rows.len(), self.width, Dtype::F32)?;
                let found = self.look_up(cx, cx.compute())?;
                let saved = projection.forward_into(cx, &found, Destination::replacing(&x))?;
                (x, Some(saved))
            }
        };
        if let Some((table, offset)) = self.positions {
            cx.device().gather_rows(
                &cx.weight(table).row_range(offset..table.rows),
                &cx.batch.positions.rows,
                Some(&x),
                &x,
            )?;
        }
        if let Some(dropout) = cx.dropout(self.dropout) {
            cx.device().combine(&x, Some(dropout), None, &x)?;
        }
        Ok((x, Saved(saved)))
    }

    pub fn backward(&self, cx: Context, saved: Saved, d_x: Tensor) -> Result<()> {
        if let Some(dropout) = cx.dropout(self.dropout) {
            cx.device().combine(&d_x, Some(dropout), None, &d_x)?;
        }
        if let Some((table, offset)) = self.positions
            && let Some(d_table) = cx.gradient(table)
        {
            let d_table = ready_to_add(cx, d_table)?.row_range(offset..table.rows);
            cx.device().scatter_rows(&d_x, &cx.batch.positions.groups, &d_table)?;
        }
        let d_found = match self.projection.as_ref().zip(saved.0) {
            None => d_x,
            Some((projection, saved)) => {
                projection.backward(cx, saved, &cx.device().cast(&d_x, cx.compute())?)?
            }
        };
        if let Some(d_table) = cx.gradient(self.tokens) {
            // A tied head has written every row already.
            let d_table = if self.tied { d_table.tensor } else { ready_to_add(cx, d_table)? };
            cx.device().scatter_rows(&d_found, &cx.batch.tokens.groups, &d_table)?;
        }
        Ok(())
    }
}

fn ready_to_add(cx: Context, gradient: Gradient) -> Result<Tensor> {
    if !gradient.accumulate {
        cx.device().zero(&gradient.tensor)?;
    }
    Ok(gradient.tensor)
}
