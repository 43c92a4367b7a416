//! Makes the output folder ready for a job, and loses nothing of an earlier one unless told to. On rank 0.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use report::Event;

use super::format::Contents;
use super::read::Sound;
use super::{Checkpoints, Origin, folder};
use crate::export::TRAINER_STATE;
use crate::options::Cadence;

/// Room for the tokenizer, the configs and the journal.
const SMALL_FILE_BYTES: u64 = 32 << 20;

impl Checkpoints<'_> {
    /// Returns what the user should be told.
    pub(crate) fn prepare_folder(&self, origin: &Origin) -> Result<Vec<Event>> {
        let dir = &self.options.output_dir;
        // It may be a link in this folder, or be reached through one elsewhere.
        let is_here = |sound: &Sound| {
            is_same(&sound.dir.join(".."), dir)
                || sound.dir.parent().is_some_and(|parent| is_same(parent, dir))
        };
        let mut notices =
            Vec::from_iter(match origin.checkpoint.as_ref().filter(|(sound, _)| is_here(sound)) {
                Some((sound, record)) => self.clear_after(sound, record.progress.run.steps)?,
                None => self.clear_earlier_run(origin.checkpoint.is_some())?,
            });
        for name in folder::names(dir)? {
            if name.starts_with(".checkpoint-") && name.ends_with(".partial") {
                // If it cannot go it only takes room, which is checked next.
                let _ = folder::remove_partial(&dir.join(name));
            }
        }
        let best_step =
            origin.checkpoint.as_ref().and_then(|(_, record)| Some(record.progress.best.as_ref()?.step));
        if let Some((best, step)) = origin.best.as_ref().zip(best_step)
            && !is_same(&best.dir, &self.path(step))
        {
            notices.extend(self.adopt(best, step)?);
        }
        notices.extend(self.check_room(origin)?);
        Ok(notices)
    }

    /// The run goes on from `step`, so whatever it saved later, sound or not, would be written over.
    fn clear_after(&self, origin: &Sound, step: u64) -> Result<Option<Event>> {
        let dir = &self.options.output_dir;
        let mut entries = self.own_checkpoints(|later| later > step)?;
        if let Some(name) = entries.iter().find(|name| is_same(&dir.join(name), &origin.dir)) {
            bail!("{name} in {} is of step {step}; rename it to {}", dir.display(), folder::name(step));
        }
        // Only an export of this very step would be written again as it is.
        let is_rewritten = |state: &[u8]| {
            step == self.plan.steps.total
                && serde_json::from_slice::<serde_json::Value>(state)
                    .is_ok_and(|state| state["global_step"] == step)
        };
        if fs::read(dir.join(TRAINER_STATE)).is_ok_and(|state| !is_rewritten(&state)) {
            entries.extend(self.export_entries()?);
        }
        if entries.is_empty() {
            return Ok(None);
        }
        self.check_spares_starting_model(&entries)?;
        let aside = folder::set_aside(dir, &entries)?;
        let text = format!(
            "The run goes on from step {step}; what it had saved since is now in {}.",
            aside.display()
        );
        Ok(Some(Event::info(text)))
    }

    fn clear_earlier_run(&self, resumes: bool) -> Result<Option<Event>> {
        let (dir, overwrite) = (&self.options.output_dir, self.options.saving.overwrite);
        let (checkpoints, export) = (self.own_checkpoints(|_| true)?, self.export_entries()?);
        if let Some(newest) = checkpoints.last().filter(|_| !overwrite && !dir.join(TRAINER_STATE).exists()) {
            bail!(
                "{} holds an unfinished run, up to {newest}; go on with it through --resume_from_checkpoint true, \
                 delete it through --overwrite_output_dir, or choose another --output_dir",
                dir.display()
            );
        }
        let in_the_way = hub::replaced_files(&folder::names(dir)?);
        ensure!(
            !export.is_empty() || in_the_way.is_empty(),
            "{} holds no model, yet saving one there would replace {}; move that away or choose another --output_dir",
            dir.display(),
            in_the_way.join(", ")
        );
        // After a job that saved nothing, the journal just goes on.
        if checkpoints.is_empty() && export.is_empty() && !overwrite && !resumes {
            return Ok(None);
        }
        // The mark of a finished run goes last, so that a crash on the way leaves one.
        let entries = [checkpoints, report::files_in(dir), export].concat();
        if entries.is_empty() {
            return Ok(None);
        }
        self.check_spares_starting_model(&entries)?;
        Ok(Some(Event::info(if overwrite {
            entries.iter().try_for_each(|name| folder::remove(dir, name))?;
            format!("The files of the earlier run in {} were deleted.", dir.display())
        } else {
            format!(
                "The files of the earlier run are now in {}.",
                folder::set_aside(dir, &entries)?.display()
            )
        })))
    }

    fn own_checkpoints(&self, wanted: impl Fn(u64) -> bool) -> Result<Vec<String>> {
        let steps = folder::steps(&self.options.output_dir)?.into_iter();
        Ok(steps
            .filter(|&step| wanted(step) && folder::is_ours(&self.path(step)))
            .map(folder::name)
            .collect())
    }

    /// The files of the model at the top of the folder, whoever wrote it, with `trainer_state.json` last.
    fn export_entries(&self) -> Result<Vec<String>> {
        let dir = &self.options.output_dir;
        let mut entries = hub::exported_files(dir, &folder::names(dir)?);
        entries.extend(dir.join(TRAINER_STATE).exists().then(|| TRAINER_STATE.to_owned()));
        Ok(entries)
    }

    fn check_spares_starting_model(&self, entries: &[String]) -> Result<()> {
        let dir = &self.options.output_dir;
        for model in self.options.starting_points() {
            let holds_model = |name: &String| {
                is_same(&dir.join(name), model) || name.ends_with("config.json") && is_same(dir, model)
            };
            ensure!(
                !entries.iter().any(holds_model),
                "the starting model, {}, is among the files that this run would replace; choose another --output_dir",
                model.display()
            );
        }
        Ok(())
    }

    /// Brings in the best checkpoint of a run that began in another folder: as links if it can, else as a copy.
    fn adopt(&self, best: &Sound, step: u64) -> Result<Option<Event>> {
        let partial = self.partial_path(step);
        let files: Vec<PathBuf> = best.files().map(Path::to_owned).collect();
        for name in &files {
            let (from, to) = (best.dir.join(name), partial.join(name));
            let copy = |_| fs::copy(&from, &to).and_then(|_| File::open(&to)?.sync_all());
            fs::create_dir_all(to.parent().unwrap_or(&partial))
                .and_then(|()| fs::hard_link(from.canonicalize()?, &to).or_else(copy))
                .with_context(|| format!("cannot copy {} to {}", from.display(), to.display()))?;
        }
        self.publish(step, &files)
    }

    /// The most new checkpoints that exist at once, from step `done` on, beside those `present`.
    pub(crate) fn most_at_once(&self, done: u64, present: usize) -> u64 {
        let (saving, steps) = (&self.options.saving, self.plan.steps);
        let every = |interval: u64| steps.total.div_ceil(interval) - done / interval;
        let to_come = match saving.cadence {
            _ if done == steps.total => 0,
            Cadence::Every(interval) => every(interval.of(steps.total)),
            Cadence::EveryEpoch => every(steps.per_epoch),
            Cadence::Never => saving.best.as_ref().is_some_and(|best| best.always_saved).into(),
        };
        // An old one goes only once the new one is whole.
        let kept = saving.total_limit.map(|limit| limit.max(1 + usize::from(saving.best.is_some())));
        to_come.min(kept.map_or(u64::MAX, |kept| kept.saturating_sub(present) as u64 + 1))
    }

    /// The room that the export and `count` checkpoints take.
    pub(crate) fn disk_bytes(&self, count: u64) -> u64 {
        let each: u64 = self.tensor_files(self.usual_contents()).iter().map(|files| files.bytes()).sum();
        each.saturating_mul(count).saturating_add(self.exporter.bytes() + SMALL_FILE_BYTES)
    }

    /// Refuses a volume on which a checkpoint could not be replaced by the next, and warns of one that will fill.
    fn check_room(&self, origin: &Origin) -> Result<Option<Event>> {
        let (dir, present) = (&self.options.output_dir, self.own_checkpoints(|_| true)?.len());
        let at_once = self.most_at_once(origin.step().unwrap_or(0), present);
        let needed = |count| self.disk_bytes(count);
        let free = hub::free_space(dir)?;
        let shortage = |count: u64| {
            let mebibytes = needed(count).div_ceil(1 << 20);
            let what = if count == 0 {
                "the model needs".into()
            } else {
                format!("the model and {count} checkpoint(s) need")
            };
            format!("{what} {mebibytes} MiB in {}, which has {} MiB free", dir.display(), free >> 20)
        };
        let least = at_once.min(if present == 0 { 2 } else { 1 });
        let smaller = match (least, self.usual_contents()) {
            (0, _) => "",
            (_, Contents::Everything) => ", or save less through --save_only_model or --save_strategy no",
            (_, Contents::Model) => ", or give --save_strategy no",
        };
        ensure!(
            free >= needed(least),
            "{}; free some space, choose another --output_dir{smaller}",
            shortage(least)
        );
        let warning =
            || Event::warning(format!("The disk will fill: {}. Set --save_total_limit.", shortage(at_once)));
        Ok((free < needed(at_once)).then(warning))
    }
}

pub(super) fn is_same(a: &Path, b: &Path) -> bool {
    a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
}
