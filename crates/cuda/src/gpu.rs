//! The CUDA back end. Each operation becomes a few launches on the compute stream.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;

use anyhow::Result;
use kernels::{Backend, Dtype, Op, Profiling, Tensor};

use crate::api::{self, Toolkit};
use crate::attention::{AttentionShape, CudnnAttention, CudnnCall};
use crate::cublas::{Cublas, WORKSPACE_BYTES};
use crate::launch::{Argument, Grid, Kernel, Kernels};
use crate::matmul::Gemm;
use crate::memory::Allocator;
use crate::queue::{Architecture, Queue};
use crate::stream::{Context, Stream};
use crate::{GpuInfo, compile, ops};

/// This much is left free, since cuBLASLt and cuDNN load each kernel at its first use, and NCCL makes its buffers then.
const LEFT_FOR_LIBRARIES: usize = 1 << 30;

#[derive(Clone, Debug, Default)]
pub struct GpuSettings {
    /// Whether fp32 matmuls round their operands to TF32.
    pub tf32: bool,
    /// Whether master weights and optimizer states are kept in pinned host memory.
    pub offload: bool,
    /// Whether the host waits for each operation, so that the profile has the GPU's times.
    pub profile: bool,
    /// Whether attention always runs on the fallback kernels.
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
    kernels: Kernels,
    cublas: Cublas,
    cudnn: CudnnAttention,
    memory: Allocator,
    settings: GpuSettings,
    warnings: RefCell<Vec<String>>,
    warnings_taken: Cell<usize>,
}

impl Gpu {
    pub fn open(info: &GpuInfo, settings: GpuSettings) -> Result<Self> {
        info.ensure_usable(false)?;
        let driver = api::driver()?;
        let (toolkit, context) = (api::toolkit(driver.version)?, Context::open(&driver.api, info)?);
        let code =
            compile::cached(&toolkit.nvrtc, info.architecture.capability, settings.kernel_cache.as_deref())?;
        let compute = context.stream(false)?;
        let memory = Allocator::new(context, compute, driver.library)?;
        let workspace = memory.allocate(1, WORKSPACE_BYTES / 4, Dtype::F32)?;
        Ok(Self {
            info: info.clone(),
            toolkit,
            context,
            compute,
            communication: context.stream(true)?,
            kernels: Kernels::load(compute, &code)?,
            cublas: Cublas::new(&toolkit.cublas.api, compute, workspace, settings.tf32)?,
            cudnn: CudnnAttention::new(&toolkit.cudnn.api, compute)?,
            memory,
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

    /// Returns the new warnings about slow paths and short memory. Each is returned once.
    pub fn take_warnings(&self) -> Vec<String> {
        let warnings = self.warnings.borrow();
        warnings[self.warnings_taken.replace(warnings.len())..].to_vec()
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

    fn allocate_optimizer_state(&self, len: usize) -> Result<Tensor> {
        if self.settings.offload {
            self.memory.allocate_pinned(len)
        } else {
            self.allocate(1, len, Dtype::F32)
        }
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

    fn profiling(&self) -> Profiling {
        if self.settings.profile { Profiling::Synchronized } else { Profiling::Off }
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
        self.kernels.launch(kernel, grid, arguments)
    }

    fn memset(&self, out: &Tensor) -> Result<()> {
        self.memory.zero(out)
    }

    fn gemm(&self, gemm: Gemm) -> Result<bool> {
        self.cublas.gemm(gemm)
    }

    fn cudnn_version(&self) -> Option<usize> {
        (!self.settings.disable_cudnn).then_some(self.toolkit.cudnn.version)
    }

    fn plan_attention(&self, shape: AttentionShape) -> Result<()> {
        self.cudnn.plan(shape)
    }

    fn run_attention(&self, call: CudnnCall) -> Result<()> {
        self.cudnn.run(self, call)
    }

    fn warn(&self, text: String) {
        let mut warnings = self.warnings.borrow_mut();
        if !warnings.contains(&text) {
            warnings.push(text);
        }
    }
}
