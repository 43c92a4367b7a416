//! A sublayer: a mixer with its norms and its residual connection.

use anyhow::Result;
use kernels::{DropoutAdd, Dtype, Scale, Tensor};

use crate::context::{Context, DropoutSite};
use crate::layers::Destination;
use crate::layers::norm::{self, Norm, NormSpec};
use crate::mixers::mlp::Up;
use crate::mixers::{self, Mixer, MixerSpec};
use crate::params::{ParamRef, Role, Scope};
use crate::stream::{SideKey, SideValues, Stream};

/// y = scalar · norm_after_sum(x + branch(mixer(pre_norm(x)))). What is absent does nothing.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SublayerSpec {
    pub(crate) pre_norm: Option<NormSpec>,
    pub(crate) mixer: MixerSpec,
    pub(crate) branch: BranchSpec,
    pub(crate) norm_after_sum: Option<NormSpec>,
    /// The name of a stored scalar that never trains.
    pub(crate) scalar: Option<&'static str>,
    /// Whether its norm reads the input of the sublayer before it, in place of that one's output.
    pub(crate) is_parallel: bool,
}

/// What happens to a mixer's output before it is added to the residual stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum BranchSpec {
    /// At a rate of 0, nothing does.
    Dropout(f32),
    Scale(f32),
    Norm(NormSpec),
}

impl SublayerSpec {
    pub(crate) fn new(mixer: MixerSpec, branch: BranchSpec) -> Self {
        Self { pre_norm: None, mixer, branch, norm_after_sum: None, scalar: None, is_parallel: false }
    }

    /// Returns the usual form: y = x + mixer(norm(x)).
    pub(crate) fn pre_norm(norm: NormSpec, mixer: MixerSpec) -> Self {
        Self { pre_norm: Some(norm), ..Self::new(mixer, BranchSpec::Dropout(0.0)) }
    }

    /// Whether it can run on some rows alone. Experts cannot, since their router counts every token.
    pub(crate) fn is_row_by_row(&self) -> bool {
        !self.is_parallel && matches!(self.mixer, MixerSpec::Mlp(mlp) if mlp.up != Some(Up::PerLayerInput))
    }
}

pub(crate) struct Sublayer {
    pre_norm: Option<Norm>,
    mixer: Mixer,
    branch: Branch,
    norm_after_sum: Option<Norm>,
    scalar: Option<ParamRef>,
    is_parallel: bool,
    /// Whether the next sublayer is parallel to this one.
    shares_input: bool,
}

enum Branch {
    Dropout(DropoutSite),
    Scale(f32),
    Norm(Norm),
}

pub(crate) struct Saved {
    pre_norm: Option<norm::Saved>,
    pub(crate) mixer: mixers::Saved,
    branch_norm: Option<norm::Saved>,
    norm_after_sum: Option<norm::Saved>,
}

impl Sublayer {
    /// Declares the first of `specs`, which are a layer's sublayers from this one on.
    pub(crate) fn declare(
        scope: &mut Scope,
        specs: &[SublayerSpec],
        hidden_size: usize,
        layer: usize,
    ) -> Self {
        let spec = &specs[0];
        let mixer = Mixer::declare(scope, &spec.mixer, hidden_size, layer);
        let pre_norm = spec.pre_norm.map(|norm| Norm::declare(scope, norm, hidden_size));
        let norm_after_sum = spec.norm_after_sum.map(|norm| Norm::declare(scope, norm, hidden_size));
        let branch = match spec.branch {
            BranchSpec::Dropout(rate) => {
                // Residual dropout is no module, so its masks are keyed by the name of the sublayer's norm.
                let norm = spec.pre_norm.or(spec.norm_after_sum).expect("every sublayer has a norm");
                Branch::Dropout(DropoutSite::new(rate, &scope.within(norm.module).prefix))
            }
            BranchSpec::Scale(factor) => Branch::Scale(factor),
            BranchSpec::Norm(norm) => Branch::Norm(Norm::declare(scope, norm, hidden_size)),
        };
        let scalar = spec.scalar.map(|name| scope.parameter(name, Role::Buffer, &[1]));
        let shares_input = specs.get(1).is_some_and(|next| next.is_parallel);
        Self { pre_norm, mixer, branch, norm_after_sum, scalar, is_parallel: spec.is_parallel, shares_input }
    }

    pub(crate) fn forward(&self, cx: Context, stream: &mut Stream) -> Result<Saved> {
        let (normed, pre_norm) = self.mixer_input(cx, stream)?;
        let (device, x) = (cx.device(), &stream.hidden);
        let sum = device.allocate_like(x, Dtype::F32)?;
        let mix = |y| self.mixer.forward(cx, normed, &mut stream.side, Some(y));
        let (mixer, branch_norm) = match &self.branch {
            Branch::Dropout(site) => {
                let dropout = cx.dropout(*site);
                // With no dropout, the mixer's last matmul adds the residual.
                let mixer = mix(Destination { tensor: &sum, addend: dropout.is_none().then_some(x) })?;
                if dropout.is_some() {
                    device.run(DropoutAdd { x: &sum, dropout, addend: Some(x), out: &sum })?;
                }
                (mixer, None)
            }
            Branch::Scale(factor) => {
                let mixer = mix(Destination::replacing(&sum))?;
                device.run(Scale { addend: Some(x), ..Scale::in_place(&sum, *factor) })?;
                (mixer, None)
            }
            Branch::Norm(norm) => {
                let mixed = device.allocate_like(x, cx.compute())?;
                let mixer = mix(Destination::replacing(&mixed))?;
                (mixer, Some(norm.forward_into(cx, &mixed, Destination { tensor: &sum, addend: Some(x) })?))
            }
        };
        let (y, norm_after_sum) = norm::forward_or_cast(self.norm_after_sum.as_ref(), cx, &sum, Dtype::F32)?;
        self.apply_scalar(cx, &y)?;
        stream.hidden = y;
        Ok(Saved { pre_norm, mixer, branch_norm, norm_after_sum })
    }

