//! Everything that is decided before a weight is loaded. Every rank makes the same plan.

use anyhow::Result;
use fsdp::{Layout, Spec};
use kernels::Dtype;
use model::{Decoder, Parameter};

use crate::Options;
use crate::inputs::{self, Inputs};
use crate::memory::{self, Capacity};
use crate::options::{Precision, Strategy};
use crate::steps::Steps;

pub(crate) struct Plan {
    pub(crate) decoder: Decoder,
    pub(crate) layout: Layout,
    pub(crate) ranks: usize,
    pub(crate) compute: Dtype,
    pub(crate) steps: Steps,
    pub(crate) longest_document: usize,
    pub(crate) micro_batch_tokens: usize,
    /// The first so many blocks keep only their input, and run again in the backward pass.
    pub(crate) recomputed_blocks: usize,
}

impl Plan {
    pub(crate) fn new(options: &Options, inputs: &Inputs, ranks: usize, capacity: Capacity) -> Result<Self> {
        let decoder = Decoder::new(inputs::describe(&inputs.files)?);
        let spec = |p: &Parameter| Spec {
            unit: p.unit,
            len: p.elements(),
            trainable: p.trainable,
            decays: p.decays(),
        };
        let specs: Vec<Spec> = decoder.parameters.iter().map(spec).collect();
        let shards = if options.strategy == Strategy::NoShard { 1 } else { ranks };
        let layout = Layout::new(&specs, decoder.units(), decoder.tied_parameter().is_some(), shards);
        let compute = if options.precision == Precision::Bf16 { Dtype::Bf16 } else { Dtype::F32 };
        let recompute = options.recompute.unwrap_or(false);
        let longest_document =
            inputs.splits().map(|split| split.statistics.longest_document).fold(1, usize::max);
        let fitted = || {
            memory::micro_batch_tokens(&decoder, &layout, (compute, recompute), capacity, longest_document)
        };
        Ok(Self {
            steps: Steps::new(inputs.train.statistics.rows, ranks, options.batch, options.length)?,
            micro_batch_tokens: options.micro_batch_tokens.unwrap_or_else(fitted),
            recomputed_blocks: if recompute { decoder.blocks.len() } else { 0 },
            decoder,
            layout,
            ranks,
            compute,
            longest_document,
        })
    }

    /// Floating-point operations for `tokens`, as transformers estimates them.
    pub(crate) fn operations(&self, tokens: u64) -> f64 {
        6.0 * tokens as f64 * self.decoder.parameters_outside_tables() as f64
    }

    /// The plan as people read it.
    pub(crate) fn summary(&self, options: &Options, inputs: &Inputs, device: String) -> report::Plan {
        let (parameters, data) = (&self.decoder.parameters, &inputs.train.statistics);
        let count = |parameter: &Parameter| parameter.elements() as u64;
        let recomputed = match self.recomputed_blocks {
            0 => String::new(),
            blocks => format!(", {blocks} of {} blocks recomputed", self.decoder.blocks.len()),
        };
        let mut details = vec![(
            "micro-batch".to_owned(),
            format!("up to {} tokens a rank{recomputed}", self.micro_batch_tokens),
        )];
        details.extend(inputs.eval.iter().map(|eval| ("evaluation".to_owned(), eval.statistics.to_string())));
        report::Plan {
            model: options.model.name_or_path.clone(),
            parameters: parameters.iter().map(count).sum(),
            trainable_parameters: parameters.iter().filter(|parameter| parameter.trainable).map(count).sum(),
            ranks: self.ranks,
            strategy: serde_json::json!(options.strategy).as_str().unwrap_or_default().to_owned(),
            device,
            precision: if self.compute == Dtype::Bf16 { "bf16" } else { "fp32" }.to_owned(),
            steps: self.steps.total,
            rows_per_step: self.steps.rows_per_step.min(data.rows) as u64,
            rows: data.rows as u64,
            tokens: data.tokens,
            rows_cut: data.rows_cut as u64,
            rows_dropped: data.rows_dropped as u64,
            details,
        }
    }
}
