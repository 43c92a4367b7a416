//! The routed experts: y = Σ weight · down(glu(gate_up(x))), over each token's chosen ones.
//!
//! Each choice is a row, and the rows are sorted by expert. Nothing is padded and nothing dropped, and every tensor has
//! tokens · top_k rows whatever the routing is. The memory plan therefore holds for the worst one.

use std::ops::Range;

use anyhow::Result;
use kernels::{
    CombineRows, Dtype, Glu, Gradient, GroupedSumRows, Matmul, Routing, Tensor, WeightedGlu,
    WeightedGluBackward,
};

use super::ExpertsSpec;
use super::expert_linear::{ExpertLinear, Group};
use super::router::{Choices, WeightGradients};
use crate::context::Context;
use crate::layers::Destination;
use crate::params::{ParamRef, Role, Scope};
use crate::provider::{Direction, UnitWeights};

/// The names of the two stacked weights.
pub(crate) const GATE_UP: &str = "gate_up_proj";
pub(crate) const DOWN: &str = "down_proj";

pub(super) struct Experts {
    glu: Glu,
    gate_up: ExpertLinear,
    down: ExpertLinear,
    /// Each is [experts, out].
    gate_up_bias: Option<ParamRef>,
    down_bias: Option<ParamRef>,
}

pub(super) struct Saved {
    /// It has a row for each token, and is sorted again when it is needed.
    x: Tensor,
    /// `None` leaves it to the backward pass, which has each group's weights anyway.
    projected: Option<Tensor>,
}

impl Experts {
    pub(super) fn declare(scope: &mut Scope, spec: &ExpertsSpec, hidden_size: usize) -> Self {
        let (mut scope, size) = (scope.within(spec.module), spec.intermediate_size);
        let mut gate_up = ExpertLinear::declare(&mut scope, GATE_UP, spec, [hidden_size, 2 * size]);
        let mut down = ExpertLinear::declare(&mut scope, DOWN, spec, [size, hidden_size]);
        let [gate_up_bias, down_bias] =
            [(GATE_UP, 2 * size), (DOWN, hidden_size)].map(|(weight, outputs)| {
                spec.bias
                    .then(|| scope.parameter(&format!("{weight}_bias"), Role::Vector, &[spec.count, outputs]))
            });
        // PEFT wraps the module once for each adapted weight, and the last wrapper is the outer one.
        if down.declare_adapter(&mut scope) {
            gate_up.declare_adapter(&mut scope.within("base_layer"));
        } else {
            gate_up.declare_adapter(&mut scope);
        }
        Self { glu: spec.glu, gate_up, down, gate_up_bias, down_bias }
    }

    /// The down projection's biases, weighted and summed, are one GEMM with the dense weights.
    pub(super) fn wants_dense_weights(&self) -> bool {
        self.down_bias.is_some()
    }

    /// With no `y`, it computes nothing and gathers no expert.
    pub(super) fn forward(
        &self,
        cx: Context,
        x: Tensor,
        choices: &Choices,
        y: Option<Destination>,
    ) -> Result<Saved> {
        let Some(y) = y else { return Ok(Saved { x, projected: None }) };
        let (device, routing) = (cx.device(), &choices.routing);
        let projected = self.allocate_rows(cx, routing, 2)?;
        let sorted = device.gather_rows(&x, &routing.tokens)?;
        let hidden = self.allocate_rows(cx, routing, 1)?;
        let [gate_up, down] = [self.gate_up.prepare(cx, false)?, self.down.prepare(cx, false)?];
        let bias = cx.optional_weight(self.gate_up_bias)?;
        for_each_group(cx, Direction::Forward, routing, |group| {
            gate_up.forward(group, &sorted, bias.as_ref(), &projected)?;
            device.run(self.activation(group, routing, &projected, &hidden))?;
            // The group's inputs have been read, and its outputs take their place.
            down.forward(group, &hidden, None, &sorted)
        })?;
        device.run(CombineRows { x: &sorted, rows: &routing.rows, addend: y.addend, out: y.tensor })?;
        if let Some((weights, bias)) = choices.dense_weights.as_ref().zip(self.down_bias) {
            device.run(Matmul {
                addend: Some(y.tensor),
                ..Matmul::new(weights, &cx.weight(bias)?, y.tensor)
            })?;
        }
        Ok(Saved { x, projected: Some(projected) })
    }

