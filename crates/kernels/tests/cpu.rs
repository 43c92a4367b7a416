//! Tests every instruction set that this machine has against the reference, and that batching and threads change no bit.

use shardtune_kernels::{
    Attention, AttentionBackward, AttentionParams, Backend, Cpu, Dtype, Isa, KeyRanges, Matmul, Qkv,
    Sequences, Tensor, conformance, fold_in,
};

#[test]
fn every_kernel_matches_its_reference() {
    let mut failures = Vec::new();
    for (isa, threads) in Isa::available().into_iter().zip([3, 1].into_iter().cycle()) {
        let cpu = Cpu::new(isa, threads).unwrap();
        for dtype in [Dtype::F32, Dtype::Bf16] {
            for (case, outcome) in conformance::check(&cpu, dtype) {
                failures
                    .extend(outcome.err().map(|error| format!("{} {dtype:?} {case}: {error}", isa.name())));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// Sums of small whole numbers are exact in any order, so these can be too large for the reference.
#[test]
fn large_matmuls_are_exact() {
    let draw =
        |seed, len| -> Vec<f32> { (0..len as u64).map(|i| (fold_in(seed, i) % 3) as f32 - 1.0).collect() };
    // The cases are split among threads, split into two left blocks, and too deep to be packed at once, the last with
    // several right blocks.
    for (threads, m, n, k) in
        [(3, 131, 200, 300), (1, 1400, 3, 2100), (1, 71, 3, 120_001), (1, 36, 135, 120_001)]
    {
        let (a, b) = (draw(1, m * k), draw(2, k * n));
        for transpose_a in [false, true] {
            let left = |row: usize, at: usize| a[if transpose_a { at * m + row } else { row * k + at }];
            let entry = |i: usize| (0..k).map(|at| left(i / n, at) * b[at * n + i % n]).sum();
            let want: Vec<f32> = (0..m * n).map(entry).collect();
            for (isa, dtype) in every_isa_and_dtype() {
                let cpu = Cpu::new(isa, threads).unwrap();
                let tensor = |values: &[f32], rows: usize| {
                    let tensor = cpu.allocate(rows, values.len() / rows, dtype).unwrap();
                    cpu.write(values, &tensor).unwrap();
                    tensor
                };
                let (a, b) = (tensor(&a, if transpose_a { k } else { m }), tensor(&b, k));
                let out = cpu.allocate(m, n, Dtype::F32).unwrap();
                cpu.run(Matmul { transpose_a, ..Matmul::new(&a, &b, &out) }).unwrap();
                assert!(cpu.read(&out).unwrap() == want, "{} {dtype:?}, {m} x {n} x {k}", isa.name());
            }
        }
    }
}

fn random(cpu: &Cpu, seed: u64, rows: usize, cols: usize, dtype: Dtype) -> Tensor {
    let draw = |i: usize| (fold_in(seed, i as u64) % 2001) as f32 / 1000.0 - 1.0;
    let tensor = cpu.allocate(rows, cols, dtype).unwrap();
    cpu.write(&Vec::from_iter((0..rows * cols).map(draw)), &tensor).unwrap();
    tensor
}

fn bits(cpu: &Cpu, tensor: &Tensor) -> Vec<u32> {
    cpu.read(tensor).unwrap().into_iter().map(f32::to_bits).collect()
}

fn every_isa_and_dtype() -> impl Iterator<Item = (Isa, Dtype)> {
    Isa::available().into_iter().flat_map(|isa| [(isa, Dtype::F32), (isa, Dtype::Bf16)])
}

#[test]
fn a_matmul_row_has_the_same_bits_in_any_batch() {
    let (m, n, k) = (140, 75, 2101);
    for (isa, dtype) in every_isa_and_dtype() {
        let cpu = Cpu::new(isa, 2).unwrap();
        let (a, b) = (random(&cpu, 1, m, k, dtype), random(&cpu, 2, n, k, dtype));
        let last_rows = |rows: usize| {
            let (a, out) = (a.row_range(m - rows..m), cpu.allocate(rows, n, Dtype::F32).unwrap());
            cpu.run(Matmul { transpose_b: true, scale: 0.3, ..Matmul::new(&a, &b, &out) }).unwrap();
            bits(&cpu, &out)
        };
        let all = last_rows(m);
        for rows in [1, 4, 5, 6, 16] {
            assert!(all.ends_with(&last_rows(rows)), "{} {dtype:?}, {rows} rows", isa.name());
        }
    }
}

/// Returns the bits of the output, dQ, dK and dV of one KV head, whose queries are the last of 701 keys.
fn attention_bits(cpu: &Cpu, dtype: Dtype, queries: usize, window: Option<usize>) -> [Vec<u32>; 4] {
    let (len, heads, head_dim) = (701, 3, 21);
    let of_queries = |seed| random(cpu, seed, len, heads * head_dim, dtype).row_range(len - queries..len);
    let of_keys = |seed| random(cpu, seed, len, head_dim, dtype);
    let [qkv, d_qkv] =
        [1, 4].map(|seed| Qkv { q: of_queries(seed), k: of_keys(seed + 1), v: of_keys(seed + 2) });
    let (out, d_out) = (of_queries(7), of_queries(8));
    let params = AttentionParams {
        sequences: &Sequences::new(cpu, [queries]).unwrap(),
        keys: Some(&KeyRanges::packed(cpu, [len]).unwrap()),
        heads,
        kv_heads: 1,
        head_dim,
        scale: 0.4,
        softcap: None,
        window,
        dropout: None,
    };
    let forward =
        Attention { params, qkv: &qkv, out: &out, lse: &cpu.allocate(queries, heads, Dtype::F32).unwrap() };
    cpu.run(forward).unwrap();
    cpu.run(AttentionBackward { forward, d_out: &d_out, d_qkv: &d_qkv }).unwrap();
    [&out, &d_qkv.q, &d_qkv.k, &d_qkv.v].map(|tensor| bits(cpu, tensor))
}

#[test]
fn attention_has_the_same_bits_with_any_threads_and_prefix() {
    for (isa, dtype) in every_isa_and_dtype() {
        let [one, three] = [1, 3].map(|threads| Cpu::new(isa, threads).unwrap());
        for window in [None, Some(300), Some(9)] {
            let [all, ..] = attention_bits(&one, dtype, 701, window);
            for queries in [701, 390, 5, 1] {
                let case = format!("{} {dtype:?}, {queries} queries, window {window:?}", isa.name());
                let results = attention_bits(&one, dtype, queries, window);
                assert!(all.ends_with(&results[0]), "a prefix changes the output: {case}");
                assert!(results == attention_bits(&three, dtype, queries, window), "threads differ: {case}");
            }
        }
    }
}
