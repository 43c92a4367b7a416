//! A damaged or forged checkpoint and a full disk each give a clear message, and lose no intact checkpoint.

use std::fs;

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::{Value, json};

use crate::common::Sandbox;

const RESUME: &str = "--resume_from_checkpoint true";

fn flip_a_bit(sandbox: &Sandbox, name: &str, at: impl Fn(usize) -> usize) {
    let mut bytes = sandbox.bytes(name);
    let at = at(bytes.len());
    bytes[at] ^= 1;
    sandbox.write(name, bytes);
}

/// Writes a file of a checkpoint, and lists it with its true checksum.
fn forge(sandbox: &Sandbox, folder: &str, name: &str, bytes: &[u8]) {
    sandbox.write(&format!("{folder}/{name}"), bytes);
    let listed = json!({"bytes": bytes.len(), "crc32": crc32fast::hash(bytes)});
    sandbox.edit_json(&format!("{folder}/checksums.json"), |checksums| checksums[name] = listed);
}

#[test]
fn every_file_has_its_standard_checksum_and_a_flipped_bit_in_any_is_found() {
    let sandbox = Sandbox::with_dropout();
    sandbox.job("--max_steps 2 --num_processes 3").succeeds();
    let checksums = sandbox.json("out/checkpoint-2/checksums.json");
    for (name, place) in sandbox.names("out/checkpoint-2").iter().zip(0..) {
        let path = format!("out/checkpoint-2/{name}");
        let bytes = sandbox.bytes(&path);
        if name != "checksums.json" {
            assert_eq!(checksums[name], json!({"bytes": bytes.len(), "crc32": crc32fast::hash(&bytes)}));
        }
        // The first, middle and last bytes are each checked by a different rank.
        flip_a_bit(&sandbox, &path, |len| (len - 1) * (place % 3) / 2);
        let resume = sandbox.job("--num_processes 3 --resume_from_checkpoint out/checkpoint-2");
        resume.run().failed(1, &format!("cannot resume from out/checkpoint-2: {name} is damaged"));
        sandbox.write(&path, bytes);
    }
}

#[test]
fn the_newest_intact_checkpoint_is_resumed_and_the_damaged_ones_are_named_and_kept() {
    let sandbox = Sandbox::with_dropout();
    sandbox.job("--output_dir uninterrupted").words(RESUME).succeeds();
    for step in [2, 4, 6, 8] {
        sandbox.copy_in(
            &sandbox.path(&format!("uninterrupted/checkpoint-{step}")),
            &format!("out/checkpoint-{step}"),
        );
    }
    let moments = "out/checkpoint-8/exp_avg.safetensors";
    sandbox.write(moments, &sandbox.bytes(moments)[..1000]);
    flip_a_bit(&sandbox, "out/checkpoint-6/model.safetensors", |len| len - 5);
    fs::remove_file(sandbox.path("out/checkpoint-4/tokenizer.json")).unwrap();
    sandbox.write("out/.checkpoint-9.partial/.model.safetensors.partial", "truncated");

    flip_a_bit(&sandbox, "out/checkpoint-2/shardtune_state.json", |len| len / 2);
    sandbox.job(RESUME).run().failed(1, "no checkpoint in out can be resumed");
    assert_eq!(sandbox.checkpoints("out"), [2, 4, 6, 8]);
    flip_a_bit(&sandbox, "out/checkpoint-2/shardtune_state.json", |len| len / 2);

    let stderr = sandbox.job(RESUME).succeeds().stderr;
    for damage in [
        "checkpoint-8: exp_avg.safetensors is damaged: it has 1000 bytes",
        "checkpoint-6: model.safetensors is damaged: it does not match its checksum",
        "checkpoint-4: cannot read tokenizer.json",
    ] {
        assert!(stderr.contains(&format!("Passed over out/{damage}")), "{stderr}");
    }
    sandbox.assert_same_result("out", "uninterrupted");
    assert_eq!(sandbox.checkpoints("out/previous-1"), [4, 6, 8]);
    assert!(!sandbox.path("out/.checkpoint-9.partial").exists());
}

#[test]
fn a_failed_write_names_its_cause_and_keeps_the_earlier_checkpoint() {
    // Rank 0 makes the files, and rank 1 only writes into them.
    for rank in [0, 1] {
        let sandbox = Sandbox::with_dropout();
        let flags = "--max_steps 100000000 --save_total_limit 1 --lr_scheduler_type constant";
        let mut job = sandbox.job(flags).spawn();
        let pid = Pid::from_raw(sandbox.wait_past_step(&mut job, 1, 2)[rank] as i32);
        prlimit(pid, Resource::Fsize, Rlimit { current: Some(200_000), maximum: Some(200_000) }).unwrap();
        let stderr = job.finish().failed(1, "while saving the checkpoint of step").stderr;
        assert!(stderr.contains("cannot write") && stderr.contains("File too large"), "{stderr}");
        assert!(!sandbox.names("out").iter().any(|name| name.ends_with(".partial")));
        let [kept] = sandbox.checkpoints("out")[..] else { panic!("{:?}", sandbox.names("out")) };
        sandbox.job(flags).words(RESUME).flag("max_steps", (kept + 1).to_string()).succeeds();
        assert_eq!(sandbox.events_of("out", "start")[1]["resumed_from"], kept);
    }
}

#[test]
fn a_run_that_would_fill_the_disk_says_so_before_its_first_step() {
    let sandbox = Sandbox::with_dropout();
    let mut job = sandbox.job("--max_steps 10000000000000 --save_steps 1000").spawn();
    sandbox.wait_past_step(&mut job, 1, 0);
    let notice = sandbox.events("out").remove(1);
    assert!(notice["text"].as_str().unwrap().contains("and 10000000000 checkpoint(s) need"), "{notice}");
}

#[test]
fn a_checkpoint_with_true_checksums_and_false_contents_is_refused() {
    let sandbox = Sandbox::with_dropout();
    sandbox.job("--max_steps 2").succeeds();
    let refused = |cause: &str, spoil: &dyn Fn()| {
        let _ = fs::remove_dir_all(sandbox.path("odd"));
        sandbox.copy_in(&sandbox.path("out/checkpoint-2"), "odd");
        spoil();
        sandbox.job("--resume_from_checkpoint odd --output_dir next").run().failed(1, cause);
    };
    for (field, value, cause) in [
        ("/format_version", json!(2), "use a newer shardtune"),
        ("/run", json!("../x"), "no run can have"),
        ("/progress/run/tokens", json!(u64::MAX), "no run can have"),
        ("/progress/last_watched", json!(99), "no run can have"),
        ("/progress/run/steps", json!(u64::MAX), "past this run's last"),
        ("/progress/epoch", Value::Null, "shardtune_state.json is damaged"),
    ] {
        let mut record = sandbox.json("out/checkpoint-2/shardtune_state.json");
        *record.pointer_mut(field).unwrap() = value;
        refused(cause, &|| forge(&sandbox, "odd", "shardtune_state.json", record.to_string().as_bytes()));
    }
    refused("truncated", &|| forge(&sandbox, "odd", "exp_avg.safetensors", &[0xff; 64]));
    refused("does not list the files", &|| forge(&sandbox, "odd", "../outside", b"not the checkpoint's"));
    refused("does not list the files", &|| sandbox.write("odd/checksums.json", "{}"));
    refused("config.json is not a plain file", &|| {
        fs::remove_file(sandbox.path("odd/config.json")).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, sandbox.path("odd/config.json"), rustix::fs::Mode::RWXU)
            .unwrap();
    });
}
