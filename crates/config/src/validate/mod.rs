//! Reads the flags into a [`JobConfig`], and checks the rules that involve more than one flag.

mod eval_job;
mod evaluation;
mod loss;
pub mod notes;
pub mod placement;
mod reporting;
mod rows;
#[cfg(test)]
mod tests;
pub mod upload;
mod weights;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use data::Sampling;
use serde_json::json;

use crate::compat::deepspeed::Zero;
use crate::compat::{accelerate, peft};
use crate::flags::value_types::{IntervalStrategy, MixedPrecision, SamplingStrategy};
use crate::flags::{self, Key, key};
use crate::options::{
    Batch, Cadence, Device, EvalJob, Length, Logging, LrSchedule, Model, Optimizer, Options, Precision,
    Resume, Saving, Steps,
};
use crate::values::FlagValues;
use placement::Placement;

const MAX_THREADS: usize = 4096;
const MAX_ROWS_PER_STEP: usize = u32::MAX as usize;

/// What the ranks need, and what only their launcher needs.
#[derive(Debug)]
pub struct JobConfig {
    pub options: Options,
    /// This is `None` for a job that trains.
    pub eval: Option<EvalJob>,
    pub placement: Placement,
    pub max_restarts: u64,
}

impl JobConfig {
    pub fn new(values: &FlagValues) -> Result<Self> {
        let eval = eval_job::job(values)?;
        let of_eval_job = eval.is_some().then(|| eval_job::own_values(values));
        let values = of_eval_job.as_ref().unwrap_or(values);
        let mut options = Options {
            model: model(values, eval.as_ref())?,
            lora: peft::lora(values)?,
            freezing: weights::freezing(values)?,
            loss: loss::loss(values)?,
            data: rows::data(values, eval.is_some())?,
            batch: batch(values)?,
            deepspeed_batch_size: values.deepspeed.train_batch_size,
            length: length(values)?,
            optimizer: optimizer(values)?,
            schedule: schedule(values)?,
            precision: precision(values),
            tf32: values.get(key::tf32).unwrap_or(false),
            device: device(values)?,
            gpu_ids: gpu_ids(values)?,
            offload: accelerate::offload(values),
            strategy: placement::apply_mesh_sizes(values, accelerate::strategy(values)?)?,
            cluster: placement::cluster(values)?,
            recompute: match values.get(key::fsdp_activation_checkpointing) {
                true => Some(true),
                false => values.get(key::activation_checkpointing),
            },
            threads: threads(values, key::num_cpu_threads_per_process)?.and_then(NonZeroUsize::new),
            micro_batch_tokens: values.get(key::micro_batch_tokens),
            share_prefixes: values.get(key::share_prefixes),
            max_resident_units: values.get(key::max_resident_units),
            max_memory: values.get(key::max_memory),
            profile: values.get(key::profile),
            logging: Logging {
                cadence: cadence(values, key::logging_strategy, key::logging_steps)?,
                first_step: values.get(key::logging_first_step),
                progress_bar: !values.get(key::disable_tqdm),
            },
            evaluation: evaluation::evaluation(values)?,
            samples: evaluation::samples(values)?,
            saving: saving(values)?,
            seed: values.get(key::seed),
            output_dir: output_dir(values)?,
            run_name: values.get(key::run_name),
            sinks: reporting::sinks(values)?,
            collective_timeout: Duration::from_secs(values.get(key::ddp_timeout).min(u32::MAX.into())),
            effective_flags: values.effective(),
        };
        if let Some(job) = &eval {
            eval_job::choose_rows(values, job, &mut options)?;
        }
        options.data.check()?;
        options.sinks.record_command_line(std::process::id(), flags::is_secret);
        record_overrides(&mut options);
        let max_restarts = values.get(key::max_restarts);
        ensure!(
            max_restarts == 0 || !options.saving.only_model,
            "--max_restarts needs checkpoints that can be resumed; leave out --save_only_model"
        );
        Ok(Self { options, eval, placement: Placement::new(values)?, max_restarts })
    }
}

