//! The adapter that a run trains: a new one made from the flags, or one that exists, ours or PEFT's.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail, ensure};
use config::options::{Lora, LoraField};
use hub::{ModelFiles, Need};
use model::{Decoder, LoraSource, ModelSpec};
use serde_json::Value;

use crate::weights::identity::BaseIdentity;
use crate::weights::stored_adapter::{StoredAdapter, TRAINABLE_TOKENS};

/// This ends the message with which `merge` and `generate` refuse another base.
pub const DIFFERENT_BASE_HINT: &str = ", or give --allow_different_base if this one is meant";

/// Returns a new adapter, made from the flags and from a value for [`TRAINABLE_TOKENS`].
pub(crate) fn new_decoder(model: ModelSpec, lora: &Lora, trainable_tokens: &Value) -> Result<Decoder> {
    let mut config: Value =
        lora.fields.iter().map(|field| (field.name.clone(), field.value.clone())).collect();
    config["ensure_weight_tying"] = true.into();
    // Older releases of PEFT know neither field.
    if let Some(fields) = config.as_object_mut() {
        fields.retain(|name, value| name != "target_parameters" || !value.is_null());
    }
    if !trainable_tokens.is_null() {
        config[TRAINABLE_TOKENS] = trainable_tokens.clone();
    }
    Decoder::with_lora(model, &config, LoraSource::Flags)
}

/// Returns the `existing` adapter, to be trained further on the model `base`.
pub(crate) fn continued_decoder(base: ModelSpec, lora: &Lora, existing: &ModelFiles) -> Result<Decoder> {
    let (stored, base_size) = (stored_decoder(base.clone(), existing)?, base.vocab_size());
    let mut config = StoredAdapter::config(existing, &base)?;
    let (model, name) = (base.with_vocab_size(stored.spec.vocab_size()), existing.name());
    ensure!(
        model.is_tied() == stored.spec.is_tied() || existing.config()["ensure_weight_tying"] != true,
        "the head and the embedding of {name} share one adapter (`ensure_weight_tying`), which cannot be trained \
         further; merge it, and train a new adapter on the result"
    );
    let own_ids = trainable_tokens(&stored);
    // Added tokens have rows without being listed.
    let is_repeated =
        |ids: &Vec<u32>| own_ids.iter().filter(|&id| ids.contains(id) || (*id as usize) < base_size).eq(ids);
    ensure!(
        lora.trainable_tokens.as_ref().is_none_or(is_repeated),
        "--lora_trainable_token_indices is not what the adapter {name} has, {own_ids:?}; leave the flag out"
    );
    // The flags that made an adapter may be repeated, but only its dropout can change.
    for field in &lora.fields {
        let own = std::mem::replace(&mut config[&field.name], field.value.clone());
        ensure!(
            Decoder::with_lora(model.clone(), &config, LoraSource::File)
                .is_ok_and(|asked| is_same(&asked, &stored)),
            "--{} {} is not what the adapter {name} has, {own}; leave the flag out",
            field.flag,
            field.value
        );
    }
    Decoder::with_lora(model, &config, LoraSource::File)
}

/// Returns the tokens that have a trainable row in the embedding or the head, ascending.
pub(crate) fn trainable_tokens(decoder: &Decoder) -> Vec<u32> {
    let ids: BTreeSet<u32> =
        decoder.trainable_tokens.iter().flat_map(|rows| rows.ids.iter().copied()).collect();
    ids.into_iter().collect()
}

/// Whether the same tensors mean the same model to both, however each holds its base.
fn is_same(a: &Decoder, b: &Decoder) -> bool {
    let declared = |decoder: &Decoder| {
        Vec::from_iter(decoder.parameters.iter().map(|p| (p.name.clone(), p.shape.clone(), p.trainable)))
    };
    declared(a) == declared(b) && a.adapters == b.adapters && a.trainable_tokens == b.trainable_tokens
}

/// Fails unless `decoder` reads tensors as they were meant under the `saved` adapter config.
pub(crate) fn check_unchanged(decoder: &Decoder, lora: &Lora, saved: &Value) -> Result<()> {
    let earlier = Decoder::with_lora(decoder.spec.clone(), saved, LoraSource::File);
    if earlier.is_ok_and(|earlier| is_same(decoder, &earlier)) {
        return Ok(());
    }
    let config = decoder.adapter_config.as_ref().unwrap_or(&Value::Null);
    let change = |LoraField { flag, name, .. }: &LoraField| {
        let (was, now) = (&saved[name], &config[name]);
        let is_off = |value: &Value| value.is_null() || *value == false;
        (was != now && !(is_off(was) && is_off(now)) && name != "lora_dropout")
            .then(|| format!("--{flag} from {was} to {now}"))
    };
    let mut changes: Vec<String> = lora.fields.iter().filter_map(change).collect();
    let (was, now) = (&saved[TRAINABLE_TOKENS], &config[TRAINABLE_TOKENS]);
    if was != now {
        changes.push(format!("--lora_trainable_token_indices or the added tokens, from {was} to {now}"));
    }
    if changes.is_empty() {
        changes.push("the adapter's config (see --adapter_name_or_path)".into());
    }
    bail!("the model has changed, so the saved adapter would mean something else: {}", changes.join(", "))
}

/// Fails if `base`, whose identity is `found`, is not what the adapter has `recorded`. `remedy` is a further way out.
pub fn check_base(
    (adapter, recorded): (&ModelFiles, Option<&BaseIdentity>),
    (base, found): (&ModelFiles, &BaseIdentity),
    remedy: &str,
) -> Result<()> {
    recorded.map_or(Ok(()), |recorded| found.check(base.name(), recorded)).map_err(|difference| {
        anyhow!(
            "cannot use the adapter {}: {difference}\nName the model that it was trained on with \
             --model_name_or_path{remedy}. If a rerun has replaced that model, look in previous-N/.",
            adapter.name()
        )
    })
}

/// Returns the adapter on the model `base`, with the vocabulary that it was trained with.
pub fn stored_decoder(base: ModelSpec, adapter: &ModelFiles) -> Result<Decoder> {
    let vocab_size = StoredAdapter::vocab_size(adapter, &base)?;
    StoredAdapter::config(adapter, &base)
        .and_then(|config| Decoder::with_lora(base.with_vocab_size(vocab_size), &config, LoraSource::File))
        .with_context(|| format!("in the adapter_config.json of {}", adapter.name()))
}

/// Returns the model that the user has `named`, or else the one that the adapter names.
pub fn find_base(adapter: &ModelFiles, named: Option<&str>, need: Need) -> Result<ModelFiles> {
    if let Some(name) = named {
        return ModelFiles::find(name, None, need);
    }
    let field = |key: &str| adapter.config()[key].as_str().filter(|text| !text.is_empty());
    let found = field("base_model_name_or_path").context("it names none");
    found.and_then(|name| ModelFiles::find(name, field("revision"), need)).with_context(|| {
        format!("cannot find the base model of {}; name it with --model_name_or_path", adapter.name())
    })
}
