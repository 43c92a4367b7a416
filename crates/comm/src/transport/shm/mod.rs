//! Collectives among the CPU ranks of one machine, over one `memfd`.
//!
//! All ranks allocate the same regions in the same order, each region with a part per rank. So the shards of a
//! unit already lie end to end, and a gather copies nothing: it only waits until all are written. In a
//! reduce-scatter each rank adds up its own part of every rank's buffer, in rank order.

mod sequence_counters;

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use kernels::{Backend, Dtype, Gradient, HostMemory, Tensor};
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};
use sequence_counters::{MAILBOX_VALUES, SequenceCounters, Ticket};

use super::all_reduce;
use crate::collectives::{CollectiveKind, sum_in_rank_order};
use crate::{Collectives, LocalRendezvous, Pending};

/// Regions start at multiples of the largest page size in use.
const REGION_ALIGNMENT: usize = 64 << 10;

pub struct SharedMemory {
    device: Rc<dyn Backend>,
    file: File,
    counters: SequenceCounters,
    next_offset: Cell<usize>,
    /// Every shard's region, each [ranks, shard length].
    shard_regions: RefCell<Vec<Tensor>>,
    /// The gradient buffers, with the one released longest ago first.
    grad_buffers: RefCell<Vec<GradBuffer>>,
    all_reduce_shard: RefCell<Option<Tensor>>,
}

/// Every rank's buffer for one reduce-scatter at a time: [ranks, length]. A shorter one may use its start.
struct GradBuffer {
    region: Tensor,
    /// The ticket to wait for before the buffer is reused, or `None` while it is in use.
    released: Option<Ticket>,
}

impl SharedMemory {
    /// Creates the file for a group of `size`. One rank does so, and hands it to the rest.
    pub fn create_file(size: usize) -> Result<File> {
        let file =
            File::from(memfd_create("shardtune", MemfdFlags::CLOEXEC).context("cannot make shared memory")?);
        file.set_len(SequenceCounters::bytes(size) as u64)?;
        Ok(file)
    }

    /// `device` works in host memory. A rank that is absent from a collective for `timeout` fails the others.
    pub fn join(
        device: Rc<dyn Backend>,
        file: File,
        (rank, size): (usize, usize),
        rendezvous: Rc<LocalRendezvous>,
        timeout: Duration,
    ) -> Result<Self> {
        Ok(Self {
            counters: SequenceCounters::open(&file, rank, size, rendezvous, timeout)?,
            device,
            file,
            next_offset: Cell::new(SequenceCounters::bytes(size)),
            shard_regions: RefCell::default(),
            grad_buffers: RefCell::default(),
            all_reduce_shard: RefCell::default(),
        })
    }

    /// Sets the members' global ranks, by which messages then name them.
    pub(crate) fn with_global_ranks(mut self, members: &[usize]) -> Self {
        self.counters.members = members.to_vec();
        self
    }

    /// Allocates a region, [ranks, len]. A rank's row exists once that rank has called this.
    fn allocate_region(&self, len: usize, dtype: Dtype) -> Result<Tensor> {
        let offset = self.next_offset.get().next_multiple_of(REGION_ALIGNMENT);
        let row_bytes = len * dtype.bytes();
        self.next_offset.set(offset + self.size() * row_bytes);
        let own_row = (offset + self.rank() * row_bytes) as u64;
        rustix::io::retry_on_intr(|| {
            fallocate(&self.file, FallocateFlags::empty(), own_row, row_bytes as u64)
        })
        .with_context(|| format!("cannot get {} MiB more of shared memory", row_bytes.div_ceil(1 << 20)))?;
        let memory = HostMemory::shared(&self.file, offset as u64, self.size() * row_bytes)?;
        Ok(Tensor::new(memory, self.size(), len, dtype))
    }

    fn own_row(&self, region: &Tensor) -> Tensor {
        region.row_range(self.rank()..self.rank() + 1)
    }
}

impl Collectives for SharedMemory {
    fn rank(&self) -> usize {
        self.counters.rank
    }

    fn size(&self) -> usize {
        self.counters.size
    }

    fn allocate_shard(&self, len: usize, dtype: Dtype) -> Result<Tensor> {
        let region = self.allocate_region(len, dtype)?;
        let shard = self.own_row(&region);
        self.shard_regions.borrow_mut().push(region);
        Ok(shard)
    }

    fn all_gather(&self, shard: &Tensor) -> Result<Pending<'_, Tensor>> {
        let regions = self.shard_regions.borrow();
        let region = regions.iter().find(|region| self.own_row(region).address() == shard.address());
        let whole = region.context("only a shard that the group allocated can be gathered")?;
        let whole = whole.reshape(1, whole.len());
        let ticket = self.counters.post(CollectiveKind::AllGather, shard.len());
        Ok(Pending::new(move || self.counters.wait(ticket).map(|()| whole)))
    }

    fn allocate_unsharded_grad(&self, len: usize) -> Result<Tensor> {
        let mut grad_buffers = self.grad_buffers.borrow_mut();
        let free =
            grad_buffers.iter_mut().filter(|buffer| buffer.region.cols() >= len && buffer.released.is_some());
        if let Some(buffer) = free.min_by_key(|buffer| buffer.region.cols()) {
            buffer.released.take().map_or(Ok(()), |ticket| self.counters.wait(ticket))?;
            return Ok(self.own_row(&buffer.region).col_range(0..len));
        }
        let region = self.allocate_region(len, Dtype::F32)?;
        let own = self.own_row(&region);
        grad_buffers.push(GradBuffer { region, released: None });
        Ok(own)
    }

    fn reduce_scatter(&self, unreduced: Tensor, shard: Gradient) -> Result<Pending<'_, ()>> {
        let ticket = self.counters.post(CollectiveKind::ReduceScatter, unreduced.len());
        Ok(Pending::new(move || {
            self.counters.wait(ticket)?;
            let mut grad_buffers = self.grad_buffers.borrow_mut();
            let index = grad_buffers
                .iter()
                .position(|buffer| self.own_row(&buffer.region).address() == unreduced.address());
            let GradBuffer { region, .. } =
                grad_buffers.remove(index.context("only a buffer that the group allocated can be reduced")?);
            let len = shard.tensor.len();
            sum_in_rank_order(
                &*self.device,
                &region.col_range(self.rank() * len..(self.rank() + 1) * len),
                &shard,
            )?;
            grad_buffers.push(GradBuffer {
                region,
                released: Some(self.counters.post(CollectiveKind::Release, unreduced.len())),
            });
            Ok(())
        }))
    }

    fn all_reduce(&self, tensor: &Tensor) -> Result<Pending<'_, ()>> {
        all_reduce::with_fixed_buffers(self, &*self.device, &self.all_reduce_shard, tensor)
            .map(Pending::ready)
    }

    fn all_gather_u64(&self, values: &[u64]) -> Result<Vec<Vec<u64>>> {
        let mut by_rank = vec![Vec::with_capacity(values.len()); self.size()];
        for start in (0..values.len().max(1)).step_by(MAILBOX_VALUES) {
            self.counters
                .all_gather_u64(&values[start..values.len().min(start + MAILBOX_VALUES)], &mut by_rank)?;
        }
        Ok(by_rank)
    }
}
