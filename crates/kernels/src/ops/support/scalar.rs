//! Reads and writes host tensors one f64 element at a time, for the references.

use half::bf16;
use quant::Format;

use crate::dropout::Mask;
use crate::host::{RawMatrix, bytes_of};
use crate::{Backend, Dropout, Dtype, Gradient, Reference, Tensor};

pub(in crate::ops) fn get(tensor: &Tensor, row: usize, col: usize) -> f64 {
    let matrix = RawMatrix::of(tensor);
    match tensor.dtype() {
        Dtype::F32 => matrix.row::<f32>(row)[col].into(),
        Dtype::Bf16 => matrix.row::<bf16>(row)[col].into(),
        Dtype::U32 => matrix.row::<u32>(row)[col].into(),
    }
}

/// Returns `default` if the tensor is absent.
pub(in crate::ops) fn get_or(default: f64, tensor: Option<&Tensor>, row: usize, col: usize) -> f64 {
    tensor.map_or(default, |tensor| get(tensor, row, col))
}

pub(in crate::ops) fn index(vector: &Tensor, i: usize) -> usize {
    get(vector, 0, i) as usize
}

pub(in crate::ops) fn set(tensor: &Tensor, row: usize, col: usize, value: f64) {
    match tensor.dtype() {
        Dtype::Bf16 => RawMatrix::of(tensor).row_mut(row)[col] = bf16::from_f32(value as f32),
        Dtype::F32 => RawMatrix::of(tensor).row_mut(row)[col] = value as f32,
        Dtype::U32 => RawMatrix::of(tensor).row_mut(row)[col] = value as u32,
    }
}

/// Returns the matrix that a quantised vector holds, rounded to `dtype`.
pub(in crate::ops) fn decoded(
    stored: &Tensor,
    format: Format,
    (rows, cols): (usize, usize),
    dtype: Dtype,
) -> Tensor {
    let mut values = vec![0.0; rows * cols];
    format.decode(bytes_of(stored), 0, &mut values);
    let matrix = Reference::default().allocate(rows, cols, dtype).expect("a reference's operands are small");
    fill(&matrix, |row, col| values[row * cols + col].into());
    matrix
}

/// Returns the row and column of every element, in row-major order.
pub(in crate::ops) fn elements(tensor: &Tensor) -> impl Iterator<Item = (usize, usize)> + use<> {
    let (rows, cols) = tensor.shape();
    (0..rows).flat_map(move |row| (0..cols).map(move |col| (row, col)))
}

/// Sets every element to `value(row, col)`.
pub(in crate::ops) fn fill(out: &Tensor, value: impl Fn(usize, usize) -> f64) {
    for (row, col) in elements(out) {
        set(out, row, col, value(row, col));
    }
}

/// Writes or accumulates `value(col)` into a gradient vector, if there is one.
pub(in crate::ops) fn fill_gradient(out: Option<&Gradient>, value: impl Fn(usize) -> f64) {
    if let Some(out) = out {
        fill(&out.tensor, |_, col| value(col) + get_or(0.0, out.addend(), 0, col));
    }
}

pub(in crate::ops) fn sum(count: usize, term: impl Fn(usize) -> f64) -> f64 {
    (0..count).map(term).sum()
}

pub(in crate::ops) fn log_sum_exp(values: &[f64]) -> f64 {
    let max = values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    max + values.iter().map(|value| (value - max).exp()).sum::<f64>().ln()
}

/// Returns cap · tanh(x / cap) and its slope, or with no cap x and 1.
pub(in crate::ops) fn soft_capped(x: f64, cap: Option<f32>) -> (f64, f64) {
    let Some(cap) = cap.map(f64::from) else { return (x, 1.0) };
    let tanh = (x / cap).tanh();
    (cap * tanh, 1.0 - tanh * tanh)
}

/// Returns what dropout multiplies an element by: 0, or 1 / (1 - rate).
pub(in crate::ops) fn dropout_factor(
    dropout: Option<Dropout>,
    token: usize,
    head: usize,
    element: usize,
) -> f64 {
    let Some(Dropout { rate, site, token_keys }) = dropout else { return 1.0 };
    Mask::new(rate, site, RawMatrix::of(token_keys).row(token), head).factor(element as u32).into()
}
