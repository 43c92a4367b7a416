//! Checks before the first step that all machines of a job have the same model and data.

use anyhow::{Result, bail};
use comm::{Fingerprint, Peers};
use config::Options;
use hub::{ModelFiles, Weights};

use crate::inputs::Inputs;

/// The number of elements compared at each end of each tensor. Reading them all would take as long as loading.
const SAMPLE_LEN: usize = 256;

/// All ranks call it. It waits for as long as the slowest machine takes to prepare its inputs.
pub(crate) fn compare_inputs(options: &Options, inputs: &Inputs, peers: &Peers) -> Result<()> {
    check_same_on_all_machines(peers, || {
        let adapter =
            inputs.adapter.as_ref().map(|files| sample_weights(files).map(|sample| (files.config(), sample)));
        Ok(vec![
            Fingerprint::new("the training data", &inputs.train.fingerprint),
            Fingerprint::new("the evaluation data", &inputs.eval.as_ref().map(|eval| &eval.fingerprint)),
            Fingerprint::new("the model's config.json", inputs.files.config()),
            Fingerprint::new("the model's weights", &sample_weights(&inputs.files)?),
            Fingerprint::new("the prompts", &inputs.prompts),
            Fingerprint::new("the adapter", &adapter.transpose()?),
            Fingerprint::new("the added and trainable tokens", &inputs.vocabulary),
            Fingerprint::new("whether it resumes (--max_restarts)", &options.saving.resume.newest),
        ])
    })
}

/// All ranks call it, and one of each machine takes the `fingerprints`.
pub(crate) fn check_same_on_all_machines(
    peers: &Peers,
    fingerprints: impl FnOnce() -> Result<Vec<Fingerprint>>,
) -> Result<()> {
    if !peers.identity().spans_machines() {
        return Ok(());
    }
    let by_machine = peers.gather_per_machine(fingerprints)?;
    for (machine, theirs) in by_machine.iter().enumerate() {
        if let Some(names) = Fingerprint::differences(&by_machine[0], theirs) {
            bail!("machine {machine} differs from machine 0 in {names}; give all machines the same files");
        }
    }
    Ok(())
}

pub(crate) fn sample_weights(files: &ModelFiles) -> Result<Vec<Fingerprint>> {
    let weights = Weights::open(files)?;
    let ends = |name: &str| {
        let len: usize = weights.shape(name).unwrap_or_default().iter().product();
        let mut ends = [0, 1].map(|_| vec![0.0; len.min(SAMPLE_LEN)]);
        weights.read(name, 0, &mut ends[0])?;
        weights.read(name, len.saturating_sub(SAMPLE_LEN), &mut ends[1])?;
        anyhow::Ok(ends)
    };
    // A tensor that cannot be read, such as a table of integers, is refused later if the model needs it.
    Ok(weights.names().map(|name| Fingerprint::new(name, &(weights.shape(name), ends(name).ok()))).collect())
}
