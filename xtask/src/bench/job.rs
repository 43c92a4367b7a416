//! What every trainer of one table is asked to do.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tempfile::NamedTempFile;

use super::options::Model;
use super::rounds::PARTS;
use super::trainer::Trainer;
use super::{BenchOptions, Data, Precision, limit, name};

pub(super) struct BenchJob {
    pub title: String,
    pub model: PathBuf,
    pub data: Data,
    pub rows: PathBuf,
    pub precision: Precision,
    pub batch: usize,
    pub max_length: u16,
    pub warmup: usize,
    /// The steps whose rows DPO's reference pass scores. Later steps take the same rows again.
    pub reference_steps: usize,
    /// It is known only for full rows, when all weights train with the machine's widest instructions.
    pub flops_per_token: Option<f64>,
    peer_batch: Option<usize>,
    _reference_rows: Option<NamedTempFile>,
}

impl BenchJob {
    pub(super) fn new(
        options: &BenchOptions,
        workloads: &Path,
        model: &str,
        data: Data,
        precision: Precision,
    ) -> Result<Self> {
        let (batch, max_length) = (options.batch(data), options.max_length(data));
        let adapters = match (options.lora, options.qlora) {
            (_, true) => ", QLoRA",
            (true, _) => ", LoRA",
            _ => "",
        };
        let title = format!("{model}, {}, {}{adapters}: {batch} rows a step", data.title(), name(precision));
        let (model, file) = (workloads.join(model), workloads.join(data.file()));
        // A reference pass scores a whole file before the first step, so the file must be short.
        let reference_steps = options.warmup + PARTS;
        let reference_rows = options.dpo.then(|| first_rows(&file, batch * reference_steps)).transpose()?;
        let has_limit = matches!(data, Data::Full | Data::Long) && adapters.is_empty() && !options.avx2;
        Ok(Self {
            title,
            flops_per_token: has_limit.then(|| limit::flops_per_token(&model, max_length)).transpose()?,
            model,
            data,
            rows: reference_rows.as_ref().map_or(file, |rows| rows.path().to_owned()),
            precision,
            batch,
            max_length,
            warmup: options.warmup,
            reference_steps,
            peer_batch: options.peer_batch(data),
            _reference_rows: reference_rows,
        })
    }

    /// Returns how many micro-batches the trainer reports in a step.
    pub(super) fn micro_batches(&self, trainer: Trainer) -> usize {
        match (trainer, self.peer_batch) {
            (Trainer::Peer { ranks, .. }, Some(rows)) => self.batch / ranks / rows,
            _ => 1,
        }
    }
}

/// Refuses options that some trainer cannot follow, before anything is built or timed.
pub(super) fn validate(options: &BenchOptions, data: Data) -> Result<()> {
    let batch = options.batch(data);
    for &ranks in &options.ranks {
        ensure!(
            batch > 0 && batch.is_multiple_of(ranks),
            "--batch {batch} cannot be shared by {ranks} ranks"
        );
    }
    let longest = data.longest();
    ensure!(options.max_length(data) <= longest, "--max-length is at most {longest} on {}", data.title());
    if options.models(data).contains(&name(Model::Opt)) {
        ensure!(data != Data::Tools, "OPT has no chat template for --data tools");
        ensure!(options.max_length(data) <= 2048, "OPT has only 2,048 positions: see --max-length");
    }
    for trainer in options.trainers(data) {
        let Trainer::Peer { peer, ranks, .. } = trainer else { continue };
        ensure!(peer.is_trl() || !options.dpo, "the peer {} has no DPO", name(peer));
        ensure!(options.dpo || !peer.precomputes(), "the peer {} needs --dpo", name(peer));
        if let Some(rows) = options.peer_batch(data) {
            let own = batch / ranks;
            ensure!(
                own.is_multiple_of(rows),
                "--peer-batch {rows} does not divide the {own} rows of {trainer}"
            );
        }
    }
    Ok(())
}

fn first_rows(file: &Path, count: usize) -> Result<NamedTempFile> {
    let text = fs::read_to_string(file)?;
    let rows: Vec<_> = text.split_inclusive('\n').take(count).collect();
    ensure!(rows.len() == count, "{} has too few rows for --batch and --warmup", file.display());
    let copy = NamedTempFile::with_suffix(".jsonl")?;
    fs::write(&copy, rows.concat())?;
    Ok(copy)
}
