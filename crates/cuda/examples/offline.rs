//! Runs the back end's own code on the real NVRTC and cuDNN, with no GPU, for `interop/gpu/`.
//!
//! ```text
//! offline libraries
//! offline names
//! offline kernels CUDA_MAJOR CAPABILITY FOLDER    (which gets the cubins)
//! offline attention CAPABILITY PROPERTIES SLOTS LENGTH HEADS KV_HEADS HEAD_DIM WINDOW DROPOUT BOTTOM_RIGHT    (0 for none)
//! ```

use std::ffi::CString;

use anyhow::{Result, bail};
use shardtune_cuda::offline::{self, AttentionShape};

fn main() -> Result<()> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["libraries"] => offline::libraries()?.iter().for_each(|found| println!("{}", found.path.display())),
        ["names"] => println!("{}", offline::kernel_names().join("\n")),
        ["kernels", cuda_major, capability, folder] => {
            for (kernel, cubin, log) in offline::compile_kernels(cuda_major.parse()?, capability.parse()?)? {
                std::fs::write(format!("{folder}/{kernel}.cubin"), cubin)?;
                println!("kernel {kernel}\n{log}");
            }
        }
        [
            "attention",
            capability,
            properties,
            slots,
            length,
            heads,
            kv_heads,
            head_dim,
            window,
            dropout,
            bottom_right,
        ] => {
            let shape = AttentionShape {
                slots: slots.parse()?,
                length: length.parse()?,
                heads: heads.parse()?,
                kv_heads: kv_heads.parse()?,
                head_dim: head_dim.parse()?,
                scale: 0.125,
                bottom_right: bottom_right != "0",
                window: Some(window.parse()?).filter(|&window| window > 0),
                dropout: Some(dropout.parse()?).filter(|&rate| rate > 0.0),
                padded: AttentionShape::needs_padding(capability.parse()?, head_dim.parse()?),
            };
            offline::plan_attention(&CString::new(properties)?, shape)?;
        }
        _ => bail!("the usage is at the top of examples/offline.rs"),
    }
    Ok(())
}
