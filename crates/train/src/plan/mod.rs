//! Everything that is decided before a weight is loaded. Every rank makes the same plan.

pub(crate) mod eval;
pub(crate) mod fit;
pub(crate) mod sharing;
pub(crate) mod steps;
mod summary;

use anyhow::{Result, ensure};
use config::Options;
use config::options::OptimizerName;
use cuda::ExpectedSequences;
use data::Prepared;
use fsdp::{AdamW, Layout, Optimizer};
use kernels::Dtype;
use model::{Decoder, Parameter};

use crate::distributed::capacity::{Capacity, size};
use crate::distributed::host_memory;
use crate::engine::microbatch::Needs;
use crate::engine::splits::{Data, SplitData};
use crate::inputs::Inputs;
use crate::inputs::prompts::Prompts;
use crate::objective::{self, Objective};
use crate::plan::fit::{Estimate, Fit, SampleBatches, TokenBounds, Workload};
use crate::plan::sharing::{Sharing, Surveys};
use crate::plan::steps::Steps;
use crate::reference::Table;
use crate::weights::quantization::{self, StoredQuantization};

/// This is far above any real model, and small enough that no count of bytes overflows.
const MAX_PARAMETERS: usize = 1 << 44;

/// An evaluation gives the engine this many rows at once for each rank, which is enough to fill the micro-batches evenly.
const EVAL_ROWS_PER_RANK: usize = 256;

pub(crate) struct Plan {
    pub(crate) decoder: Decoder,
    pub(crate) objective: Box<dyn Objective>,
    pub(crate) optimizer: Box<dyn Optimizer>,
    pub(crate) layout: Layout,
    pub(crate) ranks: usize,
    pub(crate) compute: Dtype,
    pub(crate) steps: Steps,
    pub(crate) longest_document: usize,
    pub(crate) expected_sequences: ExpectedSequences,
    pub(crate) capacity: Capacity,
    pub(crate) fit: Fit,
    pub(crate) sharing: Sharing,
    /// Only a run with `--sample_prompts` has these.
    pub(crate) samples: Option<SampleBatches>,
    /// Only a card whose speed is known has an estimate.
    pub(crate) estimate: Option<Estimate>,
}

impl Plan {
    /// Fails if the job cannot be made to fit in `capacity`.
    pub(crate) fn new(
        options: &Options,
        inputs: &Inputs,
        (ranks, local_ranks): (usize, usize),
        capacity: Capacity,
    ) -> Result<Self> {
        let mut decoder = inputs.decoder(options)?;
        let stored = StoredQuantization::of(&inputs.files)?;
        if options.lora.is_some() {
            stored.choose(&mut decoder, options.model.quantization.map(quantization::scheme));
        }
        let objective = objective::choose(&options.loss.objective);
        configure(&mut decoder, options, &*objective, capacity)?;
        decoder.set_neftune_alpha(options.loss.neftune_alpha as f32);
        if options.loss.disable_dropout {
            decoder.disable_dropout();
        }
        let steps = Steps::new(inputs.train.statistics.rows, ranks, options.batch, options.length)?;
        let optimizer = choose_optimizer(options);
        let needs = Needs::of(&*objective, &decoder.spec);
        let data = (&inputs.train.statistics, steps.rows_per_step);
        let workload = Workload {
            optimizer: Some(&*optimizer),
            eval: inputs
                .eval
                .as_ref()
                .map(|eval| TokenBounds::new(&eval.statistics, usize::MAX, ranks, needs)),
            ..Workload::new(options, (&decoder, &stored), &*objective, data, (ranks, local_ranks), capacity)
        };
        let eval_rows = eval_rows(&*objective, steps.rows_per_step, ranks);
        let surveys = options.share_prefixes.then(|| Surveys::new(inputs, steps, eval_rows)).transpose()?;
        let (workload, mut fit, sharing) = sharing::fit(workload, surveys.unwrap_or_default())?;
        let fit_samples = |prompts: &Prompts| workload.fit_samples(&mut fit, &prompts.requests());
        let samples = inputs.prompts.as_ref().map(fit_samples).transpose()?;
        let compute = workload.compute;
        let layout = workload.layout();
        let estimate =
            if capacity.hardware.card().is_some() { workload.estimate(fit.choices)? } else { None };
        let expected_sequences = workload.expected_sequences(fit.choices);
        let longest_document =
            inputs.splits().map(|split| split.statistics.longest_document).fold(1, usize::max);
        Ok(Self {
            decoder,
            objective,
            optimizer,
            layout,
            ranks,
            compute,
            steps,
            longest_document,
            expected_sequences,
            capacity,
            fit,
            sharing,
            samples,
            estimate,
        })
    }

