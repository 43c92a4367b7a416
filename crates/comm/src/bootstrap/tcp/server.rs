//! The thread of rank 0 that admits the ranks, relays what they share, and tells all of the first fault.
//!
//! It waits only in `poll`, so no caller, however slow or strange, holds up another.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use serde_json::Value;

use super::admission::{Admission, Entrance};
use super::wire::{Connection, Message, frame, printable};
use super::{RemoteFailure, Terms};

pub(super) struct Caller {
    pub(super) connection: Connection,
    pub(super) host: IpAddr,
}

pub(super) fn preside(entrance: Entrance, terms: &Terms) {
    let mut admission = Admission::new(terms);
    let admitted = admission.admit_all(entrance);
    let mut members: Vec<_> = admission.into_members().collect();
    let ending = match admitted {
        Ok(()) => relay(&mut members).err(),
        Err(error) => Some(RemoteFailure { rank: None, is_rank_lost: false, text: format!("{error:#}") }),
    };
    // The culprit hears last but one: it then ends, and its launcher may end rank 0 and this thread with it.
    if let Some(RemoteFailure { rank: Some(culprit @ 1..), .. }) = ending {
        members.swap(1, culprit);
    }
    announce(&members, &ending.map_or(Message::Done, Message::Ended));
}

/// Rank 0 hears last, for it may exit at once. A failed write shows again when that connection is read.
fn announce(members: &[Caller], message: &Message) {
    let frame = frame(message);
    members.iter().rev().for_each(|member| _ = member.connection.send(&frame));
}

pub(super) fn readable<'a>(
    sockets: impl Iterator<Item = PollFd<'a>>,
    patience: Option<Duration>,
) -> io::Result<Vec<bool>> {
    let mut sockets: Vec<_> = sockets.collect();
    let patience = patience.map(Timespec::try_from).transpose().map_err(io::Error::other)?;
    retry_on_intr(|| poll(&mut sockets, patience.as_ref()))?;
    Ok(sockets.iter().map(|socket| !socket.revents().is_empty()).collect())
}

pub(super) fn watch(caller: &Caller) -> PollFd<'_> {
    PollFd::new(&caller.connection.stream, PollFlags::IN)
}

/// Returns when all ranks are done.
fn relay(members: &mut [Caller]) -> Result<(), RemoteFailure> {
    announce(members, &Message::Welcome);
    let mut shares: Vec<Option<Value>> = vec![None; members.len()];
    let mut done = vec![false; members.len()];
    while done.contains(&false) {
        let ready = readable(members.iter().map(watch), None)
            .map_err(|error| RemoteFailure::loss(0, "this machine", &error))?;
        for (rank, Caller { connection, host }) in
            members.iter_mut().enumerate().filter(|(rank, _)| ready[*rank])
        {
            let lost = |error| RemoteFailure::loss(rank, &host.to_string(), &error);
            connection.fill().map_err(lost)?;
            while let Some(message) = connection.take().map_err(lost)? {
                match message {
                    Message::Share(value) if shares[rank].is_none() => shares[rank] = Some(value),
                    Message::Done => done[rank] = true,
                    Message::Failed(cause) => {
                        let place = if rank == 0 { String::new() } else { format!(", on {host},") };
                        let text = format!("rank {rank}{place} failed: {}", printable(&cause));
                        return Err(RemoteFailure { rank: Some(rank), is_rank_lost: false, text });
                    }
                    _ => return Err(lost(io::Error::other("it spoke out of turn"))),
                }
            }
        }
        if shares.iter().all(Option::is_some) {
            announce(members, &Message::Shared(shares.iter_mut().filter_map(Option::take).collect()));
        }
    }
    Ok(())
}
