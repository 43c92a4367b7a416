//! What a run minimises: the objective of `sft`, `dpo` or `kto`, with its hyperparameters.

use serde::{Deserialize, Serialize};

use crate::Method;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Loss {
    pub objective: Objective,
    /// 0 adds no noise.
    pub neftune_alpha: f64,
    /// Whether the dropout of the model and of its adapter is turned off.
    pub disable_dropout: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Objective {
    Sft(Sft),
    Dpo(Dpo),
    Kto(Kto),
}

impl Objective {
    pub fn method(&self) -> Method {
        match self {
            Self::Sft(_) => Method::Sft,
            Self::Dpo(_) => Method::Dpo,
            Self::Kto(_) => Method::Kto,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sft {
    pub loss: SftLoss,
    /// In [0, 1).
    pub label_smoothing: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SftLoss {
    #[default]
    #[serde(alias = "chunked_nll")]
    Nll,
    Dft,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dpo {
    /// Each loss with its weight in the sum. There is at least one.
    pub losses: Vec<(DpoLoss, f64)>,
    /// Above 0.
    pub beta: f64,
    /// The probability that a preference is flipped.
    pub label_smoothing: f64,
    pub f_divergence: FDivergence,
    /// The weight of the targets by which one answer is longer than the other (LD-DPO). 1 is plain DPO.
    pub ld_alpha: f64,
    /// Whether a pair is weighted by how likely the policy is to produce it (WPO).
    pub use_weighting: bool,
    /// Above 0.
    pub discopop_tau: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DpoLoss {
    Sigmoid,
    Hinge,
    Ipo,
    ExoPair,
    NcaPair,
    Robust,
    BcoPair,
    SppoHard,
    Aot,
    AotUnpaired,
    ApoZero,
    ApoDown,
    Discopop,
    Sft,
    SigmoidNorm,
    Udpo,
}

/// The divergence from the reference model that DPO's reward is derived under (f-DPO).
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum FDivergence {
    ReverseKl,
    ForwardKl,
    JensenShannon,
    Alpha(f64),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Kto {
    pub loss: KtoLoss,
    /// Above 0.
    pub beta: f64,
    pub desirable_weight: f64,
    pub undesirable_weight: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KtoLoss {
    Kto,
    ApoZeroUnpaired,
}
