//! Encodes text many times faster than the tokenizer alone, with the same result.
//!
//! A byte-level tokenizer first splits text into words with a regular expression, and spends nearly all its
//! time on that and on tracking offsets. For the known expressions, some positions are word boundaries in any
//! context. The encoder splits there with a loop over bytes, and caches the tokens of each piece. Any other
//! tokenizer is given the whole text.

use aho_corasick::{AhoCorasick, MatchKind};
use anyhow::{Result, anyhow};
use serde_json::Value;
use tokenizers::{AddedToken, Model, ModelWrapper, Tokenizer};

use super::piece_cache::{PieceCache, PieceKey};

/// The pre-tokenizer expressions of Llama 3, Qwen2 and Qwen3.5. GPT-2's is built into the byte-level step. None
/// of them matches across a position that [`is_word_boundary`] accepts, or looks back over one.
const KNOWN_SPLIT_REGEXES: [&str; 3] = [
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
];

/// Ids, and the bytes of the text that each stands for.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Encoded {
    pub ids: Vec<u32>,
    pub offsets: Vec<(u32, u32)>,
}

impl Encoded {
    fn push(&mut self, id: u32, start: usize, end: usize) {
        self.ids.push(id);
        self.offsets.push((start as u32, end as u32));
    }
}

pub(super) struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    fast_path: Option<FastPath>,
}

/// What the encoder needs to split a text as the tokenizer would.
struct FastPath {
    /// The tokenizer finds its added tokens in two rounds: those it does not normalize, then the rest.
    added: [(AhoCorasick, Vec<u32>); 2],
    /// The ids that the post-processor adds before and after a text.
    special_ids: [Vec<u32>; 2],
}