    pub(crate) fn forward_without_output(&self, cx: Context, mut stream: Stream) -> Result<Saved> {
        // A norm after the mixer saves what the mixer made.
        if self.norm_after_sum.is_some() || matches!(self.branch, Branch::Norm(_)) {
            return self.forward(cx, &mut stream);
        }
        let (normed, pre_norm) = self.mixer_input(cx, &mut stream)?;
        let mixer = self.mixer.forward(cx, normed, &mut stream.side, None)?;
        Ok(Saved { pre_norm, mixer, branch_norm: None, norm_after_sum: None })
    }

    fn mixer_input(&self, cx: Context, stream: &mut Stream) -> Result<(Tensor, Option<norm::Saved>)> {
        let x = stream.side.take(SideKey::ParallelInput).unwrap_or_else(|| stream.hidden.clone());
        if self.shares_input {
            stream.side.insert(SideKey::ParallelInput, x.clone());
        }
        norm::forward_or_cast(self.pre_norm.as_ref(), cx, &x, cx.compute())
    }

    /// The scalar is its own backward pass.
    fn apply_scalar(&self, cx: Context, x: &Tensor) -> Result<()> {
        let Some(scalar) = self.scalar else { return Ok(()) };
        cx.device().run(Scale { scalar: Some(&cx.weight(scalar)?), ..Scale::in_place(x, 1.0) })
    }

    pub(crate) fn backward(&self, cx: Context, saved: Saved, d_stream: &mut Stream) -> Result<()> {
        let Stream { hidden: d_hidden, compute_copy, side: d_side } = d_stream;
        let device = cx.device();
        self.apply_scalar(cx, d_hidden)?;
        // A mixer takes the gradient in the compute dtype, but only a plain branch can use a plain copy. The sublayer
        // below is taken to be like this one.
        let wants_copy = cx.compute() != Dtype::F32 && self.has_plain_branch(cx);
        let mut copy = compute_copy.take().filter(|_| wants_copy && self.scalar.is_none());
        if let Some((norm, saved)) = self.norm_after_sum.as_ref().zip(saved.norm_after_sum) {
            drop(copy);
            copy = wants_copy.then(|| device.allocate_like(d_hidden, cx.compute())).transpose()?;
            norm.backward_with_copy(cx, saved, d_hidden, Destination::replacing(d_hidden), copy.as_ref())?;
        }
        let d_y = match copy {
            Some(copy) => copy,
            None => self.branch_backward(cx, saved.branch_norm, d_hidden)?,
        };
        let Some((pre_norm, norm_saved)) = self.pre_norm.as_ref().zip(saved.pre_norm) else {
            return self.mixer.backward(cx, saved.mixer, &d_y, d_side, Destination::adding_to(d_hidden));
        };
        let d_normed = device.allocate_like(d_hidden, cx.compute())?;
        self.mixer.backward(cx, saved.mixer, &d_y, d_side, Destination::replacing(&d_normed))?;
        if self.is_parallel {
            *compute_copy = wants_copy.then_some(d_y);
            return parallel_backward(cx, (pre_norm, norm_saved), &d_normed, d_hidden, d_side);
        }
        if let Some(with_parallel) = d_side.take(SideKey::ParallelInput) {
            *d_hidden = with_parallel;
        }
        *compute_copy = wants_copy.then(|| d_normed.clone());
        pre_norm.backward_with_copy(
            cx,
            norm_saved,
            &d_normed,
            Destination::adding_to(d_hidden),
            compute_copy.as_ref(),
        )
    }

    /// Whether the mixer's output joins the residual stream as it is.
    fn has_plain_branch(&self, cx: Context) -> bool {
        matches!(self.branch, Branch::Dropout(site) if cx.dropout(site).is_none())
    }

    /// Returns the gradient of the mixer's output, in the compute dtype.
    fn branch_backward(&self, cx: Context, saved: Option<norm::Saved>, d_sum: &Tensor) -> Result<Tensor> {
        if self.has_plain_branch(cx) {
            return cx.device().cast(d_sum, cx.compute());
        }
        let d_y = cx.device().allocate_like(d_sum, cx.compute())?;
        match &self.branch {
            Branch::Dropout(site) => cx.device().run(DropoutAdd {
                x: d_sum,
                dropout: cx.dropout(*site),
                addend: None,
                out: &d_y,
            })?,
            Branch::Scale(factor) => {
                cx.device().run(Scale { out: &d_y, ..Scale::in_place(d_sum, *factor) })?
            }
            Branch::Norm(norm) => {
                let saved = saved.expect("a branch's norm saves its input");
                norm.backward(cx, saved, d_sum, Destination::replacing(&d_y))?
            }
        }
        Ok(d_y)
    }
}

/// The branch of the sublayer before still needs `d_hidden` as it is, so the sum with the norm's gradient waits aside.
fn parallel_backward(
    cx: Context,
    (norm, saved): (&Norm, norm::Saved),
    d_normed: &Tensor,
    d_hidden: &Tensor,
    d_side: &mut SideValues,
) -> Result<()> {
    let sum = cx.device().allocate_like(d_hidden, Dtype::F32)?;
    norm.backward(cx, saved, d_normed, Destination { tensor: &sum, addend: Some(d_hidden) })?;
    d_side.insert(SideKey::ParallelInput, sum);
    Ok(())
}
