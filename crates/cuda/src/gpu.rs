//! The CUDA back end. Each operation becomes a few launches on the compute stream.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use kernels::{Backend, Dtype, Op, Tensor};

use crate::api::{self, Toolkit};
use crate::attention::{AttentionShape, CudnnAttention, CudnnCall, ExpectedSequences};
use crate::compile::Compiler;
use crate::cublas::{Cublas, Gemm, WORKSPACE_BYTES};
use crate::launch::{Argument, Grid, Kernel};
use crate::memory::Allocator;
use crate::modules::Modules;
use crate::queue::{Architecture, Queue};
use crate::stream::{Context, Stream};
use crate::timeline::{Amount, Timeline};
use crate::{GpuInfo, ops};

/// This much is left free, since cuBLASLt and cuDNN load each kernel at its first use, and NCCL makes its buffers then.
const LEFT_FOR_LIBRARIES: usize = 1 << 30;

#[derive(Clone, Debug, Default)]
pub struct GpuSettings {
    /// Whether fp32 matmuls round their operands to TF32.
    pub tf32: bool,
    /// Whether master weights and optimizer states are kept in pinned host memory.
    pub offload: bool,
    /// Whether each launch is timed.
    pub profile: bool,
    /// Whether attention always runs in tiles on cuBLASLt.
    pub disable_cudnn: bool,
    /// The folder in which compiled kernels are kept.
    pub kernel_cache: Option<PathBuf>,
}

/// One GPU, used from the thread that opened it.
pub struct Gpu {
    info: GpuInfo,
    pub(crate) toolkit: &'static Toolkit,
    pub(crate) context: Context,
    pub(crate) compute: Stream,
    /// All groups share this stream, so that their collectives keep the order in which they were started.
    pub(crate) communication: Stream,
    modules: Modules,
    cublas: Cublas,
    cudnn: CudnnAttention,
    is_cudnn_paused: Cell<bool>,
    expected_sequences: Cell<Option<ExpectedSequences>>,
    memory: Allocator,
    timeline: Option<Timeline>,
    settings: GpuSettings,
    warnings: RefCell<Vec<String>>,
    warnings_taken: Cell<usize>,
}

impl Gpu {
    pub fn open(info: &GpuInfo, settings: GpuSettings) -> Result<Self> {
        info.ensure_usable(false)?;
        let driver = api::driver()?;
        let (toolkit, context) = (api::toolkit(driver.version)?, Context::open(&driver.api, info)?);
        let (nvrtc, capability) = (&toolkit.nvrtc, info.architecture.capability);
        let compiler = Compiler { nvrtc, capability, cache: settings.kernel_cache.clone() };
        let compute = context.stream(false)?;
        let memory = Allocator::new(context, compute, driver.library)?;
        let workspace = memory.allocate(1, WORKSPACE_BYTES / 4, Dtype::F32)?;
        Ok(Self {
            info: info.clone(),
            toolkit,
            context,
            compute,
            communication: context.stream(true)?,
            modules: Modules::new(compute, compiler),
            cublas: Cublas::new(&toolkit.cublas.api, compute, workspace, settings.tf32)?,
            cudnn: CudnnAttention::new(&toolkit.cudnn.api, compute)?,
            is_cudnn_paused: Cell::new(false),
            expected_sequences: Cell::new(None),
            memory,
            timeline: settings.profile.then(|| Timeline::new(compute)),
            settings,
            warnings: RefCell::default(),
            warnings_taken: Cell::new(0),
        })
    }

    /// Allocates `bytes` in one block, or as many as are free, so that later allocations ask the driver for nothing.
    pub fn reserve(&self, bytes: usize) -> Result<()> {
        let free = self.context.free_bytes()?.saturating_sub(LEFT_FOR_LIBRARIES);
        if free < bytes {
            self.warn(format!(
                "the plan needs {} MiB of GPU {}, and {} MiB are free; if the run fails, stop other programs that use \
                 it, or set --max_memory",
                bytes >> 20,
                self.info.ordinal,
                free >> 20
            ));
        }
        self.memory.arena.reserve(bytes.min(free))
    }

    /// Fixes the shapes of attention for a whole run, so that only a few are compiled.
    pub fn expect_sequences(&self, sequences: ExpectedSequences) {
        self.expected_sequences.set(Some(sequences));
    }

