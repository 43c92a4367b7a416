//! Markers that a translated template writes around each turn, and the parser that removes them again.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use minijinja::{Environment, Value};

/// Which parts of the output get a marker at both ends.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Markers {
    None,
    /// Each `{% generation %}` block.
    Generation,
    /// Each turn of an outermost loop over messages that writes straight to the output.
    Turns,
    /// Like `Turns`, but also in macros and captured blocks. There the template sees the markers, which may
    /// change its output.
    CapturedTurns,
}

/// Every marker starts with this. It is random in each process, so that no row's text can imitate a marker. It
/// is short enough for MiniJinja to store a marker without allocating.
static MARKER: LazyLock<String> =
    LazyLock::new(|| format!("\u{fdd0}{:016x}", RandomState::new().hash_one(0)));
const ASSISTANT: char = 'a';
const TOOL: char = 't';
const OTHER: char = 'o';
const END: char = 'e';

/// The template text that goes before and after a `{% generation %}` block.
pub(super) fn around_generation(markers: Markers) -> [String; 2] {
    [ASSISTANT, END]
        .map(|kind| if markers == Markers::Generation { format!("{}{kind}", *MARKER) } else { String::new() })
}

/// The template text that marks one end of a loop's turn, if `variable` holds a message.
pub(super) fn of_turn(variable: &str, is_start: bool) -> String {
    format!("{{{{ {variable}|_turn({is_start}) }}}}")
}

/// Gives templates the filter that [`of_turn`] calls.
pub(super) fn install(jinja: &mut Environment) {
    let [assistant, tool, other, end] =
        [ASSISTANT, TOOL, OTHER, END].map(|kind| Value::from(format!("{}{kind}", *MARKER)));
    jinja.add_filter("_turn", move |item: &Value, is_start: bool| {
        let role = item.get_attr("role").unwrap_or_default();
        match role.as_str() {
            None => Value::from(""),
            Some(_) if !is_start => end.clone(),
            Some("assistant") => assistant.clone(),
            Some("tool" | "ipython") => tool.clone(),
            Some(_) => other.clone(),
        }
    });
}

/// A rendering with its markers removed.
pub(super) struct Marked {
    pub text: String,
    /// The assistant's byte ranges in `text`, in order.
    pub spans: Vec<Range<usize>>,
    /// The number of turns that wrote something for a tool's message.
    pub tool_turns: usize,
    /// The offset of the last marker in `text`.
    pub last_marker: usize,
}

impl Marked {
    pub(super) fn parse(output: &str) -> Result<Self> {
        let mut pieces = output.split(MARKER.as_str());
        let mut text = String::with_capacity(output.len());
        text.push_str(pieces.next().unwrap_or_default());
        let (mut spans, mut tool_turns, mut last_marker, mut kind) = (Vec::new(), 0, 0, None);
        for piece in pieces {
            let mut characters = piece.chars();
            kind = characters.next();
            last_marker = text.len();
            text.push_str(characters.as_str());
            match kind {
                Some(ASSISTANT) => spans.push(last_marker..text.len()),
                Some(TOOL) if !characters.as_str().trim().is_empty() => tool_turns += 1,
                _ => {}
            }
        }
        ensure!(kind != Some(ASSISTANT), "the template leaves its loop in the middle of an assistant turn");
        Ok(Self { text, spans, tool_turns, last_marker })
    }
}
