//! What the launcher and a rank tell each other: a file in memory, which is the rank's standard input.
//!
//! Writing to it never waits, and what is on it outlives a rank that is killed. It has three parts: the rank's
//! whereabouts and its last words, each ended by a zero byte, and then the launcher's orders.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use config::values::FlagValues;

const WHEREABOUTS: Range<usize> = 0..128;
const LAST_WORDS: Range<usize> = WHEREABOUTS.end..16 << 10;
const ORDERS: u64 = LAST_WORDS.end as u64;

#[derive(Serialize, Deserialize)]
pub(crate) struct Orders<S = FlagValues> {
    /// Its process id.
    pub(crate) launcher: u32,
    /// Whether this job has trained into the output folder before.
    pub(crate) restart: bool,
    pub(crate) values: S,
}

pub(crate) struct Slate(File);

impl Slate {
    pub(crate) fn new(orders: &Orders<&FlagValues>) -> Result<Self> {
        let file = File::from(memfd_create("shardtune-slate", MemfdFlags::CLOEXEC)?);
        file.write_all_at(&serde_json::to_vec(orders)?, ORDERS)?;
        Ok(Self(file))
    }

    pub(crate) fn as_stdin(&self) -> io::Result<File> {
        self.0.try_clone()
    }

    /// In a rank. Nothing is written to a file that holds no orders.
    pub(crate) fn from_stdin() -> Result<(Self, Orders)> {
        let read = || -> Result<_> {
            let mut file = File::from(io::stdin().as_fd().try_clone_to_owned()?);
            file.seek(SeekFrom::Start(ORDERS))?;
            let orders = serde_json::from_reader(io::BufReader::new(&file))?;
            Ok((Self(file), orders))
        };
        read().context("this command is only for shardtune's launcher")
    }

    /// Empty until the rank trains.
    pub(crate) fn whereabouts(&self) -> String {
        self.read(WHEREABOUTS)
    }

    pub(crate) fn set_whereabouts(&self, text: &str) {
        self.write(WHEREABOUTS, text);
    }

    pub(crate) fn last_words(&self) -> String {
        self.read(LAST_WORDS)
    }

    pub(crate) fn set_last_words(&self, text: &str) {
        self.write(LAST_WORDS, text);
    }

    fn read(&self, part: Range<usize>) -> String {
        let mut bytes = vec![0; part.len()];
        let _ = self.0.read_exact_at(&mut bytes, part.start as u64);
        String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
    }

    fn write(&self, part: Range<usize>, text: &str) {
        let text = format!("{}\0", &text[..text.floor_char_boundary(part.len() - 1)]);
        let _ = self.0.write_all_at(text.as_bytes(), part.start as u64);
    }
}
