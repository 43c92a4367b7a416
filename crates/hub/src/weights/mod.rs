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

use anyhow::{Context, Result, anyhow, ensure};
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
    /// `Err` holds the name of a type that cannot be trained, such as that of a mask saved beside the weights.
    dtype: Result<Dtype, String>,
    first_byte: u64,
    /// The strides in elements, or `None` for row-major order.
    strides: Option<Vec<usize>>,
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

    /// The type that most of the elements are stored in.
    pub fn stored_dtype(&self) -> Dtype {
        let elements = |dtype: &Dtype| -> usize {
            let of_type = self.tensors.values().filter(|(_, stored)| stored.dtype == Ok(*dtype));
            of_type.map(|(_, stored)| stored.len()).sum()
        };
        [Dtype::F16, Dtype::Bf16, Dtype::F32].into_iter().max_by_key(elements).unwrap_or(Dtype::F32)
    }

    /// Fails if [`Self::read`] would refuse the tensor, as it does one of integers.
    pub fn check(&self, name: &str) -> Result<()> {
        self.read(name, 0, &mut [])
    }

    /// Fills `out` with a tensor's elements from `first` on, counted in row-major order.
    pub fn read(&self, name: &str, first: usize, out: &mut [f32]) -> Result<()> {
        let (index, stored) =
            self.tensors.get(name).with_context(|| format!("the model has no tensor `{name}`"))?;
        let (path, file) = &self.files[*index];
        stored.read(file, first, out).with_context(|| format!("cannot read `{name}` from {}", path.display()))
    }
}

impl StoredTensor {
    fn len(&self) -> usize {
        self.shape.iter().product()
    }

    fn read(&self, file: &File, first: usize, out: &mut [f32]) -> Result<()> {
        let dtype = self.dtype.clone().map_err(|other| {
            anyhow!("it is stored as {other}; only float32, float16 and bfloat16 weights can be trained")
        })?;
        let (len, count) = (self.len(), out.len());
        ensure!(first <= len && count <= len - first, "it has {len} elements, not {count} from {first} on");
        let read_run = |start: usize, out: &mut [f32]| {
            read_floats(file, self.first_byte + (start * dtype.size()) as u64, dtype, out)
        };
        let Some(strides) = &self.strides else { return read_run(first, out) };

        // The tensor is a strided view, such as a transposed matrix. Nearby elements are read together and then
        // scattered.
        let place = |mut element: usize| {
            let mut place = 0;
            for (size, stride) in self.shape.iter().zip(strides).rev() {
                place += element % size * stride;
                element /= size;
            }
            place
        };
        let mut places: Vec<(usize, usize)> = (first..first + count).map(place).zip(0..).collect();
        places.sort_unstable();
        let mut run = Vec::new();
        for near in places.chunk_by(|a, b| b.0 - a.0 <= MAX_GAP) {
            let low = near[0].0;
            run.resize(near[near.len() - 1].0 - low + 1, 0.0);
            read_run(low, &mut run)?;
            near.iter().for_each(|&(place, index)| out[index] = run[place - low]);
        }
        Ok(())
    }
}

fn read_floats(file: &File, first_byte: u64, dtype: Dtype, out: &mut [f32]) -> Result<()> {
    if dtype == Dtype::F32 {
        return Ok(file.read_exact_at(bytemuck::cast_slice_mut(out), first_byte)?);
    }
    let mut buffer = vec![0u16; out.len().min(CHUNK)];
    for (out, at) in out.chunks_mut(CHUNK).zip((first_byte..).step_by(2 * CHUNK)) {
        let bits = &mut buffer[..out.len()];
        file.read_exact_at(bytemuck::cast_slice_mut(bits), at)?;
        match dtype {
            Dtype::F16 => bits.reinterpret_cast::<f16>().convert_to_f32_slice(out),
            _ => bits.reinterpret_cast::<bf16>().convert_to_f32_slice(out),
        }
    }
    Ok(())
}

const TRUNCATED: &str = "it is truncated or damaged: download or copy it again";
