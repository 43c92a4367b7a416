//! A template's text, with the syntax that only Jinja2's lexer accepts rewritten for MiniJinja.

use std::collections::HashSet;
use std::sync::LazyLock;

use minijinja::machinery::{Token, tokenize};
use minijinja::{Error, ErrorKind};
use regex::{Captures, Regex};

use crate::chat::python;

/// `{% generation %}`, which only transformers knows, is parsed as a filter block with this filter.
pub(super) const GENERATION: &str = "_generation";

static ESCAPE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?s)\\(U[0-9a-fA-F]{8}|.)").expect("the pattern is valid"));

pub(super) struct TemplateSource {
    pub text: String,
    pub has_generation_blocks: bool,
    /// The names of the macros that give a parameter a default.
    pub macros_with_defaults: HashSet<String>,
}

impl TemplateSource {
    pub(super) fn new(original: &str) -> Result<Self, Error> {
        let original = original.replace("\r\n", "\n").replace('\r', "\n");
        let mut source =
            Self { text: String::new(), has_generation_blocks: false, macros_with_defaults: HashSet::new() };
        // `tag` holds the words that the current block tag has had so far.
        let (mut copied, mut tag) = (0, None::<Vec<&str>>);
        for token in tokenize(&original, false, python::syntax()?) {
            let (token, span) = token?;
            let (start, end) = (span.start_offset as usize, span.end_offset as usize);
            let replacement = match (&token, tag.as_deref()) {
                (Token::Ident("generation"), Some([])) => {
                    source.has_generation_blocks = true;
                    Some(format!("filter {GENERATION}"))
                }
                (Token::Ident("endgeneration"), Some([])) => Some("endfilter".into()),
                (Token::String(_), _) => Some(string_literal(&original[start..end])?),
                // Jinja2 keeps the line break after `{% raw %}`, which MiniJinja trims.
                (Token::TemplateData(_), _) if follows_raw_tag(&original[..start]) => {
                    Some(format!("\n{}", &original[start..end]))
                }
                (Token::Assign, Some(["macro", name, ..])) => {
                    source.macros_with_defaults.insert((*name).into());
                    None
                }
                _ => None,
            };
            match token {
                Token::BlockStart => tag = Some(Vec::new()),
                Token::BlockEnd => tag = None,
                Token::Ident(word) => tag.iter_mut().for_each(|words| words.push(word)),
                _ => {}
            }
            if let Some(replacement) = replacement {
                source.text.extend([&original[copied..start], &replacement]);
                copied = end;
            }
        }
        source.text.push_str(&original[copied..]);
        Ok(source)
    }
}

fn follows_raw_tag(before: &str) -> bool {
    let tag = before.strip_suffix("%}\n").and_then(|tag| tag.trim_end().strip_suffix("raw"));
    tag.is_some_and(|tag| tag.trim_end().trim_end_matches(['-', '+']).ends_with("{%"))
}

/// Rewrites the escapes that MiniJinja would read differently from Python.
fn string_literal(literal: &str) -> Result<String, Error> {
    let mut is_readable = true;
    let rewritten = ESCAPE.replace_all(literal, |escape: &Captures| match &escape[1] {
        "/" => r"\\/".into(),
        "a" => r"\x07".into(),
        "v" => r"\x0b".into(),
        "\n" => String::new(),
        code if code.starts_with(['U', 'N']) => {
            let character = u32::from_str_radix(&code[1..], 16).ok().and_then(char::from_u32);
            is_readable &= character.is_some();
            python::unicode_escape(character.unwrap_or_default())
        }
        _ => escape[0].to_owned(),
    });
    let unreadable = || Error::new(ErrorKind::BadEscape, literal.to_owned());
    is_readable.then(|| rewritten.into_owned()).ok_or_else(unreadable)
}
