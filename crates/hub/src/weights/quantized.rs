//! FP8 and MXFP4 checkpoints. Each weight and its scales become one tensor, which is decoded as it is read.

use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex};

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype as ElementType;
use serde_json::Value;

use super::file_tensor::FileTensor;
use super::{Tensor, split_over_tensors};

/// An MXFP4 block has this many elements, two to a byte, and one scale.
const MXFP4_BLOCK: usize = 32;
const E2M1: [f32; 16] = [0., 0.5, 1., 1.5, 2., 3., 4., 6., -0., -0.5, -1., -1.5, -2., -3., -4., -6.];
/// The value of each FP8 code.
static E4M3: LazyLock<[f32; 256]> = LazyLock::new(|| std::array::from_fn(|byte| e4m3(byte as u8)));
/// The value of each MXFP4 code, by the byte of its scale.
static SCALED_E2M1: LazyLock<[[f32; 16]; 256]> = LazyLock::new(|| {
    std::array::from_fn(|scale| E2M1.map(|value| (f64::from(value) * power_of_two(scale as u8)) as f32))
});

/// Replaces the quantised tensors among `stored` by decoded ones, as the model's `quantization_config` says.
pub(super) fn decode(
    mut stored: BTreeMap<String, FileTensor>,
    config: &Value,
) -> Result<BTreeMap<String, Tensor>> {
    let (suffix, mut tensors) = (scales_suffix(config), BTreeMap::new());
    let names: Vec<String> =
        stored.keys().filter_map(|name| Some(name.strip_suffix(suffix?)?.to_owned())).collect();
    for name in names {
        let mut take = |end: &str| {
            stored
                .remove(&format!("{name}{end}"))
                .with_context(|| format!("it has scales, but no `{name}{end}`"))
        };
        let decoded = match suffix {
            Some(FP8_SCALES) => {
                take("").and_then(|values| Fp8::new(values, take(FP8_SCALES)?, config)).map(Tensor::Fp8)
            }
            _ => {
                take("_blocks").and_then(|blocks| Mxfp4::new(blocks, take(MXFP4_SCALES)?)).map(Tensor::Mxfp4)
            }
        };
        let decoded = decoded.with_context(|| format!("cannot decode `{name}`"))?;
        tensors.insert(name, decoded);
    }
    // Only FP8 kernels read the scales of their inputs.
    stored.retain(|name, _| !(suffix == Some(FP8_SCALES) && name.ends_with("activation_scale")));
    for (name, tensor) in stored {
        ensure!(!tensors.contains_key(&name), "`{name}` is stored both quantised and not");
        tensors.insert(name, Tensor::InFile(tensor));
    }
    Ok(tensors)
}

const FP8_SCALES: &str = "_scale_inv";
const MXFP4_SCALES: &str = "_scales";

fn scales_suffix(config: &Value) -> Option<&'static str> {
    match config["quant_method"].as_str()? {
        "fp8" => Some(FP8_SCALES),
        "mxfp4" => Some(MXFP4_SCALES),
        _ => None,
    }
}

