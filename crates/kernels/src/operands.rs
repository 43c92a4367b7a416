//! What the operations of [`Backend`](crate::Backend) take.

use std::ops::Range;

use anyhow::Result;

use crate::{Backend, Dropout, Tensor};

/// `scale * a · b + bias + addend`, accumulated in fp32.
///
/// `a` and `b` share a dtype, and `bias` has it too. The output is of that dtype or fp32. Any operand may be
/// a range of columns.
#[derive(Clone, Copy)]
pub struct Matmul<'a> {
    /// [m, k], or [k, m] if transposed.
    pub a: &'a Tensor,
    pub transpose_a: bool,
    /// [k, n], or [n, k] if transposed.
    pub b: &'a Tensor,
    pub transpose_b: bool,
    pub scale: f32,
    /// [1, n]
    pub bias: Option<&'a Tensor>,
    /// [m, n], of the output's dtype. It may be the output itself.
    pub addend: Option<&'a Tensor>,
}

impl<'a> Matmul<'a> {
    pub fn new(a: &'a Tensor, b: &'a Tensor) -> Self {
        Self { a, transpose_a: false, b, transpose_b: false, scale: 1.0, bias: None, addend: None }
    }

    /// (m, n, k), after checking every operand against the others.
    pub fn dimensions(&self, out: &Tensor) -> (usize, usize, usize) {
        let oriented = |t: &Tensor, flip| if flip { (t.cols(), t.rows()) } else { t.shape() };
        let ((m, k), (depth, n)) = (oriented(self.a, self.transpose_a), oriented(self.b, self.transpose_b));
        assert!(k == depth && out.shape() == (m, n), "{:?} by {:?} into {out:?}", self.a, self.b);
        assert_eq!(self.a.dtype(), self.b.dtype());
        assert!(self.bias.is_none_or(|bias| bias.shape() == (1, n) && bias.dtype() == self.a.dtype()));
        assert!(self.addend.is_none_or(|addend| addend.shape() == (m, n) && addend.dtype() == out.dtype()));
        (m, n, k)
    }
}

/// Where a parameter's fp32 gradient goes.
#[derive(Clone, Debug)]
pub struct Gradient {
    pub tensor: Tensor,
    /// Add to what is there. If false the old contents are never read, which saves a pass to zero them.
    pub accumulate: bool,
}

impl Gradient {
    pub fn addend(&self) -> Option<&Tensor> {
        self.accumulate.then_some(&self.tensor)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    /// (x - mean) / sqrt(variance + epsilon)
    Layer,
    /// x / sqrt(mean(x²) + epsilon)
    Rms,
}

/// Normalises each row, then multiplies by `weight` and adds `bias`, both [1, width].
#[derive(Clone, Copy)]
pub struct Norm<'a> {
    pub kind: NormKind,
    pub epsilon: f32,
    pub weight: Option<&'a Tensor>,
    pub bias: Option<&'a Tensor>,
}

/// The outputs of a norm's backward pass.
#[derive(Clone, Copy)]
pub struct NormGradients<'a> {
    /// May be `d_out` or `addend` itself.
    pub d_x: &'a Tensor,
    /// Added to `d_x`: the gradient that went round the norm on the residual path.
    pub addend: Option<&'a Tensor>,
    pub d_weight: Option<&'a Gradient>,
    pub d_bias: Option<&'a Gradient>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Relu,
    /// x Φ(x)
    Gelu,
    /// x (1 + tanh(√(2/π) (x + 0.044715 x³))) / 2
    GeluTanh,
    /// x σ(x)
    Silu,
}

/// Sequences that lie end to end, with no padding. None is empty.
pub struct Sequences {
    starts: Vec<u32>,
    on_device: Tensor,
}

impl Sequences {
    pub fn new(device: &dyn Backend, lengths: impl IntoIterator<Item = usize>) -> Result<Self> {
        let mut starts = vec![0];
        for length in lengths {
            assert!(length > 0, "an empty sequence");
            starts.push(starts[starts.len() - 1] + length as u32);
        }
        Ok(Self { on_device: device.indices(&starts)?, starts })
    }

    /// Each sequence's first token, and then the token count.
    pub fn starts(&self) -> &[u32] {
        &self.starts
    }

    /// [`Self::starts`] as U32 [1, sequences + 1].
    pub fn starts_on_device(&self) -> &Tensor {
        &self.on_device
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> + '_ {
        self.starts.windows(2).map(|pair| pair[0] as usize..pair[1] as usize)
    }

    pub fn tokens(&self) -> usize {
        self.starts[self.starts.len() - 1] as usize
    }
}

/// Causal attention inside each sequence: dropout(softmax(scale · q kᵀ)) v.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub sequences: &'a Sequences,
    pub heads: usize,
    /// Query head h reads key and value head h / (heads / kv_heads).
    pub kv_heads: usize,
    pub head_dim: usize,
    pub scale: f32,
    /// A token sees itself and the `window - 1` before it.
    pub window: Option<usize>,
    /// Keyed by the query's token and head; the element is the key's position in its sequence.
    pub dropout: Option<Dropout<'a>>,
}

/// Queries [tokens, heads · head_dim] with keys and values [tokens, kv_heads · head_dim], or their gradients.
#[derive(Clone, Debug)]
pub struct Qkv {
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
}

/// The inverse of a row lookup, grouped by table row so that a scatter needs no atomics and has one order.
/// All three are U32 vectors.
pub struct RowGroups {
    /// The distinct table rows.
    pub rows: Tensor,
    /// Group g is `members[starts[g]..starts[g + 1]]`.
    pub starts: Tensor,
    /// Positions in the lookup, ascending within a group.
    pub members: Tensor,
}

impl RowGroups {
    /// Groups the positions of `lookup` by their value, leaving out those equal to `skip`.
    pub fn new(device: &dyn Backend, lookup: &[u32], skip: Option<u32>) -> Result<Self> {
        let row_of = |member: &u32| lookup[*member as usize];
        let mut members: Vec<u32> = (0..lookup.len() as u32).filter(|i| Some(row_of(i)) != skip).collect();
        members.sort_by_key(row_of);
        let (mut rows, mut starts) = (Vec::new(), vec![0]);
        for group in members.chunk_by(|a, b| row_of(a) == row_of(b)) {
            rows.push(row_of(&group[0]));
            starts.push(starts[starts.len() - 1] + group.len() as u32);
        }
        Ok(Self {
            rows: device.indices(&rows)?,
            starts: device.indices(&starts)?,
            members: device.indices(&members)?,
        })
    }
}

/// Columns that the loss writes for each target: its loss, 1 if it is the first largest logit, and the
/// entropy of the prediction in nats.
pub const TARGET_STATS: usize = 3;

/// One AdamW update, with the step-dependent factors already worked out. With g = gradient · `clip`:
///
/// ```text
/// m += (g - m) · one_minus_beta1
/// v += (g² - v) · one_minus_beta2
/// p  = p · decay - step_size · m / (√v · variance_correction + epsilon)
/// ```
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    pub clip: f32,
    pub one_minus_beta1: f32,
    pub one_minus_beta2: f32,
    /// 1 - rate · weight decay
    pub decay: f32,
    /// rate / (1 - β₁ᵗ)
    pub step_size: f32,
    /// 1 / √(1 - β₂ᵗ)
    pub variance_correction: f32,
    pub epsilon: f32,
}
