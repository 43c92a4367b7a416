//! Clears the output folder for a job. [`Cleanup::plan`] only looks, and makes every refusal; [`Cleanup::apply`] then
//! moves and deletes.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use report::Event;

use super::disk_space::freed_bytes;
use crate::checkpoint::{Checkpoints, ResumeFrom};
use crate::output::{
    self, InputFiles, RunFiles, checkpoints, files_under, is_same, moves, overwritten, remove_partial,
};
use crate::records::{ExportRecord, FileList, TRAINER_STATE};
use crate::setup::disk_space::DiskSpace;

pub(crate) struct Cleanup<'a> {
    dir: &'a Path,
    resume_from: &'a ResumeFrom,
    inputs: InputFiles,
    /// The step that the run resumes from, if its checkpoint is in this folder.
    resumed_here: Option<u64>,
    overwrites: bool,
    obsolete: Obsolete,
    /// Whether there is space for an overwritten model to wait until the new one is saved.
    defers_model_deletion: bool,
    disk_warning: Option<Event>,
}

/// What must be moved or deleted before the job starts.
#[derive(Default)]
struct Obsolete {
    checkpoints: Vec<u64>,
    /// The journal, and what the sinks wrote.
    reports: Vec<PathBuf>,
    /// The files of the model at the top, its weights first.
    model: Vec<PathBuf>,
    /// The same files with their checksums, if shardtune saved the model. Another trainer's is never deleted.
    own_model: Option<FileList>,
    partials: Vec<PathBuf>,
}

impl Obsolete {
    fn entries(&self) -> Vec<PathBuf> {
        let checkpoints = self.checkpoints.iter().map(|&step| checkpoints::name(step).into());
        self.model.iter().cloned().chain(checkpoints).chain(self.reports.iter().cloned()).collect()
    }
}

impl<'a> Cleanup<'a> {
    pub(crate) fn plan(
        checkpoints: &Checkpoints<'a>,
        resume_from: &'a ResumeFrom,
        inputs: &InputFiles,
    ) -> Result<Self> {
        let dir = &checkpoints.options.output_dir;
        let mut inputs = inputs.clone();
        for verified in resume_from.checkpoints() {
            let files = verified.files().map(|file| verified.dir.join(file));
            inputs.add(files, &format!("the checkpoint to resume from, {}", verified.dir.display()));
        }
        let resumed_here = resume_from.step_in(dir);
        let mut cleanup = Self {
            dir,
            resume_from,
            inputs,
            resumed_here,
            overwrites: checkpoints.options.saving.overwrite && resumed_here.is_none(),
            obsolete: Obsolete::default(),
            defers_model_deletion: true,
            disk_warning: None,
        };
        let run_files = RunFiles::scan(dir)?;
        let staying = run_files.checkpoints.iter().filter(|&&step| Some(step) <= resumed_here).count();
        let journal = report::check_journal(dir)?;
        if let Some(input) = cleanup.inputs.stored_in(&journal) {
            bail!("{input}, is where this run would keep its journal; choose another --output_dir");
        }
        cleanup.obsolete = cleanup.find_obsolete(run_files)?;
        cleanup.check_nothing_is_in_the_way(&checkpoints.exporter.companions())?;
        cleanup.check_keeps_inputs()?;
        cleanup.check_disk_space(&DiskSpace::new(checkpoints, resume_from.step().unwrap_or(0), staying))?;
        Ok(cleanup)
    }

    fn find_obsolete(&self, run_files: RunFiles) -> Result<Obsolete> {
        let dir = self.dir;
        if let Some(&newest) = run_files.checkpoints.last().filter(|_| self.resumed_here.is_none()) {
            ensure!(
                self.overwrites || run_files.has_finished_run(),
                "{} holds an unfinished run, up to {}; go on with it through --resume_from_checkpoint true, \
                 delete it through --overwrite_output_dir, or choose another --output_dir",
                dir.display(),
                checkpoints::name(newest)
            );
        }
        let RunFiles { names, mut checkpoints, export, export_files, partials } = run_files;
        // Whatever a resumed run saved later, damaged or not, would be written over.
        checkpoints.retain(|&step| Some(step) > self.resumed_here);
        let own_model = export.map(|export| export.list_of(&export_files));
        let mut model = match own_model {
            Some(_) => export_files,
            None => hub::trainer_output(dir, &names).into_iter().map(PathBuf::from).collect(),
        };
        model.sort_by_key(|file| !hub::is_weights_file(file));
        // After a job that saved nothing, the journal just goes on.
        let is_new_run = !checkpoints.is_empty()
            || !model.is_empty()
            || self.overwrites
            || self.resume_from.step().is_some();
        let reports =
            if is_new_run && self.resumed_here.is_none() { report::written_files(dir) } else { Vec::new() };
        Ok(Obsolete { checkpoints, reports, model, own_model, partials })
    }

