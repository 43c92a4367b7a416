//! AVX2 and AVX-512 vectors.
//!
//! These types are named only by `vectorised!`, inside the `with_*` function that enables their instructions.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::{Add, Div, Mul, Sub};

use super::{Isa, Level, MAX_LANES, Vector};

pub(super) fn detect() -> impl Iterator<Item = Level> {
    use std::is_x86_feature_detected as has;
    let avx2 = has!("avx2") && has!("fma");
    let avx512 = avx2 && has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
    [(Level::Avx512Bf16, avx512 && has!("avx512bf16")), (Level::Avx512, avx512), (Level::Avx2, avx2)]
        .into_iter()
        .filter_map(|(level, present)| present.then_some(level))
}

macro_rules! enablers {
    ($($name:ident: $level:ident, $features:literal;)*) => {$(
        #[inline(always)]
        pub(in crate::cpu) fn $name<R>(isa: Isa, body: impl FnOnce() -> R) -> R {
            #[target_feature(enable = $features)]
            fn enabled<R>(body: impl FnOnce() -> R) -> R {
                body()
            }
            assert!(isa.0 == Level::$level);
            // SAFETY: an `Isa` exists only for a level that was detected.
            unsafe { enabled(body) }
        }
    )*};
}
enablers! {
    with_avx2: Avx2, "avx2,fma";
    with_avx512: Avx512, "avx512f,avx512bw,avx512dq,avx512vl";
    with_avx512_bf16: Avx512Bf16, "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16";
}

/// Defines methods whose whole body is intrinsics.
macro_rules! intrinsics {
    ($($($word:ident)+ ($($parameter:tt)*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        $($word)+ ($($parameter)*) -> $result {
            // SAFETY: the instructions are enabled wherever the type is used, and a pointer is the caller's promise.
            unsafe { $body }
        }
    )*};
}

macro_rules! operators {
    ($($trait:ident $method:ident: $narrow:ident $wide:ident;)*) => {$(
        impl $trait for Avx2 {
            type Output = Self;
            intrinsics! { fn $method(self, other: Self) -> Self { Self($narrow(self.0, other.0)) } }
        }
        impl<const BF16: bool> $trait for Avx512<BF16> {
            type Output = Self;
            intrinsics! { fn $method(self, other: Self) -> Self { Self($wide(self.0, other.0)) } }
        }
    )*};
}
operators! {
    Add add: _mm256_add_ps _mm512_add_ps;
    Sub sub: _mm256_sub_ps _mm512_sub_ps;
    Mul mul: _mm256_mul_ps _mm512_mul_ps;
    Div div: _mm256_div_ps _mm512_div_ps;
}

#[derive(Clone, Copy)]
pub(in crate::cpu) struct Avx512<const BF16: bool>(__m512);

impl<const BF16: bool> Vector for Avx512<BF16> {
    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;
    const HAS_BF16_DOT: bool = BF16;

    intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        unsafe fn load(from: *const f32) -> Self { Self(_mm512_loadu_ps(from)) }
        unsafe fn store(self, to: *mut f32) -> () { _mm512_storeu_ps(to, self.0) }
        unsafe fn load_bf16(from: *const u16) -> Self {
            let wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(wide)))
        }
        unsafe fn store_bf16(self, to: *mut u16) -> () {
            if BF16 {
                return to.cast::<__m256bh>().write_unaligned(_mm512_cvtneps_pbh(self.0));
            }
            let bits = _mm512_castps_si512(self.0);
            let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
            let rounded = _mm512_add_epi32(bits, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
            let nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(self.0, self.0);
            let halves = _mm512_mask_set1_epi32(_mm512_srli_epi32::<16>(rounded), nan, 0x7fc0);
            _mm256_storeu_si256(to.cast(), _mm512_cvtepi32_epi16(halves))
        }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, addend.0)) }
        fn max(self, other: Self) -> Self { Self(_mm512_max_ps(self.0, other.0)) }
        fn min(self, other: Self) -> Self { Self(_mm512_min_ps(self.0, other.0)) }
        fn sqrt(self) -> Self { Self(_mm512_sqrt_ps(self.0)) }
        fn select_gt(self, bound: Self, then: Self, otherwise: Self) -> Self {
            Self(_mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_GT_OQ>(self.0, bound.0), otherwise.0, then.0))
        }
        fn low_bits_as_exponent(self) -> Self {
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0))))
        }
        fn zip(self, other: Self) -> (Self, Self) {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            (Self(_mm512_permutex2var_ps(self.0, low, other.0)), Self(_mm512_permutex2var_ps(self.0, high, other.0)))
        }
        fn sum(self) -> f32 { _mm512_reduce_add_ps(self.0) }
        fn largest(self) -> f32 { _mm512_reduce_max_ps(self.0) }
        fn look_up(table: &[f32; 16], codes: u64) -> Self {
            let halves = _mm512_mask_set1_epi32(_mm512_set1_epi32(codes as i32), 0xff00, (codes >> 32) as i32);
            let shifts = _mm512_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28, 0, 4, 8, 12, 16, 20, 24, 28);
            Self(_mm512_permutexvar_ps(_mm512_srlv_epi32(halves, shifts), _mm512_loadu_ps(table.as_ptr())))
        }
        fn unpair(self) -> (Self, Self) {
            let bits = _mm512_castps_si512(self.0);
            let (first, second) = (_mm512_slli_epi32::<16>(bits), _mm512_and_si512(bits, _mm512_set1_epi32(!0xffff)));
            (Self(_mm512_castsi512_ps(first)), Self(_mm512_castsi512_ps(second)))
        }
        fn pair(self, second: Self) -> Self {
            let first = _mm512_castsi512_ps(_mm512_srli_epi32::<16>(_mm512_castps_si512(self.0)));
            Self(_mm512_or_ps(first, second.0))
        }
        fn round_and_pair(self, second: Self) -> Self {
            let halves = transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(second.0, self.0));
            // Lane i takes halves i and 16 + i.
            let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            let order = _mm512_add_epi32(_mm512_mullo_epi32(lanes, _mm512_set1_epi32(0x1_0001)), _mm512_set1_epi32(16 << 16));
            Self(_mm512_castsi512_ps(_mm512_permutexvar_epi16(order, halves)))
        }
        fn dot_pairs(self, a: Self, b: Self) -> Self {
            Self(_mm512_dpbf16_ps(self.0, transmute::<__m512, __m512bh>(a.0), transmute::<__m512, __m512bh>(b.0)))
        }
    }
}

