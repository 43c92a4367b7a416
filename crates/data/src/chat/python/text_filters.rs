//! Jinja2's filters for text.

use std::borrow::Cow;
use std::sync::LazyLock;

use minijinja::value::Tuple;
use minijinja::{State, Value};
use regex::Regex;

use super::print::{escape_html, keep_markup};
use super::{
    Argument, Filter, Result, bind, format, invalid, json, print, split_arguments, strings, types,
    unsupported,
};

static WORD: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"[\p{L}\p{N}_]+").expect("the pattern is valid"));

pub(super) const ALL: &[(&str, Filter)] = &[
    ("string", |state, value, arguments| bind(arguments, []).and_then(|[]| as_string(state, value))),
    ("upper", |state, value, arguments| method(state, value, "upper", arguments)),
    ("lower", |state, value, arguments| method(state, value, "lower", arguments)),
    ("capitalize", |state, value, arguments| method(state, value, "capitalize", arguments)),
    ("trim", |state, value, arguments| {
        let [set] = bind(arguments, ["chars"])?;
        Ok(keep_markup(value, strings::strip(&text(state, value)?, "strip", set.optional_string()?)))
    }),
    ("center", |state, value, arguments| {
        let [width] = bind(arguments, ["width"])?;
        Ok(keep_markup(
            value,
            strings::pad(state, &text(state, value)?, "center", width.integer_or(80)?, " ")?,
        ))
    }),
    ("replace", |state, value, arguments| {
        let [old, new, count] = bind(arguments, ["old", "new", "count"])?;
        let (old, new) = (text(state, old.required()?)?, text(state, new.required()?)?);
        strings::replace(state, &text(state, value)?, &old, &new, count.integer_or(-1)?)
    }),
    ("format", |state, value, arguments| {
        let values = match split_arguments(arguments)? {
            ([], Some(named)) => named.into(),
            (positional, None) => Tuple::from(positional).into(),
            _ => return Err(invalid("format takes values by position or by name, not both")),
        };
        format::percent(state, &as_string(state, value)?, &values)
    }),
    ("wordcount", |state, value, _| Ok(WORD.find_iter(&text(state, value)?).count().into())),
    ("safe", |state, value, _| Ok(Value::from_safe_string(text(state, value)?.into()))),
    ("forceescape", force_escape),
    ("escape", escape),
    ("e", escape),
    ("title", title),
    ("indent", indent),
    ("truncate", truncate),
    ("wordwrap", wordwrap),
    ("tojson", json::tojson),
];

fn text<'a>(state: &State, value: &'a Value) -> Result<Cow<'a, str>> {
    types::ensure_lenient(state, value)?;
    print::text(state, value)
}

fn as_string(state: &State, value: &Value) -> Result<Value> {
    if value.as_str().is_some() { Ok(value.clone()) } else { text(state, value).map(Value::from) }
}