    pub(super) fn backward(
        &self,
        cx: Context,
        Saved { x, projected }: Saved,
        choices: &Choices,
        d_y: &Tensor,
        d_x: Destination,
    ) -> Result<WeightGradients> {
        let (device, routing, recomputes) = (cx.device(), &choices.routing, projected.is_none());
        let d_weights = WeightGradients {
            by_row: device.allocate_like(&routing.weights, Dtype::F32)?,
            dense: self.down_bias_backward(cx, choices, d_y)?,
        };
        let projected = projected.map_or_else(|| self.allocate_rows(cx, routing, 2), Ok)?;
        let reads_input = recomputes || self.gate_up.needs_input();
        let sorted = reads_input.then(|| device.gather_rows(&x, &routing.tokens)).transpose()?;
        let d_sorted = device.gather_rows(d_y, &routing.tokens)?;
        let hidden = self.allocate_rows(cx, routing, 1)?;
        let [gate_up, down] = [self.gate_up.prepare(cx, true)?, self.down.prepare(cx, true)?];
        let bias = cx.optional_weight(self.gate_up_bias)?;
        let d_bias = self.gate_up_bias.and_then(|bias| cx.gradient(bias));
        for_each_group(cx, Direction::Backward, routing, |group| {
            if let Some(sorted) = sorted.as_ref().filter(|_| recomputes) {
                gate_up.forward(group, sorted, bias.as_ref(), &projected)?;
            }
            // In place, `hidden` goes from its gradient to its value, and `projected` and `d_sorted` to the gradients of
            // the projection and of the input.
            let d_lora_hidden = down.backward_input(group, &d_sorted, &hidden)?;
            let forward = self.activation(group, routing, &projected, &hidden);
            device.run(WeightedGluBackward { forward, d_weights: &d_weights.by_row })?;
            down.backward_parameters(group, &hidden, &d_sorted, d_lora_hidden)?;
            let d_lora_hidden = gate_up.backward_input(group, &projected, &d_sorted)?;
            if let Some(d_bias) = &d_bias {
                let out = &Gradient { tensor: self.gate_up.part_for(group, &d_bias.tensor), ..*d_bias };
                device.run(GroupedSumRows { group: group.rows, x: &projected, out })?;
            }
            if let Some(sorted) = &sorted {
                gate_up.backward_parameters(group, sorted, &projected, d_lora_hidden)?;
            }
            Ok(())
        })?;
        device.run(CombineRows { x: &d_sorted, rows: &routing.rows, addend: d_x.addend, out: d_x.tensor })?;
        drop((sorted, d_sorted, projected, hidden));
        gate_up.finish_backward(cx)?;
        down.finish_backward(cx)?;
        Ok(d_weights)
    }

    /// Returns the gradient of the dense weights, if there are any.
    fn down_bias_backward(&self, cx: Context, choices: &Choices, d_y: &Tensor) -> Result<Option<Tensor>> {
        let Some((weights, bias)) = choices.dense_weights.as_ref().zip(self.down_bias) else {
            return Ok(None);
        };
        if let Some(d_bias) = cx.gradient(bias) {
            let op = Matmul::new(weights, d_y, &d_bias.tensor);
            cx.device().run(Matmul { transpose_a: true, addend: d_bias.addend(), ..op })?;
        }
        let d_weights = cx.device().allocate_like(weights, Dtype::F32)?;
        cx.device().run(Matmul { transpose_b: true, ..Matmul::new(d_y, &cx.weight(bias)?, &d_weights) })?;
        Ok(Some(d_weights))
    }

    /// Allocates [rows, `halves` · intermediate_size].
    fn allocate_rows(&self, cx: Context, routing: &Routing, halves: usize) -> Result<Tensor> {
        cx.device().allocate(routing.tokens.len(), halves * self.gate_up.out_features() / 2, cx.compute())
    }

    fn activation<'a>(
        &self,
        group: Group<'a>,
        routing: &'a Routing,
        x: &'a Tensor,
        out: &'a Tensor,
    ) -> WeightedGlu<'a> {
        WeightedGlu { glu: self.glu, group: Some(group.rows), x, weights: &routing.weights, out }
    }
}

/// A provider that has no groups holds all experts at once.
fn for_each_group(
    cx: Context,
    direction: Direction,
    routing: &Routing,
    visit: impl Fn(Group) -> Result<()>,
) -> Result<()> {
    let mut visit = |experts: Range<usize>, unit: UnitWeights| {
        let cx = Context { unit, ..cx };
        visit(Group { cx, rows: &routing.group(experts.clone()), experts: &experts })
    };
    match cx.unit.expert_groups {
        Some(groups) => groups.for_each(direction, &mut visit),
        None => visit(0..routing.experts(), cx.unit),
    }
}
