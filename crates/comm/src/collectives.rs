//! The one trait between sharding and a transport.

use std::fmt;

use anyhow::{Result, bail, ensure};
use kernels::{Backend, DropoutAdd, Dtype, Gradient, Tensor, profile};

/// A process group: ranks that exchange tensors.
///
/// Every rank of the group makes the same calls, allocations included, in the same order and with the same
/// sizes. A collective is ordered after the device work queued before it, and work queued after
/// [`Pending::wait`] sees its result. Tensors are vectors.
pub trait Collectives {
    fn rank(&self) -> usize;

    fn size(&self) -> usize;

    /// Allocates a shard that [`all_gather`](Self::all_gather) will be given. It lasts as long as the group.
    fn allocate_shard(&self, len: usize, dtype: Dtype) -> Result<Tensor>;

    /// Gathers all ranks' shards, end to end and read-only. The result may be the shards themselves, so none may change
    /// until every rank has dropped it and passed a later [`barrier`](Self::barrier) or gather of host values.
    fn all_gather(&self, shard: &Tensor) -> Result<Pending<'_, Tensor>>;

    /// Gathers the shards into `whole`, of which this rank's `shard` is already its part. Only a transport that gathers
    /// into a device's own memory can.
    fn all_gather_in_place(&self, _shard: &Tensor, _whole: &Tensor) -> Result<Pending<'_, ()>> {
        bail!("this transport cannot keep weights gathered")
    }

    /// Whether these are CPU ranks that a network joins, so that each byte of a collective is costly.
    fn is_over_network(&self) -> bool {
        false
    }

    /// Returns the dtype in which the group reduces gradients.
    fn gradient_dtype(&self) -> Dtype {
        Dtype::F32
    }

    /// Allocates a buffer of that dtype, with unspecified contents, that [`reduce_scatter`](Self::reduce_scatter) will be
    /// given. `len` is a multiple of the group's size.
    fn allocate_unsharded_grad(&self, len: usize) -> Result<Tensor>;

    /// Sums `unreduced` over the ranks, and gives each its part of the sum.
    fn reduce_scatter(&self, unreduced: Tensor, shard: Gradient) -> Result<Pending<'_, ()>>;

    /// Replaces an fp32 gradient by its sum over the ranks.
    fn all_reduce(&self, gradient: &Tensor) -> Result<Pending<'_, ()>>;

    /// Returns every rank's host `values`, by rank. The host waits for all ranks, even with no values.
    fn all_gather_u64(&self, values: &[u64]) -> Result<Vec<Vec<u64>>>;

    fn all_gather_f64(&self, values: &[f64]) -> Result<Vec<Vec<f64>>> {
        let by_rank = self.all_gather_u64(bytemuck::cast_slice(values))?;
        Ok(by_rank.into_iter().map(|bits| bits.into_iter().map(f64::from_bits).collect()).collect())
    }

    /// Returns every rank's `bytes`, by rank. Their lengths may differ.
    fn all_gather_bytes(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let lengths = self.all_gather_u64(&[bytes.len() as u64])?.concat();
        let longest = lengths.iter().copied().fold(0, u64::max) as usize;
        let mut words = vec![0; longest.div_ceil(size_of::<u64>())];
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        let by_rank = self.all_gather_u64(&words)?.into_iter().zip(lengths);
        Ok(by_rank.map(|(words, len)| bytemuck::cast_slice(&words)[..len as usize].to_vec()).collect())
    }

    /// Sums in rank order, so that all ranks get the same bits.
    fn all_reduce_f64(&self, values: &[f64]) -> Result<Vec<f64>> {
        let by_rank = self.all_gather_f64(values)?;
        Ok((0..values.len()).map(|i| by_rank.iter().map(|values| values[i]).sum()).collect())
    }

    fn barrier(&self) -> Result<()> {
        self.all_gather_u64(&[]).map(drop)
    }
}

/// A collective that has started.
#[must_use = "a collective is complete only once it has been waited for"]
pub struct Pending<'a, T>(Box<dyn FnOnce() -> Result<T> + 'a>);

impl<'a, T> Pending<'a, T> {
    pub fn new(wait: impl FnOnce() -> Result<T> + 'a) -> Self {
        Self(Box::new(wait))
    }

    /// Stands for a collective that is complete already.
    pub fn ready(result: T) -> Self
    where
        T: 'a,
    {
        Self::new(|| Ok(result))
    }

    pub fn wait(self) -> Result<T> {
        self.0()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CollectiveKind {
    AllGather,
    ReduceScatter,
    /// This rank has read its part of a reduce-scatter, and the peers may reuse their buffers.
    Release,
    AllGatherHost,
}

/// A collective's kind and length in one number, which ranks compare to find a mismatch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CollectiveTag(pub(crate) u64);

impl CollectiveTag {
    pub(crate) fn new(kind: CollectiveKind, len: usize) -> Self {
        Self(4 * len as u64 + kind as u64)
    }

    pub(crate) fn kind(self) -> CollectiveKind {
        [
            CollectiveKind::AllGather,
            CollectiveKind::ReduceScatter,
            CollectiveKind::Release,
            CollectiveKind::AllGatherHost,
        ][self.0 as usize % 4]
    }

    pub(crate) fn ensure_same(self, rank: usize, peer: usize, theirs: Self) -> Result<()> {
        ensure!(self == theirs, "rank {rank} is in {self} while rank {peer} is in {theirs}");
        Ok(())
    }
}

impl fmt::Display for CollectiveTag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.kind() {
            CollectiveKind::AllGather => "an all-gather",
            CollectiveKind::ReduceScatter => "a reduce-scatter",
            CollectiveKind::Release => "the end of a reduce-scatter",
            CollectiveKind::AllGatherHost => "an exchange",
        };
        write!(f, "{name} of {} values", self.0 / 4)
    }
}

/// Adds up `parts`, [ranks, length], in rank order.
pub(crate) fn sum_in_rank_order(device: &dyn Backend, parts: &Tensor, shard: &Gradient) -> Result<()> {
    let _span = profile::span("reducing gradients");
    let mut rows = (0..parts.rows()).map(|rank| parts.row_range(rank..rank + 1));
    let mut total = match (shard.accumulate, parts.rows()) {
        (true, _) => Some(shard.tensor.clone()),
        (false, 1) => None,
        (false, _) => rows.next(),
    };
    for row in rows {
        device.run(DropoutAdd { x: &row, dropout: None, addend: total.as_ref(), out: &shard.tensor })?;
        total = Some(shard.tensor.clone());
    }
    Ok(())
}