    fn check_nothing_is_in_the_way(&self, companions: &[&str]) -> Result<()> {
        let is_needed = |name: &str| {
            hub::is_model_file(name)
                || companions.contains(&name)
                || [TRAINER_STATE, ExportRecord::FILE].contains(&name)
        };
        let is_obsolete = |file: &PathBuf| self.obsolete.model.iter().any(|entry| file.starts_with(entry));
        let mut names = output::names(self.dir)?;
        names.retain(|name| is_needed(name) && !files_under(self.dir, name.as_ref()).iter().all(is_obsolete));
        ensure!(
            names.is_empty(),
            "saving a model in {} would replace {}, which no run has recorded as its own; move that away or choose \
             another --output_dir",
            self.dir.display(),
            names.join(", ")
        );
        Ok(())
    }

    fn check_keeps_inputs(&self) -> Result<()> {
        if let Some((step, resume_from)) = self.resumed_here.zip(self.resume_from.dir()) {
            let is_resumed = |&&later: &&u64| is_same(&checkpoints::path(self.dir, later), resume_from);
            if let Some(&later) = self.obsolete.checkpoints.iter().find(is_resumed) {
                let [wrong, right] = [later, step].map(checkpoints::name);
                bail!("{wrong} in {} is of step {step}; rename it to {right}", self.dir.display());
            }
        }
        for entry in self.obsolete.entries().iter().chain(&self.obsolete.partials) {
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

    /// Counts on the space that the deletions will free.
    fn check_disk_space(&mut self, disk_space: &DiskSpace) -> Result<()> {
        let (dir, obsolete) = (self.dir, &self.obsolete);
        let under = |entries: &[PathBuf]| {
            entries.iter().flat_map(|entry| files_under(dir, entry)).collect::<Vec<_>>()
        };
        let mut deleted = under(&obsolete.partials);
        if self.overwrites {
            for name in obsolete.checkpoints.iter().map(|&step| PathBuf::from(checkpoints::name(step))) {
                let (own, _) = checkpoints::own_and_added_files(&dir.join(&name));
                deleted.extend(own.iter().map(|file| name.join(file)));
            }
            deleted.extend(under(&obsolete.reports));
        }
        let free = hub::free_space(dir)?;
        let mut available = free + freed_bytes(dir, &deleted);
        if let Some(model) =
            obsolete.own_model.as_ref().filter(|_| self.overwrites && available < disk_space.peak.1)
        {
            deleted.extend(model.unchanged(dir));
            let without_model = free + freed_bytes(dir, &deleted);
            if disk_space.fits_better(available, without_model) {
                (self.defers_model_deletion, available) = (false, without_model);
            }
        }
        self.disk_warning = disk_space.check(dir, available)?;
        Ok(())
    }

    /// Returns what the user should be told.
    pub(crate) fn apply(self) -> Result<Vec<Event>> {
        let dir = self.dir;
        for partial in &self.obsolete.partials {
            // A partial folder that cannot be removed only wastes space.
            let _ = remove_partial(&dir.join(partial));
        }
        // A run that began in another folder brings its best checkpoint along. Copying can fail, so it comes first.
        let best = self
            .resume_from
            .best()
            .filter(|(step, best)| !is_same(&best.dir, &checkpoints::path(dir, *step)));
        let mut staged = None;
        if let Some((step, best)) = best {
            let files: Vec<PathBuf> = best.files().map(Path::to_owned).collect();
            checkpoints::stage_copy(dir, step, &best.dir, &files)?;
            staged = Some((step, files));
        }

        if !self.overwrites && self.resumed_here.is_none() {
            overwritten::keep_all(dir)?;
        }
        let mut notices = Vec::from_iter(if self.overwrites { self.overwrite()? } else { self.set_aside()? });
        if let Some((step, files)) = staged {
            notices.extend(checkpoints::publish(
                dir,
                step,
                &files,
                &self.resume_from.run().unwrap_or_default(),
            )?);
        }
        notices.extend(self.disk_warning);
        Ok(notices)
    }

    fn set_aside(&self) -> Result<Option<Event>> {
        let entries = self.obsolete.entries();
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
        let (dir, obsolete) = (self.dir, &self.obsolete);
        if obsolete.entries().is_empty() {
            return Ok(None);
        }
        let aside = (!obsolete.model.is_empty())
            .then(|| moves::set_aside(dir, &obsolete.model, obsolete.own_model.as_ref()))
            .transpose()?;
        obsolete.checkpoints.iter().try_for_each(|&step| checkpoints::remove(dir, step))?;
        obsolete.reports.iter().try_for_each(|entry| output::remove(dir, entry))?;
        let mut text = format!("The files of the earlier run in {} were deleted", dir.display());
        match aside {
            None => {}
            Some(aside) if obsolete.own_model.is_none() => {
                text = format!(
                    "shardtune did not save the model that was in {}, which is now in {}",
                    dir.display(),
                    aside.display()
                );
            }
            Some(aside) if self.defers_model_deletion => {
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
