//! Answers the prompts of `--sample_prompts` with the present weights.
//!
//! Each rank continues its own texts, and all run the same number of passes, so the all-gathers stay in step.

use anyhow::Result;
use model::{Answer, Ending, Generation, LogitsNotFinite, Request, Runtime};
use report::Event;

use super::Trainer;
use crate::inputs::prompts::Prompts;
use crate::plan::fit::SampleBatches;

/// What a rank, or all ranks together, should do after a pass.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    Finished,
    Generating,
    Diverged,
    AskedToStop,
}

impl Trainer<'_> {
    /// All ranks call this. It does nothing in a run without prompts.
    pub(super) fn generate_samples(&mut self) -> Result<()> {
        let Some((prompts, batches)) = self.inputs.prompts.as_ref().zip(self.plan.samples) else {
            return Ok(());
        };
        let (step, epoch) = (self.progress.run.steps, self.progress.epoch);
        self.phase.enter(format!("while generating the samples of step {step}"));
        let (status, own) = self.devices.for_generation(|| self.answer_own(prompts, batches))?;
        if status == Status::Diverged {
            self.emit(Event::warning(format!(
                "Step {step} has no samples, since the logits are not finite."
            )));
        } else if status == Status::AskedToStop {
            self.emit(Event::info(format!("Step {step} has no samples, since the run was asked to stop.")));
        } else {
            let by_rank = self.engine.world.all_gather_bytes(&serde_json::to_vec(&own)?)?;
            if self.journal.is_some() {
                let samples = self.decode(prompts, &by_rank)?;
                self.emit(Event::Samples(report::Samples { step, epoch, samples }));
            }
        }
        self.discard_profile()
    }

    /// Rank r answers prompts r, r + ranks and so on. The answers are complete only if all ranks have finished.
    fn answer_own(&self, prompts: &Prompts, batches: SampleBatches) -> Result<(Status, Vec<Answer>)> {
        let (world, plan) = (self.engine.world, self.plan);
        let own: Vec<Request> =
            prompts.requests().into_iter().skip(world.rank()).step_by(world.size()).collect();
        let runtime = plan.decoder.runtime(self.devices.device.clone(), plan.compute, batches.max_length)?;
        let (mut own_batches, mut answers) = (own.chunks(batches.texts), Vec::new());
        for _ in 0..prompts.tokens.len().div_ceil(world.size() * batches.texts) {
            let requests = own_batches.next().unwrap_or_default();
            let status = self.answer(&runtime, requests, &prompts.end_tokens, &mut answers)?;
            if status != Status::Finished {
                return Ok((status, answers));
            }
        }
        Ok((Status::Finished, answers))
    }

    /// Runs one batch on each rank, and adds this one's to `answers`.
    fn answer(
        &self,
        runtime: &Runtime,
        requests: &[Request],
        end_tokens: &[u32],
        answers: &mut Vec<Answer>,
    ) -> Result<Status> {
        let mut generation =
            Generation::new(&self.plan.decoder, runtime, requests, end_tokens, Generation::PREFILL_TOKENS)?;
        loop {
            let own = match self.engine.model.decode(&mut generation) {
                Err(error) if error.is::<LogitsNotFinite>() => Status::Diverged,
                Err(error) => return Err(error),
                Ok(()) if self.stop_requests.reached_this_rank() => Status::AskedToStop,
                Ok(()) if generation.is_finished() => Status::Finished,
                Ok(()) => Status::Generating,
            };
            let by_rank = self.engine.world.all_gather_u64(&[own as u64])?.concat();
            let by_urgency = [Status::AskedToStop, Status::Diverged, Status::Generating];
            let status = by_urgency
                .into_iter()
                .find(|&status| by_rank.contains(&(status as u64)))
                .unwrap_or(Status::Finished);
            if status != Status::Generating {
                answers.extend_from_slice(generation.answers());
                return Ok(status);
            }
        }
    }

    /// Rank 0 calls this, with each rank's answers as JSON.
    fn decode(&self, prompts: &Prompts, by_rank: &[Vec<u8>]) -> Result<Vec<report::Sample>> {
        let by_rank: Vec<Vec<Answer>> =
            by_rank.iter().map(|json| serde_json::from_slice(json)).collect::<Result<_, _>>()?;
        let tokenizer = self.checkpoints.exporter.tokenizer()?;
        let sample = |index: usize| {
            let answer = &by_rank[index % by_rank.len()][index / by_rank.len()];
            Ok(report::Sample {
                prompt: prompts.shown[index].clone(),
                text: tokenizer.continuation(&prompts.tokens[index], answer.text_tokens())?,
                tokens: answer.tokens.clone(),
                ending: answer.ending.map_or("", Ending::name).to_owned(),
            })
        };
        (0..prompts.tokens.len()).map(sample).collect()
    }
}
