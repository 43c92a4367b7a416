//! One projection of all experts, y = x Wₑᵀ + scale · x Aₑᵀ Bₑᵀ, as grouped GEMMs on a group of them at a time.

use std::ops::Range;

use anyhow::Result;
use kernels::{Dtype, ExpertGroup, Gradient, GroupedMatmul, GroupedWeightGradient, Tensor, Transpose};

use super::ExpertsSpec;
use crate::context::Context;
use crate::layers::weight::Weight;
use crate::params::adapters::{Adapter, LINEAR_A, LINEAR_B};
use crate::params::{ParamRef, Role, Scope};

pub(super) struct ExpertLinear {
    weight: ParamRef,
    experts: usize,
    in_features: usize,
    out_features: usize,
    fan_in_fan_out: bool,
    adapter: Option<ExpertLora>,
}

/// PEFT stacks A by expert, [experts · rank, in], but in B the experts alternate: [out, rank · experts].
#[derive(Clone, Copy)]
struct ExpertLora {
    a: ParamRef,
    b: ParamRef,
    rank: usize,
    scale: f32,
}

/// The experts that are gathered now.
#[derive(Clone, Copy)]
pub(super) struct Group<'a> {
    /// It has their part of each stacked weight.
    pub(super) cx: Context<'a>,
    pub(super) experts: &'a Range<usize>,
    pub(super) rows: &'a ExpertGroup,
}

/// A layer, with what its adapter needs while the groups go by.
pub(super) struct Prepared<'a> {
    layer: &'a ExpertLinear,
    lora: Option<StackedLora>,
}

struct StackedLora {
    adapter: ExpertLora,
    /// B by expert, [experts · out, rank].
    b: Tensor,
    /// Its fp32 gradient, in a backward pass.
    d_b: Option<Tensor>,
}

impl ExpertLinear {
    pub(super) fn declare(
        scope: &mut Scope,
        name: &str,
        spec: &ExpertsSpec,
        [in_features, out_features]: [usize; 2],
    ) -> Self {
        let ExpertsSpec { count: experts, fan_in_fan_out, .. } = *spec;
        let [rows, cols] =
            if fan_in_fan_out { [in_features, out_features] } else { [out_features, in_features] };
        let weight = scope.parameter(name, Role::Experts, &[experts, rows, cols]);
        scope.registry.parameters[weight.index].fan_in_fan_out = fan_in_fan_out;
        Self { weight, experts, in_features, out_features, fan_in_fan_out, adapter: None }
    }

    /// Declares its adapter's matrices in `scope`, and returns whether it is to have any.
    pub(super) fn declare_adapter(&mut self, scope: &mut Scope) -> bool {
        let Some(shape) = scope.adapter_for(self.weight) else { return false };
        let (rank, scale, fan_in_fan_out) = (shape.rank, shape.scale, self.fan_in_fan_out);
        let a = scope.parameter(LINEAR_A, Role::Adapter, &[self.experts * rank, self.in_features]);
        let b = scope.parameter(LINEAR_B, Role::Adapter, &[self.out_features, rank * self.experts]);
        scope.registry.adapters.push(Adapter {
            weight: self.weight.index,
            a: a.index,
            b: b.index,
            scale,
            fan_in_fan_out,
            dora: None,
        });
        self.adapter = Some(ExpertLora { a, b, rank, scale });
        true
    }

    pub(super) fn out_features(&self) -> usize {
        self.out_features
    }

    /// Whether the backward pass reads the input, as it does for any parameter that trains.
    pub(super) fn needs_input(&self) -> bool {
        self.weight.trainable || self.adapter.is_some()
    }

    pub(super) fn prepare(&self, cx: Context, is_backward: bool) -> Result<Prepared<'_>> {
        let (device, experts) = (cx.device(), self.experts);
        let stack = |adapter: ExpertLora| {
            let (rows, expert_len) = (experts * self.out_features, self.out_features * adapter.rank);
            let b = device.allocate(rows, adapter.rank, cx.compute())?;
            let alternating = cx.weight(adapter.b)?.reshape(expert_len, experts);
            device.run(Transpose { x: &alternating, out: &b.reshape(experts, expert_len) })?;
            let d_b = is_backward.then(|| device.allocate_like(&b, Dtype::F32)).transpose()?;
            anyhow::Ok(StackedLora { adapter, b, d_b })
        };
        Ok(Prepared { layer: self, lora: self.adapter.map(stack).transpose()? })
    }

    /// Returns the weight's part for a group, which is all that the group's context has of it.
    fn weight_of(&self, group: Group) -> ParamRef {
        ParamRef { rows: self.weight.rows / self.experts * group.experts.len(), ..self.weight }
    }

    /// Returns a group's rows of a tensor that stacks all experts.
    pub(super) fn part_for(&self, group: Group, stacked: &Tensor) -> Tensor {
        let rows = stacked.rows() / self.experts;
        stacked.row_range(group.experts.start * rows..group.experts.end * rows)
    }
}

