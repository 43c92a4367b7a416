//! Collectives through NCCL, one process for each GPU.
//!
//! ```text
//! compute stream:        ... writes the operands ─┬─ other work ... ─┬─ uses the result ...
//! communication stream:                           └─► collective ────┘
//!                                               start            Pending::wait
//! ```
//!
//! Both arrows are events, so the host waits for neither.

use std::cell::Cell;
use std::ffi::c_int;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use comm::{Collectives, Pending};
use cudarc::nccl::sys::ncclRedOp_t::ncclSum;
use cudarc::nccl::sys::{cudaStream_t, ncclComm_t, ncclDataType_t, ncclUniqueId};
use kernels::{Backend, Dtype, Gradient, Tensor};

use crate::Gpu;
use crate::api::{self, Nccl, out_param};
use crate::memory::pointer;
use crate::stream::{Event, Stream};
use crate::watchdog::Watchdog;

#[derive(Clone, Copy)]
pub struct NcclSettings {
    /// The dtype in which gradients cross between ranks.
    pub reduce_dtype: Dtype,
    /// This rank's number in the whole job, for messages.
    pub global_rank: usize,
    /// How long one collective may take.
    pub timeout: Duration,
    /// This is called with the cause before the watchdog ends the process.
    pub on_abort: fn(&str),
}

pub struct NcclGroup {
    watchdog: Watchdog,
    gpu: Rc<Gpu>,
    nccl: &'static Nccl,
    /// The communicator. It is null once the group is destroyed, and NCCL then refuses it.
    comm: Cell<ncclComm_t>,
    rank: usize,
    size: usize,
    reduce_dtype: Dtype,
}

/// Sets the variables that NCCL reads. It must be called before any of NVIDIA's libraries is loaded.
///
/// With `shares_gpu`, which is for testing, NCCL takes each rank for a machine of its own and uses loopback.
pub fn configure_nccl(rank: usize, shares_gpu: bool) {
    // A user's own setting would make calls return before they are queued, and the events after them mean nothing.
    let mut variables = vec![("NCCL_COMM_BLOCKING", "1")];
    let host = format!("shardtune-rank-{rank}");
    if shares_gpu {
        variables.extend([("NCCL_HOSTID", &*host), ("NCCL_NET", "Socket"), ("NCCL_SOCKET_IFNAME", "lo")]);
    }
    for (name, value) in variables {
        // SAFETY: Rust's own readers take a lock, and no C library has started a thread yet.
        unsafe { std::env::set_var(name, value) };
    }
}

impl NcclGroup {
    /// Makes a group's id. One member does so and gives it to the rest, and must stay alive until all have joined.
    pub fn unique_id(gpu: &Gpu) -> Result<Vec<u8>> {
        let nccl = &api::nccl(gpu.toolkit)?.api;
        // SAFETY: the call writes the id.
        let id = unsafe { out_param(|id| nccl.ncclGetUniqueId(id)) }?;
        Ok(bytemuck::cast_slice(&id.internal).to_vec())
    }

    /// Returns once all `size` members have called it.
    pub fn join(
        gpu: Rc<Gpu>,
        id: &[u8],
        (rank, size): (usize, usize),
        settings: NcclSettings,
    ) -> Result<Self> {
        let nccl = &api::nccl(gpu.toolkit)?.api;
        let id = ncclUniqueId {
            internal: bytemuck::cast_slice(id).try_into().context("the group's id is damaged")?,
        };
        let NcclSettings { reduce_dtype, global_rank, timeout, on_abort } = settings;
        let watchdog = Watchdog::start(gpu.context, nccl, global_rank, timeout, on_abort)?;
        // SAFETY: the call writes the communicator.
        let join =
            || unsafe { out_param(|comm| nccl.ncclCommInitRank(comm, size as c_int, id, rank as c_int)) };
        let comm = watchdog.call("joining the group", join)?;
        Ok(Self { watchdog, gpu, nccl, comm: Cell::new(comm), rank, size, reduce_dtype })
    }

    /// Destroys the group after a job that went well. All members call it. After a failure the group is only dropped,
    /// since this may wait for the others.
    pub fn destroy(&self) -> Result<()> {
        self.barrier()?;
        self.watchdog.forget_finished();
        // SAFETY: no collective is left, and nothing uses the communicator again.
        self.watchdog.call("leaving the group", || unsafe { self.nccl.ncclCommDestroy(self.comm.take()) })
    }

    /// Queues a collective behind the compute stream's work so far. `tensors` are all that it touches.
    fn start(
        &self,
        name: &'static str,
        tensors: &[&Tensor],
        queue: impl FnOnce(cudaStream_t) -> Result<()>,
    ) -> Result<InFlight> {
        let (compute, stream) = (self.gpu.compute, self.gpu.communication);
        stream.wait_event(&compute.record_event()?)?;
        let done = self
            .watchdog
            .queue(name, self.comm.get(), || queue(stream.raw.cast()).and_then(|()| stream.record_event()))?;
        Ok(InFlight { compute, done: Some(done), _tensors: tensors.iter().copied().cloned().collect() })
    }

