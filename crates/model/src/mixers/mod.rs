//! A mixer is what a sublayer applies between its norms: attention, a delta net, a short convolution, an MLP or a
//! mixture of experts.
//!
//! A new mixer is a file in this folder, with a spec and with `declare`, `forward` and `backward`. It gets a
//! variant in each enum below, and a line in `tests/gradients.rs`. A family then lists it in a sublayer. A mixer that
//! mixes tokens starts afresh at each of `cx.batch.sequences`, unless `cx.batch.forks` gives that one a parent.

pub(crate) mod attention;
pub(crate) mod delta_net;
mod gate;
pub(crate) mod mlp;
pub(crate) mod moe;
pub(crate) mod short_conv;

use anyhow::Result;
use attention::{Attention, AttentionSpec};
use delta_net::{DeltaNet, DeltaNetSpec};
use kernels::Tensor;
use mlp::{Mlp, MlpSpec};
use moe::{Moe, MoeSpec};
use short_conv::{ShortConv, ShortConvSpec};

use crate::context::Context;
use crate::layers::Destination;
use crate::params::Scope;
use crate::stream::SideValues;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum MixerSpec {
    Attention(AttentionSpec),
    DeltaNet(DeltaNetSpec),
    ShortConv(ShortConvSpec),
    Mlp(MlpSpec),
    Moe(MoeSpec),
}

pub(crate) enum Mixer {
    Attention(Box<Attention>),
    DeltaNet(Box<DeltaNet>),
    ShortConv(Box<ShortConv>),
    Mlp(Box<Mlp>),
    Moe(Box<Moe>),
}

pub(crate) enum Saved {
    Attention(Box<attention::Saved>),
    DeltaNet(Box<delta_net::Saved>),
    ShortConv(Box<short_conv::Saved>),
    Mlp(Box<mlp::Saved>),
    Moe(Box<moe::Saved>),
}

impl Saved {
    /// Frees the output of an MLP's activation, which the backward pass can recompute without a GEMM.
    pub(crate) fn drop_activation(&mut self) {
        match self {
            Self::Mlp(mlp) => mlp.drop_activation(),
            Self::Moe(moe) => moe.drop_activation(),
            Self::Attention(_) | Self::DeltaNet(_) | Self::ShortConv(_) => {}
        }
    }
}

impl Mixer {
    /// `scope` is the layer's, and `layer` its index.
    pub(crate) fn declare(scope: &mut Scope, spec: &MixerSpec, hidden_size: usize, layer: usize) -> Self {
        match spec {
            MixerSpec::Attention(spec) => {
                Self::Attention(Attention::declare(scope, spec, hidden_size, layer).into())
            }
            MixerSpec::DeltaNet(spec) => Self::DeltaNet(DeltaNet::declare(scope, spec, hidden_size).into()),
            MixerSpec::ShortConv(spec) => {
                Self::ShortConv(ShortConv::declare(scope, spec, hidden_size).into())
            }
            MixerSpec::Mlp(spec) => Self::Mlp(Mlp::declare(scope, spec, hidden_size, layer).into()),
            MixerSpec::Moe(spec) => Self::Moe(Moe::declare(scope, spec, hidden_size, layer).into()),
        }
    }

    /// `x` has the compute dtype, and `y` that or fp32. Both are [tokens, hidden_size]. With no `y`, it computes
    /// only what the backward pass needs.
    pub(crate) fn forward(
        &self,
        cx: Context,
        x: Tensor,
        side: &mut SideValues,
        y: Option<Destination>,
    ) -> Result<Saved> {
        Ok(match self {
            Self::Attention(attention) => Saved::Attention(attention.forward(cx, x, side, y)?.into()),
            Self::DeltaNet(net) => Saved::DeltaNet(net.forward(cx, x, y)?.into()),
            Self::ShortConv(conv) => Saved::ShortConv(conv.forward(cx, x, y)?.into()),
            Self::Mlp(mlp) => Saved::Mlp(mlp.forward(cx, x, side, y)?.into()),
            Self::Moe(moe) => Saved::Moe(moe.forward(cx, x, side, y)?.into()),
        })
    }

    /// `d_y` has the compute dtype. It may be the same tensor as `d_x`, so a mixer finishes reading it first.
    pub(crate) fn backward(
        &self,
        cx: Context,
        saved: Saved,
        d_y: &Tensor,
        d_side: &mut SideValues,
        d_x: Destination,
    ) -> Result<()> {
        match (self, saved) {
            (Self::Attention(attention), Saved::Attention(saved)) => {
                attention.backward(cx, *saved, d_y, d_side, d_x)
            }
            (Self::DeltaNet(net), Saved::DeltaNet(saved)) => net.backward(cx, *saved, d_y, d_x),
            (Self::ShortConv(conv), Saved::ShortConv(saved)) => conv.backward(cx, *saved, d_y, d_x),
            (Self::Mlp(mlp), Saved::Mlp(saved)) => mlp.backward(cx, *saved, d_y, d_side, d_x),
            (Self::Moe(moe), Saved::Moe(saved)) => moe.backward(cx, *saved, d_y, d_side, d_x),
            _ => unreachable!("a mixer gets back what its own forward pass saved"),
        }
    }
}
