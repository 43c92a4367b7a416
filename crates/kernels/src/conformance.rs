//! Runs each operation on a back end and on [`Reference`], with the same seeded inputs, and compares the results.
//!
//! Sizes are chosen to leave remainders in every tile, block and chunk. Outputs start as NaN, so an element that
//! is not written, or an old value that is read, shows.

use std::cell::Cell;

use anyhow::{Context, Result, ensure};

use crate::{
    Activation, AdamW, Attention, Backend, Dropout, Dtype, Gradient, Matmul, Norm, NormGradients, NormKind,
    Qkv, Reference, RowGroups, Sequences, TARGET_STATS, Tensor, fold_in,
};

/// Largest error allowed, as a share of the result's largest element. fp32: sums of up to a few thousand terms,
/// each rounded to 2⁻²⁴. bf16: one rounding to 2⁻⁸ on each side, and attention's of its probabilities.
pub const FP32_TOLERANCE: f32 = 5e-6;
const BF16_TOLERANCE: f32 = 1.2e-2;

type Case = fn(&Bench) -> Result<Vec<Tensor>>;

const CASES: [(&str, Case); 11] = [
    ("matrix products", matmul),
    ("dropout and sums", combine),
    ("row lookups", lookups),
    ("norms", norms),
    ("activations", activations),
    ("rotary positions", rotary),
    ("attention", |bench| attention(bench, None)),
    ("attention with dropout", |bench| attention(bench, Some(0.2))),
    ("cross-entropy", cross_entropy),
    ("gradient norm", sum_squares),
    ("AdamW", adamw),
];

/// The outcome of every case with operands of `dtype`, by name. A failure does not stop the rest.
pub fn check(device: &dyn Backend, dtype: Dtype) -> Vec<(&'static str, Result<()>)> {
    names().map(|name| (name, check_one(device, dtype, name, FP32_TOLERANCE))).collect()
}

pub fn names() -> impl Iterator<Item = &'static str> {
    CASES.iter().map(|&(name, _)| name)
}

/// One of [`names`], for a device whose fp32 results have a precision of their own.
pub fn check_one(device: &dyn Backend, dtype: Dtype, name: &str, fp32_tolerance: f32) -> Result<()> {
    let (_, case) = CASES.iter().find(|case| case.0 == name).context("there is no such case")?;
    let plain = Reference::default();
    let run = |device| case(&Bench { device, dtype, draws: Cell::new(0) });
    for (number, (got, want)) in run(device)?.iter().zip(run(&plain)?).enumerate() {
        let tolerance = if want.dtype() == Dtype::F32 { fp32_tolerance } else { BF16_TOLERANCE };
        let (got, want) = (device.read(got)?, plain.read(&want)?);
        let bound = tolerance * want.iter().fold(0.0, |largest, x| x.abs().max(largest));
        for (i, (got, want)) in got.iter().zip(&want).enumerate() {
            ensure!((got - want).abs() <= bound, "output {number}, element {i}: {got}, expected {want}");
        }
    }
    Ok(())
}

/// Makes a case's operands, the same on every device.
struct Bench<'a> {
    device: &'a dyn Backend,
    dtype: Dtype,
    draws: Cell<u64>,
}

