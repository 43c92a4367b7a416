//! The conformance case of GEMMs with a quantised weight, plain and grouped.

use anyhow::Result;
use quant::{Codebook, Format, Scale, Scaling, Scheme};

use super::{Case, Fixture, GroupedMatmul, Matmul};
use crate::{Dtype, Tensor};

pub(super) const CASE: Case = Case { name: "quantised matmul", run: case };

fn case(fixture: &Fixture) -> Result<Vec<Tensor>> {
    let Fixture { device, dtype, .. } = *fixture;
    let [nf4, _, _, nested_fp4, int8] = Scheme::ALL.map(|scheme| scheme.format(4));
    let fp8 = Format::for_runs(Codebook::E4m3, &[]);
    let mut results = Vec::new();
    for format in [nf4, nested_fp4, int8, fp8, Format::MXFP4] {
        // Rows of the first weight start in the middle of a byte, and those of the second in the middle of a block.
        for (m, rows, cols) in [(3, 27, 101), (7, 1100, 80), (5, 70, 1152)] {
            let (weight, bias) = (random(fixture, format, rows * cols)?, fixture.random(1, rows, dtype)?);
            let (x, y) = (fixture.random(m, cols, dtype)?, fixture.output(m, rows, dtype)?);
            let op = Matmul { b_format: Some(format), ..Matmul::new(&x, &weight, &y) };
            device.run(Matmul { transpose_b: true, bias: Some(&bias), ..op })?;
            let (d_y, d_x) = (fixture.random(m, rows, dtype)?, fixture.random(m, cols, Dtype::F32)?);
            device.run(Matmul { a: &d_y, addend: Some(&d_x), out: &d_x, ..op })?;
            results.extend([y, d_x]);
        }
        let ((group, m), (n, k)) = (fixture.expert_group(&[2, 9, 9, 30])?, (64, 192));
        let (weights, x) = (random(fixture, format, 3 * n * k)?, fixture.random(m, k, dtype)?);
        for transpose in [false, true] {
            let out = fixture.random(m, n, dtype)?;
            let op = GroupedMatmul::new(&group, &x, &weights, &out);
            device.run(GroupedMatmul { format: Some(format), transpose, ..op })?;
            results.push(out);
        }
    }
    Ok(results)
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
