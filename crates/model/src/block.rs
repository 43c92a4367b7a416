//! A transformer block: a list of sublayers, each a mixer with its norms and its residual connection.

use anyhow::Result;
use kernels::{DropoutAdd, Dtype, Tensor};

use crate::context::{Context, DropoutSite};
use crate::layers::Destination;
use crate::layers::norm::{self, Norm, NormSpec};
use crate::mixers::{self, Mixer, MixerSpec};
use crate::params::Scope;
use crate::stream::Stream;

/// y = norm_after_sum(x + dropout(mixer(pre_norm(x)))). A norm that is absent does nothing.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SublayerSpec {
    pub(crate) pre_norm: Option<NormSpec>,
    pub(crate) mixer: MixerSpec,
    pub(crate) dropout: f32,
    pub(crate) norm_after_sum: Option<NormSpec>,
}

impl SublayerSpec {
    /// The usual form: y = x + mixer(norm(x)).
    pub(crate) fn pre_norm(norm: NormSpec, mixer: MixerSpec) -> Self {
        Self { pre_norm: Some(norm), mixer, dropout: 0.0, norm_after_sum: None }
    }
}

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
    Activations(Vec<SublayerSaved>),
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
        let declare = |spec| Sublayer::declare(&mut scope, spec, hidden_size, layer);
        Self { sublayers: specs.iter().map(declare).collect() }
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
    fn recompute(&self, cx: Context, mut stream: Stream) -> Result<Vec<SublayerSaved>> {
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

struct Sublayer {
    pre_norm: Option<Norm>,
    mixer: Mixer,
    dropout: DropoutSite,
    norm_after_sum: Option<Norm>,
}

pub(crate) struct SublayerSaved {
    pre_norm: Option<norm::Saved>,
    mixer: mixers::Saved,
    norm_after_sum: Option<norm::Saved>,
}

impl Sublayer {
    fn declare(scope: &mut Scope, spec: &SublayerSpec, hidden_size: usize, layer: usize) -> Self {
        // The order of declaration is that of the tensors in checkpoints.
        let mixer = Mixer::declare(scope, &spec.mixer, hidden_size, layer);
        let pre_norm = spec.pre_norm.map(|norm| Norm::declare(scope, norm, hidden_size));
        let norm_after_sum = spec.norm_after_sum.map(|norm| Norm::declare(scope, norm, hidden_size));
        // Residual dropout is no module, so its masks are keyed by the name of the sublayer's norm.
        let norm = spec.pre_norm.or(spec.norm_after_sum).expect("every sublayer has a norm");
        let dropout = DropoutSite::new(spec.dropout, &scope.within(norm.module).prefix);
        Self { pre_norm, mixer, dropout, norm_after_sum }
    }

    fn forward(&self, cx: Context, stream: &mut Stream) -> Result<SublayerSaved> {
        let x = &stream.hidden;
        let (normed, pre_norm) = norm::forward_or_cast(self.pre_norm.as_ref(), cx, x, cx.compute())?;
        let sum = cx.device().allocate_like(x, Dtype::F32)?;
        let dropout = cx.dropout(self.dropout);
        // With no dropout, the mixer's last matmul adds the residual.
        let y = Destination { tensor: &sum, addend: dropout.is_none().then_some(x) };
        let mixer = self.mixer.forward(cx, normed, &mut stream.side, Some(y))?;
        if dropout.is_some() {
            cx.device().run(DropoutAdd { x: &sum, dropout, addend: Some(x), out: &sum })?;
        }
        let (y, norm_after_sum) = norm::forward_or_cast(self.norm_after_sum.as_ref(), cx, &sum, Dtype::F32)?;
        stream.hidden = y;
        Ok(SublayerSaved { pre_norm, mixer, norm_after_sum })
    }

    fn forward_without_output(&self, cx: Context, mut stream: Stream) -> Result<SublayerSaved> {
        // A norm after the sum saves the sum.
        if self.norm_after_sum.is_some() {
            return self.forward(cx, &mut stream);
        }
        let (normed, pre_norm) =
            norm::forward_or_cast(self.pre_norm.as_ref(), cx, &stream.hidden, cx.compute())?;
        let mixer = self.mixer.forward(cx, normed, &mut stream.side, None)?;
        Ok(SublayerSaved { pre_norm, mixer, norm_after_sum: None })
    }

    fn backward(&self, cx: Context, saved: SublayerSaved, d_stream: &mut Stream) -> Result<()> {
        let Stream { hidden: d_hidden, compute_copy, side: d_side } = d_stream;
        // A mixer takes the gradient in the compute dtype, but with dropout a plain copy is of no use to it. The
        // sublayer below is taken to be like this one.
        let wants_copy = cx.compute() != Dtype::F32 && cx.dropout(self.dropout).is_none();
        if let Some((norm, saved)) = self.norm_after_sum.as_ref().zip(saved.norm_after_sum) {
            *compute_copy =
                wants_copy.then(|| cx.device().allocate_like(d_hidden, cx.compute())).transpose()?;
            norm.backward_with_copy(
                cx,
                saved,
                d_hidden,
                Destination::replacing(d_hidden),
                compute_copy.as_ref(),
            )?;
        }
        let d_y = self.dropout_backward(cx, d_hidden, compute_copy.take())?;
        let Some((pre_norm, norm_saved)) = self.pre_norm.as_ref().zip(saved.pre_norm) else {
            return self.mixer.backward(cx, saved.mixer, &d_y, d_side, Destination::adding_to(d_hidden));
        };
        let d_normed = cx.device().allocate_like(d_hidden, cx.compute())?;
        self.mixer.backward(cx, saved.mixer, &d_y, d_side, Destination::replacing(&d_normed))?;
        *compute_copy = wants_copy.then(|| d_normed.clone());
        pre_norm.backward_with_copy(
            cx,
            norm_saved,
            &d_normed,
            Destination::adding_to(d_hidden),
            compute_copy.as_ref(),
        )
    }

    /// Returns the gradient of the mixer's output, in the compute dtype.
    fn dropout_backward(&self, cx: Context, d_sum: &Tensor, compute_copy: Option<Tensor>) -> Result<Tensor> {
        let dropout = cx.dropout(self.dropout);
        if dropout.is_none() {
            return compute_copy.map_or_else(|| cx.device().cast(d_sum, cx.compute()), Ok);
        }
        let d_y = cx.device().allocate_like(d_sum, cx.compute())?;
        cx.device().run(DropoutAdd { x: d_sum, dropout, addend: None, out: &d_y })?;
        Ok(d_y)
    }
}
