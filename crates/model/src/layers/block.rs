//! A decoder block: two branches, each joined to the residual stream through a norm and dropout.

use anyhow::Result;
use kernels::{Dtype, Tensor};

use super::linear::Destination;
use super::norm::{self, Norm};
use crate::context::DropoutSite;
use crate::mixers::attention::Attention;
use crate::mixers::mlp::Mlp;
use crate::params::Scope;
use crate::{Context, ModelSpec};

pub struct Block {
    attention: Residual<Attention>,
    mlp: Residual<Mlp>,
}

/// What a block's backward pass needs: its activations, or only the input from which to make them again.
pub struct Saved(Kept);

enum Kept {
    Activations(Box<(ResidualSaved<Attention>, ResidualSaved<Mlp>)>),
    Input(Tensor),
}

impl Block {
    pub(crate) fn declare(mut scope: Scope, model: &ModelSpec, index: usize) -> Self {
        let attention = Attention::declare(&mut scope, model, index);
        let attention = Residual::declare(scope.within(model.names.attention_norm), model, attention);
        let mlp = Mlp::declare(&mut scope, model);
        Self { attention, mlp: Residual::declare(scope.within(model.names.mlp_norm), model, mlp) }
    }

    pub fn forward(&self, cx: Context, x: &Tensor, recompute: bool) -> Result<(Tensor, Saved)> {
        let (middle, attention) = self.attention.forward(cx, x)?;
        let (y, mlp) = self.mlp.forward(cx, &middle)?;
        Ok((
            y,
            Saved(if recompute {
                Kept::Input(x.clone())
            } else {
                Kept::Activations(Box::new((attention, mlp)))
            }),
        ))
    }

    /// `d_stream` comes in as the gradient of the output and leaves as that of the input.
    pub fn backward(&self, cx: Context, saved: Saved, d_stream: &Tensor) -> Result<()> {
        let (attention, mlp) = match saved.0 {
            Kept::Activations(activations) => *activations,
            Kept::Input(x) => {
                let (_, saved) = self.forward(cx, &x, false)?;
                return self.backward(cx, saved, d_stream);
            }
        };
        self.mlp.backward(cx, mlp, d_stream)?;
        self.attention.backward(cx, attention, d_stream)
    }
}

/// `x` and `d_y` are of the compute type.
pub(crate) trait Branch {
    type Saved;

    fn forward(&self, cx: Context, x: Tensor, y: Destination) -> Result<Self::Saved>;

    /// Is done with `d_y` before it writes `d_x`, which may be the same tensor.
    fn backward(&self, cx: Context, saved: Self::Saved, d_y: &Tensor, d_x: Destination) -> Result<()>;
}

/// x + dropout(branch(norm(x))), or with the norm after the sum, norm(x + dropout(branch(x))).
struct Residual<B> {
    branch: B,
    norm: Norm,
    norm_after: bool,
    dropout: DropoutSite,
}

struct ResidualSaved<B: Branch> {
    norm: norm::Saved,
    branch: B::Saved,
}

impl<B: Branch> Residual<B> {
    fn declare(norm_scope: Scope, model: &ModelSpec, branch: B) -> Self {
        let dropout = DropoutSite::new(model.dropout.residual, &norm_scope.prefix);
        let norm = Norm::declare(norm_scope, model.norms, model.hidden_size);
        Self { branch, norm, norm_after: model.norms.after_residual, dropout }
    }

    fn forward(&self, cx: Context, x: &Tensor) -> Result<(Tensor, ResidualSaved<B>)> {
        if self.norm_after {
            let (sum, branch) = self.add_branch(cx, cx.device().cast(x, cx.compute())?, x)?;
            let (y, norm) = self.norm.forward(cx, &sum, Dtype::F32)?;
            return Ok((y, ResidualSaved { norm, branch }));
        }
        let (normed, norm) = self.norm.forward(cx, x, cx.compute())?;
        let (y, branch) = self.add_branch(cx, normed, x)?;
        Ok((y, ResidualSaved { norm, branch }))
    }

    fn backward(&self, cx: Context, saved: ResidualSaved<B>, d_stream: &Tensor) -> Result<()> {
        if self.norm_after {
            self.norm.backward(cx, saved.norm, d_stream, Destination::replacing(d_stream))?;
            return self.branch.backward(
                cx,
                saved.branch,
                &self.d_branch(cx, d_stream)?,
                Destination::adding_to(d_stream),
            );
        }
        let d_normed = cx.device().allocate_like(d_stream, Dtype::F32)?;
        self.branch.backward(
            cx,
            saved.branch,
            &self.d_branch(cx, d_stream)?,
            Destination::replacing(&d_normed),
        )?;
        self.norm.backward(cx, saved.norm, &d_normed, Destination::adding_to(d_stream))
    }

    /// stream + dropout(branch(input)). With no dropout, the branch's last product does the sum.
    fn add_branch(&self, cx: Context, input: Tensor, stream: &Tensor) -> Result<(Tensor, B::Saved)> {
        let (sum, dropout) = (cx.device().allocate_like(stream, Dtype::F32)?, cx.dropout(self.dropout));
        let addend = Some(stream).filter(|_| dropout.is_none());
        let saved = self.branch.forward(cx, input, Destination { tensor: &sum, addend })?;
        if dropout.is_some() {
            cx.device().run(kernels::DropoutAdd { x: &sum, dropout, addend: Some(stream), out: &sum })?;
        }
        Ok((sum, saved))
    }

    fn d_branch(&self, cx: Context, d_sum: &Tensor) -> Result<Tensor> {
        let Some(dropout) = cx.dropout(self.dropout) else { return cx.device().cast(d_sum, cx.compute()) };
        let d_branch = cx.device().allocate_like(d_sum, cx.compute())?;
        cx.device().run(kernels::DropoutAdd {
            x: d_sum,
            dropout: Some(dropout),
            addend: None,
            out: &d_branch,
        })?;
        Ok(d_branch)
    }
}
