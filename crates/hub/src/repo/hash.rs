//! The hashes by which the Hub names a file's bytes: SHA-256 for a large file, and git's SHA-1 for a small one.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use ring::digest::{Context, Digest, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

pub(super) fn is_hash(etag: &str) -> bool {
    [40, 64].contains(&etag.len()) && etag.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether `file` has the hash `etag`. An ETag that is not a hash, as from some mirrors, always matches.
pub(super) fn matches(file: &File, etag: &str) -> io::Result<bool> {
    let hashes_to_etag = |algorithm, prefix: &str| {
        let (mut hash, mut piece, mut at) = (Context::new(algorithm), vec![0; 1 << 20], 0);
        hash.update(prefix.as_bytes());
        while let count @ 1.. = file.read_at(&mut piece, at)? {
            hash.update(&piece[..count]);
            at += count as u64;
        }
        io::Result::Ok(hex(hash.finish()).eq_ignore_ascii_case(etag))
    };
    match etag.len() {
        _ if !is_hash(etag) => Ok(true),
        64 => hashes_to_etag(&SHA256, ""),
        // Git hashes a header before the bytes. A mirror's SHA-1 may be of the bytes alone.
        _ => Ok(hashes_to_etag(&SHA1_FOR_LEGACY_USE_ONLY, &format!("blob {}\0", file.metadata()?.len()))?
            || hashes_to_etag(&SHA1_FOR_LEGACY_USE_ONLY, "")?),
    }
}

pub(crate) fn hex(hash: Digest) -> String {
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn the_hashes_are_those_of_sha256sum_git_and_sha1sum() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(b"hello\n").unwrap();
        for hash in [
            "5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03",
            "ce013625030ba8dba906f756967f9e9ca394464a",
            "f572d396fae9206628714fb2ce00f72e94f2258f",
        ] {
            assert!(matches(&file, hash).unwrap(), "{hash}");
            assert!(!matches(&file, &hash.replace('6', "7")).unwrap(), "{hash}");
        }
    }
}
