//! Where the page goes, and what it may replace there.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::journal::JOURNAL_FILE;

pub(crate) const PAGE_FILE: &str = "report.html";
const TITLE: &str = "<title>shardtune report</title>";

/// Returns `output`, or else the default path. It fails if a file there must not be replaced.
pub(super) fn choose_path(output_dirs: &[PathBuf], output: Option<&Path>) -> Result<PathBuf> {
    if let Some(path) = output {
        let (name, target) = (path.display(), path.canonicalize().unwrap_or_else(|_| path.into()));
        let is_journal = path.ends_with(JOURNAL_FILE) || target.ends_with(JOURNAL_FILE);
        ensure!(!is_journal, "{name} is a journal: give --output another name");
        ensure!(path.exists() || !path.is_symlink(), "{name} is a broken link: give --output another name");
        // Nothing is lost in a pipe, or in an empty file such as `mktemp` makes.
        let has_content = path.metadata().is_ok_and(|file| file.is_file() && file.len() > 0);
        ensure!(
            !has_content || is_page(&target),
            "{name} is not a page that shardtune wrote: remove it, or give --output another name"
        );
        return Ok(path.into());
    }
    let path = output_dirs.first().context("give a run's --output_dir")?.join(PAGE_FILE);
    let name = path.display();
    // The folder is untrusted, so a link in it is not followed.
    ensure!(!path.is_symlink(), "{name} is a link; give --output");
    ensure!(!path.exists() || is_page(&path), "{name} is not a page that shardtune wrote; give --output");
    Ok(path)
}

/// Whether `path` is a page that shardtune wrote, and not a link to one.
///
/// The pages of all releases must be the same up to the end of the title.
pub(crate) fn is_page(path: &Path) -> bool {
    let head = include_str!("page.html").split_inclusive(TITLE).next().expect("the template is not empty");
    !path.is_symlink() && begins_with(path, head)
}

/// This opens only a regular file, because opening a pipe would wait for its writer.
fn begins_with(path: &Path, text: &str) -> bool {
    let mut head = vec![0; text.len()];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut head)).is_ok()
        && head == text.as_bytes()
}

/// Replaces the file atomically, so that a reader sees the whole old page or the whole new one.
pub(super) fn write(path: &Path, page: &str) -> io::Result<()> {
    let old = path.metadata().ok();
    // A rename would put a file in the place of a pipe or a device, such as /dev/stdout.
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return fs::write(path, page);
    }
    let target = if old.is_some() { path.canonicalize()? } else { std::path::absolute(path)? };
    let dir = target.parent().ok_or(io::ErrorKind::IsADirectory)?;
    let mut file = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(dir)?;
    if let Some(old) = old {
        file.as_file().set_permissions(old.permissions())?;
    }
    file.write_all(page.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(target)?;
    Ok(())
}