/// Where one flag has overridden another, reports and checkpoints get the value that the run uses.
fn record_overrides(options: &mut Options) {
    let Resume { newest, path } = &options.saving.resume;
    let resume = path.as_ref().map(|path| json!(path.to_string_lossy())).or(newest.then_some(json!(true)));
    let overrides = [
        (key::resume_from_checkpoint.name, json!(resume)),
        (key::bf16.name, json!(options.precision == Precision::Bf16)),
        (key::fp16.name, json!(false)),
        (key::max_grad_norm.name, json!(options.optimizer.max_grad_norm.unwrap_or(0.0))),
        (key::fsdp_sharding_strategy.name, json!(options.strategy)),
        (key::activation_checkpointing.name, json!(options.recompute)),
        // The same value is also recorded under transformers' name for it.
        ("gradient_checkpointing", json!(options.recompute)),
    ];
    options.effective_flags.extend(overrides.map(|(name, value)| (name.to_owned(), value)));
}

fn model(values: &FlagValues, eval: Option<&EvalJob>) -> Result<Model> {
    let name = values.get(key::model_name_or_path);
    let first_evaluated = eval.and_then(|job| job.request.models.first().cloned());
    let name = name.filter(|name| !name.is_empty()).or(first_evaluated);
    let name_or_path = name.context("--model_name_or_path is required: a folder, or a name on the Hub")?;
    ensure!(
        values.get(key::tokenizer_name_or_path).is_none_or(|name| name.is_empty() || name == name_or_path),
        "--tokenizer_name_or_path is not the model, whose own tokenizer is always used; copy that tokenizer's files into \
         a copy of the model, or borrow its template with --chat_template_path"
    );
    Ok(Model {
        // As in transformers, a folder is taken as it is.
        revision: values.get(key::model_revision).filter(|_| !Path::new(&name_or_path).is_dir()),
        name_or_path,
        export_dtype: values.get(key::dtype),
        use_cache: values.get(key::use_cache),
        router_aux_loss_coef: values.get(key::router_aux_loss_coef),
        quantization: weights::quantization(values, eval.is_some())?,
    })
}

/// Of `--use_cpu` and `--device`, the one from the source with higher precedence wins.
fn device(values: &FlagValues) -> Result<Device> {
    let (device, use_cpu) = (values.get(key::device), values.get(key::use_cpu));
    let (device_layer, cpu_layer) = (values.layer(key::device), values.layer(key::use_cpu));
    ensure!(
        !(use_cpu && device == Device::Cuda && device_layer == cpu_layer),
        "--use_cpu and --device cuda contradict each other; leave one out"
    );
    Ok(if use_cpu && cpu_layer >= device_layer { Device::Cpu } else { device })
}

fn batch(values: &FlagValues) -> Result<Batch> {
    let seed = values.get(key::data_seed).unwrap_or(values.get(key::seed));
    // A stream is read in order, as in TRL.
    let is_stream = values.get(key::dataset_streaming) && matches!(length(values)?, Length::Steps(_));
    let batch = Batch {
        per_device_train: values.get(key::per_device_train_batch_size),
        per_device_eval: values.get(key::per_device_eval_batch_size).min(MAX_ROWS_PER_STEP),
        accumulation: values.get(key::gradient_accumulation_steps),
        ranks_per_batch: placement::ranks_per_batch(values)?,
        drop_last: values.get(key::dataloader_drop_last),
        sampling: match values.get(key::train_sampling_strategy) {
            _ if is_stream => Sampling::Sequential,
            SamplingStrategy::Sequential => Sampling::Sequential,
            SamplingStrategy::Random | SamplingStrategy::GroupByLength => Sampling::Random { seed },
            // transformers gives this sampler none of the job's seeds.
            SamplingStrategy::BatchRebalance => Sampling::Random { seed: 42 },
        },
    };
    ensure!(
        batch.per_device_train.saturating_mul(batch.accumulation) <= MAX_ROWS_PER_STEP,
        "--per_device_train_batch_size times --gradient_accumulation_steps must be at most {MAX_ROWS_PER_STEP}"
    );
    Ok(batch)
}

fn length(values: &FlagValues) -> Result<Length> {
    Ok(match (values.get(key::max_steps), values.get(key::num_train_epochs)) {
        (steps @ 1.., _) => Length::Steps(steps.unsigned_abs()),
        (_, epochs) if epochs > 0.0 => Length::Epochs(epochs),
        _ => bail!("there is nothing to train: give --num_train_epochs or --max_steps a value above 0"),
    })
}

