//! A device that places tensors as the real ones do, but has no memory and computes nothing: for planning.

use std::rc::Rc;

use anyhow::{Result, bail};

use crate::{
    Activation, AdamW, Arena, Attention, Backend, Dropout, Dtype, Gradient, Matmul, Memory, Norm,
    NormGradients, Qkv, RowGroups, Tensor,
};

pub struct Dry(Arena);

/// Addresses with nothing behind them.
struct Nowhere;

// SAFETY: it is not on the host, so nothing dereferences it.
#[expect(unsafe_code)]
unsafe impl Memory for Nowhere {
    fn address(&self) -> usize {
        0
    }

    fn bytes(&self) -> usize {
        usize::MAX / 2
    }

    fn on_host(&self) -> bool {
        false
    }
}

impl Default for Dry {
    fn default() -> Self {
        Self(Arena::new(|_| Ok(Rc::new(Nowhere))))
    }
}

impl Dry {
    /// Bytes of the tensors that are alive now.
    pub fn bytes_in_use(&self) -> usize {
        self.0.in_use()
    }
}

/// Operations, each with the types of its operands.
macro_rules! do_nothing {
    ($($operation:ident($($operand:ty),*);)*) => {
        $(fn $operation(&self, $(_: $operand),*) -> Result<()> {
            Ok(())
        })*
    };
}

impl Backend for Dry {
    fn describe(&self) -> String {
        "a dry run".to_owned()
    }

    fn allocate(&self, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
        self.0.allocate(rows, cols, dtype)
    }

    fn peak_bytes(&self) -> usize {
        self.0.peak_bytes()
    }

    fn download(&self, from: &Tensor, _: &mut [u8]) -> Result<()> {
        bail!("{from:?} has no values in a dry run")
    }

    do_nothing! {
        upload(&[u8], &Tensor);
        zero(&Tensor);
        matmul(Matmul, &Tensor);
        combine(&Tensor, Option<Dropout>, Option<&Tensor>, &Tensor);
        sum_rows(&Tensor, &Gradient);
        gather_rows(&Tensor, &Tensor, Option<&Tensor>, &Tensor);
        scatter_rows(&Tensor, &RowGroups, &Tensor);
        norm(Norm, &Tensor, &Tensor, &Tensor);
        norm_backward(Norm, &Tensor, &Tensor, &Tensor, NormGradients);
        activate(Activation, &Tensor, Option<&Tensor>, &Tensor);
        activate_backward(Activation, &Tensor, Option<&Tensor>, &Tensor);
        rotate(&Tensor, &Tensor, &Tensor, bool);
        attention(Attention, &Qkv, &Tensor, &Tensor);
        attention_backward(Attention, &Qkv, &Tensor, &Tensor, &Tensor, &Qkv);
        cross_entropy(&Tensor, &Tensor, Option<f32>, &Tensor);
        sum_squares(&Tensor, &Tensor);
        adamw(AdamW, &Tensor, &Tensor, [&Tensor; 2], Option<&Tensor>);
    }
}
