//! A rank's way to the rendezvous. Machines start in any order, so it tries until its patience ends.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::wire::{Connection, FROM_CHAIR, Message, frame, printable};
use super::{Address, REMINDER, Terms, VERSION, chair, store};
use crate::Identity;

const ONE_TRY: Duration = Duration::from_secs(3);
const BETWEEN_TRIES: Duration = Duration::from_millis(200);

/// Returns once all ranks have been admitted.
pub(super) fn arrive(address: &Address, identity: &Identity, terms: &Terms) -> Result<Connection> {
    let own_chair = (identity.rank == 0).then(|| open_chair(address, terms)).transpose()?;
    let hello = frame(&Message::Hello {
        version: VERSION.into(),
        world_size: terms.world_size,
        rank: identity.rank,
        facts: terms.facts.clone(),
    });
    let (start, mut reminded) = (Instant::now(), identity.local_rank > 0);
    loop {
        let stream = own_chair.map_or_else(|| call_chair(address), TcpStream::connect);
        let error = match stream.and_then(|stream| greet(stream, &hello, terms)) {
            Ok((connection, Message::Welcome)) => return Ok(connection),
            Ok((_, Message::Refused(reason))) => {
                bail!("the job at {address} turned this machine away: {}", printable(&reason))
            }
            Ok((_, Message::Ended(fault))) => bail!(printable(&fault.text)),
            Ok(_) => bail!("the job at {address} spoke out of turn"),
            Err(error) => error,
        };
        if error.kind() == ErrorKind::InvalidData {
            bail!("another program listens at {address}: {error}. Choose another --main_process_port");
        }
        if start.elapsed() >= terms.patience {
            bail!(
                "cannot reach rank 0 at {address} within {:?} (--ddp_timeout): {error}. Check that it was \
                 started, its address, and the firewall",
                terms.patience
            );
        }
        if start.elapsed() > REMINDER && !std::mem::replace(&mut reminded, true) {
            (terms.warn)(&format!("still trying to reach rank 0 at {address}: {error}"));
        }
        thread::sleep(BETWEEN_TRIES);
    }
}

fn open_chair(address: &Address, terms: &Terms) -> Result<SocketAddr> {
    let listener = address.listen()?;
    let (place, terms) = (listener.local_addr()?, terms.clone());
    if let Some(key) = &address.store_key {
        (connect(&address.host, address.port)
            .and_then(|stream| store::publish_port(stream, key, place.port())))
        .with_context(|| {
            format!("cannot use torchrun's store at {address}; give a free --main_process_port")
        })?;
    }
    thread::Builder::new().name("rendezvous".into()).spawn(move || chair::preside(listener, &terms))?;
    Ok(place)
}

fn call_chair(address: &Address) -> io::Result<TcpStream> {
    let stream = connect(&address.host, address.port)?;
    match &address.store_key {
        Some(key) => connect(&address.host, store::read_port(stream, key)?),
        None => Ok(stream),
    }
}

/// The name is looked up each time: a scheduler may register it only once rank 0 runs.
fn connect(host: &str, port: u16) -> io::Result<TcpStream> {
    let mut outcome = Err(ErrorKind::AddrNotAvailable.into());
    for place in (host, port).to_socket_addrs()? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&place, ONE_TRY));
    }
    let stream = outcome?;
    // A call to a closed port of the same machine may be given that very port, and answer itself.
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(ErrorKind::ConnectionRefused.into());
    }
    stream.set_read_timeout(Some(ONE_TRY))?;
    Ok(stream)
}

fn greet(stream: TcpStream, hello: &[u8], terms: &Terms) -> io::Result<(Connection, Message)> {
    // The chair's patience began earlier, so a real one has answered by then.
    let deadline = Instant::now() + terms.patience + ONE_TRY;
    let mut connection = Connection::new(stream, FROM_CHAIR, terms.silence())?;
    connection.send(hello)?;
    loop {
        if let Some(answer) = connection.take()? {
            connection.stream.set_read_timeout(None)?;
            return Ok((connection, answer));
        }
        let left = deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
        connection.stream.set_read_timeout(Some(left.ok_or(ErrorKind::TimedOut)?))?;
        match connection.fill() {
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
            _ => {}
        }
    }
}
