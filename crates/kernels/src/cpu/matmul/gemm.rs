//! The three moves of a product, which attention shares: prepare the left operand, pack the right, multiply.
//!
//! The unit of depth is a 32-bit word: two bf16 values where the CPU multiplies pairs, and else one fp32 value,
//! to which bf16 is widened as it is packed.

use std::ops::Range;

use anyhow::Result;

use super::{pack, tile};
use crate::cpu::simd::{Isa, MAX_LANES, Vector, vectorised};
use crate::cpu::threads::scratch;
use crate::host::RawMatrix;
use crate::{Dtype, Tensor};

/// A multiple of every instruction set's panel width. Packed panels can be cut at multiples of this.
pub(in crate::cpu) const PANEL_MULTIPLE: usize = 64;

/// Products of no more rows than this, such as attention's, find their operands in the cache.
const CACHED_ROWS: usize = 128;

#[derive(Clone, Copy)]
pub(in crate::cpu) struct Gemm {
    isa: Isa,
    pairs: bool,
    pub(in crate::cpu) panel_width: usize,
}

/// A matrix seen as lines (the output's rows or its columns) by depth (what is summed over).
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Operand {
    pub(in crate::cpu) grid: RawMatrix,
    /// Whether each row of the grid is a line. If not, each column is.
    pub(in crate::cpu) depth_along_rows: bool,
}

/// `grid = scale · sums + bias + addend`
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Output {
    pub(in crate::cpu) grid: RawMatrix,
    pub(in crate::cpu) scale: f32,
    pub(in crate::cpu) bias: Option<RawMatrix>,
    pub(in crate::cpu) addend: Option<RawMatrix>,
}

/// A left operand with a row of words per line. An odd depth of pairs is followed by a zero.
pub(in crate::cpu) struct Left {
    pub(in crate::cpu) grid: RawMatrix,
    _packed: Option<Tensor>,
}

/// A packed right operand. Each row is one panel, laid out [word, line], with zeros past either end.
pub(in crate::cpu) struct Panels(Tensor, Gemm);

impl Gemm {
    pub(in crate::cpu) fn new(isa: Isa, operands: Dtype) -> Self {
        let (multiplies_pairs, panel_width) =
            vectorised!(isa, V => (V::MULTIPLIES_PAIRS, V::LANES * V::TILE_VECTORS));
        Self { isa, pairs: multiplies_pairs && operands == Dtype::Bf16, panel_width }
    }

    /// The dtype in which a left operand needs no packing.
    pub(in crate::cpu) fn dtype(self) -> Dtype {
        if self.pairs { Dtype::Bf16 } else { Dtype::F32 }
    }

    pub(super) fn elements_per_word(self) -> usize {
        4 / self.dtype().bytes()
    }

    pub(super) fn words(self, depth: usize) -> usize {
        depth.div_ceil(self.elements_per_word())
    }

    /// Pairs are copied as they lie, so they cannot be made of fp32 values.
    fn can_pack(self, operand: Operand) -> bool {
        !self.pairs || operand.grid.dtype == Dtype::Bf16
    }

    pub(in crate::cpu) fn left(self, operand: Operand) -> Result<Left> {
        assert!(self.can_pack(operand));
        let (lines, depth) = (operand.lines(), operand.depth());
        let whole_words = depth.is_multiple_of(self.elements_per_word());
        if operand.depth_along_rows && operand.grid.dtype == self.dtype() && whole_words {
            return Ok(Left { grid: operand.grid, _packed: None });
        }
        // An odd number of cache lines to a row, so that rows do not compete for the same cache sets.
        let stride = (self.words(depth).div_ceil(MAX_LANES) | 1) * MAX_LANES * self.elements_per_word();
        let packed = scratch(lines.next_multiple_of(MAX_LANES), stride, self.dtype())?;
        let grid = RawMatrix::of(&packed);
        vectorised!(self.isa, V => if V::MULTIPLIES_PAIRS && self.pairs {
            pack::rows::<V, true>(operand, grid);
        } else {
            pack::rows::<V, false>(operand, grid);
        });
        Ok(Left { grid: grid.part(0..lines, 0..depth), _packed: Some(packed) })
    }

