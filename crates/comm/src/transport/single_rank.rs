//! A group of one, on any device.

use std::rc::Rc;

use anyhow::Result;
use kernels::{Backend, Dtype, Gradient, Tensor};

use crate::{Collectives, Pending};

pub struct SingleRank(pub Rc<dyn Backend>);

impl Collectives for SingleRank {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn allocate_shard(&self, len: usize, dtype: Dtype) -> Result<Tensor> {
        self.0.allocate(1, len, dtype)
    }

    fn all_gather(&self, shard: &Tensor) -> Result<Pending<'_, Tensor>> {
        Ok(Pending::ready(shard.clone()))
    }

    fn allocate_unsharded_grad(&self, len: usize) -> Result<Tensor> {
        self.0.allocate(1, len, Dtype::F32)
    }

    fn reduce_scatter(&self, unreduced: Tensor, shard: Gradient) -> Result<Pending<'_, ()>> {
        self.0.add_to_gradient(&unreduced, &shard)?;
        Ok(Pending::ready(()))
    }

    fn all_reduce(&self, _tensor: &Tensor) -> Result<Pending<'_, ()>> {
        Ok(Pending::ready(()))
    }

    fn all_gather_u64(&self, values: &[u64]) -> Result<Vec<Vec<u64>>> {
        Ok(vec![values.to_vec()])
    }
}
