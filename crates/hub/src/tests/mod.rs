mod export;
mod fake_hub;
mod finding;
mod quantized;
mod server;
mod tokenizer;
mod transfers;
mod weights;

use std::fmt::Debug;
use std::fs;
use std::path::Path;

use anyhow::Result;
use tempfile::TempDir;

use crate::{ModelFiles, Need, Weights};

/// A folder with these files, and with an OPT `config.json` unless they hold one.
fn folder(files: &[(&str, impl AsRef<[u8]>)]) -> TempDir {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join("config.json"), r#"{"model_type": "opt"}"#).unwrap();
    for (name, contents) in files {
        let path = dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }
    dir
}

fn find(dir: &Path, need: Need) -> Result<ModelFiles> {
    ModelFiles::find(dir.to_str().unwrap(), None, need)
}

fn open_weights(dir: &Path) -> Result<Weights> {
    Weights::open(&find(dir, Need::Weights)?)
}

fn whole(weights: &Weights, name: &str) -> Vec<f32> {
    let mut values = vec![f32::NAN; weights.shape(name).unwrap().iter().product()];
    weights.read(name, 0, &mut values).unwrap();
    values
}

fn names_in(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[track_caller]
fn assert_refused<T: Debug>(outcome: Result<T>, words: &str) {
    let message = format!("{:#}", outcome.unwrap_err());
    assert!(message.contains(words), "`{words}` is not in: {message}");
}