impl Bench<'_> {
    fn draw(&self) -> u64 {
        fold_in(7, self.draws.replace(self.draws.get() + 1))
    }

    fn filled(&self, rows: usize, cols: usize, dtype: Dtype, value: impl Fn() -> f32) -> Result<Tensor> {
        let tensor = self.device.allocate(rows, cols, dtype)?;
        self.device.write(&(0..rows * cols).map(|_| value()).collect::<Vec<_>>(), &tensor)?;
        Ok(tensor)
    }

    /// Uniform in (-1, 1).
    fn uniform(&self) -> f32 {
        (self.draw() >> 40) as f32 / (1 << 23) as f32 - 1.0
    }

    fn random(&self, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
        self.filled(rows, cols, dtype, || 2.0 * self.uniform())
    }

    fn output(&self, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
        self.filled(rows, cols, dtype, || f32::NAN)
    }

    fn gradient(&self, cols: usize, accumulate: bool) -> Result<Gradient> {
        let tensor =
            if accumulate { self.random(1, cols, Dtype::F32) } else { self.output(1, cols, Dtype::F32) }?;
        Ok(Gradient { tensor, accumulate })
    }

    fn below(&self, count: usize, bound: usize) -> Vec<u32> {
        (0..count).map(|_| (self.draw() % bound as u64) as u32).collect()
    }

    fn token_keys(&self, tokens: usize) -> Result<Tensor> {
        Ok(self.device.indices(&self.below(2 * tokens, 1 << 32))?.reshape(tokens, 2))
    }
}

fn matmul(bench: &Bench) -> Result<Vec<Tensor>> {
    let (device, dtype, mut results) = (bench.device, bench.dtype, Vec::new());
    for (m, n, k) in [(1, 1, 1), (7, 27, 101), (50, 128, 64), (7, 331, 1100), (1301, 18, 9)] {
        for (transpose_a, transpose_b) in [(false, false), (false, true), (true, false)] {
            // Operands are ranges of wider matrices, as the parts of a fused weight are.
            let operand = |rows: usize, cols: usize, flip| -> Result<Tensor> {
                let (rows, cols) = if flip { (cols, rows) } else { (rows, cols) };
                Ok(bench.random(rows, 2 * cols, dtype)?.col_range(cols..2 * cols))
            };
            let (a, b, bias) =
                (operand(m, k, transpose_a)?, operand(k, n, transpose_b)?, bench.random(1, n, dtype)?);
            let product = Matmul { transpose_a, transpose_b, ..Matmul::new(&a, &b) };
            let (biased, summed) = (bench.output(m, n, dtype)?, bench.output(m, n, Dtype::F32)?);
            let (residual, wide) = (bench.random(m, n, Dtype::F32)?, bench.random(m, n + 4, Dtype::F32)?);
            device.matmul(Matmul { bias: Some(&bias), ..product }, &biased)?;
            device.matmul(Matmul { bias: Some(&bias), addend: Some(&residual), ..product }, &summed)?;
            let (part, narrow) = (wide.col_range(4..n + 4), bench.random(m, n, dtype)?);
            device.matmul(Matmul { scale: 0.5, addend: Some(&part), ..product }, &part)?;
            device.matmul(Matmul { addend: Some(&narrow), ..product }, &narrow)?;
            results.extend([biased, summed, wide, narrow]);
        }
    }
    Ok(results)
}

fn combine(bench: &Bench) -> Result<Vec<Tensor>> {
    let (device, dtype, mut results) = (bench.device, bench.dtype, Vec::new());
    for (rows, cols) in [(150, 101), (1, 70_001)] {
        let (x, residual) = (bench.random(rows, cols, dtype)?, bench.random(rows, cols, Dtype::F32)?);
        let (dropped, zeroed) = (bench.output(rows, cols, dtype)?, bench.output(rows, cols, dtype)?);
        let token_keys = &bench.token_keys(rows)?;
        let dropout = Some(Dropout { rate: 0.3, site: 5, token_keys });
        device.combine(&residual, dropout, None, &dropped)?;
        device.combine(&x, dropout, Some(&residual), &residual)?;
        device.zero(&zeroed)?;
        for accumulate in [false, true] {
            let total = bench.gradient(cols, accumulate)?;
            device.sum_rows(&x, &total)?;
            results.push(total.tensor);
        }
        results.extend([dropped, residual, zeroed]);
    }
    Ok(results)
}