/// Returns 2^(byte - 127), which is how both formats may store a scale.
fn power_of_two(byte: u8) -> f64 {
    2.0_f64.powi(i32::from(byte) - 127)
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

/// One or more matrices of 8-bit floats, with a scale for each block of each.
#[derive(Debug)]
pub(super) struct Fp8 {
    values: FileTensor,
    scales: FileTensor,
    /// The rows and the columns of a matrix, and of a block.
    matrix: [usize; 2],
    block: [usize; 2],
}

impl Fp8 {
    fn new(values: FileTensor, scales: FileTensor, config: &Value) -> Result<Self> {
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

    pub(super) fn shape(&self) -> &[usize] {
        self.values.shape()
    }

    pub(super) fn read(&self, first: usize, out: &mut [f32]) -> Result<()> {
        let ([rows, cols], [block_rows, block_cols]) = (self.matrix, self.block);
        let table = &*E4M3;
        let mut bytes = vec![0; out.len()];
        self.values.read_bytes(first, &mut bytes)?;
        let (mut scales, mut scales_row, mut done) = (vec![0.0; cols.div_ceil(block_cols)], None, 0);
        while done < out.len() {
            let (row, col) = ((first + done) / cols, (first + done) % cols);
            let grid_row = row / rows * rows.div_ceil(block_rows) + row % rows / block_rows;
            if scales_row.replace(grid_row) != Some(grid_row) {
                self.read_scales(grid_row * scales.len(), &mut scales)?;
            }
            let end = out.len().min(done + (block_cols - col % block_cols).min(cols - col));
            let scale = scales[col / block_cols];
            out[done..end]
                .iter_mut()
                .zip(&bytes[done..])
                .for_each(|(value, &byte)| *value = table[usize::from(byte)] * scale);
            done = end;
        }
        Ok(())
    }

    fn read_scales(&self, first: usize, out: &mut [f32]) -> Result<()> {
        if !matches!(self.scales.element_type(), ElementType::U8 | ElementType::F8_E8M0) {
            return self.scales.read_floats(first, out);
        }
        let mut bytes = vec![0; out.len()];
        self.scales.read_bytes(first, &mut bytes)?;
        out.iter_mut().zip(bytes).for_each(|(scale, byte)| *scale = power_of_two(byte) as f32);
        Ok(())
    }
}

/// Stacked matrices of 4-bit floats. Each is stored transposed, with its blocks along the stored rows.
#[derive(Debug)]
pub(super) struct Mxfp4 {
    /// [experts, rows, cols], as decoded.
    shape: [usize; 3],
    blocks: FileTensor,
    scales: FileTensor,
}

/// One expert's stored bytes. A decoded row takes an element of each stored one, so it cannot be read by itself.
#[derive(Debug, Default)]
pub(super) struct LastExpert {
    /// Where its tensor lies, and its index there.
    key: Option<((usize, u64), usize)>,
    blocks: Vec<u8>,
    scales: Vec<u8>,
    /// The index of the strip of `MXFP4_BLOCK` rows that `decoded` holds.
    strip: Option<usize>,
    decoded: Vec<f32>,
}

impl LastExpert {
    /// Decodes one of the expert's `strips`. Each column of a strip is one stored block.
    fn decode(&mut self, strip: usize, strips: usize) {
        if self.strip.replace(strip) == Some(strip) {
            return;
        }
        let cols = self.scales.len() / strips;
        self.decoded.resize(MXFP4_BLOCK * cols, 0.0);
        let (blocks, _) = self.blocks.as_chunks::<{ MXFP4_BLOCK / 2 }>();
        for col in 0..cols {
            let values = &SCALED_E2M1[usize::from(self.scales[col * strips + strip])];
            for (pair, &byte) in blocks[col * strips + strip].iter().enumerate() {
                self.decoded[2 * pair * cols + col] = values[usize::from(byte & 15)];
                self.decoded[(2 * pair + 1) * cols + col] = values[usize::from(byte >> 4)];
            }
        }
    }
}

impl Mxfp4 {
    fn new(blocks: FileTensor, scales: FileTensor) -> Result<Self> {
        let is_bytes = [&blocks, &scales].iter().all(|tensor| tensor.element_type() == ElementType::U8);
        match *scales.shape() {
            [experts @ (1..), cols @ (1..), groups @ (1..)]
                if is_bytes && blocks.shape() == [experts, cols, groups, MXFP4_BLOCK / 2] =>
            {
                Ok(Self { shape: [experts, groups * MXFP4_BLOCK, cols], blocks, scales })
            }
            _ => bail!(
                "its blocks are {:?} and its scales {:?}, which is not MXFP4",
                blocks.shape(),
                scales.shape()
            ),
        }
    }

    pub(super) fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// `last` keeps the expert that was read last, since the next read is likely to go on with it.
    pub(super) fn read(&self, last: &Mutex<LastExpert>, first: usize, out: &mut [f32]) -> Result<()> {
        let [_, rows, cols] = self.shape;
        let mut last = last.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        for (strip, start, range) in split_over_tensors(MXFP4_BLOCK * cols, first, out.len()) {
            let strips = rows / MXFP4_BLOCK;
            self.fetch(strip / strips, &mut last)?;
            last.decode(strip % strips, strips);
            let len = range.len();
            out[range].copy_from_slice(&last.decoded[start..start + len]);
        }
        Ok(())
    }

    fn fetch(&self, expert: usize, last: &mut LastExpert) -> Result<()> {
        let (key, len) = ((self.blocks.place(), expert), self.shape[1] * self.shape[2]);
        if last.key.take() != Some(key) {
            last.strip = None;
            last.blocks.resize(len / 2, 0);
            last.scales.resize(len / MXFP4_BLOCK, 0);
            self.blocks.read_bytes(expert * len / 2, &mut last.blocks)?;
            self.scales.read_bytes(expert * len / MXFP4_BLOCK, &mut last.scales)?;
        }
        last.key = Some(key);
        Ok(())
    }
}
