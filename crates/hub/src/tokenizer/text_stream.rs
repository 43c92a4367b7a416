//! Turns generated tokens into text, piece by piece. Special tokens stay in it, since they mark a model's tool calls.

use anyhow::{Result, anyhow};

use super::Tokenizer;

/// The `tokenizers` crate has such a stream too, but it fails on some bytes that are not UTF-8, which a model may write.
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The tokens of the last piece. Whether a word has a space before it depends on what it follows.
    shown: Vec<u32>,
    /// The tokens since then, which hold only a part of a character.
    pending: Vec<u32>,
}

impl<'a> TextStream<'a> {
    pub fn new(tokenizer: &'a Tokenizer, prompt: &[u32]) -> Self {
        Self { tokenizer, shown: prompt.to_vec(), pending: Vec::new() }
    }

    /// Returns the text that `token` completes, which may be none.
    pub fn push(&mut self, token: u32) -> Result<String> {
        self.pending.push(token);
        let piece = self.pending_text()?;
        if piece.is_empty() || piece.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.shown = std::mem::take(&mut self.pending);
        Ok(piece)
    }

    /// Returns the rest of the text, with U+FFFD for a character that was not completed.
    pub fn finish(self) -> Result<String> {
        self.pending_text()
    }

    fn pending_text(&self) -> Result<String> {
        let decode = |tokens: &[u32]| {
            self.tokenizer
                .inner()
                .decode(tokens, false)
                .map_err(|error| anyhow!("cannot decode a token: {error}"))
        };
        let whole = decode(&[&self.shown[..], &self.pending].concat())?;
        match whole.strip_prefix(&decode(&self.shown)?) {
            Some(piece) => Ok(piece.to_owned()),
            // One bad byte spoils a whole run of byte tokens, those that were shown too.
            None => decode(&self.pending),
        }
    }
}

impl Tokenizer {
    /// Returns all that a [`TextStream`] makes of the `tokens` after `prompt`.
    pub fn continuation(&self, prompt: &[u32], tokens: &[u32]) -> Result<String> {
        let mut stream = TextStream::new(self, prompt);
        let text = tokens.iter().map(|&token| stream.push(token)).collect::<Result<String>>()?;
        Ok(text + &stream.finish()?)
    }
}
