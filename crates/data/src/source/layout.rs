//! Splits from the names of files, by the rules of the `datasets` library.

use std::cmp::Reverse;
use std::sync::LazyLock;

use regex::Regex;

use super::Splits;
use crate::read::Format;

const KEYWORDS: [(&str, &[&str]); 3] = [
    ("train", &["train", "training"]),
    ("validation", &["validation", "valid", "dev", "val"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];
const METADATA: [&str; 4] = ["config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"];

/// The splits that a file belongs to, from its whole name, its folder and its own name.
type Rule = fn(&str, &str, &str) -> Vec<String>;

/// The first rule that finds any file decides: `data/SPLIT-00000-of-00001.*`, a keyword in a folder's name, a
/// keyword in a file's name, and last, everything as `train`.
pub(super) fn splits(names: &[&str]) -> Splits {
    static SHARD: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^data/([A-Za-z0-9_.]+)-[0-9]{5}-of-[0-9]{5}[^/]*$").expect("the pattern is valid")
    });
    let rules: [Rule; 4] = [
        |name, _, _| SHARD.captures(name).map(|found| found[1].to_owned()).into_iter().collect(),
        |_, folder, _| named_in(folder),
        |_, _, file| named_in(file),
        |_, _, _| vec!["train".into()],
    ];
    let by_rule = rules.iter().map(|rule| {
        let mut splits = Splits::new();
        for &name in names {
            let (folder, file) = name.rsplit_once('/').unwrap_or(("", name));
            let is_hidden = name.split('/').any(|part| part.starts_with('.'))
                || folder.split('/').any(|part| part.starts_with("__"));
            if !is_hidden && !METADATA.contains(&file) {
                for split in rule(name, folder, file) {
                    splits.entry(split).or_default().push(name.to_owned());
                }
            }
        }
        splits
    });
    by_rule.into_iter().find(|splits| !splits.is_empty()).unwrap_or_default()
}

/// The splits whose keywords are words of `text`.
fn named_in(text: &str) -> Vec<String> {
    let words: Vec<&str> =
        text.split(|letter: char| "-._ /".contains(letter) || letter.is_ascii_digit()).collect();
    let is_named = |keywords: &[&str]| {
        words.iter().any(|word| keywords.iter().any(|key| key.eq_ignore_ascii_case(word)))
    };
    KEYWORDS.iter().filter(|(_, keywords)| is_named(keywords)).map(|&(split, _)| split.to_owned()).collect()
}

/// The files of the commonest format, so that neither `notes.txt` nor a second copy as CSV is trained on.
pub(super) fn one_format(names: &[String], warnings: &mut Vec<String>) -> Vec<String> {
    let count = |format| names.iter().filter(|name| Format::of(name) == Some(format)).count();
    let formats = [Format::Parquet, Format::Json, Format::Table, Format::Text];
    let commonest = formats.into_iter().min_by_key(|&format| Reverse(count(format)));
    let (kept, others): (Vec<_>, Vec<_>) =
        names.iter().cloned().partition(|name| Format::of(name) == commonest);
    if let [first, rest @ ..] = &others[..] {
        let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
        warnings.push(format!("A split has one format, here that of {}. Left out: {first}{more}.", kept[0]));
    }
    kept
}
