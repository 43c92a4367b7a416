//! Typed reads of `config.json` and `adapter_config.json`, with errors that name the field.

use anyhow::{Context, Result, bail, ensure};
use kernels::Activation;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// This is far above any real model, and small enough that no product of sizes overflows.
pub(crate) const MAX_SIZE: usize = 1 << 24;
const MAX_LAYERS: usize = 1024;

#[derive(Clone, Copy)]
pub(crate) struct HfConfig<'a>(pub(crate) &'a Value);

impl<'a> HfConfig<'a> {
    pub(crate) fn has(self, key: &str) -> bool {
        self.0.get(key).is_some()
    }

    /// Returns `None` if the field is absent or null.
    pub(crate) fn raw(self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    pub(crate) fn optional<T: DeserializeOwned>(self, key: &str) -> Result<Option<T>> {
        self.raw(key).map(T::deserialize).transpose().with_context(|| format!("`{key}` has the wrong type"))
    }

    pub(crate) fn or<T: DeserializeOwned>(self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    pub(crate) fn optional_size(self, key: &str) -> Result<Option<usize>> {
        let size = self.optional(key)?;
        if let Some(size) = size {
            ensure!((1..=MAX_SIZE).contains(&size), "`{key}` is {size}; it must be from 1 to {MAX_SIZE}");
        }
        Ok(size)
    }

    pub(crate) fn size(self, key: &str, default: usize) -> Result<usize> {
        Ok(self.optional_size(key)?.unwrap_or(default))
    }

    /// Reads a field whose absence means `default`, but whose null means none.
    pub(crate) fn nullable_size(self, key: &str, default: Option<usize>) -> Result<Option<usize>> {
        if self.has(key) { self.optional_size(key) } else { Ok(default) }
    }

    pub(crate) fn layers(self, key: &str, default: usize) -> Result<usize> {
        let layers = self.size(key, default)?;
        ensure!(layers <= MAX_LAYERS, "`{key}` is {layers}; the most is {MAX_LAYERS}");
        Ok(layers)
    }

    pub(crate) fn positive(self, key: &str, default: Option<f64>) -> Result<f64> {
        let value = self.optional(key)?.or(default).with_context(|| format!("`{key}` is missing"))?;
        ensure!(value > 0.0, "`{key}` is {value}; it must be above 0");
        Ok(value)
    }

    /// Reads a positive constant that the kernels take in fp32.
    pub(crate) fn factor(self, key: &str, default: f32) -> Result<f32> {
        let value = self.positive(key, Some(default.into()))?;
        ensure!((value as f32).is_normal(), "`{key}` is {value:e}, which is outside the range of float32");
        Ok(value as f32)
    }

    pub(crate) fn dropout(self, key: &str, default: f32) -> Result<f32> {
        let rate = self.or(key, default)?;
        ensure!((0.0..1.0).contains(&rate), "`{key}` is {rate}; it must be at least 0 and below 1");
        Ok(rate)
    }

    pub(crate) fn activation(self, key: &str, default: &str) -> Result<Activation> {
        Ok(match self.or(key, default.to_owned())?.as_str() {
            "relu" => Activation::Relu,
            "gelu" | "gelu_python" => Activation::Gelu,
            "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" | "gelu_python_tanh" | "gelu_accurate" => {
                Activation::GeluTanh
            }
            "silu" | "swish" => Activation::Silu,
            other => {
                bail!("`{key}` is {other:?}, which is not implemented; relu, gelu, gelu_new and silu are")
            }
        })
    }

    /// Returns the embedding row of `pad_token_id`. As in PyTorch, a negative id counts from the end.
    pub(crate) fn padding_token(self, vocab_size: usize, default: Option<i64>) -> Result<Option<u32>> {
        let id = if self.has("pad_token_id") { self.optional("pad_token_id")? } else { default };
        let Some(id) = id else { return Ok(None) };
        let rows = vocab_size as i64;
        ensure!((-rows..rows).contains(&id), "`pad_token_id` is {id}, outside the vocabulary of {rows}");
        Ok(Some(id.rem_euclid(rows) as u32))
    }

    /// Refuses a field that changes the mathematics in a way that is not implemented, unless it is switched off.
    pub(crate) fn refuse(self, key: &str, remedy: &str) -> Result<()> {
        let off = |value: &Value| match value {
            Value::Object(entries) => entries.is_empty(),
            Value::Array(items) => items.is_empty(),
            other => *other == false || other.as_f64() == Some(0.0),
        };
        ensure!(self.raw(key).is_none_or(off), "`{key}` is set, and is not implemented; {remedy}");
        Ok(())
    }
}
