//! The memory that a micro-batch needs, found by running the real layers on a device that only allocates.
//!
//! So the figure follows the layers as they change, and includes the gaps that the allocator leaves.

use std::rc::Rc;

use anyhow::Result;
use kernels::{Backend, Dry, Dtype, Gradient, Tensor};

use crate::{Context, Decoder, Parameter, Runtime, Sequence};

/// In bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    /// What the forward pass keeps for the backward pass.
    pub activations: usize,
    /// The most that is in use besides: a chunk of logits, and one layer's temporaries.
    pub workspace: usize,
}

impl Decoder {
    /// For `tokens` that all have targets. `recomputed` counts the blocks, from the first, that keep only their
    /// input; with `None` there is no backward pass.
    pub fn footprint(&self, compute: Dtype, tokens: usize, recomputed: Option<usize>) -> Result<Footprint> {
        let (device, elsewhere) = (Rc::new(Dry::default()), Dry::default());
        let runtime = Runtime { device: device.clone(), compute, rope_table: None };
        let whole = |parameter: &Parameter, dtype| elsewhere.allocate(1, parameter.elements(), dtype).ok();
        let gradient = |parameter: &Parameter| {
            let tensor = whole(parameter, Dtype::F32).filter(|_| parameter.trainable)?;
            Some(Gradient { tensor, accumulate: false })
        };
        let weights: Vec<Option<Tensor>> = self.parameters.iter().map(|p| whole(p, compute)).collect();
        let gradients: Vec<Option<Gradient>> = self.parameters.iter().map(gradient).collect();
        let sequence = Sequence {
            tokens: &vec![0; tokens],
            targets: (0..tokens as u32).map(|position| (position, 0)).collect(),
            dropout_key: recomputed.map(|_| 0),
        };
        let batch = self.batch(&runtime, &[sequence])?;
        let cx = Context { runtime: &runtime, batch: &batch, weights: &weights, gradients: &gradients };

        let lowest = if recomputed.is_some() { self.lowest_trainable_unit() } else { self.units() };
        let (mut x, embedded) = self.embedding.forward(cx)?;
        let mut kept = Vec::new();
        for (index, block) in self.blocks.iter().enumerate() {
            let (y, saved) = block.forward(cx, &x, recomputed.is_none_or(|blocks| index < blocks))?;
            kept.extend((index + 1 >= lowest).then_some((block, saved)));
            x = y;
        }
        let activations = device.bytes_in_use();
        if recomputed.is_some() {
            let (_stats, d_x) = self.head.train(cx, &{ x }, 1.0)?;
            kept.into_iter().rev().try_for_each(|(block, saved)| block.backward(cx, saved, &d_x))?;
            if lowest == 0 {
                self.embedding.backward(cx, embedded, d_x)?;
            }
        } else {
            self.head.evaluate(cx, &x)?;
        }
        Ok(Footprint { activations, workspace: device.peak_bytes() - activations })
    }
}
