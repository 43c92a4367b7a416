//! One version of an artifact, with the checksums of its files.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use md5::{Digest, Md5};

use super::readers::{ProgressReader, section};
use crate::sinks::context::SinkContext;

pub(super) const STORAGE_POLICY: &str = "wandb-storage-policy-v1";
pub(super) const MAX_NAME_CHARS: usize = 128;

/// Files from this size up are uploaded in parts.
const MULTIPART_THRESHOLD: u64 = if cfg!(test) { 3000 } else { 2 << 30 };
const MIN_PART_BYTES: u64 = if cfg!(test) { 1024 } else { 100 << 20 };
const MAX_PARTS: u64 = 10_000;

pub(super) struct Artifact {
    /// What messages call it.
    pub(super) label: String,
    /// W&B's artifact type.
    pub(super) kind: &'static str,
    /// The name that all of its versions share.
    pub(super) collection: String,
    pub(super) aliases: Vec<String>,
    /// A JSON object.
    pub(super) metadata: Option<String>,
    pub(super) history_step: Option<i64>,
    /// These two name the version and the collection before the server has given them ids.
    pub(super) client_id: String,
    pub(super) sequence_client_id: String,
    /// The files, sorted by name.
    pub(super) entries: Vec<ManifestEntry>,
}

impl Artifact {
    pub(super) fn digest(&self) -> String {
        let listing: String =
            self.entries.iter().map(|entry| format!("{}:{}\n", entry.name, entry.digest)).collect();
        hex(&Md5::digest(format!("wandb-artifact-manifest-v1\n{listing}")))
    }
}

pub(super) fn is_allowed_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_.-".contains(c)
}

type Checksum = [u8; 16];

pub(super) struct ManifestEntry {
    pub(super) name: String,
    pub(super) path: PathBuf,
    /// The file stays open, so that the upload matches the checksum even if the path is replaced.
    pub(super) file: File,
    pub(super) size: u64,
    /// The file's MD5, in base64.
    pub(super) digest: String,
    pub(super) part_size: u64,
    /// The MD5 of each part. It is empty unless the file is large.
    pub(super) parts: Vec<Checksum>,
}

impl ManifestEntry {
    /// Opens and checksums the file at `path`, which is `name` in the artifact that messages call `label`.
    pub(super) fn read(name: String, path: PathBuf, label: &str, ctx: &SinkContext) -> Result<Self> {
        let what = format!("checksumming {name} of {label}");
        let file = File::open(&path).with_context(|| what.clone())?;
        let size = file.metadata()?.len();
        let part_size =
            MIN_PART_BYTES.max(size.div_ceil(MAX_PARTS).next_multiple_of(MIN_PART_BYTES.min(4096)));
        let reader = ProgressReader::new(section(&file, 0, size), &what, ctx);
        let (whole, parts) = checksums(reader, size, part_size).context(what)?;
        Ok(Self { name, path, file, size, digest: BASE64_STANDARD.encode(whole), part_size, parts })
    }
}

/// Returns the MD5 of all `size` bytes and, if they will be uploaded in parts, that of each part.
fn checksums(mut reader: impl Read, size: u64, part_size: u64) -> io::Result<(Checksum, Vec<Checksum>)> {
    let (mut whole, mut parts) = (Md5::new(), Vec::new());
    let mut buffer = vec![0; 1 << 18];
    for _ in 0..size.div_ceil(part_size) {
        let mut part = (size >= MULTIPART_THRESHOLD).then(Md5::new);
        let mut bytes = reader.by_ref().take(part_size);
        while let count @ 1.. = bytes.read(&mut buffer)? {
            whole.update(&buffer[..count]);
            if let Some(part) = &mut part {
                part.update(&buffer[..count]);
            }
        }
        parts.extend(part.map(|md5| Checksum::from(md5.finalize())));
    }
    Ok((whole.finalize().into(), parts))
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
