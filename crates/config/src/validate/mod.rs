//! From settings to the job that they describe, with the rules that involve more than one flag.

pub mod notes;
pub mod placement;

use std::path::PathBuf;
use std::time::Duration;

use crate::options::{
    Batch, BestModel, Cadence, Device, Evaluation, Length, Logging, Model, Optimizer, Precision, Resume,
    Saving, Steps,
};
use crate::{LrSchedule, Options};
use anyhow::{Context, Result, bail, ensure};
use data::{DataOptions, Sampling};
use report::SinkConfig;
use serde_json::{Map, Value, json};

use crate::compat::deepspeed::Zero;
use crate::compat::{accelerate, peft};
use crate::flags;
use crate::layering::Settings;
use placement::Placement;

const MOST_THREADS: usize = 4096;
const MOST_ROWS_PER_STEP: usize = u32::MAX as usize;

#[derive(Debug)]
pub struct Job {
    pub options: Options,
    pub placement: Placement,
    pub max_restarts: u64,
}

impl Job {
    pub fn new(settings: &Settings) -> Result<Self> {
        let mut options = Options {
            model: model(settings)?,
            lora: peft::options(settings)?,
            data: data(settings)?,
            batch: batch(settings)?,
            length: length(settings)?,
            optimizer: optimizer(settings)?,
            schedule: schedule(settings)?,
            precision: precision(settings)?,
            tf32: settings.get::<Option<bool>>("tf32")?.unwrap_or(false),
            device: device(settings)?,
            gpu_ids: gpu_ids(settings)?,
            offload: accelerate::offload(settings)?,
            strategy: placement::with_sizes(settings, accelerate::strategy(settings)?)?,
            cluster: placement::cluster(settings)?,
            recompute: match settings.get("fsdp_activation_checkpointing")? {
                true => Some(true),
                false => settings.get("activation_checkpointing")?,
            },
            threads: at_most(settings, "num_cpu_threads_per_process", MOST_THREADS)?
                .and_then(|n| n.try_into().ok()),
            micro_batch_tokens: settings.get("micro_batch_tokens")?,
            max_memory: settings.get("max_memory")?,
            profile: settings.get("profile")?,
            logging: Logging {
                cadence: cadence(settings, "logging_strategy", "logging_steps")?,
                first_step: settings.get("logging_first_step")?,
                progress_bar: !settings.get("disable_tqdm")?,
            },
            evaluation: evaluation(settings)?,
            saving: saving(settings)?,
            seed: settings.get("seed")?,
            output_dir: output_dir(settings)?,
            run_name: settings.get("run_name")?,
            sinks: sinks(settings)?,
            collective_timeout: Duration::from_secs(settings.get::<u64>("ddp_timeout")?.min(u32::MAX.into())),
            settings: settings.effective(),
        };
        options.data.check()?;
        options.sinks.record_command_line(std::process::id(), flags::is_secret);
        record_what_was_decided(&mut options);
        let max_restarts = settings.get("max_restarts")?;
        ensure!(
            max_restarts == 0 || !options.saving.only_model,
            "--max_restarts needs checkpoints that can be resumed; leave out --save_only_model"
        );
        Ok(Self { options, placement: Placement::new(settings)?, max_restarts })
    }
}

/// Reports show what the run does where one flag overrode another.
fn record_what_was_decided(options: &mut Options) {
    let Resume { newest, path } = &options.saving.resume;
    let resume = path.as_ref().map(|path| json!(path.to_string_lossy())).or(newest.then_some(json!(true)));
    let decided = [
        ("resume_from_checkpoint", json!(resume)),
        ("bf16", json!(options.precision == Precision::Bf16)),
        ("max_grad_norm", json!(options.optimizer.max_grad_norm.unwrap_or(0.0))),
        ("fsdp_sharding_strategy", json!(options.strategy)),
        ("activation_checkpointing", json!(options.recompute)),
        ("gradient_checkpointing", json!(options.recompute)),
    ];
    options.settings.extend(decided.map(|(name, value)| (name.to_owned(), value)));
}

fn sinks(settings: &Settings) -> Result<SinkConfig> {
    let project: String = settings.get("project")?;
    SinkConfig::new(&settings.get::<Vec<String>>("report_to")?, &project, &hub::hf_home())
}

fn model(settings: &Settings) -> Result<Model> {
    let name: Option<String> = settings.get("model_name_or_path")?;
    Ok(Model {
        name_or_path: name
            .filter(|name| !name.is_empty())
            .context("--model_name_or_path is required: a folder, or a name on the Hub")?,
        revision: settings.get("model_revision")?,
        export_dtype: settings.get("dtype")?,
    })
}

/// Of `--use_cpu` and `--device`, the one in the later layer wins.
fn device(settings: &Settings) -> Result<Device> {
    let (named, cpu, layer) =
        (settings.get("device")?, settings.get::<bool>("use_cpu")?, settings.layer("use_cpu"));
    ensure!(
        !(cpu && named == Device::Cuda && settings.layer("device") == layer),
        "--use_cpu and --device cuda contradict each other; leave one out"
    );
    Ok(if cpu && layer >= settings.layer("device") { Device::Cpu } else { named })
}