fn optimizer(values: &FlagValues) -> Result<Optimizer> {
    let epsilon = values.get(key::adam_epsilon);
    ensure!(
        epsilon as f32 > 0.0,
        "--adam_epsilon must be above 0, or a weight with no gradient becomes 0 / 0"
    );
    let zero_clipping = Zero::from_flags(values).and_then(|zero| zero.gradient_clipping);
    let max_grad_norm = zero_clipping.unwrap_or(values.get(key::max_grad_norm));
    Ok(Optimizer {
        name: values.get(key::optim),
        beta1: values.get(key::adam_beta1),
        beta2: values.get(key::adam_beta2),
        epsilon,
        weight_decay: values.get(key::weight_decay),
        max_grad_norm: Some(max_grad_norm).filter(|&norm| norm > 0.0),
    })
}

fn schedule(values: &FlagValues) -> Result<LrSchedule> {
    let ratio = values.get(key::warmup_ratio);
    ensure!(
        ratio <= 1.0,
        "--warmup_ratio {ratio} must be at most 1; a number of steps goes in --warmup_steps"
    );
    let warmup = steps(values.get(key::warmup_steps)).unwrap_or(Steps::Ratio(ratio));
    let kwargs = values.get(key::lr_scheduler_kwargs).unwrap_or_default();
    LrSchedule::new(&values.get(key::lr_scheduler_type), values.get(key::learning_rate), warmup, &kwargs)
}

fn precision(values: &FlagValues) -> Precision {
    let is_mixed = values.get(key::mixed_precision) == Some(MixedPrecision::Bf16);
    if asks_for_fp16(values) || values.get(key::bf16) || is_mixed { Precision::Bf16 } else { Precision::Fp32 }
}

fn asks_for_fp16(values: &FlagValues) -> bool {
    values.get(key::fp16) || values.get(key::mixed_precision) == Some(MixedPrecision::Fp16)
}

fn saving(values: &FlagValues) -> Result<Saving> {
    let resume = values.get(key::resume_from_checkpoint);
    let resume = match resume.filter(|word| !flags::is_unset(&json!(word))) {
        None => Resume::default(),
        Some(word) if flags::parse_bool(&word) == Some(true) => Resume { newest: true, path: None },
        Some(path) => Resume { newest: false, path: Some(expand_home(path.into())) },
    };
    Ok(Saving {
        cadence: cadence(values, key::save_strategy, key::save_steps)?,
        total_limit: values.get(key::save_total_limit).filter(|&limit| limit > 0).map(|limit| limit as usize),
        only_model: values.get(key::save_only_model),
        best: evaluation::best_model(values)?,
        resume,
        overwrite: values.get(key::overwrite_output_dir),
    })
}

fn cadence(values: &FlagValues, strategy: &Key<IntervalStrategy>, interval: &Key<f64>) -> Result<Cadence> {
    Ok(match values.get(strategy) {
        IntervalStrategy::Steps => Cadence::Every(
            steps(values.get(interval))
                .with_context(|| format!("--{} steps needs --{} above 0", strategy.name, interval.name))?,
        ),
        IntervalStrategy::Epoch => Cadence::EveryEpoch,
        IntervalStrategy::No | IntervalStrategy::Best => Cadence::Never,
    })
}

/// Interprets the value of a flag such as `--save_steps`. Returns `None` for 0.
fn steps(number: f64) -> Option<Steps> {
    (number > 0.0).then_some(if number < 1.0 { Steps::Ratio(number) } else { Steps::Count(number as u64) })
}

fn threads(values: &FlagValues, key: &Key<Option<usize>>) -> Result<Option<usize>> {
    let threads = values.get(key);
    ensure!(
        threads.is_none_or(|threads| threads <= MAX_THREADS),
        "--{} must be at most {MAX_THREADS}",
        key.name
    );
    Ok(threads)
}

fn output_dir(values: &FlagValues) -> Result<PathBuf> {
    let path = values.get(key::output_dir);
    ensure!(!path.as_os_str().is_empty(), "--output_dir is empty");
    Ok(expand_home(path))
}

/// No shell expands the tilde in a file, or after `=`.
fn expand_home(path: PathBuf) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}

fn gpu_ids(values: &FlagValues) -> Result<Option<Vec<usize>>> {
    let words = values.get(key::gpu_ids);
    if words.is_empty() || words == ["all"] {
        return Ok(None);
    }
    let mut ids = Vec::new();
    for word in words {
        let Ok(id) = word.trim_matches(['[', ']']).parse() else {
            bail!("--gpu_ids takes `all` or numbers such as 0,2, not {word}");
        };
        ensure!(!ids.contains(&id), "--gpu_ids names GPU {id} twice");
        ids.push(id);
    }
    Ok(Some(ids))
}
