//! Host memory, and the raw views through which the CPU's kernels reach it.
#![expect(unsafe_code)]

use std::ops::Range;
use std::rc::Rc;

use anyhow::{Context, Result};
use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::{Arena, Dtype, Memory, Qkv, Tensor};

/// The address space of an arena's segment. Only the pages that are touched cost memory.
const SEGMENT_BYTES: usize = 2 << 30;

/// A writable memory mapping.
pub struct HostMemory(MmapRaw);

impl HostMemory {
    /// Maps zeroed private memory, on huge pages where the system grants them.
    pub fn private(bytes: usize) -> Result<Rc<dyn Memory>> {
        let map = MmapOptions::new().len(bytes).no_reserve_swap().map_anon().with_context(|| {
            format!("cannot map {} MiB of memory; raise `ulimit -v`, or use a smaller model", bytes >> 20)
        })?;
        // This is only a hint, which Linux refuses if it has no transparent huge pages.
        _ = map.advise(Advice::HugePage);
        Ok(Rc::new(Self(map.into())))
    }

    /// Maps part of a file that other processes map too. `offset` is a multiple of the page size.
    pub fn shared(file: &std::fs::File, offset: u64, bytes: usize) -> Result<Rc<dyn Memory>> {
        let map =
            MmapOptions::new().offset(offset).len(bytes).map_raw(file).context("cannot map shared memory")?;
        _ = map.advise(Advice::HugePage);
        Ok(Rc::new(Self(map)))
    }

    pub(crate) fn arena() -> Arena {
        Arena::new(|bytes| Self::private(bytes.max(SEGMENT_BYTES)))
    }
}

// SAFETY: the mapping is writable, page-aligned, and lives as long as this value.
unsafe impl Memory for HostMemory {
    fn address(&self) -> usize {
        self.0.as_mut_ptr().expose_provenance()
    }

    fn bytes(&self) -> usize {
        self.0.len()
    }

    fn on_host(&self) -> bool {
        true
    }
}

/// A matrix in host memory, without the reference count, so that threads can share it.
///
/// It lives only inside one operation, whose tensors keep its memory alive. Its accessors check bounds but not
/// aliasing, which is why the type stays in this crate. Each kernel must ensure that no row is written while another
/// thread, or another borrowed slice, uses it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RawMatrix {
    address: usize,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    pub(crate) stride: usize,
    pub(crate) dtype: Dtype,
}

impl RawMatrix {
    pub(crate) fn of(tensor: &Tensor) -> Self {
        assert!(tensor.on_host(), "{tensor:?} is not in host memory");
        let (rows, cols) = tensor.shape();
        Self { address: tensor.address(), rows, cols, stride: tensor.stride(), dtype: tensor.dtype() }
    }

    pub(crate) fn of_qkv(qkv: &Qkv) -> [Self; 3] {
        [&qkv.q, &qkv.k, &qkv.v].map(Self::of)
    }

    #[inline(always)]
    pub(crate) fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(
            rows.start <= rows.end
                && rows.end <= self.rows
                && cols.start <= cols.end
                && cols.end <= self.cols
        );
        let address = self.address + (rows.start * self.stride + cols.start) * self.dtype.bytes();
        Self { address, rows: rows.len(), cols: cols.len(), ..self }
    }

    #[inline(always)]
    pub(crate) fn with_rows(self, rows: Range<usize>) -> Self {
        self.part(rows, 0..self.cols)
    }

    #[inline(always)]
    pub(crate) fn with_cols(self, cols: Range<usize>) -> Self {
        self.part(0..self.rows, cols)
    }

    #[inline(always)]
    pub(crate) fn pointer(self, row: usize, col: usize) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address + (row * self.stride + col) * self.dtype.bytes())
    }

    #[inline(always)]
    pub(crate) fn row<'a, T: bytemuck::Pod>(self, row: usize) -> &'a [T] {
        assert!(row < self.rows && size_of::<T>() == self.dtype.bytes());
        // SAFETY: the row is in bounds and aligned for its dtype; see the type's contract for aliasing.
        unsafe { std::slice::from_raw_parts(self.pointer(row, 0).cast(), self.cols) }
    }

    #[inline(always)]
    pub(crate) fn row_mut<'a, T: bytemuck::Pod>(self, row: usize) -> &'a mut [T] {
        assert!(row < self.rows && size_of::<T>() == self.dtype.bytes());
        // SAFETY: the row is in bounds and aligned for its dtype, and by the type's contract nothing else uses it.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(row, 0).cast(), self.cols) }
    }
}

/// Returns all the bytes of a contiguous tensor, under [`RawMatrix`]'s contract.
pub(crate) fn bytes_of<'a>(tensor: &Tensor) -> &'a mut [u8] {
    assert!(tensor.is_contiguous());
    // SAFETY: a contiguous tensor covers exactly this many bytes of its memory.
    unsafe { std::slice::from_raw_parts_mut(RawMatrix::of(tensor).pointer(0, 0), tensor.bytes()) }
}