fn data(settings: &Settings) -> Result<DataOptions> {
    let datasets = settings.get::<Option<Vec<_>>>("datasets")?.unwrap_or_default();
    let dataset_name = settings.get::<Option<String>>("dataset_name")?.filter(|name| !name.is_empty());
    ensure!(
        dataset_name.is_some() || !datasets.is_empty(),
        "--dataset_name is required: a file, a folder, or a name on the Hub"
    );
    Ok(DataOptions {
        dataset_name: dataset_name.filter(|_| datasets.is_empty()),
        dataset_config: settings.get("dataset_config")?,
        data_files: settings.get("data_files")?,
        eval_dataset_name: eval_dataset_name(settings)?,
        dataset_streaming: settings.get("dataset_streaming")?,
        dataset_train_split: settings.get("dataset_train_split")?,
        dataset_test_split: settings.get("dataset_test_split")?,
        datasets,
        test_split_size: settings.get("test_split_size")?,
        dataset_text_field: settings.get("dataset_text_field")?,
        prompt_template: settings.get("prompt_template")?,
        completion_template: settings.get("completion_template")?,
        allow_lost_content: settings.get("allow_lost_content")?,
        max_length: settings.get("max_length")?,
        truncation_mode: settings.get("truncation_mode")?,
        packing: settings.get("packing")?,
        packing_strategy: settings.get("packing_strategy")?,
        eval_packing: settings.get("eval_packing")?,
        completion_only_loss: settings.get("completion_only_loss")?,
        assistant_only_loss: settings.get("assistant_only_loss")?,
        chat_template_path: settings.get("chat_template_path")?,
        eos_token: settings.get("eos_token")?,
        additional_special_tokens: settings
            .get::<Option<_>>("additional_special_tokens")?
            .unwrap_or_default(),
        shuffle_dataset: settings.get("shuffle_dataset")?,
        seed: settings.get("seed")?,
        dataset_num_proc: at_most(settings, "dataset_num_proc", MOST_THREADS)?,
        ..DataOptions::default()
    })
}

fn eval_dataset_name(settings: &Settings) -> Result<Option<String>> {
    Ok(settings.get::<Option<String>>("eval_dataset_name")?.filter(|name| !name.is_empty()))
}

fn batch(settings: &Settings) -> Result<Batch> {
    let seed = settings.get::<Option<u64>>("data_seed")?.unwrap_or(settings.get("seed")?);
    // A stream is read in order, as in TRL.
    let is_stream = settings.get("dataset_streaming")? && matches!(length(settings)?, Length::Steps(_));
    let batch = Batch {
        per_device_train: settings.get("per_device_train_batch_size")?,
        per_device_eval: settings.get::<usize>("per_device_eval_batch_size")?.min(MOST_ROWS_PER_STEP),
        accumulation: settings.get("gradient_accumulation_steps")?,
        ranks_per_batch: placement::ranks_per_batch(settings)?,
        drop_last: settings.get("dataloader_drop_last")?,
        sampling: match settings.get::<String>("train_sampling_strategy")?.as_str() {
            "sequential" => Sampling::Sequential,
            _ if is_stream => Sampling::Sequential,
            _ => Sampling::Random { seed },
        },
    };
    ensure!(
        batch.per_device_train.saturating_mul(batch.accumulation) <= MOST_ROWS_PER_STEP,
        "--per_device_train_batch_size times --gradient_accumulation_steps must be at most {MOST_ROWS_PER_STEP}"
    );
    Ok(batch)
}

fn length(settings: &Settings) -> Result<Length> {
    Ok(match (settings.get::<i64>("max_steps")?, settings.get::<f64>("num_train_epochs")?) {
        (steps @ 1.., _) => Length::Steps(steps.unsigned_abs()),
        (_, epochs) if epochs > 0.0 => Length::Epochs(epochs),
        _ => bail!("there is nothing to train: give --num_train_epochs or --max_steps a value above 0"),
    })
}

fn optimizer(settings: &Settings) -> Result<Optimizer> {
    let epsilon: f64 = settings.get("adam_epsilon")?;
    ensure!(
        epsilon as f32 > 0.0,
        "--adam_epsilon must be above 0, or a weight with no gradient becomes 0 / 0"
    );
    let max_grad_norm = match Zero::asked_for(settings)?.and_then(|zero| zero.clipping) {
        Some(clipping) => clipping,
        None => settings.get("max_grad_norm")?,
    };
    Ok(Optimizer {
        beta1: settings.get("adam_beta1")?,
        beta2: settings.get("adam_beta2")?,
        epsilon,
        weight_decay: settings.get("weight_decay")?,
        max_grad_norm: Some(max_grad_norm).filter(|&norm| norm > 0.0),
    })
}

