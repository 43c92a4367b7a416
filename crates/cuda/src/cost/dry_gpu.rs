//! A GPU that places tensors and counts work, but has no memory and computes nothing.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;

use anyhow::Result;
use kernels::{Backend, Dry, Dtype, Op, Tensor};

use super::card::Link;
use super::rates::{EXTRA_KEYS, HOST_BYTES_PER_SECOND, HOST_WAIT_SECONDS, LAUNCH_SECONDS};
use super::{Card, Cost};
use crate::attention::{AttentionShape, CudnnCall, ExpectedSequences, MAX_PADDED_POSITIONS};
use crate::cublas::Gemm;
use crate::launch::{Argument, Grid, Kernel, Work};
use crate::queue::{Architecture, Queue};
use crate::{GpuSettings, ops};

/// The oldest cuDNN that takes packed rows on every architecture.
const CUDNN_VERSION: usize = 91801;
/// A long row has thousands of attention tiles in each layer, and a plan walks hundreds of steps.
const MAX_SAMPLES: usize = 32;

pub struct DryGpu {
    card: Card,
    settings: GpuSettings,
    expected_sequences: Option<ExpectedSequences>,
    memory: Rc<Dry>,
    cost: RefCell<Cost>,
    kernels: RefCell<BTreeSet<Kernel>>,
    /// How often the work that is queued now counts.
    repeats: Cell<usize>,
    in_optimizer: Cell<bool>,
    /// When the communication stream falls idle. The compute stream's clock is the cost's total time.
    communication_ends: Cell<f64>,
}

impl DryGpu {
    /// Tensors are placed in `memory`.
    pub fn new(
        card: Card,
        settings: GpuSettings,
        expected_sequences: Option<ExpectedSequences>,
        memory: Rc<Dry>,
    ) -> Self {
        Self {
            card,
            settings,
            expected_sequences,
            memory,
            cost: RefCell::default(),
            kernels: RefCell::default(),
            repeats: Cell::new(1),
            in_optimizer: Cell::new(false),
            communication_ends: Cell::new(0.0),
        }
    }

    pub fn card(&self) -> &Card {
        &self.card
    }

    /// Returns the cost of the work since the last call.
    pub fn take_cost(&self) -> Cost {
        self.communication_ends.set(0.0);
        self.cost.take()
    }

    /// Counts what all-gathers fetch of offloaded weights. None of that time is taken to be hidden.
    pub fn read_from_host(&self, bytes: usize) {
        self.cost.borrow_mut().seconds.communication +=
            (self.repeats.get() * bytes) as f64 / HOST_BYTES_PER_SECOND;
    }

    /// Runs `work` once, and counts it `repeats` times. It must wait for every collective that it starts.
    pub fn repeated<T>(&self, repeats: usize, work: impl FnOnce() -> T) -> T {
        let outer = self.repeats.replace(self.repeats.get() * repeats);
        let result = work();
        self.repeats.set(outer);
        result
    }

    /// Returns every kernel that has been launched.
    pub(crate) fn take_kernels(&self) -> BTreeSet<Kernel> {
        self.kernels.take()
    }

    fn now(&self) -> f64 {
        self.cost.borrow().seconds.total()
    }

    /// Counts one launch. `add` counts the rest, and is given the number of repeats.
    fn count_launch(&self, add: impl FnOnce(&mut Cost, usize)) {
        let (mut cost, repeats) = (self.cost.borrow_mut(), self.repeats.get());
        cost.launches += repeats;
        cost.seconds.gaps += repeats as f64 * LAUNCH_SECONDS;
        add(&mut cost, repeats);
    }

    fn count_kernel(&self, bytes: usize, work: Work) {
        let once = self.card.kernel_seconds(bytes, work);
        self.count_launch(|cost, repeats| {
            let bytes = bytes.saturating_mul(repeats);
            let (total_bytes, seconds) = match self.in_optimizer.get() {
                true => (&mut cost.optimizer_bytes, &mut cost.seconds.optimizer),
                false => (&mut cost.kernel_bytes, &mut cost.seconds.kernels),
            };
            *total_bytes = total_bytes.saturating_add(bytes);
            *seconds += repeats as f64 * once;
        });
    }

    /// Queues a collective in which this rank sends `bytes`. Returns the wait for it.
    pub(super) fn start_collective(&self, link: Link, bytes: usize) -> impl FnOnce() + use<'_> {
        let repeats = self.repeats.get();
        let seconds = repeats as f64 * link.seconds(bytes);
        let ends = self.now().max(self.communication_ends.get()) + seconds;
        self.communication_ends.set(ends);
        let mut cost = self.cost.borrow_mut();
        cost.collectives += repeats;
        cost.collective_bytes = cost.collective_bytes.saturating_add(bytes.saturating_mul(repeats));
        move || {
            let exposed = (ends - self.now()).max(0.0);
            let overlapped = (seconds - exposed).max(0.0);
            self.cost.borrow_mut().seconds.communication += exposed + link.slowdown() * overlapped;
        }
    }
}