impl<'a> Encoder<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer, needs_offsets: bool) -> Result<Self> {
        let added: Vec<(u32, AddedToken)> = tokenizer.get_added_tokens_decoder().into_iter().collect();
        if !has_fast_path(tokenizer, &added, needs_offsets)? {
            return Ok(Self { tokenizer, fast_path: None });
        }
        let round = |normalized: bool| -> Result<_> {
            let tokens =
                added.iter().filter(|(_, token)| token.normalized == normalized && !token.content.is_empty());
            let (ids, contents): (Vec<u32>, Vec<&str>) =
                tokens.map(|(id, token)| (*id, &*token.content)).unzip();
            Ok((AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(contents)?, ids))
        };
        let probe = tokenizer.encode("a", true).map_err(|error| anyhow!(error))?;
        let is_special = probe.get_special_tokens_mask();
        let before = is_special.iter().take_while(|&&flag| flag == 1).count();
        let after = is_special[before..].iter().rev().take_while(|&&flag| flag == 1).count();
        let special_ids =
            [probe.get_ids()[..before].to_vec(), probe.get_ids()[probe.len() - after..].to_vec()];
        Ok(Self {
            tokenizer,
            fast_path: Some(FastPath { added: [round(false)?, round(true)?], special_ids }),
        })
    }

    /// `add_special_tokens` adds the tokenizer's own tokens, such as BOS.
    pub(super) fn encode(
        &self,
        text: &str,
        add_special_tokens: bool,
        piece_cache: &mut PieceCache,
    ) -> Result<Encoded> {
        let capacity = text.len() / 3;
        let mut out = Encoded { ids: Vec::with_capacity(capacity), offsets: Vec::with_capacity(capacity) };
        let Some(fast_path) = &self.fast_path else {
            self.encode_with_tokenizer(text, 0, add_special_tokens, &mut out)?;
            return Ok(out);
        };
        let add_special = |side: usize, out: &mut Encoded| {
            fast_path.special_ids[side]
                .iter()
                .filter(|_| add_special_tokens)
                .for_each(|&id| out.push(id, 0, 0));
        };
        add_special(0, &mut out);
        self.split_at_added(text, 0, &fast_path.added, piece_cache, &mut out)?;
        add_special(1, &mut out);
        Ok(out)
    }

    /// `text` starts at byte `base` of the whole.
    fn split_at_added(
        &self,
        text: &str,
        base: usize,
        rounds: &[(AhoCorasick, Vec<u32>)],
        piece_cache: &mut PieceCache,
        out: &mut Encoded,
    ) -> Result<()> {
        let [(finder, ids), later @ ..] = rounds else {
            return self.split_at_word_boundaries(text, base, piece_cache, out);
        };
        let mut done = 0;
        if !ids.is_empty() {
            for found in finder.find_iter(text) {
                self.split_at_added(&text[done..found.start()], base + done, later, piece_cache, out)?;
                out.push(ids[found.pattern()], base + found.start(), base + found.end());
                done = found.end();
            }
        }
        self.split_at_added(&text[done..], base + done, later, piece_cache, out)
    }

    fn split_at_word_boundaries(
        &self,
        text: &str,
        base: usize,
        piece_cache: &mut PieceCache,
        out: &mut Encoded,
    ) -> Result<()> {
        let mut start = 0;
        for end in 1..=text.len() {
            if end == text.len() || is_word_boundary(text, end) {
                self.encode_piece(&text[start..end], base + start, piece_cache, out)?;
                start = end;
            }
        }
        Ok(())
    }

    fn encode_piece(
        &self,
        piece: &str,
        base: usize,
        piece_cache: &mut PieceCache,
        out: &mut Encoded,
    ) -> Result<()> {
        let Some(key) = PieceKey::of(piece) else {
            return self.encode_with_tokenizer(piece, base, false, out);
        };
        if let Some(tokens) = piece_cache.get(key) {
            for &(id, start, end) in tokens {
                out.push(id, base + usize::from(start), base + usize::from(end));
            }
            return Ok(());
        }
        let first = out.ids.len();
        self.encode_new_piece(piece, base, out)?;
        let within = |offset: u32| (offset as usize - base) as u8;
        let new = out.ids[first..].iter().zip(&out.offsets[first..]);
        piece_cache.insert(key, new.map(|(&id, &(start, end))| (id, within(start), within(end))));
        Ok(())
    }

    /// Encodes a piece that is not cached. Most are rare words, which need only the BPE merges.
    fn encode_new_piece(&self, piece: &str, base: usize, out: &mut Encoded) -> Result<()> {
        let word = piece.strip_prefix(' ').filter(|word| word.bytes().all(|byte| byte.is_ascii_alphabetic()));
        let Some(word) = word else { return self.encode_with_tokenizer(piece, base, false, out) };
        // The byte-level alphabet writes a space as a letter of two bytes.
        for token in
            self.tokenizer.get_model().tokenize(&format!("Ġ{word}")).map_err(|error| anyhow!(error))?
        {
            let (start, end) = token.offsets;
            out.push(token.id, base + start.saturating_sub(1), base + end.saturating_sub(1));
        }
        Ok(())
    }

    fn encode_with_tokenizer(
        &self,
        text: &str,
        base: usize,
        add_special_tokens: bool,
        out: &mut Encoded,
    ) -> Result<()> {
        let encoding = self
            .tokenizer
            .encode(text, add_special_tokens)
            .map_err(|error| anyhow!("the tokenizer fails: {error}"))?;
        for (&id, &(start, end)) in encoding.get_ids().iter().zip(encoding.get_offsets()) {
            out.push(id, base + start, base + end);
        }
        Ok(())
    }
}

/// Whether a word ends before byte `at`: a run of letters or of digits ends there, or a space follows something
/// visible. The next character is always ASCII, which Unicode composition never joins to the one before it.
#[inline]
fn is_word_boundary(text: &str, at: usize) -> bool {
    let (before, after) = (text.as_bytes()[at - 1], text.as_bytes()[at]);
    if before.is_ascii_alphabetic() {
        after.is_ascii() && !after.is_ascii_alphabetic()
    } else if before.is_ascii_digit() {
        after.is_ascii() && !after.is_ascii_digit()
    } else {
        after == b' '
            && (before.is_ascii_punctuation()
                || text[..at].chars().next_back().is_some_and(char::is_alphanumeric))
    }
}

