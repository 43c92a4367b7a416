//! Downloads one file, resumes it after an interruption, and verifies its hash.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};

use anyhow::{Result, bail};
use indicatif::{DecimalBytes, ProgressBar, ProgressFinish, ProgressStyle};
use reqwest::{Method, StatusCode, Url};

use super::client::Client;
use super::listing::Blob;
use super::retry::{Cause, Failure, Retries};
use super::{announce, hash};

const TRIES_WITH_WRONG_BYTES: u32 = 3;

pub(super) struct Download<'a> {
    pub client: &'a Client,
    pub name: &'a str,
    pub url: Url,
    pub blob: &'a Blob,
}

impl Download<'_> {
    /// Downloads what `part` lacks. It fails unless the result has the right hash.
    pub(super) fn complete(&self, part: &File) -> Result<()> {
        let progress = progress_bar("Downloading", self.name, self.blob.size.unwrap_or(0))?;
        for attempt in 1..=TRIES_WITH_WRONG_BYTES {
            self.transfer(part, &progress)?;
            let length = part.metadata()?.len();
            if self.blob.size.is_none_or(|size| size == length) && hash::matches(part, &self.blob.etag)? {
                return Ok(());
            }
            part.set_len(0)?;
            if attempt < TRIES_WITH_WRONG_BYTES {
                progress.suspend(|| {
                    announce(format!("Downloading {} again: it does not match its hash", self.name))
                });
            }
        }
        bail!(
            "{} sent bytes that do not match the hash {}, {TRIES_WITH_WRONG_BYTES} times, and none were kept: \
             check any mirror or proxy on the way",
            self.client.site(),
            self.blob.etag
        )
    }

    fn transfer(&self, part: &File, progress: &ProgressBar) -> Result<()> {
        let (mut furthest, mut retries) = (part.metadata()?.len(), Retries::default());
        while let Err(failure) = self.append_rest(part, progress) {
            let reached = part.metadata()?.len();
            // An attempt that made progress is retried at once.
            if reached > furthest && failure.cause != Cause::Permanent {
                (furthest, retries) = (reached, Retries::default());
            } else {
                progress.suspend(|| retries.wait_after(failure))?;
            }
        }
        Ok(())
    }

    fn append_rest(&self, mut part: &File, progress: &ProgressBar) -> Result<(), Failure> {
        let unwritable = |error: io::Error| Failure::permanent(format!("cannot write to the cache: {error}"));
        let (mut have, size) = (part.metadata().map_err(unwritable)?.len(), self.blob.size);
        if size.is_some_and(|size| have >= size) {
            return Ok(());
        }
        // Without the size, a range might begin past the end.
        let response = self.client.read(&Method::GET, &self.url, size.map_or(0, |_| have))?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            part.set_len(0).map_err(unwritable)?;
            have = 0;
        }
        let mut body = response.take(size.map_or(u64::MAX, |size| size - have));
        let mut piece = vec![0; 1 << 20];
        let broke_off = |error: io::Error| Failure::of_connection("the transfer broke off", &error);
        while let count @ 1.. = body.read(&mut piece).map_err(broke_off)? {
            part.write_all(&piece[..count]).map_err(unwritable)?;
            have += count as u64;
            progress.set_position(have);
        }
        match size {
            Some(size) if have < size => Err(Failure {
                cause: Cause::Interrupted,
                why: format!("the Hub sent {have} bytes of {size}"),
            }),
            _ => Ok(()),
        }
    }
}

/// Shows a progress bar on a terminal. Elsewhere it prints one line, and only for a large transfer.
pub(super) fn progress_bar(verb: &str, name: &str, size: u64) -> Result<ProgressBar> {
    if !io::stderr().is_terminal() && size >= 10_000_000 {
        announce(format!("{verb} {name} ({})", DecimalBytes(size)));
    }
    let style = "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec} {eta}";
    Ok(ProgressBar::new(size)
        .with_style(ProgressStyle::with_template(style)?)
        .with_message(name.to_owned())
        .with_finish(ProgressFinish::AndClear))
}