#[derive(Clone, Copy)]
pub(in crate::cpu) struct Avx2(__m256);

impl Vector for Avx2 {
    const LANES: usize = 8;
    const TILE_VECTORS: usize = 2;

    intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm256_set1_ps(value)) }
        unsafe fn load(from: *const f32) -> Self { Self(_mm256_loadu_ps(from)) }
        unsafe fn store(self, to: *mut f32) -> () { _mm256_storeu_ps(to, self.0) }
        unsafe fn load_bf16(from: *const u16) -> Self {
            let wide = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
            Self(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(wide)))
        }
        unsafe fn store_bf16(self, to: *mut u16) -> () {
            let bits = _mm256_castps_si256(self.0);
            let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            let rounded = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
            let nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(self.0, self.0));
            let halves = _mm256_blendv_epi8(_mm256_srli_epi32::<16>(rounded), _mm256_set1_epi32(0x7fc0), nan);
            let packed = _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves));
            _mm_storeu_si128(to.cast(), packed)
        }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm256_fmadd_ps(self.0, factor.0, addend.0)) }
        fn max(self, other: Self) -> Self { Self(_mm256_max_ps(self.0, other.0)) }
        fn min(self, other: Self) -> Self { Self(_mm256_min_ps(self.0, other.0)) }
        fn sqrt(self) -> Self { Self(_mm256_sqrt_ps(self.0)) }
        fn select_gt(self, bound: Self, then: Self, otherwise: Self) -> Self {
            Self(_mm256_blendv_ps(otherwise.0, then.0, _mm256_cmp_ps::<_CMP_GT_OQ>(self.0, bound.0)))
        }
        fn low_bits_as_exponent(self) -> Self {
            Self(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0))))
        }
        fn zip(self, other: Self) -> (Self, Self) {
            let (low, high) = (_mm256_unpacklo_ps(self.0, other.0), _mm256_unpackhi_ps(self.0, other.0));
            (Self(_mm256_permute2f128_ps::<0x20>(low, high)), Self(_mm256_permute2f128_ps::<0x31>(low, high)))
        }
        fn unpair(self) -> (Self, Self) {
            let bits = _mm256_castps_si256(self.0);
            let (first, second) = (_mm256_slli_epi32::<16>(bits), _mm256_and_si256(bits, _mm256_set1_epi32(!0xffff)));
            (Self(_mm256_castsi256_ps(first)), Self(_mm256_castsi256_ps(second)))
        }
        fn transpose(square: &mut [Self; MAX_LANES]) -> () {
            // `zip` crosses the halves of a vector each time. This does so once, and then zips twice within them.
            let before = *square;
            for i in 0..4 {
                square[i] = Self(_mm256_permute2f128_ps::<0x20>(before[i].0, before[i + 4].0));
                square[i + 4] = Self(_mm256_permute2f128_ps::<0x31>(before[i].0, before[i + 4].0));
            }
            for _ in 0..2 {
                let before = *square;
                for (to, from) in [(0, 0), (2, 1), (4, 4), (6, 5)] {
                    square[to] = Self(_mm256_unpacklo_ps(before[from].0, before[from + 2].0));
                    square[to + 1] = Self(_mm256_unpackhi_ps(before[from].0, before[from + 2].0));
                }
            }
        }
        fn sum(self) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn largest(self) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
        fn look_up(table: &[f32; 16], codes: u64) -> Self {
            let codes = _mm256_srlv_epi32(_mm256_set1_epi32(codes as i32), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
            // A permutation reads three bits, and the fourth chooses between two of them.
            let low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table.as_ptr()), codes);
            let high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table[8..].as_ptr()), codes);
            Self(_mm256_blendv_ps(low, high, _mm256_castsi256_ps(_mm256_slli_epi32::<28>(codes))))
        }
    }
}
