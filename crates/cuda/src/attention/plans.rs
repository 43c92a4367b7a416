//! cuDNN's handle, and the attention plans that it has compiled.

use std::cell::RefCell;
use std::ops::Range;

use anyhow::{Result, anyhow};
use cudarc::cudnn::sys::cudnnHandle_t;
use kernels::{Backend, Dtype, Tensor, causal_pairs};

use super::descriptor::Target;
use super::fused::{AttentionShape, Plans};
use super::graph::{Role, ScratchRows};
use crate::api::{Cudnn, out_param};
use crate::stream::Stream;

/// One pass over some of a micro-batch's sequences.
#[derive(Clone, Copy)]
pub(crate) struct CudnnCall<'a> {
    pub(crate) shape: AttentionShape,
    pub(crate) backward: bool,
    /// The rows of each sequence's queries, and those of its keys.
    pub(crate) ranges: &'a [(Range<usize>, Range<usize>)],
    pub(crate) scratch_rows: ScratchRows,
    pub(crate) given: &'a [(Role, &'a Tensor)],
}

impl CudnnCall<'_> {
    /// Returns the FLOPs if each query sees `extra_keys` more keys than it does. The forward pass is two GEMMs and
    /// the backward pass five.
    pub(crate) fn flops(&self, extra_keys: usize) -> f64 {
        let up_to = |position| causal_pairs(position, self.shape.window);
        let pairs_of = |(queries, keys): &(Range<usize>, Range<usize>)| {
            up_to(keys.len()) - up_to(keys.len() - queries.len()) + queries.len() * extra_keys
        };
        let pairs: usize = self.ranges.iter().map(pairs_of).sum();
        let gemms = if self.backward { 5.0 } else { 2.0 };
        2.0 * gemms * (self.shape.heads * self.shape.head_dim) as f64 * pairs as f64
    }
}

pub(crate) struct CudnnAttention {
    api: &'static Cudnn,
    /// The handle is never destroyed, since that would wait for the GPU.
    handle: cudnnHandle_t,
    /// Each shape so far, with its plans or cuDNN's reason for refusing it.
    plans: RefCell<Vec<(AttentionShape, Result<Plans>)>>,
}

impl CudnnAttention {
    pub(crate) fn new(api: &'static Cudnn, stream: Stream) -> Result<Self> {
        // SAFETY: the first call writes the handle that the second is given.
        let handle = unsafe {
            let handle = out_param(|handle| api.cudnnCreate(handle))?;
            api.cudnnSetStream(handle, stream.raw.cast()).map(|()| handle)?
        };
        Ok(Self { api, handle, plans: RefCell::default() })
    }

    pub(crate) fn plan(&self, shape: AttentionShape) -> Result<()> {
        self.with_plans(shape, |_| Ok(()))
    }

    pub(crate) fn run(&self, device: &dyn Backend, call: CudnnCall) -> Result<()> {
        let allocate = |bytes: usize| device.allocate(1, bytes.div_ceil(4), Dtype::U32);
        self.with_plans(call.shape, |plans| {
            let graph = if call.backward { &plans.backward } else { &plans.forward };
            graph.run(self.handle, call.given, call.scratch_rows, allocate)
        })
    }

    fn with_plans(&self, shape: AttentionShape, work: impl FnOnce(&Plans) -> Result<()>) -> Result<()> {
        let mut plans = self.plans.borrow_mut();
        let index = plans.iter().position(|(known, _)| *known == shape).unwrap_or_else(|| {
            plans.push((shape, Plans::new(self.api, Target::Handle(self.handle), shape)));
            plans.len() - 1
        });
        work(plans[index].1.as_ref().map_err(|refusal| anyhow!("{refusal:#}"))?)
    }
}
