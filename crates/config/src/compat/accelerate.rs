//! Resolves the many ways in which accelerate, the trainer and DeepSpeed name a sharding strategy and CPU offload.

use anyhow::{Result, bail, ensure};

use super::deepspeed::Zero;
use crate::flags::value_types::DistributedType;
use crate::flags::{self, Flag, Key, key};
use crate::options::Strategy;
use crate::values::{FlagValues, Layer};

pub(crate) fn offload(values: &FlagValues) -> bool {
    Zero::from_flags(values).is_some_and(|zero| zero.offloads)
        || values.get(key::fsdp_offload_params)
        || values.get(key::fsdp).unwrap_or_default().iter().any(|word| word == "offload")
}

/// Of the flags that name a strategy, those in the latest layer win. Within a layer, the last candidate wins.
pub(crate) fn strategy(values: &FlagValues) -> Result<Strategy> {
    let (trainer_shards, trainer_strategy) = parse_fsdp_flag(values)?;
    let candidate = |key: &Key<String>| with_layer(values, key, parse_strategy(&values.get(key)));
    let fsdp1 = candidate(key::fsdp_sharding_strategy);
    let fsdp2 = candidate(key::fsdp_reshard_after_forward);
    let (other_version, this_version) =
        if values.get(key::fsdp_version) == "2" { (fsdp1, fsdp2) } else { (fsdp2, fsdp1) };
    let candidates = [
        with_layer(values, key::fsdp, trainer_strategy),
        other_version,
        this_version,
        Zero::from_flags(values).map(|zero| (zero.layer, zero.strategy)),
        replicating_layer(values, trainer_shards).map(|layer| (layer, Strategy::NoShard)),
    ];
    let winner = candidates.into_iter().flatten().max_by_key(|&(layer, _)| layer);
    Ok(winner.map_or(Strategy::FullShard, |(_, strategy)| strategy))
}

/// Returns the layer that turns sharding off, unless that layer or a later one also turns it on.
fn replicating_layer(values: &FlagValues, trainer_shards: bool) -> Option<Layer> {
    let type_shards = match values.get(key::distributed_type) {
        Some(DistributedType::Fsdp | DistributedType::Deepspeed) => Some(true),
        Some(DistributedType::MultiGpu | DistributedType::MultiCpu) => Some(false),
        Some(DistributedType::No) | None => None,
    };
    let votes = [
        with_layer(values, key::distributed_type, type_shards),
        with_layer(values, key::multi_gpu, values.get(key::multi_gpu).then_some(false)),
        with_layer(values, key::use_deepspeed, values.get(key::use_deepspeed).then_some(true)),
        with_layer(values, key::use_fsdp, values.get(key::use_fsdp)),
        with_layer(values, key::fsdp, trainer_shards.then_some(true)),
    ];
    let (layer, shards) = votes.into_iter().flatten().max()?;
    (!shards).then_some(layer)
}

/// Pairs what a flag says with the layer that gave the flag. A default says nothing.
fn with_layer<T>(values: &FlagValues, flag: &Flag, meaning: Option<T>) -> Option<(Layer, T)> {
    values.layer(flag).zip(meaning)
}

fn parse_strategy(word: &str) -> Option<Strategy> {
    match word.to_uppercase().as_str() {
        "FULL_SHARD" | "1" | "TRUE" => Some(Strategy::FullShard),
        "SHARD_GRAD_OP" | "2" | "FALSE" => Some(Strategy::ShardGradOp),
        "NO_SHARD" | "3" => Some(Strategy::NoShard),
        "HYBRID_SHARD" | "4" => Some(Strategy::HybridShard),
        "HYBRID_SHARD_ZERO2" | "5" => Some(Strategy::HybridShardZero2),
        _ => None,
    }
}

/// Returns whether `--fsdp` turns sharding on, and the strategy that it names.
fn parse_fsdp_flag(values: &FlagValues) -> Result<(bool, Option<Strategy>)> {
    let (mut shards, mut strategy) = (false, None);
    for word in values.get(key::fsdp).unwrap_or_default() {
        let switch = flags::parse_bool(&word);
        shards |= switch.unwrap_or(true);
        match (switch, word.as_str(), parse_strategy(&word)) {
            (Some(_), ..) | (_, "auto_wrap" | "offload", _) => {}
            (.., Some(named)) => ensure!(strategy.replace(named).is_none(), "--fsdp names two strategies"),
            _ => bail!(
                "--fsdp {word} is refused: it takes full_shard, shard_grad_op, no_shard, hybrid_shard or \
                 hybrid_shard_zero2, with auto_wrap and offload."
            ),
        }
    }
    Ok((shards, strategy))
}
