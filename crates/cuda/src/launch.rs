//! Launches our kernels. The argument types here mirror the structs of `kernels/*.cu`.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ptr;

use anyhow::{Context, Result};
use cudarc::driver::sys::CUfunction;
use kernels::{Dropout, Dtype, Tensor};

use crate::api::out_param;
use crate::compile::kernel_names;
use crate::memory::bytes_of;
use crate::stream::Stream;

pub(crate) const BLOCK: usize = 256;
pub(crate) const WARP: usize = 32;
pub(crate) const GROUP: usize = 8;

/// A kernel's argument, as little-endian words. The driver reads as many bytes as the parameter has, so a tensor also
/// serves as a bare pointer, and a count as an integer of any width.
#[derive(Clone, Copy)]
pub(crate) struct Argument {
    words: [u64; 8],
    /// The bytes that the kernel reads and writes through it, for the cost model.
    pub(crate) bytes_moved: usize,
}

pub(crate) type Kernel = &'static str;
/// The number of threads.
pub(crate) type Grid = usize;

/// Makes the argument for a tensor that the kernel both reads and writes.
pub(crate) fn updated(tensor: &Tensor) -> Argument {
    Argument::from(tensor).moving(2 * bytes_of(tensor))
}

impl Argument {
    pub(crate) fn of_words<const N: usize>(words: [u64; N]) -> Self {
        let mut all = [0; 8];
        all[..N].copy_from_slice(&words);
        Self { words: all, bytes_moved: 0 }
    }

    /// Says that the kernel moves these `bytes`, where that is not each element once.
    pub(crate) fn moving(self, bytes: usize) -> Self {
        Self { bytes_moved: bytes, ..self }
    }

    /// Makes a `Matrix` argument, which unlike `Floats` may be a range of columns.
    pub(crate) fn matrix(tensor: Option<&Tensor>, transposed: bool) -> Self {
        let Some(tensor) = tensor else { return Self::of_words([]) };
        let (stride, is_bf16) = (tensor.stride() as u64, tensor.dtype() == Dtype::Bf16);
        let (row_step, col_step) = if transposed { (1, stride) } else { (stride, 1) };
        Self::of_words([tensor.address() as u64, is_bf16.into(), row_step, col_step]).moving(bytes_of(tensor))
    }
}

impl From<&Tensor> for Argument {
    fn from(tensor: &Tensor) -> Self {
        assert!(
            tensor.is_contiguous() && !tensor.on_host(),
            "{tensor:?} is not a contiguous tensor of the GPU"
        );
        Self::matrix(Some(tensor), false)
    }
}

impl From<Dropout<'_>> for Argument {
    fn from(Dropout { rate, site, token_keys }: Dropout) -> Self {
        let (threshold, scale) = ((f64::from(rate) * 4_294_967_296.0) as u32, 1.0 / (1.0 - rate));
        Self::of_words([
            token_keys.address() as u64,
            site,
            u64::from(threshold) | u64::from(scale.to_bits()) << 32,
        ])
    }
}

impl<T: Into<Argument>> From<Option<T>> for Argument {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::of_words([]), T::into)
    }
}

impl From<usize> for Argument {
    fn from(count: usize) -> Self {
        Self::of_words([count as u64])
    }
}

impl From<bool> for Argument {
    fn from(flag: bool) -> Self {
        Self::of_words([flag.into()])
    }
}

impl From<f32> for Argument {
    fn from(value: f32) -> Self {
        Self::of_words([value.to_bits().into()])
    }
}

/// `launch!(gpu, kernel[threads](arguments))` queues a kernel on the compute stream.
macro_rules! launch {
    ($gpu:expr, $kernel:ident[$threads:expr]($($argument:expr),* $(,)?)) => {
        $gpu.launch(stringify!($kernel), $threads, &mut [$($crate::launch::Argument::from($argument)),*])
    };
}
pub(crate) use launch;

/// Returns the thread count of a kernel that has a thread for every [`GROUP`] elements of a row.
pub(crate) fn groups(rows: usize, cols: usize) -> usize {
    rows * cols.div_ceil(GROUP)
}

pub(crate) struct Kernels {
    stream: Stream,
    functions: HashMap<&'static str, CUfunction>,
}

impl Kernels {
    pub(crate) fn load(stream: Stream, code: &[u8]) -> Result<Self> {
        let driver = stream.driver;
        // SAFETY: `code` is what NVRTC made, and the module stays loaded.
        let module = unsafe { out_param(|module| driver.cuModuleLoadData(module, code.as_ptr().cast())) }?;
        let function = |name| {
            let symbol = CString::new(name)?;
            // SAFETY: the call writes the function.
            Ok((name, unsafe { out_param(|to| driver.cuModuleGetFunction(to, module, symbol.as_ptr())) }?))
        };
        Ok(Self { stream, functions: kernel_names().map(function).collect::<Result<_>>()? })
    }

    pub(crate) fn launch(&self, name: &str, threads: usize, arguments: &mut [Argument]) -> Result<()> {
        if threads == 0 {
            return Ok(());
        }
        let (function, blocks) = (self.functions[name], u32::try_from(threads.div_ceil(BLOCK))?);
        let mut pointers: Vec<*mut c_void> =
            arguments.iter_mut().map(|argument| argument.words.as_mut_ptr().cast()).collect();
        let (Stream { driver, raw }, pointers) = (self.stream, pointers.as_mut_ptr());
        // SAFETY: the driver copies the arguments now. Kernels touch only GPU memory, which Rust never refers to.
        unsafe {
            driver.cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                BLOCK as u32,
                1,
                1,
                0,
                raw,
                pointers,
                ptr::null_mut(),
            )
        }
        .with_context(|| format!("cannot start the kernel {name}"))
    }
}
