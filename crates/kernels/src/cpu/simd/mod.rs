//! One vector type per instruction set, so that each kernel is written once and compiled for all of them.
#![expect(unsafe_code)]

mod portable;
#[cfg(target_arch = "x86_64")]
pub(super) mod x86;

use std::ops::{Add, Div, Mul, Sub};

use anyhow::{Result, bail};
pub(super) use portable::Portable;

/// The most lanes that any vector has.
pub(super) const MAX_LANES: usize = 16;
pub(super) const CACHE_LINE_BYTES: usize = 64;

/// An instruction set that this machine has. There is no way to name one that it lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(pub(super) Level);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Level {
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Portable,
}

impl Isa {
    /// This variable selects a lesser instruction set, by its [`Isa::name`].
    const VARIABLE: &str = "SHARDTUNE_CPU_ISA";

    /// Returns this machine's instruction sets, best first.
    pub fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        let levels = x86::detect();
        #[cfg(not(target_arch = "x86_64"))]
        let levels = std::iter::empty();
        levels.chain([Level::Portable]).map(Self).collect()
    }

    /// Returns the best instruction set, or the one that the environment names.
    pub fn choose() -> Result<Self> {
        let available = Self::available();
        let Some(wanted) = std::env::var_os(Self::VARIABLE) else { return Ok(available[0]) };
        match available.iter().find(|isa| wanted.eq_ignore_ascii_case(isa.name())) {
            Some(&isa) => Ok(isa),
            None => {
                let names: Vec<_> = available.iter().map(|isa| isa.name()).collect();
                bail!("{}={wanted:?} is not one that this CPU has; use {}", Self::VARIABLE, names.join(", "))
            }
        }
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Bf16 => "avx512-bf16",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => "avx512",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => "avx2",
            Level::Portable => "portable",
        }
    }
}

/// `vectorised!(isa, V => expression)` compiles the expression once per instruction set, with `V` as that set's
/// vector type, and runs the one for `isa`. Whatever it calls with `V` must be `#[inline(always)]`: only code
/// inlined here is compiled with the set enabled.
macro_rules! vectorised {
    ($isa:expr, $vector:ident => $body:expr) => {{
        use $crate::cpu::simd as s;
        #[cfg(target_arch = "x86_64")]
        macro_rules! enabled {
            ($enable:ident, $type:ty) => {{
                type $vector = $type;
                s::x86::$enable(
                    $isa,
                    #[inline(always)]
                    || $body,
                )
            }};
        }
        match $isa.0 {
            #[cfg(target_arch = "x86_64")]
            s::Level::Avx512Bf16 => enabled!(with_avx512_bf16, s::x86::Avx512<true>),
            #[cfg(target_arch = "x86_64")]
            s::Level::Avx512 => enabled!(with_avx512, s::x86::Avx512<false>),
            #[cfg(target_arch = "x86_64")]
            s::Level::Avx2 => enabled!(with_avx2, s::x86::Avx2),
            s::Level::Portable => {
                type $vector = s::Portable;
                $body
            }
        }
    }};
}
pub(super) use vectorised;

