//! Makes what happened on one rank known to all. Ranks may be on different machines, so only collectives serve.

use std::fmt;

use anyhow::{Result, anyhow};
use comm::{Collectives, PeerLost};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Returns `value` as rank `from` has it.
pub(crate) fn broadcast<T: Serialize + DeserializeOwned>(
    world: &dyn Collectives,
    from: usize,
    value: &T,
) -> Result<T> {
    let sent = if world.rank() == from { serde_json::to_vec(value)? } else { Vec::new() };
    Ok(serde_json::from_slice(&world.all_gather_bytes(&sent)?[from])?)
}

/// Gives every rank the cause of the first rank that failed, or else its own value. The outer error is the
/// transport's.
pub(crate) fn share_failure<T>(world: &dyn Collectives, outcome: Result<T>) -> Result<Result<T>> {
    let failures = world.all_gather_u64(&[outcome.is_err().into()])?;
    let Some(failed) = failures.iter().position(|failure| failure[0] != 0) else { return Ok(outcome) };
    let cause = outcome.err().map(|error| format!("{error:#}")).unwrap_or_default();
    Ok(Err(anyhow!(broadcast(world, failed, &cause)?)))
}

/// A failure that all ranks know of. They are still in step, and so can go on together.
#[derive(Debug)]
pub(crate) struct SharedFailure(String);

impl fmt::Display for SharedFailure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Fails on every rank, with a [`SharedFailure`], if it failed on any. The others defer to rank 0, so that the cause
/// is printed once.
pub(crate) fn agree<T>(world: &dyn Collectives, outcome: Result<T>) -> Result<T> {
    share_failure(world, outcome)?.map_err(|cause| {
        let failure = SharedFailure(format!("{cause:#}"));
        if world.rank() == 0 {
            anyhow!(failure)
        } else {
            anyhow!(PeerLost { local_rank: 0 }).context(failure)
        }
    })
}

/// Rank 0 does `work` while the others wait, and all fail if it does.
pub(crate) fn on_rank0<T: Default>(world: &dyn Collectives, work: impl FnOnce() -> Result<T>) -> Result<T> {
    agree(world, if world.rank() == 0 { work() } else { Ok(T::default()) })
}

/// Returns the CRC-32 of each file, from every rank's partial one.
pub(crate) fn combine_checksums(world: &dyn Collectives, shares: &[u32]) -> Result<Vec<u32>> {
    let by_rank = world.all_gather_u64(&shares.iter().map(|&share| share.into()).collect::<Vec<_>>())?;
    Ok((0..shares.len())
        .map(|file| by_rank.iter().fold(0, |sum, shares| sum ^ shares[file] as u32))
        .collect())
}
