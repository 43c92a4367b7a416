//! The strategy that the flags of accelerate, the trainer and DeepSpeed name between them.

use crate::options::Strategy;
use anyhow::{Result, bail, ensure};

use crate::compat::deepspeed::Zero;
use crate::flags;
use crate::layering::Settings;

pub fn offload(settings: &Settings) -> Result<bool> {
    let words = settings.get::<Option<Vec<String>>>("fsdp")?.unwrap_or_default();
    let by_deepspeed = Zero::asked_for(settings)?.is_some_and(|zero| zero.offloads);
    Ok(by_deepspeed || settings.get("fsdp_offload_params")? || words.iter().any(|word| word == "offload"))
}

/// There are many ways to say how to shard. The latest layer wins, and within it the latest of `claims`.
pub fn strategy(settings: &Settings) -> Result<Strategy> {
    let word = |name| settings.get::<String>(name).map(|word| named_strategy(&word));
    let (trainer_shards, trainer_strategy) = fsdp_words(settings)?;
    let distributed: Option<String> = settings.get("distributed_type")?;
    let latest = |name, shards| Some((settings.layer(name)?, shards?));
    let shards = [
        latest(
            "distributed_type",
            distributed.filter(|kind| kind != "NO").map(|kind| !kind.starts_with("MULTI")),
        ),
        latest("multi_gpu", settings.get::<bool>("multi_gpu")?.then_some(false)),
        latest("use_deepspeed", settings.get::<bool>("use_deepspeed")?.then_some(true)),
        latest("use_fsdp", settings.get("use_fsdp")?),
        latest("fsdp", trainer_shards.then_some(true)),
    ];
    let replicates = shards.into_iter().flatten().max().filter(|&(_, shards)| !shards);

    let mut claims = vec![
        ("fsdp", trainer_strategy),
        ("fsdp_reshard_after_forward", word("fsdp_reshard_after_forward")?),
        ("fsdp_sharding_strategy", word("fsdp_sharding_strategy")?),
    ];
    if settings.get::<String>("fsdp_version")? == "2" {
        claims.swap(1, 2);
    }
    let claims = claims.into_iter().filter_map(|(name, strategy)| Some((settings.layer(name)?, strategy?)));
    let claims = claims.chain(Zero::asked_for(settings)?.map(|zero| (zero.layer, zero.strategy)));
    let claims = claims.chain(replicates.map(|(layer, _)| (layer, Strategy::NoShard)));
    Ok(claims.max_by_key(|claim| claim.0).map_or(Strategy::FullShard, |claim| claim.1))
}

fn named_strategy(word: &str) -> Option<Strategy> {
    match word.to_uppercase().as_str() {
        "FULL_SHARD" | "1" | "TRUE" => Some(Strategy::FullShard),
        "SHARD_GRAD_OP" | "2" | "FALSE" => Some(Strategy::ShardGradOp),
        "NO_SHARD" | "3" => Some(Strategy::NoShard),
        "HYBRID_SHARD" | "4" => Some(Strategy::HybridShard),
        "HYBRID_SHARD_ZERO2" | "5" => Some(Strategy::HybridShardZero2),
        _ => None,
    }
}

/// Whether `--fsdp` turns sharding on, and the strategy that it names.
fn fsdp_words(settings: &Settings) -> Result<(bool, Option<Strategy>)> {
    let (mut shards, mut strategy) = (false, None);
    for word in settings.get::<Option<Vec<String>>>("fsdp")?.unwrap_or_default() {
        let switch = flags::boolean(&word);
        shards |= switch.unwrap_or(true);
        match (switch, word.as_str(), named_strategy(&word)) {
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
