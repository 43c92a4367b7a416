//! A cache of the tokens of short pieces of text.
//!
//! While a batch is tokenized, all threads read one shared table without locking, and each adds new pieces to a
//! local table. Between batches the local tables are merged into the shared one, so each piece is encoded about
//! once.

use std::ops::Range;

use foldhash::HashMap;

/// This holds all but the rarest words of a language, in about 30 MB. A full table is cleared.
const CAPACITY: usize = 450_000;

/// A piece's bytes, then zeros, then its length.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct PieceKey(u128, u128);

impl PieceKey {
    /// Returns `None` for a piece that is too long to be worth caching.
    #[inline]
    pub(super) fn of(piece: &str) -> Option<Self> {
        let mut key = [0; 32];
        let [bytes @ .., length] = &mut key;
        bytes.get_mut(..piece.len())?.copy_from_slice(piece.as_bytes());
        *length = piece.len() as u8;
        let [low, high] = bytemuck::cast(key);
        Some(Self(low, high))
    }
}

/// An id, and where it starts and ends within its piece.
pub(super) type Token = (u32, u8, u8);

#[derive(Default)]
pub(super) struct PieceTable {
    pieces: HashMap<PieceKey, Range<u32>>,
    tokens: Vec<Token>,
}

impl PieceTable {
    #[inline]
    fn get(&self, key: PieceKey) -> Option<&[Token]> {
        self.pieces.get(&key).map(|range| &self.tokens[range.start as usize..range.end as usize])
    }

    fn insert(&mut self, key: PieceKey, tokens: impl IntoIterator<Item = Token>) {
        if self.pieces.len() == CAPACITY {
            self.clear();
        }
        let start = self.tokens.len() as u32;
        self.tokens.extend(tokens);
        self.pieces.insert(key, start..self.tokens.len() as u32);
    }

    fn clear(&mut self) {
        self.pieces.clear();
        self.tokens.clear();
    }

    /// Moves all entries of `other` into this table.
    pub(super) fn merge_from(&mut self, other: &mut Self) {
        for (&key, range) in &other.pieces {
            self.insert(key, other.tokens[range.start as usize..range.end as usize].iter().copied());
        }
        other.clear();
    }
}

/// One thread's view of the cache.
pub(super) struct PieceCache<'a> {
    pub shared: &'a PieceTable,
    pub local: &'a mut PieceTable,
}

impl PieceCache<'_> {
    #[inline]
    pub(super) fn get(&self, key: PieceKey) -> Option<&[Token]> {
        self.shared.get(key).or_else(|| self.local.get(key))
    }

    pub(super) fn insert(&mut self, key: PieceKey, tokens: impl IntoIterator<Item = Token>) {
        self.local.insert(key, tokens);
    }
}