    /// Runs `work` as under [`GpuSettings::disable_cudnn`].
    pub fn without_cudnn<T>(&self, work: impl FnOnce() -> T) -> T {
        let was_paused = self.is_cudnn_paused.replace(true);
        let result = work();
        self.is_cudnn_paused.set(was_paused);
        result
    }

    /// Returns the new warnings about slow paths and short memory. Each is returned once.
    pub fn take_warnings(&self) -> Vec<String> {
        let warnings = self.warnings.borrow();
        warnings[self.warnings_taken.replace(warnings.len())..].to_vec()
    }

    /// Queues a launch. Only a profile calls `describe`.
    fn timed<T>(
        &self,
        describe: impl FnOnce() -> (String, Amount),
        launch: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let Some(timeline) = &self.timeline else { return launch() };
        let (label, amount) = describe();
        timeline.time(label, amount, launch)
    }
}

impl Backend for Gpu {
    fn describe(&self) -> String {
        let Toolkit { cublas, cudnn, .. } = self.toolkit;
        let tf32 = if self.settings.tf32 { ", TF32" } else { "" };
        format!("{}, cuBLASLt {}, cuDNN {}{tf32}", self.info, cublas.info.version, cudnn.info.version)
    }

    fn allocate(&self, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
        self.memory.allocate(rows, cols, dtype)
    }

    fn allocate_optimizer_state(&self, len: usize, dtype: Dtype) -> Result<Tensor> {
        if self.settings.offload {
            self.memory.allocate_pinned(len, dtype)
        } else {
            self.allocate(1, len, dtype)
        }
    }

    fn allocate_offloaded(&self, len: usize, dtype: Dtype) -> Result<Tensor> {
        self.memory.allocate_pinned(len, dtype)
    }

    fn peak_bytes(&self) -> usize {
        self.memory.arena.peak_bytes()
    }

    fn upload(&self, bytes: &[u8], to: &Tensor) -> Result<()> {
        self.memory.upload(bytes, to)
    }

    fn download(&self, from: &Tensor, bytes: &mut [u8]) -> Result<()> {
        self.memory.download(from, bytes)
    }

    fn synchronize(&self) -> Result<()> {
        self.compute.synchronize()
    }

    fn take_profile(&self) -> Result<Vec<(String, Duration)>> {
        self.timeline.as_ref().map_or(Ok(Vec::new()), Timeline::take)
    }

    fn execute(&self, op: Op) -> Result<()> {
        ops::execute(self, op)
    }
}

impl Queue for Gpu {
    fn architecture(&self) -> Architecture {
        self.info.architecture
    }

    fn launch(&self, kernel: Kernel, grid: Grid, arguments: &mut [Argument]) -> Result<()> {
        let bytes = arguments.iter().map(|argument| argument.bytes_moved).sum();
        self.timed(
            || (kernel.to_string(), Amount::Bytes(bytes)),
            || self.modules.launch(&kernel, grid, arguments),
        )
    }

    fn memset(&self, out: &Tensor) -> Result<()> {
        self.timed(|| ("memset".to_owned(), Amount::Bytes(out.bytes())), || self.memory.zero(out))
    }

    fn gemm(&self, gemm: Gemm) -> Result<bool> {
        self.timed(
            || (format!("{} {gemm}", Op::from(gemm.op).label()), Amount::Flops(gemm.flops())),
            || self.cublas.gemm(gemm),
        )
    }

    fn cudnn_version(&self) -> Option<usize> {
        (!self.settings.disable_cudnn && !self.is_cudnn_paused.get()).then_some(self.toolkit.cudnn.version)
    }

    fn expected_sequences(&self) -> Option<ExpectedSequences> {
        self.expected_sequences.get()
    }

    fn plan_attention(&self, shape: AttentionShape) -> Result<()> {
        self.cudnn.plan(shape)
    }

    fn run_attention(&self, call: CudnnCall) -> Result<()> {
        let label = if call.backward { "cuDNN's attention, backward" } else { "cuDNN's attention" };
        self.timed(|| (label.to_owned(), Amount::Flops(call.flops(0))), || self.cudnn.run(self, call))
    }

    fn warn(&self, text: String) {
        let mut warnings = self.warnings.borrow_mut();
        if !warnings.contains(&text) {
            warnings.push(text);
        }
    }
}
