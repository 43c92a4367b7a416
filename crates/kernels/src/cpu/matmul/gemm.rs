//! The three stages of a GEMM, which attention shares: pack the left operand, pack the right, and multiply.
//!
//! Depth is the GEMM's k, and a line is a row of the left operand or a column of the right. The unit of depth is a
//! 32-bit word. A word holds two bf16 values where the CPU has a bf16 dot product, and otherwise one fp32 value, to
//! which bf16 is widened as it is packed.

use std::ops::Range;

use anyhow::Result;

use super::{pack, tile};
use crate::cpu::simd::{Isa, MAX_LANES, Vector, vectorised};
use crate::cpu::threads::scratch;
use crate::host::RawMatrix;
use crate::{Dtype, Tensor};

/// A multiple of every instruction set's panel width. Packed panels can be split at multiples of this.
pub(in crate::cpu) const PANEL_MULTIPLE: usize = 64;

/// A GEMM with at most this many rows, such as attention's, finds its operands in the cache.
const CACHED_ROWS: usize = 128;

#[derive(Clone, Copy)]
pub(in crate::cpu) struct Gemm {
    pub(super) isa: Isa,
    pairs: bool,
    pub(in crate::cpu) panel_width: usize,
}

/// A matrix seen as lines (the output's rows or its columns) by depth (what is summed over).
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Operand {
    pub(in crate::cpu) matrix: RawMatrix,
    /// Whether each row of the matrix is a line. If not, each column is.
    pub(in crate::cpu) depth_along_rows: bool,
}

/// `matrix = scale · sums + bias + addend`
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Output {
    pub(in crate::cpu) matrix: RawMatrix,
    pub(in crate::cpu) scale: f32,
    pub(in crate::cpu) bias: Option<RawMatrix>,
    pub(in crate::cpu) addend: Option<RawMatrix>,
}

/// A left operand with a row of words per line. An odd depth of pairs is followed by a zero.
pub(in crate::cpu) struct Left {
    pub(in crate::cpu) matrix: RawMatrix,
    _packed: Option<Tensor>,
}

/// A packed right operand. Each row is one panel, laid out [word, line], with zeros past either end.
pub(in crate::cpu) struct Panels(Tensor, Gemm);

impl Gemm {
    pub(in crate::cpu) fn new(isa: Isa, operands: Dtype) -> Self {
        let (has_bf16_dot, panel_width) =
            vectorised!(isa, V => (V::HAS_BF16_DOT, V::LANES * V::TILE_VECTORS));
        Self { isa, pairs: has_bf16_dot && operands == Dtype::Bf16, panel_width }
    }

    /// Returns the dtype in which a left operand needs no packing.
    pub(in crate::cpu) fn dtype(self) -> Dtype {
        if self.pairs { Dtype::Bf16 } else { Dtype::F32 }
    }

    fn elements_per_word(self) -> usize {
        4 / self.dtype().bytes()
    }

    pub(super) fn words(self, depth: usize) -> usize {
        depth.div_ceil(self.elements_per_word())
    }

    /// Pairs are copied without conversion, so they cannot be made of fp32 values.
    fn can_pack(self, operand: Operand) -> bool {
        !self.pairs || operand.matrix.dtype == Dtype::Bf16
    }

    /// Whether a left operand needs only widening, which `multiply_widening` does in L1 and so without memory traffic.
    pub(super) fn widens(self, operand: Operand) -> bool {
        operand.depth_along_rows && operand.matrix.dtype != self.dtype()
    }

    pub(in crate::cpu) fn pack_left(self, operand: Operand) -> Result<Left> {
        assert!(self.can_pack(operand));
        let (lines, depth) = (operand.lines(), operand.depth());
        let whole_words = depth.is_multiple_of(self.elements_per_word());
        if operand.depth_along_rows && operand.matrix.dtype == self.dtype() && whole_words {
            return Ok(Left::in_place(operand.matrix));
        }
        let packed = self.left_scratch(lines.next_multiple_of(MAX_LANES), depth)?;
        let matrix = RawMatrix::of(&packed);
        vectorised!(self.isa, V => if V::HAS_BF16_DOT && self.pairs {
            pack::rows::<V, true>(operand, matrix);
        } else {
            pack::rows::<V, false>(operand, matrix);
        });
        Ok(Left { matrix: matrix.part(0..lines, 0..depth), _packed: Some(packed) })
    }

    /// A row takes an odd number of cache lines, so that rows do not compete for the same cache sets.
    pub(in crate::cpu) fn left_scratch(self, lines: usize, depth: usize) -> Result<Tensor> {
        let words = (self.words(depth).div_ceil(MAX_LANES) | 1) * MAX_LANES;
        scratch(lines, words * self.elements_per_word(), self.dtype())
    }

