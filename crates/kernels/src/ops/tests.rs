//! What holds for the list of operations as a whole.

use std::cell::RefCell;
use std::collections::HashSet;

use anyhow::Result;

use super::*;
use crate::{Backend, Dry, Dtype, Tensor, conformance};

/// A dry device that records which operations it is given, by their type.
#[derive(Default)]
struct Recorder {
    dry: Dry,
    seen: RefCell<HashSet<&'static str>>,
}

impl Backend for Recorder {
    fn describe(&self) -> String {
        self.dry.describe()
    }

    fn allocate(&self, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
        self.dry.allocate(rows, cols, dtype)
    }

    fn peak_bytes(&self) -> usize {
        self.dry.peak_bytes()
    }

    fn upload(&self, bytes: &[u8], to: &Tensor) -> Result<()> {
        self.dry.upload(bytes, to)
    }

    fn download(&self, from: &Tensor, bytes: &mut [u8]) -> Result<()> {
        self.dry.download(from, bytes)
    }

    fn execute(&self, op: Op) -> Result<()> {
        self.seen.borrow_mut().insert(op.name());
        Ok(())
    }
}

#[test]
fn every_operation_has_a_conformance_case() {
    let recorder = Recorder::default();
    conformance::run_all(&recorder, Dtype::F32).unwrap();
    let seen = recorder.seen.borrow();
    let missing: Vec<_> = Op::NAMES.iter().filter(|name| !seen.contains(*name)).collect();
    assert!(missing.is_empty(), "no case runs {missing:?}");
}

#[test]
#[should_panic(expected = "`out` is F32[2 x 3], and must be F32[2 x 4]")]
fn a_wrong_shape_panics_even_in_a_dry_run() {
    let device: &dyn Backend = &Dry::default();
    let [a, b, out] =
        [(2, 3), (3, 4), (2, 3)].map(|(rows, cols)| device.allocate(rows, cols, Dtype::F32).unwrap());
    device.run(Matmul::new(&a, &b, &out)).unwrap();
}

#[test]
#[should_panic(expected = "`out` is F32[2 x 3], and is not contiguous")]
fn a_range_of_columns_is_refused_where_rows_must_be_contiguous() {
    let device: &dyn Backend = &Dry::default();
    let [x, wide] = [3, 4].map(|cols| device.allocate(2, cols, Dtype::F32).unwrap());
    device
        .run(Activate { activation: Activation::Relu, x: &x, up: None, out: &wide.col_range(0..3) })
        .unwrap();
}
