//! The typed and validated options of a job. `train` reads these, and never a flag's own value.

mod evaluation;
mod loss;
mod lr_schedule;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use data::{DataOptions, Sampling};
use report::SinkConfig;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use evaluation::{EarlyStopping, EvalJob, EvalRequest, Evaluation, Samples};
pub use loss::{Dpo, DpoLoss, FDivergence, Kto, KtoLoss, Loss, Objective, Sft, SftLoss};
pub use lr_schedule::LrSchedule;

#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    pub model: Model,
    /// `None` tunes every weight.
    pub lora: Option<Lora>,
    pub freezing: Freezing,
    pub loss: Loss,
    pub data: DataOptions,
    pub batch: Batch,
    /// The rows of a step according to DeepSpeed's file. Only the number of ranks shows if the flags agree.
    pub deepspeed_batch_size: Option<usize>,
    pub length: Length,
    pub optimizer: Optimizer,
    pub schedule: LrSchedule,
    pub precision: Precision,
    /// Whether fp32 matmuls may use a GPU's TF32 units.
    pub tf32: bool,
    pub device: Device,
    /// `None` means every visible GPU.
    pub gpu_ids: Option<Vec<usize>>,
    /// Whether master weights and moments are kept in host memory when a GPU trains.
    pub offload: bool,
    pub strategy: Strategy,
    pub cluster: Cluster,
    /// Whether activation checkpointing is on. `None` leaves it to the plan.
    pub recompute: Option<bool>,
    /// The number of threads per rank; `None` leaves it to [`Options::threads_per_rank`].
    pub threads: Option<NonZeroUsize>,
    /// The most tokens in one micro-batch; `None` leaves it to the plan.
    pub micro_batch_tokens: Option<usize>,
    pub share_prefixes: bool,
    /// The most units whose weights stay gathered on a GPU; `None` leaves it to the plan.
    pub max_resident_units: Option<usize>,
    /// A limit on the bytes that the plan may use: per machine for CPU ranks, and otherwise per GPU.
    pub max_memory: Option<usize>,
    /// Whether to measure where a step's time goes.
    pub profile: bool,
    pub logging: Logging,
    pub evaluation: Evaluation,
    pub samples: Option<Samples>,
    pub saving: Saving,
    /// The seed of dropout and of a new adapter. The order of rows has its own seed, in [`Batch::sampling`].
    pub seed: u64,
    pub output_dir: PathBuf,
    pub run_name: Option<String>,
    /// The sinks that `--report_to` names.
    pub sinks: SinkConfig,
    /// `--ddp_timeout`: how long a rank waits for the others in one collective.
    pub collective_timeout: Duration,
    /// The value of every flag that is neither refused nor secret, for reports and for `RecordedFlags`.
    pub effective_flags: Map<String, Value>,
}

impl Options {
    /// The number of ranks that shard one replica of the model, with `local_ranks` on each machine.
    pub fn shards(&self, ranks: usize, local_ranks: usize) -> usize {
        self.strategy.shards(ranks, self.cluster.hybrid_shards.unwrap_or(local_ranks))
    }

    /// Fails if DeepSpeed's file expects a step to have other rows than it has on `ranks`.
    pub fn check_batch_size(&self, ranks: usize) -> Result<()> {
        let rows = self.batch.step_rows(ranks);
        if let Some(expected) = self.deepspeed_batch_size.filter(|&expected| expected != rows) {
            bail!(
                "DeepSpeed's train_batch_size is {expected}, but {ranks} rank(s) with --per_device_train_batch_size {} \
                 and --gradient_accumulation_steps {} make {rows}; change one of them, or set it to \"auto\"",
                self.batch.per_device_train,
                self.batch.accumulation
            );
        }
        Ok(())
    }

    /// Unless a number was asked for, the `local_ranks` of a machine share the cores that the affinity
    /// mask and the cgroup's quota allow.
    pub fn threads_per_rank(&self, local_ranks: usize) -> usize {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        self.threads.map_or_else(|| (cores() / local_ranks).max(1), usize::from)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    /// A folder, or a repository on the Hub.
    pub name_or_path: String,
    /// `None` means `main`.
    pub revision: Option<String>,
    pub export_dtype: ExportDtype,
    /// The value of `use_cache` in the exported config.
    pub use_cache: bool,
    /// `None` keeps that of the model's config.
    pub router_aux_loss_coef: Option<f64>,
    /// `None` holds the weights as the model's files have them.
    pub quantization: Option<Quantization>,
}

/// How bitsandbytes would hold the frozen weights under an adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantization {
    FourBit { values: FourBitType, nested: bool },
    Int8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FourBitType {
    Nf4,
    Fp4,
}

/// The regular expressions that choose the parameters of a partial fine-tune.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Freezing {
    pub frozen: Vec<String>,
    /// If there are any, a parameter that matches none is frozen too.
    pub unfrozen: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    /// An adapter to continue training: a folder, or a repository on the Hub.
    pub adapter: Option<String>,
    /// A new adapter gets every field. An existing one gets only those that the user gave.
    pub fields: Vec<LoraField>,
    /// The ids of the tokens whose embedding rows train, ascending.
    /// `None` leaves the choice to the base's weights, or to the adapter or checkpoint that the run continues.
    pub trainable_tokens: Option<Vec<u32>>,
}

