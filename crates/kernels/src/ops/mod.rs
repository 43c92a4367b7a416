//! Every operation, declared once.
//!
//! An operation is a struct of named operands, outputs included. Its file also holds its profile label, the checks
//! on its operands, its definition in f64 and its conformance case. To add one, write that file, name it in the list
//! below, and add the match arm that the compiler then asks for in `cpu/mod.rs` and in the `cuda` crate's `ops/mod.rs`.
//!
//! Unless an operation says otherwise:
//! - arithmetic is fp32, and each float operand may be stored as fp32 or bf16;
//! - operands are contiguous and have at least one row;
//! - an output overlaps no input.

mod activation;
mod attention;
mod conv;
mod delta_gates;
mod delta_rule;
mod dora;
mod elementwise;
mod embedding;
mod glu;
mod grouped_matmul;
mod loss;
mod matmul;
mod noise;
mod norm;
mod optim;
mod quantized_matmul;
mod rope;
mod routing;
mod sinks;
mod soft_cap;
mod support;
#[cfg(test)]
mod tests;

pub(crate) use support::fixture::{Case, Fixture};

/// What each operation declares.
trait Operation {
    /// Returns the row of the profile that the operation's time is added to.
    fn label(&self) -> &'static str;

    /// Panics if an operand has the wrong shape, dtype or layout. Back ends rely on these checks.
    fn check(&self);

    /// Computes the outputs in f64 loops, on host memory. This is the operation's definition.
    fn reference(&self);
}

/// Takes each file with its operations. The file must also define `CASES`, its conformance cases.
macro_rules! operations {
    ($($file:ident: $($name:ident),+;)+) => {
        $(pub use $file::*;)+

        /// Any operation. A back end matches on it.
        #[derive(Clone, Copy)]
        pub enum Op<'a> {
            $($($name($name<'a>),)+)+
        }

        $($(impl<'a> From<$name<'a>> for Op<'a> {
            fn from(op: $name<'a>) -> Self {
                Self::$name(op)
            }
        })+)+

        impl Op<'_> {
            #[cfg(test)]
            const NAMES: &'static [&'static str] = &[$($(stringify!($name)),+),+];

            #[cfg(test)]
            fn name(&self) -> &'static str {
                match self {
                    $($(Self::$name(_) => stringify!($name),)+)+
                }
            }

            fn operation(&self) -> &dyn Operation {
                match self {
                    $($(Self::$name(op) => op,)+)+
                }
            }
        }

        pub(crate) fn cases() -> impl Iterator<Item = &'static Case> {
            [$($file::CASES),+].into_iter().flatten()
        }
    };
}

operations! {
    matmul: Matmul;
    grouped_matmul: GroupedMatmul, GroupedWeightGradient, GroupedSumRows;
    elementwise: Zero, DropoutAdd, Scale, SumRows, Transpose;
    embedding: GatherRows, ScatterAddRows;
    noise: AddNoise;
    dora: DoraFactors, ScaleColumns;
    norm: Norm, NormBackward;
    activation: Activate, ActivateBackward;
    rope: Rope;
    attention: Attention, AttentionBackward;
    sinks: AttentionSinks, AttentionSinksBackward;
    routing: Route, RouteBackward, CombineRows;
    glu: WeightedGlu, WeightedGluBackward;
    conv: CausalConv, CausalConvBackward;
    delta_gates: DeltaGates, DeltaGatesBackward;
    delta_rule: DeltaRule, DeltaRuleBackward;
    soft_cap: SoftCap;
    loss: CrossEntropy;
    optim: SumSquares, AdamW;
}

impl Op<'_> {
    /// Returns the name under which a profile shows it.
    pub fn label(&self) -> &'static str {
        self.operation().label()
    }

    pub(crate) fn check(&self) {
        self.operation().check();
    }

    pub(crate) fn reference(&self) {
        self.operation().reference();
    }
}
