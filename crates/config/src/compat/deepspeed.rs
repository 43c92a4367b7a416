//! accelerate's DeepSpeed settings, in FSDP's terms. ZeRO and FSDP shard the same things and compute the same step.

use crate::Options;
use crate::options::Strategy;
use anyhow::Result;
use serde_json::{Map, Value, json};

use crate::layering::{Layer, Settings};

/// The key of accelerate's files under which the others stand.
pub const GROUP: &str = "deepspeed_config";
const SETTINGS: [&str; 4] =
    ["zero_stage", "offload_optimizer_device", "offload_param_device", "gradient_clipping"];

pub struct Zero {
    /// Where the stage was decided.
    pub layer: Layer,
    pub strategy: Strategy,
    pub offloads: bool,
    /// `None` where `--max_grad_norm` decides.
    pub clipping: Option<f64>,
}

impl Zero {
    /// `None` unless DeepSpeed is named, and no later layer names another engine.
    pub fn asked_for(settings: &Settings) -> Result<Option<Self>> {
        let layer_if = |name, holds: bool| settings.layer(name).filter(|_| holds);
        let layer_if_on =
            |name| anyhow::Ok(layer_if(name, settings.get::<Option<bool>>(name)? == Some(true)));
        let distributed: Option<String> = settings.get("distributed_type")?;
        let named = layer_if("distributed_type", distributed.as_deref() == Some("DEEPSPEED"))
            .max(layer_if_on("use_deepspeed")?);
        let rival = layer_if_on("use_fsdp")?.max(layer_if_on("multi_gpu")?).max(settings.layer("fsdp"));
        let Some(layer) = named.filter(|_| named >= rival) else { return Ok(None) };

        let is_on_cpu =
            |name| settings.get::<Option<String>>(name).map(|place| place.as_deref() == Some("cpu"));
        let clips = settings.layer("gradient_clipping") > settings.layer("max_grad_norm");
        Ok(Some(Self {
            layer: settings.layer("zero_stage").map_or(layer, |stage| stage.max(layer)),
            strategy: match settings.get::<Option<String>>("zero_stage")?.as_deref() {
                Some("0") => Strategy::NoShard,
                Some("3") => Strategy::FullShard,
                _ => Strategy::ShardGradOp,
            },
            offloads: is_on_cpu("offload_optimizer_device")? || is_on_cpu("offload_param_device")?,
            clipping: settings.get::<Option<f64>>("gradient_clipping")?.filter(|_| clips),
        }))
    }
}

/// `auto` leaves a setting to the trainer's own flag, as if the key were not there.
pub fn decided(mut keys: Map<String, Value>) -> Map<String, Value> {
    keys.retain(|key, value| value != "auto" && !(key == "gradient_clipping" && value == "none"));
    keys
}

pub fn note(settings: &Settings, options: &Options) -> Result<Option<String>> {
    if Zero::asked_for(settings)?.is_some() {
        let strategy = json!(options.strategy);
        let strategy = strategy.as_str().unwrap_or_default();
        return Ok(Some(format!("DeepSpeed is not used; FSDP's {strategy} takes the place of ZeRO")));
    }
    let idle = SETTINGS.iter().find(|name| settings.layer(name) > Some(Layer::AccelerateFile));
    Ok(idle.map(|name| format!("--{name} has no effect without --use_deepspeed")))
}
