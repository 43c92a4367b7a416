//! Queries that the real NVRTC and cuDNN can answer with no GPU. The checks run them through `examples/offline.rs`.

use std::ffi::CStr;

use anyhow::Result;

pub use crate::attention::AttentionShape;
use crate::attention::{Plans, Target};
use crate::{LibraryInfo, api, compile};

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

/// Compiles the kernels, and returns the assembler's report of each one's registers and spills.
pub fn compile_kernels(capability: usize) -> Result<String> {
    Ok(compile::compile(&api::toolkit(NEWEST_DRIVER)?.nvrtc.api, capability)?.1)
}

/// Plans the forward and the backward pass for the GPU that `properties`, in cuDNN's JSON, describes.
pub fn plan_attention(properties: &CStr, shape: AttentionShape) -> Result<()> {
    Plans::new(&api::toolkit(NEWEST_DRIVER)?.cudnn.api, Target::Described(properties), shape).map(drop)
}
