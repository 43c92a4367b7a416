//! Attention as the two graphs that cuDNN recognises and fuses.
//!
//! The operations and their order are those of NVIDIA's front end: cuDNN accepts some other orders, and generates
//! other code for them. Axes are [slot, head, position, element]. A slot holds one sequence or is empty, and finds its
//! tokens in the packed tensors through an offset.

use anyhow::Result;
use cudarc::cudnn::sys::cudnnDataType_t::{
    CUDNN_DATA_BFLOAT16 as BF16, CUDNN_DATA_FLOAT as F32, CUDNN_DATA_INT32 as I32, CUDNN_DATA_INT64 as I64,
};
use cudarc::cudnn::sys::cudnnPointwiseMode_t::*;
use cudarc::cudnn::sys::cudnnReduceTensorOp_t::{CUDNN_REDUCE_TENSOR_ADD, CUDNN_REDUCE_TENSOR_MAX};

use super::descriptor::Target;
use super::graph::{Compiled, Graph, Layout, Node, Role, Source};
use crate::api::Cudnn;

/// Everything that a pair of plans depends on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionShape {
    pub slots: usize,
    /// The padded sequence length. No sequence has more queries or keys.
    pub length: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub scale: f32,
    /// Whether a sequence may have more keys than queries, with the causal mask aligned to the last of each.
    pub bottom_right: bool,
    pub window: Option<usize>,
    pub dropout: Option<f32>,
    /// Whether the log-sum-exp and the backward pass's scratch have a row for each position of each slot, rather
    /// than for each token.
    pub padded: bool,
}

pub(crate) struct Plans {
    pub(super) forward: Compiled,
    pub(super) backward: Compiled,
}

impl Plans {
    /// Plans both passes or neither, since the backward pass must find the forward pass's dropout masks.
    pub(crate) fn new(api: &'static Cudnn, target: Target, shape: AttentionShape) -> Result<Self> {
        Ok(Self {
            forward: AttentionGraph::new(api, shape)?.forward()?.compile(target)?,
            backward: AttentionGraph::new(api, shape)?.backward()?.compile(target)?,
        })
    }
}

/// A graph, with the tensors that both passes have.
struct AttentionGraph {
    graph: Graph,
    shape: AttentionShape,
    q_lengths: Node,
    kv_lengths: Node,
    q_layout: Layout,
    k_layout: Layout,
    v_layout: Layout,
    out_layout: Layout,
    lse_layout: Layout,
    q: Node,
    k_transposed: Node,
    out: Node,
    lse: Node,
}

impl AttentionGraph {
    fn new(api: &'static Cudnn, shape: AttentionShape) -> Result<Self> {
        let AttentionShape { slots, length, heads, kv_heads, head_dim, .. } = shape;
        let mut graph = Graph::new(api);
        let mut packed = |role, heads, width| {
            anyhow::Ok(Layout {
                dims: [slots, heads, length, width],
                strides: [length * heads * width, width, heads * width, 1],
                offsets: Some(graph.vector(role, I64, slots + 1)?),
            })
        };
        let q_layout = packed(Role::QOffsets, heads, head_dim)?;
        let out_layout = packed(Role::QOffsets, heads, head_dim)?;
        let k_layout = packed(Role::KvOffsets, kv_heads, head_dim)?;
        let v_layout = packed(Role::KvOffsets, kv_heads, head_dim)?;
        let lse_layout = if shape.padded {
            Layout::dense([slots, heads, length, 1])
        } else {
            packed(Role::LseOffsets, heads, 1)?
        };
        Ok(Self {
            q_lengths: graph.vector(Role::QLengths, I32, slots)?,
            kv_lengths: graph.vector(Role::KvLengths, I32, slots)?,
            q: graph.tensor(Source::Given(Role::Q), BF16, q_layout)?,
            k_transposed: graph.tensor(Source::Given(Role::K), BF16, k_layout.transposed())?,
            out: graph.tensor(Source::Given(Role::Out), BF16, out_layout)?,
            lse: graph.tensor(Source::Given(Role::Lse), F32, lse_layout)?,
            graph,
            shape,
            q_layout,
            k_layout,
            v_layout,
            out_layout,
            lse_layout,
        })
    }

