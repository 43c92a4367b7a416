//! The conformance case of GEMMs with a quantised weight, plain and grouped.

use anyhow::Result;
use quant::{Codebook, Format, Scale, Scaling, Scheme};

use super::{Case, Fixture, GroupedMatmul, Matmul};
use crate::{Dtype, Tensor};

pub(super) const CASE: Case = Case { name: "quantised matmul", run: case };

fn case(fixture: &Fixture) -> Result<Vec<Tensor>> {
    let [nf4, _, _, nested_fp4, int8] = Scheme::ALL.map(|scheme| scheme.format(4));
    let mut results = Vec::new();
    for format in [nf4, nested_fp4, int8, Format::for_runs(Codebook::E4m3, &[]), Format::MXFP4] {
        // Rows of the first weight start in the middle of a byte, and those of the second in the middle of a block.
        for shape in [(3, 27, 101), (7, 1100, 80), (5, 70, 1152)] {
            results.extend(plain(fixture, format, shape)?);
        }
        results.extend(grouped(fixture, format, &[2, 9, 9, 30], (64, 192))?);
    }
    // A GPU of two multiprocessors, as the simulated one is, decodes these in two parts.
    results.extend(plain(fixture, nf4, (1, 1400, 1520))?);
    results.extend(grouped(fixture, nf4, &[0, 1, 1, 2], (704, 1024))?);
    Ok(results)
}

/// Runs a layer's GEMMs in both directions.
fn plain(fixture: &Fixture, format: Format, (m, rows, cols): (usize, usize, usize)) -> Result<[Tensor; 2]> {
    let Fixture { device, dtype, .. } = *fixture;
    let (weight, bias) = (random(fixture, format, rows * cols)?, fixture.random(1, rows, dtype)?);
    let (x, y) = (fixture.random(m, cols, dtype)?, fixture.output(m, rows, dtype)?);
    let op = Matmul { b_format: Some(format), ..Matmul::new(&x, &weight, &y) };
    device.run(Matmul { transpose_b: true, bias: Some(&bias), ..op })?;
    let (d_y, d_x) = (fixture.random(m, rows, dtype)?, fixture.random(m, cols, Dtype::F32)?);
    device.run(Matmul { a: &d_y, addend: Some(&d_x), out: &d_x, ..op })?;
    Ok([y, d_x])
}

fn grouped(fixture: &Fixture, format: Format, starts: &[u32], (n, k): (usize, usize)) -> Result<Vec<Tensor>> {
    let Fixture { device, dtype, .. } = *fixture;
    let (group, m) = fixture.expert_group(starts)?;
    let (weights, x) = (random(fixture, format, group.experts() * n * k)?, fixture.random(m, k, dtype)?);
    let bias = fixture.random(group.experts(), n, dtype)?;
    let run = |transpose: bool| {
        let out = fixture.random(m, n, dtype)?;
        let op = GroupedMatmul::new(&group, &x, &weights, &out);
        device.run(GroupedMatmul {
            format: Some(format),
            transpose,
            bias: transpose.then_some(&bias),
            ..op
        })?;
        Ok(out)
    };
    [false, true].into_iter().map(run).collect()
}

fn random(fixture: &Fixture, format: Format, len: usize) -> Result<Tensor> {
    let values = format.codebook.values();
    let finite = |code: u32| if values[code as usize].is_nan() { 0 } else { code as u8 };
    let codes: Vec<u8> = fixture.integers(len, values.len()).into_iter().map(finite).collect();
    let scale_at = |element: usize| match format.scaling {
        Scaling::Float { .. } => Scale::Float(fixture.uniform()),
        Scaling::Exponent => Scale::Exponent(124 + fixture.integers(1, 4)[0] as u8),
        Scaling::Nested => Scale::Nested {
            code: fixture.integers(1, 256)[0] as u8,
            absmax: 0.5 / (1 << (element / format.super_block_len() % 3)) as f32,
            offset: 0.7,
        },
    };
    let mut stored = vec![0; format.bytes(len)];
    format.pack(&codes, scale_at, &mut stored);
    fixture.words(&stored)
}
