//! A rank's side of the rendezvous. Machines start in any order, so it retries until the timeout.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, bail};

use super::admission::Endpoint;
use super::handshake::{self, Transcript};
use super::secret::{self, SecretFile, SecretId};
use super::wire::{Connection, MAX_RANK_MESSAGE, MAX_SERVER_MESSAGE, Message, frame, printable};
use super::{
    AdmissionConfig, MasterAddress, RETRY_INTERVAL, Secret, VERSION, WARN_AFTER, listen, server, torch_store,
};
use crate::Identity;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a network file system may take to show a new file.
const SECRET_TIMEOUT: Duration = Duration::from_secs(60);

/// The outcome of one connection to the server.
enum Outcome {
    Answer(Message),
    /// The secret that the server named cannot be read here, or not yet.
    NoSecret(SecretId, io::Error),
}

/// Returns once all ranks have been admitted.
pub(super) fn join(
    address: &MasterAddress,
    identity: &Identity,
    config: &AdmissionConfig,
) -> Result<Connection> {
    // If this fails here, it fails on rank 0 too, and this machine would wait for rank 0 in vain.
    std::fs::create_dir_all(&config.shared_dir).with_context(|| unwritable_folder(config))?;
    let own_server = (identity.rank == 0).then(|| start_server(address, config)).transpose()?;
    let hello = frame(&Message::Hello {
        version: VERSION.into(),
        world_size: config.world_size,
        rank: identity.rank,
        fingerprints: config.fingerprints.clone(),
    });
    let (start, mut warned) = (Instant::now(), identity.local_rank > 0);
    let secret_timeout = SECRET_TIMEOUT.min(config.timeout / 2);
    let mut awaited: Option<(SecretId, Instant)> = None;
    loop {
        let stream = own_server.map_or_else(|| connect_to_server(address), TcpStream::connect);
        let error = match stream.and_then(|stream| authenticate(stream, &hello, address, config)) {
            Ok((connection, Outcome::Answer(Message::Welcome))) => return Ok(connection),
            Ok((_, Outcome::Answer(answer))) => return Err(rejection(answer, address)),
            Ok((connection, Outcome::NoSecret(id, error))) => {
                // A server that has restarted has a new file, which gets its own time to show.
                awaited.take_if(|(earlier, _)| *earlier != id);
                let (_, since) = awaited.get_or_insert((id, Instant::now()));
                if since.elapsed() >= secret_timeout || start.elapsed() >= config.timeout {
                    _ = connection.send(&frame(&Message::NoSecret));
                    return Err(unshared_folder(&error, address, config));
                }
                io::Error::other(format!(
                    "its secret cannot be read in {}: {error}",
                    config.shared_dir.display()
                ))
            }
            Err(error) => error,
        };
        if error.kind() == ErrorKind::InvalidData {
            bail!("another program listens at {address}: {error}. Choose another --main_process_port");
        }
        if start.elapsed() >= config.timeout {
            bail!(
                "cannot reach rank 0 at {address} within {:?} (--ddp_timeout): {error}. Check that it was \
                 started, that it listens on this address, and the firewall",
                config.timeout
            );
        }
        if start.elapsed() > WARN_AFTER && !std::mem::replace(&mut warned, true) {
            (config.warn)(&format!("still trying to reach rank 0 at {address}: {error}"));
        }
        thread::sleep(RETRY_INTERVAL);
    }
}

fn rejection(answer: Message, address: &MasterAddress) -> Error {
    match answer {
        Message::Refused(reason) => {
            anyhow!("the job at {address} refused this machine: {}", printable(&reason))
        }
        Message::Ended(failure) => anyhow!(printable(&failure.text)),
        _ => anyhow!("the job at {address} sent an unexpected message"),
    }
}

fn unwritable_folder(config: &AdmissionConfig) -> String {
    format!("cannot write to {}; choose another --output_dir", config.shared_dir.display())
}