/// Whether every step of the tokenizer treats the two sides of a word boundary independently.
fn has_fast_path(tokenizer: &Tokenizer, added: &[(u32, AddedToken)], needs_offsets: bool) -> Result<bool> {
    let normalizers = steps(serde_json::to_value(tokenizer.get_normalizer())?, "normalizers");
    let splitters = steps(serde_json::to_value(tokenizer.get_pre_tokenizer())?, "pretokenizers");
    let processors = steps(serde_json::to_value(tokenizer.get_post_processor())?, "processors");
    let is_byte_level = |step: &Value, use_regex: bool| {
        step["type"] == "ByteLevel" && step["add_prefix_space"] == false && step["use_regex"] == use_regex
    };
    let is_known_split = |step: &Value| {
        // These expressions match every character, so removing what lies between matches is the same split.
        let keeps_words = step["behavior"] == if step["invert"] == true { "Removed" } else { "Isolated" };
        step["type"] == "Split"
            && keeps_words
            && KNOWN_SPLIT_REGEXES.iter().any(|known| step["pattern"]["Regex"] == *known)
    };
    let splits_words = match &splitters[..] {
        [bytes] => is_byte_level(bytes, true),
        [first, bytes] if first["type"] == "Digits" => is_byte_level(bytes, true),
        [first, bytes] => is_known_split(first) && is_byte_level(bytes, false),
        _ => false,
    };
    let is_plain = |token: &AddedToken| {
        !(token.lstrip || token.rstrip || token.single_word || token.normalized && !normalizers.is_empty())
    };
    Ok(splits_words
        && !tokenizer.get_encode_special_tokens()
        && normalizers.iter().all(|step| step["type"] == "NFC")
        && !(needs_offsets && processors.iter().any(|step| step["trim_offsets"] == true))
        && added.iter().all(|(_, token)| is_plain(token))
        && matches!(tokenizer.get_model(), ModelWrapper::BPE(model) if model.dropout.is_none()))
}

