//! The back end: each operation becomes a few launches on the compute stream.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;

use anyhow::Result;
use kernels::{
    Activation, AdamW, Attention, Backend, Dropout, Dtype, Gradient, Matmul, Norm, NormGradients, NormKind,
    Qkv, RowGroups, Tensor, profile,
};

use crate::api::{self, Toolkit};
use crate::attention::{Fused, Operands};
use crate::launch::{BLOCK, GROUP, Kernels, WARP, groups, launch};
use crate::matmul::{Cublas, WORKSPACE_BYTES};
use crate::memory::Allocator;
use crate::stream::{Context, Stream};
use crate::{GpuInfo, compile};

/// Rows that one thread adds up before the sums are summed in turn.
const STRIP: usize = 32;
/// Enough blocks to fill any GPU, and few enough for one block to add up their sums.
const SUMMING_BLOCKS: usize = 1024;
/// cuBLASLt and cuDNN load each kernel when it is first used, and NCCL makes its buffers then.
const LEFT_FOR_LIBRARIES: usize = 1 << 30;

#[derive(Clone, Debug, Default)]
pub struct GpuSettings {
    /// fp32 products round their operands to TF32.
    pub tf32: bool,
    /// Master weights and moments lie in pinned host memory.
    pub offload: bool,
    /// Each operation is waited for, so that its time is the GPU's.
    pub profile: bool,
    /// cuDNN is not used.
    pub disable_cudnn: bool,
    /// Where compiled kernels are kept.
    pub kernel_cache: Option<PathBuf>,
}

/// One GPU, used from the thread that opened it.
pub struct Gpu {
    pub(crate) info: GpuInfo,
    pub(crate) toolkit: &'static Toolkit,
    pub(crate) context: Context,
    pub(crate) compute: Stream,
    /// For all groups, so that their collectives keep the order in which they were started.
    pub(crate) communication: Stream,
    pub(crate) kernels: Kernels,
    pub(crate) cublas: Cublas,
    pub(crate) fused: Option<Fused>,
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
        let code = compile::cached(&toolkit.nvrtc, info.capability, settings.kernel_cache.as_deref())?;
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
            fused: (!settings.disable_cudnn).then(|| Fused::new(&toolkit.cudnn, compute)).transpose()?,
            memory,
            settings,
            warnings: RefCell::default(),
            warnings_taken: Cell::new(0),
        })
    }

    /// Takes `bytes` in one piece, or as many as are free, so that later allocations ask the driver for nothing.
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

    /// Waits for all queued work.
    pub(crate) fn finish(&self) -> Result<()> {
        self.compute.finish()
    }

    /// What the user should know about slow paths and short memory. Each is returned once.
    pub fn take_warnings(&self) -> Vec<String> {
        let warnings = self.warnings.borrow();
        warnings[self.warnings_taken.replace(warnings.len())..].to_vec()
    }

    pub(crate) fn warn(&self, text: String) {
        let mut warnings = self.warnings.borrow_mut();
        if !warnings.contains(&text) {
            warnings.push(text);
        }
    }

    fn timed(&self, name: &'static str, queue: impl FnOnce() -> Result<()>) -> Result<()> {
        if !self.settings.profile {
            return queue();
        }
        {
            let _span = profile::span("waiting for other ranks");
            self.finish()?;
        }
        let _span = profile::span(name);
        queue().and_then(|()| self.finish())
    }

    /// Sums the rows of `terms`, each times that of a norm's normalised input if its `x` and `stats` are given.
    fn sum_columns(
        &self,
        terms: &Tensor,
        normalised: Option<(&Tensor, &Tensor)>,
        out: &Gradient,
    ) -> Result<()> {
        let ((rows, cols), (x, stats)) = (terms.shape(), normalised.unzip());
        let strips = rows.div_ceil(STRIP);
        let sum = |addend: Option<&Tensor>, out: &Tensor| {
            launch!(self, sum_strips[groups(strips, cols)](terms, x, stats, addend, out, rows, cols, STRIP))
        };
        if strips == 1 {
            return sum(out.addend(), &out.tensor);
        }
        let sums = self.allocate(strips, cols, Dtype::F32)?;
        sum(None, &sums)?;
        self.sum_columns(&sums, None, out)
    }
}

/// The kernels' `enum Activation`.
fn numbered(f: Activation) -> usize {
    match f {
        Activation::Relu => 0,
        Activation::Gelu => 1,
        Activation::GeluTanh => 2,
        Activation::Silu => 3,
    }
}

