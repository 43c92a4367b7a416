//! Rewrites a template so that its output shows where the assistant speaks, and reads those marks back.
//!
//! A template with `{% generation %}` blocks gets a mark at both ends of each. One without gets a mark at both
//! ends of each turn of its loop over the messages.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use minijinja::{Environment, Value};
use regex::{Captures, Regex};

/// A block tag: its whitespace controls, its keyword, and what follows the keyword.
static TAG: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?s)\{#.*?#\}|\{%([-+]?)\s*(generation|endgeneration|for|endfor)\b(.*?)([-+]?)%\}")
        .expect("the pattern is valid")
});

/// Starts every mark. It is drawn anew in each process, so that no row's text can pass for one.
static MARK: LazyLock<String> = LazyLock::new(|| format!("\u{fdd0}{:016x}", RandomState::new().hash_one(0)));
const ASSISTANT: char = 'a';
const TOOL: char = 't';
const OTHER: char = 'o';
const END: char = 'e';

pub(super) fn has_generation_blocks(template: &str) -> bool {
    TAG.captures_iter(template).any(|tag| tag.get(2).is_some_and(|keyword| keyword.as_str() == "generation"))
}

/// Turns `{% generation %}`, which only transformers knows, into a plain scope, with marks or without.
pub(super) fn lower_generation_blocks(template: &str, marked: bool) -> String {
    let mark = |kind| if marked { format!("{}{kind}", *MARK) } else { String::new() };
    rewrite(template, |keyword, _| match keyword {
        "generation" => Some(format!("with %}}{}{{% if true", mark(ASSISTANT))),
        "endgeneration" => Some(format!("endif %}}{}{{% endwith", mark(END))),
        _ => None,
    })
}

/// Marks the turns of every outermost loop. Only those over messages will print their marks.
pub(super) fn mark_turns(template: &str) -> String {
    // An empty block keeps the tag's whitespace control facing the text that it faced.
    const NOTHING: &str = "if true %}{% endif";
    let mut open_loops: Vec<Option<String>> = Vec::new();
    rewrite(template, |keyword, rest| match keyword {
        "for" => {
            let mut words = rest.split_whitespace();
            let item = words.next().filter(|_| open_loops.is_empty() && words.next() == Some("in"));
            let item =
                item.filter(|item| item.chars().all(|letter| letter.is_alphanumeric() || letter == '_'));
            open_loops.push(item.map(str::to_owned));
            item.map(|item| format!("for{rest} %}}{{{{ shardtune_turn({item}, true) }}}}{{% {NOTHING}"))
        }
        "endfor" => {
            let item = open_loops.pop().flatten();
            item.map(|item| format!("{NOTHING} %}}{{{{ shardtune_turn({item}, false) }}}}{{% endfor"))
        }
        _ => None,
    })
}

/// Gives templates rewritten by [`mark_turns`] the function that they call.
pub(super) fn install(jinja: &mut Environment) {
    jinja.add_function("shardtune_turn", |item: &Value, is_start: bool| {
        let role = item.get_attr("role").unwrap_or_default();
        match role.as_str() {
            None => String::new(),
            Some(_) if !is_start => format!("{}{END}", *MARK),
            Some("assistant") => format!("{}{ASSISTANT}", *MARK),
            Some("tool" | "ipython") => format!("{}{TOOL}", *MARK),
            Some(_) => format!("{}{OTHER}", *MARK),
        }
    });
}

/// Replaces the inside of each tag for which `replace(keyword, rest)` has something.
fn rewrite(template: &str, mut replace: impl FnMut(&str, &str) -> Option<String>) -> String {
    let rewritten = TAG.replace_all(template, |tag: &Captures| {
        let inside = tag.get(2).and_then(|keyword| replace(keyword.as_str(), &tag[3]));
        inside.map_or_else(|| tag[0].to_owned(), |inside| format!("{{%{} {inside} {}%}}", &tag[1], &tag[4]))
    });
    rewritten.into_owned()
}

/// A rendering with its marks taken out.
pub(super) struct Marked {
    pub text: String,
    /// The stretches of `text` that are the assistant's, in order.
    pub spans: Vec<Range<usize>>,
    /// The number of turns that wrote something for a tool's message.
    pub tool_turns: usize,
    /// Where the last mark stood.
    pub last_mark: usize,
}

impl Marked {
    pub(super) fn parse(output: &str) -> Result<Self> {
        let mut pieces = output.split(MARK.as_str());
        let mut text = String::with_capacity(output.len());
        text.push_str(pieces.next().unwrap_or_default());
        let (mut spans, mut tool_turns, mut last_mark, mut kind) = (Vec::new(), 0, 0, None);
        for piece in pieces {
            let mut characters = piece.chars();
            kind = characters.next();
            last_mark = text.len();
            text.push_str(characters.as_str());
            match kind {
                Some(ASSISTANT) => spans.push(last_mark..text.len()),
                Some(TOOL) if !characters.as_str().trim().is_empty() => tool_turns += 1,
                _ => {}
            }
        }
        ensure!(kind != Some(ASSISTANT), "the template leaves its loop in the middle of an assistant turn");
        Ok(Self { text, spans, tool_turns, last_mark })
    }
}
