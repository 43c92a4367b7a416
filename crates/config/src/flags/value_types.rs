//! The Rust types of flags that `validate` interprets, and that have no field of their own in `Options`.

use serde::Deserialize;

/// The value of a secret, which `FlagValues` does not hold. `RawFlags::text` gives the secret itself.
pub type Redacted = serde::de::IgnoredAny;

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
