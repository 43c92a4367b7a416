//! Quantised formats, on the host: what each code stands for, how codes and scales lie in memory, and how bitsandbytes
//! chooses them. This crate knows nothing of files or devices.

mod bitsandbytes;
mod codebook;
mod format;
pub mod moments;
#[cfg(test)]
mod tests;
mod torch_sum;

pub use bitsandbytes::{NESTED_BLOCK, NestedScales, Scheme, block_absmax, quantize_4bit, quantize_int8};
pub use codebook::Codebook;
pub use format::{BLOCK_4BIT, Format, Scale, Scaling, power_of_two};
