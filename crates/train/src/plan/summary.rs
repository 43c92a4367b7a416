//! The plan as people read it.

use config::Options;
use kernels::Dtype;
use model::Parameter;

use super::Plan;
use super::fit::{Choices, Estimate, Fit};
use crate::distributed::capacity::size;
use crate::inputs::Inputs;
use crate::weights::quantization;

impl Plan {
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
        if let Some((prompts, batches)) = inputs.prompts.as_ref().zip(self.samples) {
            let count = report::format_count(prompts.tokens.len() as u64, "prompt");
            let text = format!(
                "up to {} tokens for {count}, {} at a time on a rank",
                prompts.max_new_tokens, batches.texts
            );
            details.push(("samples".to_owned(), text));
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
