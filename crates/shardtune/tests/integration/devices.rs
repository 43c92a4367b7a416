//! Choosing a device, and `doctor`, on a machine where no GPU is visible. `cargo xtask gpu-sim` has the rest.

use crate::common::Sandbox;

const FAILED: i32 = 1;

#[test]
fn asking_for_a_gpu_that_is_not_there_starts_nothing() {
    let sandbox = Sandbox::new();
    sandbox.sft("opt", "--device cuda").run().failed(FAILED, "--device cuda needs an NVIDIA GPU");
    sandbox.sft("opt", "--gpu_ids 0,1").run().failed(FAILED, "--gpu_ids needs an NVIDIA GPU");
    assert!(!sandbox.path("out").exists());
}

#[test]
fn a_job_for_gpus_warns_when_it_falls_back_to_the_cpu() {
    let says = |flags: &str| {
        let run = Sandbox::new().sft("opt", &format!("--max_steps 1 --multi_gpu {flags}")).succeeds();
        run.stderr.contains("none is visible, so it runs on the CPU")
    };
    assert!(says("") && !says("--device cpu"));
}

#[test]
fn the_flags_of_gpus_change_nothing_on_the_cpu() {
    let weights = |flags: &str| {
        let sandbox = Sandbox::new();
        sandbox.sft("opt", &format!("--max_steps 2 --bf16 false {flags}")).succeeds();
        std::fs::read(sandbox.path("out/model.safetensors")).unwrap()
    };
    assert!(
        weights("--device auto") == weights("--use_cpu --gpu_ids 3 --tf32 true --fsdp_offload_params true")
    );
}

#[test]
fn doctor_carries_on_past_a_failure_and_reports_it() {
    let doctor = Sandbox::new().shardtune("doctor --device cuda --num_processes 1").run().with_status(FAILED);
    let failures: Vec<_> = doctor.stdout.lines().filter(|line| !line.starts_with("ok")).collect();
    assert!(failures.len() == 1 && failures[0].starts_with("FAIL  GPUs"), "{}", doctor.stdout);
    assert!(doctor.stdout.contains("ok    training in bf16"), "{}", doctor.stdout);
}