fn lookups(bench: &Bench) -> Result<Vec<Tensor>> {
    let (device, lookup) = (bench.device, bench.below(90, 20));
    let (table, rows) = (bench.random(23, 61, bench.dtype)?, device.indices(&lookup)?);
    let (found, summed) = (bench.output(90, 61, bench.dtype)?, bench.random(90, 61, Dtype::F32)?);
    device.gather_rows(&table, &rows, None, &found)?;
    device.gather_rows(&table, &rows, Some(&summed), &summed)?;
    let d_table = bench.random(23, 61, Dtype::F32)?;
    device.scatter_rows(&found, &RowGroups::new(device, &lookup, Some(3))?, &d_table)?;
    device.scatter_rows(&found.row_range(0..1), &RowGroups::new(device, &[3], Some(3))?, &d_table)?;
    Ok(vec![found, summed, d_table])
}

fn norms(bench: &Bench) -> Result<Vec<Tensor>> {
    let (device, dtype, mut results) = (bench.device, bench.dtype, Vec::new());
    let cases = [
        (NormKind::Layer, 150, 60, true),
        (NormKind::Layer, 3, 1100, false),
        (NormKind::Layer, 61, 1100, true),
        (NormKind::Rms, 131, 14, true),
    ];
    for (kind, rows, width, affine) in cases {
        let (weight, bias) = (bench.random(1, width, dtype)?, bench.random(1, width, dtype)?);
        let biased = affine && kind == NormKind::Layer;
        let norm =
            Norm { kind, epsilon: 1e-2, weight: affine.then_some(&weight), bias: biased.then_some(&bias) };
        let x = bench.random(rows, width, if kind == NormKind::Rms { dtype } else { Dtype::F32 })?;
        let (out, stats) = (bench.output(rows, width, dtype)?, bench.output(rows, 2, Dtype::F32)?);
        device.norm(norm, &x, &out, &stats)?;

        let (d_out, d_x) = (bench.random(rows, width, dtype)?, bench.random(rows, width, Dtype::F32)?);
        let (d_weight, d_bias) = (bench.gradient(width, !affine)?, bench.gradient(width, true)?);
        let to = NormGradients {
            d_x: &d_x,
            addend: Some(&d_x),
            d_weight: affine.then_some(&d_weight),
            d_bias: biased.then_some(&d_bias),
        };
        device.norm_backward(norm, &x, &stats, &d_out, to)?;
        let in_place = NormGradients { d_x: &d_out, addend: None, d_weight: None, d_bias: None };
        device.norm_backward(norm, &x, &stats, &d_out, in_place)?;
        results.extend([out, stats, d_x, d_out, d_weight.tensor, d_bias.tensor]);
    }
    Ok(results)
}

fn activations(bench: &Bench) -> Result<Vec<Tensor>> {
    let (device, dtype, mut results) = (bench.device, bench.dtype, Vec::new());
    for f in [Activation::Relu, Activation::Gelu, Activation::GeluTanh, Activation::Silu] {
        // The larger spread saturates every exponential.
        for (gated, spread) in [(false, 4.0), (true, 4.0), (true, 300.0)] {
            let x = bench.filled(23, 101, dtype, || spread * bench.uniform())?;
            let (up, d_out, out) =
                (bench.random(23, 101, dtype)?, bench.random(23, 101, dtype)?, bench.output(23, 101, dtype)?);
            device.activate(f, &x, gated.then_some(&up), &out)?;
            device.activate_backward(f, &x, gated.then_some(&up), &d_out)?;
            results.extend([out, x, up, d_out]);
        }
    }
    Ok(results)
}

fn rotary(bench: &Bench) -> Result<Vec<Tensor>> {
    let mut results = Vec::new();
    for (head_dim, backward) in [(14, false), (64, true)] {
        let (x, table) =
            (bench.random(70, 3 * head_dim, bench.dtype)?, bench.random(9, head_dim, Dtype::F32)?);
        bench.device.rotate(&x, &table, &bench.device.indices(&bench.below(70, 9))?, backward)?;
        results.push(x);
    }
    Ok(results)
}

