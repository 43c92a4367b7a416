//! The values that codes stand for, before their block's scale.

use std::array::from_fn;
use std::sync::LazyLock;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Codebook {
    /// QLoRA's NormalFloat: quantiles of a normal distribution.
    Nf4,
    /// bitsandbytes' 4-bit float.
    Fp4,
    /// The 4-bit float of MXFP4.
    E2m1,
    /// Two's complement.
    Int8,
    /// The FP8 of checkpoints.
    E4m3,
    /// bitsandbytes' dynamic map of [-1, 1], which has seven decades.
    Dynamic,
    /// The same for [0, 1], at twice the density.
    UnsignedDynamic,
}

/// QLoRA, appendix E (arXiv 2305.14314).
const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];
const FP4: [f32; 16] = with_sign([0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0], 12.0);
const E2M1: [f32; 16] = with_sign([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0], 1.0);
static INT8: LazyLock<[f32; 256]> = LazyLock::new(|| from_fn(|code| f32::from(code as u8 as i8)));
static E4M3: LazyLock<[f32; 256]> = LazyLock::new(|| from_fn(|code| e4m3(code as u8)));
static DYNAMIC: LazyLock<Vec<f32>> = LazyLock::new(|| dynamic_map(true));
static UNSIGNED_DYNAMIC: LazyLock<Vec<f32>> = LazyLock::new(|| dynamic_map(false));

/// bitsandbytes' CPU code rounds a value in [-1, 1] to one of this many points, and takes the code nearest to that.
const GRID_POINTS: usize = 1 << 16;
static DYNAMIC_GRID: LazyLock<Grid> = LazyLock::new(|| Grid::new(Codebook::Dynamic));
static UNSIGNED_DYNAMIC_GRID: LazyLock<Grid> = LazyLock::new(|| Grid::new(Codebook::UnsignedDynamic));

impl Codebook {
    /// They are in the order of their discriminants.
    pub const ALL: [Self; 7] =
        [Self::Nf4, Self::Fp4, Self::E2m1, Self::Int8, Self::E4m3, Self::Dynamic, Self::UnsignedDynamic];

    #[inline]
    pub const fn bits(self) -> usize {
        if matches!(self, Self::Nf4 | Self::Fp4 | Self::E2m1) { 4 } else { 8 }
    }

    /// Returns what users call weights with these codes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Nf4 => "nf4",
            Self::Fp4 => "fp4",
            Self::E2m1 => "MXFP4",
            Self::Int8 => "int8",
            Self::E4m3 => "FP8",
            Self::Dynamic | Self::UnsignedDynamic => "the dynamic map",
        }
    }

    /// Returns the value of each code.
    #[inline]
    pub fn values(self) -> &'static [f32] {
        match self {
            Self::Nf4 => &NF4,
            Self::Fp4 => &FP4,
            Self::E2m1 => &E2M1,
            Self::Int8 => &*INT8,
            Self::E4m3 => &*E4M3,
            Self::Dynamic => &DYNAMIC,
            Self::UnsignedDynamic => &UNSIGNED_DYNAMIC,
        }
    }

    /// Returns the codes from the least value to the greatest, and the midpoints between them.
    pub(crate) fn sorted(self) -> (Vec<u8>, Vec<f32>) {
        let value = |code: u8| self.values()[usize::from(code)];
        let mut codes: Vec<u8> = (0..self.values().len()).map(|code| code as u8).collect();
        // Adding zero makes the two zeros equal, so that they keep their order.
        codes.sort_by(|&a, &b| (value(a) + 0.0).total_cmp(&(value(b) + 0.0)));
        let midpoints = codes.windows(2).map(|pair| (value(pair[0]) + value(pair[1])) / 2.0).collect();
        (codes, midpoints)
    }

    pub(crate) fn grid(self) -> &'static Grid {
        match self {
            Self::Dynamic => &DYNAMIC_GRID,
            Self::UnsignedDynamic => &UNSIGNED_DYNAMIC_GRID,
            _ => panic!("{self:?} is no dynamic map"),
        }
    }
}

/// The code of each grid point, for a dynamic map. No point is zero, so no second moment is rounded to zero while its
/// first moment is not, which would make its update huge.
pub(crate) struct Grid(Box<[u8; GRID_POINTS]>);

impl Grid {
    const LAST: f32 = (GRID_POINTS - 1) as f32;

    fn new(codebook: Codebook) -> Self {
        let (_, midpoints) = codebook.sorted();
        let point = |index: usize| -1.0 + 2.0 * index as f32 / Self::LAST;
        Self(Box::new(from_fn(|index| midpoints.partition_point(|&midpoint| midpoint < point(index)) as u8)))
    }

    #[inline]
    pub(crate) fn code(&self, value: f32) -> u8 {
        // The cast saturates, which clamps the value to [-1, 1].
        self.0[usize::from(((value + 1.0) * 0.5 * Self::LAST + 0.5) as u16)]
    }
}

/// The highest of the four bits is the sign.
const fn with_sign(magnitudes: [f32; 8], divisor: f32) -> [f32; 16] {
    let (mut values, mut code) = ([0.0; 16], 0);
    while code < 8 {
        values[code] = magnitudes[code] / divisor;
        values[code + 8] = -values[code];
        code += 1;
    }
    values
}

/// Decodes a sign, four bits of exponent with a bias of 7, and three of mantissa. There is no infinity.
fn e4m3(byte: u8) -> f32 {
    let (exponent, mantissa) = (i32::from(byte >> 3 & 15), f32::from(byte & 7));
    let magnitude = match exponent {
        _ if byte & 0x7f == 0x7f => f32::NAN,
        0 => mantissa / 512.0,
        _ => (8.0 + mantissa) * 2.0_f32.powi(exponent - 10),
    };
    if byte >= 0x80 { -magnitude } else { magnitude }
}

/// Each decade is cut into twice as many even parts as the one below, and has a value in the middle of each.
fn dynamic_map(is_signed: bool) -> Vec<f32> {
    let mut values = vec![0.0, 1.0];
    for (decade, top) in [1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0_f32].into_iter().enumerate() {
        let parts = 1_usize << (decade + usize::from(!is_signed));
        let step = (1.0 - 0.1) / parts as f32;
        // `torch.linspace` counts from the nearer end, and its rounding shows in the map.
        let edge = |index: usize| match index < parts.div_ceil(2) {
            true => step.mul_add(index as f32, 0.1),
            false => step.mul_add(-((parts - index) as f32), 1.0),
        };
        for part in 0..parts {
            let value = top * ((edge(part) + edge(part + 1)) / 2.0);
            values.push(value);
            if is_signed {
                values.push(-value);
            }
        }
    }
    values.sort_by(f32::total_cmp);
    values
}
