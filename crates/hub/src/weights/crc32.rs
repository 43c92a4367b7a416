//! The CRC-32 of a file, as zlib computes it, from ranges that different ranks checksum in any order.
//!
//! A CRC is linear, so each range has a partial CRC that depends only on its bytes and on how many bytes follow
//! it. The file's CRC is the XOR of the partial CRCs, however the file was split.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crc32fast::Hasher;

const PIECE: usize = 1 << 20;

/// Returns the partial CRC of the bytes in `range`, in a file of `file_bytes`.
pub fn partial_crc32(file: &File, range: Range<u64>, file_bytes: u64) -> io::Result<u32> {
    let (mut buffer, mut sum) = (vec![0; PIECE], 0);
    for at in range.clone().step_by(PIECE) {
        let piece = &mut buffer[..(range.end - at).min(PIECE as u64) as usize];
        file.read_exact_at(piece, at)?;
        sum ^= partial(piece, at, file_bytes);
    }
    Ok(sum)
}

/// Returns the partial CRC of a `piece` that starts at byte `at`.
pub(crate) fn partial(piece: &[u8], at: u64, file_bytes: u64) -> u32 {
    let mut hasher = Hasher::new();
    hasher.update(piece);
    hasher.combine(&Hasher::new_with_initial_len(0, file_bytes - at - piece.len() as u64));
    hasher.finalize()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partial_crcs_combine_to_the_standard_crc_wherever_the_file_is_split() {
        let text = b"123456789";
        for (a, b) in (0..=9).flat_map(|a| (a..=9).map(move |b| (a, b))) {
            let partials =
                [0..a, a..b, b..9].map(|range| partial(&text[range.clone()], range.start as u64, 9));
            assert_eq!(partials[0] ^ partials[1] ^ partials[2], 0xcbf4_3926, "split at {a} and {b}");
        }
    }
}
