//! Dual numbers, with which a preference loss is written once and yields its derivatives too.

use std::ops::{Add, Div, Mul, Neg, Sub};

/// A value, and its derivatives with respect to the log-probabilities of a row's two answers.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Dual {
    pub(super) value: f64,
    pub(super) slopes: [f64; 2],
}

impl Dual {
    /// Returns the two log-probabilities themselves.
    pub(super) fn variables([first, second]: [f64; 2]) -> [Self; 2] {
        [Self { value: first, slopes: [1.0, 0.0] }, Self { value: second, slopes: [0.0, 1.0] }]
    }

    /// The chain rule, for a function that has this `value` and this `slope` here.
    fn chain(self, value: f64, slope: f64) -> Self {
        Self { value, slopes: self.slopes.map(|inner| slope * inner) }
    }

    pub(super) fn exp(self) -> Self {
        self.chain(self.value.exp(), self.value.exp())
    }

    pub(super) fn squared(self) -> Self {
        self * self
    }

    pub(super) fn relu(self) -> Self {
        if self.value <= 0.0 { 0.0.into() } else { self }
    }

    pub(super) fn at_most(self, limit: f64) -> Self {
        if self.value > limit { limit.into() } else { self }
    }

    pub(super) fn sigmoid(self) -> Self {
        self.chain(sigmoid(self.value), sigmoid(self.value) * sigmoid(-self.value))
    }

    /// ln σ(x) = min(x, 0) - ln(1 + exp(-|x|)), which overflows nowhere.
    pub(super) fn log_sigmoid(self) -> Self {
        let x = self.value;
        self.chain(x.min(0.0) - (-x.abs()).exp().ln_1p(), sigmoid(-x))
    }

    /// Returns ln(exp(self) + exp(other)). `other` may be -∞.
    pub(super) fn log_add_exp(self, other: Self) -> Self {
        self - (self - other).log_sigmoid()
    }
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

impl From<f64> for Dual {
    fn from(value: f64) -> Self {
        Self { value, slopes: [0.0; 2] }
    }
}

impl<T: Into<Self>> Add<T> for Dual {
    type Output = Self;

    fn add(self, other: T) -> Self {
        let other = other.into();
        Self { value: self.value + other.value, slopes: [0, 1].map(|i| self.slopes[i] + other.slopes[i]) }
    }
}

impl<T: Into<Self>> Sub<T> for Dual {
    type Output = Self;

    fn sub(self, other: T) -> Self {
        self.add(-other.into())
    }
}

impl<T: Into<Self>> Mul<T> for Dual {
    type Output = Self;

    fn mul(self, other: T) -> Self {
        let other = other.into();
        // The product rule: each factor varies in turn, while the other is constant.
        self.chain(self.value * other.value, other.value).add(other.chain(0.0, self.value))
    }
}

impl Div<f64> for Dual {
    type Output = Self;

    fn div(self, divisor: f64) -> Self {
        self.chain(self.value / divisor, 1.0 / divisor)
    }
}

impl Neg for Dual {
    type Output = Self;

    fn neg(self) -> Self {
        self.chain(-self.value, -1.0)
    }
}
