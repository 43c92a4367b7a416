//! The launcher prints one message for a failure, and leaves no process behind.

use std::fs;

use rustix::process::Signal;

use crate::common::output::send_signal;
use crate::common::{RunningCommand, Sandbox, fixture, wait_for};

const FAILED: i32 = 1;
const USAGE: i32 = 2;
const RANK_DIED: i32 = 3;
const PEER_LOST: i32 = 4;

const ENDLESS: &str = "--max_steps 100000000 --report_to tensorboard";

/// Counts the live processes of the sandbox's commands, which are those that work in its folder.
fn processes(sandbox: &Sandbox) -> usize {
    let folder = sandbox.path("").canonicalize().unwrap();
    let folders =
        fs::read_dir("/proc").unwrap().flatten().flat_map(|entry| entry.path().join("cwd").read_link());
    folders.filter(|cwd| *cwd == folder).count()
}

fn weights(sandbox: &Sandbox) -> Vec<u8> {
    fs::read(sandbox.path("out/model.safetensors")).unwrap()
}

/// Starts one of three ranks.
fn as_torchrun(sandbox: &Sandbox, rank: usize, flags: &str) -> RunningCommand {
    sandbox.sft("llama", flags).into_rank(rank, 3, sandbox).spawn()
}

#[test]
fn a_killed_rank_ends_the_job_with_one_message() {
    for (rank, signal, name) in [(0, Signal::KILL, "SIGKILL"), (2, Signal::USR2, "SIGUSR2")] {
        let sandbox = Sandbox::new();
        let mut job = sandbox.sft("opt", ENDLESS).words("--num_processes 3").spawn();
        let pid = sandbox.wait_past_step(&mut job, 1, 0)[rank];
        send_signal(pid, signal);
        let cause = format!("rank {rank} (pid {pid}) was killed by {name} in step ");
        let stderr = job.finish().failed(RANK_DIED, &cause).stderr;
        assert_eq!(stderr.matches(&cause).count(), 1, "{stderr}");
        assert_eq!(processes(&sandbox), 0);
        let end = sandbox.events("out").pop().unwrap();
        assert!(
            end["exit_code"] == RANK_DIED && end["reason"].as_str().unwrap().starts_with(&cause),
            "{end}"
        );
    }
}

#[test]
fn nothing_outlives_a_killed_launcher() {
    let sandbox = Sandbox::new();
    let mut job = sandbox.sft("opt", ENDLESS).words("--num_processes 2").spawn();
    sandbox.wait_past_step(&mut job, 1, 0);
    job.wait_for("the launcher, the ranks and the reporter run", || (processes(&sandbox) == 4).then_some(()));
    send_signal(job.pid(), Signal::KILL);
    wait_for("every process to end", || (processes(&sandbox) == 0).then_some(()));
}

#[test]
fn a_signal_stops_the_job_and_is_its_status() {
    for (signal, status, name) in [(Signal::INT, 130, "SIGINT"), (Signal::TERM, 143, "SIGTERM")] {
        let sandbox = Sandbox::new();
        let mut job = sandbox.sft("opt", ENDLESS).words("--num_processes 2").spawn();
        sandbox.wait_past_step(&mut job, 1, 0);
        send_signal(job.pid(), signal);
        job.finish().stopped(status, &format!("stopped by {name}"));
        assert_eq!(processes(&sandbox), 0);
        assert_eq!(sandbox.events("out").last().unwrap()["exit_code"], status);
    }
}

#[test]
fn an_error_before_training_is_printed_once() {
    let sandbox = Sandbox::new();
    for (flags, cause) in
        [("--dataset_text_field story", "story"), ("--model_name_or_path ./absent", "absent")]
    {
        sandbox.sft("opt", flags).words("--num_processes 4").run().failed(FAILED, cause);
        assert_eq!(processes(&sandbox), 0);
    }
}

#[test]
fn jobs_side_by_side_get_the_same_weights_however_they_were_started() {
    let flags = "--max_steps 3 --per_device_train_batch_size 2";
    let [native, launched, torchrun] = [(); 3].map(|()| Sandbox::new());
    let mut jobs = vec![native.sft("llama", flags).words("--num_processes 3").spawn()];

    launched.write("my_sft.py", "raise SystemExit(1)");
    launched.write("fsdp.yaml", "distributed_type: FSDP\nnum_processes: 3");
    let launch =
        launched.shardtune("launch --config_file fsdp.yaml my_sft.py --output_dir out --max_length 48");
    jobs.push(launch.on_case("llama").words(flags).spawn());
    jobs.extend((0..3).map(|rank| as_torchrun(&torchrun, rank, flags)));

    let stderr: Vec<_> = jobs.into_iter().map(|job| job.finish().with_status(0).stderr).collect();
    assert!(stderr[1].contains("the code in my_sft.py is not run"), "{}", stderr[1]);
    assert_eq!(stderr[3..], ["", ""]);
    assert!(weights(&native) == weights(&launched) && weights(&native) == weights(&torchrun));
}

