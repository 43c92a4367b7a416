//! Runs the checks in `interop/checks`, all of them even if one fails.

use std::fs;
use std::time::Instant;

use anyhow::{Result, bail, ensure};

use crate::tools::{Binary, Python, repository, run};

pub(crate) fn run_checks(names: &[String], binary: &Binary) -> Result<()> {
    let known = known_checks()?;
    if let Some(name) = names.iter().find(|name| !known.contains(name)) {
        bail!("there is no check `{name}`; there are {}", known.join(", "));
    }
    let (binary, python) = (binary.built()?, Python::pinned()?);
    let tokenized = tempfile::tempdir()?;
    let (mut summary, mut failed) = (String::new(), Vec::new());
    for name in if names.is_empty() { &known } else { names } {
        println!("== {name}");
        let began = Instant::now();
        let mut check = python.script(&format!("checks/{name}.py"));
        // The checks compare CPUs, with more ranks than a machine has GPUs.
        check.env("CUDA_VISIBLE_DEVICES", "");
        let outcome = run(check.env("SHARDTUNE_BIN", &binary).env("SHARDTUNE_CACHE", tokenized.path()));
        let verdict = if outcome.is_ok() { "ok  " } else { "FAIL" };
        summary += &format!("\n{verdict} {name} ({} s)", began.elapsed().as_secs());
        if let Err(error) = outcome {
            eprintln!("{error:#}");
            failed.push(name.as_str());
        }
    }
    println!("{summary}");
    ensure!(failed.is_empty(), "these checks failed: {}", failed.join(", "));
    Ok(())
}

fn known_checks() -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(repository().join("interop/checks"))? {
        names.extend(entry?.file_name().to_string_lossy().strip_suffix(".py").map(str::to_owned));
    }
    names.sort();
    Ok(names)
}