impl Backend for Gpu {
    fn describe(&self) -> String {
        let Toolkit { cublas, cudnn, .. } = self.toolkit;
        let tf32 = if self.settings.tf32 { ", TF32" } else { "" };
        format!("{}, cuBLASLt {}, cuDNN {}{tf32}", self.info, cublas.origin.version, cudnn.origin.version)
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

    fn zero(&self, out: &Tensor) -> Result<()> {
        self.timed("zeroing", || self.memory.zero(out))
    }

    fn matmul(&self, product: Matmul, out: &Tensor) -> Result<()> {
        self.timed("products", || self.multiply(product, out))
    }

    fn combine(
        &self,
        x: &Tensor,
        dropout: Option<Dropout>,
        addend: Option<&Tensor>,
        out: &Tensor,
    ) -> Result<()> {
        // Only dropout tells rows apart, and one long row has no ragged ends.
        let (rows, cols) = if dropout.is_some() { out.shape() } else { (1, out.len()) };
        self.timed("casts, sums and dropout", || {
            launch!(self, combine[groups(rows, cols)](x, dropout, addend, out, rows, cols))
        })
    }

    fn sum_rows(&self, x: &Tensor, out: &Gradient) -> Result<()> {
        self.timed("bias gradients", || self.sum_columns(x, None, out))
    }

    fn gather_rows(
        &self,
        table: &Tensor,
        lookup: &Tensor,
        addend: Option<&Tensor>,
        out: &Tensor,
    ) -> Result<()> {
        let (rows, cols) = out.shape();
        self.timed("lookups", || {
            launch!(self, gather_rows[groups(rows, cols)](table, lookup, addend, out, rows, cols))
        })
    }

    fn scatter_rows(
        &self,
        x: &Tensor,
        RowGroups { rows, starts, members }: &RowGroups,
        table: &Tensor,
    ) -> Result<()> {
        let (count, cols) = (rows.len(), x.cols());
        self.timed("lookups", || {
            launch!(self, scatter_rows[groups(count, cols)](x, rows, starts, members, table, count, cols))
        })
    }

    fn norm(&self, norm: Norm, x: &Tensor, out: &Tensor, stats: &Tensor) -> Result<()> {
        let (Norm { kind, epsilon, weight, bias }, (rows, width)) = (norm, x.shape());
        let centred = kind == NormKind::Layer;
        self.timed("norms", || {
            launch!(
                self,
                norm_forward[rows * WARP](x, weight, bias, out, stats, centred, epsilon, rows, width)
            )
        })
    }

    fn norm_backward(
        &self,
        norm: Norm,
        x: &Tensor,
        stats: &Tensor,
        d_out: &Tensor,
        to: NormGradients,
    ) -> Result<()> {
        let (NormGradients { d_x, addend, d_weight, d_bias }, (rows, width)) = (to, x.shape());
        let (weight, centred) = (norm.weight, norm.kind == NormKind::Layer);
        self.timed("norms", || {
            // These come first, because `d_x` may be `d_out`.
            d_weight.map_or(Ok(()), |d_weight| self.sum_columns(d_out, Some((x, stats)), d_weight))?;
            d_bias.map_or(Ok(()), |d_bias| self.sum_columns(d_out, None, d_bias))?;
            launch!(
                self,
                norm_backward[rows * WARP](x, weight, stats, d_out, addend, d_x, centred, rows, width)
            )
        })
    }

    fn activate(&self, f: Activation, x: &Tensor, up: Option<&Tensor>, out: &Tensor) -> Result<()> {
        self.timed("activations", || {
            launch!(self, activate[groups(1, x.len())](numbered(f), x, up, out, x.len()))
        })
    }

    fn activate_backward(
        &self,
        f: Activation,
        x: &Tensor,
        up: Option<&Tensor>,
        d_out: &Tensor,
    ) -> Result<()> {
        let len = x.len();
        self.timed("activations", || {
            launch!(self, activate_backward[groups(1, len)](numbered(f), x, up, d_out, len))
        })
    }

    fn rotate(&self, x: &Tensor, table: &Tensor, positions: &Tensor, backward: bool) -> Result<()> {
        let (heads, half, direction) =
            (x.cols() / table.cols(), table.cols() / 2, if backward { -1.0 } else { 1.0 });
        let rows = x.rows() * heads;
        self.timed("rotary positions", || {
            launch!(self, rotate[groups(rows, half)](x, table, positions, direction, rows, heads, half))
        })
    }

    fn attention(&self, attention: Attention, qkv: &Qkv, out: &Tensor, stats: &Tensor) -> Result<()> {
        self.timed("attention", || self.attend(attention, Operands { qkv, out, stats, gradients: None }))
    }

    fn attention_backward(
        &self,
        attention: Attention,
        qkv: &Qkv,
        out: &Tensor,
        stats: &Tensor,
        d_out: &Tensor,
        d_qkv: &Qkv,
    ) -> Result<()> {
        let operands = Operands { qkv, out, stats, gradients: Some((d_out, d_qkv)) };
        self.timed("attention backward", || self.attend(attention, operands))
    }

    fn cross_entropy(
        &self,
        logits: &Tensor,
        targets: &Tensor,
        gradient_scale: Option<f32>,
        stats: &Tensor,
    ) -> Result<()> {
        let ((rows, cols), with_gradient) = (logits.shape(), gradient_scale.is_some());
        self.timed("loss", || {
            launch!(
                self,
                cross_entropy[rows * BLOCK](logits, targets, stats, with_gradient, gradient_scale, cols)
            )
        })
    }

    fn sum_squares(&self, x: &Tensor, out: &Tensor) -> Result<()> {
        let blocks = x.len().div_ceil(BLOCK * GROUP).min(SUMMING_BLOCKS);
        let sums = &self.allocate(1, blocks, Dtype::F32)?;
        self.timed("gradient norm", || {
            launch!(self, sum_blocks[blocks * BLOCK](x, true, sums, x.len()))?;
            launch!(self, sum_blocks[BLOCK](sums, false, out, blocks))
        })
    }

    fn adamw(
        &self,
        update: AdamW,
        gradient: &Tensor,
        weights: &Tensor,
        [m, v]: [&Tensor; 2],
        copy: Option<&Tensor>,
    ) -> Result<()> {
        let AdamW { clip, one_minus_beta1, one_minus_beta2, decay, step_size, variance_correction, epsilon } =
            update;
        self.timed("AdamW", || {
            launch!(
                self,
                adamw[weights.len()](
                    gradient,
                    weights,
                    m,
                    v,
                    copy,
                    weights.len(),
                    clip,
                    one_minus_beta1,
                    one_minus_beta2,
                    decay,
                    step_size,
                    variance_correction,
                    epsilon,
                )
            )
        })
    }
}