fn attention(bench: &Bench, dropout_rate: Option<f32>) -> Result<Vec<Tensor>> {
    let (device, dtype, mut results) = (bench.device, bench.dtype, Vec::new());
    let cases: [(&[usize], _, _, _, _); 6] = [
        (&[1, 2, 37], 6, 2, 14, None),
        (&[203, 64], 2, 1, 64, None),
        (&[5, 230], 2, 2, 10, Some(11)),
        (&[150], 1, 1, 80, Some(70)),
        (&[40, 1, 17, 9, 2], 4, 2, 128, None),
        (&[3; 131], 2, 1, 8, None),
    ];
    for (lengths, heads, kv_heads, head_dim, window) in cases {
        let sequences = &Sequences::new(device, lengths.iter().copied())?;
        let (tokens, width, kv_width) = (sequences.tokens(), heads * head_dim, kv_heads * head_dim);
        let token_keys = &bench.token_keys(tokens)?;
        let dropout = dropout_rate.map(|rate| Dropout { rate, site: 9, token_keys });
        let scale = (head_dim as f32).powf(-0.5);
        let attention = Attention { sequences, heads, kv_heads, head_dim, scale, window, dropout };
        let triple = |make: &dyn Fn(usize) -> Result<Tensor>| -> Result<Qkv> {
            Ok(Qkv { q: make(width)?, k: make(kv_width)?, v: make(kv_width)? })
        };
        let qkv = triple(&|cols| bench.random(tokens, cols, dtype))?;
        let d_qkv = triple(&|cols| bench.output(tokens, cols, dtype))?;
        let (out, stats) = (bench.output(tokens, width, dtype)?, bench.output(tokens, heads, Dtype::F32)?);
        device.attention(attention, &qkv, &out, &stats)?;
        device.attention_backward(
            attention,
            &qkv,
            &out,
            &stats,
            &bench.random(tokens, width, dtype)?,
            &d_qkv,
        )?;
        results.extend([out, d_qkv.q, d_qkv.k, d_qkv.v]);
    }
    Ok(results)
}

fn cross_entropy(bench: &Bench) -> Result<Vec<Tensor>> {
    let mut results = Vec::new();
    for (rows, vocabulary, gradient_scale) in [(60, 5, None), (14, 5003, Some(0.25))] {
        // Whole numbers, so that some rows tie for the largest logit.
        let logits = bench.filled(rows, vocabulary, bench.dtype, || (4.0 * bench.uniform()).round())?;
        let (targets, stats) = (bench.below(rows, vocabulary), bench.output(rows, TARGET_STATS, Dtype::F32)?);
        bench.device.cross_entropy(&logits, &bench.device.indices(&targets)?, gradient_scale, &stats)?;
        results.extend([logits, stats]);
    }
    Ok(results)
}

fn sum_squares(bench: &Bench) -> Result<Vec<Tensor>> {
    let total = |len| {
        let out = bench.output(1, 1, Dtype::F32)?;
        bench.device.sum_squares(&bench.random(1, len, Dtype::F32)?, &out).map(|()| out)
    };
    [1, 61, 150_001].into_iter().map(total).collect()
}

fn adamw(bench: &Bench) -> Result<Vec<Tensor>> {
    const LEN: usize = 70_003;
    let update = AdamW {
        clip: 0.7,
        one_minus_beta1: 0.2,
        one_minus_beta2: 0.05,
        decay: 0.99,
        step_size: 0.1,
        variance_correction: 1.5,
        epsilon: 1e-2,
    };
    let vector = || bench.random(1, LEN, Dtype::F32);
    let (gradient, weights, m) = (vector()?, vector()?, vector()?);
    let v = bench.filled(1, LEN, Dtype::F32, || bench.uniform().abs())?;
    let copy = (bench.dtype == Dtype::Bf16).then(|| bench.output(1, LEN, Dtype::Bf16)).transpose()?;
    bench.device.adamw(update, &gradient, &weights, [&m, &v], copy.as_ref())?;
    Ok([weights, m, v].into_iter().chain(copy).collect())
}
