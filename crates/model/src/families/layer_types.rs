//! `layer_types`, the list that says which mixer each layer has.

use anyhow::{Result, ensure};

use crate::hf_config::HfConfig;
use crate::spec::ModelSpec;

/// Returns for each layer whether it is of the `other` type, and not full attention. Without the list, those are whose
/// index `is_other_by_default`.
pub(super) fn which_are(
    config: HfConfig,
    other: &str,
    layers: usize,
    is_other_by_default: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    let Some(types) = config.optional::<Vec<String>>("layer_types")? else {
        return Ok((0..layers).map(is_other_by_default).collect());
    };
    ensure!(types.len() == layers, "`layer_types` has {} entries for {layers} layers", types.len());
    let is_other = |name: &String| {
        // Configs of transformers 4 may spell full attention without its first word.
        ensure!(
            [other, "full_attention", "attention"].contains(&name.as_str()),
            "`layer_types` has {name:?}, which is not implemented; full_attention and {other} are"
        );
        Ok(name == other)
    };
    types.iter().map(is_other).collect()
}

/// Gives the sliding `window` to the layers that `layer_types` marks, or without that list to those whose index
/// `slides_by_default`.
pub(super) fn set_windows(
    config: HfConfig,
    model: &mut ModelSpec,
    window: Option<usize>,
    slides_by_default: impl Fn(usize) -> bool,
) -> Result<()> {
    let by_default = |layer| window.is_some() && slides_by_default(layer);
    let slides = which_are(config, "sliding_attention", model.layers.len(), by_default)?;
    ensure!(
        window.is_some() || !slides.contains(&true),
        "`layer_types` has sliding attention, but no window is switched on"
    );
    for (layer, attention) in model.attentions_mut() {
        attention.window = window.filter(|_| slides[layer]);
    }
    Ok(())
}