    /// Returns the batches in which the engine gets an evaluation's rows.
    pub(crate) fn eval_batches(&self, rows: usize) -> Vec<Vec<u32>> {
        batches_in_order(rows, eval_rows(&*self.objective, self.steps.rows_per_step, self.ranks))
    }

    /// Maps the tokenized data. Its reference is yet to be filled.
    pub(crate) fn open_data(&self, inputs: &Inputs) -> Result<Data> {
        let open = |prepared: &Prepared, shared_budget, wanted: &dyn Fn(usize) -> Vec<Vec<u32>>| {
            let dataset = prepared.open()?;
            let reference =
                self.objective.has_reference().then(|| Table::new(dataset.len(), wanted(dataset.len())));
            anyhow::Ok(SplitData { dataset, reference: reference.unwrap_or_default(), shared_budget })
        };
        Ok(Data {
            train: open(&inputs.train, self.sharing.train_budget, &|_| self.steps.first_uses())?,
            eval: inputs
                .eval
                .as_ref()
                .map(|eval| open(eval, self.sharing.eval_budget, &|rows| self.eval_batches(rows)))
                .transpose()?,
        })
    }

    /// A plan counts on the whole machine, so that it repeats. This says if others hold too much of it now.
    pub(crate) fn shortage(&self, local_ranks: usize) -> Option<String> {
        let usage = self.fit.usage;
        let on_host = if self.capacity.hardware.is_gpu() { usage.offloaded } else { usage.total() };
        let (needed, available) = (on_host * local_ranks, host_memory::available_bytes()?);
        (needed > available).then(|| {
            format!(
                "The plan needs {} of this machine's memory, and {} is free now. If the run is killed, stop other \
                 programs or set --max_memory.",
                size(needed),
                size(available)
            )
        })
    }

    /// Returns notes on the flags that have no effect in a run this short.
    pub(crate) fn short_run_notes(&self, options: &Options) -> Vec<String> {
        let (total, mut notes) = (self.steps.total, Vec::new());
        if options.schedule.ends_in_warmup(total) {
            notes.push(format!(
                "The run ends after step {total}, within its warmup, so --learning_rate is never reached."
            ));
        }
        if let Some(interval) = options.logging.cadence.interval(total).filter(|&interval| interval > total)
            && !options.logging.first_step
        {
            notes.push(format!(
                "The run ends after step {total}, so --logging_steps {interval} logs no step."
            ));
        }
        notes
    }

    /// Returns the FLOPs for `tokens`, as transformers estimates them.
    pub(crate) fn flops(&self, tokens: u64) -> f64 {
        6.0 * tokens as f64 * self.decoder.non_embedding_parameters() as f64
    }
}

/// Sets what the decoder needs to know of the loss and of the hardware, whether or not it trains.
fn configure(
    decoder: &mut Decoder,
    options: &Options,
    objective: &dyn Objective,
    capacity: Capacity,
) -> Result<()> {
    if let Some(coefficient) = options.model.router_aux_loss_coef {
        ensure!(
            coefficient == 0.0 || decoder.spec.experts_and_top_k().is_some(),
            "--router_aux_loss_coef balances a mixture of experts, and this model is none; leave it out"
        );
        decoder.spec.router_aux_loss_coef = coefficient;
    }
    if capacity.hardware.is_gpu() {
        // On a GPU the head's GEMMs are bound by memory bandwidth unless a chunk has thousands of rows.
        decoder.grow_logit_chunks(capacity.bytes / 128);
    }
    let parameters: usize = decoder.parameters.iter().map(Parameter::elements).sum();
    ensure!(parameters <= MAX_PARAMETERS, "the model has {parameters} parameters; see its config.json");
    decoder.set_token_loss(objective.token_loss());
    Ok(())
}

/// Returns the number of rows that an evaluation gives the engine at once.
fn eval_rows(objective: &dyn Objective, rows_per_step: usize, ranks: usize) -> usize {
    if objective.has_reference() { rows_per_step } else { EVAL_ROWS_PER_RANK * ranks }
}

/// Cuts `rows`, in their order, into batches of `size`.
fn batches_in_order(rows: usize, size: usize) -> Vec<Vec<u32>> {
    Vec::from_iter(0..rows as u32).chunks(size).map(<[u32]>::to_vec).collect()
}

fn choose_optimizer(options: &Options) -> Box<dyn Optimizer> {
    let config::options::Optimizer { name, beta1, beta2, epsilon, weight_decay, .. } = options.optimizer;
    let adamw = AdamW { beta1, beta2, epsilon, weight_decay, is_8bit: false };
    match name {
        OptimizerName::AdamW => Box::new(adamw),
        OptimizerName::AdamW8bit => Box::new(AdamW { is_8bit: true, ..adamw }),
    }
}
