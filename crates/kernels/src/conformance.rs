//! Runs each operation's test cases on a back end and on [`Reference`], with the same inputs, and compares the results.

use anyhow::{Context, Result, anyhow, ensure};

use crate::ops::{Fixture, cases};
use crate::{Backend, Dtype, Reference};

/// The largest error allowed in an fp32 result, as a share of its largest element. It covers sums of up to a few
/// thousand terms, each rounded to 2⁻²⁴.
pub const FP32_TOLERANCE: f32 = 5e-6;
/// The same bound for a bf16 result. Each side rounds once to 2⁻⁸, and attention also rounds its probabilities.
const BF16_TOLERANCE: f32 = 1.2e-2;

/// Returns the name and outcome of every case, with operands of `dtype`. A failure does not stop the rest.
pub fn check(device: &dyn Backend, dtype: Dtype) -> Vec<(&'static str, Result<()>)> {
    names().map(|name| (name, check_one(device, dtype, name, FP32_TOLERANCE))).collect()
}

/// Runs every case and compares nothing, for a device that only takes note of what it is given.
pub fn run_all(device: &dyn Backend, dtype: Dtype) -> Result<()> {
    cases().try_for_each(|case| (case.run)(&Fixture::new(device, dtype)).map(drop))
}

pub fn names() -> impl Iterator<Item = &'static str> {
    cases().map(|case| case.name)
}

/// Runs one of the cases in [`names`], for a device whose fp32 results need a tolerance of their own.
pub fn check_one(device: &dyn Backend, dtype: Dtype, name: &str, fp32_tolerance: f32) -> Result<()> {
    let case = cases().find(|case| case.name == name).context("there is no such case")?;
    let reference = Reference::default();
    let actual = (case.run)(&Fixture::new(device, dtype))?;
    let expected = (case.run)(&Fixture::new(&reference, dtype))?;
    for (output, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
        let tolerance = if expected.dtype() == Dtype::F32 { fp32_tolerance } else { BF16_TOLERANCE };
        ensure_close(&device.read(actual)?, &reference.read(expected)?, tolerance)
            .map_err(|error| anyhow!("output {output}, {error}"))?;
    }
    Ok(())
}

/// Fails if an element is off by more than `tolerance` times the largest expected element, or is NaN.
pub fn ensure_close(actual: &[f32], expected: &[f32], tolerance: f32) -> Result<()> {
    assert_eq!(actual.len(), expected.len());
    let bound = tolerance * expected.iter().fold(0.0, |largest, x| x.abs().max(largest));
    for (i, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        ensure!((actual - expected).abs() <= bound, "element {i}: {actual}, expected {expected}");
    }
    Ok(())
}
