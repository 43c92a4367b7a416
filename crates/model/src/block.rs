//! A transformer block: a list of sublayers, and how much of their work is kept for the backward pass.

use anyhow::Result;

use crate::context::Context;
use crate::params::Scope;
use crate::stream::Stream;
use crate::sublayer::{self, Sublayer, SublayerSpec};

pub(crate) struct Block {
    sublayers: Vec<Sublayer>,
    /// Nothing but the head reads the last block's output, so its last sublayer may run only on the rows that have a
    /// target. If it does, this is the index of that sublayer's first parameter.
    first_on_target_rows: Option<usize>,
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
        is_last: bool,
    ) -> Self {
        let (mut sublayers, mut first_parameter) = (Vec::new(), 0);
        for index in 0..specs.len() {
            first_parameter = scope.registry.parameters.len();
            sublayers.push(Sublayer::declare(&mut scope, &specs[index..], hidden_size, layer));
        }
        let selects_targets = is_last && specs.last().is_some_and(SublayerSpec::is_row_by_row);
        Self { sublayers, first_on_target_rows: selects_targets.then_some(first_parameter) }
    }

    pub(crate) fn first_on_target_rows(&self) -> Option<usize> {
        self.first_on_target_rows
    }

    fn is_on_target_rows(&self, sublayer: usize) -> bool {
        self.first_on_target_rows.is_some() && sublayer + 1 == self.sublayers.len()
    }

    /// Leaves in `stream` the rows that a sublayer runs on, and returns their context.
    fn enter<'a>(&self, sublayer: usize, cx: Context<'a>, stream: &mut Stream) -> Result<Context<'a>> {
        if !self.is_on_target_rows(sublayer) {
            return Ok(cx);
        }
        stream.hidden = cx.batch.targets.select(cx.device(), &stream.hidden)?;
        Ok(cx.on_target_rows())
    }

    /// Replaces `stream` by the block's output.
    pub(crate) fn forward(&self, cx: Context, stream: &mut Stream, saving: Saving) -> Result<Saved> {
        let input = (saving == Saving::Input).then(|| stream.clone());
        let mut activations = Vec::new();
        for (index, sublayer) in self.sublayers.iter().enumerate() {
            let mut saved = sublayer.forward(self.enter(index, cx, stream)?, stream)?;
            if saving == Saving::AllButMlpActivation {
                saved.mixer.drop_activation();
            }
            if saving != Saving::Input {
                activations.push(saved);
            }
        }
        Ok(input.map_or(Saved::Activations(activations), Saved::Input))
    }

    /// Nothing needs the block's output again, so its last GEMM is left out.
    fn recompute(&self, cx: Context, mut stream: Stream) -> Result<Vec<sublayer::Saved>> {
        let (last, others) = self.sublayers.split_last().expect("a block has a sublayer");
        let mut activations: Vec<_> =
            others.iter().map(|each| each.forward(cx, &mut stream)).collect::<Result<_>>()?;
        let cx = self.enter(others.len(), cx, &mut stream)?;
        activations.push(last.forward_without_output(cx, stream)?);
        Ok(activations)
    }

    /// `d_stream` comes in as the gradient of the output and leaves as that of the input.
    pub(crate) fn backward(&self, cx: Context, saved: Saved, d_stream: &mut Stream) -> Result<()> {
        let activations = match saved {
            Saved::Activations(activations) => activations,
            Saved::Input(stream) => self.recompute(cx, stream)?,
        };
        for (index, (sublayer, saved)) in self.sublayers.iter().zip(activations).enumerate().rev() {
            if self.is_on_target_rows(index) {
                sublayer.backward(cx.on_target_rows(), saved, d_stream)?;
                cx.batch.targets.select_backward(cx.device(), d_stream)?;
            } else {
                sublayer.backward(cx, saved, d_stream)?;
            }
        }
        Ok(())
    }
}