fn method(state: &State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value> {
    strings::call(state, &as_string(state, value)?, name, arguments)
}

fn escape(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value> {
    if value.is_safe() { Ok(value.clone()) } else { force_escape(state, value, arguments) }
}

fn force_escape(state: &mut State, value: &Value, _: &[Value]) -> Result<Value> {
    Ok(Value::from_safe_string(escape_html(&text(state, value)?)))
}

/// Unlike `str.title`, it starts a word only after a space, a hyphen or an opening bracket.
fn title(state: &mut State, value: &Value, _: &[Value]) -> Result<Value> {
    let mut title = String::new();
    for word in text(state, value)?.split_inclusive(|end| strings::is_space(end) || "-({[<".contains(end)) {
        let (first, rest) = word.split_at(word.ceil_char_boundary(1));
        title.extend([first.to_uppercase(), rest.to_lowercase()]);
    }
    Ok(title.into())
}

fn indent(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value> {
    let [width, first, blank] = bind(arguments, ["width", "first", "blank"])?;
    let indentation = strings::indentation(state, &width.unwrap_or(4.into()))?;
    let ended = format!("{}\n", types::string(value)?);
    let mut parts = Vec::new();
    for (index, line) in strings::lines(&ended, false).into_iter().enumerate() {
        let is_indented = if index == 0 { first.is_true() } else { blank.is_true() || !line.is_empty() };
        parts.extend([if index == 0 { "" } else { "\n" }, if is_indented { &indentation } else { "" }, line]);
    }
    Ok(keep_markup(value, strings::join(state, &parts, "")?))
}

/// The text of a string that is not `Markup`, which would escape what is added to it.
fn plain(value: &Value) -> Result<&str> {
    if value.is_safe() {
        Err(unsupported("truncating or wrapping a string that is marked safe"))
    } else {
        types::string(value)
    }
}

fn truncate(_: &mut State, value: &Value, arguments: &[Value]) -> Result<Value> {
    let [length, kill_words, end, leeway] = bind(arguments, ["length", "killwords", "end", "leeway"])?;
    let (text, end) = (plain(value)?, end.given().map_or(Ok("..."), plain)?);
    let (length, leeway) = (length.integer_or(255)?, leeway.integer_or(5)?);
    let room =
        usize::try_from(length.saturating_sub(end.chars().count() as i64)).ok().filter(|_| leeway >= 0);
    let room = room.ok_or_else(|| invalid("truncate needs room for its ending, and no leeway below zero"))?;
    if text.chars().count() as i64 <= length.saturating_add(leeway) {
        return Ok(value.clone());
    }
    let kept: String = text.chars().take(room).collect();
    let whole_words = kept.rsplit_once(' ').filter(|_| !kill_words.is_true());
    Ok([whole_words.map_or(&*kept, |(words, _)| words), end].concat().into())
}

fn wordwrap(state: &mut State, value: &Value, arguments: &[Value]) -> Result<Value> {
    let [width, break_words, separator, break_on_hyphens] =
        bind(arguments, ["width", "break_long_words", "wrapstring", "break_on_hyphens"])?;
    let width = usize::try_from(width.integer_or(79)?).ok().filter(|&width| width > 0);
    let width = width.ok_or_else(|| invalid("wordwrap needs a width above zero"))?;
    let mut lines = Vec::new();
    for paragraph in strings::lines(plain(value)?, false) {
        let characters: Vec<char> = paragraph.chars().collect();
        if characters.len() > width
            && paragraph.contains('-')
            && break_on_hyphens.as_ref().is_none_or(Value::is_true)
        {
            return Err(unsupported("wordwrap of text with hyphens, without break_on_hyphens=false,"));
        }
        let wrapped = wrap(&characters, width, break_words.as_ref().is_none_or(Value::is_true));
        lines.extend(if wrapped.is_empty() { vec![String::new()] } else { wrapped });
    }
    strings::join(state, &lines, separator.given().map_or(Ok("\n"), plain)?).map(Value::from)
}

/// `textwrap.wrap`: each line takes the words and gaps that fit, and loses a gap at which it was broken.
fn wrap(paragraph: &[char], width: usize, break_words: bool) -> Vec<String> {
    let is_blank = |chunk: &mut &[char]| chunk.iter().copied().all(strings::is_space);
    let is_gap = |character: &char| matches!(character, ' ' | '\t');
    let mut chunks: Vec<&[char]> = paragraph.chunk_by(|a, b| is_gap(a) == is_gap(b)).rev().collect();
    let mut lines = Vec::new();
    while !chunks.is_empty() {
        chunks.pop_if(|chunk| !lines.is_empty() && is_blank(chunk));
        let (mut line, mut room) = (Vec::new(), width);
        while let Some(chunk) = chunks.pop_if(|chunk| chunk.len() <= room) {
            room -= chunk.len();
            line.push(chunk);
        }
        if let Some(long) = chunks.pop_if(|chunk| chunk.len() > width && (break_words || line.is_empty())) {
            let (head, tail) = long.split_at(if break_words { room } else { long.len() });
            line.push(head);
            chunks.extend(Some(tail).filter(|tail| !tail.is_empty()));
        }
        line.pop_if(is_blank);
        if !line.is_empty() {
            lines.push(line.concat().into_iter().collect());
        }
    }
    lines
}
