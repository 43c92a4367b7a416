//! File helpers: bounded reads, atomic writes, free space, and checks that a path stays inside a folder.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;

/// The size limit for a config or a tokenizer file. The largest published tokenizers have about 35 MB.
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// Writes `path` under a temporary name and renames it, so that a reader or a crash never finds half of it.
pub fn write_atomically(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let write = || -> io::Result<()> {
        let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let mut file =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(dir)?;
        file.write_all(contents.as_ref())?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Bytes that this user can still write on the volume of `dir`, which need not exist yet.
pub fn free_space(dir: &Path) -> Result<u64> {
    let dir = std::path::absolute(dir)?;
    let existing = dir.ancestors().find(|dir| dir.exists()).unwrap_or(&dir);
    let volume = rustix::fs::statvfs(existing)
        .with_context(|| format!("cannot tell the free space of {}", dir.display()))?;
    Ok(volume.f_bavail.saturating_mul(volume.f_frsize))
}

/// Opens a file of a model, and refuses the stub that a clone without Git LFS leaves in its place.
pub(crate) fn open(path: &Path) -> Result<File> {
    const POINTER: &[u8] = b"version https://git-lfs";
    let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    let mut start = [0; POINTER.len()];
    if std::os::unix::fs::FileExt::read_exact_at(&file, &mut start, 0).is_ok() && start == POINTER {
        bail!(
            "{} is a Git LFS pointer, not the file itself: run `git lfs pull` in its folder",
            path.display()
        );
    }
    Ok(file)
}

/// Reads a whole config or tokenizer file, up to the size limit.
pub(crate) fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let (file, mut contents) = (open(path)?, Vec::new());
    let bytes = file.metadata()?.len();
    ensure!(bytes <= MAX_TEXT_BYTES, "{} is over the limit of {} MiB", path.display(), MAX_TEXT_BYTES >> 20);
    // A device file reports no length and may never end.
    let read = file.take(MAX_TEXT_BYTES).read_to_end(&mut contents);
    read.with_context(|| format!("cannot read {}", path.display()))?;
    Ok(contents)
}

/// Reads a text file, without any byte-order mark.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let text = String::from_utf8(read_bytes(path)?);
    let mut text = text.with_context(|| format!("cannot read {} as UTF-8", path.display()))?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).with_context(|| format!("{} is damaged", path.display()))
}

pub(crate) fn write_json(path: &Path, value: &impl serde::Serialize) -> Result<()> {
    write_atomically(path, serde_json::to_string_pretty(value)? + "\n")
}

pub(crate) fn create_dir(dir: &Path) -> Result<()> {
    fs::create_dir_all(dir).with_context(|| format!("cannot create the folder {}", dir.display()))
}

/// Whether `name`, joined to a folder, names something inside that folder.
pub fn stays_inside(name: impl AsRef<Path>) -> bool {
    let name = name.as_ref();
    !name.as_os_str().is_empty() && name.components().all(|part| matches!(part, Component::Normal(_)))
}

/// Resolves the links in `path`, and returns the target if it is outside `folder`. A Hub cache's blobs count as
/// inside, since its snapshots link to them.
pub fn leads_outside(path: &Path, folder: &Path) -> Result<Option<PathBuf>> {
    let real = |path: &Path| path.canonicalize().with_context(|| format!("cannot open {}", path.display()));
    let (target, folder) = (real(path)?, real(folder)?);
    Ok((!is_blob(&target) && !target.starts_with(folder)).then_some(target))
}

/// A Hub cache keeps blobs in `REPOSITORY/blobs/`, or in `blobs/XX/` for all repositories.
fn is_blob(path: &Path) -> bool {
    let Some(above) = path.ancestors().nth(2) else { return false };
    let name = above.file_name().unwrap_or_default().to_string_lossy();
    let is_repository = name.starts_with("models--") || name.starts_with("datasets--");
    is_repository && path.starts_with(above.join("blobs")) || above.join(".huggingface-shared-blobs").exists()
}
