//! Reads any range of any tensor in a checkpoint, without loading the rest.
//!
//! Opening reads only the headers, which give each tensor's location. After that, all formats are read in the
//! same way. A quantised tensor can be read as if it were not, or in its own codes.

pub(crate) mod crc32;
pub(crate) mod dtype;
mod file_tensor;
mod pickle;
mod quantized;
mod safetensors;
mod tensor;
mod torch;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use ::safetensors::Dtype as ElementType;
use anyhow::{Context, Result, ensure};
use file_tensor::{FileTensor, StoredTensor};
use half::bf16;
use quant::Format;
use quantized::bitsandbytes::LastMatrix;
use quantized::mxfp4::LastExpert;
use serde_json::Value;
use tensor::Tensor;

use crate::{Dtype, ModelFiles, disk};

const TRUNCATED: &str = "it is truncated or damaged: download or copy it again";

/// A checkpoint, open for reading from any number of threads.
#[derive(Debug)]
pub struct Weights {
    tensors: BTreeMap<String, Tensor>,
    metadata: HashMap<String, String>,
    last_expert: Mutex<LastExpert>,
    last_matrix: Mutex<LastMatrix>,
}

/// A stored tensor of any type, to be copied byte for byte.
#[derive(Clone, Debug)]
pub struct RawTensor {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) element_type: ElementType,
}

impl Weights {
    /// `files` must have been found with [`Need::Weights`](crate::Need::Weights).
    pub fn open(files: &ModelFiles) -> Result<Self> {
        Self::open_quantized(files.name(), files.weights(), files.quantization_config())
    }

    /// The tensors of all `paths` together. Errors call them the weights of `owner`.
    pub fn open_files(owner: &str, paths: &[PathBuf]) -> Result<Self> {
        Self::open_quantized(owner, paths, &Value::Null)
    }

    fn open_quantized(owner: &str, paths: &[PathBuf], quantization: &Value) -> Result<Self> {
        let (mut stored, mut metadata) = (BTreeMap::new(), HashMap::new());
        for path in paths {
            let file = Arc::new((path.clone(), disk::open(path)?));
            let is_safetensors = path.extension().is_some_and(|extension| extension == "safetensors");
            let tensors = if is_safetensors {
                safetensors::index(&file.1, &mut metadata)
            } else {
                torch::index(&file.1)
            };
            for (name, tensor) in tensors.with_context(|| format!("cannot read {}", path.display()))? {
                ensure!(!stored.contains_key(&name), "{owner} holds `{name}` twice");
                stored.insert(name, FileTensor { file: file.clone(), stored: tensor });
            }
        }
        ensure!(!stored.is_empty(), "the weights of {owner} hold no tensors");
        let tensors = quantized::join_with_scales(stored, quantization)
            .with_context(|| format!("in the weights of {owner}"))?;
        Ok(Self { tensors, metadata, last_expert: Mutex::default(), last_matrix: Mutex::default() })
    }

    /// Replaces the tensors `parts`, which must all have `part_shape`, by one that holds their elements end to end.
    pub fn join(
        &mut self,
        (name, shape): (&str, &[usize]),
        parts: impl Iterator<Item = String>,
        part_shape: &[usize],
    ) -> Result<()> {
        ensure!(
            !self.tensors.contains_key(name),
            "`{name}` is stored both whole and in parts; remove one of them"
        );
        let take = |part: String| {
            self.check(&part)?;
            let tensor = self.tensors.remove(&part).expect("it has just been checked");
            ensure!(
                tensor.shape() == part_shape,
                "`{part}` has the shape {:?}, not {part_shape:?}",
                tensor.shape()
            );
            Ok(tensor)
        };
        let parts: Vec<Tensor> = parts.map(take).collect::<Result<_>>()?;
        assert_eq!(parts.iter().map(Tensor::len).sum::<usize>(), shape.iter().product::<usize>());
        self.tensors.insert(name.to_owned(), Tensor::Joined { shape: shape.to_vec(), parts });
        Ok(())
    }

    /// Says that the model has this weight as [in, out]. bitsandbytes stores it as [out, in] all the same, so such a one
    /// is read transposed from now on.
    pub fn expect_fan_in_fan_out(&mut self, name: &str) {
        if let Some(Tensor::Bitsandbytes(tensor)) = self.tensors.get_mut(name) {
            tensor.transpose();
        }
    }

    /// Returns a format that holds a quantised tensor's own codes, if those lie along [out, in]. `fan_in_fan_out` says
    /// that its [shape](Self::shape) is [in, out].
    pub fn format(&self, name: &str, fan_in_fan_out: bool) -> Option<Format> {
        self.tensors.get(name)?.format(fan_in_fan_out)
    }

    /// Writes the super-blocks of `elements`, which count along [out, in] and start a super-block. `format` is the
    /// tensor's [own](Self::format), or what [`Format::starting_every`] has made of that.
    pub fn read_quantized(
        &self,
        name: &str,
        format: Format,
        elements: Range<usize>,
        stored: &mut [u8],
    ) -> Result<()> {
        self.with_tensor(name, |tensor| tensor.read_quantized(format, elements, stored))
    }

