//! `--report_to`, and W&B's variables and settings files.

use std::fs;

use serde_json::json;
use tempfile::tempdir;

use super::sinks;
use crate::Watch;

#[test]
fn bad_settings_are_refused_by_name() {
    assert!(sinks("wandb,mlflow", &[]).unwrap_err().to_string().contains("mlflow"));
    for (name, value) in [
        ("WANDB_MODE", "onlin"),
        ("WANDB_MODE", "shared"),
        ("WANDB_PROJECT", "a/b"),
        ("WANDB_RUN_ID", "a#b"),
        ("WANDB_RUN_ID", ".."),
        ("WANDB_RUN_ID", " a"),
        ("WANDB_RESUME", "yes"),
        ("WANDB_SWEEP_ID", "team/project/abc"),
        ("WANDB_USERNAME", "a\r\nX: y"),
        ("WANDB_USER_EMAIL", "a\nsecret"),
        ("WANDB_TAGS", &"x".repeat(65)),
        ("WANDB_BASE_URL", "example.invalid"),
        ("WANDB_BASE_URL", "https://me:secret@example.invalid"),
        ("WANDB_BASE_URL", "http://api.wandb.ai"),
        ("WANDB_HTTP_TIMEOUT", "-1"),
    ] {
        let refusal = sinks("wandb", &[(name, value)]).unwrap_err().to_string();
        assert!(refusal.contains(name) && !refusal.contains("secret"), "{refusal}");
        assert!(sinks("tensorboard", &[(name, value)]).is_ok());
    }
}

#[test]
fn the_environment_overrides_the_local_file_which_overrides_the_global() {
    let dir = tempdir().unwrap();
    let root = dir.path().to_str().unwrap();
    fs::create_dir_all(dir.path().join(".config/wandb")).unwrap();
    fs::create_dir(dir.path().join("wandb")).unwrap();
    let global =
        "[default]\nentity = global\nmode = offline\nbase_url = http://global\nproject = in-sweeps\n";
    fs::write(dir.path().join(".config/wandb/settings"), global).unwrap();
    fs::write(
        dir.path().join("wandb/settings"),
        "\u{feff}[default]\r\nentity: local\r\nbase_url = http://local\r\n",
    )
    .unwrap();
    let env = [("HOME", root), ("WANDB_DIR", root), ("WANDB_BASE_URL", "http://env/")];
    let args = &json!(sinks("wandb", &env).unwrap())["wandb"];
    assert_eq!(args["address"], json!({"entity": "local", "project": null, "id": null}));
    assert_eq!((&args["offline"], &args["base_url"]), (&json!(true), &json!("http://env")));
    let in_sweep = sinks("wandb", &[env[0], env[1], ("WANDB_SWEEP_ID", "abc")]).unwrap();
    assert_eq!(json!(in_sweep)["wandb"]["address"]["project"], "in-sweeps");
}

#[test]
fn auto_resume_takes_the_remembered_id() {
    let dir = tempdir().unwrap();
    fs::create_dir(dir.path().join("wandb")).unwrap();
    fs::write(dir.path().join("wandb/wandb-resume.json"), r#"{"run_id": "earlier"}"#).unwrap();
    for (resume, id) in [("auto", json!("earlier")), ("allow", json!(null))] {
        let sinks = sinks("wandb", &[("WANDB_DIR", dir.path().to_str().unwrap()), ("WANDB_RESUME", resume)]);
        assert_eq!(json!(sinks.unwrap())["wandb"]["address"]["id"], id);
    }
}

#[test]
fn nothing_is_watched_or_uploaded_unless_asked_for() {
    let env = [("WANDB_WATCH", "gradients"), ("WANDB_LOG_MODEL", "checkpoint"), ("WANDB_MODE", "disabled")];
    let asked = sinks("wandb", &env[..2]).unwrap();
    assert_eq!(asked.watch(), Some(Watch { gradients: true, parameters: false }));
    assert!(asked.stage_checkpoints);
    let misspelt = sinks("wandb", &[("WANDB_WATCH", "true"), ("WANDB_LOG_MODEL", "true")]).unwrap();
    assert_eq!(misspelt.warnings.len(), 2);
    for sinks in [sinks("none", &env[..2]).unwrap(), sinks("wandb", &env).unwrap(), misspelt] {
        assert!(sinks.watch().is_none() && !sinks.stage_checkpoints);
    }
}
