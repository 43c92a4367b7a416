//! The CRC-32 of a file, as zlib computes it, from pieces that are summed in any order and by anyone.
//!
//! A CRC is linear, so each piece has a *share*, which depends only on its bytes and on how many follow it.
//! The file's checksum is the XOR of the shares, however the file was cut.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crc32fast::Hasher;

const PIECE: usize = 1 << 20;

/// The share of the bytes in `range` of a file that has `file_bytes` in all.
pub fn partial_crc32(file: &File, range: Range<u64>, file_bytes: u64) -> io::Result<u32> {
    let (mut buffer, mut sum) = (vec![0; PIECE], 0);
    for at in range.clone().step_by(PIECE) {
        let piece = &mut buffer[..(range.end - at).min(PIECE as u64) as usize];
        file.read_exact_at(piece, at)?;
        sum ^= partial(piece, at, file_bytes);
    }
    Ok(sum)
}

/// The share of a `piece` that begins `at` that byte.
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
    fn shares_add_up_to_the_standard_checksum_wherever_the_cuts_are() {
        let text = b"123456789";
        for (a, b) in (0..=9).flat_map(|a| (a..=9).map(move |b| (a, b))) {
            let partials =
                [0..a, a..b, b..9].map(|range| partial(&text[range.clone()], range.start as u64, 9));
            assert_eq!(partials[0] ^ partials[1] ^ partials[2], 0xcbf4_3926, "cut at {a} and {b}");
        }
    }
}
