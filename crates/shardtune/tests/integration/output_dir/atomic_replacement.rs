//! Nothing is deleted before its replacement is safe, even on a full volume, in a failed export or in a kill.

use std::fs;
use std::process::Command;

use crate::common::Sandbox;

const RESUME: &str = "--resume_from_checkpoint true";

/// Runs its arguments with a copy of `first` as `volume/out`, on a volume of `$SIZE`, and keeps what is left as `after`.
const ON_A_VOLUME: &str = r#"
    mount -t tmpfs -o size=$SIZE none volume && cp -a first volume/out || exit 99
    "$@"
    status=$?
    rm -rf after && cp -a volume/out after && exit $status"#;

#[test]
fn an_overwrite_that_has_no_room_deletes_nothing() {
    let can_mount = Command::new("unshare").args(["-rm", "mount", "-t", "tmpfs", "none", "/tmp"]).output();
    if !can_mount.is_ok_and(|output| output.status.success()) {
        return eprintln!("skipped: a volume of a chosen size needs user namespaces");
    }
    let sandbox = Sandbox::with_bases();
    sandbox.tune("--output_dir first").succeeds();
    fs::create_dir(sandbox.path("volume")).unwrap();
    let overwrite = |size: &str| {
        let job = sandbox.tune("--output_dir volume/out --overwrite_output_dir --learning_rate 1e-3");
        job.env("SIZE", size).under(&["unshare", "-rm", "sh", "-c", ON_A_VOLUME, "sh"]).run()
    };
    overwrite("8m").failed(1, "free some space");
    assert!(sandbox.files("after") == sandbox.files("first"));

    // The job needs 35 MiB, and has them only with the 3 MiB of the earlier run.
    overwrite("36m").with_status(0);
    assert_eq!(sandbox.names("after"), sandbox.names("first"));
    assert!(sandbox.bytes("after/model.safetensors") != sandbox.bytes("first/model.safetensors"));
}

#[test]
fn an_overwritten_model_outlasts_a_run_that_fails() {
    let sandbox = Sandbox::with_bases();
    sandbox.tune("").succeeds();
    let first = sandbox.model("out");
    sandbox.tune("--overwrite_output_dir --learning_rate 1e30 --max_steps 9").run().failed(1, "not finite");
    assert!(sandbox.holds_model("out", &first));
    sandbox.tune("--overwrite_output_dir").succeeds();
    assert_eq!(sandbox.folder_and_previous("out"), ["out"]);
}

#[test]
fn a_save_needs_nothing_of_the_inputs_folders() {
    for method in ["--dtype auto", "--use_peft"] {
        let sandbox = Sandbox::with_bases();
        sandbox.write("base/chat_template.jinja", "{{ messages[0].content }}");
        let job = || sandbox.tune(method).words("--num_processes 2");
        job().words("--output_dir undisturbed").succeeds();
        job().run_pausing_after_step_1(&sandbox, || sandbox.rename("base", "moved")).with_status(0);
        let [mut got, mut want] = ["out", "undisturbed"].map(|folder| sandbox.model(folder));
        [&mut got, &mut want].iter_mut().for_each(|model| drop(model.remove("trainer_state.json")));
        assert!(got == want && sandbox.path("out/chat_template.jinja").exists());
        assert_eq!(sandbox.checkpoints("out"), [1, 2]);
    }
}

#[test]
fn a_failed_export_leaves_a_checkpoint_to_finish_from() {
    let sandbox = Sandbox::with_bases();
    // The first step is the best, so nothing else would be saved.
    let flags = "--num_processes 2 --max_steps 3 --save_strategy best --test_split_size 4 --eval_strategy steps \
                 --eval_steps 1 --metric_for_best_model loss --greater_is_better true";
    let block_the_export = || sandbox.write("out/.export.partial", "no folder");
    let finished = sandbox.tune(flags).run_pausing_after_step_1(&sandbox, block_the_export);
    finished.failed(1, "the last weights are in out/checkpoint-3");

    fs::remove_file(sandbox.path("out/.export.partial")).unwrap();
    sandbox.tune(flags).words(RESUME).succeeds();
    sandbox.tune(flags).words("--output_dir uninterrupted").succeeds();
    sandbox.assert_same_result("out", "uninterrupted");
    assert_eq!(sandbox.step_losses("out").len(), 3);
}

