//! The gated delta net, Qwen3.5's linear attention:
//!
//! ```text
//! q, k, v = conv(in_proj_qkv(x))        z, b, a = the other projections of x
//! y = out_proj(norm(delta_rule(l2_norm(q), l2_norm(k), v, gates(a, b))) · silu(z))
//! ```

use anyhow::Result;
use kernels::{
    Activation, Carried, DeltaGates, DeltaGatesBackward, DeltaHeads, DeltaParams, DeltaRule,
    DeltaRuleBackward, Dtype, GateInputs, Gates, NormKind, Qkv, Tensor,
};

use super::gate;
use crate::context::Context;
use crate::layers::Destination;
use crate::layers::conv::{Conv, ConvSpec};
use crate::layers::linear::{self, Linear, LinearSpec};
use crate::layers::norm::{self, Norm, NormSpec};
use crate::params::{ParamRef, Role, Scope};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DeltaNetSpec {
    /// The module that holds all the others.
    pub(crate) module: &'static str,
    pub(crate) heads: DeltaHeads,
    pub(crate) conv: ConvSpec,
    /// The norm of each head's output.
    pub(crate) norm: NormSpec,
}

impl DeltaNetSpec {
    /// Counts the bytes that generation keeps of each text between tokens.
    pub(crate) fn state_bytes(&self, compute: Dtype) -> usize {
        let Self { heads, conv, .. } = self;
        let history = (conv.width - 1) * (2 * heads.key_size() + heads.value_size());
        history * compute.bytes() + heads.key_dim * heads.value_size() * size_of::<f32>()
    }
}

pub(crate) struct DeltaNet {
    heads: DeltaHeads,
    qkv_projection: Linear,
    /// This makes z, b and a side by side.
    gate_projection: Linear,
    qk_conv: Conv,
    v_conv: Conv,
    qk_norm: Norm,
    a_log: ParamRef,
    dt_bias: ParamRef,
    norm: Norm,
    output: Linear,
}

pub(crate) struct Saved {
    qkv_projection: linear::Saved,
    gate_projection: linear::Saved,
    /// What the two projections made.
    unconvolved: Tensor,
    zba: Tensor,
    qk_norm: norm::Saved,
    qkv: Qkv,
    gates: Gates,
    /// The delta rule's result. The backward pass normalises and gates it again.
    read: Tensor,
    output: linear::Saved,
}

impl DeltaNet {
    pub(crate) fn declare(scope: &mut Scope, spec: &DeltaNetSpec, hidden_size: usize) -> Self {
        let (heads, scope) = (spec.heads, &mut scope.within(spec.module));
        let (qk_size, value_size) = (2 * heads.key_size(), heads.value_size());
        let linear = |module| LinearSpec::new(module, false);
        let conv = Conv::declare(scope, spec.conv, qk_size + value_size);
        let gates =
            [("in_proj_z", value_size), ("in_proj_b", heads.value_heads), ("in_proj_a", heads.value_heads)];
        let l2_norm = NormSpec { affine: false, ..NormSpec::new("l2_norm", NormKind::L2, 1e-6) };
        Self {
            heads,
            qkv_projection: Linear::declare(scope, linear("in_proj_qkv"), hidden_size, qk_size + value_size),
            gate_projection: Linear::declare_fused(
                scope,
                hidden_size,
                gates.map(|(module, size)| (linear(module), size)),
            ),
            qk_conv: conv.part(0..qk_size),
            v_conv: conv.part(qk_size..qk_size + value_size),
            qk_norm: Norm::declare(scope, l2_norm, heads.key_dim),
            // Trainer decays whatever has neither "bias" nor "norm" in its name.
            a_log: scope.parameter("A_log", Role::Other, &[heads.value_heads]),
            dt_bias: scope.parameter("dt_bias", Role::Vector, &[heads.value_heads]),
            norm: Norm::declare(scope, spec.norm, heads.value_dim),
            output: Linear::declare(scope, linear("out_proj"), value_size, hidden_size),
        }
    }

    pub(crate) fn forward(&self, cx: Context, x: Tensor, y: Option<Destination>) -> Result<Saved> {
        let (device, heads) = (cx.device(), self.heads);
        let (unconvolved, qkv_projection) = self.qkv_projection.forward(cx, &x)?;
        let (zba, gate_projection) = self.gate_projection.forward(cx, &x)?;
        let (qk, qk_norm) =
            self.qk_norm.forward_saving_output(cx, &self.qk_conv.forward(cx, &unconvolved)?, cx.compute())?;
        let qkv = self.side_by_side(&qk, self.v_conv.forward(cx, &unconvolved)?);
        let gates = Gates::allocate(device, x.rows(), heads.value_heads)?;
        self.with_gate_inputs(cx, &zba, |inputs| device.run(DeltaGates { inputs, out: &gates }))?;

        let read = device.allocate_like(&qkv.v, cx.compute())?;
        self.with_params(cx, &qkv, &gates, |params| device.run(DeltaRule { params, out: &read }))?;
        let (normed, _) = self.norm.forward(cx, &read, cx.compute())?;
        let gated = gate::forward(cx, Activation::Silu, &self.z(&zba), Some(&normed))?;
        let mut output = self.output.forward_into(cx, &gated, y)?;
        output.x = None;
        Ok(Saved { qkv_projection, gate_projection, unconvolved, zba, qk_norm, qkv, gates, read, output })
    }