/// A field of PEFT's `LoraConfig`, and the flag that set it.
#[derive(Clone, Debug, PartialEq)]
pub struct LoraField {
    pub flag: String,
    pub name: String,
    pub value: Value,
}

/// `--dtype`: the type of the exported weights. Master weights are always fp32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ExportDtype {
    /// The type that the starting model is stored in.
    Auto,
    Float32,
    Bfloat16,
    Float16,
}

impl ExportDtype {
    /// `stored` is the type of the starting weights.
    pub fn or_stored(self, stored: hub::Dtype) -> hub::Dtype {
        match self {
            Self::Auto => stored,
            Self::Float32 => hub::Dtype::F32,
            Self::Bfloat16 => hub::Dtype::Bf16,
            Self::Float16 => hub::Dtype::F16,
        }
    }
}

/// Every size is at least 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Batch {
    pub per_device_train: usize,
    pub per_device_eval: usize,
    pub accumulation: usize,
    /// How many ranks count as one device: the size of tensor, context or sequence parallelism.
    pub ranks_per_batch: usize,
    pub drop_last: bool,
    /// Its seed is `--data_seed`, or else `--seed`.
    pub sampling: Sampling,
}

impl Batch {
    /// The number of rows in one gradient accumulation step, over all `ranks`.
    pub fn train_rows(self, ranks: usize) -> usize {
        self.per_device_train.saturating_mul(self.devices(ranks))
    }

    /// Only a job that evaluates may have fewer ranks than count as one device.
    fn devices(self, ranks: usize) -> usize {
        (ranks / self.ranks_per_batch).max(1)
    }

    /// The number of rows in one step of the optimizer.
    pub fn step_rows(self, ranks: usize) -> usize {
        self.train_rows(ranks).saturating_mul(self.accumulation)
    }

    pub fn eval_rows(self, ranks: usize) -> usize {
        self.per_device_eval.saturating_mul(self.devices(ranks))
    }
}

/// How long to train. Either number is above 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Length {
    Epochs(f64),
    Steps(u64),
}

impl Length {
    pub fn total_steps(self, steps_per_epoch: u64) -> u64 {
        match self {
            Self::Epochs(epochs) => (epochs * steps_per_epoch as f64).ceil() as u64,
            Self::Steps(steps) => steps,
        }
    }
}

/// The values of `--optim`. `train` makes an optimizer for each, in `choose_optimizer`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OptimizerName {
    #[serde(rename = "adamw_torch", alias = "adamw_torch_fused", alias = "paged_adamw_32bit")]
    #[serde(alias = "adamw_torch_xla", alias = "adamw_torch_npu_fused", alias = "adamw_apex_fused")]
    #[serde(alias = "adamw_anyprecision", alias = "adamw_hf")]
    AdamW,
    #[serde(rename = "adamw_8bit", alias = "adamw_bnb_8bit", alias = "paged_adamw_8bit")]
    #[serde(alias = "adamw_torch_8bit", alias = "adamw_torch_4bit")]
    AdamW8bit,
}

/// The optimizer, its hyperparameters, and gradient clipping.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Optimizer {
    pub name: OptimizerName,
    pub beta1: f64,
    pub beta2: f64,
    pub epsilon: f64,
    pub weight_decay: f64,
    /// `None` turns clipping off.
    pub max_grad_norm: Option<f64>,
}

/// The type that matmuls are computed in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    Fp32,
    Bf16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Device {
    Auto,
    Cpu,
    Cuda,
}

/// FSDP's `ShardingStrategy`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Strategy {
    /// Weights, gradients and moments are sharded, and weights are gathered for each pass.
    FullShard,
    /// The same, but weights stay gathered from the forward pass to the backward pass.
    ShardGradOp,
    /// Every rank holds everything.
    NoShard,
    /// As `FullShard` within groups of ranks, each of which holds a replica.
    HybridShard,
    /// As `ShardGradOp` within such groups.
    HybridShardZero2,
}

