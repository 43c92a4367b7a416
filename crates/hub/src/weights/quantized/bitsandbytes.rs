//! The 4-bit and int8 weights that transformers saves for bitsandbytes.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use quant::{BLOCK_4BIT, Codebook, Format, NESTED_BLOCK, Scale, Scheme};
use safetensors::Dtype as ElementType;
use serde::Deserialize;

use super::{Codes, block_ends, take};
use crate::weights::file_tensor::FileTensor;

/// A real `quant_state` has some 200 bytes.
const MAX_STATE_BYTES: usize = 1 << 12;
const STATES: [(&str, Codebook); 2] =
    [(".quant_state.bitsandbytes__nf4", Codebook::Nf4), (".quant_state.bitsandbytes__fp4", Codebook::Fp4)];

#[derive(Debug)]
pub(in crate::weights) struct Bitsandbytes {
    /// The codes are always those of [out, in]. This is the shape that readers see.
    shape: [usize; 2],
    is_transposed: bool,
    codebook: Codebook,
    codes: FileTensor,
    /// Int8's block is a row.
    block_len: usize,
    absmax: FileTensor,
    nested: Option<Nested>,
}

/// With this, `absmax` holds codes.
#[derive(Debug)]
struct Nested {
    absmax: FileTensor,
    offset: f32,
    /// The file's own map, if it is not the usual one.
    map: Option<Vec<f32>>,
}

/// The JSON that a weight's `quant_state` holds as bytes.
#[derive(Deserialize)]
struct State {
    shape: [usize; 2],
    blocksize: usize,
    nested_blocksize: Option<usize>,
    nested_offset: Option<f32>,
}

/// Returns the name of the weight whose scales the tensor `name` describes, if it is such a tensor.
pub(super) fn weight_of(name: &str) -> Option<String> {
    let four_bit = STATES.iter().find_map(|(end, _)| name.strip_suffix(end)).map(str::to_owned);
    four_bit.or_else(|| Some(format!("{}.weight", name.strip_suffix(".SCB")?)))
}

fn check(tensor: &FileTensor, what: &str, len: usize, element_type: ElementType) -> Result<()> {
    let found = (tensor.len(), tensor.element_type());
    ensure!(
        found == (len, element_type),
        "its {what} are {} of {}, not {len} of {element_type}",
        found.0,
        found.1
    );
    Ok(())
}

impl Bitsandbytes {
    /// Takes the weight's tensors out of `stored`.
    pub(super) fn new(stored: &mut BTreeMap<String, FileTensor>, name: &str) -> Result<Self> {
        let state = STATES
            .iter()
            .find_map(|(end, codebook)| Some((stored.remove(&format!("{name}{end}"))?, *codebook)));
        match state {
            Some((state, codebook)) => Self::four_bit(stored, name, &state, codebook),
            None => Self::int8(stored, name),
        }
    }

    fn four_bit(
        stored: &mut BTreeMap<String, FileTensor>,
        name: &str,
        state: &FileTensor,
        codebook: Codebook,
    ) -> Result<Self> {
        let json = state.bytes(0..state.byte_len().min(MAX_STATE_BYTES))?;
        let state: State = serde_json::from_slice(&json).context("its quant_state is damaged")?;
        let State { shape, blocksize: block_len, .. } = state;
        ensure!(
            block_len.is_power_of_two() && (32..=4096).contains(&block_len),
            "its blocksize is {block_len}"
        );
        let (codes, absmax) = (take(stored, name, "")?, take(stored, name, ".absmax")?);
        // The codes may be stored as wider elements, the last of which is then padded.
        let fits = |len: &usize| {
            *len > 0 && codes.byte_len().checked_sub(len.div_ceil(2)).is_some_and(|rest| rest < 8)
        };
        let len = shape[0].checked_mul(shape[1]).filter(fits);
        let len =
            len.with_context(|| format!("its {} bytes do not suit the shape {shape:?}", codes.byte_len()))?;
        // bitsandbytes does not read this map either.
        stored.remove(&format!("{name}.quant_map"));

        let blocks = len.div_ceil(block_len);
        let nested = match (state.nested_blocksize, state.nested_offset) {
            (None, None) => None,
            (Some(NESTED_BLOCK), Some(offset)) => Some(Nested::new(stored, name, blocks, offset)?),
            _ => bail!("its nested scales are not in blocks of {NESTED_BLOCK} with an offset"),
        };
        check(&absmax, "scales", blocks, if nested.is_some() { ElementType::U8 } else { ElementType::F32 })?;
        Ok(Self { shape, is_transposed: false, codebook, codes, block_len, absmax, nested })
    }