impl Prepared<'_> {
    /// As in a dense layer, the adapter's part is written first. `bias` has a row for each of all experts.
    pub(super) fn forward(&self, group: Group, x: &Tensor, bias: Option<&Tensor>, y: &Tensor) -> Result<()> {
        let (layer, device) = (self.layer, group.cx.device());
        if let Some(lora) = &self.lora {
            let (lora_hidden, b) = (self.project(group, lora, x)?, layer.part_for(group, &lora.b));
            let op = GroupedMatmul::new(group.rows, &lora_hidden, &b, y);
            device.run(GroupedMatmul { transpose: true, scale: lora.adapter.scale, ..op })?;
        }
        let weight = Weight::of(group.cx, layer.weight_of(group), layer.fan_in_fan_out)?;
        device.run(GroupedMatmul {
            format: weight.format,
            transpose: !weight.fan_in_fan_out,
            bias: bias.map(|bias| layer.part_for(group, bias)).as_ref(),
            accumulate: self.lora.is_some(),
            ..GroupedMatmul::new(group.rows, x, &weight.tensor, y)
        })
    }

    /// Returns `lora_hidden` = x Aᵀ. It is cheap, so the backward pass computes it again.
    fn project(&self, group: Group, lora: &StackedLora, x: &Tensor) -> Result<Tensor> {
        let (device, a) = (group.cx.device(), self.layer.part_for(group, &group.cx.weight(lora.adapter.a)?));
        let lora_hidden = device.allocate(x.rows(), lora.adapter.rank, x.dtype())?;
        device
            .run(GroupedMatmul { transpose: true, ..GroupedMatmul::new(group.rows, x, &a, &lora_hidden) })?;
        Ok(lora_hidden)
    }

    /// d_x = d_y W + d_lora_hidden A. Returns `d_lora_hidden` = scale · d_y B, if there is an adapter.
    pub(super) fn backward_input(&self, group: Group, d_y: &Tensor, d_x: &Tensor) -> Result<Option<Tensor>> {
        let (layer, cx, device) = (self.layer, group.cx, group.cx.device());
        let through_adapter = |StackedLora { adapter, b, .. }: &StackedLora| {
            let (a, b) = (layer.part_for(group, &cx.weight(adapter.a)?), layer.part_for(group, b));
            let d_lora_hidden = device.allocate(d_y.rows(), adapter.rank, d_y.dtype())?;
            device.run(GroupedMatmul {
                scale: adapter.scale,
                ..GroupedMatmul::new(group.rows, d_y, &b, &d_lora_hidden)
            })?;
            device.run(GroupedMatmul::new(group.rows, &d_lora_hidden, &a, d_x))?;
            anyhow::Ok(d_lora_hidden)
        };
        let d_lora_hidden = self.lora.as_ref().map(through_adapter).transpose()?;
        let weight = Weight::of(cx, layer.weight_of(group), layer.fan_in_fan_out)?;
        device.run(GroupedMatmul {
            format: weight.format,
            transpose: weight.fan_in_fan_out,
            accumulate: d_lora_hidden.is_some(),
            ..GroupedMatmul::new(group.rows, d_y, &weight.tensor, d_x)
        })?;
        Ok(d_lora_hidden)
    }

    /// d_W = d_yᵀ x, d_A = d_lora_hiddenᵀ x and d_B = scale · d_yᵀ lora_hidden.
    pub(super) fn backward_parameters(
        &self,
        group: Group,
        x: &Tensor,
        d_y: &Tensor,
        d_lora_hidden: Option<Tensor>,
    ) -> Result<()> {
        let (layer, cx) = (self.layer, group.cx);
        let write = |a: &Tensor, b: &Tensor, scale, out: &Gradient| {
            cx.device().run(GroupedWeightGradient { group: group.rows, a, b, scale, out })
        };
        if let Some(d_weight) = cx.gradient(layer.weight_of(group)) {
            let (a, b) = if layer.fan_in_fan_out { (x, d_y) } else { (d_y, x) };
            write(a, b, 1.0, &d_weight)?;
        }
        let Some((lora, d_lora_hidden)) = self.lora.as_ref().zip(d_lora_hidden) else { return Ok(()) };
        let d_a = cx.adapter_gradient(lora.adapter.a, false);
        write(&d_lora_hidden, x, 1.0, &Gradient { tensor: layer.part_for(group, &d_a.tensor), ..d_a })?;
        let d_b = layer.part_for(group, lora.d_b.as_ref().expect("it is prepared for a backward pass"));
        write(
            d_y,
            &self.project(group, lora, x)?,
            lora.adapter.scale,
            &Gradient { tensor: d_b, accumulate: false },
        )
    }

    /// Follows the last group of a backward pass, and puts B's gradient in PEFT's order.
    pub(super) fn finish_backward(self, cx: Context) -> Result<()> {
        let Some(StackedLora { adapter, d_b: Some(by_expert), .. }) = self.lora else { return Ok(()) };
        let (experts, expert_len) = (self.layer.experts, by_expert.len() / self.layer.experts);
        let alternating = cx.device().allocate(expert_len, experts, Dtype::F32)?;
        cx.device().run(Transpose { x: &by_expert.reshape(experts, expert_len), out: &alternating })?;
        let d_b = cx.adapter_gradient(adapter.b, false);
        cx.device().add_to_gradient(&alternating.reshape(adapter.b.rows, adapter.b.cols), &d_b)
    }
}
