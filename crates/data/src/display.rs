//! Counts and lists of names, as errors and notes print them.

use indicatif::HumanCount;

/// Formats a count with its noun: "1 row", "1,200 rows".
pub(crate) fn count(number: usize, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(number as u64), if number == 1 { "" } else { "s" })
}

/// Quotes names from a user's file, limited in number and length to fit in a message.
pub(crate) fn list_names<'a>(names: impl ExactSizeIterator<Item = &'a String>) -> String {
    const SHOWN: usize = 24;
    let more = (names.len() > SHOWN).then(|| "...".to_owned());
    let quoted = names.take(SHOWN).map(|name| format!("`{:.40}`", name.escape_debug().to_string()));
    let list: Vec<String> = quoted.chain(more).collect();
    if list.is_empty() { "none".into() } else { list.join(", ") }
}

/// Lists a few names in full. Of a long list, it gives the first two and the last.
pub(crate) fn abbreviate_names(names: &[&str]) -> String {
    const MAX_SHOWN: usize = 6;
    let shown = match names {
        [first, second, .., last] if names.len() > MAX_SHOWN => vec![*first, *second, "...", *last],
        _ => names.to_vec(),
    };
    // An untrusted file name must not reach the terminal as a control sequence.
    shown.join(", ").replace(char::is_control, "?")
}
