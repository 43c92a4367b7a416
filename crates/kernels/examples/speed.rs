//! Measures the GFLOP/s of GEMM, attention and the delta rule on one core, at the shapes of the benchmark's models.
//!
//! `cargo run --release -p shardtune-kernels --example speed [fp32] [mixers] [TOKENS]`

use std::time::Instant;

use anyhow::Result;
use shardtune_kernels::{
    Attention, AttentionBackward, AttentionParams, Backend, Cpu, DeltaHeads, DeltaParams, DeltaRule,
    DeltaRuleBackward, Dtype, Gates, Isa, KeyRanges, Matmul, Qkv, Scale, Sequences, Tensor, fold_in,
};

/// Each linear layer's `out_features` and `in_features`.
const LAYERS: [(usize, usize); 9] = [
    (576, 576),
    (192, 576),
    (1536, 576),
    (576, 1536),
    (49152, 576),
    (1024, 1024),
    (4096, 1024),
    (1024, 4096),
    (262_208, 640),
];
/// The weights take this much, so that each GEMM finds them in no cache, as in training.
const WEIGHT_BYTES: usize = 64 << 20;

fn main() -> Result<()> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let dtype = if words.iter().any(|word| word == "fp32") { Dtype::F32 } else { Dtype::Bf16 };
    let tokens = words.iter().find_map(|word| word.parse().ok()).unwrap_or(1024);
    let cpu = Cpu::new(Isa::choose()?, 1)?;
    println!(
        "{}, {dtype:?}, {tokens} tokens\n{:>14} {:>8} {:>8} {:>8}",
        cpu.describe(),
        "",
        "forward",
        "d_x",
        "d_W"
    );
    if !words.iter().any(|word| word == "mixers") {
        LAYERS.into_iter().try_for_each(|(outputs, inputs)| linear(&cpu, dtype, tokens, outputs, inputs))?;
    }
    let length = tokens.min(512);
    // Whole rows, answers after a shared prefix, and decoding.
    for shape in [(tokens / length, length, length), (1, 150, 1150), (16, 1, 1000)] {
        attention(&cpu, dtype, shape)?;
    }
    delta_rule(&cpu, dtype, tokens)
}

fn random(cpu: &Cpu, rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
    // The rows repeat after a few, because drawing the largest matrices would take longer than timing them.
    let period = rows.min(61);
    let values: Vec<f32> =
        (0..period * cols).map(|i| (fold_in(1, i as u64) % 2001) as f32 / 1000.0 - 1.0).collect();
    let tensor = cpu.allocate(rows, cols, dtype)?;
    for first in (0..rows).step_by(period) {
        let part = tensor.row_range(first..rows.min(first + period));
        cpu.write(&values[..part.len()], &part)?;
    }
    Ok(tensor)
}

