//! The rendezvous's messages and their framing: [`MAGIC`], a little-endian `u32` length, and JSON.
//!
//! Anyone on the network can send these bytes. [`parse`] is a pure function of them, and a connection's buffer
//! grows only as they arrive.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::net::sockopt;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::secret::SecretId;
use super::{Fingerprint, RemoteFailure};

const MAGIC: &[u8; 8] = b"shardtun";
const HEADER: usize = MAGIC.len() + size_of::<u32>();
/// The longest message of one rank.
pub(super) const MAX_RANK_MESSAGE: usize = 256 << 10;
/// The longest message of the server, which relays those of all ranks.
pub(super) const MAX_SERVER_MESSAGE: usize = 256 << 20;
const MAX_TEXT_CHARS: usize = 4096;

pub(super) type Nonce = [u8; 16];
pub(super) type Proof = [u8; 32];

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// A rank's first message. From here to `Refused` the wire forms must not change, so that any two versions can tell
    /// that they differ.
    #[serde(rename = "Knock")]
    ClientNonce(Nonce),
    Challenge {
        secret: SecretId,
        nonce: Nonce,
        proof: Proof,
    },
    Proof(Proof),
    /// A rank sends this in place of a proof when it has given up waiting for the secret's file.
    NoSecret,
    Hello {
        version: String,
        world_size: usize,
        rank: usize,
        #[serde(rename = "facts")]
        fingerprints: Vec<Fingerprint>,
    },
    Refused(String),
    /// All ranks have arrived.
    Welcome,
    /// One rank's value for a gather.
    Gather(Value),
    /// Every rank's value, by rank.
    Gathered(Vec<Value>),
    /// Why the sender cannot go on.
    Failed(String),
    /// The job's first failure.
    Ended(RemoteFailure),
    /// A rank sends this when it needs the others no more, and the server when none does.
    Done,
}

/// Returns the first message in `bytes` and its length, or `None` if more must arrive. Bytes that cannot begin a
/// message of at most `limit` bytes are refused at once.
pub fn parse(bytes: &[u8], limit: usize) -> Result<Option<(Message, usize)>> {
    ensure!(bytes.iter().zip(MAGIC).all(|(got, want)| got == want), "it does not speak shardtune's protocol");
    let Some((&[.., a, b, c, d], rest)) = bytes.split_first_chunk::<HEADER>() else { return Ok(None) };
    let length = u32::from_le_bytes([a, b, c, d]) as usize;
    ensure!(length <= limit, "it announced a message of {length} bytes, and the limit is {limit}");
    let Some(body) = rest.get(..length) else { return Ok(None) };
    let message = serde_json::from_slice(body).map_err(|_| anyhow::anyhow!("it sent a damaged message"))?;
    Ok(Some((message, HEADER + length)))
}

pub(super) fn frame(message: &Message) -> Vec<u8> {
    let body = serde_json::to_vec(message).expect("a message is plain data");
    [&MAGIC[..], &(body.len() as u32).to_le_bytes(), &body].concat()
}

/// Makes text from another machine safe for this one's terminal.
pub(super) fn printable(text: &str) -> String {
    text.chars().take(MAX_TEXT_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

pub(super) struct Connection {
    pub(super) stream: TcpStream,
    unread: Vec<u8>,
    /// The longest message that is taken.
    pub(super) limit: usize,
}

impl Connection {
    /// Reading fails once the other machine has not answered for `keepalive_timeout`. The kernels exchange the probes,
    /// so a process that is merely busy is never taken for lost.
    pub(super) fn new(stream: TcpStream, limit: usize, keepalive_timeout: Duration) -> io::Result<Self> {
        let interval = (keepalive_timeout / 6).max(Duration::from_secs(1));
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, interval)?;
        sockopt::set_tcp_keepintvl(&stream, interval)?;
        sockopt::set_tcp_user_timeout(&stream, keepalive_timeout.as_millis() as u32)?;
        stream.set_write_timeout(Some(keepalive_timeout))?;
        stream.set_nodelay(true)?;
        Ok(Self { stream, unread: Vec::new(), limit })
    }

    pub(super) fn send(&self, frame: &[u8]) -> io::Result<()> {
        (&self.stream).write_all(frame)
    }

    /// Reads once, so it does not wait if the socket is readable.
    pub(super) fn fill(&mut self) -> io::Result<()> {
        let mut piece = [0; 16 << 10];
        match self.stream.read(&mut piece) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(count) => self.unread.extend(&piece[..count]),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Returns the next message, if it has been read whole.
    pub(super) fn take(&mut self) -> io::Result<Option<Message>> {
        let parsed =
            parse(&self.unread, self.limit).map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?;
        Ok(parsed.map(|(message, length)| {
            self.unread.drain(..length);
            message
        }))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn hello() -> Message {
        Message::Hello {
            version: "1".into(),
            world_size: 4,
            rank: 3,
            fingerprints: vec![Fingerprint::new("--seed", &7)],
        }
    }

    #[test]
    fn a_message_is_read_once_it_is_whole() {
        let bytes = [frame(&hello()), frame(&Message::Done)].concat();
        let length = frame(&hello()).len();
        assert!((0..length).all(|len| parse(&bytes[..len], MAX_RANK_MESSAGE).unwrap().is_none()));
        assert_eq!(parse(&bytes, MAX_RANK_MESSAGE).unwrap(), Some((hello(), length)));
    }

    #[test]
    fn what_cannot_become_a_message_is_refused_at_once() {
        let framed = |body: &[u8]| [&MAGIC[..], &(body.len() as u32).to_le_bytes(), body].concat();
        let deep = framed(format!("{{\"Gather\":{}", "[".repeat(100_000)).as_bytes());
        for bytes in [&b"G"[..], b"shardtun\xff\xff\xff\xff", &framed(b""), &framed(b"\"Hi\""), &deep] {
            assert!(parse(bytes, MAX_RANK_MESSAGE).is_err());
        }
    }

    #[test]
    fn foreign_text_cannot_steer_a_terminal() {
        assert_eq!(printable("a\x1b[2J\nb"), "a [2J b");
        assert_eq!(printable(&"é".repeat(5000)).chars().count(), MAX_TEXT_CHARS);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Default::default() })]

        #[test]
        fn damage_is_never_read_past(changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4)) {
            let mut bytes = frame(&hello());
            changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
            if let Ok(Some((_, length))) = parse(&bytes, MAX_RANK_MESSAGE) {
                prop_assert_eq!(length, bytes.len());
            }
        }
    }
}
