//! The server's clients, and the wait for whichever has sent something.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

use super::wire::Connection;

pub(super) struct Client {
    pub(super) connection: Connection,
    pub(super) host: IpAddr,
}

/// Waits until a socket is ready or `timeout` ends, and returns whether each is ready.
pub(super) fn readable<'a>(
    sockets: impl Iterator<Item = PollFd<'a>>,
    timeout: Option<Duration>,
) -> io::Result<Vec<bool>> {
    let mut sockets: Vec<_> = sockets.collect();
    let timeout = timeout.map(Timespec::try_from).transpose().map_err(io::Error::other)?;
    retry_on_intr(|| poll(&mut sockets, timeout.as_ref()))?;
    Ok(sockets.iter().map(|socket| !socket.revents().is_empty()).collect())
}

pub(super) fn watch(client: &Client) -> PollFd<'_> {
    PollFd::new(&client.connection.stream, PollFlags::IN)
}
