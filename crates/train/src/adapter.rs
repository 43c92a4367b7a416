//! The adapter that a run trains: a new one made from the flags, or one that exists, ours or PEFT's.

use anyhow::{Context, Result, anyhow, bail, ensure};
use hub::{ModelFiles, Need, Weights};
use model::{Decoder, Description, Origin};
use serde_json::Value;

use crate::identity::BaseIdentity;
use crate::options::{Lora, LoraField};

/// How `merge` and `generate` can be made to take another base.
pub(crate) const IF_MEANT: &str = ", or give --allow_different_base if this one is meant";

/// `existing` is the adapter that `lora` names, if it names one.
pub(crate) fn decoder(model: Description, lora: &Lora, existing: Option<&ModelFiles>) -> Result<Decoder> {
    let given = lora.fields.iter().map(|field| (field.name.clone(), field.value.clone()));
    let Some(existing) = existing else {
        let mut config: Value = given.collect();
        config["ensure_weight_tying"] = true.into();
        return Decoder::with_lora(model, &config, Origin::Flags);
    };
    let stored = stored_decoder(model.clone(), existing)?;
    let mut config = existing.config().clone();
    // The flags that made an adapter may be repeated, but only its dropout can change.
    for field in &lora.fields {
        let own = std::mem::replace(&mut config[&field.name], field.value.clone());
        ensure!(
            Decoder::with_lora(model.clone(), &config, Origin::File)
                .is_ok_and(|asked| is_same(&asked, &stored)),
            "--{} {} is not what the adapter {} has, {own}; leave the flag out",
            field.flag,
            field.value,
            existing.name()
        );
    }
    Decoder::with_lora(model, &config, Origin::File)
}

/// Whether the same tensors mean the same model to both.
fn is_same(a: &Decoder, b: &Decoder) -> bool {
    a.parameters == b.parameters && a.adapters == b.adapters
}

/// Fails unless `decoder` reads tensors as they were meant under the `saved` adapter config.
pub(crate) fn check_unchanged(decoder: &Decoder, lora: &Lora, saved: &Value) -> Result<()> {
    let earlier = Decoder::with_lora(decoder.description.clone(), saved, Origin::File);
    if earlier.is_ok_and(|earlier| is_same(decoder, &earlier)) {
        return Ok(());
    }
    let config = decoder.adapter_config.as_ref().unwrap_or(&Value::Null);
    let change = |LoraField { flag, name, .. }: &LoraField| {
        let (was, now) = (&saved[name], &config[name]);
        (was != now && name != "lora_dropout").then(|| format!("--{flag} from {was} to {now}"))
    };
    let mut changes: Vec<String> = lora.fields.iter().filter_map(change).collect();
    if changes.is_empty() {
        changes.push("the adapter's config (see --adapter_name_or_path)".into());
    }
    bail!("the model has changed, so the saved adapter would mean something else: {}", changes.join(", "))
}

/// Fails if `base`, whose identity is `found`, is not what the adapter has `recorded`. `remedy` is a further way out.
pub(crate) fn check_base(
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

pub(crate) fn stored_decoder(model: Description, adapter: &ModelFiles) -> Result<Decoder> {
    Decoder::with_lora(model, adapter.config(), Origin::File)
        .with_context(|| format!("in the adapter_config.json of {}", adapter.name()))
}

/// The model that the user has `named`, or else the one that the adapter names.
pub(crate) fn find_base(adapter: &ModelFiles, named: Option<&str>, need: Need) -> Result<ModelFiles> {
    if let Some(name) = named {
        return ModelFiles::find(name, None, need);
    }
    let field = |key: &str| adapter.config()[key].as_str().filter(|text| !text.is_empty());
    let found = field("base_model_name_or_path").context("it names none");
    found.and_then(|name| ModelFiles::find(name, field("revision"), need)).with_context(|| {
        format!("cannot find the base model of {}; name it with --model_name_or_path", adapter.name())
    })
}

/// The tensors of an adapter that exists.
pub(crate) struct StoredAdapter {
    weights: Weights,
    /// By parameter; a frozen one has none.
    names: Vec<Option<String>>,
}

impl StoredAdapter {
    /// Fails unless it holds the decoder's trainable parameters, in their shapes, and nothing else.
    pub(crate) fn open(files: &ModelFiles, decoder: &Decoder) -> Result<Self> {
        let mut adapter =
            Self { weights: Weights::open(files)?, names: vec![None; decoder.parameters.len()] };
        adapter.match_tensors(decoder).with_context(|| {
            format!(
                "the adapter {} does not suit this model; name the one that it was trained on",
                files.name()
            )
        })?;
        adapter.weights.names().try_for_each(|name| adapter.weights.check(name))?;
        Ok(adapter)
    }

    fn match_tensors(&mut self, decoder: &Decoder) -> Result<()> {
        let tensors = decoder.saved_tensors();
        for (name, index) in &tensors {
            let shape = &decoder.parameters[*index].shape;
            let stored = self.weights.shape(name).with_context(|| format!("it lacks `{name}`"))?;
            ensure!(stored == shape, "its `{name}` has the shape {stored:?}, not {shape:?}");
            self.names[*index].get_or_insert_with(|| name.clone());
        }
        let stray = self.weights.names().find(|stored| tensors.iter().all(|(name, _)| name != stored));
        stray.map_or(Ok(()), |name| Err(anyhow!("its `{name}` has no place in the model")))
    }

    pub(crate) fn base(&self) -> Option<BaseIdentity> {
        BaseIdentity::recorded_in(&self.weights)
    }

    /// `None` if the parameter is frozen.
    pub(crate) fn read(&self, parameter: usize, first: usize, values: &mut [f32]) -> Option<Result<()>> {
        Some(self.weights.read(self.names[parameter].as_ref()?, first, values))
    }
}
