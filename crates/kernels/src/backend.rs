//! The one trait between the model and a device.

use std::time::Duration;

use anyhow::Result;
use quant::Format;

use crate::{DropoutAdd, Dtype, GatherRows, Gradient, Op, Tensor, Zero, profile};

/// A device on which training runs operations: `device.run(Matmul::new(&a, &b, &out))?`.
///
/// Work is queued and runs in the order given. Only [`download`](Self::download) and
/// [`synchronize`](Self::synchronize) wait for it.
pub trait Backend {
    /// Names the device and the instructions or libraries in use, for the user.
    fn describe(&self) -> String;

    /// Returns a contiguous tensor with unspecified contents.
    fn allocate(&self, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor>;

    /// Returns the most memory that allocations have covered so far, in bytes.
    fn peak_bytes(&self) -> usize;

    /// Copies from the host. `bytes` may be empty, and may be reused as soon as this returns.
    fn upload(&self, bytes: &[u8], to: &Tensor) -> Result<()>;

    /// Waits for all queued work, and copies to the host.
    fn download(&self, from: &Tensor, bytes: &mut [u8]) -> Result<()>;

    /// Queues an operation whose operands have been checked. Callers use `run`, which checks and profiles.
    fn execute(&self, op: Op) -> Result<()>;

    /// Waits for all queued work.
    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    /// Whether an operation is finished when `execute` returns. The host's clock then times it for [`profile`].
    fn is_synchronous(&self) -> bool {
        false
    }

    /// Waits, and returns what the device's own clock has timed since the last call, by label.
    fn take_profile(&self) -> Result<Vec<(String, Duration)>> {
        Ok(Vec::new())
    }

    /// Returns a vector that only the optimizer touches, so a device may keep it in slower memory.
    fn allocate_optimizer_state(&self, len: usize, dtype: Dtype) -> Result<Tensor> {
        self.allocate(1, len, dtype)
    }

    /// Returns a vector that a GPU reads across the bus, from the host's memory.
    fn allocate_offloaded(&self, len: usize, dtype: Dtype) -> Result<Tensor> {
        self.allocate(1, len, dtype)
    }

    /// Allocates a tensor with the shape of `other`.
    fn allocate_like(&self, other: &Tensor, dtype: Dtype) -> Result<Tensor> {
        self.allocate(other.rows(), other.cols(), dtype)
    }

    /// Uploads `values` as a new U32 vector.
    fn indices(&self, values: &[u32]) -> Result<Tensor> {
        let tensor = self.allocate(1, values.len(), Dtype::U32)?;
        self.upload(bytemuck::cast_slice(values), &tensor)?;
        Ok(tensor)
    }

    /// Uploads `values` as a new fp32 vector.
    fn floats(&self, values: &[f32]) -> Result<Tensor> {
        let tensor = self.allocate(1, values.len(), Dtype::F32)?;
        self.write(values, &tensor)?;
        Ok(tensor)
    }

    fn zeros(&self, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
        let tensor = self.allocate(rows, cols, dtype)?;
        self.zero(&tensor)?;
        Ok(tensor)
    }

    fn zero(&self, out: &Tensor) -> Result<()> {
        run(self, Zero { out }.into())
    }

    /// Returns a new tensor with the row of `table` for each of `indices`.
    fn gather_rows(&self, table: &Tensor, indices: &Tensor) -> Result<Tensor> {
        let out = self.allocate(indices.len(), table.cols(), table.dtype())?;
        run(self, GatherRows { table, indices, addend: None, out: &out }.into())?;
        Ok(out)
    }

    /// Copies a float tensor to one of the same shape, converting it if their dtypes differ.
    fn copy(&self, from: &Tensor, to: &Tensor) -> Result<()> {
        run(self, DropoutAdd { x: from, dropout: None, addend: None, out: to }.into())
    }

    /// Adds `x` to `sum`, in place.
    fn add(&self, x: &Tensor, sum: &Tensor) -> Result<()> {
        run(self, DropoutAdd { x, dropout: None, addend: Some(sum), out: sum }.into())
    }

    /// Adds `x` to a gradient, or overwrites the gradient if it does not accumulate.
    fn add_to_gradient(&self, x: &Tensor, to: &Gradient) -> Result<()> {
        run(self, DropoutAdd { x, dropout: None, addend: to.addend(), out: &to.tensor }.into())
    }

    /// Returns `x` itself if it is contiguous and has `dtype`, and otherwise a copy that is and has.
    fn cast(&self, x: &Tensor, dtype: Dtype) -> Result<Tensor> {
        if x.dtype() == dtype && x.is_contiguous() {
            return Ok(x.clone());
        }
        let out = self.allocate_like(x, dtype)?;
        self.copy(x, &out)?;
        Ok(out)
    }

    /// Uploads `values`, rounding them if `to` is bf16.
    fn write(&self, values: &[f32], to: &Tensor) -> Result<()> {
        if to.dtype() == Dtype::F32 {
            return self.upload(bytemuck::cast_slice(values), to);
        }
        let fp32 = self.allocate_like(to, Dtype::F32)?;
        self.upload(bytemuck::cast_slice(values), &fp32)?;
        self.copy(&fp32, to)
    }

    /// Downloads a float tensor.
    fn read(&self, from: &Tensor) -> Result<Vec<f32>> {
        let mut values = vec![0.0; from.len()];
        self.download(&self.cast(from, Dtype::F32)?, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    /// Downloads a quantised vector of `len` elements, and decodes it.
    fn read_quantized(&self, from: &Tensor, format: Format, len: usize) -> Result<Vec<f32>> {
        let (mut stored, mut values) = (vec![0; from.bytes()], vec![0.0; len]);
        self.download(from, &mut stored)?;
        format.decode(&stored, 0, &mut values);
        Ok(values)
    }
}

// A trait object cannot have a generic method, so `run` is not part of the trait.
impl dyn Backend + '_ {
    /// Checks the operands of `op`, and queues it. An operand that does not fit is a bug in the caller, and panics.
    pub fn run<'a>(&self, op: impl Into<Op<'a>>) -> Result<()> {
        run(self, op.into())
    }
}

fn run(device: &(impl Backend + ?Sized), op: Op) -> Result<()> {
    op.check();
    let _span = device.is_synchronous().then(|| profile::span(op.label()));
    device.execute(op)
}
