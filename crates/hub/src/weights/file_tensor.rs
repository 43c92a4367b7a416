//! A tensor as it lies in a file.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};
use safetensors::Dtype as ElementType;

use super::dtype::{CHUNK, Dtype};

/// Elements of a view that are this close in the file are fetched in one read.
const MAX_GAP: usize = 8;

#[derive(Debug)]
pub(super) struct FileTensor {
    pub(super) file: Arc<(PathBuf, File)>,
    pub(super) stored: StoredTensor,
}

/// Where a tensor lies. Its format's reader has checked that all of it is inside the file.
#[derive(Debug)]
pub(super) struct StoredTensor {
    pub(super) shape: Vec<usize>,
    pub(super) element_type: ElementType,
    pub(super) first_byte: u64,
    /// The strides in elements, or `None` for row-major order.
    pub(super) strides: Option<Vec<usize>>,
}

/// Callers keep each range within the tensor.
impl FileTensor {
    pub(super) fn shape(&self) -> &[usize] {
        &self.stored.shape
    }

    pub(super) fn len(&self) -> usize {
        self.shape().iter().product()
    }

    pub(super) fn byte_len(&self) -> usize {
        self.len() * self.element_type().bitsize() / 8
    }

    /// Tells it from the other tensors that are open.
    pub(super) fn place(&self) -> (usize, u64) {
        (Arc::as_ptr(&self.file).addr(), self.stored.first_byte)
    }

    pub(super) fn element_type(&self) -> ElementType {
        self.stored.element_type
    }

    pub(super) fn read_floats(&self, first: usize, out: &mut [f32]) -> Result<()> {
        let dtype = Dtype::ALL.into_iter().find(|dtype| dtype.element_type() == self.element_type());
        let dtype = dtype.with_context(|| {
            format!(
                "it is stored as {}; only float32, float16 and bfloat16 weights can be trained",
                self.element_type()
            )
        })?;
        if dtype == Dtype::F32 {
            return self.read_bytes(first * dtype.size(), bytemuck::cast_slice_mut(out));
        }
        let mut buffer = vec![0u16; out.len().min(CHUNK)];
        for (out, first) in out.chunks_mut(CHUNK).zip((first..).step_by(CHUNK)) {
            let bits = &mut buffer[..out.len()];
            self.read_bytes(first * dtype.size(), bytemuck::cast_slice_mut(bits))?;
            match dtype {
                Dtype::F16 => bits.reinterpret_cast::<f16>().convert_to_f32_slice(out),
                _ => bits.reinterpret_cast::<bf16>().convert_to_f32_slice(out),
            }
        }
        Ok(())
    }

    pub(super) fn floats(&self, elements: Range<usize>) -> Result<Vec<f32>> {
        let mut values = vec![0.0; elements.len()];
        self.read_floats(elements.start, &mut values).map(|()| values)
    }

    /// The range may cut an element, but only if the tensor is in row-major order.
    pub(super) fn bytes(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let is_whole = self.stored.strides.is_none() || self.element_type().bitsize() == 8;
        ensure!(is_whole, "its codes are stored as a strided view");
        let mut bytes = vec![0; range.len()];
        self.read_bytes(range.start, &mut bytes).map(|()| bytes)
    }

    pub(super) fn read_bytes(&self, first: usize, out: &mut [u8]) -> Result<()> {
        let (path, file) = &*self.file;
        self.stored.read_bytes(file, first, out).with_context(|| path.display().to_string())
    }
}

impl StoredTensor {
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
