//! Quantised checkpoints. Each weight and its scales become one tensor, which can be read decoded or as its codes.

pub(super) mod bitsandbytes;
pub(super) mod fp8;
pub(super) mod mxfp4;

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use bitsandbytes::Bitsandbytes;
use fp8::Fp8;
use mxfp4::Mxfp4;
use quant::{Codebook, Format, Scale};
use serde_json::Value;

use super::Tensor;
use super::file_tensor::FileTensor;

const FP8_SCALES: &str = "_scale_inv";
const MXFP4_SCALES: &str = "_scales";

/// Joins each quantised weight among `stored` with its scales, as the model's `quantization_config` says.
pub(super) fn join_with_scales(
    mut stored: BTreeMap<String, FileTensor>,
    config: &Value,
) -> Result<BTreeMap<String, Tensor>> {
    let method = config["quant_method"].as_str().unwrap_or_default();
    let weight_of = |name: &String| match method {
        "fp8" => name.strip_suffix(FP8_SCALES).map(str::to_owned),
        "mxfp4" => name.strip_suffix(MXFP4_SCALES).map(str::to_owned),
        "bitsandbytes" => bitsandbytes::weight_of(name),
        _ => None,
    };
    let mut tensors = BTreeMap::new();
    for name in Vec::from_iter(stored.keys().filter_map(weight_of)) {
        let mut join = || {
            let mut part = |end: &str| take(&mut stored, &name, end);
            match method {
                "fp8" => Fp8::new(part("")?, part(FP8_SCALES)?, config).map(Tensor::Fp8),
                "mxfp4" => Mxfp4::new(part("_blocks")?, part(MXFP4_SCALES)?).map(Tensor::Mxfp4),
                _ => Bitsandbytes::new(&mut stored, &name).map(|tensor| Tensor::Bitsandbytes(tensor.into())),
            }
        };
        let tensor = join().with_context(|| format!("cannot decode `{name}`"))?;
        tensors.insert(name, tensor);
    }
    // Only FP8 kernels read the scales of their inputs.
    stored.retain(|name, _| !(method == "fp8" && name.ends_with("activation_scale")));
    for (name, tensor) in stored {
        ensure!(!tensors.contains_key(&name), "`{name}` is stored both quantised and not");
        tensors.insert(name, Tensor::InFile(tensor));
    }
    Ok(tensors)
}

fn take(stored: &mut BTreeMap<String, FileTensor>, name: &str, end: &str) -> Result<FileTensor> {
    stored.remove(&format!("{name}{end}")).with_context(|| format!("it has scales, but no `{name}{end}`"))
}

/// Consecutive elements of a quantised tensor.
pub(super) struct Codes {
    codebook: Codebook,
    /// Each has a byte.
    codes: Vec<u8>,
    /// Where each block ends among the codes, and its scale.
    blocks: Vec<(usize, Scale)>,
}

impl Codes {
    pub(super) fn decode(&self, out: &mut [f32]) {
        let (values, mut start) = (self.codebook.values(), 0);
        for &(end, scale) in &self.blocks {
            let scale = scale.value();
            for (value, &code) in out[start..end].iter_mut().zip(&self.codes[start..end]) {
                *value = values[usize::from(code)] * scale;
            }
            start = end;
        }
    }

    /// No block of `format` may reach over two of these.
    pub(super) fn pack(&self, format: Format, stored: &mut [u8]) {
        let scale_at = |index| self.blocks[self.blocks.partition_point(|&(end, _)| end <= index)].1;
        format.pack(&self.codes, scale_at, stored);
    }
}

/// Yields where each block that `elements` reach into ends among them.
fn block_ends(elements: Range<usize>, block_len: usize) -> impl Iterator<Item = usize> {
    let blocks = elements.start / block_len..elements.end.div_ceil(block_len);
    blocks.map(move |block| elements.end.min((block + 1) * block_len) - elements.start)
}

/// Returns the codes of `elements`. `split` gives a byte's two in their order.
fn read_4bit(tensor: &FileTensor, elements: Range<usize>, split: impl Fn(u8) -> [u8; 2]) -> Result<Vec<u8>> {
    let bytes = tensor.bytes(elements.start / 2..elements.end.div_ceil(2))?;
    let pairs: Vec<[u8; 2]> = bytes.into_iter().map(split).collect();
    Ok(pairs.as_flattened()[elements.start % 2..][..elements.len()].to_vec())
}
