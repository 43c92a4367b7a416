//! Learning-rate schedules (LR schedules), with the formulas and argument names of transformers' `get_scheduler`
//! and of DeepSpeed's `lr_schedules`.
//!
//! s is the number of steps done, w the warmup steps, T the total, and p = (s - w) / max(1, T - w).

use std::f64::consts::PI;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::options::Steps;

/// The learning rate as a function of the step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LrSchedule {
    peak: f64,
    warmup: Steps,
    shape: Shape,
}

/// Every `floor` is a share of the peak learning rate.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Shape {
    Constant,
    Polynomial {
        floor: f64,
        power: f64,
    },
    Cosine {
        floor: f64,
        cycles: f64,
    },
    /// This cosine runs one step ahead, so that the first step's learning rate is not zero.
    CosineAhead {
        floor: f64,
        cycles: f64,
        start: Option<f64>,
    },
    Restarts {
        cycles: f64,
    },
    InverseSqrt {
        timescale: Option<f64>,
    },
    StableDecay {
        floor: f64,
        cycles: f64,
        stable: Option<f64>,
        decay: f64,
        warmup_type: Ramp,
        decay_type: Ramp,
    },
    DeepSpeed(DeepSpeedShape),
}

/// DeepSpeed's schedules run one step behind transformers', and warm up for at least two steps.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct DeepSpeedShape {
    /// The share of the peak from which the warmup starts.
    start: f64,
    is_logarithmic: bool,
    decay: DeepSpeedDecay,
    /// The step at which the decay ends; `None` is the run's last.
    total: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum DeepSpeedDecay {
    None,
    Linear,
    Cosine { floor: f64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Ramp {
    Linear,
    Cosine,
    OneMinusSqrt,
}

impl LrSchedule {
    /// The values of `--lr_scheduler_type` that [`LrSchedule::new`] takes.
    pub const NAMES: &[&str] = &[
        "linear",
        "cosine",
        "cosine_with_restarts",
        "polynomial",
        "constant",
        "constant_with_warmup",
        "inverse_sqrt",
        "cosine_with_min_lr",
        "cosine_warmup_with_min_lr",
        "warmup_stable_decay",
        "WarmupLR",
        "WarmupDecayLR",
        "WarmupCosineLR",
    ];

    /// `kwargs` is `--lr_scheduler_kwargs`; a key that the schedule does not take is an error.
    pub fn new(name: &str, peak: f64, warmup: Steps, kwargs: &Map<String, Value>) -> Result<Self> {
        let mut kwargs = Kwargs { given: kwargs, known: Vec::new() };
        let shape = Shape::new(name, peak, &mut kwargs)
            .and_then(|shape| kwargs.finish().map(|()| shape))
            .with_context(|| format!("--lr_scheduler_kwargs for --lr_scheduler_type {name}"))?;
        let warmup = if name == "constant" { Steps::Count(0) } else { warmup };
        Ok(Self { peak, warmup, shape })
    }

    pub fn warmup_steps(&self, total_steps: u64) -> u64 {
        self.warmup.of(total_steps)
    }

    /// Whether the last step is still on the way up to the peak.
    pub fn ends_in_warmup(&self, total_steps: u64) -> bool {
        let (s, w) = (total_steps as f64 - 1.0, self.warmup_steps(total_steps) as f64);
        match self.shape {
            Shape::DeepSpeed(shape) => shape.warmup(s, w) < 1.0,
            shape => s < w && shape.during_warmup(s, w) < 1.0,
        }
    }

    /// The learning rate of the step that follows `steps_done` steps.
    pub fn lr(&self, steps_done: u64, total_steps: u64) -> f64 {
        let (s, w, total) = (steps_done as f64, self.warmup_steps(total_steps) as f64, total_steps as f64);
        self.peak * if s < w { self.shape.during_warmup(s, w) } else { self.shape.after_warmup(s, w, total) }
    }
}

impl Shape {
    fn new(name: &str, peak: f64, kwargs: &mut Kwargs) -> Result<Self> {
        Ok(match name {
            "constant" | "constant_with_warmup" => Self::Constant,
            "linear" => Self::Polynomial { floor: 0.0, power: 1.0 },
            "polynomial" => {
                let end = kwargs.number("lr_end")?.unwrap_or(1e-7);
                ensure!(end < peak, "lr_end ({end}) must be below --learning_rate ({peak})");
                Self::Polynomial { floor: end / peak, power: kwargs.number("power")?.unwrap_or(1.0) }
            }
            "cosine" => Self::Cosine { floor: 0.0, cycles: kwargs.cycles(0.5)? },
            "cosine_with_min_lr" => Self::Cosine { floor: kwargs.floor(peak)?, cycles: kwargs.cycles(0.5)? },
            "cosine_warmup_with_min_lr" => Self::CosineAhead {
                floor: kwargs.floor(peak)?,
                cycles: kwargs.cycles(0.5)?,
                start: kwargs.number("warmup_lr_rate")?,
            },
            "cosine_with_restarts" => Self::Restarts { cycles: kwargs.cycles(1.0)? },
            "inverse_sqrt" => {
                let timescale = kwargs.number("timescale")?;
                ensure!(timescale != Some(0.0), "timescale must be above 0");
                Self::InverseSqrt { timescale }
            }
            "warmup_stable_decay" => Self::StableDecay {
                floor: kwargs.number("min_lr_ratio")?.unwrap_or(0.0),
                cycles: kwargs.cycles(0.5)?,
                stable: kwargs.number("num_stable_steps")?,
                decay: kwargs.number("num_decay_steps")?.context("num_decay_steps is required")?,
                warmup_type: kwargs.ramp("warmup_type")?.unwrap_or(Ramp::Linear),
                decay_type: kwargs.ramp("decay_type")?.unwrap_or(Ramp::Cosine),
            },
            "WarmupLR" | "WarmupDecayLR" | "WarmupCosineLR" => {
                Self::DeepSpeed(DeepSpeedShape::new(name, peak, kwargs)?)
            }
            _ => bail!("there is no such schedule; choose from {}", LrSchedule::NAMES.join(", ")),
        })
    }

    fn during_warmup(self, s: f64, w: f64) -> f64 {
        match self {
            Self::CosineAhead { start: None, .. } => (s + 1.0) / w,
            Self::CosineAhead { start: Some(start), .. } => with_floor(start, s / (w - 1.0).max(1.0)),
            Self::StableDecay { floor, warmup_type, .. } => {
                with_floor(floor, warmup_type.falling(1.0 - s / w, 0.5))
            }
            Self::DeepSpeed(shape) => shape.factor(s, w, f64::INFINITY),
            _ => s / w,
        }
    }

    fn after_warmup(self, s: f64, w: f64, total: f64) -> f64 {
        let span = (total - w).max(1.0);
        let p = (s - w) / span;
        match self {
            Self::Constant => 1.0,
            Self::DeepSpeed(shape) => shape.factor(s, w, total),
            Self::Polynomial { floor, power } => with_floor(floor, (1.0 - p).max(0.0).powf(power)),
            Self::Cosine { floor, cycles } => with_floor(floor, cosine(cycles * p)),
            Self::CosineAhead { floor, cycles, .. } => {
                with_floor(floor, cosine(cycles * (s - w + 1.0) / span))
            }
            Self::Restarts { .. } if p >= 1.0 => 0.0,
            Self::Restarts { cycles } => cosine((cycles * p).fract() / 2.0),
            Self::InverseSqrt { timescale } => {
                let timescale = timescale.unwrap_or(if w > 0.0 { w } else { 10_000.0 });
                (timescale / (s - w + timescale)).sqrt()
            }
            Self::StableDecay { floor, cycles, stable, decay, decay_type, .. } => {
                match s - stable.map_or(total - decay, |stable| w + stable) {
                    ..0.0 => 1.0,
                    decayed if decayed < decay => {
                        with_floor(floor, decay_type.falling(decayed / decay.max(1.0), cycles))
                    }
                    _ => floor,
                }
            }
        }
    }
}

impl DeepSpeedShape {
    fn new(name: &str, peak: f64, kwargs: &mut Kwargs) -> Result<Self> {
        let decay = match name {
            "WarmupLR" => DeepSpeedDecay::None,
            "WarmupDecayLR" => DeepSpeedDecay::Linear,
            _ => DeepSpeedDecay::Cosine { floor: kwargs.number("cos_min_ratio")?.unwrap_or(1e-4) },
        };
        let start = match decay {
            DeepSpeedDecay::Cosine { .. } => kwargs.number("warmup_min_ratio")?.unwrap_or(0.0),
            _ => kwargs.number("warmup_min_lr")?.filter(|_| peak > 0.0).map_or(0.0, |min_lr| min_lr / peak),
        };
        let is_logarithmic = match kwargs.get("warmup_type") {
            None => true,
            Some(kind) if kind == "log" || kind == "linear" => kind == "log",
            Some(kind) => bail!("warmup_type must be log or linear, not {kind}"),
        };
        let total = if decay == DeepSpeedDecay::None { None } else { kwargs.number("total_num_steps")? };
        Ok(Self { start, is_logarithmic, decay, total })
    }

    /// Rises from 0 to 1, and stays there.
    fn warmup(self, s: f64, w: f64) -> f64 {
        let (i, w) = ((s - 1.0).max(0.0), w.max(2.0));
        let progress = if self.is_logarithmic { (i + 1.0).ln() / w.ln() } else { i / w };
        progress.min(1.0)
    }

    fn factor(self, s: f64, w: f64, total: f64) -> f64 {
        let (i, w) = (s - 1.0, w.max(2.0));
        let total = self.total.unwrap_or(total);
        let span = (total - w).max(1.0);
        match self.decay {
            DeepSpeedDecay::Cosine { .. } if s == 0.0 => 0.0,
            DeepSpeedDecay::Cosine { floor } if i >= w => {
                with_floor(floor, cosine(((s - w) / span).min(1.0) / 2.0))
            }
            DeepSpeedDecay::Linear if i >= w => with_floor(self.start, ((total - i) / span).max(0.0)),
            _ => with_floor(self.start, self.warmup(s, w)),
        }
    }
}

impl Ramp {
    /// Falls from 1 at `progress` 0 to 0 at `progress` 1.
    fn falling(self, progress: f64, cycles: f64) -> f64 {
        match self {
            Self::Linear => 1.0 - progress,
            Self::Cosine => cosine(cycles * progress),
            Self::OneMinusSqrt => 1.0 - progress.sqrt(),
        }
    }
}

/// Returns 1 at whole turns, and 0 halfway between them.
fn cosine(turns: f64) -> f64 {
    0.5 * (1.0 + (2.0 * PI * turns).cos())
}

/// Maps 0..1 onto `floor`..1.
fn with_floor(floor: f64, factor: f64) -> f64 {
    floor + (1.0 - floor) * factor
}

/// Remembers which keys a schedule asked for, so that the rest can be refused.
struct Kwargs<'a> {
    given: &'a Map<String, Value>,
    known: Vec<&'static str>,
}

impl<'a> Kwargs<'a> {
    fn get(&mut self, key: &'static str) -> Option<&'a Value> {
        self.known.push(key);
        self.given.get(key).filter(|value| !value.is_null())
    }

    fn number(&mut self, key: &'static str) -> Result<Option<f64>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        // transformers also takes numbers in quotes.
        match value.as_f64().or_else(|| value.as_str()?.parse().ok()) {
            Some(number) if number >= 0.0 && number.is_finite() => Ok(Some(number)),
            _ => bail!("{key} must be a number of 0 or more, not {value}"),
        }
    }

    fn cycles(&mut self, default: f64) -> Result<f64> {
        Ok(self.number("num_cycles")?.unwrap_or(default))
    }

    fn floor(&mut self, peak: f64) -> Result<f64> {
        match (self.number("min_lr")?, self.number("min_lr_rate")?) {
            (Some(min_lr), None) if peak > 0.0 => Ok(min_lr / peak),
            (Some(_), None) => bail!("min_lr needs a --learning_rate above 0"),
            (None, Some(share)) => Ok(share),
            _ => bail!(r#"give one of min_lr and min_lr_rate, as in '{{"min_lr_rate": 0.1}}'"#),
        }
    }

    fn ramp(&mut self, key: &'static str) -> Result<Option<Ramp>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        Ok(Some(match value.as_str() {
            Some("linear") => Ramp::Linear,
            Some("cosine") => Ramp::Cosine,
            Some("1-sqrt") => Ramp::OneMinusSqrt,
            _ => bail!("{key} must be linear, cosine or 1-sqrt, not {value}"),
        }))
    }

    fn finish(&self) -> Result<()> {
        match self.given.keys().find(|key| !self.known.contains(&key.as_str())) {
            Some(key) if self.known.is_empty() => bail!("unknown key {key:?}; this schedule takes none"),
            Some(key) => bail!("unknown key {key:?}; this schedule takes {}", self.known.join(", ")),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn schedule(name: &str, warmup: Steps, kwargs: &str) -> Result<LrSchedule> {
        LrSchedule::new(name, 0.5, warmup, &serde_json::from_str(kwargs).unwrap())
    }

    /// What transformers 5.27.1 and DeepSpeed 0.20.4 give after 0, 2, 3, 8 and 11 of 12 steps, at a peak of 0.5.
    #[rustfmt::skip]
    const LEARNING_RATES: &[(&str, u64, &str, [f64; 5])] = &[
        ("linear", 0, "{}", [0.5, 0.4166666667, 0.375, 0.1666666667, 0.0416666667]),
        ("linear", 3, "{}", [0.0, 0.3333333333, 0.5, 0.2222222222, 0.0555555556]),
        ("cosine", 3, "{}", [0.0, 0.3333333333, 0.5, 0.2065879556, 0.0150768448]),
        ("cosine", 0, r#"{"num_cycles": 1.5}"#, [0.5, 0.25, 0.0732233047, 0.5, 0.0732233047]),
        ("cosine_with_restarts", 3, r#"{"num_cycles": 2}"#,
            [0.0, 0.3333333333, 0.5, 0.4849231552, 0.0584888892]),
        ("polynomial", 3, r#"{"lr_end": 0.01, "power": 2}"#,
            [0.0, 0.3333333333, 0.5, 0.1067901235, 0.0160493827]),
        ("polynomial", 0, "{}", [0.5, 0.4166666833, 0.375000025, 0.1666667333, 0.0416667583]),
        ("constant", 3, "{}", [0.5, 0.5, 0.5, 0.5, 0.5]),
        ("constant_with_warmup", 3, "{}", [0.0, 0.3333333333, 0.5, 0.5, 0.5]),
        ("inverse_sqrt", 3, "{}", [0.0, 0.3333333333, 0.5, 0.3061862178, 0.2611164839]),
        ("inverse_sqrt", 0, "{}", [0.5, 0.4999500075, 0.4999250169, 0.4998001199, 0.4997252267]),
        ("inverse_sqrt", 3, r#"{"timescale": 7}"#, [0.0, 0.3333333333, 0.5, 0.3818813079, 0.3415650255]),
        ("cosine_with_min_lr", 3, r#"{"min_lr": 0.1}"#, [0.0, 0.3333333333, 0.5, 0.2652703645, 0.1120614758]),
        ("cosine_warmup_with_min_lr", 3, r#"{"min_lr_rate": 0.1}"#,
            [0.1666666667, 0.5, 0.4864308397, 0.1625, 0.05]),
        ("cosine_warmup_with_min_lr", 4, r#"{"min_lr": 0.1, "warmup_lr_rate": 0.3}"#,
            [0.15, 0.3833333333, 0.5, 0.2234633135, 0.1]),
        ("warmup_stable_decay", 3, r#"{"num_decay_steps": 5, "min_lr_ratio": 0.1}"#,
            [0.05, 0.35, 0.5, 0.4570288237, 0.0929711763]),
        ("warmup_stable_decay", 3, r#"{"num_decay_steps": 11, "warmup_type": "cosine", "decay_type": "1-sqrt"}"#,
            [0.0, 0.375, 0.2867992836, 0.1011379824, 0.0232687054]),
        ("warmup_stable_decay", 3, r#"{"num_decay_steps": 4, "num_stable_steps": 2, "warmup_type": "1-sqrt", "decay_type": "linear"}"#,
            [0.0, 0.2113248654, 0.5, 0.125, 0.0]),
        ("WarmupLR", 4, "{}", [0.0, 0.25, 0.3962406252, 0.5, 0.5]),
        ("WarmupLR", 0, r#"{"warmup_min_lr": 0.1}"#, [0.1, 0.5, 0.5, 0.5, 0.5]),
        ("WarmupDecayLR", 4, r#"{"warmup_min_lr": 0.1, "warmup_type": "linear"}"#, [0.1, 0.2, 0.3, 0.35, 0.2]),
        ("WarmupDecayLR", 3, r#"{"total_num_steps": 9}"#, [0.0, 0.3154648768, 0.5, 0.1666666667, 0.0]),
        ("WarmupCosineLR", 4, "{}", [0.0, 0.25, 0.3962406252, 0.250025, 0.0190782139]),
        ("WarmupCosineLR", 3, r#"{"warmup_min_ratio": 0.2, "cos_min_ratio": 0.1, "warmup_type": "linear"}"#,
            [0.0, 0.2333333333, 0.3666666667, 0.23592916, 0.0635691603]),
    ];

    #[test]
    fn learning_rates_match_transformers_and_deepspeed() {
        assert!(LrSchedule::NAMES.iter().all(|name| LEARNING_RATES.iter().any(|case| case.0 == *name)));
        for &(name, warmup, kwargs, rates) in LEARNING_RATES {
            let schedule = schedule(name, Steps::Count(warmup), kwargs).unwrap();
            for (step, expected) in [0, 2, 3, 8, 11].into_iter().zip(rates) {
                let lr = schedule.lr(step, 12);
                assert!((lr - expected).abs() < 1e-9, "{name} {kwargs} after {step}: {lr}, not {expected}");
            }
        }
    }

    #[test]
    fn a_warmup_ratio_rounds_up() {
        let schedule = schedule("linear", Steps::Ratio(0.21), "{}").unwrap();
        assert_eq!((schedule.warmup_steps(10), schedule.lr(3, 10)), (3, 0.5));
    }

    #[test]
    fn bad_arguments_are_named() {
        for (name, kwargs, message) in [
            ("linear", r#"{"power": 2}"#, r#"unknown key "power"; this schedule takes none"#),
            ("cosine", r#"{"cycles": 2}"#, "takes num_cycles"),
            ("cosine", r#"{"num_cycles": "many"}"#, "num_cycles must be a number"),
            ("cosine_with_min_lr", "{}", "one of min_lr and min_lr_rate"),
            ("polynomial", r#"{"lr_end": 1}"#, "must be below --learning_rate"),
            ("WarmupLR", r#"{"warmup_type": "cosine"}"#, "log or linear"),
            ("warmup_stable_decay", "{}", "num_decay_steps is required"),
        ] {
            let error = format!("{:#}", schedule(name, Steps::Count(0), kwargs).unwrap_err());
            assert!(error.contains(message), "{error}");
        }
    }
}
