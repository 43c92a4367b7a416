//! Turns each operation into launches. A file here launches the kernels of its namesake in `kernels/`, but
//! `attention.rs` those of `cudnn_operands.cu`.

mod activation;
mod attention;
mod conv;
mod decode_attention;
mod delta_gates;
mod delta_rule;
mod dequantize;
mod dora;
mod elementwise;
mod glu;
mod grouped_matmul;
mod loss;
mod matmul;
mod norm;
mod optim;
mod routing;
mod sinks;
mod sums;
mod tiled_attention;

use anyhow::Result;
use kernels::Op;

use crate::queue::Queue;

pub(crate) fn execute(queue: &dyn Queue, op: Op) -> Result<()> {
    match op {
        Op::Matmul(op) if let Some(format) = op.b_format => dequantize::gemm(queue, op, format),
        Op::Matmul(op) => matmul::gemm(queue, op.into()),
        Op::GroupedMatmul(op) if let Some(format) = op.format => dequantize::grouped_gemm(queue, op, format),
        Op::GroupedMatmul(op) => grouped_matmul::matmul(queue, op),
        Op::GroupedWeightGradient(op) => grouped_matmul::weight_gradient(queue, op),
        Op::GroupedSumRows(op) => sums::sum_groups(queue, op),
        Op::Zero(op) => elementwise::zero(queue, op),
        Op::DropoutAdd(op) => elementwise::dropout_add(queue, op),
        Op::Scale(op) => elementwise::scale(queue, op),
        Op::SumRows(op) => sums::sum_rows(queue, op.x, op.out),
        Op::Transpose(op) => matmul::transpose(queue, op),
        Op::GatherRows(op) => elementwise::gather_rows(queue, op),
        Op::ScatterAddRows(op) => elementwise::scatter_add_rows(queue, op),
        Op::AddNoise(op) => elementwise::add_noise(queue, op),
        Op::DoraFactors(op) => dora::factors(queue, op),
        Op::ScaleColumns(op) => dora::scale_columns(queue, op),
        Op::Norm(op) => norm::forward(queue, op),
        Op::NormBackward(op) => norm::backward(queue, op),
        Op::Activate(op) => activation::forward(queue, op),
        Op::ActivateBackward(op) => activation::backward(queue, op),
        Op::Rope(op) => elementwise::rope(queue, op),
        Op::Attention(op) => attention::attention(queue, op, None),
        Op::AttentionBackward(op) => attention::attention(queue, op.forward, Some((op.d_out, op.d_qkv))),
        Op::AttentionSinks(op) => sinks::forward(queue, op),
        Op::AttentionSinksBackward(op) => sinks::backward(queue, op),
        Op::Route(op) => routing::route(queue, op),
        Op::RouteBackward(op) => routing::backward(queue, op),
        Op::CombineRows(op) => routing::combine_rows(queue, op),
        Op::WeightedGlu(op) => glu::forward(queue, op),
        Op::WeightedGluBackward(op) => glu::backward(queue, op),
        Op::CausalConv(op) => conv::forward(queue, op),
        Op::CausalConvBackward(op) => conv::backward(queue, op),
        Op::DeltaGates(op) => delta_gates::forward(queue, op),
        Op::DeltaGatesBackward(op) => delta_gates::backward(queue, op),
        Op::DeltaRule(op) => delta_rule::forward(queue, op),
        Op::DeltaRuleBackward(op) => delta_rule::backward(queue, op),
        Op::SoftCap(op) => elementwise::soft_cap(queue, op),
        Op::CrossEntropy(op) => loss::cross_entropy(queue, op),
        Op::SumSquares(op) => sums::sum_squares(queue, op),
        Op::AdamW(op) => optim::adamw(queue, op),
    }
}