fn unshared_folder(error: &io::Error, address: &MasterAddress, config: &AdmissionConfig) -> Error {
    anyhow!(
        "--output_dir {} is not shared: this machine cannot open for writing a file that the job at {address} made \
         there: {error}. Every rank writes its own part of the model, so choose a folder that all machines mount, and \
         run them as one user. If another job has that port, choose another --main_process_port",
        config.shared_dir.display()
    )
}

/// Returns where rank 0 itself reaches the server.
fn start_server(address: &MasterAddress, config: &AdmissionConfig) -> Result<SocketAddr> {
    let listeners = listen::open(address, config)?;
    let place = listeners[0].local_addr()?;
    let folder = config.shared_dir.display();
    let secret_file = SecretFile::create(&config.shared_dir).with_context(|| unwritable_folder(config))?;
    if !secret_file.is_private() {
        (config.warn)(&format!(
            "the file system of {folder} keeps no file private, so whoever can read that folder can join this job"
        ));
    }
    if let Some(key) = &address.store_key {
        let store = connect(&address.host, address.port);
        store.and_then(|store| torch_store::publish_port(store, key, place.port())).with_context(|| {
            format!("cannot use torchrun's store at {address}; give a free --main_process_port")
        })?;
    }
    let published_port = address.store_key.is_some().then_some(place.port());
    let (endpoint, config) = (Endpoint { listeners, secret_file, published_port }, config.clone());
    thread::Builder::new().name("rendezvous".into()).spawn(move || server::serve(endpoint, &config))?;
    Ok(place)
}

fn connect_to_server(address: &MasterAddress) -> io::Result<TcpStream> {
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
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&place, CONNECT_TIMEOUT));
    }
    let stream = outcome?;
    // A connection to a closed port of the same machine may be given that very port, and connect to itself.
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(ErrorKind::ConnectionRefused.into());
    }
    stream.set_read_timeout(Some(CONNECT_TIMEOUT))?;
    Ok(stream)
}

/// `hello` is sent only to a server that has proved the secret.
fn authenticate(
    stream: TcpStream,
    hello: &[u8],
    address: &MasterAddress,
    config: &AdmissionConfig,
) -> io::Result<(Connection, Outcome)> {
    let invalid = |text| io::Error::new(ErrorKind::InvalidData, text);
    let published_port = address.store_key.is_some().then_some(stream.peer_addr()?.port());
    let mut connection = Connection::new(stream, MAX_RANK_MESSAGE, config.keepalive_timeout())?;
    let rank_nonce = secret::random();
    connection.send(&frame(&Message::ClientNonce(rank_nonce)))?;
    let challenge =
        receive(&mut connection, config.keepalive_timeout()).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => {
                io::Error::other("it hung up at once, as an older version of shardtune does")
            }
            _ => error,
        })?;
    let Message::Challenge { secret: id, nonce: server_nonce, proof } = challenge else {
        return Err(invalid("it does not ask for the job's secret"));
    };
    let secret = match Secret::read(&config.shared_dir, id) {
        Ok(secret) => secret,
        Err(error) => return Ok((connection, Outcome::NoSecret(id, error))),
    };
    let transcript = Transcript { rank_nonce, server_nonce, published_port };
    let own_proof = handshake::respond(&secret, &transcript, &proof)
        .ok_or_else(|| invalid("it cannot prove the job's secret"))?;
    connection.send(&[&frame(&Message::Proof(own_proof)), hello].concat())?;
    connection.limit = MAX_SERVER_MESSAGE;
    // The server's timeout began earlier, so it has answered by then.
    let answer = receive(&mut connection, config.timeout + CONNECT_TIMEOUT)?;
    Ok((connection, Outcome::Answer(answer)))
}

fn receive(connection: &mut Connection, timeout: Duration) -> io::Result<Message> {
    let deadline = Instant::now() + timeout;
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
