//! Collectives for planning memory on a CPU. They move nothing, but allocate what a real transport would, for as long.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::Result;
use kernels::{Backend, Dry, Dtype, Gradient, Tensor};

use super::all_reduce;
use crate::{Collectives, Pending};

/// The transport whose allocations a [`DryCollectives`] repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// An all-gather copies nothing, and gradient buffers are kept for reuse. A rank counts only the pages it writes.
    SharedMemory,
    /// An all-gather and a reduce-scatter each receive into a new buffer of the unsharded size.
    Mpi,
}

/// Rank 0 of a group whose other ranks do not exist.
pub struct DryCollectives {
    device: Rc<dyn Backend>,
    size: usize,
    transport: Transport,
    /// Stands for other ranks' shared memory, which is not counted here.
    peers: Dry,
    /// In shared memory, each gradient buffer with whether it is in use.
    grad_buffers: RefCell<Vec<(Tensor, bool)>>,
    all_reduce_shard: RefCell<Option<Tensor>>,
}

impl DryCollectives {
    /// `device` should be a [`Dry`] one, since nothing fills the buffers.
    pub fn new(device: Rc<dyn Backend>, size: usize, transport: Transport) -> Self {
        Self {
            device,
            size,
            transport,
            peers: Dry::default(),
            grad_buffers: RefCell::default(),
            all_reduce_shard: RefCell::default(),
        }
    }
}

impl Collectives for DryCollectives {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        self.size
    }

    fn is_over_network(&self) -> bool {
        self.transport == Transport::Mpi
    }

    fn allocate_shard(&self, len: usize, dtype: Dtype) -> Result<Tensor> {
        self.device.allocate(1, len, dtype)
    }

    fn all_gather(&self, shard: &Tensor) -> Result<Pending<'_, Tensor>> {
        let device = if self.transport == Transport::SharedMemory { &self.peers } else { &*self.device };
        let unsharded = device.allocate(1, self.size * shard.len(), shard.dtype())?;
        Ok(Pending::ready(unsharded))
    }

    fn allocate_unsharded_grad(&self, len: usize) -> Result<Tensor> {
        if self.transport == Transport::Mpi {
            return self.device.allocate(1, len, Dtype::F32);
        }
        let mut buffers = self.grad_buffers.borrow_mut();
        let free = buffers.iter_mut().filter(|(buffer, in_use)| buffer.len() >= len && !in_use);
        if let Some((buffer, in_use)) = free.min_by_key(|(buffer, _)| buffer.len()) {
            *in_use = true;
            return Ok(buffer.col_range(0..len));
        }
        self.device.allocate(1, len, Dtype::F32).inspect(|buffer| buffers.push((buffer.clone(), true)))
    }

    fn reduce_scatter(&self, unreduced: Tensor, _shard: Gradient) -> Result<Pending<'_, ()>> {
        let receives = self.transport == Transport::Mpi;
        let received = receives.then(|| self.device.allocate_like(&unreduced, Dtype::F32)).transpose()?;
        Ok(Pending::new(move || {
            drop(received);
            for (buffer, in_use) in self.grad_buffers.borrow_mut().iter_mut() {
                *in_use &= buffer.address() != unreduced.address();
            }
            Ok(())
        }))
    }

    fn all_reduce(&self, tensor: &Tensor) -> Result<Pending<'_, ()>> {
        // Later rounds need no more than the first, and running them would make planning as slow as the model is large.
        let tensor = &tensor.col_range(0..tensor.len().min(all_reduce::longest_round(self)));
        match self.transport {
            Transport::SharedMemory => {
                all_reduce::with_fixed_buffers(self, &*self.device, &self.all_reduce_shard, tensor)
                    .map(Pending::ready)
            }
            Transport::Mpi => {
                all_reduce::with_temporary_buffers(self, &*self.device, tensor).map(Pending::ready)
            }
        }
    }

    fn all_gather_u64(&self, values: &[u64]) -> Result<Vec<Vec<u64>>> {
        Ok(vec![values.to_vec(); self.size])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHARD: usize = 1024;
    const RANKS: usize = 4;
    /// The bytes of an unsharded fp32 vector.
    const UNSHARDED: usize = 4 * RANKS * SHARD;

    #[test]
    fn an_all_reduce_of_any_length_takes_the_buffers_of_one_round() {
        for transport in [Transport::SharedMemory, Transport::Mpi] {
            let [long, endless] = [1 << 24, 1 << 50].map(|len| {
                let device = Rc::new(Dry::default());
                let gradient = Dry::default().allocate(1, len, Dtype::F32).unwrap();
                DryCollectives::new(device.clone(), RANKS, transport)
                    .all_reduce(&gradient)
                    .unwrap()
                    .wait()
                    .unwrap();
                device.peak_bytes()
            });
            assert!(long > 0 && long == endless, "{transport:?}: {long} and {endless}");
        }
    }

    #[test]
    fn each_transport_holds_its_own_buffers() {
        // The bytes held for gathered bf16 weights, during a reduce-scatter, and after it.
        for (transport, expected) in [
            (Transport::SharedMemory, [0, UNSHARDED, UNSHARDED]),
            (Transport::Mpi, [UNSHARDED / 2, 2 * UNSHARDED, 0]),
        ] {
            let device = Rc::new(Dry::default());
            let group = DryCollectives::new(device.clone(), RANKS, transport);
            let weights = group.allocate_shard(SHARD, Dtype::Bf16).unwrap();
            let gradient =
                Gradient { tensor: device.allocate(1, SHARD, Dtype::F32).unwrap(), accumulate: false };
            let resident = device.bytes_in_use();
            let held = || device.bytes_in_use() - resident;

            let unsharded = group.all_gather(&weights).unwrap().wait().unwrap();
            assert_eq!((unsharded.len(), held()), (RANKS * SHARD, expected[0]), "{transport:?}");
            drop(unsharded);
            // The second round takes no more than the first.
            for _ in 0..2 {
                let unreduced = group.allocate_unsharded_grad(RANKS * SHARD).unwrap();
                let pending = group.reduce_scatter(unreduced, gradient.clone()).unwrap();
                assert_eq!(held(), expected[1], "{transport:?}");
                pending.wait().unwrap();
                assert_eq!(held(), expected[2], "{transport:?}");
            }
        }
    }
}
