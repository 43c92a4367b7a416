//! Checks on one operand. An optional operand that is absent passes.

use quant::Format;

use crate::{Dropout, Dtype, Gradient, Storage, Tensor};

type Shape = (usize, usize);

/// Asserts that the operand is contiguous, and has this shape and dtype.
#[track_caller]
pub(in crate::ops) fn typed<'a>(
    name: &str,
    operand: impl Into<Option<&'a Tensor>>,
    shape: Shape,
    dtype: Dtype,
) {
    let Some(tensor) = operand.into() else { return };
    strided(name, tensor, shape, dtype);
    assert!(tensor.is_contiguous(), "`{name}` is {tensor:?}, and is not contiguous");
}

/// Asserts that the operand has this shape and dtype. It may be a range of columns.
#[track_caller]
pub(in crate::ops) fn strided<'a>(
    name: &str,
    operand: impl Into<Option<&'a Tensor>>,
    shape: Shape,
    dtype: Dtype,
) {
    let Some(tensor) = operand.into() else { return };
    let (rows, cols) = shape;
    let fits = tensor.shape() == shape && tensor.dtype() == dtype;
    assert!(fits, "`{name}` is {tensor:?}, and must be {dtype:?}[{rows} x {cols}]");
}

/// Asserts that the operand is contiguous, has this shape, and is fp32 or bf16.
#[track_caller]
pub(in crate::ops) fn float<'a>(name: &str, operand: impl Into<Option<&'a Tensor>>, shape: Shape) {
    let Some(tensor) = operand.into() else { return };
    typed(name, tensor, shape, float_dtype(tensor));
}

/// Asserts that the operand has this shape, and is fp32 or bf16. It may be a range of columns.
#[track_caller]
pub(in crate::ops) fn strided_float<'a>(name: &str, operand: impl Into<Option<&'a Tensor>>, shape: Shape) {
    let Some(tensor) = operand.into() else { return };
    strided(name, tensor, shape, float_dtype(tensor));
}

fn float_dtype(tensor: &Tensor) -> Dtype {
    if tensor.dtype() == Dtype::Bf16 { Dtype::Bf16 } else { Dtype::F32 }
}

/// Asserts that the operand is a U32 vector of `len` elements.
#[track_caller]
pub(in crate::ops) fn indices(name: &str, operand: &Tensor, len: usize) {
    typed(name, operand, (1, len), Dtype::U32);
}

/// Asserts that the operand holds `len` elements in this format.
#[track_caller]
pub(in crate::ops) fn quantized(name: &str, operand: &Tensor, format: Format, len: usize) {
    assert!(format.is_in_words(), "`{name}` is in {format:?}");
    indices(name, operand, Storage::Quantized(format).stored_len(len));
}

/// Asserts that the gradient is a float vector of `len` elements.
#[track_caller]
pub(in crate::ops) fn gradient(name: &str, operand: Option<&Gradient>, len: usize) {
    float(name, operand.map(|gradient| &gradient.tensor), (1, len));
}

/// Asserts that the dropout has a key for each of `tokens`.
#[track_caller]
pub(in crate::ops) fn dropout(dropout: Option<Dropout>, tokens: usize) {
    typed("token_keys", dropout.map(|dropout| dropout.token_keys), (tokens, 2), Dtype::U32);
}