#[test]
fn a_kill_at_any_change_to_the_folder_loses_no_model() {
    let sandbox = Sandbox::with_bases();
    let job = |flags: &str| sandbox.tune("--max_steps 1").words(flags);
    job("--output_dir first").succeeds();
    let first = sandbox.model("first");
    for flags in [
        "--learning_rate 1e-3",
        "--overwrite_output_dir --use_peft",
        "--resume_from_checkpoint true --max_steps 2",
    ] {
        let overwrites = flags.contains("overwrite");
        for call in 1.. {
            let _ = fs::remove_dir_all(sandbox.path("out"));
            sandbox.copy_in(&sandbox.path("first"), "out");
            if !job(flags).killed_at(call).run().was_killed() {
                assert!(call > 10, "{flags}: only {call} changes");
                break;
            }
            let is_replaced = overwrites && sandbox.path("out/adapter_model.safetensors").exists();
            assert!(is_replaced || sandbox.holds_model("out", &first), "{flags}, killed at {call}");

            // A checkpoint of the new run is resumed, as the refusal advises.
            let retry = job(flags).run();
            if retry.status != Some(0) {
                retry.failed(1, "holds an unfinished run");
                job(flags).words(RESUME).succeeds();
            }
            assert!(
                sandbox.holds_model("out", &first) != overwrites,
                "{flags}, killed at {call}, and run again"
            );
            let files = sandbox.files("out");
            let hidden: Vec<_> =
                files.keys().filter(|path| path.starts_with('.') || path.contains("/.")).collect();
            assert!(hidden.is_empty(), "{flags}, killed at {call}, left {hidden:?}");
        }
    }
}

#[test]
fn a_killed_merge_leaves_no_model_that_loads_wrongly_and_can_be_run_again() {
    let sandbox = Sandbox::with_bases();
    sandbox.tune("--use_peft").succeeds();
    sandbox.shardtune("merge out --output_dir whole").succeeds();
    let whole = sandbox.model("whole");
    for call in 1.. {
        let folder = format!("merged-{call}");
        let merge = || sandbox.shardtune("merge out").flag("output_dir", &folder);
        if !merge().killed_at(call).run().was_killed() {
            assert!(call > 5);
            break;
        }
        let has_weights = sandbox.path(&folder).join("model.safetensors").exists();
        assert!(!has_weights || sandbox.model(&folder) == whole, "killed at {call}");
        let retry = merge().run();
        assert!(retry.status == Some(0) || has_weights, "killed at {call}: {retry:?}");
        assert!(sandbox.files(&folder) == sandbox.files("whole"), "killed at {call}");
    }
}

#[test]
fn a_model_is_not_deleted_for_room_that_would_not_be_enough() {
    let sandbox = Sandbox::with_bases();
    sandbox.tune("").succeeds();
    let first = sandbox.model("out");
    let fills_any_disk =
        "--overwrite_output_dir --max_steps 10000000000000 --save_steps 1000 --learning_rate 1e30";
    assert!(sandbox.tune(fills_any_disk).run().failed(1, "not finite").stderr.contains("The disk will fill"));
    assert!(sandbox.holds_model("out", &first));
}

#[test]
fn a_kill_during_a_16_bit_export_is_finished_from_the_fp32_weights() {
    let sandbox = Sandbox::with_bases();
    let job = || sandbox.tune(RESUME).words("--save_strategy no --dtype auto --learning_rate 2e-5");
    job().words("--output_dir uninterrupted").succeeds();
    job().killed_before(".export.whole").run().with_status(3);
    job().succeeds();
    sandbox.assert_same_result("out", "uninterrupted");
    assert_eq!(sandbox.step_losses("out").len(), 2);
}
