//! What a family says about a mixture of experts.

use anyhow::{Result, ensure};
use kernels::Glu;

use crate::hf_config::MAX_SIZE;
use crate::layers::linear::LinearSpec;
use crate::layers::norm::NormSpec;
use crate::mixers::mlp::MlpSpec;

/// This is far above any real model, and within what a GPU's grid can count.
const MAX_EXPERTS: usize = 1 << 14;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct MoeSpec {
    pub(crate) router: RouterSpec,
    pub(crate) experts: ExpertsSpec,
    pub(crate) shared: Option<SharedSpec>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RouterSpec {
    pub(crate) linear: LinearSpec,
    pub(crate) top_k: usize,
    /// Whether a token's weights sum to 1. That makes them a softmax over the chosen logits.
    pub(crate) renormalize: bool,
    /// Gemma 4's router has this norm, whose weight is `scale`. It divides its logits by √hidden_size, and multiplies each
    /// weight by `per_expert_scale`.
    pub(crate) scaling_norm: Option<NormSpec>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ExpertsSpec {
    pub(crate) module: &'static str,
    pub(crate) count: usize,
    pub(crate) intermediate_size: usize,
    pub(crate) glu: Glu,
    pub(crate) bias: bool,
    /// Whether each expert's weights are stored [in, out].
    pub(crate) fan_in_fan_out: bool,
}

/// An MLP that every token goes through, beside its experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SharedSpec {
    /// Qwen's shared expert has the others' activation. Its weight is the sigmoid of a layer with one output.
    Gated { module: &'static str, intermediate_size: usize, gate: LinearSpec },
    /// In Gemma 4, the MLP and the experts each have a norm before them and one after.
    Normed { mlp: MlpSpec, mlp_norms: [NormSpec; 2], expert_norms: [NormSpec; 2] },
}

impl MoeSpec {
    /// Returns experts with no biases and no shared MLP, under a plain router that renormalises.
    pub(crate) fn new(
        (router, top_k): (&'static str, usize),
        (module, count): (&'static str, usize),
        intermediate_size: usize,
        glu: Glu,
    ) -> Result<Self> {
        ensure!(count <= MAX_EXPERTS, "a layer has {count} experts; the most is {MAX_EXPERTS}");
        // All experts together are no wider than one MLP may be, so counting their parameters cannot overflow.
        let width = count * intermediate_size;
        ensure!(width <= MAX_SIZE, "a layer's experts are {width} wide together; the most is {MAX_SIZE}");
        ensure!(top_k <= count, "each token is to choose {top_k} experts, but a layer has only {count}");
        Ok(Self {
            router: RouterSpec {
                linear: LinearSpec::new(router, false),
                top_k,
                renormalize: true,
                scaling_norm: None,
            },
            experts: ExpertsSpec {
                module,
                count,
                intermediate_size,
                glu,
                bias: false,
                fan_in_fan_out: false,
            },
            shared: None,
        })
    }
}
