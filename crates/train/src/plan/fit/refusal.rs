//! Says why a job does not fit, and what would make it fit.

use anyhow::Result;
use config::options::Strategy;
use kernels::Dtype;
use model::{Decoder, LoraSource};
use quant::{Codebook, Scheme};

use super::workload::binary_search;
use super::{TokenBounds, Usage, Workload};
use crate::distributed::capacity::{Capacity, Hardware, USABLE_FRACTION, size};
use crate::weights::quantization;

/// No remedy asks for more ranks than this.
const MAX_RANKS: usize = 1024;
/// No remedy asks for shorter rows than this.
const MIN_LENGTH: usize = 16;

impl Workload<'_> {
    fn least_usage(&self) -> Result<Usage> {
        Self { offloaded_units: self.most_offloaded_units(), ..*self }.usage(self.leanest())
    }

    pub(crate) fn can_fit(&self) -> Result<bool> {
        Ok(self.least_usage()?.total() <= self.capacity.usable_bytes())
    }

    pub(super) fn refusal(&self) -> Result<String> {
        let (usage, capacity) = (self.least_usage()?, self.capacity);
        let memory = if capacity.hardware.is_gpu() { "on each GPU" } else { "on the machine" };
        let mut remedies = self.remedies()?;
        // The figure is rounded up by more than the last digit shown.
        let needed = (usage.total() as f64 / USABLE_FRACTION) as usize * capacity.ranks_sharing();
        let digit = 10_usize.pow(needed.ilog10() / 3 * 3) / 10;
        remedies.push(format!("{} of memory {memory}, and no lower --max_memory", size(needed + digit)));
        Ok(format!(
            "the job does not fit in memory. A rank needs at least {} and may use {} of its {}\n  {}\n\
             It would fit with any one of:\n  {}",
            size(usage.total()),
            size(capacity.usable_bytes()),
            size(capacity.bytes),
            usage.to_string().replace('\n', "\n  "),
            remedies.join("\n  ")
        ))
    }

    /// Each remedy has been tried in a dry run, and is enough by itself.
    fn remedies(&self) -> Result<Vec<String>> {
        let changes = [
            ("--micro_batch_tokens left out", Self { micro_batch_tokens: None, ..*self }),
            ("--activation_checkpointing left out", Self { recompute: None, ..*self }),
            ("--fsdp_sharding_strategy FULL_SHARD", Self { strategy: Strategy::FullShard, ..*self }),
            ("--fsdp_offload_params true", Self { offload: true, ..*self }),
            ("--bf16 true", Self { compute: Dtype::Bf16, ..*self }),
        ];
        let mut remedies = Vec::new();
        for (flags, changed) in changes {
            remedies.extend(changed.can_fit()?.then(|| flags.to_owned()));
        }
        remedies.extend(match self.optimizer {
            Some(_) => self.adapter_that_fits()?,
            None => self.quantization_that_fits()?,
        });
        let unfixed = Self { micro_batch_tokens: None, recompute: None, ..*self };
        if self.micro_batch_tokens.is_some()
            && self.recompute.is_some()
            && remedies.is_empty()
            && unfixed.can_fit()?
        {
            remedies.push("both --micro_batch_tokens and --activation_checkpointing left out".to_owned());
        }
        remedies.extend(self.ranks_that_fit()?.map(|ranks| format!("--num_processes {ranks}")));
        remedies.extend(self.length_that_fits()?.map(|length| format!("--max_length {length}")));
        Ok(remedies)
    }

    /// Tries the job's adapter, or else a usual one, over ever fewer bits. Those change the result, so they are only ever
    /// offered.
    fn adapter_that_fits(&self) -> Result<Option<String>> {
        let all_linear = serde_json::json!({"r": 16, "target_modules": "all-linear"});
        let config = self.decoder.adapter_config.as_ref();
        let mut decoder =
            Decoder::with_lora(self.decoder.spec.clone(), config.unwrap_or(&all_linear), LoraSource::File)?;
        let nf4 = [false, true].map(|nested| Some(Scheme::FourBit { codebook: Codebook::Nf4, nested }));
        for scheme in config.is_none().then_some(None).into_iter().chain(nf4) {
            self.stored.choose(&mut decoder, scheme);
            if !(Workload { decoder: &decoder, ..*self }).can_fit()? {
                continue;
            }
            let mut words = Vec::from_iter(config.is_none().then(|| "--use_peft".to_owned()));
            words.extend(scheme.map(|_| quantization::flags(scheme)));
            if self.decoder.quantized_by() == Some(Scheme::Int8) {
                words.push("in place of --load_in_8bit".to_owned());
            } else if config.is_none() && self.decoder.has_frozen() {
                words.push("in place of --frozen_parameters and --unfrozen_parameters".to_owned());
            }
            return Ok(Some(words.join(" ")));
        }
        Ok(None)
    }

    /// This is for a job that only evaluates. An adapter's weights are too few to count.
    fn quantization_that_fits(&self) -> Result<Option<String>> {
        let scheme = Some(Scheme::FourBit { codebook: Codebook::Nf4, nested: false });
        let mut decoder = Decoder::frozen(self.decoder.spec.clone());
        self.stored.choose(&mut decoder, scheme);
        Ok(Workload { decoder: &decoder, ..*self }.can_fit()?.then(|| quantization::flags(scheme)))
    }

    /// Each further GPU brings its memory. On a CPU, each further rank takes from the same memory.
    fn ranks_that_fit(&self) -> Result<Option<usize>> {
        let Hardware::Cpu { local_ranks, threads } = self.capacity.hardware else {
            return binary_search(self.ranks..=MAX_RANKS, |ranks| Self { ranks, ..*self }.can_fit());
        };
        let machines = self.ranks / local_ranks;
        let with_fewer = |fewer: usize| {
            let left = local_ranks - fewer;
            let hardware =
                Hardware::Cpu { local_ranks: left, threads: (threads * local_ranks).div_ceil(left) };
            let capacity =
                Capacity { bytes: self.capacity.bytes * local_ranks / left, hardware, ..self.capacity };
            Self { ranks: machines * left, capacity, ..*self }
        };
        Ok(binary_search(0..=local_ranks - 1, |fewer| with_fewer(fewer).can_fit())?
            .map(|fewer| with_fewer(fewer).ranks))
    }

    fn length_that_fits(&self) -> Result<Option<usize>> {
        let longest = self.longest_document();
        let shorter_by = |by: usize| {
            let truncate = |tokens: TokenBounds| tokens.truncated(longest - by);
            Self { train: truncate(self.train), eval: self.eval.map(truncate), ..*self }.can_fit()
        };
        Ok(binary_search(0..=longest.saturating_sub(MIN_LENGTH), shorter_by)?.map(|by| longest - by))
    }
}