impl Backend for DryGpu {
    fn describe(&self) -> String {
        self.memory.describe()
    }

    fn allocate(&self, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
        self.memory.allocate(rows, cols, dtype)
    }

    fn allocate_offloaded(&self, len: usize, dtype: Dtype) -> Result<Tensor> {
        Dry::default().allocate(1, len, dtype)
    }

    fn peak_bytes(&self) -> usize {
        self.memory.peak_bytes()
    }

    fn upload(&self, bytes: &[u8], to: &Tensor) -> Result<()> {
        self.memory.upload(bytes, to)
    }

    fn download(&self, from: &Tensor, bytes: &mut [u8]) -> Result<()> {
        let (mut cost, repeats) = (self.cost.borrow_mut(), self.repeats.get());
        cost.host_waits += repeats;
        cost.seconds.gaps += repeats as f64 * HOST_WAIT_SECONDS;
        self.memory.download(from, bytes)
    }

    fn execute(&self, op: Op) -> Result<()> {
        self.in_optimizer.set(matches!(op, Op::SumSquares(_) | Op::AdamW(_)));
        if let Op::AdamW(op) = op
            && self.settings.offload
        {
            let bytes = [op.weights, op.exp_avg, op.exp_avg_sq].map(Tensor::bytes).iter().sum::<usize>();
            self.cost.borrow_mut().seconds.optimizer += bytes as f64 / HOST_BYTES_PER_SECOND;
        }
        ops::execute(self, op)
    }
}

impl Queue for DryGpu {
    fn architecture(&self) -> Architecture {
        self.card.architecture
    }

    fn launch(&self, kernel: Kernel, grid: Grid, arguments: &mut [Argument]) -> Result<()> {
        self.kernels.borrow_mut().insert(kernel);
        self.count_kernel(arguments.iter().map(|argument| argument.bytes_moved).sum(), grid.work);
        Ok(())
    }

    fn memset(&self, out: &Tensor) -> Result<()> {
        self.count_kernel(out.bytes(), Work::None);
        Ok(())
    }

    fn gemm(&self, gemm: Gemm) -> Result<bool> {
        let Gemm { op, batch } = gemm;
        let bytes =
            batch.count * [op.a, op.b, op.out].into_iter().chain(op.addend).map(Tensor::bytes).sum::<usize>();
        let seconds = self.card.gemm_seconds(gemm.flops(), bytes, op.a.dtype(), self.settings.tf32);
        self.count_launch(|cost, repeats| {
            *cost.gemms.entry(gemm.to_string()).or_default() += repeats;
            cost.seconds.gemms += repeats as f64 * seconds;
        });
        Ok(true)
    }

    fn cudnn_version(&self) -> Option<usize> {
        (!self.settings.disable_cudnn).then_some(CUDNN_VERSION)
    }

    fn expected_sequences(&self) -> Option<ExpectedSequences> {
        self.expected_sequences
    }

    fn plan_attention(&self, _: AttentionShape) -> Result<()> {
        Ok(())
    }

    fn run_attention(&self, call: CudnnCall) -> Result<()> {
        let CudnnCall { shape, backward, scratch_rows, .. } = call;
        // Other rows than these may take another shape.
        let longest = self.expected_sequences.map_or(0, |expected| expected.longest);
        let least = if shape.padded { MAX_PADDED_POSITIONS.max(longest) } else { 0 };
        // The backward pass sums the gradients of Q, K and V for each query head, in four bytes an element.
        let rows = scratch_rows.queries.max(least) + 2 * scratch_rows.keys.max(least);
        self.allocate(rows, if backward { shape.heads * shape.head_dim } else { 0 }, Dtype::F32)?;
        let seconds = self.card.gemm_seconds(call.flops(EXTRA_KEYS), 0, Dtype::Bf16, false);
        self.count_launch(|cost, repeats| cost.seconds.attention += repeats as f64 * seconds);
        Ok(())
    }

    fn for_each(&self, count: usize, work: &dyn Fn(usize) -> Result<()>) -> Result<()> {
        let step = count.div_ceil(MAX_SAMPLES).max(1);
        (0..count).step_by(step).try_for_each(|first| {
            let end = count.min(first + step);
            self.repeated(end - first, || work(end - 1))
        })
    }

    fn warn(&self, _: String) {}
}