/// A vector of fp32 lanes. A lane may instead hold the bits of two bf16 values, the first in its low half.
pub(super) trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const LANES: usize;
    /// The number of vectors across a GEMM tile of six rows, which is as many as the registers hold.
    const TILE_VECTORS: usize;
    /// Whether [`Self::dot_pairs`] is one instruction.
    const HAS_BF16_DOT: bool = false;

    fn splat(value: f32) -> Self;

    /// # Safety
    /// `LANES` elements at the pointer are valid, here and in the next three. No alignment is needed.
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    unsafe fn load_bf16(from: *const u16) -> Self;
    /// Rounds to nearest, ties to even.
    unsafe fn store_bf16(self, to: *mut u16);

    /// self · factor + addend
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// Returns `other` if either is NaN, as `min` does.
    fn max(self, other: Self) -> Self;
    fn min(self, other: Self) -> Self;
    fn sqrt(self) -> Self;
    /// Per lane, `if self > bound { then } else { otherwise }`.
    fn select_gt(self, bound: Self, then: Self, otherwise: Self) -> Self;
    /// Moves each lane's lowest bits into its exponent.
    fn low_bits_as_exponent(self) -> Self;
    /// Interleaves the lanes as a0 b0 a1 b1 ..., over two vectors.
    fn zip(self, other: Self) -> (Self, Self);
    fn sum(self) -> f32;
    fn largest(self) -> f32;
    /// Each lane takes the entry that the next four bits of `codes` name, from the lowest.
    fn look_up(table: &[f32; 16], codes: u64) -> Self;

    /// Widens each lane's first bf16 value, and its second.
    fn unpair(self) -> (Self, Self);

    /// Packs two vectors of widened bf16 values into one vector of pairs.
    fn pair(self, _second: Self) -> Self {
        unreachable!("pairs are packed only for an instruction set that multiplies them")
    }

    /// Rounds both vectors to bf16, and packs them as [`Self::pair`] does.
    fn round_and_pair(self, _second: Self) -> Self {
        unreachable!("pairs are packed only for an instruction set that multiplies them")
    }

    /// self + a.first · b.first + a.second · b.second
    fn dot_pairs(self, _a: Self, _b: Self) -> Self {
        unreachable!("pairs are packed only for an instruction set that multiplies them")
    }

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    #[inline(always)]
    fn from_lanes(lanes: &[f32; MAX_LANES]) -> Self {
        // SAFETY: no vector is longer than the array.
        unsafe { Self::load(lanes.as_ptr()) }
    }

    /// Loads the first `LANES` of `values`.
    #[inline(always)]
    fn from_slice(values: &[f32]) -> Self {
        // SAFETY: the slicing checks the length.
        unsafe { Self::load(values[..Self::LANES].as_ptr()) }
    }

    #[inline(always)]
    fn to_slice(self, values: &mut [f32]) {
        // SAFETY: the slicing checks the length.
        unsafe { self.store(values[..Self::LANES].as_mut_ptr()) }
    }

    #[inline(always)]
    fn rounded_to_bf16(self) -> Self {
        let mut halves = [0; MAX_LANES];
        // SAFETY: no vector is longer than the array.
        unsafe {
            self.store_bf16(halves.as_mut_ptr());
            Self::load_bf16(halves.as_ptr())
        }
    }

    /// Returns the lanes `first`, `first + 1`, ...
    #[inline(always)]
    fn iota(first: usize) -> Self {
        Self::from_lanes(&[0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.])
            + Self::splat(first as i32 as f32)
    }

    /// Returns eˣ within two ULPs, for x ≤ 88. It is exactly 0 from -88 down, and keeps NaN.
    #[inline(always)]
    fn exp(self) -> Self {
        // Adding 1.5 · 2²³ rounds to a whole n and leaves n + 127, the exponent of 2ⁿ, in the lowest bits.
        let rounder = Self::splat(12_582_912.0 + 127.0);
        let x = Self::splat(-88.0).max(self);
        let shifted = x.mul_add(Self::splat(std::f32::consts::LOG2_E), rounder);
        let n = shifted - rounder;
        // r = x - n ln 2, with ln 2 in two parts so that the first product is exact.
        let r = n.mul_add(Self::splat(2.121_944_4e-4), n.mul_add(Self::splat(-355.0 / 512.0), x));
        let series = [1.383_684_6e-3, 8.374_816e-3, 4.166_822_5e-2, 0.166_664_2, 0.499_999_9, 1.0, 1.0];
        r.polynomial(series) * shifted.low_bits_as_exponent()
    }

    /// Returns tanh x within 2e-7, and near zero within a few ULPs.
    #[inline(always)]
    fn tanh(self) -> Self {
        let (one, square) = (Self::splat(1.0), self * self);
        let far = one - Self::splat(2.0) / (Self::splat(40.0).min(self + self).exp() + one);
        // Near zero that difference cancels, and Taylor's series takes over.
        let near = self * square.polynomial([62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0]);
        square.select_gt(Self::splat(0.09), far, near)
    }

    /// Evaluates a polynomial whose coefficients run from the highest power down.
    #[inline(always)]
    fn polynomial<const N: usize>(self, coefficients: [f32; N]) -> Self {
        let mut value = Self::splat(coefficients[0]);
        for &coefficient in &coefficients[1..] {
            value = value.mul_add(self, Self::splat(coefficient));
        }
        value
    }

    /// Transposes the first `LANES` vectors, in log₂ LANES perfect shuffles.
    #[inline(always)]
    fn transpose(square: &mut [Self; MAX_LANES]) {
        for _ in 0..Self::LANES.ilog2() {
            let before = *square;
            for i in 0..Self::LANES / 2 {
                (square[2 * i], square[2 * i + 1]) = before[i].zip(before[i + Self::LANES / 2]);
            }
        }
    }
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
