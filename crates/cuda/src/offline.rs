//! Queries that the real NVRTC and cuDNN can answer with no GPU. The checks run them through `examples/offline.rs`.

use std::ffi::CStr;
use std::rc::Rc;

use anyhow::Result;
use kernels::{Backend, Dtype, Gradient, Norm, NormBackward, NormKind, conformance};

pub use crate::attention::AttentionShape;
use crate::attention::{Plans, Target};
use crate::compile::{self, Compiler};
use crate::launch::{Kernel, TemplateArgument};
use crate::{Card, DryGpu, GpuSettings, LibraryInfo, api};

/// Any driver will do, since none is used.
const NEWEST_DRIVER: usize = usize::MAX;

/// Loads every library except the driver, with every function that we call.
pub fn libraries() -> Result<[&'static LibraryInfo; 4]> {
    let toolkit = api::toolkit(NEWEST_DRIVER)?;
    Ok([&toolkit.nvrtc.info, &toolkit.cublas.info, &toolkit.cudnn.info, &api::nccl(toolkit)?.info])
}

pub fn kernel_names() -> Vec<&'static str> {
    compile::kernel_names().collect()
}

/// Compiles every instance of a kernel that the conformance cases launch, and those of common models' sizes. Returns
/// each with its cubin and the assembler's report of its registers and spills.
pub fn compile_kernels(cuda_major: usize, capability: usize) -> Result<Vec<(String, Vec<u8>, String)>> {
    let compiler = Compiler { nvrtc: Box::leak(Box::new(api::nvrtc(cuda_major)?)), capability, cache: None };
    let gpu = DryGpu::new(Card::OTHER, GpuSettings::default(), None, Rc::default());
    for dtype in [Dtype::F32, Dtype::Bf16] {
        conformance::run_all(&gpu, dtype)?;
        for dim in [64, 256, 768, 896, 1536, 2560, 3584, 4096, 5376, 8192] {
            run_norms(&gpu, dim, dtype)?;
        }
    }
    let mut kernels = gpu.take_kernels();
    // A dry GPU refuses no GEMM, so it never launches this one.
    let template = ["bf16", "float", "float", "float"].map(TemplateArgument::Type).to_vec();
    kernels.insert(Kernel { name: "naive_matmul", template });
    let compile = |kernel| compiler.compile(kernel).map(|(cubin, log)| (kernel.to_string(), cubin.code, log));
    kernels.iter().map(compile).collect()
}

/// Runs a block's norms. They are the only kernels that are compiled for a size.
fn run_norms(gpu: &dyn Backend, dim: usize, dtype: Dtype) -> Result<()> {
    let (stream, compute) = (&gpu.allocate(1, dim, Dtype::F32)?, &gpu.allocate(1, dim, dtype)?);
    let (stats, gradient) =
        (&gpu.allocate(1, 2, Dtype::F32)?, &Gradient { tensor: stream.clone(), accumulate: true });
    for kind in [NormKind::Rms, NormKind::Layer] {
        let (x, weight, biased) = (stream, Some(compute), kind == NormKind::Layer);
        gpu.run(Norm {
            kind,
            epsilon: 0.0,
            x,
            weight,
            zero_centered: false,
            bias: weight.filter(|_| biased),
            addend: None,
            out: compute,
            stats,
        })?;
        gpu.run(NormBackward {
            kind,
            x: if biased { x } else { compute },
            from_output: !biased,
            weight,
            zero_centered: false,
            stats,
            d_out: compute,
            addend: Some(stream),
            d_x: stream,
            d_x_copy: (dtype == Dtype::Bf16).then_some(compute),
            d_weight: Some(gradient),
            d_bias: biased.then_some(gradient),
        })?;
    }
    Ok(())
}

/// Plans the forward and the backward pass for the GPU that `properties`, in cuDNN's JSON, describes.
pub fn plan_attention(properties: &CStr, shape: AttentionShape) -> Result<()> {
    Plans::new(&api::toolkit(NEWEST_DRIVER)?.cudnn.api, Target::Described(properties), shape).map(drop)
}
