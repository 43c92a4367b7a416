//! Makes the output folder a job's own. [`Claim::new`] only looks, and makes every refusal; [`Claim::carry_out`] then
//! moves and deletes.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use report::Event;

use super::room::{Room, freed_bytes};
use super::{InputFiles, Owned, checkpoints, files_under, is_same, moves, overwritten, remove_partial};
use crate::checkpoint::{Checkpoints, ResumeFrom};
use crate::export::{ExportRecord, Listing, TRAINER_STATE};

pub(crate) struct Claim<'a> {
    dir: &'a Path,
    origin: &'a ResumeFrom,
    inputs: InputFiles,
    /// The step that the run goes on from, if its checkpoint is in this folder.
    resumed_here: Option<u64>,
    overwrites: bool,
    leaving: Leaving,
    /// Whether there is room for an overwritten model to wait until the new one is saved.
    model_waits: bool,
    room_warning: Option<Event>,
}

/// What must make way for the job.
#[derive(Default)]
struct Leaving {
    checkpoints: Vec<u64>,
    /// The journal, and what the sinks wrote.
    reports: Vec<PathBuf>,
    /// The files of the model at the top, its weights first.
    model: Vec<PathBuf>,
    /// The same with their checksums, if shardtune saved the model. Another trainer's is never deleted.
    own_model: Option<Listing>,
    partials: Vec<PathBuf>,
}

impl Leaving {
    fn entries(&self) -> Vec<PathBuf> {
        let checkpoints = self.checkpoints.iter().map(|&step| checkpoints::name(step).into());
        self.model.iter().cloned().chain(checkpoints).chain(self.reports.iter().cloned()).collect()
    }
}

impl<'a> Claim<'a> {
    pub(crate) fn new(
        checkpoints: &Checkpoints<'a>,
        origin: &'a ResumeFrom,
        inputs: &InputFiles,
    ) -> Result<Self> {
        let dir = &checkpoints.options.output_dir;
        let mut inputs = inputs.clone();
        for sound in origin.checkpoints() {
            let files = sound.files().map(|file| sound.dir.join(file));
            inputs.add(files, &format!("the checkpoint to go on from, {}", sound.dir.display()));
        }
        let resumed_here = origin.step_in(dir);
        let mut claim = Self {
            dir,
            origin,
            inputs,
            resumed_here,
            overwrites: checkpoints.options.saving.overwrite && resumed_here.is_none(),
            leaving: Leaving::default(),
            model_waits: true,
            room_warning: None,
        };
        let owned = Owned::survey(dir)?;
        let staying = owned.checkpoints.iter().filter(|&&step| Some(step) <= resumed_here).count();
        let journal = report::check_journal(dir)?;
        if let Some(input) = claim.inputs.stored_in(&journal) {
            bail!("{input}, is where this run would keep its journal; choose another --output_dir");
        }
        claim.leaving = claim.choose_leaving(owned)?;
        claim.check_nothing_is_in_the_way(&checkpoints.exporter.tokenizer_companions())?;
        claim.check_spares_inputs()?;
        claim.check_room(&Room::new(checkpoints, origin.step().unwrap_or(0), staying))?;
        Ok(claim)
    }

    fn choose_leaving(&self, owned: Owned) -> Result<Leaving> {
        let dir = self.dir;
        if let Some(&newest) = owned.checkpoints.last().filter(|_| self.resumed_here.is_none()) {
            ensure!(
                self.overwrites || owned.has_finished_run(),
                "{} holds an unfinished run, up to {}; go on with it through --resume_from_checkpoint true, \
                 delete it through --overwrite_output_dir, or choose another --output_dir",
                dir.display(),
                checkpoints::name(newest)
            );
        }
        let Owned { names, mut checkpoints, export, export_files, partials } = owned;
        // Whatever a resumed run saved later, sound or not, would be written over.
        checkpoints.retain(|&step| Some(step) > self.resumed_here);
        let own_model = export.map(|export| export.listing_of(&export_files));
        let mut model = match own_model {
            Some(_) => export_files,
            None => hub::trainer_output(dir, &names).into_iter().map(PathBuf::from).collect(),
        };
        model.sort_by_key(|file| !hub::is_weights_file(file));
        // After a job that saved nothing, the journal just goes on.
        let is_new_run =
            !checkpoints.is_empty() || !model.is_empty() || self.overwrites || self.origin.step().is_some();
        let reports =
            if is_new_run && self.resumed_here.is_none() { report::written_files(dir) } else { Vec::new() };
        Ok(Leaving { checkpoints, reports, model, own_model, partials })
    }

    fn check_nothing_is_in_the_way(&self, companions: &[&str]) -> Result<()> {
        let is_needed = |name: &str| {
            hub::is_model_file(name)
                || companions.contains(&name)
                || [TRAINER_STATE, ExportRecord::FILE].contains(&name)
        };
        let leaves = |file: &PathBuf| self.leaving.model.iter().any(|entry| file.starts_with(entry));
        let mut names = super::names(self.dir)?;
        names.retain(|name| is_needed(name) && !files_under(self.dir, name.as_ref()).iter().all(leaves));
        ensure!(
            names.is_empty(),
            "saving a model in {} would replace {}, which no run has recorded as its own; move that away or choose \
             another --output_dir",
            self.dir.display(),
            names.join(", ")
        );
        Ok(())
    }

