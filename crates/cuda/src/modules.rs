//! Loads each of our kernels when it is first needed, and launches it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr;

use anyhow::{Context, Result};
use cudarc::driver::sys::{CUfunction, CUfunction_attribute};

use crate::api::out_param;
use crate::compile::Compiler;
use crate::launch::{Argument, Grid, Kernel};
use crate::stream::Stream;

pub(crate) struct Modules {
    stream: Stream,
    compiler: Compiler,
    functions: RefCell<HashMap<Kernel, Function>>,
}

struct Function {
    raw: CUfunction,
    /// The most dynamic shared memory that it has been allowed.
    shared_bytes: usize,
}

impl Modules {
    pub(crate) fn new(stream: Stream, compiler: Compiler) -> Self {
        Self { stream, compiler, functions: RefCell::default() }
    }

    pub(crate) fn launch(&self, kernel: &Kernel, grid: Grid, arguments: &mut [Argument]) -> Result<()> {
        let Stream { driver, raw: stream } = self.stream;
        let mut functions = self.functions.borrow_mut();
        let function = match functions.get_mut(kernel) {
            Some(function) => function,
            None => functions
                .entry(kernel.clone())
                .or_insert(Function { raw: self.load(kernel)?, shared_bytes: 0 }),
        };
        if grid.shared_bytes > function.shared_bytes {
            let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function stays loaded.
            unsafe { driver.cuFuncSetAttribute(function.raw, attribute, grid.shared_bytes.try_into()?) }?;
            function.shared_bytes = grid.shared_bytes;
        }

        let [x, y, z] = grid.blocks.map(u32::try_from);
        let (x, y, z, threads, shared) = (x?, y?, z?, grid.threads as u32, grid.shared_bytes as u32);
        let mut pointers: Vec<*mut c_void> =
            arguments.iter_mut().map(|argument| argument.words.as_mut_ptr().cast()).collect();
        let (pointers, extra) = (pointers.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the driver copies the arguments now. Kernels touch only GPU memory, which Rust never refers to.
        unsafe {
            driver.cuLaunchKernel(function.raw, x, y, z, threads, 1, 1, shared, stream, pointers, extra)
        }
        .with_context(|| format!("cannot start the kernel {kernel}"))
    }

    fn load(&self, kernel: &Kernel) -> Result<CUfunction> {
        let (driver, cubin) = (self.stream.driver, self.compiler.cached(kernel)?);
        // SAFETY: the code is what NVRTC made, each call writes its handle, and the module stays loaded.
        unsafe {
            let module = out_param(|module| driver.cuModuleLoadData(module, cubin.code.as_ptr().cast()))?;
            out_param(|function| driver.cuModuleGetFunction(function, module, cubin.symbol.as_ptr()))
        }
    }
}