    fn int8(stored: &mut BTreeMap<String, FileTensor>, name: &str) -> Result<Self> {
        let (codes, module) = (take(stored, name, "")?, name.strip_suffix("weight").unwrap_or(name));
        let absmax = take(stored, module, "SCB")?;
        let &[rows @ (1..), cols @ (1..)] = codes.shape() else {
            bail!("it has the shape {:?}", codes.shape())
        };
        check(&codes, "codes", rows * cols, ElementType::I8)?;
        check(&absmax, "scales", rows, ElementType::F32)?;
        if let Some(layout) = stored.remove(&format!("{module}weight_format")) {
            ensure!(
                layout.bytes(0..layout.byte_len().min(1))? == [0],
                "its codes are not in the order of rows"
            );
        }
        let (shape, codebook) = ([rows, cols], Codebook::Int8);
        Ok(Self { shape, is_transposed: false, codebook, codes, block_len: cols, absmax, nested: None })
    }

    pub(in crate::weights) fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub(in crate::weights) fn is_transposed(&self) -> bool {
        self.is_transposed
    }

    pub(in crate::weights) fn transpose(&mut self) {
        if !std::mem::replace(&mut self.is_transposed, true) {
            self.shape.reverse();
        }
    }

    pub(in crate::weights) fn format(&self) -> Format {
        let Self { codebook, block_len, .. } = *self;
        match &self.nested {
            _ if codebook == Codebook::Int8 => Scheme::Int8.format(block_len),
            Some(Nested { map: None, .. }) if block_len >= BLOCK_4BIT => {
                Scheme::FourBit { codebook, nested: true }.format(block_len)
            }
            _ => Format::with_float_scales(codebook, block_len.min(BLOCK_4BIT)),
        }
    }

    /// `elements` count along [out, in].
    pub(in crate::weights) fn codes(&self, elements: Range<usize>) -> Result<Codes> {
        let blocks = elements.start / self.block_len..elements.end.div_ceil(self.block_len);
        let scales = match &self.nested {
            Some(nested) => nested.scales(&self.absmax.bytes(blocks.clone())?, blocks)?,
            None if self.codebook == Codebook::Int8 => {
                self.absmax.floats(blocks)?.into_iter().map(Scale::of_int8).collect()
            }
            None => self.absmax.floats(blocks)?.into_iter().map(Scale::Float).collect(),
        };
        let codes = match self.codebook.bits() {
            8 => self.codes.bytes(elements.clone())?,
            _ => super::read_4bit(&self.codes, elements.clone(), |byte| [byte >> 4, byte & 15])?,
        };
        Ok(Codes {
            codebook: self.codebook,
            codes,
            blocks: block_ends(elements, self.block_len).zip(scales).collect(),
        })
    }

    /// `last` keeps a transposed matrix decoded, since each of its rows takes an element of every stored one.
    pub(in crate::weights) fn read(
        &self,
        last: &mut LastMatrix,
        first: usize,
        out: &mut [f32],
    ) -> Result<()> {
        if !self.is_transposed || out.is_empty() {
            return self.codes(first..first + out.len()).map(|codes| codes.decode(out));
        }
        let [rows, cols] = self.shape;
        if last.key.take() != Some(self.codes.place()) {
            last.decoded.resize(rows * cols, 0.0);
            self.codes(0..rows * cols)?.decode(&mut last.decoded);
        }
        last.key = Some(self.codes.place());
        for (value, element) in out.iter_mut().zip(first..) {
            *value = last.decoded[element % cols * rows + element / cols];
        }
        Ok(())
    }
}

#[derive(Debug, Default)]
pub(in crate::weights) struct LastMatrix {
    key: Option<(usize, u64)>,
    decoded: Vec<f32>,
}

impl Nested {
    fn new(
        stored: &mut BTreeMap<String, FileTensor>,
        name: &str,
        blocks: usize,
        offset: f32,
    ) -> Result<Self> {
        let (absmax, map) = (take(stored, name, ".nested_absmax")?, take(stored, name, ".nested_quant_map")?);
        check(&absmax, "nested scales", blocks.div_ceil(NESTED_BLOCK), ElementType::F32)?;
        check(&map, "nested values", 256, ElementType::F32)?;
        let map = Some(map.floats(0..256)?).filter(|map| map != Codebook::Dynamic.values());
        Ok(Self { absmax, offset, map })
    }

    /// Each of the `blocks` has one of the `codes`.
    fn scales(&self, codes: &[u8], blocks: Range<usize>) -> Result<Vec<Scale>> {
        let first = blocks.start / NESTED_BLOCK;
        let all_absmax = self.absmax.floats(first..blocks.end.div_ceil(NESTED_BLOCK))?;
        let scale = |(&code, block): (&u8, usize)| {
            let (absmax, offset) = (all_absmax[block / NESTED_BLOCK - first], self.offset);
            match &self.map {
                Some(map) => Scale::Float(map[usize::from(code)] * absmax + offset),
                None => Scale::Nested { code, absmax, offset },
            }
        };
        Ok(codes.iter().zip(blocks).map(scale).collect())
    }
}