    /// Room for a right operand, with unspecified contents.
    pub(in crate::cpu) fn panels(self, lines: usize, depth: usize) -> Result<Panels> {
        let (lines, words) =
            (lines.next_multiple_of(MAX_LANES), self.words(depth).next_multiple_of(MAX_LANES));
        Ok(Panels(scratch(lines.div_ceil(self.panel_width), words * self.panel_width, Dtype::F32)?, self))
    }

    pub(in crate::cpu) fn right(self, operand: Operand) -> Result<Panels> {
        assert!(self.can_pack(operand));
        let panels = self.panels(operand.lines(), operand.depth())?;
        let grid = panels.view();
        vectorised!(self.isa, V => if V::MULTIPLIES_PAIRS && self.pairs {
            pack::panels::<V, true>(operand, grid);
        } else {
            pack::panels::<V, false>(operand, grid);
        });
        Ok(panels)
    }

    /// Multiplies over `left`'s depth, for as many columns as `output` has. The sums start from the fp32 matrix
    /// `carried`, which may be the output, or else from zero.
    pub(in crate::cpu) fn multiply(
        self,
        left: RawMatrix,
        panels: RawMatrix,
        carried: Option<RawMatrix>,
        output: Output,
    ) {
        assert!(left.dtype == self.dtype());
        let args = tile::TileArgs {
            left,
            words: self.words(left.cols),
            panels,
            carried,
            output,
            streaming: left.rows > CACHED_ROWS,
        };
        vectorised!(self.isa, V => if V::MULTIPLIES_PAIRS && self.pairs {
            tile::multiply::<V, true>(&args);
        } else {
            tile::multiply::<V, false>(&args);
        });
    }
}

impl Panels {
    pub(in crate::cpu) fn view(&self) -> RawMatrix {
        RawMatrix::of(&self.0)
    }

    /// The panels from `line`, which starts one, and their words from `depth`, which is even.
    pub(in crate::cpu) fn starting_at(&self, line: usize, depth: usize) -> RawMatrix {
        let Self(packed, gemm) = self;
        let first_word = gemm.words(depth) * gemm.panel_width;
        self.view().part(line / gemm.panel_width..packed.rows(), first_word..packed.cols())
    }
}

impl Operand {
    pub(in crate::cpu) fn rows_of(grid: RawMatrix) -> Self {
        Self { grid, depth_along_rows: true }
    }

    pub(in crate::cpu) fn columns_of(grid: RawMatrix) -> Self {
        Self { grid, depth_along_rows: false }
    }

    #[inline(always)]
    pub(super) fn lines(self) -> usize {
        if self.depth_along_rows { self.grid.rows } else { self.grid.cols }
    }

    #[inline(always)]
    pub(super) fn depth(self) -> usize {
        if self.depth_along_rows { self.grid.cols } else { self.grid.rows }
    }

    pub(super) fn part(self, lines: Range<usize>, depth: Range<usize>) -> Self {
        let grid =
            if self.depth_along_rows { self.grid.part(lines, depth) } else { self.grid.part(depth, lines) };
        Self { grid, ..self }
    }
}

impl Output {
    pub(in crate::cpu) fn plain(grid: RawMatrix) -> Self {
        Self { grid, scale: 1.0, bias: None, addend: None }
    }

    pub(super) fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        Self {
            grid: self.grid.part(rows.clone(), cols.clone()),
            scale: self.scale,
            bias: self.bias.map(|bias| bias.with_cols(cols.clone())),
            addend: self.addend.map(|addend| addend.part(rows, cols)),
        }
    }
}
