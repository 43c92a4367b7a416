//! Counter-based dropout. A mask is a pure function of where it is applied, so nothing is stored for the backward pass,
//! and no choice of ranks, micro-batches or device can change it.

use crate::Tensor;

/// Dropout at one site of one layer. Kept elements are scaled by 1 / (1 - rate).
#[derive(Clone, Copy, Debug)]
pub struct Dropout<'a> {
    /// The probability of dropping an element, strictly between 0 and 1.
    pub rate: f32,
    /// Names the layer and the site within it.
    pub site: u64,
    /// U32 [tokens, 2]: the low and high halves of a key that names the seed, step, row and position.
    pub token_keys: &'a Tensor,
}

impl Dropout<'_> {
    /// Returns the least hash that is kept at this `rate`, and the factor on what is kept.
    #[inline]
    pub fn threshold_and_scale(rate: f32) -> (u32, f32) {
        ((f64::from(rate) * 4_294_967_296.0) as u32, 1.0 / (1.0 - rate))
    }
}

/// Folds `value` into `key`, with the finaliser of SplitMix64.
pub const fn fold_in(key: u64, value: u64) -> u64 {
    let mut x = (key ^ value).wrapping_add(0x9e37_79b9_7f4a_7c15).wrapping_add(key << 17);
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// Folds each byte of `name` into `key`.
pub fn fold_in_name(key: u64, name: &str) -> u64 {
    name.bytes().fold(key, |key, byte| fold_in(key, byte.into()))
}

/// The mask of one token at one site. In attention, each head has its own, over key positions.
#[derive(Clone, Copy)]
pub(crate) struct Mask {
    key: [u32; 2],
    threshold: u32,
    scale: f32,
}

impl Mask {
    /// `head` is 0 outside attention.
    pub(crate) fn new(rate: f32, site: u64, token_key: &[u32], head: usize) -> Self {
        let token_key = u64::from(token_key[0]) | u64::from(token_key[1]) << 32;
        let key = fold_in(fold_in(token_key, site), head as u64);
        let (threshold, scale) = Dropout::threshold_and_scale(rate);
        Self { key: [key as u32, (key >> 32) as u32], threshold, scale }
    }

    /// Returns what `element` is multiplied by.
    #[inline(always)]
    pub(crate) fn factor(self, element: u32) -> f32 {
        if self.hash(element) >= self.threshold { self.scale } else { 0.0 }
    }

    /// Returns a draw from [-1, 1) for `element`.
    #[inline(always)]
    pub(crate) fn uniform(self, element: u32) -> f32 {
        (self.hash(element) >> 8) as i32 as f32 / (1 << 23) as f32 - 1.0
    }

    /// It uses two 32-bit multiplications, so that it vectorises.
    #[inline(always)]
    fn hash(self, element: u32) -> u32 {
        let mut x = element.wrapping_add(self.key[0]);
        x = (x ^ (x >> 16)).wrapping_mul(0x21f0_aaad) ^ self.key[1];
        x = (x ^ (x >> 15)).wrapping_mul(0x735a_2d97);
        x ^ (x >> 15)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIDE: u32 = 1000;

    fn dropped(rate: f32, site: u64, token: u32, element: u32) -> bool {
        Mask::new(rate, site, &[token, 0], 0).factor(element) == 0.0
    }

    /// Asserts that `event` has probability `p` over a million token and element pairs, within five sigma.
    fn assert_rate(p: f64, event: impl Fn(u32, u32) -> bool) {
        let n = f64::from(SIDE * SIDE);
        let seen = (0..SIDE * SIDE).filter(|i| event(i / SIDE, i % SIDE)).count() as f64 / n;
        assert!((seen - p).abs() < 5.0 * (p * (1.0 - p) / n).sqrt(), "{seen} is not {p}");
    }

    #[test]
    fn drops_at_the_given_rate() {
        for rate in [0.01, 0.1, 0.5, 0.9] {
            assert_rate(f64::from(rate), |token, element| dropped(rate, 3, token, element));
        }
    }

    #[test]
    fn noise_is_uniform() {
        let draw = |token, element| Mask::new(0.0, 3, &[token, 0], 0).uniform(element);
        for bound in [-1.0, -0.9, 0.0, 0.5] {
            assert_rate(f64::from(1.0 + bound).max(1e-9) / 2.0, |token, element| {
                draw(token, element) < bound
            });
        }
    }

    #[test]
    fn neighbouring_elements_tokens_and_sites_are_independent() {
        assert_rate(0.01, |t, e| dropped(0.1, 3, t, e) && dropped(0.1, 3, t, e + 1));
        assert_rate(0.01, |t, e| dropped(0.1, 3, t, e) && dropped(0.1, 3, t + 1, e));
        assert_rate(0.01, |t, e| dropped(0.1, 3, t, e) && dropped(0.1, 4, t, e));
    }
}