    /// `part` may be this member's own part of `whole`.
    fn gather(&self, name: &'static str, part: &Tensor, whole: &Tensor) -> Result<InFlight> {
        assert_eq!(whole.len(), self.size * part.len());
        let (sent, received, dtype) = (pointer(part), pointer(whole), nccl_dtype(part));
        // SAFETY: `whole` has room for every member's part.
        self.start(name, &[part, whole], |stream| unsafe {
            self.nccl.ncclAllGather(sent, received, part.len(), dtype, self.comm.get(), stream)
        })
    }
}

fn nccl_dtype(tensor: &Tensor) -> ncclDataType_t {
    match tensor.dtype() {
        Dtype::F32 => ncclDataType_t::ncclFloat32,
        Dtype::Bf16 => ncclDataType_t::ncclBfloat16,
        Dtype::U32 => ncclDataType_t::ncclUint32,
    }
}

/// Keeps a collective's tensors from being reused until the compute stream has waited for the collective.
struct InFlight {
    compute: Stream,
    done: Option<Arc<Event>>,
    _tensors: Vec<Tensor>,
}

impl InFlight {
    fn wait(&mut self) -> Result<()> {
        self.done.take().map_or(Ok(()), |done| self.compute.wait_event(&done))
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        _ = self.wait();
    }
}

impl Collectives for NcclGroup {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn allocate_shard(&self, len: usize, dtype: Dtype) -> Result<Tensor> {
        self.gpu.allocate(1, len, dtype)
    }

    fn all_gather(&self, shard: &Tensor) -> Result<Pending<'_, Tensor>> {
        let whole = self.gpu.allocate(1, self.size * shard.len(), shard.dtype())?;
        let pending = self.all_gather_in_place(shard, &whole)?;
        Ok(Pending::new(move || pending.wait().map(|()| whole)))
    }

    fn all_gather_in_place(&self, shard: &Tensor, whole: &Tensor) -> Result<Pending<'_, ()>> {
        let mut in_flight = self.gather("an all-gather of weights", shard, whole)?;
        Ok(Pending::new(move || in_flight.wait()))
    }

    fn gradient_dtype(&self) -> Dtype {
        self.reduce_dtype
    }

    fn allocate_unsharded_grad(&self, len: usize) -> Result<Tensor> {
        self.gpu.allocate(1, len, self.reduce_dtype)
    }

    fn reduce_scatter(&self, sent: Tensor, shard: Gradient) -> Result<Pending<'_, ()>> {
        let len = shard.tensor.len();
        assert_eq!(sent.len(), self.size * len);
        let sum = sent.col_range(self.rank * len..(self.rank + 1) * len);
        // SAFETY: NCCL works in place when the result is this member's own part of what is sent.
        let mut in_flight = self.start("a reduce-scatter of gradients", &[&sent], |stream| unsafe {
            self.nccl.ncclReduceScatter(
                pointer(&sent),
                pointer(&sum),
                len,
                nccl_dtype(&sent),
                ncclSum,
                self.comm.get(),
                stream,
            )
        })?;
        Ok(Pending::new(move || in_flight.wait().and_then(|()| self.gpu.add_to_gradient(&sum, &shard))))
    }

    fn all_reduce(&self, gradient: &Tensor) -> Result<Pending<'_, ()>> {
        let (sum, gradient) = (self.gpu.cast(gradient, self.reduce_dtype)?, gradient.clone());
        let (data, len, dtype) = (pointer(&sum), sum.len(), nccl_dtype(&sum));
        // SAFETY: NCCL works in place when both pointers are the same.
        let mut in_flight = self.start("an all-reduce of gradients", &[&sum], |stream| unsafe {
            self.nccl.ncclAllReduce(data, data, len, dtype, ncclSum, self.comm.get(), stream)
        })?;
        Ok(Pending::new(move || {
            in_flight.wait()?;
            if sum.dtype() == gradient.dtype() { Ok(()) } else { self.gpu.copy(&sum, &gradient) }
        }))
    }

    fn all_gather_u64(&self, values: &[u64]) -> Result<Vec<Vec<u64>>> {
        // One value is added, since an empty collective would wait for no rank.
        let sent = [values, &[0]].concat();
        let own = self.gpu.indices(bytemuck::cast_slice(&sent))?;
        let all = self.gpu.allocate(1, self.size * own.len(), own.dtype())?;
        self.gather("an exchange of scalars", &own, &all)?.wait()?;
        let mut received = vec![0; self.size * sent.len()];
        self.gpu.download(&all, bytemuck::cast_slice_mut(&mut received))?;
        Ok(received.chunks(sent.len()).map(|theirs| theirs[..values.len()].to_vec()).collect())
    }
}