fn schedule(settings: &Settings) -> Result<LrSchedule> {
    let ratio: f64 = settings.get("warmup_ratio")?;
    ensure!(
        ratio <= 1.0,
        "--warmup_ratio {ratio} must be at most 1; a number of steps goes in --warmup_steps"
    );
    let warmup = steps(settings, "warmup_steps")?.unwrap_or(Steps::Ratio(ratio));
    let kwargs = settings.get::<Option<Map<String, Value>>>("lr_scheduler_kwargs")?.unwrap_or_default();
    LrSchedule::new(
        &settings.get::<String>("lr_scheduler_type")?,
        settings.get("learning_rate")?,
        warmup,
        &kwargs,
    )
}

fn precision(settings: &Settings) -> Result<Precision> {
    let mixed: Option<String> = settings.get("mixed_precision")?;
    Ok(if settings.get("bf16")? || mixed.as_deref() == Some("bf16") {
        Precision::Bf16
    } else {
        Precision::Fp32
    })
}

fn evaluation(settings: &Settings) -> Result<Evaluation> {
    let eval_steps = steps(settings, "eval_steps")?;
    let interval = if eval_steps.is_some() { "eval_steps" } else { "logging_steps" };
    // Whoever names evaluation data wants it evaluated.
    let is_implied = settings.layer("eval_strategy").is_none() && eval_dataset_name(settings)?.is_some();
    Ok(Evaluation {
        cadence: match (is_implied, eval_steps) {
            (true, Some(steps)) => Cadence::Every(steps),
            (true, None) => Cadence::EveryEpoch,
            (false, _) => cadence(settings, "eval_strategy", interval)?,
        },
        on_start: settings.get("eval_on_start")?,
        delay: settings.get("eval_delay")?,
    })
}

fn saving(settings: &Settings) -> Result<Saving> {
    let resume: Option<String> = settings.get("resume_from_checkpoint")?;
    let resume = match resume.filter(|word| !flags::says_nothing(&json!(word))) {
        None => Resume::default(),
        Some(word) if flags::boolean(&word) == Some(true) => Resume { newest: true, path: None },
        Some(path) => Resume { newest: false, path: Some(expand_home(path.into())) },
    };
    Ok(Saving {
        cadence: cadence(settings, "save_strategy", "save_steps")?,
        total_limit: settings.get::<Option<usize>>("save_total_limit")?.filter(|&limit| limit > 0),
        only_model: settings.get("save_only_model")?,
        best: best_model(settings)?,
        resume,
        overwrite: settings.get("overwrite_output_dir")?,
    })
}

fn best_model(settings: &Settings) -> Result<Option<BestModel>> {
    let (strategy, load_at_end): (String, bool) =
        (settings.get("save_strategy")?, settings.get("load_best_model_at_end")?);
    let always_saved = load_at_end || strategy == "best";
    let flag = if load_at_end { "--load_best_model_at_end" } else { "--save_strategy best" };
    let evaluates = evaluation(settings)?.cadence != Cadence::Never;
    ensure!(evaluates || !always_saved, "{flag} needs --eval_strategy steps or epoch");
    ensure!(strategy != "no" || !load_at_end, "{flag} needs checkpoints; give --save_strategy best");
    let metric: Option<String> = settings.get("metric_for_best_model")?;
    let Some(metric) = metric.or(always_saved.then(|| "loss".into())).filter(|_| evaluates) else {
        return Ok(None);
    };
    let greater_is_better: Option<bool> = settings.get("greater_is_better")?;
    Ok(Some(BestModel {
        greater_is_better: greater_is_better.unwrap_or(metric.ends_with("accuracy")),
        metric: format!("eval_{}", metric.strip_prefix("eval_").unwrap_or(&metric)),
        always_saved,
        load_at_end,
    }))
}

fn cadence(settings: &Settings, strategy: &str, interval: &str) -> Result<Cadence> {
    Ok(match settings.get::<String>(strategy)?.as_str() {
        "steps" => Cadence::Every(
            steps(settings, interval)?
                .with_context(|| format!("--{strategy} steps needs --{interval} above 0"))?,
        ),
        "epoch" => Cadence::EveryEpoch,
        _ => Cadence::Never,
    })
}

/// `None` if the flag is unset or 0.
fn steps(settings: &Settings, name: &str) -> Result<Option<Steps>> {
    let number = settings.get::<Option<f64>>(name)?.filter(|&number| number > 0.0);
    Ok(number.map(|number| if number < 1.0 { Steps::Ratio(number) } else { Steps::Count(number as u64) }))
}

fn at_most(settings: &Settings, name: &str, most: usize) -> Result<Option<usize>> {
    let number: Option<usize> = settings.get(name)?;
    ensure!(number.is_none_or(|number| number <= most), "--{name} must be at most {most}");
    Ok(number)
}

fn output_dir(settings: &Settings) -> Result<PathBuf> {
    let path: PathBuf = settings.get("output_dir")?;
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

fn gpu_ids(settings: &Settings) -> Result<Option<Vec<usize>>> {
    let words = settings.get::<Option<Vec<String>>>("gpu_ids")?.unwrap_or_default();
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