impl Strategy {
    pub fn reshards_after_forward(self) -> bool {
        matches!(self, Self::FullShard | Self::HybridShard)
    }

    /// The number of ranks that shard one replica of the model. A hybrid strategy has groups of `hybrid_shards`.
    pub fn shards(self, ranks: usize, hybrid_shards: usize) -> usize {
        match self {
            Self::FullShard | Self::ShardGradOp => ranks,
            Self::NoShard => 1,
            Self::HybridShard | Self::HybridShardZero2 => hybrid_shards,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cluster {
    /// `--main_process_ip` and `--main_process_port`; `None` leaves it to the launcher's variables.
    pub main_address: Option<String>,
    pub main_port: Option<u16>,
    /// The size of a group under a hybrid strategy; `None` makes each machine a group.
    pub hybrid_shards: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Logging {
    pub cadence: Cadence,
    pub first_step: bool,
    /// Whether a terminal gets a progress bar; `--disable_tqdm` gives it plain lines.
    pub progress_bar: bool,
}

/// When and how checkpoints are saved. The final model is written whatever this says.
#[derive(Clone, Debug, PartialEq)]
pub struct Saving {
    pub cadence: Cadence,
    /// The number of checkpoints to keep, which is at least 1.
    pub total_limit: Option<usize>,
    pub only_model: bool,
    pub best: Option<BestModel>,
    pub resume: Resume,
    /// Whether an earlier run in the output folder is deleted, unless this job resumes it.
    pub overwrite: bool,
}

impl Saving {
    pub fn loads_best(&self) -> bool {
        self.best.as_ref().is_some_and(|best| best.load_at_end)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct BestModel {
    /// A key of an evaluation's entry, such as `eval_loss`.
    pub metric: String,
    pub greater_is_better: bool,
    /// Whether a new best is saved even if no checkpoint is due. If not, only those that are due compete.
    pub always_saved: bool,
    pub load_at_end: bool,
}

impl BestModel {
    /// Whether it ranks models as a saved run did.
    pub fn is(&self, metric: &str, greater_is_better: bool) -> bool {
        self.metric == metric && self.greater_is_better == greater_is_better
    }
}

/// The run resumes from the first of these that exists, and otherwise starts afresh.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Resume {
    /// Whether to look for the newest valid checkpoint in the output folder.
    pub newest: bool,
    pub path: Option<PathBuf>,
}

/// How often to log, evaluate or save: transformers' `IntervalStrategy`, with its interval.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cadence {
    Never,
    /// The number is above 0.
    Every(Steps),
    EveryEpoch,
}

impl Cadence {
    /// The interval in steps, if the cadence counts steps.
    pub fn interval(self, total_steps: u64) -> Option<u64> {
        if let Self::Every(interval) = self { Some(interval.of(total_steps)) } else { None }
    }

    /// Whether `step`, counted from 1, falls on the cadence. `ends_epoch` says that it is its epoch's last.
    pub fn is_due(self, step: u64, total_steps: u64, ends_epoch: bool) -> bool {
        match self {
            Self::Never => false,
            Self::Every(interval) => step.is_multiple_of(interval.of(total_steps)),
            // transformers also treats the end of the run as the end of an epoch.
            Self::EveryEpoch => ends_epoch || step == total_steps,
        }
    }
}

/// A number of steps, given outright or as a share of the run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Steps {
    Count(u64),
    Ratio(f64),
}

impl Steps {
    pub fn of(self, total_steps: u64) -> u64 {
        match self {
            Self::Count(count) => count,
            Self::Ratio(ratio) => (ratio * total_steps as f64).ceil() as u64,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cadences_fall_where_transformers_puts_them() {
        let due =
            |cadence: Cadence| (1..=10).filter(|&s| cadence.is_due(s, 10, s % 4 == 0)).collect::<Vec<_>>();
        assert_eq!(due(Cadence::Every(Steps::Count(4))), [4, 8]);
        assert_eq!(due(Cadence::Every(Steps::Ratio(0.25))), [3, 6, 9]);
        assert_eq!(due(Cadence::EveryEpoch), [4, 8, 10]);
        assert!(due(Cadence::Never).is_empty());
    }

    #[test]
    fn a_fraction_of_an_epoch_rounds_up() {
        assert_eq!([Length::Epochs(1.5), Length::Steps(2)].map(|length| length.total_steps(7)), [11, 2]);
    }
}
