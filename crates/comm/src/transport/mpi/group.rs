//! One group of ranks over MPI.
//!
//! MPI only moves bytes. Sums are made here, in rank order, so a job gives the same bits on one machine as on
//! several, whatever algorithm MPI picks; and replicas cannot drift apart. It sends no more than MPI's own
//! reductions would.

use std::rc::Rc;

use anyhow::{Context, Result};
use kernels::{Backend, Dtype, Gradient, Tensor};

use super::library::Transfer;
use super::{Command, Mpi};
use crate::collectives::{CollectiveKind, CollectiveTag, sum_in_rank_order};
use crate::transport::all_reduce;
use crate::{Collectives, Pending};

pub(super) struct MpiGroup {
    pub(super) mpi: Rc<Mpi>,
    pub(super) device: Rc<dyn Backend>,
    /// The group's index among this rank's groups.
    pub(super) number: usize,
    pub(super) rank: usize,
    pub(super) size: usize,
}

impl MpiGroup {
    /// Receives [ranks, part]: all that each rank sent, or in a reduce-scatter this rank's part of that.
    fn transfer(&self, tag: CollectiveTag, sent: &Tensor) -> Result<Pending<'_, Tensor>> {
        assert!(sent.on_host() && sent.is_contiguous());
        let scatters = tag.kind() == CollectiveKind::ReduceScatter;
        let part = if scatters { sent.len() / self.size } else { sent.len() };
        let received = self.device.allocate(self.size, part, sent.dtype())?;
        let u16_count = (part * sent.dtype().bytes() / 2).try_into().ok();
        let u16_count =
            u16_count.with_context(|| format!("{tag} is too large for MPI; shard over more ranks"))?;
        let transfer =
            Transfer { tag, scatters, sent: sent.address(), received: received.address(), u16_count };
        let command = Command::Transfer { group: self.number, transfer };
        let ticket = self.mpi.queue(command, vec![sent.clone(), received.clone()]);
        Ok(Pending::new(move || self.mpi.wait(ticket, tag).map(|()| received)))
    }
}

impl Collectives for MpiGroup {
    fn is_over_network(&self) -> bool {
        true
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn allocate_shard(&self, len: usize, dtype: Dtype) -> Result<Tensor> {
        self.device.allocate(1, len, dtype)
    }

    fn all_gather(&self, shard: &Tensor) -> Result<Pending<'_, Tensor>> {
        let shards = self.transfer(CollectiveTag::new(CollectiveKind::AllGather, shard.len()), shard)?;
        Ok(Pending::new(|| shards.wait().map(|shards| shards.reshape(1, shards.len()))))
    }

    fn allocate_unsharded_grad(&self, len: usize) -> Result<Tensor> {
        self.device.allocate(1, len, Dtype::F32)
    }

    fn reduce_scatter(&self, unreduced: Tensor, shard: Gradient) -> Result<Pending<'_, ()>> {
        let parts =
            self.transfer(CollectiveTag::new(CollectiveKind::ReduceScatter, unreduced.len()), &unreduced)?;
        Ok(Pending::new(move || sum_in_rank_order(&*self.device, &parts.wait()?, &shard)))
    }

    fn all_reduce(&self, tensor: &Tensor) -> Result<Pending<'_, ()>> {
        all_reduce::with_temporary_buffers(self, &*self.device, tensor).map(Pending::ready)
    }

    fn all_gather_u64(&self, values: &[u64]) -> Result<Vec<Vec<u64>>> {
        let tag = CollectiveTag::new(CollectiveKind::AllGatherHost, values.len());
        if values.is_empty() {
            let transfer = Transfer { tag, scatters: false, sent: 0, received: 0, u16_count: 0 };
            let ticket = self.mpi.queue(Command::Transfer { group: self.number, transfer }, Vec::new());
            return self.mpi.wait(ticket, tag).map(|()| vec![Vec::new(); self.size]);
        }
        let all = self.transfer(tag, &self.device.indices(bytemuck::cast_slice(values))?)?.wait()?;
        let mut received = vec![0; self.size * values.len()];
        self.device.download(&all, bytemuck::cast_slice_mut(&mut received))?;
        Ok(received.chunks(values.len()).map(Vec::from).collect())
    }
}
