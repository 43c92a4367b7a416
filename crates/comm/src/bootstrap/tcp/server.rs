//! The rendezvous server, a thread of rank 0. It admits the ranks, relays their gathers, and tells all of the first
//! failure.
//!
//! It waits only in `poll`, so no slow or faulty client holds up another.

use std::io;

use serde_json::Value;

use super::admission::{Admission, Endpoint};
use super::poll::{Client, readable, watch};
use super::wire::{Message, frame, printable};
use super::{AdmissionConfig, RemoteFailure};

pub(super) fn serve(endpoint: Endpoint, config: &AdmissionConfig) {
    let mut admission = Admission::new(config);
    let admitted = admission.admit_all(endpoint);
    let mut members: Vec<_> = admission.into_members().collect();
    let ending = match admitted {
        Ok(()) => relay(&mut members).err(),
        Err(error) => Some(RemoteFailure { rank: None, is_rank_lost: false, text: format!("{error:#}") }),
    };
    // The failed rank is told after all others but rank 0. It then ends, and its launcher may end rank 0 and this thread.
    if let Some(RemoteFailure { rank: Some(failed_rank @ 1..), .. }) = ending {
        members.swap(1, failed_rank);
    }
    broadcast(&members, &ending.map_or(Message::Done, Message::Ended));
}

/// Rank 0 is told last, because it may exit at once. A failed write shows again when that connection is read.
fn broadcast(members: &[Client], message: &Message) {
    let frame = frame(message);
    members.iter().rev().for_each(|member| _ = member.connection.send(&frame));
}

/// Returns when all ranks are done.
fn relay(members: &mut [Client]) -> Result<(), RemoteFailure> {
    broadcast(members, &Message::Welcome);
    let mut gathered: Vec<Option<Value>> = vec![None; members.len()];
    let mut done = vec![false; members.len()];
    while done.contains(&false) {
        let ready = readable(members.iter().map(watch), None)
            .map_err(|error| RemoteFailure::loss(0, "this machine", &error))?;
        for (rank, Client { connection, host }) in
            members.iter_mut().enumerate().filter(|(rank, _)| ready[*rank])
        {
            let lost = |error| RemoteFailure::loss(rank, &host.to_string(), &error);
            connection.fill().map_err(lost)?;
            while let Some(message) = connection.take().map_err(lost)? {
                match message {
                    Message::Gather(value) if gathered[rank].is_none() => gathered[rank] = Some(value),
                    Message::Done => done[rank] = true,
                    Message::Failed(cause) => {
                        let place = if rank == 0 { String::new() } else { format!(", on {host},") };
                        let text = format!("rank {rank}{place} failed: {}", printable(&cause));
                        return Err(RemoteFailure { rank: Some(rank), is_rank_lost: false, text });
                    }
                    _ => return Err(lost(io::Error::other("it sent an unexpected message"))),
                }
            }
        }
        if gathered.iter().all(Option::is_some) {
            broadcast(members, &Message::Gathered(gathered.iter_mut().filter_map(Option::take).collect()));
        }
    }
    Ok(())
}
