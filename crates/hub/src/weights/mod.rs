//! Reads any range of any tensor in a checkpoint, without loading the rest.
//!
//! Opening reads only the headers, which give each tensor's location. After that, all formats are read in the
//! same way.

pub(crate) mod crc32;
pub(crate) mod dtype;
mod pickle;
mod safetensors;
mod torch;

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use ::safetensors::Dtype as ElementType;
use anyhow::{Context, Result, ensure};
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

use crate::weights::dtype::CHUNK;
use crate::{Dtype, ModelFiles, disk};

/// Elements of a view that are this close in the file are fetched in one read.
const MAX_GAP: usize = 8;

/// A checkpoint, open for reading from any number of threads.
#[derive(Debug)]
pub struct Weights {
    files: Vec<(PathBuf, File)>,
    /// Each tensor with the index of its file.
    tensors: BTreeMap<String, (usize, StoredTensor)>,
    metadata: HashMap<String, String>,
}

/// Where a tensor lies. Its format's reader has checked that all of it is inside the file.
#[derive(Debug)]
struct StoredTensor {
    shape: Vec<usize>,
    element_type: ElementType,
    first_byte: u64,
    /// The strides in elements, or `None` for row-major order.
    strides: Option<Vec<usize>>,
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
        Self::open_files(files.name(), files.weights())
    }

    /// The tensors of all `paths` together. Errors call them the weights of `owner`.
    pub fn open_files(owner: &str, paths: &[PathBuf]) -> Result<Self> {
        let mut weights = Self { files: Vec::new(), tensors: BTreeMap::new(), metadata: HashMap::new() };
        for (index, path) in paths.iter().enumerate() {
            let file = disk::open(path)?;
            let is_safetensors = path.extension().is_some_and(|extension| extension == "safetensors");
            let tensors = if is_safetensors {
                safetensors::index(&file, &mut weights.metadata)
            } else {
                torch::index(&file)
            };
            for (name, stored) in tensors.with_context(|| format!("cannot read {}", path.display()))? {
                ensure!(!weights.tensors.contains_key(&name), "{owner} holds `{name}` twice");
                weights.tensors.insert(name, (index, stored));
            }
            weights.files.push((path.clone(), file));
        }
        ensure!(!weights.tensors.is_empty(), "the weights of {owner} hold no tensors");
        Ok(weights)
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
        Some(&self.tensors.get(name)?.1.shape)
    }

    pub fn raw_tensor(&self, name: &str) -> Option<RawTensor> {
        let StoredTensor { shape, element_type, .. } = &self.tensors.get(name)?.1;
        Some(RawTensor { name: name.to_owned(), shape: shape.clone(), element_type: *element_type })
    }

    /// The type that most elements of the tensors `names` are stored in.
    pub fn stored_dtype(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Dtype {
        let tensors: Vec<_> = names.into_iter().filter_map(|name| self.tensors.get(name.as_ref())).collect();
        let elements = |dtype: &Dtype| -> usize {
            let of_type = tensors.iter().filter(|(_, stored)| stored.element_type == dtype.element_type());
            of_type.map(|(_, stored)| stored.len()).sum()
        };
        Dtype::ALL.into_iter().max_by_key(elements).unwrap_or(Dtype::F32)
    }

    /// Fails if [`Self::read`] would refuse the tensor, as it does one of integers.
    pub fn check(&self, name: &str) -> Result<()> {
        self.read(name, 0, &mut [])
    }

    /// Fills `out` with a tensor's elements from `first` on, counted in row-major order.
    pub fn read(&self, name: &str, first: usize, out: &mut [f32]) -> Result<()> {
        self.with_tensor(name, |file, stored| stored.read_floats(file, first, out))
    }

    /// Fills `out` with a tensor's bytes from `first` on, in row-major order. The range holds whole elements.
    pub(crate) fn read_bytes(&self, name: &str, first: usize, out: &mut [u8]) -> Result<()> {
        self.with_tensor(name, |file, stored| stored.read_bytes(file, first, out))
    }

    fn with_tensor(&self, name: &str, read: impl FnOnce(&File, &StoredTensor) -> Result<()>) -> Result<()> {
        let (index, stored) =
            self.tensors.get(name).with_context(|| format!("the model has no tensor `{name}`"))?;
        let (path, file) = &self.files[*index];
        read(file, stored).with_context(|| format!("cannot read `{name}` from {}", path.display()))
    }
}

impl StoredTensor {
    fn len(&self) -> usize {
        self.shape.iter().product()
    }

    fn read_floats(&self, file: &File, first: usize, out: &mut [f32]) -> Result<()> {
        let dtype = Dtype::ALL.into_iter().find(|dtype| dtype.element_type() == self.element_type);
        let dtype = dtype.with_context(|| {
            format!(
                "it is stored as {}; only float32, float16 and bfloat16 weights can be trained",
                self.element_type
            )
        })?;
        let (len, count) = (self.len(), out.len());
        ensure!(first <= len && count <= len - first, "it has {len} elements, not {count} from {first} on");
        if dtype == Dtype::F32 {
            return self.read_bytes(file, first * dtype.size(), bytemuck::cast_slice_mut(out));
        }
        let mut buffer = vec![0u16; count.min(CHUNK)];
        for (out, first) in out.chunks_mut(CHUNK).zip((first..).step_by(CHUNK)) {
            let bits = &mut buffer[..out.len()];
            self.read_bytes(file, first * dtype.size(), bytemuck::cast_slice_mut(bits))?;
            match dtype {
                Dtype::F16 => bits.reinterpret_cast::<f16>().convert_to_f32_slice(out),
                _ => bits.reinterpret_cast::<bf16>().convert_to_f32_slice(out),
            }
        }
        Ok(())
    }

    fn read_bytes(&self, file: &File, first: usize, out: &mut [u8]) -> Result<()> {
        let read_run = |start: usize, out: &mut [u8]| file.read_exact_at(out, self.first_byte + start as u64);
        let Some(strides) = &self.strides else { return Ok(read_run(first, out)?) };

        // The tensor is a strided view, such as a transposed matrix. Nearby elements are read together and then
        // scattered.
        let width = self.element_type.bitsize() / 8;
        let place = |mut element: usize| {
            let mut place = 0;
            for (size, stride) in self.shape.iter().zip(strides).rev() {
                place += element % size * stride;
                element /= size;
            }
            place
        };
        let elements = first / width..(first + out.len()) / width;
        let mut places: Vec<(usize, usize)> = elements.map(place).zip(0..).collect();
        places.sort_unstable();
        let mut run = Vec::new();
        for near in places.chunk_by(|a, b| b.0 - a.0 <= MAX_GAP) {
            let (low, high) = (near[0].0, near[near.len() - 1].0);
            run.resize((high - low + 1) * width, 0);
            read_run(low * width, &mut run)?;
            for &(place, index) in near {
                out[index * width..][..width].copy_from_slice(&run[(place - low) * width..][..width]);
            }
        }
        Ok(())
    }
}

const TRUNCATED: &str = "it is truncated or damaged: download or copy it again";