    /// In place, this turns `zba` into its gradient.
    pub(crate) fn backward(&self, cx: Context, saved: Saved, d_y: &Tensor, d_x: Destination) -> Result<()> {
        let device = cx.device();
        let Saved { qkv_projection, gate_projection, unconvolved, zba, qk_norm, qkv, gates, read, output } =
            saved;
        // This starts as the norm's output, which the gate's backward pass turns into its gradient.
        let (d_read, norm) = self.norm.forward(cx, &read, cx.compute())?;
        gate::backward(cx, (&self.output, output), d_y, Activation::Silu, (&self.z(&zba), Some(&d_read)))?;
        self.norm.backward(cx, norm, &d_read, Destination::replacing(&d_read))?;
        drop(read);

        let d_qk = device.allocate(d_y.rows(), 2 * self.heads.key_size(), cx.compute())?;
        let d_qkv = self.side_by_side(&d_qk, device.allocate_like(&qkv.v, cx.compute())?);
        let d_gates = &Gates::allocate(device, d_y.rows(), self.heads.value_heads)?;
        self.with_params(cx, &qkv, &gates, |params| {
            device.run(DeltaRuleBackward { params, d_out: &d_read, d_qkv: &d_qkv, d_gates })
        })?;
        drop((qkv, d_read));
        let (d_a_log, d_dt_bias) = (cx.gradient(self.a_log), cx.gradient(self.dt_bias));
        self.with_gate_inputs(cx, &zba, |inputs| {
            device.run(DeltaGatesBackward {
                inputs,
                d_out: d_gates,
                d_a_log: d_a_log.as_ref(),
                d_dt_bias: d_dt_bias.as_ref(),
            })
        })?;

        self.qk_norm.backward(cx, qk_norm, &d_qk, Destination::replacing(&d_qk))?;
        let d_unconvolved = device.allocate_like(&unconvolved, cx.compute())?;
        self.qk_conv.backward(cx, &unconvolved, &d_qk, &d_unconvolved)?;
        self.v_conv.backward(cx, &unconvolved, &d_qkv.v, &d_unconvolved)?;
        self.gate_projection.backward_into(cx, gate_projection, &zba, d_x)?;
        self.qkv_projection.backward_into(
            cx,
            qkv_projection,
            &d_unconvolved,
            Destination::adding_to(d_x.tensor),
        )
    }

    fn side_by_side(&self, qk: &Tensor, v: Tensor) -> Qkv {
        let size = self.heads.key_size();
        Qkv { q: qk.col_range(0..size), k: qk.col_range(size..2 * size), v }
    }

    fn z(&self, zba: &Tensor) -> Tensor {
        zba.col_range(0..self.heads.value_size())
    }

    fn with_gate_inputs(
        &self,
        cx: Context,
        zba: &Tensor,
        work: impl FnOnce(GateInputs) -> Result<()>,
    ) -> Result<()> {
        let (first, heads) = (self.heads.value_size(), self.heads.value_heads);
        work(GateInputs {
            b: &zba.col_range(first..first + heads),
            a: &zba.col_range(first + heads..first + 2 * heads),
            a_log: &cx.weight(self.a_log)?,
            dt_bias: &cx.weight(self.dt_bias)?,
        })
    }

    fn with_params(
        &self,
        cx: Context,
        qkv: &Qkv,
        gates: &Gates,
        work: impl FnOnce(DeltaParams) -> Result<()>,
    ) -> Result<()> {
        let (device, heads) = (cx.device(), self.heads);
        let scale = (heads.key_dim as f64).powf(-0.5) as f32;
        let params = DeltaParams { sequences: &cx.batch.sequences, heads, scale, qkv, gates, carried: None };
        let carrying = |slots, states| DeltaParams { carried: Some(Carried { slots, states }), ..params };
        match (&cx.batch.mixer_states, &cx.batch.forks) {
            (None, None) => work(params),
            (None, Some(forks)) => {
                // The backward pass computes the parents' states again, so they last only for this operation.
                let slots = forks.state_slots(device)?;
                let (rows, cols) = heads.states_shape(slots.count());
                work(carrying(slots, &device.allocate(rows, cols, Dtype::F32)?))
            }
            (Some(kept), _) => {
                let states = kept.get(device, (self.a_log.index, 0), heads.states_shape(1), Dtype::F32)?;
                work(carrying(&kept.slots, &states))
            }
        }
    }
}