    /// Allocates panels for a right operand, with unspecified contents.
    pub(in crate::cpu) fn panels(self, lines: usize, depth: usize) -> Result<Panels> {
        let lines = lines.next_multiple_of(MAX_LANES);
        let words = self.words(depth).next_multiple_of(MAX_LANES);
        Ok(Panels(scratch(lines.div_ceil(self.panel_width), words * self.panel_width, Dtype::F32)?, self))
    }

    pub(in crate::cpu) fn pack_right(self, operand: Operand) -> Result<Panels> {
        let panels = self.panels(operand.lines(), operand.depth())?;
        self.pack_into(operand, panels.view());
        Ok(panels)
    }

    /// `matrix` is a view of [`Panels`].
    pub(super) fn pack_into(self, operand: Operand, matrix: RawMatrix) {
        assert!(self.can_pack(operand));
        vectorised!(self.isa, V => if V::HAS_BF16_DOT && self.pairs {
            pack::panels::<V, true>(operand, matrix);
        } else {
            pack::panels::<V, false>(operand, matrix);
        });
    }

    /// Multiplies over `left`'s depth, for as many columns as `output` has. The sums start from the fp32 matrix
    /// `partial_sums`, which may be the output, or else from zero.
    pub(in crate::cpu) fn multiply(
        self,
        left: RawMatrix,
        panels: RawMatrix,
        partial_sums: Option<RawMatrix>,
        output: Output,
    ) {
        self.multiply_widening(left, None, panels, partial_sums, output);
    }

    /// Does the same, and takes a bf16 `left` if it is given `widened`, with room for six of its rows in fp32.
    pub(super) fn multiply_widening(
        self,
        left: RawMatrix,
        widened: Option<RawMatrix>,
        panels: RawMatrix,
        partial_sums: Option<RawMatrix>,
        output: Output,
    ) {
        assert!(widened.unwrap_or(left).dtype == self.dtype());
        let args = tile::TileArgs {
            left,
            widened,
            words: self.words(left.cols),
            panels,
            partial_sums,
            output,
            streaming: left.rows > CACHED_ROWS,
        };
        vectorised!(self.isa, V => if V::HAS_BF16_DOT && self.pairs {
            tile::multiply::<V, true>(&args);
        } else {
            tile::multiply::<V, false>(&args);
        });
    }
}

impl Left {
    pub(super) fn in_place(matrix: RawMatrix) -> Self {
        Self { matrix, _packed: None }
    }
}

impl Panels {
    pub(in crate::cpu) fn view(&self) -> RawMatrix {
        RawMatrix::of(&self.0)
    }

    /// Views the panels from `line` on, and their words from `depth` on. `line` starts a panel, and `depth` is even.
    pub(in crate::cpu) fn starting_at(&self, line: usize, depth: usize) -> RawMatrix {
        let Self(packed, gemm) = self;
        let first_word = gemm.words(depth) * gemm.panel_width;
        self.view().part(line / gemm.panel_width..packed.rows(), first_word..packed.cols())
    }
}

impl Operand {
    pub(in crate::cpu) fn rows_of(matrix: RawMatrix) -> Self {
        Self { matrix, depth_along_rows: true }
    }

    pub(in crate::cpu) fn columns_of(matrix: RawMatrix) -> Self {
        Self { matrix, depth_along_rows: false }
    }

    #[inline(always)]
    pub(super) fn lines(self) -> usize {
        if self.depth_along_rows { self.matrix.rows } else { self.matrix.cols }
    }

    #[inline(always)]
    pub(super) fn depth(self) -> usize {
        if self.depth_along_rows { self.matrix.cols } else { self.matrix.rows }
    }

    pub(super) fn part(self, lines: Range<usize>, depth: Range<usize>) -> Self {
        let matrix = if self.depth_along_rows {
            self.matrix.part(lines, depth)
        } else {
            self.matrix.part(depth, lines)
        };
        Self { matrix, ..self }
    }
}

impl Output {
    pub(in crate::cpu) fn unscaled(matrix: RawMatrix) -> Self {
        Self { matrix, scale: 1.0, bias: None, addend: None }
    }

    pub(super) fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        Self {
            matrix: self.matrix.part(rows.clone(), cols.clone()),
            scale: self.scale,
            bias: self.bias.map(|bias| bias.with_cols(cols.clone())),
            addend: self.addend.map(|addend| addend.part(rows, cols)),
        }
    }
}