    fn check_spares_inputs(&self) -> Result<()> {
        if let Some((step, origin)) = self.resumed_here.zip(self.origin.dir()) {
            let is_origin = |&&later: &&u64| is_same(&checkpoints::path(self.dir, later), origin);
            if let Some(&later) = self.leaving.checkpoints.iter().find(is_origin) {
                let [wrong, right] = [later, step].map(checkpoints::name);
                bail!("{wrong} in {} is of step {step}; rename it to {right}", self.dir.display());
            }
        }
        for entry in self.leaving.entries().iter().chain(&self.leaving.partials) {
            let path = self.dir.join(entry);
            if let Some(input) = self.inputs.reached_through(&path) {
                bail!(
                    "{input}, needs {}, which this run would replace; choose another --output_dir",
                    path.display()
                );
            }
        }
        Ok(())
    }

    /// Counts on the room that the deletions will free.
    fn check_room(&mut self, room: &Room) -> Result<()> {
        let (dir, leaving) = (self.dir, &self.leaving);
        let under = |entries: &[PathBuf]| {
            entries.iter().flat_map(|entry| files_under(dir, entry)).collect::<Vec<_>>()
        };
        let mut deleted = under(&leaving.partials);
        if self.overwrites {
            for name in leaving.checkpoints.iter().map(|&step| PathBuf::from(checkpoints::name(step))) {
                let (own, _) = checkpoints::own_and_added_files(&dir.join(&name));
                deleted.extend(own.iter().map(|file| name.join(file)));
            }
            deleted.extend(under(&leaving.reports));
        }
        let free = hub::free_space(dir)?;
        let mut available = free + freed_bytes(dir, &deleted);
        if let Some(model) = leaving.own_model.as_ref().filter(|_| self.overwrites && available < room.most.1)
        {
            deleted.extend(model.unchanged(dir));
            let without_model = free + freed_bytes(dir, &deleted);
            if room.fits_better(available, without_model) {
                (self.model_waits, available) = (false, without_model);
            }
        }
        self.room_warning = room.check(dir, available)?;
        Ok(())
    }

    /// Returns what the user should be told.
    pub(crate) fn carry_out(self) -> Result<Vec<Event>> {
        let dir = self.dir;
        for partial in &self.leaving.partials {
            // One that cannot go only takes room.
            let _ = remove_partial(&dir.join(partial));
        }
        // A run that began in another folder brings its best checkpoint along. Copying can fail, so it comes first.
        let best =
            self.origin.best().filter(|(step, best)| !is_same(&best.dir, &checkpoints::path(dir, *step)));
        let staged = best.map(|(step, best)| anyhow::Ok((step, checkpoints::stage_copy(dir, step, best)?)));
        let staged = staged.transpose()?;

        if !self.overwrites && self.resumed_here.is_none() {
            overwritten::keep_all(dir)?;
        }
        let mut notices = Vec::from_iter(if self.overwrites { self.overwrite()? } else { self.set_aside()? });
        if let Some((step, files)) = staged {
            notices.extend(checkpoints::publish(dir, step, &files, &self.origin.run().unwrap_or_default())?);
        }
        notices.extend(self.room_warning);
        Ok(notices)
    }

    fn set_aside(&self) -> Result<Option<Event>> {
        let entries = self.leaving.entries();
        if entries.is_empty() {
            return Ok(None);
        }
        let aside = moves::set_aside(self.dir, &entries, None)?;
        Ok(Some(Event::info(match self.resumed_here {
            Some(step) => {
                format!(
                    "The run goes on from step {step}; what it had saved since is now in {}.",
                    aside.display()
                )
            }
            None => format!("The files of the earlier run are now in {}.", aside.display()),
        })))
    }

    fn overwrite(&self) -> Result<Option<Event>> {
        let (dir, leaving) = (self.dir, &self.leaving);
        if leaving.entries().is_empty() {
            return Ok(None);
        }
        let aside = (!leaving.model.is_empty())
            .then(|| moves::set_aside(dir, &leaving.model, leaving.own_model.as_ref()))
            .transpose()?;
        leaving.checkpoints.iter().try_for_each(|&step| checkpoints::remove(dir, step))?;
        leaving.reports.iter().try_for_each(|entry| super::remove(dir, entry))?;
        let mut text = format!("The files of the earlier run in {} were deleted", dir.display());
        match aside {
            None => {}
            Some(aside) if leaving.own_model.is_none() => {
                text = format!(
                    "shardtune did not save the model that was in {}, which is now in {}",
                    dir.display(),
                    aside.display()
                );
            }
            Some(aside) if self.model_waits => {
                text += &format!(
                    ", but for its model, which stays in {} until the new one is saved",
                    aside.display()
                );
            }
            Some(aside) => {
                let kept = overwritten::delete_overwritten(dir, &self.inputs)?;
                if kept.contains(&aside) {
                    text += &format!(
                        ", but for those that had been edited, which are now in {}",
                        aside.display()
                    );
                }
            }
        }
        Ok(Some(Event::info(text + ".")))
    }
}
