//! Finds the checkpoint to go on from, and makes sure that this job can go on from it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use comm::Collectives;

use super::format::{Contents, Record};
use super::read::Sound;
use super::{Checkpoints, folder};
use crate::engine::Engine;
use crate::metrics::{Best, Progress};
use crate::together::{agree, broadcast, compare, on_first};

const ONLY_MODEL: &str = "it was written with --save_only_model, so it has no optimizer state; to start a new \
                          run from its weights, give it as --model_name_or_path";

/// Where a job starts: from a checkpoint, or else from the starting model.
#[derive(Default)]
pub(crate) struct Origin {
    pub(super) checkpoint: Option<(Sound, Record)>,
    /// The checkpoint that the record names as the best, if it is still there.
    pub(super) best: Option<Sound>,
    pub(crate) warnings: Vec<String>,
}

impl Origin {
    pub(crate) fn step(&self) -> Option<u64> {
        self.checkpoint.as_ref().map(|(_, record)| record.progress.run.steps)
    }

    pub(crate) fn run(&self) -> Option<String> {
        self.checkpoint.as_ref().map(|(_, record)| record.run.clone())
    }
}

impl Checkpoints<'_> {
    /// All ranks call this. It changes no file.
    pub(crate) fn find_origin(&self, world: &dyn Collectives) -> Result<Origin> {
        let (resume, mut origin) = (&self.options.saving.resume, Origin::default());
        if resume.newest {
            origin.checkpoint = self.find_newest(world, &mut origin.warnings)?;
        }
        if let (None, Some(dir)) = (&origin.checkpoint, &resume.path) {
            let read = Sound::check(world, dir)?.and_then(|sound| {
                let record = sound.record()?;
                ensure!(record.contents == Contents::Everything, ONLY_MODEL);
                Ok((sound, record))
            });
            origin.checkpoint = Some(agree(world, read.with_context(|| cannot_resume(dir)))?);
        }
        let Some((sound, record)) = &mut origin.checkpoint else { return Ok(origin) };
        let changes = self.check_fits(sound, record).with_context(|| cannot_resume(&sound.dir));
        origin.warnings.extend(agree(world, changes)?);

        let wanted = self.options.saving.best.as_ref();
        let is_wanted = |best: &Best| {
            wanted.is_some_and(|by| {
                (&by.metric, by.greater_is_better) == (&best.metric, best.greater_is_better)
            })
        };
        if let Some(best) = record.progress.best.take().filter(is_wanted) {
            let judged_on = &record.recipe.eval_fingerprint;
            let found = if judged_on.is_some() && *judged_on != self.recipe.eval_fingerprint {
                Err(anyhow!("the evaluation data has changed"))
            } else {
                find_best(world, sound, record, best.step)?
            };
            match found {
                Ok(found) => (origin.best, record.progress.best) = (Some(found), Some(best)),
                Err(why) => {
                    origin.warnings.push(format!("The search for the best model starts anew: {why:#}."))
                }
            }
        }
        Ok(origin)
    }

    /// All ranks call this, once the output folder is prepared.
    pub(crate) fn restore(&self, origin: Origin, engine: &Engine) -> Result<Progress> {
        let Some((sound, record)) = origin.checkpoint else { return Ok(Progress::default()) };
        self.states().try_for_each(|(state, stem)| sound.load(engine, state, stem))?;
        Ok(record.progress)
    }

    fn find_newest(
        &self,
        world: &dyn Collectives,
        warnings: &mut Vec<String>,
    ) -> Result<Option<(Sound, Record)>> {
        let output = &self.options.output_dir;
        let steps = broadcast(world, 0, &on_first(world, || folder::steps(output))?)?;
        let mut passed_over: Vec<(PathBuf, anyhow::Error)> = Vec::new();
        for dir in steps.iter().rev().map(|&step| self.path(step)) {
            let sound = match Sound::check(world, &dir)? {
                Ok(sound) => sound,
                Err(damage) => {
                    passed_over.push((dir, damage));
                    continue;
                }
            };
            let record = agree(world, sound.record().with_context(|| cannot_resume(&dir)))?;
            if record.contents == Contents::Everything {
                warnings.extend(
                    passed_over.iter().map(|(dir, why)| format!("Passed over {}: {why:#}.", dir.display())),
                );
                return Ok(Some((sound, record)));
            }
            passed_over.push((dir, anyhow!(ONLY_MODEL)));
        }
        // A restart that was given a path falls back on it.
        if passed_over.is_empty() || self.options.saving.resume.path.is_some() {
            return Ok(None);
        }
        let reasons: String =
            passed_over.iter().map(|(dir, why)| format!("\n  {}: {why:#}", dir.display())).collect();
        let refusal = anyhow!(
            "no checkpoint in {} can be resumed; to start afresh, choose another --output_dir, or give \
             --overwrite_output_dir in place of --resume_from_checkpoint{reasons}",
            output.display()
        );
        agree(world, Err(refusal))
    }

    /// Returns a warning about flags that have changed.
    fn check_fits(&self, sound: &Sound, record: &Record) -> Result<Option<String>> {
        self.states().try_for_each(|(_, stem)| sound.tensors(stem, &self.plan.decoder).map(drop))?;
        let changes = self.recipe.check_follows(&record.recipe)?;
        let (done, total) = (record.progress.run.steps, self.plan.steps.total);
        ensure!(
            done <= total,
            "it is at step {done}, past this run's last, {total}; raise --max_steps or --num_train_epochs"
        );
        Ok(changes)
    }
}

/// The checkpoint of `step`, which lies beside the one that is `resumed`, or beside what that is a link to.
fn find_best(world: &dyn Collectives, resumed: &Sound, record: &Record, step: u64) -> Result<Result<Sound>> {
    if step == record.progress.run.steps {
        return Ok(Ok(resumed.clone()));
    }
    let beside = |dir: &Path| dir.with_file_name(folder::name(step));
    let dir = match resumed.dir.canonicalize() {
        Ok(target) if !beside(&resumed.dir).exists() => beside(&target),
        _ => beside(&resumed.dir),
    };
    let found = Sound::check(world, &dir)?.and_then(|sound| {
        ensure!(folder::is_of_run(&dir, &record.run), "it is another run's");
        Ok(sound)
    });
    compare(world, found.with_context(|| format!("the best so far was {}", dir.display())))
}

fn cannot_resume(dir: &Path) -> String {
    format!("cannot resume from {}", dir.display())
}
