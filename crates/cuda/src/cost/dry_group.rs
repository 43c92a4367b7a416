//! NCCL's collectives on a dry GPU. They move nothing, but take the time and the buffers that the real ones would.

use std::rc::Rc;

use anyhow::Result;
use comm::{Collectives, Pending};
use kernels::{Backend, Dry, Dtype, Gradient, Tensor};

use super::DryGpu;
use super::card::Link;

/// Rank 0 of a group whose other ranks do not exist. Each method mirrors that of [`NcclGroup`](crate::NcclGroup).
pub struct DryGroup {
    pub gpu: Rc<DryGpu>,
    /// Shards and unsharded buffers are placed here, so that they are counted apart from activations.
    pub buffers: Rc<Dry>,
    pub size: usize,
    pub reduce_dtype: Dtype,
    pub spans_machines: bool,
}

impl DryGroup {
    /// Starts a collective in which all but this rank's part of `whole` passes the rank `passes` times.
    fn start<'a, T>(
        &'a self,
        whole: &Tensor,
        passes: usize,
        finish: impl FnOnce() -> Result<T> + 'a,
    ) -> Pending<'a, T> {
        let link = if self.spans_machines { Link::Network } else { self.gpu.card().link };
        let wait = self.gpu.start_collective(link, passes * (whole.bytes() / self.size) * (self.size - 1));
        Pending::new(move || {
            wait();
            finish()
        })
    }
}

impl Collectives for DryGroup {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        self.size
    }

    fn allocate_shard(&self, len: usize, dtype: Dtype) -> Result<Tensor> {
        self.buffers.allocate(1, len, dtype)
    }

    fn all_gather(&self, shard: &Tensor) -> Result<Pending<'_, Tensor>> {
        let gathered = self.buffers.allocate(1, self.size * shard.len(), shard.dtype())?;
        Ok(self.start(&gathered.clone(), 1, || Ok(gathered)))
    }

    fn all_gather_in_place(&self, _: &Tensor, whole: &Tensor) -> Result<Pending<'_, ()>> {
        Ok(self.start(whole, 1, || Ok(())))
    }

    fn gradient_dtype(&self) -> Dtype {
        self.reduce_dtype
    }

    fn allocate_unsharded_grad(&self, len: usize) -> Result<Tensor> {
        self.buffers.allocate(1, len, self.reduce_dtype)
    }

    fn reduce_scatter(&self, sent: Tensor, shard: Gradient) -> Result<Pending<'_, ()>> {
        let sum = sent.col_range(0..shard.tensor.len());
        Ok(self.start(&sent, 1, move || self.gpu.add_to_gradient(&sum, &shard)))
    }

    fn all_reduce(&self, gradient: &Tensor) -> Result<Pending<'_, ()>> {
        let (sum, gradient) = (self.gpu.cast(gradient, self.reduce_dtype)?, gradient.clone());
        let finish = move |sum: Tensor| {
            if sum.dtype() == gradient.dtype() { Ok(()) } else { self.gpu.copy(&sum, &gradient) }
        };
        Ok(self.start(&sum.clone(), 2, move || finish(sum)))
    }

    fn all_gather_u64(&self, values: &[u64]) -> Result<Vec<Vec<u64>>> {
        let all = self.gpu.allocate(1, 2 * self.size * (values.len() + 1), Dtype::U32)?;
        self.start(&all, 1, || self.gpu.download(&all, &mut [])).wait()?;
        Ok(vec![values.to_vec(); self.size])
    }
}
