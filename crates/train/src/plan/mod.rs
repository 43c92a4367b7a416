//! Everything that is decided before a weight is loaded. Every rank makes the same plan.

pub(crate) mod fit;
pub(crate) mod sharing;
pub(crate) mod steps;

use anyhow::{Result, ensure};
use config::Options;
use config::options::{OptimizerName, Precision};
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
use crate::objective::{self, Objective};
use crate::plan::fit::{Choices, Estimate, Fit, TokenBounds, TypicalStep, Workload};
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
        let steps = Steps::new(inputs.train.statistics.rows, ranks, options.batch, options.length)?;
        let compute = if options.precision == Precision::Bf16 { Dtype::Bf16 } else { Dtype::F32 };
        let objective = objective::choose(&options.loss.objective);
        decoder.set_token_loss(objective.token_loss());
        decoder.set_neftune_alpha(options.loss.neftune_alpha as f32);
        if options.loss.disable_dropout {
            decoder.disable_dropout();
        }
        let optimizer = choose_optimizer(options);
        let needs = Needs::of(&*objective, &decoder.spec);
        let tokens = |data, rows| TokenBounds::new(data, rows, ranks, needs);
        let workload = Workload {
            decoder: &decoder,
            stored: &stored,
            objective: &*objective,
            optimizer: &*optimizer,
            compute,
            tf32: options.tf32,
            strategy: options.strategy,
            ranks,
            hybrid_shards: options.shards(ranks, local_ranks),
            capacity,
            offload: options.offload,
            offloaded_units: 0,
            train: tokens(&inputs.train.statistics, steps.rows_per_step),
            eval: inputs.eval.as_ref().map(|eval| tokens(&eval.statistics, usize::MAX)),
            typical: TypicalStep::new(&inputs.train.statistics, steps.rows_per_step, ranks, needs),
            useful_for_sharing: 0,
            micro_batch_tokens: options.micro_batch_tokens,
            recompute: options.recompute,
            max_resident_units: options.max_resident_units,
        };
        let eval_rows = eval_rows(&*objective, steps, ranks);
        let surveys = options.share_prefixes.then(|| Surveys::new(inputs, steps, eval_rows)).transpose()?;
        let (workload, fit, sharing) = sharing::fit(workload, surveys.unwrap_or_default())?;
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
            estimate,
        })
    }

    /// Returns the batches in which the engine gets an evaluation's rows.
    pub(crate) fn eval_batches(&self, rows: usize) -> Vec<Vec<u32>> {
        let size = eval_rows(&*self.objective, self.steps, self.ranks);
        Vec::from_iter(0..rows as u32).chunks(size).map(<[u32]>::to_vec).collect()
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

    /// Returns the plan as people read it.
    pub(crate) fn summary(&self, options: &Options, inputs: &Inputs, device: String) -> report::PlanSummary {
        let (parameters, data) = (&self.decoder.parameters, &inputs.train.statistics);
        let count = |parameter: &Parameter| parameter.elements() as u64;
        let Fit {
            choices: Choices { micro_batch_tokens, recomputed_blocks, resident_units, .. },
            offloaded_units,
            usage,
        } = self.fit;
        let recomputed = match recomputed_blocks {
            0 => String::new(),
            blocks => format!(", {blocks} of {} blocks recomputed", self.decoder.num_blocks()),
        };
        let details = [
            ("micro-batch", format!("up to {micro_batch_tokens} tokens a rank{recomputed}")),
            ("memory", format!("{} of {} a rank\n{usage}", size(usage.total()), size(self.capacity.bytes))),
        ];
        let mut details = details.map(|(label, text)| (label.to_owned(), text)).to_vec();
        details.extend(self.sharing.describe(data.tokens).map(|text| ("sharing".to_owned(), text)));
        let (shards, replicas) = (self.layout.shards, self.ranks / self.layout.shards);
        if resident_units > 0 {
            let text = format!("{resident_units} of {} units stay gathered", self.decoder.units());
            details.push(("sharding".to_owned(), text));
        }
        if offloaded_units > 0 {
            let text = format!(
                "the frozen weights of {offloaded_units} of {} units lie in host memory",
                self.decoder.units()
            );
            details.push(("offloading".to_owned(), text));
        }
        if shards > 1 && replicas > 1 {
            details.push(("groups".to_owned(), format!("{replicas} replicas of {shards} shards")));
        }
        if let Some(Estimate { step_seconds, share_of_peak, .. }) = self.estimate {
            let [step, total] =
                [1, self.steps.total].map(|steps| report::format_duration(steps as f64 * step_seconds));
            let share = 100.0 * share_of_peak;
            let text =
                format!("about {step} a step and {total} for all steps, at {share:.0}% of the GPU's peak");
            details.push(("estimate".to_owned(), text));
        }
        if let Some((experts, top_k)) = self.decoder.spec.experts_and_top_k() {
            let coefficient = self.decoder.spec.router_aux_loss_coef;
            let text = format!(
                "{top_k} of {experts} for each token, with an auxiliary loss of weight {coefficient}"
            );
            details.push(("experts".to_owned(), text));
        }
        let asked = options.model.quantization.map(quantization::scheme);
        details
            .extend(quantization::describe(&self.decoder, asked).map(|text| ("quantised".to_owned(), text)));
        if self.objective.has_reference() {
            let eval_rows = inputs.eval.as_ref().map_or(0, |eval| eval.statistics.rows);
            let rows =
                report::format_count((self.steps.first_uses().concat().len() + eval_rows) as u64, "row");
            let model = if inputs.adapter.is_some() { "model with its adapter" } else { "model" };
            details.push((
                "reference".to_owned(),
                format!("the starting {model}, which scores {rows} before the first step"),
            ));
        }
        details.extend(inputs.vocabulary.details());
        details.push(("source".to_owned(), inputs.train.notes.join("\n")));
        if let Some(eval) = &inputs.eval {
            details
                .push(("evaluation".to_owned(), format!("{}\n{}", eval.statistics, eval.notes.join("\n"))));
        }
        report::PlanSummary {
            model: options.model.name_or_path.clone(),
            parameters: parameters.iter().filter(|parameter| parameter.is_counted()).map(count).sum(),
            trainable_parameters: parameters.iter().filter(|parameter| parameter.trainable).map(count).sum(),
            ranks: self.ranks,
            strategy: serde_json::json!(options.strategy).as_str().unwrap_or_default().to_owned(),
            device,
            precision: if self.compute == Dtype::Bf16 { "bf16" } else { "fp32" }.to_owned(),
            steps: self.steps.total,
            rows_per_step: self.steps.rows_per_step.min(data.rows) as u64,
            rows: data.rows as u64,
            tokens: data.tokens,
            rows_truncated: data.rows_truncated as u64,
            rows_dropped: data.rows_dropped as u64,
            packed_from: options.data.packing.then(|| (data.rows_read - data.rows_dropped) as u64),
            details,
        }
    }
}

/// Returns the number of rows that an evaluation gives the engine at once.
fn eval_rows(objective: &dyn Objective, steps: Steps, ranks: usize) -> usize {
    if objective.has_reference() { steps.rows_per_step } else { EVAL_ROWS_PER_RANK * ranks }
}

fn choose_optimizer(options: &Options) -> Box<dyn Optimizer> {
    let config::options::Optimizer { name, beta1, beta2, epsilon, weight_decay, .. } = options.optimizer;
    let adamw = AdamW { beta1, beta2, epsilon, weight_decay, is_8bit: false };
    match name {
        OptimizerName::AdamW => Box::new(adamw),
        OptimizerName::AdamW8bit => Box::new(AdamW { is_8bit: true, ..adamw }),
    }
}