#[test]
fn under_another_launcher_the_ranks_notice_a_death_themselves() {
    let sandbox = Sandbox::new();
    let [mut first, victim, last] = [0, 1, 2].map(|rank| as_torchrun(&sandbox, rank, ENDLESS));
    assert_eq!(sandbox.wait_past_step(&mut first, 1, 0), [first.pid(), victim.pid(), last.pid()]);
    drop(victim);
    for survivor in [first, last] {
        assert!(!survivor.finish().with_status(PEER_LOST).stderr.contains("error"));
    }
    assert!(sandbox.events("out").last().unwrap()["reason"].as_str().unwrap().contains("rank 1 "));
}

#[test]
fn srun_in_nvidias_containers_starts_a_job() {
    // enroot gives both steps of this job the same address and port, so only Slurm's step tells them apart.
    let steps = [(); 2].map(|()| Sandbox::new());
    let job = std::process::id();
    let task = |step: usize, rank: usize| {
        let variables = format!(
            "SLURM_JOB_ID={job} SLURM_STEP_ID={step} SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=2 SLURM_NODEID=0 \
             SLURM_STEP_TASKS_PER_NODE=2 SLURM_PROCID={rank} SLURM_LOCALID={rank} \
             RANK={rank} LOCAL_RANK={rank} WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=61007"
        );
        let pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
        let command = steps[step].sft("opt", "--max_steps 1");
        pairs.fold(command, |command, (name, value)| command.env(name, value)).spawn()
    };
    for task in [task(0, 0), task(1, 0), task(1, 1), task(0, 1)] {
        task.finish().with_status(0);
    }
    for step in &steps {
        assert_eq!(step.events("out")[0]["rank_pids"].as_array().unwrap().len(), 2);
    }
}

#[test]
fn another_launcher_must_agree_with_the_flags() {
    let sandbox = Sandbox::new();
    as_torchrun(&sandbox, 0, "--num_processes 2").finish().failed(USAGE, "the launcher started 3 ranks");
    sandbox.write("job.yaml", "env: {RANK: 0, WORLD_SIZE: 2, LOCAL_RANK: 0, LOCAL_WORLD_SIZE: 1}");
    sandbox.sft("opt", "--config job.yaml").run().failed(USAGE, "--main_process_ip or MASTER_ADDR");
}

#[test]
fn a_config_files_environment_reaches_the_ranks() {
    let sandbox = Sandbox::new();
    sandbox.write("job.yaml", "max_steps: 1\nnum_processes: 2\nenv:\n  SHARDTUNE_CACHE: elsewhere");
    sandbox.sft("opt", "--config job.yaml").succeeds();
    assert!(sandbox.path("elsewhere").is_dir());
}

#[test]
fn a_plan_needs_no_weights_and_writes_no_output() {
    let sandbox = Sandbox::new();
    for name in ["config.json", "tokenizer.json", "tokenizer_config.json"] {
        sandbox.write(&format!("model/{name}"), fs::read(fixture("llama").join("model").join(name)).unwrap());
    }
    let plan = |flags| {
        sandbox.shardtune("plan").on_case("llama").words("--model_name_or_path model").words(flags).succeeds()
    };
    assert!(plan("--num_processes 2").stdout.contains("steps"));
    let json: serde_json::Value = serde_json::from_str(&plan("--json").stdout).unwrap();
    assert!(json["train"].is_object() && json["eval"].is_null(), "{json}");
    assert!(!sandbox.path("trainer_output").exists());
}

#[test]
fn several_machines_need_an_address_a_number_and_a_transport() {
    let sandbox = Sandbox::new();
    let run = |flags| sandbox.sft("opt", "--num_machines 2 --ddp_timeout 1").words(flags).run();
    run("--machine_rank 1").failed(USAGE, "--main_process_ip");
    run("--main_process_ip 127.0.0.1").failed(USAGE, "its own --machine_rank, from 0 to 1");
    // Nothing listens on the discard port.
    let unanswered = run("--main_process_ip 127.0.0.1 --main_process_port 9 --machine_rank 1");
    unanswered.failed(FAILED, if cfg!(feature = "mpi") { "cannot reach rank 0" } else { "--features mpi" });
}
