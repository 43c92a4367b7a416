//! Tests every instruction set that this machine has against the reference.

use shardtune_kernels::{Backend, Cpu, Dtype, Isa, Matmul, conformance, fold_in};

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
            for (isa, dtype) in
                Isa::available().into_iter().flat_map(|isa| [(isa, Dtype::F32), (isa, Dtype::Bf16)])
            {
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
