//! A back end for planning memory. It places tensors as the real ones do, but has no memory and computes nothing.

use std::rc::Rc;

use anyhow::Result;

use crate::{Arena, Backend, Dtype, Memory, Op, Tensor};

/// Every tensor of this device reads as zeros.
pub struct Dry(Arena);

/// Addresses with no memory behind them.
struct Unbacked;

// SAFETY: it is not on the host, so nothing dereferences it.
#[expect(unsafe_code)]
unsafe impl Memory for Unbacked {
    fn address(&self) -> usize {
        0
    }

    fn bytes(&self) -> usize {
        usize::MAX / 2
    }

    fn on_host(&self) -> bool {
        false
    }
}

impl Default for Dry {
    fn default() -> Self {
        Self(Arena::new(|_| Ok(Rc::new(Unbacked))))
    }
}

impl Dry {
    /// Returns the bytes of the tensors that are alive now.
    pub fn bytes_in_use(&self) -> usize {
        self.0.bytes_in_use()
    }
}

impl Backend for Dry {
    fn describe(&self) -> String {
        "a dry run".to_owned()
    }

    fn allocate(&self, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
        self.0.allocate(rows, cols, dtype)
    }

    fn peak_bytes(&self) -> usize {
        self.0.peak_bytes()
    }

    fn upload(&self, _bytes: &[u8], _to: &Tensor) -> Result<()> {
        Ok(())
    }

    fn download(&self, _from: &Tensor, bytes: &mut [u8]) -> Result<()> {
        bytes.fill(0);
        Ok(())
    }

    fn execute(&self, _op: Op) -> Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tensors_are_counted_while_they_live_and_read_as_zeros() {
        let device = Dry::default();
        let tensor = device.allocate(2, 128, Dtype::F32).unwrap();
        let mut bytes = [7; 1024];
        device.download(&tensor, &mut bytes).unwrap();
        assert_eq!(bytes, [0; 1024]);
        assert_eq!(device.bytes_in_use(), 1024);
        drop(tensor);
        assert_eq!((device.bytes_in_use(), device.peak_bytes()), (0, 1024));
    }
}
