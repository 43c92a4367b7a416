//! Device memory, pinned host memory, and copies between the two.
//!
//! Tensors are pieces of a few large blocks, and a piece is handed out again as soon as it is dropped. That is safe
//! for work on the compute stream. Whatever uses a tensor on another stream must keep it until the compute stream
//! has waited for that work.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::c_void;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use cudarc::driver::sys::CU_MEMHOSTALLOC_DEVICEMAP;
use kernels::{Arena, Dtype, Memory, Tensor};
use libloading::os::unix::Library;

use crate::annotated::Annotator;
use crate::api::out_param;
use crate::stream::{Context, Event, Stream};

/// The smallest block that is allocated when the reserved memory has no room.
const GROWTH_BYTES: usize = 64 << 20;
const IDLE_TIMEOUT: Duration = Duration::from_millis(5);
const STAGING_BYTES: usize = 4 << 20;
/// The host waits only when it is this many staging buffers of uploads ahead of the GPU.
const STAGING_BUFFERS: usize = 4;

pub(crate) fn pointer(tensor: &Tensor) -> *mut c_void {
    std::ptr::without_provenance_mut(tensor.address())
}

/// Memory from the driver: on the GPU, or pinned on the host, where the GPU reaches it at the same address.
struct Block {
    stream: Stream,
    address: usize,
    bytes: usize,
    pinned: bool,
}

impl Block {
    fn on_device(context: Context, stream: Stream, bytes: usize) -> Result<Self> {
        // SAFETY: the call writes the address.
        let address = unsafe { out_param(|address| stream.driver.cuMemAlloc_v2(address, bytes)) };
        let address = address.with_context(|| {
            format!(
                "the GPU has {} MiB free, and {} MiB more are needed; stop other programs that use it, or use more \
                 ranks or a lower --max_memory",
                context.free_bytes().unwrap_or(0) >> 20,
                bytes.div_ceil(1 << 20)
            )
        })?;
        Ok(Self { stream, address: address as usize, bytes, pinned: false })
    }

    fn pinned(stream: Stream, bytes: usize) -> Result<Self> {
        // SAFETY: the call writes the address.
        let address =
            unsafe { out_param(|to| stream.driver.cuMemHostAlloc(to, bytes, CU_MEMHOSTALLOC_DEVICEMAP)) };
        let address = address.with_context(|| format!("cannot pin {} MiB of host memory", bytes >> 20))?;
        Ok(Self { stream, address: address.expose_provenance(), bytes, pinned: true })
    }

    /// Even on an idle stream, an event takes some microseconds to complete.
    fn is_stream_idle(&self) -> Result<bool> {
        let (end, started) = (self.stream.record_event()?, Instant::now());
        while !end.is_complete()? {
            if started.elapsed() > IDLE_TIMEOUT {
                return Ok(false);
            }
            std::thread::yield_now();
        }
        Ok(true)
    }

    fn host_pointer(&self, offset: usize) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address + offset)
    }
}

// SAFETY: it never claims to be host memory, since only the GPU's streams know when pinned memory may be read.
unsafe impl Memory for Block {
    fn address(&self) -> usize {
        self.address
    }

    fn bytes(&self) -> usize {
        self.bytes
    }

    fn on_host(&self) -> bool {
        false
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // After a failed collective the stream may never end, and freeing would wait for it. The process is about
        // to end then, which frees everything.
        if self.is_stream_idle().unwrap_or(false) {
            let driver = self.stream.driver;
            // SAFETY: nothing that is queued uses the block, and no tensor of it is left.
            _ = unsafe {
                match self.pinned {
                    true => driver.cuMemFreeHost(self.host_pointer(0).cast()),
                    false => driver.cuMemFree_v2(self.address as u64),
                }
            };
        }
    }
}

pub(crate) struct Allocator {
    pub(crate) arena: Arena,
    stream: Stream,
    annotator: Option<Annotator>,
    /// The staging buffers, of which the first is being filled.
    staging: RefCell<VecDeque<StagingBuffer>>,
}

/// Pinned memory in which uploads wait for their turn.
struct StagingBuffer {
    block: Block,
    used: usize,
    /// This event completes when the GPU has read the whole buffer.
    read: Option<Event>,
}

impl Allocator {
    pub(crate) fn new(context: Context, stream: Stream, driver: &Library) -> Result<Self> {
        let buffer =
            |_| Ok(StagingBuffer { block: Block::pinned(stream, STAGING_BYTES)?, used: 0, read: None });
        Ok(Self {
            arena: Arena::new(move |bytes| {
                Ok(Rc::new(Block::on_device(context, stream, bytes.max(GROWTH_BYTES))?))
            }),
            stream,
            annotator: Annotator::of(driver, stream),
            staging: RefCell::new((0..STAGING_BUFFERS).map(buffer).collect::<Result<_>>()?),
        })
    }

    pub(crate) fn allocate(&self, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
        match self.annotator {
            Some(annotator) => annotator.allocate(&self.arena, rows, cols, dtype),
            None => self.arena.allocate(rows, cols, dtype),
        }
    }

    pub(crate) fn allocate_pinned(&self, len: usize, dtype: Dtype) -> Result<Tensor> {
        let block = Block::pinned(self.stream, len * dtype.bytes())?;
        Ok(Tensor::new(Rc::new(block), 1, len, dtype))
    }

    /// A copy from pageable memory might wait for the whole stream, so the bytes go through a staging buffer.
    pub(crate) fn upload(&self, bytes: &[u8], to: &Tensor) -> Result<()> {
        assert!(to.is_contiguous() && bytes.len() == to.bytes());
        let (mut staging, stream) = (self.staging.borrow_mut(), self.stream);
        for (part, address) in bytes.chunks(STAGING_BYTES).zip((to.address() as u64..).step_by(STAGING_BYTES))
        {
            if staging[0].used + part.len() > STAGING_BYTES {
                staging[0].read = Some(stream.record_event()?);
                staging.rotate_left(1);
                staging[0].read.take().map_or(Ok(()), |read| read.wait())?;
                staging[0].used = 0;
            }
            let staged = staging[0].block.host_pointer(staging[0].used);
            staging[0].used += part.len().next_multiple_of(kernels::ALIGNMENT);
            // SAFETY: the buffer has room for the part, no queued copy reads that room, and `to` is as long as `bytes`.
            unsafe {
                staged.copy_from_nonoverlapping(part.as_ptr(), part.len());
                stream.driver.cuMemcpyAsync(address, staged.addr() as u64, part.len(), stream.raw)?;
            }
        }
        Ok(())
    }

    pub(crate) fn download(&self, from: &Tensor, bytes: &mut [u8]) -> Result<()> {
        assert!(from.is_contiguous() && bytes.len() == from.bytes());
        let (to, stream) = (bytes.as_mut_ptr().expose_provenance() as u64, self.stream);
        // SAFETY: both sides have this many bytes, and the copy has ended when the stream has.
        unsafe { stream.driver.cuMemcpyAsync(to, from.address() as u64, bytes.len(), stream.raw) }?;
        stream.synchronize()
    }

    pub(crate) fn zero(&self, out: &Tensor) -> Result<()> {
        // SAFETY: the tensor covers this many bytes.
        unsafe { self.stream.driver.cuMemsetD8Async(out.address() as u64, 0, out.bytes(), self.stream.raw) }
    }
}