    fn forward(mut self) -> Result<Graph> {
        let (square, scale) = (self.square(), self.graph.scalar(self.shape.scale)?);
        let scores = self.dot_products(self.q, self.k_transposed)?;
        let scores = self.graph.map(CUDNN_POINTWISE_MUL, &[scores, scale])?;
        let scores = self.masked(scores)?;

        let graph = &mut self.graph;
        let row_max = graph.reduce_rows(CUDNN_REDUCE_TENSOR_MAX, scores)?;
        let shifted = graph.map(CUDNN_POINTWISE_SUB, &[scores, row_max])?;
        let weights = graph.map(CUDNN_POINTWISE_EXP, &[shifted])?;
        let total = graph.reduce_rows(CUDNN_REDUCE_TENSOR_ADD, weights)?;
        let log_total = graph.map(CUDNN_POINTWISE_LOG, &[total])?;
        graph.map_into(CUDNN_POINTWISE_ADD, &[row_max, log_total], self.lse)?;

        let probabilities = graph.intermediate(BF16, square)?;
        if let Some(rate) = self.shape.dropout {
            let whole = graph.map(CUDNN_POINTWISE_DIV, &[weights, total])?;
            let mask = graph.bernoulli(square, 1.0 - rate)?;
            let dropout_scale = graph.scalar(1.0 / (1.0 - rate))?;
            let kept = graph.map(CUDNN_POINTWISE_MUL, &[whole, mask])?;
            graph.map_into(CUDNN_POINTWISE_MUL, &[kept, dropout_scale], probabilities)?;
        } else {
            graph.map_into(CUDNN_POINTWISE_DIV, &[weights, total], probabilities)?;
        }
        let v = graph.tensor(Source::Given(Role::V), BF16, self.v_layout)?;
        graph.matmul(probabilities, v, self.out, [Some(self.q_lengths), None, Some(self.kv_lengths)])?;
        Ok(self.graph)
    }

    /// With p = exp(score - lse), the mask m of zeros and ones, and the rate r:
    ///
    /// ```text
    /// d_v     = (p · m / (1 - r))ᵀ d_out
    /// d_score = ((d_out vᵀ) · m - (1 - r) · Σ d_out · out) · p / (1 - r) · scale
    /// d_k     = d_scoreᵀ q
    /// d_q     = d_score k
    /// ```
    fn backward(mut self) -> Result<Graph> {
        let AttentionShape { slots, length, heads, head_dim, padded, dropout, .. } = self.shape;
        let square = self.square();
        let graph = &mut self.graph;
        let scale = graph.scalar(self.shape.scale)?;
        let d_out = graph.tensor(Source::Given(Role::DOut), BF16, self.out_layout)?;
        let mut mask_and_scale =
            |rate: f32| anyhow::Ok((graph.bernoulli(square, 1.0 - rate)?, graph.scalar(1.0 / (1.0 - rate))?));
        let (mask, dropout_scale) = dropout.map(&mut mask_and_scale).transpose()?.unzip();

        let terms = graph.map(CUDNN_POINTWISE_MUL, &[d_out, self.out])?;
        let sum = graph.reduce_rows(CUDNN_REDUCE_TENSOR_ADD, terms)?;
        let keep = graph.scalar(1.0 - dropout.unwrap_or(0.0))?;
        let delta = graph.tensor(Source::QueryScratch(4 * heads), F32, self.lse_layout)?;
        graph.map_into(CUDNN_POINTWISE_MUL, &[sum, keep], delta)?;

        let scores = self.dot_products(self.q, self.k_transposed)?;
        let scores = self.times(scores, &[Some(scale)])?;
        let scores = self.graph.map(CUDNN_POINTWISE_SUB, &[scores, self.lse])?;
        let scores = self.masked(scores)?;
        let probabilities = self.graph.map(CUDNN_POINTWISE_EXP, &[scores])?;
        let dropped = self.times(probabilities, &[mask, dropout_scale])?;
        self.kv_gradient(dropped, d_out, Role::DV, self.v_layout)?;

        let v_transposed = self.graph.tensor(Source::Given(Role::V), BF16, self.v_layout.transposed())?;
        let d_scores = self.dot_products(d_out, v_transposed)?;
        let d_scores = self.times(d_scores, &[mask])?;
        let d_scores = self.graph.map(CUDNN_POINTWISE_SUB, &[d_scores, delta])?;
        let d_scores = self.times(d_scores, &[Some(probabilities), dropout_scale, Some(scale)])?;
        self.kv_gradient(d_scores, self.q, Role::DK, self.k_layout)?;

        let graph = &mut self.graph;
        let k = graph.view(self.k_transposed, self.k_layout)?;
        let layout = if padded { Layout::dense([slots, heads, length, head_dim]) } else { self.q_layout };
        let sums = graph.tensor(Source::QueryScratch(4 * heads * head_dim), F32, layout)?;
        graph.matmul(d_scores, k, sums, [Some(self.q_lengths), None, Some(self.kv_lengths)])?;
        let d_q = graph.tensor(Source::Given(Role::DQ), BF16, self.q_layout)?;
        graph.map_into(CUDNN_POINTWISE_IDENTITY, &[sums], d_q)?;
        Ok(self.graph)
    }