    /// Frees what was kept decoded for the next read.
    pub fn free_buffers(&self) {
        *self.last_expert.lock().unwrap_or_else(PoisonError::into_inner) = LastExpert::default();
        *self.last_matrix.lock().unwrap_or_else(PoisonError::into_inner) = LastMatrix::default();
    }

    /// The tensors' names as stored, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// An entry of a safetensors header's `__metadata__`.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.metadata.get(key).map(String::as_str)
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(self.tensors.get(name)?.shape())
    }

    /// A quantised tensor is copied decoded, in bf16. A joined one is not to be copied.
    pub fn raw_tensor(&self, name: &str) -> Option<RawTensor> {
        let tensor = self.tensors.get(name).filter(|tensor| !matches!(tensor, Tensor::Joined { .. }))?;
        Some(RawTensor {
            name: name.to_owned(),
            shape: tensor.shape().to_vec(),
            element_type: tensor.element_type(),
        })
    }

    /// The type that most elements of the tensors `names` are stored in. Quantised ones count only if all are.
    pub fn stored_dtype(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Dtype {
        let tensors: Vec<_> = names.into_iter().filter_map(|name| self.tensors.get(name.as_ref())).collect();
        let elements = |dtype: &Dtype| -> (usize, usize) {
            let of_type = tensors.iter().filter(|tensor| tensor.element_type() == dtype.element_type());
            let dense = of_type.clone().filter(|tensor| !tensor.is_quantized());
            (dense.map(|tensor| tensor.len()).sum(), of_type.map(|tensor| tensor.len()).sum())
        };
        Dtype::ALL.into_iter().max_by_key(elements).unwrap_or(Dtype::F32)
    }

    /// Fails if [`Self::read`] would refuse the tensor, as it does one of integers.
    pub fn check(&self, name: &str) -> Result<()> {
        self.read(name, 0, &mut [])
    }

    /// Fills `out` with a tensor's elements from `first` on, counted in row-major order.
    pub fn read(&self, name: &str, first: usize, out: &mut [f32]) -> Result<()> {
        self.with_tensor(name, |tensor| {
            let (len, count) = (tensor.len(), out.len());
            ensure!(
                first <= len && count <= len - first,
                "it has {len} elements, not {count} from {first} on"
            );
            self.read_floats(tensor, first, out)
        })
    }

    fn read_floats(&self, tensor: &Tensor, first: usize, out: &mut [f32]) -> Result<()> {
        match tensor {
            Tensor::InFile(tensor) => tensor.read_floats(first, out),
            Tensor::Fp8(tensor) => tensor.codes(first..first + out.len()).map(|codes| codes.decode(out)),
            Tensor::Mxfp4(tensor) => {
                tensor.read(&mut self.last_expert.lock().unwrap_or_else(PoisonError::into_inner), first, out)
            }
            Tensor::Bitsandbytes(tensor) => {
                tensor.read(&mut self.last_matrix.lock().unwrap_or_else(PoisonError::into_inner), first, out)
            }
            Tensor::Joined { parts, .. } => split_over_tensors(parts[0].len(), first, out.len())
                .try_for_each(|(part, start, range)| self.read_floats(&parts[part], start, &mut out[range])),
        }
    }

    /// Fills `out` with the bytes of a [`RawTensor`] from `first` on, in row-major order. The range holds whole elements.
    pub(crate) fn read_bytes(&self, name: &str, first: usize, out: &mut [u8]) -> Result<()> {
        self.with_tensor(name, |tensor| {
            if let Tensor::InFile(tensor) = tensor {
                return tensor.read_bytes(first, out);
            }
            let (pairs, _) = out.as_chunks_mut();
            let mut values = vec![0.0; pairs.len()];
            self.read_floats(tensor, first / size_of::<bf16>(), &mut values)?;
            pairs
                .iter_mut()
                .zip(values)
                .for_each(|(bytes, value)| *bytes = bf16::from_f32(value).to_le_bytes());
            Ok(())
        })
    }

    fn with_tensor(&self, name: &str, read: impl FnOnce(&Tensor) -> Result<()>) -> Result<()> {
        let tensor = self.tensors.get(name).with_context(|| format!("the model has no tensor `{name}`"))?;
        read(tensor).with_context(|| format!("cannot read `{name}`"))
    }
}

/// Splits `count` elements from `first` on over tensors of `tensor_len` that lie end to end. It yields each tensor's
/// index, the first of those elements in it, and their range among the `count`.
pub fn split_over_tensors(
    tensor_len: usize,
    first: usize,
    count: usize,
) -> impl Iterator<Item = (usize, usize, Range<usize>)> {
    (first / tensor_len..(first + count).div_ceil(tensor_len)).map(move |tensor| {
        let (start, end) = (first.max(tensor * tensor_len), (first + count).min((tensor + 1) * tensor_len));
        (tensor, start % tensor_len, start - first..end - first)
    })
}
