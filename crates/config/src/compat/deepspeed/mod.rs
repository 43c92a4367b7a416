//! Maps DeepSpeed's settings to FSDP. ZeRO and FSDP shard the same tensors and compute the same step.

mod file;
mod idle_keys;

use serde_json::json;

pub(crate) use self::file::{DeepSpeedFile, Findings};
use crate::flags::value_types::DistributedType;
use crate::flags::{Flag, key};
use crate::options::{Options, Strategy};
use crate::values::{FlagValues, Layer};

/// What the ZeRO settings ask for.
pub(crate) struct Zero {
    /// The layer that decided the stage.
    pub(crate) layer: Layer,
    pub(crate) strategy: Strategy,
    pub(crate) offloads: bool,
    /// This is `None` where `--max_grad_norm` decides.
    pub(crate) gradient_clipping: Option<f64>,
}

impl Zero {
    /// Returns `None` unless DeepSpeed is named, and no later layer names another engine.
    pub(crate) fn from_flags(values: &FlagValues) -> Option<Self> {
        let layer_if = |flag: &Flag, is_on: bool| values.layer(flag).filter(|_| is_on);
        let is_deepspeed_type = values.get(key::distributed_type) == Some(DistributedType::Deepspeed);
        let layer = layer_if(key::distributed_type, is_deepspeed_type)
            .max(layer_if(key::use_deepspeed, values.get(key::use_deepspeed)))?;
        let other_engine = layer_if(key::use_fsdp, values.get(key::use_fsdp) == Some(true))
            .max(layer_if(key::multi_gpu, values.get(key::multi_gpu)))
            .max(values.layer(key::fsdp));
        if other_engine > Some(layer) {
            return None;
        }

        let overrides_max_grad_norm = values.layer(key::gradient_clipping) > values.layer(key::max_grad_norm);
        Some(Self {
            layer: values.layer(key::zero_stage).map_or(layer, |stage| stage.max(layer)),
            strategy: match values.get(key::zero_stage).as_deref() {
                Some("0") => Strategy::NoShard,
                Some("3") => Strategy::FullShard,
                _ => Strategy::ShardGradOp,
            },
            offloads: offload_devices(values).any(|device| device != "none"),
            gradient_clipping: values.get(key::gradient_clipping).filter(|_| overrides_max_grad_norm),
        })
    }
}

fn offload_devices(values: &FlagValues) -> impl Iterator<Item = String> {
    [values.get(key::offload_optimizer_device), values.get(key::offload_param_device)].into_iter().flatten()
}

pub(crate) fn notes(values: &FlagValues, options: &Options) -> Vec<String> {
    if Zero::from_flags(values).is_none() {
        return Vec::from_iter(unused_flag(values));
    }
    let strategy = json!(options.strategy);
    let strategy = strategy.as_str().unwrap_or_default();
    let mut notes = vec![format!("DeepSpeed is not used; FSDP's {strategy} takes the place of ZeRO")];
    if offload_devices(values).any(|device| device == "nvme") {
        notes.push("nothing is offloaded to NVMe; host memory takes its place".into());
    }
    notes.extend(values.deepspeed.notes.iter().cloned());
    notes
}

fn unused_flag(values: &FlagValues) -> Option<String> {
    if values.is_given(key::deepspeed) {
        return Some("--deepspeed has no effect, since a later flag asks for FSDP".into());
    }
    let zero_flags: [&Flag; _] = [
        key::deepspeed_config_file,
        key::zero_stage,
        key::offload_optimizer_device,
        key::offload_param_device,
        key::gradient_clipping,
    ];
    let unused = zero_flags.iter().find(|flag| values.layer(flag) > Some(Layer::AccelerateFile))?;
    Some(format!("--{} has no effect without --use_deepspeed", unused.name))
}
