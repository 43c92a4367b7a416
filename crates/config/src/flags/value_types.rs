//! The Rust types of flags that `validate` interprets, and that have no field of their own in `Options`.

use serde::Deserialize;

use crate::Method;
use crate::options::{DpoLoss, KtoLoss, SftLoss};

/// The value of a secret, which `FlagValues` does not hold. `RawFlags::text` gives the secret itself.
pub type Redacted = serde::de::IgnoredAny;

/// The value of `--loss_type`. No two commands share a value, so it also tells which command a recorded run was of.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(untagged)]
pub enum LossType {
    Sft(SftLoss),
    Dpo(Vec<DpoLoss>),
    Kto(KtoLoss),
}

impl LossType {
    pub(crate) fn method(&self) -> Method {
        match self {
            Self::Sft(_) => Method::Sft,
            Self::Dpo(_) => Method::Dpo,
            Self::Kto(_) => Method::Kto,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FDivergenceType {
    ReverseKl,
    ForwardKl,
    JsDivergence,
    AlphaDivergence,
}

/// When to log, evaluate or save. Only `--save_strategy` offers `Best`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IntervalStrategy {
    No,
    Steps,
    Epoch,
    Best,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SamplingStrategy {
    Random,
    Sequential,
    BatchRebalance,
    GroupByLength,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MixedPrecision {
    No,
    Bf16,
    Fp16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum DistributedType {
    Fsdp,
    Deepspeed,
    MultiGpu,
    MultiCpu,
    No,
}
