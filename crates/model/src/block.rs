//! A transformer block: a list of sublayers, and how much of their work is kept for the backward pass.

use anyhow::Result;

use crate::context::Context;
use crate::params::Scope;
use crate::stream::Stream;
use crate::sublayer::{self, Sublayer, SublayerSpec};

pub(crate) struct Block {
    sublayers: Vec<Sublayer>,
}

/// How much a block's forward pass saves. The less it is, the more the backward pass recomputes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Saving {
    /// This is activation checkpointing.
    Input,
    AllButMlpActivation,
    All,
}

/// What a block's backward pass needs.
pub(crate) enum Saved {
    Activations(Vec<sublayer::Saved>),
    /// Under activation checkpointing, the activations will be recomputed from the block's input.
    Input(Stream),
}

impl Block {
    pub(crate) fn declare(
        mut scope: Scope,
        specs: &[SublayerSpec],
        hidden_size: usize,
        layer: usize,
    ) -> Self {
        let declare = |index| Sublayer::declare(&mut scope, &specs[index..], hidden_size, layer);
        Self { sublayers: (0..specs.len()).map(declare).collect() }
    }

    /// Replaces `stream` by the block's output.
    pub(crate) fn forward(&self, cx: Context, stream: &mut Stream, saving: Saving) -> Result<Saved> {
        let input = (saving == Saving::Input).then(|| stream.clone());
        let mut activations = Vec::new();
        for sublayer in &self.sublayers {
            let mut saved = sublayer.forward(cx, stream)?;
            if saving == Saving::AllButMlpActivation {
                saved.mixer.shrink();
            }
            activations.extend(input.is_none().then_some(saved));
        }
        Ok(input.map_or(Saved::Activations(activations), Saved::Input))
    }

    /// Nothing needs the block's output again, so its last GEMM is left out.
    fn recompute(&self, cx: Context, mut stream: Stream) -> Result<Vec<sublayer::Saved>> {
        let (last, others) = self.sublayers.split_last().expect("a block has a sublayer");
        let mut activations: Vec<_> =
            others.iter().map(|each| each.forward(cx, &mut stream)).collect::<Result<_>>()?;
        activations.push(last.forward_without_output(cx, stream)?);
        Ok(activations)
    }

    /// `d_stream` comes in as the gradient of the output and leaves as that of the input.
    pub(crate) fn backward(&self, cx: Context, saved: Saved, d_stream: &mut Stream) -> Result<()> {
        let activations = match saved {
            Saved::Activations(activations) => activations,
            Saved::Input(stream) => self.recompute(cx, stream)?,
        };
        for (sublayer, saved) in self.sublayers.iter().zip(activations).rev() {
            sublayer.backward(cx, saved, d_stream)?;
        }
        Ok(())
    }
}