/// Returns the median speed of the calls that fit in a fifth of a second.
fn gigaflops(operations: usize, mut run: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    let mut seconds = Vec::new();
    while seconds.iter().sum::<f64>() < 0.2 {
        let start = Instant::now();
        run(seconds.len())?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    seconds.sort_by(f64::total_cmp);
    Ok(operations as f64 / seconds[seconds.len() / 2] / 1e9)
}

fn linear(cpu: &Cpu, dtype: Dtype, tokens: usize, outputs: usize, inputs: usize) -> Result<()> {
    let copies =
        WEIGHT_BYTES.div_ceil(outputs * inputs * dtype.bytes()).min(WEIGHT_BYTES / (outputs * inputs)).max(1);
    let weights = random(cpu, copies * outputs, inputs, dtype)?;
    let d_weights = random(cpu, copies * outputs, inputs, Dtype::F32)?;
    let copy =
        |all: &Tensor, call: usize| all.row_range(call % copies * outputs..(call % copies + 1) * outputs);
    let (x, d_y) = (random(cpu, tokens, inputs, dtype)?, random(cpu, tokens, outputs, dtype)?);
    let (y, d_x) = (random(cpu, tokens, outputs, dtype)?, random(cpu, tokens, inputs, Dtype::F32)?);
    let operations = 2 * tokens * outputs * inputs;
    let speeds = [
        gigaflops(operations, |call| {
            cpu.run(Matmul { transpose_b: true, ..Matmul::new(&x, &copy(&weights, call), &y) })
        })?,
        gigaflops(operations, |call| cpu.run(Matmul::new(&d_y, &copy(&weights, call), &d_x)))?,
        gigaflops(operations, |call| {
            cpu.run(Matmul { transpose_a: true, ..Matmul::new(&d_y, &x, &copy(&d_weights, call)) })
        })?,
    ];
    println!("{outputs:>7} x {inputs:<4} {:8.1} {:8.1} {:8.1}", speeds[0], speeds[1], speeds[2]);
    Ok(())
}

/// Counts only the FLOPs below the diagonal, and none that are recomputed.
fn attention(cpu: &Cpu, dtype: Dtype, (count, queries, keys): (usize, usize, usize)) -> Result<()> {
    println!("attention, {count} x {queries} queries over {keys} keys");
    let sequences = &Sequences::new(cpu, vec![queries; count])?;
    let key_ranges = KeyRanges::packed(cpu, vec![keys; count])?;
    for (heads, kv_heads, head_dim) in [(9, 3, 64), (16, 16, 64), (4, 1, 256)] {
        let params = AttentionParams {
            sequences,
            keys: Some(&key_ranges),
            heads,
            kv_heads,
            head_dim,
            scale: 0.125,
            softcap: None,
            window: None,
            dropout: None,
        };
        let like_q = || random(cpu, count * queries, heads * head_dim, dtype);
        let like_k = || random(cpu, count * keys, kv_heads * head_dim, dtype);
        let qkv = || anyhow::Ok(Qkv { q: like_q()?, k: like_k()?, v: like_k()? });
        let (qkv, d_qkv) = (&qkv()?, &qkv()?);
        let (out, d_out) = (&like_q()?, &like_q()?);
        let lse = &cpu.allocate(out.rows(), heads, Dtype::F32)?;
        let op = Attention { params, qkv, out, lse };
        let operations = 2 * out.len() * (2 * keys - queries);
        let forward = gigaflops(operations, |_| cpu.run(op))?;
        let backward =
            gigaflops(2 * operations, |_| cpu.run(AttentionBackward { forward: op, d_out, d_qkv }))?;
        println!("{:>14} {forward:8.1} {backward:8.1}", format!("{heads}/{kv_heads} heads"));
    }
    Ok(())
}

/// Counts only the three products with the state that a token needs, and not those within a chunk.
fn delta_rule(cpu: &Cpu, dtype: Dtype, tokens: usize) -> Result<()> {
    let (length, heads) =
        (tokens.min(512), DeltaHeads { key_heads: 16, value_heads: 16, key_dim: 128, value_dim: 128 });
    let sequences = &Sequences::new(cpu, vec![length; tokens / length])?;
    let like = || random(cpu, sequences.tokens(), heads.value_size(), dtype);
    let qkv = || anyhow::Ok(Qkv { q: like()?, k: like()?, v: like()? });
    let gates = || Gates::allocate(cpu, sequences.tokens(), heads.value_heads);
    let (qkv, d_qkv, gates, d_gates) = (&qkv()?, &qkv()?, &gates()?, &gates()?);
    cpu.run(Scale::in_place(&qkv.k, 0.1))?;
    for gate in [&gates.log_decay, &gates.log_beta] {
        cpu.write(&vec![-0.1; gate.len()], gate)?;
    }
    let (params, out, d_out) =
        (DeltaParams { sequences, heads, scale: 0.1, qkv, gates, carried: None }, &like()?, &like()?);
    let operations = 6 * out.len() * heads.key_dim;
    let forward = gigaflops(operations, |_| cpu.run(DeltaRule { params, out }))?;
    let backward =
        gigaflops(2 * operations, |_| cpu.run(DeltaRuleBackward { params, d_out, d_qkv, d_gates }))?;
    println!("{:>14} {forward:8.1} {backward:8.1}", "delta rule");
    Ok(())
}
