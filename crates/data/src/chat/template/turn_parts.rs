//! The parts of an assistant's turn that the model does not write: the generation prompt and tool results.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

/// Gemma 4 writes tools' results between these, inside the turn that called them. The model stops at the first.
pub(super) const RESULT_TAGS: [&str; 2] = ["<|tool_response>", "<tool_response|>"];
/// The most bytes that an empty reasoning block's tags may take between a header and its turn.
const MAX_TAG_BYTES: usize = 32;

/// The start of a tag for reasoning: `<think>`, `</think>`, `[THINK]`, `<|channel>thought` and the like.
const REASONING_TAG: &str = r"(?i)[<\[][^<>\[\]\s]*>?(think|thought|reason)";
static REASONING: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(REASONING_TAG).expect("the pattern is valid"));
static ONLY_REASONING_TAGS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(&format!(r"^\s*({REASONING_TAG}[^<>\s]*[>\]]\s*)*$")).expect("the pattern is valid")
});

/// A header that names the assistant, optionally followed by the start of a reasoning block.
pub(super) struct GenerationPrompt {
    pub text: String,
    header_bytes: usize,
    /// Whether the header can be told from the end of the message before it.
    is_distinct: bool,
}

impl GenerationPrompt {
    /// The generation prompt is `prompt[start..]`.
    pub(super) fn new(prompt: &str, start: usize) -> Self {
        let (before, text) = prompt.split_at(start);
        let header_bytes = REASONING.find(text).map_or(text.len(), |tag| tag.start());
        let is_distinct = !before.ends_with(text[..header_bytes].trim_end());
        Self { text: text.into(), header_bytes, is_distinct }
    }

    /// Whether `prompt` ends with the whole generation prompt.
    pub(super) fn ends(&self, prompt: &str) -> bool {
        prompt.trim_end().ends_with(self.text.trim_end())
    }

    /// Returns where the model's own text begins in `turn`, if the turn starts with this prompt. Only the
    /// header must match, because either the turn or the prompt may lack the reasoning block.
    pub(super) fn reply_start(&self, text: &str, turn: &Range<usize>) -> Option<usize> {
        let (text, header) = (&text[..turn.end], &self.text[..self.header_bytes]);
        let end_of_prompt = |start: usize| {
            let rest = text.get(start..)?;
            let found = [&self.text, header, header.trim_end()]
                .into_iter()
                .find(|generation_prompt| rest.starts_with(generation_prompt))?;
            let end = start + found.len();
            (end >= turn.start || ONLY_REASONING_TAGS.is_match(&text[end..turn.start])).then_some(end)
        };
        // The previous message may have written the generation prompt, or its first part.
        let reach = if self.is_distinct { self.text.len() + MAX_TAG_BYTES } else { 0 };
        let earliest = turn.start.saturating_sub(reach);
        let start = (earliest..=turn.start).rev().find_map(end_of_prompt)?.max(turn.start);
        // Empty reasoning shares the token "\n\n" with a prompt that opens the block. TRL leaves that token
        // untrained.
        let shares_token = text[..start].ends_with("<think>\n") && text[start..].starts_with("\n</think>");
        Some(start + usize::from(shares_token))
    }
}

/// Returns the special token with which `text` begins, such as `<|user|>`, with any whitespace before it.
pub(super) fn leading_token(text: &str) -> Option<&str> {
    let (name, rest) = text.trim_start().strip_prefix("<|")?.split_once("|>")?;
    let is_name = name.chars().all(|letter| letter.is_alphanumeric() || letter == '_');
    is_name.then(|| &text[..text.len() - rest.len()])
}

/// Returns the range of the tool results in `turn`. The last closing tag counts, so a result cannot end itself
/// early.
pub(super) fn results(text: &str, turn: &Range<usize>) -> Option<Range<usize>> {
    let [open, close] = RESULT_TAGS;
    let inside = &text[turn.clone()];
    let results = inside.find(open)? + open.len()..inside.rfind(close)? + close.len();
    (!results.is_empty()).then(|| turn.start + results.start..turn.start + results.end)
}
