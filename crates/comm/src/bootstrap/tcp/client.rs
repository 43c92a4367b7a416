//! A rank's way to the rendezvous. Machines start in any order, so it tries until its patience ends.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, bail};

use super::admission::Entrance;
use super::handshake::{self, Transcript};
use super::secret::{self, SecretFile, SecretId};
use super::wire::{Connection, FROM_CHAIR, FROM_RANK, Message, frame, printable};
use super::{BETWEEN_TRIES, MasterAddress, REMINDER, Secret, Terms, VERSION, listen, server, torch_store};
use crate::Identity;

const ONE_TRY: Duration = Duration::from_secs(3);
/// How long a network file system may take to show a new file.
const FOLDER_PATIENCE: Duration = Duration::from_secs(60);

/// What came of one call to the chair.
enum Outcome {
    Answer(Message),
    /// The secret that the chair named cannot be read here, or not yet.
    NoSecret(SecretId, io::Error),
}

/// Returns once all ranks have been admitted.
pub(super) fn join(address: &MasterAddress, identity: &Identity, terms: &Terms) -> Result<Connection> {
    // Rank 0 would fail so too, and leave this machine waiting for it.
    (std::fs::create_dir_all(&terms.shared_dir)).with_context(|| {
        format!("cannot write to {}; choose another --output_dir", terms.shared_dir.display())
    })?;
    let own_chair = (identity.rank == 0).then(|| open_chair(address, terms)).transpose()?;
    let hello = frame(&Message::Hello {
        version: VERSION.into(),
        world_size: terms.world_size,
        rank: identity.rank,
        fingerprints: terms.fingerprints.clone(),
    });
    let (start, mut reminded) = (Instant::now(), identity.local_rank > 0);
    let folder_patience = FOLDER_PATIENCE.min(terms.patience / 2);
    let mut awaited: Option<(SecretId, Instant)> = None;
    loop {
        let stream = own_chair.map_or_else(|| call_chair(address), TcpStream::connect);
        let error = match stream.and_then(|stream| greet(stream, &hello, address, terms)) {
            Ok((connection, Outcome::Answer(Message::Welcome))) => return Ok(connection),
            Ok((_, Outcome::Answer(answer))) => return Err(rejection(answer, address)),
            Ok((connection, Outcome::NoSecret(id, error))) => {
                // A chair that has restarted has a new file, which gets its own time to show.
                awaited.take_if(|(earlier, _)| *earlier != id);
                let (_, since) = awaited.get_or_insert((id, Instant::now()));
                if since.elapsed() >= folder_patience || start.elapsed() >= terms.patience {
                    _ = connection.send(&frame(&Message::NoSecret));
                    return Err(unshared_folder(&error, address, terms));
                }
                io::Error::other(format!(
                    "its secret cannot be read in {}: {error}",
                    terms.shared_dir.display()
                ))
            }
            Err(error) => error,
        };
        if error.kind() == ErrorKind::InvalidData {
            bail!("another program listens at {address}: {error}. Choose another --main_process_port");
        }
        if start.elapsed() >= terms.patience {
            bail!(
                "cannot reach rank 0 at {address} within {:?} (--ddp_timeout): {error}. Check that it was \
                 started, that it listens on this address, and the firewall",
                terms.patience
            );
        }
        if start.elapsed() > REMINDER && !std::mem::replace(&mut reminded, true) {
            (terms.warn)(&format!("still trying to reach rank 0 at {address}: {error}"));
        }
        thread::sleep(BETWEEN_TRIES);
    }
}

fn rejection(answer: Message, address: &MasterAddress) -> Error {
    match answer {
        Message::Refused(reason) => {
            anyhow!("the job at {address} turned this machine away: {}", printable(&reason))
        }
        Message::Ended(failure) => anyhow!(printable(&failure.text)),
        _ => anyhow!("the job at {address} spoke out of turn"),
    }
}

