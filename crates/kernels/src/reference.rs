//! The back end that runs each operation's definition in f64. The fast back ends are tested against it.

use anyhow::Result;

use crate::host::bytes_of;
use crate::{Arena, Backend, Dtype, HostMemory, Op, Tensor};

pub struct Reference(Arena);

impl Default for Reference {
    fn default() -> Self {
        Self(HostMemory::arena())
    }
}

impl Backend for Reference {
    fn describe(&self) -> String {
        "the f64 reference".into()
    }

    fn allocate(&self, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
        self.0.allocate(rows, cols, dtype)
    }

    fn peak_bytes(&self) -> usize {
        self.0.peak_bytes()
    }

    fn upload(&self, bytes: &[u8], to: &Tensor) -> Result<()> {
        bytes_of(to).copy_from_slice(bytes);
        Ok(())
    }

    fn download(&self, from: &Tensor, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(bytes_of(from));
        Ok(())
    }

    fn execute(&self, op: Op) -> Result<()> {
        op.reference();
        Ok(())
    }
}
