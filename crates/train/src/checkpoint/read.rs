//! Checks a checkpoint against its checksums, and loads it. Its files are untrusted.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use comm::Collectives;
use fsdp::State;
use hub::Weights;
use model::Decoder;
use serde::Deserialize;

use crate::distributed::consensus::{agree, combine_checksums, share_failure};
use crate::engine::Engine;
use crate::metrics::log_history::Entry;
use crate::records::{
    CHECKPOINT_VERSION, CHECKSUMS, Checksum, Checksums, RECORD, Record, TRAINER_STATE, plain_file_bytes,
    read_json,
};
use crate::weights::stored_model::full_names;
use crate::weights::{experts, quantization};

/// A file for each 50 GB of tensors, and a few small ones, stay far below this.
const MAX_FILES: usize = 1000;

/// A checkpoint of which every byte is as it was written.
#[derive(Clone)]
pub(crate) struct VerifiedCheckpoint {
    pub(crate) dir: PathBuf,
    checksums: Checksums,
}

impl VerifiedCheckpoint {
    /// All ranks call this, and each reads its part of every file. The inner error, the same on all of them,
    /// says what is wrong with the checkpoint.
    pub(super) fn check(world: &dyn Collectives, dir: &Path) -> Result<Result<Self>> {
        let sum_own_parts = |checksums: Checksums| {
            let share = |(name, listed): (&PathBuf, &Checksum)| own_share(world, dir, name, listed.bytes);
            Ok((checksums.iter().map(share).collect::<Result<Vec<_>>>()?, checksums))
        };
        let (shares, checksums) = match share_failure(world, list(dir).and_then(sum_own_parts))? {
            Ok(summed) => summed,
            Err(damage) => return Ok(Err(damage)),
        };
        let found = combine_checksums(world, &shares)?;
        let matches = checksums.iter().zip(found).try_for_each(|((name, listed), found)| {
            ensure!(found == listed.crc32, "{} is damaged: it does not match its checksum", name.display());
            Ok(())
        });
        Ok(matches.map(|()| Self { dir: dir.to_owned(), checksums }))
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = &Path> {
        self.checksums.keys().map(PathBuf::as_path).chain([Path::new(CHECKSUMS)])
    }

    pub(super) fn record(&self) -> Result<Record> {
        #[derive(Deserialize)]
        struct Versioned {
            format_version: u64,
        }
        #[derive(Deserialize)]
        struct TrainerState {
            log_history: Vec<Entry>,
        }
        let Versioned { format_version } = read_json(&self.dir, RECORD)?;
        ensure!(
            format_version <= CHECKPOINT_VERSION.into(),
            "it has format version {format_version}: use a newer shardtune"
        );
        let mut record: Record = read_json(&self.dir, RECORD)?;
        // The id becomes part of file names and addresses.
        let is_id =
            (1..=64).contains(&record.run.len()) && record.run.bytes().all(|b| b.is_ascii_alphanumeric());
        ensure!(is_id && record.progress.is_plausible(), "{RECORD} holds values that no run can have");
        let TrainerState { log_history } = read_json(&self.dir, TRAINER_STATE)?;
        log_history.into_iter().for_each(|entry| record.progress.log_history.push(entry));
        Ok(record)
    }

    /// Returns the tensors of a `state`, which lie under a file stem, and the name of each parameter that is loaded from
    /// them. An adapter must have no others but its frozen ones.
    pub(super) fn tensors(
        &self,
        (state, stem): (State, &str),
        decoder: &Decoder,
    ) -> Result<(Weights, HashMap<usize, String>)> {
        let has_stem = |name: &&PathBuf| {
            let part = name.to_str().and_then(|name| name.strip_prefix(stem)?.strip_suffix(".safetensors"));
            part.is_some_and(|part| part.is_empty() || part.starts_with('-'))
        };
        let paths: Vec<_> = self.checksums.keys().filter(has_stem).map(|name| self.dir.join(name)).collect();
        ensure!(
            !paths.is_empty(),
            "the model has changed: the checkpoint has no {stem}.safetensors (see --use_peft)"
        );
        let mut tensors = Weights::open_files(&self.dir.to_string_lossy(), &paths)?;
        experts::join(&mut tensors, decoder, |index| {
            full_names(&decoder.spec, &decoder.parameters[index].name)
        })
        .context("the model has changed")?;
        let is_adapter = decoder.adapter_config.is_some();
        let expected =
            if is_adapter { decoder.saved_tensors() } else { model_tensors(&tensors, decoder, state) };
        if state == State::Weights {
            let (earlier, now) = (quantization::recorded_in(&tensors)?, decoder.quantized_by());
            ensure!(
                earlier == now,
                "its base was held otherwise; give {}, as the run did",
                quantization::flags(earlier)
            );
        }
        for (name, index) in &expected {
            let shape = &decoder.parameters[*index].shape;
            let saved =
                tensors.shape(name).with_context(|| format!("the model has changed: `{name}` is new"))?;
            ensure!(saved == shape, "the model has changed: `{name}` had the shape {saved:?}, not {shape:?}");
        }
        let mut frozen = decoder.saved_frozen();
        frozen.retain(|&index| tensors.shape(&decoder.peft_name(index)).is_some());
        ensure!(
            !is_adapter || tensors.names().count() == expected.len() + frozen.len(),
            "the model has changed: it has fewer tensors to save than the checkpoint"
        );
        Ok((tensors, expected.into_iter().map(|(name, index)| (index, name)).collect()))
    }

    /// All ranks call this, and each reads only its own slices.
    pub(super) fn load(&self, engine: &Engine, state: State, stem: &str) -> Result<()> {
        // A gathered unit may be the shards themselves: nobody writes until all have stopped reading.
        engine.world.barrier()?;
        let loaded = self.tensors((state, stem), engine.model.decoder).and_then(|(tensors, names)| {
            engine.model.params.load(
                state,
                |index| names.contains_key(&index),
                |index, first, values| tensors.read(&names[&index], first, values),
            )
        });
        agree(engine.world, loaded)
    }
}

/// Lists the parameters of a whole model that have a `state`, each by its name among `tensors` and its index. Buffers
/// are among the weights, since a resumed run may read nothing of its base.
fn model_tensors(tensors: &Weights, decoder: &Decoder, state: State) -> Vec<(String, usize)> {
    let parameters =
        decoder.parameters.iter().zip(0..).filter(|(p, _)| p.trainable || state == State::Weights);
    let stored_name = |name: &str| {
        let found = full_names(&decoder.spec, name).into_iter().find(|name| tensors.shape(name).is_some());
        found.unwrap_or_else(|| name.to_owned())
    };
    parameters.map(|(parameter, index)| (stored_name(&parameter.name), index)).collect()
}

/// Whether transformers' trainer wrote this folder.
fn is_trl_checkpoint(dir: &Path) -> bool {
    let has = |name| dir.join(name).exists();
    !has(CHECKSUMS) && !has(RECORD) && has(TRAINER_STATE) && has("training_args.bin")
}

fn list(dir: &Path) -> Result<Checksums> {
    ensure!(dir.is_dir(), "there is no such folder");
    ensure!(
        !is_trl_checkpoint(dir),
        "it is a checkpoint of TRL or transformers, whose optimizer state is not read here; to start a new run \
         from its weights, give it as --model_name_or_path"
    );
    ensure!(
        dir.join(CHECKSUMS).exists(),
        "it has no {CHECKSUMS}, so it is not a whole checkpoint of shardtune; a folder that holds a model, or a \
         checkpoint of TRL, can start a new run as --model_name_or_path"
    );
    let checksums: Checksums = read_json(dir, CHECKSUMS)?;
    ensure!(
        checksums.len() <= MAX_FILES
            && checksums.keys().all(hub::stays_inside)
            && [RECORD, TRAINER_STATE].iter().all(|name| checksums.contains_key(Path::new(name))),
        "{CHECKSUMS} is damaged: it does not list the files of a checkpoint"
    );
    Ok(checksums)
}

fn own_share(world: &dyn Collectives, dir: &Path, name: &Path, listed_bytes: u64) -> Result<u32> {
    let bytes = plain_file_bytes(dir, name)?;
    ensure!(bytes == listed_bytes, "{} is damaged: it has {bytes} bytes, not {listed_bytes}", name.display());
    let boundary = |rank: usize| bytes.min(bytes.div_ceil(world.size() as u64) * rank as u64);
    let own = boundary(world.rank())..boundary(world.rank() + 1);
    File::open(dir.join(name))
        .and_then(|file| hub::partial_crc32(&file, own, bytes))
        .with_context(|| format!("cannot read {}", name.display()))
}