    fn square(&self) -> [usize; 4] {
        [self.shape.slots, self.shape.heads, self.shape.length, self.shape.length]
    }

    /// Adds a GEMM that gives a dot product for each query and key.
    fn dot_products(&mut self, by_query: Node, by_key: Node) -> Result<Node> {
        let out = self.graph.intermediate(F32, self.square())?;
        self.graph.matmul(by_query, by_key, out, [Some(self.q_lengths), Some(self.kv_lengths), None])
    }

    fn times(&mut self, x: Node, factors: &[Option<Node>]) -> Result<Node> {
        factors.iter().flatten().try_fold(x, |x, &factor| self.graph.map(CUDNN_POINTWISE_MUL, &[x, factor]))
    }

    /// Masks the scores with -∞ past the sequence's end, after the query, and before its window.
    fn masked(&mut self, scores: Node) -> Result<Node> {
        let graph = &mut self.graph;
        let only_where = |graph: &mut Graph, scores, seen| {
            let hidden = graph.scalar(f32::NEG_INFINITY)?;
            graph.map(CUDNN_POINTWISE_BINARY_SELECT, &[scores, hidden, seen])
        };
        let (row, col) = graph.positions(scores, I32)?;
        let real_row = graph.test(CUDNN_POINTWISE_CMP_LT, row, self.q_lengths)?;
        let real_col = graph.test(CUDNN_POINTWISE_CMP_LT, col, self.kv_lengths)?;
        let real = graph.test(CUDNN_POINTWISE_LOGICAL_AND, real_row, real_col)?;
        let scores = only_where(graph, scores, real)?;

        let (mut row, col) = graph.positions(scores, F32)?;
        if self.shape.bottom_right {
            row = graph.map_integers(CUDNN_POINTWISE_ADD, row, self.kv_lengths)?;
            row = graph.map_integers(CUDNN_POINTWISE_SUB, row, self.q_lengths)?;
        }
        let earlier = graph.test(CUDNN_POINTWISE_CMP_GE, row, col)?;
        let scores = only_where(graph, scores, earlier)?;

        let Some(window) = self.shape.window else { return Ok(scores) };
        let (row, col) = graph.positions(scores, F32)?;
        let reach = if self.shape.bottom_right {
            let window = graph.integer(window as i32)?;
            let reach = graph.map_integers(CUDNN_POINTWISE_ADD, col, window)?;
            let reach = graph.map_integers(CUDNN_POINTWISE_SUB, reach, self.kv_lengths)?;
            graph.map_integers(CUDNN_POINTWISE_ADD, reach, self.q_lengths)?
        } else {
            let window = graph.scalar(window as f32)?;
            graph.map(CUDNN_POINTWISE_ADD, &[col, window])?
        };
        let near = graph.test(CUDNN_POINTWISE_CMP_GT, reach, row)?;
        only_where(graph, scores, near)
    }

    /// Computes dK or dV as weightsᵀ · by_query, summed over the query heads that share a KV head.
    fn kv_gradient(&mut self, weights: Node, by_query: Node, role: Role, layout: Layout) -> Result<Node> {
        let (AttentionShape { heads, kv_heads, head_dim, padded, .. }, square) = (self.shape, self.square());
        let (graph, sizes) = (&mut self.graph, [Some(self.kv_lengths), None, Some(self.q_lengths)]);
        let weights = graph.view(weights, Layout::dense(square).transposed())?;
        let out = graph.tensor(Source::Given(role), BF16, layout)?;
        if heads == kv_heads {
            return graph.matmul(weights, by_query, out, sizes);
        }
        let by_head = if padded {
            graph.intermediate(BF16, self.q_layout.dims)?
        } else {
            // cuDNN multiplies these offsets by the size of a group. The front end allows four bytes an element.
            graph.tensor(
                Source::KeyScratch(4 * heads * head_dim),
                BF16,
                Layout { offsets: layout.offsets, ..self.q_layout },
            )?
        };
        graph.matmul(weights, by_query, by_head, sizes)?;
        graph.reduce(CUDNN_REDUCE_TENSOR_ADD, by_head, out)
    }
}
