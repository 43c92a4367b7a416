//! The launcher and a rank communicate through a `memfd`, which is the rank's standard input.
//!
//! A write to it never blocks, and its contents outlive a rank that is killed. It has three parts: the rank's phase
//! and its error message, each ended by a zero byte, and then the rank's arguments as JSON.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use config::values::FlagValues;
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

const PHASE: Range<usize> = 0..128;
const ERROR: Range<usize> = PHASE.end..16 << 10;
const ARGS_OFFSET: u64 = ERROR.end as u64;

#[derive(Serialize, Deserialize)]
pub(super) struct RankArgs<V = FlagValues> {
    pub(super) launcher_pid: u32,
    /// Whether this job has trained into the output folder before.
    pub(super) is_restart: bool,
    pub(super) values: V,
}

pub(super) struct ControlFile(File);

impl ControlFile {
    pub(super) fn new(args: &RankArgs<&FlagValues>) -> Result<Self> {
        let file = File::from(memfd_create("shardtune-control", MemfdFlags::CLOEXEC)?);
        file.write_all_at(&serde_json::to_vec(args)?, ARGS_OFFSET)?;
        Ok(Self(file))
    }

    pub(super) fn as_stdin(&self) -> io::Result<File> {
        self.0.try_clone()
    }

    /// A rank calls this. It fails on any other file, which is therefore never written to.
    pub(super) fn from_stdin() -> Result<(Self, RankArgs)> {
        let read = || -> Result<_> {
            let mut file = File::from(io::stdin().as_fd().try_clone_to_owned()?);
            file.seek(SeekFrom::Start(ARGS_OFFSET))?;
            let args = serde_json::from_reader(io::BufReader::new(&file))?;
            Ok((Self(file), args))
        };
        read().context("this command is only for shardtune's launcher")
    }

    /// Returns what the rank is doing, such as its step. It is empty until the rank trains.
    pub(super) fn phase(&self) -> String {
        self.read(PHASE)
    }

    pub(super) fn set_phase(&self, text: &str) {
        self.write(PHASE, text);
    }

    pub(super) fn error(&self) -> String {
        self.read(ERROR)
    }

    pub(super) fn set_error(&self, text: &str) {
        self.write(ERROR, text);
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
