//! The secret that admits a rank, and the file in the shared folder through which the job's machines get it.
//!
//! Each rendezvous draws a new secret, and names the file by a digest of it. So a file that is stale, half written,
//! another job's or the user's is never taken for it, and no file is ever replaced.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use ring::rand::{SecureRandom, SystemRandom};
use ring::{digest, hmac};
use rustix::fs::{FlockOperation, OFlags, flock};

const PREFIX: &str = ".rendezvous-";
const LENGTH: usize = 32;
const GROUP_AND_OTHERS: u32 = 0o077;

/// The start of a secret's SHA-256, which anyone may know.
pub(super) type SecretId = [u8; 16];

/// It has neither `Debug` nor `Serialize`, so that it cannot reach a log or a message.
#[derive(Clone)]
pub struct Secret([u8; LENGTH]);

impl Secret {
    pub fn random() -> Self {
        Self(random())
    }

    /// It opens the file for writing too, as a rank must be able to do with the model's files.
    pub(super) fn read(folder: &Path, id: SecretId) -> io::Result<Self> {
        // Opening the folder makes NFS forget that it found no such file.
        _ = fs::read_dir(folder);
        let (file, secret) = open(&folder.join(file_name(id)))?;
        if !is_own(&file.metadata()?, folder)? {
            return Err(io::Error::other("it is not this user's private file"));
        }
        Ok(secret)
    }

    pub(super) fn id(&self) -> SecretId {
        let digest = digest::digest(&digest::SHA256, &self.0);
        std::array::from_fn(|index| digest.as_ref()[index])
    }

    pub(super) fn key(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, &self.0)
    }
}

/// A new secret in a folder. Dropping it removes the file.
pub(super) struct SecretFile {
    pub(super) secret: Secret,
    path: PathBuf,
    /// Its lock tells other jobs that the file is in use.
    file: File,
}

impl SecretFile {
    pub(super) fn create(folder: &Path) -> io::Result<Self> {
        let secret = Secret::random();
        let path = folder.join(file_name(secret.id()));
        let file = OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
        let mut created = Self { secret, path, file };
        // A file system without locks is no reason not to train.
        _ = flock(&created.file, FlockOperation::NonBlockingLockExclusive);
        created.file.write_all(&created.secret.0)?;
        created.file.sync_all()?;
        // On SMB, an exclusive lock would keep the other machines from reading.
        _ = flock(&created.file, FlockOperation::NonBlockingLockShared);
        Ok(created)
    }

    /// Mounts of buckets and of SMB shares may give every file one mode.
    pub(super) fn is_private(&self) -> bool {
        self.file.metadata().is_ok_and(|metadata| metadata.mode() & GROUP_AND_OTHERS == 0)
    }
}

impl Drop for SecretFile {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}

/// Removes the secrets of jobs that were killed while they waited for their machines.
pub fn remove_stale_secrets(folder: &Path) {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX)) {
        let path = entry.path();
        if let Ok((file, _)) = open(&path)
            && flock(&file, FlockOperation::NonBlockingLockExclusive).is_ok()
        {
            _ = fs::remove_file(path);
        }
    }
}

pub(super) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}

fn file_name(id: SecretId) -> String {
    format!("{PREFIX}{:032x}", u128::from_be_bytes(id))
}

/// Fails unless `path` is a plain file that holds the secret that its name stands for.
fn open(path: &Path) -> io::Result<(File, Secret)> {
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let mut file = OpenOptions::new().read(true).write(true).custom_flags(flags.bits() as i32).open(path)?;
    let mut secret = Secret([0; LENGTH]);
    let is_whole = file.metadata()?.is_file() && file.read_exact(&mut secret.0).is_ok();
    if !is_whole || !path.ends_with(file_name(secret.id())) {
        return Err(io::Error::other("it does not hold the secret"));
    }
    Ok((file, secret))
}

/// Another user who may write to the folder could leave a secret there, and pose as the server with it.
fn is_own(found: &Metadata, folder: &Path) -> io::Result<bool> {
    if found.uid() == rustix::process::geteuid().as_raw() && found.mode() & GROUP_AND_OTHERS == 0 {
        return Ok(true);
    }
    // A mount may change owners and modes, as NFS's root_squash does, so a new file shows what ours look like.
    let own = SecretFile::create(folder)?.file.metadata()?;
    Ok((found.uid(), found.mode()) == (own.uid(), own.mode()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    /// Leaves a secret as a job that was killed does.
    fn stale(folder: &Path) -> (SecretId, PathBuf) {
        let secret = Secret::random();
        let path = folder.join(file_name(secret.id()));
        fs::write(&path, secret.0).unwrap();
        fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
        (secret.id(), path)
    }

    #[test]
    fn only_a_whole_private_file_is_read() {
        let folder = tempfile::tempdir().unwrap();
        let is_read_after = |change: &dyn Fn(&Path) -> io::Result<()>| {
            let (id, path) = stale(folder.path());
            change(&path).unwrap();
            Secret::read(folder.path(), id).is_ok()
        };
        assert!(is_read_after(&|_| Ok(())));
        assert!(!is_read_after(&|path| fs::write(path, "")));
        assert!(!is_read_after(&|path| fs::write(path, [0; LENGTH])));
        assert!(!is_read_after(&|path| fs::set_permissions(path, PermissionsExt::from_mode(0o666))));
        let moved = folder.path().join("moved");
        assert!(!is_read_after(&|path| fs::rename(path, &moved).and_then(|()| symlink(&moved, path))));
        if rustix::process::geteuid().is_root() {
            assert!(!is_read_after(&|path| std::os::unix::fs::chown(path, Some(12345), None)));
        }
    }

    #[test]
    fn only_stale_secrets_are_removed() {
        let folder = tempfile::tempdir().unwrap();
        let (live, (_, stale)) = (SecretFile::create(folder.path()).unwrap(), stale(folder.path()));
        let users = folder.path().join(file_name([7; 16]));
        fs::write(&users, [b'x'; LENGTH]).unwrap();
        remove_stale_secrets(folder.path());
        assert!(live.path.exists() && users.exists() && !stale.exists());
    }
}
