//! A minimal client of PyTorch's `TCPStore`, enough to pass one port number through it.
//!
//! Numbers are little-endian, and a string is a `u64` length and its bytes.

use std::io::{self, Read, Write};
use std::net::TcpStream;

const VALIDATE: [u8; 5] = [0, 0xCE, 0xF7, 0x85, 0x3C];
const SET: u8 = 1;
const GET: u8 = 3;
const WAIT: u8 = 6;

fn string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_le_bytes(), bytes].concat()
}

/// Reads the key back, since the store does not answer a `SET`.
pub(super) fn publish_port(mut store: TcpStream, key: &str, port: u16) -> io::Result<u16> {
    store.write_all(
        &[&VALIDATE[..], &[SET], &string(key.as_bytes()), &string(&port.to_le_bytes())].concat(),
    )?;
    wait_and_get(store, key)
}

/// Waits for the key for as long as the stream's read timeout allows.
pub(super) fn read_port(mut store: TcpStream, key: &str) -> io::Result<u16> {
    store.write_all(&VALIDATE)?;
    wait_and_get(store, key)
}

fn wait_and_get(mut store: TcpStream, key: &str) -> io::Result<u16> {
    let key = string(key.as_bytes());
    store.write_all(&[&[WAIT][..], &1u64.to_le_bytes(), &key].concat())?;
    store.read_exact(&mut [0])?;
    store.write_all(&[&[GET][..], &key].concat())?;
    let mut answer = [0; 10];
    store.read_exact(&mut answer)?;
    match answer {
        [2, 0, 0, 0, 0, 0, 0, 0, low, high] => Ok(u16::from_le_bytes([low, high])),
        _ => Err(io::Error::new(io::ErrorKind::InvalidData, "it does not answer as torchrun's store does")),
    }
}
