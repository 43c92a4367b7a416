//! FP8 weights.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use quant::{Codebook, Format, Scale, power_of_two};
use safetensors::Dtype as ElementType;
use serde_json::Value;

use super::Codes;
use crate::weights::file_tensor::FileTensor;

/// One or more matrices of 8-bit floats, with a scale for each block of each.
#[derive(Debug)]
pub(in crate::weights) struct Fp8 {
    values: FileTensor,
    scales: FileTensor,
    /// The rows and the columns of a matrix, and of a block.
    matrix: [usize; 2],
    block: [usize; 2],
}

impl Fp8 {
    pub(super) fn new(values: FileTensor, scales: FileTensor, config: &Value) -> Result<Self> {
        let (shape, of_scales) = (values.shape(), scales.shape());
        ensure!(
            values.element_type() == ElementType::F8_E4M3,
            "it is stored as {}, not as F8_E4M3",
            values.element_type()
        );
        let Some((stack, &matrix)) = shape.split_last_chunk::<2>().filter(|_| !shape.contains(&0)) else {
            bail!("it has the shape {shape:?}")
        };
        let matrices: usize = stack.iter().product();
        // With fewer dimensions, each matrix has one scale.
        let grid =
            of_scales.last_chunk().copied().filter(|_| of_scales.len() == shape.len()).unwrap_or([1, 1]);
        // Only the config tells the size of blocks that the matrix's edge cuts.
        let given = serde_json::from_value::<[usize; 2]>(config["weight_block_size"].clone()).ok();
        let even = [0, 1].map(|axis| matrix[axis] / grid[axis].max(1));
        let fits = |block: &[usize; 2]| {
            (0..2).all(|axis| block[axis] > 0 && matrix[axis].div_ceil(block[axis]) == grid[axis])
        };
        let block = given
            .into_iter()
            .chain([even])
            .find(fits)
            .filter(|_| scales.len() == matrices * grid[0] * grid[1]);
        let block = block.with_context(|| {
            format!("its scales have the shape {of_scales:?}, which does not suit {shape:?}")
        })?;
        Ok(Self { values, scales, matrix, block })
    }

    pub(in crate::weights) fn shape(&self) -> &[usize] {
        self.values.shape()
    }

    pub(in crate::weights) fn format(&self) -> Format {
        Format::for_runs(Codebook::E4m3, &[self.matrix[1], self.block[1]])
    }

    pub(in crate::weights) fn codes(&self, elements: Range<usize>) -> Result<Codes> {
        let ([rows, cols], [block_rows, block_cols]) = (self.matrix, self.block);
        let (mut scales, mut scales_row) = (vec![0.0; cols.div_ceil(block_cols)], None);
        let (mut blocks, mut done) = (Vec::new(), 0);
        while done < elements.len() {
            let (row, col) = ((elements.start + done) / cols, (elements.start + done) % cols);
            let grid_row = row / rows * rows.div_ceil(block_rows) + row % rows / block_rows;
            if scales_row.replace(grid_row) != Some(grid_row) {
                self.read_scales(grid_row * scales.len(), &mut scales)?;
            }
            done = elements.len().min(done + (block_cols - col % block_cols).min(cols - col));
            blocks.push((done, Scale::Float(scales[col / block_cols])));
        }
        Ok(Codes { codebook: Codebook::E4m3, codes: self.values.bytes(elements)?, blocks })
    }

    fn read_scales(&self, first: usize, out: &mut [f32]) -> Result<()> {
        if !matches!(self.scales.element_type(), ElementType::U8 | ElementType::F8_E8M0) {
            return self.scales.read_floats(first, out);
        }
        let bytes = self.scales.bytes(first..first + out.len())?;
        out.iter_mut().zip(bytes).for_each(|(scale, byte)| *scale = power_of_two(byte));
        Ok(())
    }
}