fn unshared_folder(error: &io::Error, address: &MasterAddress, terms: &Terms) -> Error {
    anyhow!(
        "--output_dir {} is not shared: this machine cannot open for writing a file that the job at {address} made \
         there: {error}. Every rank writes its own part of the model, so choose a folder that all machines mount, and \
         run them as one user. If another job has that port, choose another --main_process_port",
        terms.shared_dir.display()
    )
}

/// Returns where rank 0 itself reaches the chair.
fn open_chair(address: &MasterAddress, terms: &Terms) -> Result<SocketAddr> {
    let listeners = listen::open(address, terms)?;
    let place = listeners[0].local_addr()?;
    let folder = terms.shared_dir.display();
    let secret_file = SecretFile::create(&terms.shared_dir)
        .with_context(|| format!("cannot write to {folder}; choose another --output_dir"))?;
    if !secret_file.is_private() {
        (terms.warn)(&format!(
            "the file system of {folder} keeps no file private, so whoever can read that folder can join this job"
        ));
    }
    if let Some(key) = &address.store_key {
        (connect(&address.host, address.port)
            .and_then(|stream| torch_store::publish_port(stream, key, place.port())))
        .with_context(|| {
            format!("cannot use torchrun's store at {address}; give a free --main_process_port")
        })?;
    }
    let published_port = address.store_key.is_some().then_some(place.port());
    let (entrance, terms) = (Entrance { listeners, secret_file, published_port }, terms.clone());
    thread::Builder::new().name("rendezvous".into()).spawn(move || server::preside(entrance, &terms))?;
    Ok(place)
}

fn call_chair(address: &MasterAddress) -> io::Result<TcpStream> {
    let port = match &address.store_key {
        Some(key) => torch_store::read_port(connect(&address.host, address.port)?, key)?,
        None => address.port,
    };
    match address.listen_ip {
        Some(ip) => connect(&ip.to_string(), port),
        None => connect(&address.host, port),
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

/// `hello` is sent only to a chair that has proved the secret.
fn greet(
    stream: TcpStream,
    hello: &[u8],
    address: &MasterAddress,
    terms: &Terms,
) -> io::Result<(Connection, Outcome)> {
    let invalid = |text| io::Error::new(ErrorKind::InvalidData, text);
    let published_port = address.store_key.is_some().then_some(stream.peer_addr()?.port());
    let mut connection = Connection::new(stream, FROM_RANK, terms.silence())?;
    let rank_nonce = secret::random();
    connection.send(&frame(&Message::Knock(rank_nonce)))?;
    let challenge = receive(&mut connection, terms.silence()).map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => {
            io::Error::other("it hung up at once, as an older version of shardtune does")
        }
        _ => error,
    })?;
    let Message::Challenge { secret: id, nonce: chair_nonce, proof } = challenge else {
        return Err(invalid("it does not ask for the job's secret"));
    };
    let secret = match Secret::read(&terms.shared_dir, id) {
        Ok(secret) => secret,
        Err(error) => return Ok((connection, Outcome::NoSecret(id, error))),
    };
    let transcript = Transcript { rank_nonce, chair_nonce, published_port };
    let own_proof = handshake::respond(&secret, &transcript, &proof)
        .ok_or_else(|| invalid("it cannot prove the job's secret"))?;
    connection.send(&[&frame(&Message::Proof(own_proof)), hello].concat())?;
    connection.limit = FROM_CHAIR;
    // The chair's patience began earlier, so it has answered by then.
    let answer = receive(&mut connection, terms.patience + ONE_TRY)?;
    Ok((connection, Outcome::Answer(answer)))
}

fn receive(connection: &mut Connection, patience: Duration) -> io::Result<Message> {
    let deadline = Instant::now() + patience;
    loop {
        if let Some(answer) = connection.take()? {
            connection.stream.set_read_timeout(None)?;
            return Ok(answer);
        }
        let left = deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
        connection.stream.set_read_timeout(Some(left.ok_or(ErrorKind::TimedOut)?))?;
        match connection.fill() {
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
            _ => {}
        }
    }
}
