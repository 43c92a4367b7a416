//! The router: a linear layer gives each token a logit for each expert, and the largest `top_k` are chosen.

use anyhow::Result;
use kernels::{Dtype, Gradient, Route, RouteBackward, RouterParams, Routing, Scale, SumRows, Tensor};

use super::RouterSpec;
use crate::context::Context;
use crate::layers::Destination;
use crate::layers::linear::{self, Linear};
use crate::layers::norm::{self, Norm};
use crate::params::{ParamRef, Role, Scope};
use crate::stream::{SideKey, SideValues};

pub(super) struct Router {
    spec: RouterSpec,
    layer: usize,
    linear: Linear,
    scaling: Option<Scaling>,
}

struct Scaling {
    norm: Norm,
    logit_scale: f32,
    expert_scales: ParamRef,
}

pub(super) struct Saved {
    norm: Option<norm::Saved>,
    linear: linear::Saved,
}

/// What the router tells the experts.
pub(super) struct Choices {
    pub(super) routing: Routing,
    /// Experts with biases also take the weights as a matrix: [tokens, experts], in the compute dtype.
    pub(super) dense_weights: Option<Tensor>,
}

/// The fp32 gradients of the weights in [`Choices`], in both of their forms.
pub(super) struct WeightGradients {
    pub(super) by_row: Tensor,
    pub(super) dense: Option<Tensor>,
}

impl Router {
    pub(super) fn declare(
        scope: &mut Scope,
        spec: RouterSpec,
        hidden_size: usize,
        experts: usize,
        layer: usize,
    ) -> Self {
        let weight = scope.registry.parameters.len();
        let linear = Linear::declare(scope, spec.linear, hidden_size, experts);
        let scaling = spec.scaling_norm.map(|norm| {
            let mut scope = scope.within(norm.module);
            Scaling {
                norm: Norm::with_weight(norm, scope.parameter("scale", Role::Other, &[hidden_size])),
                logit_scale: (hidden_size as f32).powf(-0.5),
                expert_scales: scope.parameter("per_expert_scale", Role::Other, &[experts]),
            }
        });
        // Only a router with more parts than its weight has a linear module for that.
        if scaling.is_none() {
            scope.registry.parameters[weight].role = Role::Router;
        }
        Self { spec, layer, linear, scaling }
    }

    pub(super) fn forward(
        &self,
        cx: Context,
        x: &Tensor,
        side: &SideValues,
        wants_dense_weights: bool,
    ) -> Result<(Choices, Saved)> {
        let (device, experts) = (cx.device(), self.linear.out_features());
        let (normed, norm) = match &self.scaling {
            Some(Scaling { norm, .. }) => {
                norm.forward(cx, x, cx.compute()).map(|(y, saved)| (y, Some(saved)))?
            }
            None => (x.clone(), None),
        };
        // In bf16, many logits would tie.
        let logits = device.allocate(x.rows(), experts, Dtype::F32)?;
        let linear = self.linear.forward_into(cx, &normed, Destination::replacing(&logits))?;
        self.scale(cx, &logits)?;

        let routing = Routing::allocate(device, x.rows(), experts, self.spec.top_k)?;
        let like_logits = || device.allocate_like(&logits, Dtype::F32);
        let dense = wants_dense_weights.then(like_logits).transpose()?;
        let weighted = cx.batch.multiplicities.is_some().then(like_logits).transpose()?;
        let stats = side.get(SideKey::RouterStats).row_range(self.layer..self.layer + 1);
        let scales = self.expert_scales(cx)?;
        device.run(Route {
            params: self.params(cx, scales.as_ref()),
            logits: &logits,
            out: &routing,
            counts: Some(&stats.col_range(0..experts)),
            weighted_probabilities: weighted.as_ref(),
            dense_weights: dense.as_ref(),
        })?;
        let sums = Gradient { tensor: stats.col_range(experts..2 * experts), accumulate: false };
        device.run(SumRows { x: weighted.as_ref().unwrap_or(&routing.probabilities), out: &sums })?;
        let dense_weights = dense.map(|dense| device.cast(&dense, cx.compute())).transpose()?;
        Ok((Choices { routing, dense_weights }, Saved { norm, linear }))
    }

    pub(super) fn backward(
        &self,
        cx: Context,
        (routing, saved): (&Routing, Saved),
        d_weights: WeightGradients,
        d_side: &SideValues,
        d_x: Destination,
    ) -> Result<()> {
        let device = cx.device();
        let like_logits = || device.allocate_like(&routing.probabilities, Dtype::F32);
        let d_scales = self.scaling.as_ref().and_then(|scaling| cx.gradient(scaling.expert_scales));
        let d_logits = like_logits()?;
        let terms = d_scales.is_some().then(like_logits).transpose()?;
        let scales = self.expert_scales(cx)?;
        device.run(RouteBackward {
            params: self.params(cx, scales.as_ref()),
            routing,
            d_weights: &d_weights.by_row,
            d_dense_weights: d_weights.dense.as_ref(),
            d_probabilities: d_side.find(SideKey::RouterStats),
            d_logits: &d_logits,
            d_scale_terms: terms.as_ref(),
        })?;
        if let Some((terms, out)) = terms.as_ref().zip(d_scales.as_ref()) {
            device.run(SumRows { x: terms, out })?;
        }
        self.scale(cx, &d_logits)?;
        let d_logits = device.cast(&d_logits, cx.compute())?;
        let Some((scaling, norm_saved)) = self.scaling.as_ref().zip(saved.norm) else {
            return self.linear.backward_into(cx, saved.linear, &d_logits, d_x);
        };
        let d_normed = self.linear.backward(cx, saved.linear, &d_logits)?;
        scaling.norm.backward(cx, norm_saved, &d_normed, d_x)
    }

    fn params<'a>(&self, cx: Context<'a>, expert_scales: Option<&'a Tensor>) -> RouterParams<'a> {
        let multiplicities = cx.batch.multiplicities.as_ref();
        RouterParams { renormalize: self.spec.renormalize, expert_scales, multiplicities }
    }

    /// This is its own backward pass.
    fn scale(&self, cx: Context, logits: &Tensor) -> Result<()> {
        let Some(scaling) = &self.scaling else { return Ok(()) };
        cx.device().run(Scale::in_place(logits, scaling.logit_scale))
    }

    fn expert_scales(&self, cx: Context) -> Result<Option<Tensor>> {
        let in_fp32 = |scaling: &Scaling| cx.device().cast(&cx.weight(scaling.expert_scales)?, Dtype::F32);
        self.scaling.as_ref().map(in_fp32).transpose()
    }
}
