//! One set of RoPE parameters, gathered from wherever transformers 4 or 5 keeps them in `config.json`.

use anyhow::{Result, ensure};
use serde_json::{Map, Value};

use crate::hf_config::HfConfig;

pub(crate) const ORIGINAL_POSITIONS: &str = "original_max_position_embeddings";
pub(crate) const PARTIAL_FACTOR: &str = "partial_rotary_factor";

/// The fields are those of transformers 5's `rope_parameters`.
#[derive(Clone)]
pub(crate) struct RopeParameters(Value);

impl RopeParameters {
    /// Whether `config` has any parameters, under either release's name for them.
    pub(crate) fn are_in(config: HfConfig) -> bool {
        config.raw("rope_parameters").is_some() || config.raw("rope_scaling").is_some()
    }

    /// Reads the one set of a family whose layers all have the same.
    pub(crate) fn flat(config: HfConfig) -> Result<Self> {
        let key = if fields(config, "rope_scaling")?.is_empty() { "rope_parameters" } else { "rope_scaling" };
        let fields = fields(config, key)?;
        ensure!(
            !fields.values().any(Value::is_object),
            "`{key}` must be one set of RoPE parameters, the same for all layers"
        );
        let mut rope = Self::new(fields).or_field("rope_theta", config, "rope_theta");
        if let Some(original) = config.raw(ORIGINAL_POSITIONS) {
            rope = rope.with(ORIGINAL_POSITIONS, original.clone());
        }
        Ok(rope.or_field(PARTIAL_FACTOR, config, PARTIAL_FACTOR))
    }

    /// Reads the sets of sliding and of full attention. transformers 4's `rope_scaling` is that of full attention.
    pub(crate) fn by_layer_type(config: HfConfig) -> Result<[Self; 2]> {
        let by_type = Value::Object(fields(config, "rope_parameters")?);
        let [sliding, full] =
            ["sliding_attention", "full_attention"].map(|key| fields(HfConfig(&by_type), key));
        ensure!(
            !Self::is_flat(config)?,
            "`rope_parameters` must have a set for \"sliding_attention\" and one for \"full_attention\""
        );
        let mut full = full?;
        let scaling = Self::new(fields(config, "rope_scaling")?);
        full.extend(scaling.0.as_object().cloned().unwrap_or_default());
        Self::paired([Self::new(sliding?), Self::new(full)])
    }

    /// Reads one set as those of the sliding and the full layers. Only the full layers are scaled.
    pub(crate) fn flat_by_layer_type(config: HfConfig) -> Result<[Self; 2]> {
        let full = Self::flat(config)?;
        Self::paired([full.unscaled(), full])
    }

    fn paired(sets: [Self; 2]) -> Result<[Self; 2]> {
        for set in &sets {
            // A sequence has one row of the tables for all layers.
            ensure!(
                set.rope_type()? != "longrope",
                "`rope_parameters` has \"longrope\" for only one type of layer"
            );
        }
        Ok(sets)
    }

    /// Whether `rope_parameters` is one set, and not one for each type of layer.
    pub(crate) fn is_flat(config: HfConfig) -> Result<bool> {
        Ok(fields(config, "rope_parameters")?.values().any(|value| !value.is_object() && !value.is_null()))
    }

    /// Returns the same base frequency with no scaling.
    fn unscaled(&self) -> Self {
        Self::new(Map::new()).or_field("rope_theta", self.fields(), "rope_theta")
    }

    fn new(fields: Map<String, Value>) -> Self {
        let fields = Value::Object(fields);
        Self(fields.clone()).or_field("rope_type", HfConfig(&fields), "type")
    }

    pub(crate) fn fields(&self) -> HfConfig<'_> {
        HfConfig(&self.0)
    }

    pub(crate) fn rope_type(&self) -> Result<String> {
        self.fields().or("rope_type", "default".to_owned())
    }

    pub(crate) fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.0[key] = value.into();
        self
    }

    /// Gives `key` a default.
    pub(crate) fn or(self, key: &str, value: impl Into<Value>) -> Self {
        if self.fields().raw(key).is_some() { self } else { self.with(key, value) }
    }

    /// Gives `key` the value of a field of `config`, if only that has one.
    pub(crate) fn or_field(self, key: &str, config: HfConfig, field: &str) -> Self {
        match config.raw(field) {
            Some(value) => self.or(key, value.clone()),
            None => self,
        }
    }
}

fn fields(config: HfConfig, key: &str) -> Result<Map<String, Value>> {
    config.or(key, Map::new())
}