/// The steps of one stage of a tokenizer, which may be absent, single, or a sequence listed under `key`.
fn steps(mut stage: Value, key: &str) -> Vec<Value> {
    match stage.get_mut(key).map(Value::take) {
        Some(Value::Array(steps)) => steps,
        _ if stage.is_null() => Vec::new(),
        _ => vec![stage],
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed, TestRunner};
    use serde_json::json;
    use tokenizers::pre_tokenizers::byte_level::ByteLevel;

    use super::*;
    use crate::tokenize::piece_cache::PieceTable;

    const FRAGMENTS: [&str; 30] = [
        " ",
        " ",
        "  ",
        "\n",
        "\r\n",
        "\t",
        "\u{a0}",
        "\u{3000}",
        "a",
        "s",
        "ll",
        "T",
        "'",
        "'s",
        "1",
        "234",
        "²",
        ".",
        "-",
        "<",
        "é",
        "e\u{301}",
        "\u{301}",
        "数",
        "🙂",
        "<s>",
        "<s>a",
        "s>",
        "\u{1c}",
        "astallasthatisalltall",
    ];

    /// Any two bytes merge, so a split in the middle of a word shows in the ids.
    fn tokenizer(normalizer: Value, splitters: Value, added: Value) -> Tokenizer {
        let mut alphabet: Vec<char> = ByteLevel::alphabet().into_iter().collect();
        alphabet.sort_unstable();
        let used = |letter: &&char| "asltT'1234.-<ĠĊčĉÃ©eÌģÂ²ł".contains(**letter);
        let pairs =
            alphabet.iter().filter(used).flat_map(|a| alphabet.iter().filter(used).map(move |b| [*a, *b]));
        let merges: Vec<[char; 2]> = pairs.collect();
        let words = alphabet.iter().map(char::to_string).chain(merges.iter().map(String::from_iter));
        let vocab: serde_json::Map<String, Value> =
            words.zip(0..).map(|(word, id)| (word, id.into())).collect();
        let text = |id: &str| json!({"Sequence": {"id": id, "type_id": 0}});
        let description = json!({
            "normalizer": normalizer,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [{"SpecialToken": {"id": "!", "type_id": 0}}, text("A")],
                "pair": [text("A"), text("B")],
                "special_tokens": {"!": {"id": "!", "ids": [0], "tokens": ["!"]}},
            },
            "added_tokens": added,
            "model": {"type": "BPE", "vocab": vocab, "merges": merges},
        });
        description.to_string().parse().unwrap()
    }

    fn added(content: &str, normalized: bool, lstrip: bool) -> Value {
        json!({
            "id": 5000 + content.len(), "content": content, "normalized": normalized, "lstrip": lstrip,
            "rstrip": false, "single_word": false, "special": true,
        })
    }

    #[test]
    fn every_tokenizer_gives_its_own_ids_and_offsets() {
        let bytes = |use_regex: bool, add_prefix_space: bool| json!({"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": true, "use_regex": use_regex});
        let split = |expression: &str| {
            let split = json!({"type": "Split", "pattern": {"Regex": expression}, "behavior": "Isolated", "invert": false});
            json!([split, bytes(false, false)])
        };
        let removing = |invert: bool| {
            let mut steps = split(KNOWN_SPLIT_REGEXES[0]);
            (steps[0]["behavior"], steps[0]["invert"]) = ("Removed".into(), invert.into());
            steps
        };
        let (gpt2, nfc) = (json!([bytes(true, false)]), json!({"type": "NFC"}));
        let digits = |each: bool| json!([{"type": "Digits", "individual_digits": each}, bytes(true, false)]);
        let plain = json!([added("<s>", false, false), added("<s>a", false, false)]);
        let two_rounds = json!([added("<s>", true, false), added("s>", false, false)]);
        let cases = [
            (true, tokenizer(Value::Null, gpt2.clone(), two_rounds.clone())),
            (true, tokenizer(Value::Null, digits(true), plain.clone())),
            (true, tokenizer(Value::Null, digits(false), json!([]))),
            (true, tokenizer(Value::Null, split(KNOWN_SPLIT_REGEXES[0]), plain.clone())),
            (true, tokenizer(nfc.clone(), split(KNOWN_SPLIT_REGEXES[1]), plain.clone())),
            (true, tokenizer(nfc.clone(), split(KNOWN_SPLIT_REGEXES[2]), plain.clone())),
            (true, tokenizer(Value::Null, removing(true), plain.clone())),
            (false, tokenizer(Value::Null, removing(false), plain.clone())),
            (false, tokenizer(nfc, gpt2.clone(), two_rounds)),
            (false, tokenizer(Value::Null, split(r"\S+\s*"), plain.clone())),
            (false, tokenizer(Value::Null, json!([bytes(true, true)]), plain)),
            (false, tokenizer(Value::Null, gpt2, json!([added("<s>", false, true)]))),
        ];
        for (is_fast, tokenizer) in cases {
            let (encoder, shared) =
                (Encoder::new(&tokenizer, true).unwrap(), std::cell::RefCell::new(PieceTable::default()));
            assert_eq!(encoder.fast_path.is_some(), is_fast);
            let texts = prop::collection::vec(prop::sample::select(&FRAGMENTS[..]), 0..24)
                .prop_map(|all| all.concat());
            let cases = if is_fast { 300 } else { 20 };
            let config =
                Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
            let check = |(text, add_special_tokens): (String, bool)| {
                let mut expected = Encoded::default();
                encoder.encode_with_tokenizer(&text, 0, add_special_tokens, &mut expected).unwrap();
                let mut local = PieceTable::default();
                let encoded = encoder.encode(
                    &text,
                    add_special_tokens,
                    &mut PieceCache { shared: &shared.borrow(), local: &mut local },
                );
                shared.borrow_mut().merge_from(&mut local);
                prop_assert_eq!(encoded.unwrap(), expected);
                Ok(())
            };
            TestRunner::new(config).run(&(texts, any::<bool>()), check).unwrap();
        }
    }
}
