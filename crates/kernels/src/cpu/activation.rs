//! Activations, with or without a gate.

use std::f32::consts::{FRAC_1_SQRT_2, PI};

use anyhow::Result;

use super::Cpu;
use super::raw_row::{optional_row, times};
use super::simd::{Vector, vectorised};
use crate::host::RawMatrix;
use crate::{Activate, ActivateBackward, Activation};

pub(super) fn forward(cpu: &Cpu, op: Activate) -> Result<()> {
    let isa = cpu.isa;
    let activation = op.activation;
    let [x, out] = [op.x, op.out].map(RawMatrix::of);
    let up = op.up.map(RawMatrix::of);
    cpu.threads.parallel_blocks(op.x.shape(), |rows, cols| {
        vectorised!(isa, V => for row in rows {
            let (x, up, out) = (x.raw_row(row), optional_row(up, row), out.raw_row(row));
            for col in cols.clone().step_by(V::LANES) {
                out.store(col, times(value_and_slope::<V>(activation, x.load(col)).0, up, col));
            }
        });
    })
}

pub(super) fn backward(cpu: &Cpu, op: ActivateBackward) -> Result<()> {
    let isa = cpu.isa;
    let activation = op.activation;
    let [x, d_out] = [op.x, op.d_out].map(RawMatrix::of);
    let (up, out) = (op.up.map(RawMatrix::of), op.out.map(RawMatrix::of));
    cpu.threads.parallel_blocks(op.x.shape(), |rows, cols| {
        vectorised!(isa, V => for row in rows {
            let (x, up, d_out) = (x.raw_row(row), optional_row(up, row), d_out.raw_row(row));
            let out = optional_row(out, row);
            for col in cols.clone().step_by(V::LANES) {
                let (value, slope) = value_and_slope::<V>(activation, x.load(col));
                let d = d_out.load::<V>(col);
                let factor = times(V::splat(1.0), up, col);
                x.store(col, d * factor * slope);
                if let Some(out) = out {
                    out.store(col, value * factor);
                }
                if let Some(up) = up {
                    up.store(col, d * value);
                }
            }
        });
    })
}

/// Returns f(x) and f'(x). Every activation but the sigmoid has the form x · gate(x).
#[inline(always)]
pub(super) fn value_and_slope<V: Vector>(f: Activation, x: V) -> (V, V) {
    let (zero, one) = (V::zero(), V::splat(1.0));
    let (gate, d_gate) = match f {
        Activation::Relu => return (zero.max(x), x.select_gt(zero, one, zero)),
        Activation::Identity => return (x, one),
        Activation::Sigmoid => return sigmoid(x),
        Activation::Silu => sigmoid(x),
        Activation::GeluTanh => {
            // (1 + tanh u) / 2 = σ(2u)
            let (c, square) = (2.0 * (2.0 / PI).sqrt(), x * x);
            let (gate, slope) = sigmoid(x * square.polynomial([0.044715 * c, c]));
            (gate, slope * square.polynomial([3.0 * 0.044715 * c, c]))
        }
        Activation::Gelu => {
            // The tail is half of erfc(|x| / √2), by Abramowitz and Stegun's 7.1.26, which is within 1e-7.
            let bell = (x * x * V::splat(-0.5)).exp();
            let t = one / x.max(zero - x).mul_add(V::splat(0.327_591_1 * FRAC_1_SQRT_2), one);
            let series =
                t.polynomial([1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0]);
            let tail = series * bell * V::splat(0.5);
            (x.select_gt(zero, one - tail, tail), bell * V::splat(1.0 / (2.0 * PI).sqrt()))
        }
    };
    (x * gate, x.mul_add(d_gate, gate))
}

/// Returns σ(x) and σ'(x).
#[inline(always)]
fn sigmoid<V: Vector>(x: V) -> (V, V) {
    // The bound keeps σ clear of subnormal numbers, which are slow.
    let one = V::splat(1.0);
    let sigmoid = one / (one + V::splat(60.0).min(V::zero() - x).exp());
    (sigmoid, sigmoid * (one - sigmoid))
}
