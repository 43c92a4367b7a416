//! Every instruction set that this machine has, against the plain definitions.

use shardtune_kernels::{Cpu, Dtype, Isa, conformance};

#[test]
fn every_kernel_matches_its_plain_twin() {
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
