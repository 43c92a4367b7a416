//! Tells the simulator's driver which bytes belong to a live tensor, in stream order, so that it can check every
//! access against tensors and not just against blocks. With a real driver, none of this is used.

use std::rc::Rc;

use anyhow::Result;
use cudarc::driver::sys::CUstream;
use kernels::{Arena, Dtype, Memory, Tensor};
use libloading::os::unix::Library;

use crate::stream::Stream;

type Annotate = unsafe extern "C" fn(address: usize, bytes: usize, live: bool, stream: CUstream);

#[derive(Clone, Copy)]
pub(crate) struct Annotator {
    annotate: Annotate,
    stream: Stream,
}

impl Annotator {
    pub(crate) fn of(driver: &Library, stream: Stream) -> Option<Self> {
        // SAFETY: where it exists, it has this type.
        let annotate = *unsafe { driver.get::<Annotate>("simulatorAnnotate") }.ok()?;
        Some(Self { annotate, stream })
    }

    pub(crate) fn allocate(self, arena: &Arena, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
        // One extra element keeps dead bytes between any two tensors.
        let tensor = arena.allocate(1, rows * cols + 1, dtype)?;
        let memory = Annotated { tensor, bytes: rows * cols * dtype.bytes(), annotator: self };
        memory.set_live(true);
        Ok(Tensor::new(Rc::new(memory), rows, cols, dtype))
    }
}

struct Annotated {
    tensor: Tensor,
    bytes: usize,
    annotator: Annotator,
}

impl Annotated {
    fn set_live(&self, live: bool) {
        // SAFETY: the range lies within a block of this driver.
        unsafe {
            (self.annotator.annotate)(self.tensor.address(), self.bytes, live, self.annotator.stream.raw)
        }
    }
}

// SAFETY: it is not host memory.
unsafe impl Memory for Annotated {
    fn address(&self) -> usize {
        self.tensor.address()
    }

    fn bytes(&self) -> usize {
        self.bytes
    }

    fn on_host(&self) -> bool {
        false
    }
}

impl Drop for Annotated {
    fn drop(&mut self) {
        self.set_live(false);
    }
}
