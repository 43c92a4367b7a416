//! Checks that a job is the run that it resumes: it has the same base model, and for a finished run the same result.

use anyhow::{Result, ensure};
use comm::Collectives;
use config::Options;
use fsdp::ShardedParams;

use crate::checkpoint::ResumeFrom;
use crate::distributed::consensus::{agree, broadcast, on_rank0};
use crate::inputs::Inputs;
use crate::output::RunFiles;
use crate::plan::Plan;
use crate::records::Recipe;
use crate::setup::finished::Finished;
use crate::weights::adapter;
use crate::weights::identity::{Base, BaseIdentity};
use crate::weights::initial::InitialWeights;

pub(crate) struct BaseChecks<'a> {
    pub(crate) options: &'a Options,
    pub(crate) inputs: &'a Inputs,
    pub(crate) plan: &'a Plan,
    pub(crate) weights: &'a InitialWeights<'a>,
    pub(crate) world: &'a dyn Collectives,
}

impl BaseChecks<'_> {
    /// All ranks call this. It returns what to tell the user, if the run that this job resumes is over.
    /// Fails if the job wants another result.
    pub(crate) fn is_complete(&self, recipe: &Recipe) -> Result<Option<String>> {
        let (options, world, files, total) =
            (self.options, self.world, &self.inputs.files, self.plan.steps.total);
        let found = on_rank0(world, || {
            self.check_is_same_trial()?;
            Finished::find(options, total)
        })?;
        let Some(finished) = broadcast(world, 0, &found)? else { return Ok(None) };
        agree(world, finished.check_same_method(options, recipe))?;
        let message = agree(
            world,
            finished.explain(options, finished.check_is_this_job(options, self.inputs, total, recipe)),
        )?;
        let base = if broadcast(world, 0, &finished.needs_base_weights(options, files))? {
            BaseIdentity::new(files.config(), self.weights.hash(world)?)
        } else {
            BaseIdentity::of_config(files.config())
        };
        agree(world, finished.explain(options, finished.check_base(files, &base)))?;
        Ok(finished.is_whole.then_some(message))
    }

    /// A trial that went on from another's weights would report them as the result of its own values.
    fn check_is_same_trial(&self) -> Result<()> {
        let (options, dir) = (self.options, &self.options.output_dir);
        ensure!(
            !(options.saving.resume.newest
                && options.sinks.is_other_sweep_trial(dir)
                && RunFiles::scan(dir)?.has_saved()),
            "{} holds a run that is not this trial of the sweep; give each trial its own --output_dir, or leave out \
             --resume_from_checkpoint",
            dir.display()
        );
        Ok(())
    }

    /// All ranks call this. It returns the run's base, and loads the starting weights unless the checkpoint has all of
    /// them and there is no reference pass to run.
    pub(crate) fn load_base(
        &self,
        resume_from: &ResumeFrom,
        recipe: &Recipe,
        has_reference_pass: bool,
        sharded: &ShardedParams,
        shards: &dyn Collectives,
    ) -> Result<Base> {
        let (world, files) = (self.world, &self.inputs.files);
        let is_needed =
            has_reference_pass || resume_from.needs_base_weights(files, recipe, self.options.lora.is_some());
        if !broadcast(world, 0, &is_needed)? {
            return resume_from.base(files, BaseIdentity::of_config(files.config()));
        }
        let found = self.weights.load_sharded(files, sharded, shards, world)?;
        agree(world, self.check_base(resume_from, found))
    }

    /// Fails unless the starting adapter and the checkpoint were both trained on the model that was `found`.
    pub(crate) fn check_base(&self, resume_from: &ResumeFrom, found: BaseIdentity) -> Result<Base> {
        let files = &self.inputs.files;
        if let Some(adapter) = &self.inputs.adapter {
            adapter::check_base((adapter, self.weights.recorded_base().as_ref()), (files, &found), "")?;
        }
        resume_from.base(files, found)
    }
}
