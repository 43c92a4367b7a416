//! The machine's peak FLOP/s at this moment.

use super::Precision;

#[cfg(not(target_arch = "x86_64"))]
pub(super) fn measure_flops(_: Precision) -> Option<f64> {
    None
}

/// Runs a bare loop of the widest multiply-add on all cores at once, for a few hundredths of a second.
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
pub(super) fn measure_flops(precision: Precision) -> Option<f64> {
    const ITERATIONS: u64 = 10_000_000;
    /// This many independent sums are enough to hide the latency of either instruction.
    const SUMS: f64 = 14.0;

    macro_rules! bare_loop {
        ($instruction:literal, $register:literal) => {
            // SAFETY: it is chosen only where the processor has the instruction, touches no memory,
            // and changes only registers that a call may change.
            || unsafe {
                std::arch::asm!(
                    "vzeroall",
                    "2:",
                    ".irp sum, 0,1,2,3,4,5,6,7,8,9,10,11,12,13",
                    concat!($instruction, " ", $register, "\\sum, ", $register, "14, ", $register, "15"),
                    ".endr",
                    "dec rax",
                    "jnz 2b",
                    inout("rax") ITERATIONS => _,
                    clobber_abi("C"),
                )
            }
        };
    }
    let (run, flops): (fn(), f64) = if precision == Precision::Bf16 && is_x86_feature_detected!("avx512bf16")
    {
        (bare_loop!("vdpbf16ps", "zmm"), 64.0)
    } else if is_x86_feature_detected!("avx512f") {
        (bare_loop!("vfmadd231ps", "zmm"), 32.0)
    } else if is_x86_feature_detected!("fma") {
        (bare_loop!("vfmadd231ps", "ymm"), 16.0)
    } else {
        return None;
    };
    let seconds = time_on_every_core(run)?;
    Some(seconds.iter().map(|seconds| ITERATIONS as f64 * SUMS * flops / seconds).sum())
}

/// The threads are pinned and start together, since the scheduler would take longer to spread them than they run.
#[cfg(target_arch = "x86_64")]
fn time_on_every_core(run: fn()) -> Option<Vec<f64>> {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    let allowed = sched_getaffinity(None).ok()?;
    let count = std::thread::available_parallelism().ok()?.get();
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).take(count).collect();
    let barrier = std::sync::Barrier::new(cores.len());
    let time_on = |core: usize| {
        let mut only = CpuSet::new();
        only.set(core);
        let pinned = sched_setaffinity(None, &only);
        barrier.wait();
        let began = std::time::Instant::now();
        run();
        pinned.ok().map(|()| began.elapsed().as_secs_f64())
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = cores.iter().map(|&core| scope.spawn(move || time_on(core))).collect();
        threads.into_iter().map(|thread| thread.join().ok()?).collect()
    })
}
