//! A short causal convolution over each channel by itself, as transformers' depthwise `Conv1d`.

use std::ops::Range;

use anyhow::{Result, ensure};
use kernels::{
    Activation, CausalConv, CausalConvBackward, ConvParams, GatherRows, Gradient, MAX_CONV_WIDTH,
    ScatterAddRows, Tensor,
};

use crate::batch::conv_inputs::ConvInputs;
use crate::batch::forks::ConvTables;
use crate::batch::mixer_states::HistoryTables;
use crate::context::Context;
use crate::hf_config::HfConfig;
use crate::params::{ParamRef, Role, Scope};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ConvSpec {
    pub(crate) module: &'static str,
    /// A token sees itself and the `width - 1` tokens before it.
    pub(crate) width: usize,
    pub(crate) bias: bool,
    pub(crate) activation: Activation,
}

impl ConvSpec {
    pub(crate) fn width_from(config: HfConfig, key: &str, default: usize) -> Result<usize> {
        let width = config.size(key, default)?;
        ensure!(width <= MAX_CONV_WIDTH, "`{key}` is {width}; the most is {MAX_CONV_WIDTH}");
        Ok(width)
    }
}

#[derive(Clone)]
pub(crate) struct Conv {
    weight: ParamRef,
    bias: Option<ParamRef>,
    activation: Activation,
    /// The channels that this layer convolves.
    channels: Range<usize>,
}

impl Conv {
    pub(crate) fn declare(scope: &mut Scope, spec: ConvSpec, channels: usize) -> Self {
        let mut scope = scope.within(spec.module);
        Self {
            weight: scope.parameter("weight", Role::Other, &[channels, 1, spec.width]),
            bias: spec.bias.then(|| scope.parameter("bias", Role::Vector, &[channels])),
            activation: spec.activation,
            channels: 0..channels,
        }
    }

    /// Returns a layer that takes only these columns of the input, so that their output is a tensor of its own.
    pub(crate) fn part(&self, channels: Range<usize>) -> Self {
        Self { channels, ..self.clone() }
    }

    pub(crate) fn forward(&self, cx: Context, x: &Tensor) -> Result<Tensor> {
        let x = x.col_range(self.channels.clone());
        if let Some(forks) = &cx.batch.forks {
            return self.convolve_gathered(cx, &x, &forks.conv_tables(cx.device(), self.weight.cols)?.inputs);
        }
        let earlier = self.weight.cols - 1;
        let Some(states) = cx.batch.mixer_states.as_ref().filter(|_| earlier > 0) else {
            return self.convolve(cx, &x, &cx.batch.positions);
        };
        let (device, key) = (cx.device(), (self.weight.index, self.channels.start));
        let history = states.get(device, key, (earlier, x.cols()), x.dtype())?;
        let table = device.allocate(history.rows() + x.rows(), x.cols(), x.dtype())?;
        device.copy(&history, &table.row_range(0..history.rows()))?;
        device.copy(&x, &table.row_range(history.rows()..table.rows()))?;
        let HistoryTables { inputs, next_history } = &*states.history_tables(device, self.weight.cols)?;
        device.run(GatherRows { table: &table, indices: next_history, addend: None, out: &history })?;
        self.convolve_gathered(cx, &table, inputs)
    }

    /// Gathers `inputs` from `table`, and returns the outputs of the batch's own tokens.
    fn convolve_gathered(&self, cx: Context, table: &Tensor, inputs: &ConvInputs) -> Result<Tensor> {
        let out = self.convolve(cx, &cx.device().gather_rows(table, &inputs.sources)?, &inputs.positions)?;
        cx.device().gather_rows(&out, &inputs.own)
    }

    fn convolve(&self, cx: Context, x: &Tensor, positions: &Tensor) -> Result<Tensor> {
        let out = cx.device().allocate_like(x, x.dtype())?;
        let (weight, bias) = self.weights(cx)?;
        let params =
            ConvParams { x, positions, weight: &weight, bias: bias.as_ref(), activation: self.activation };
        cx.device().run(CausalConv { params, out: &out }).map(|()| out)
    }

    /// `x` and `d_x` have all channels, and `d_y` those of this layer.
    pub(crate) fn backward(&self, cx: Context, x: &Tensor, d_y: &Tensor, d_x: &Tensor) -> Result<()> {
        let [x, d_x] = &[x, d_x].map(|all| all.col_range(self.channels.clone()));
        let Some(forks) = &cx.batch.forks else {
            return self.convolve_backward(cx, x, &cx.batch.positions, d_y, d_x);
        };
        let device = cx.device();
        let ConvTables { inputs, own, copies } = &*forks.conv_tables(device, self.weight.cols)?;
        let gathered = device.gather_rows(x, &inputs.sources)?;
        // Nothing reads the output at a copy, so its gradient is zero.
        let d_out = device.zeros(gathered.rows(), gathered.cols(), x.dtype())?;
        device.run(ScatterAddRows { x: d_y, groups: own, table: &d_out })?;
        let d_gathered = device.allocate_like(&gathered, x.dtype())?;
        self.convolve_backward(cx, &gathered, &inputs.positions, &d_out, &d_gathered)?;
        device.run(GatherRows { table: &d_gathered, indices: &inputs.own, addend: None, out: d_x })?;
        device.run(ScatterAddRows { x: &d_gathered, groups: copies, table: d_x })
    }

    fn convolve_backward(
        &self,
        cx: Context,
        x: &Tensor,
        positions: &Tensor,
        d_out: &Tensor,
        d_x: &Tensor,
    ) -> Result<()> {
        let (weight, bias) = self.weights(cx)?;
        let gradient = |param: ParamRef, per_channel: usize| {
            let Gradient { tensor, accumulate } = cx.gradient(param)?;
            let elements = self.channels.start * per_channel..self.channels.end * per_channel;
            Some(Gradient { tensor: tensor.reshape(1, tensor.len()).col_range(elements), accumulate })
        };
        cx.device().run(CausalConvBackward {
            params: ConvParams {
                x,
                positions,
                weight: &weight,
                bias: bias.as_ref(),
                activation: self.activation,
            },
            d_out,
            d_x,
            d_weight: gradient(self.weight, self.weight.cols).as_ref(),
            d_bias: self.bias.and_then(|bias| gradient(bias, 1)).as_ref(),
        })
    }

    fn weights(&self, cx: Context) -> Result<(Tensor, Option<Tensor>)> {
        let bias = cx.optional_weight(self.bias)?;
        let weight = cx.weight(self.weight)?.row_range(self.channels.clone());
        Ok((weight, bias.map(|bias| bias.col_range(self.channels.clone()))))
    }
}
