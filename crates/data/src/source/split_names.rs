//! Infers splits from file names by the rules of `datasets`, but refuses files that it would silently drop.

use std::collections::{BTreeMap, HashSet};
use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};
use regex::Regex;

use super::Splits;
use super::file_kind::{FileKind, stem_and_extension};
use crate::display::abbreviate_names;
use crate::read::Format;

const KEYWORDS: [(&str, &[&str]); 3] = [
    ("train", &["train", "training"]),
    ("validation", &["validation", "valid", "dev", "val"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];

/// The splits that a file belongs to, from its whole name, its folder and its own name.
type NameRule = fn(&str, &str, &str) -> Vec<String>;

/// The first rule that finds any file decides: `data/SPLIT-00000-of-00001.*`, a keyword in a folder's name, a
/// keyword in a file's name, and last, everything as `train`.
pub(super) fn splits(names: &[&str]) -> Splits {
    static SHARD: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^data/([A-Za-z0-9_.]+)-[0-9]{5}-of-[0-9]{5}[^/]*$").expect("the pattern is valid")
    });
    let rules: [NameRule; 4] = [
        |name, _, _| SHARD.captures(name).map(|found| found[1].to_owned()).into_iter().collect(),
        |_, folder, _| named_in(folder),
        |_, _, file| named_in(file),
        |_, _, _| vec!["train".into()],
    ];
    let by_rule = rules.iter().map(|rule| {
        let mut splits = Splits::new();
        for &name in names {
            let (folder, file) = name.rsplit_once('/').unwrap_or(("", name));
            for split in rule(name, folder, file) {
                splits.entry(split).or_default().push(name.to_owned());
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

/// Refuses the files that `datasets` would drop because others have a split's name.
pub(super) fn check_all_placed(names: &[&str], splits: &Splits) -> Result<()> {
    let placed: HashSet<&str> = splits.values().flatten().map(String::as_str).collect();
    let unplaced: Vec<&str> = names.iter().copied().filter(|name| !placed.contains(name)).collect();
    if let (false, Some((split, files))) = (unplaced.is_empty(), splits.first_key_value()) {
        bail!(
            "the name of {} puts it in the split `{split}`, which leaves in no split: {}",
            files[0],
            abbreviate_names(&unplaced)
        );
    }
    Ok(())
}

/// The files to read among those of `split`, which must be in no other and of one format.
pub(super) fn files(splits: &Splits, split: &str, warnings: &mut Vec<String>) -> Result<Vec<String>> {
    for (other, files) in splits.iter().filter(|(other, _)| *other != split) {
        if let Some(name) = files.iter().find(|name| splits[split].binary_search(name).is_ok()) {
            bail!("the name of {name} puts it in both the splits `{split}` and `{other}`");
        }
    }
    one_format(&splits[split], warnings)
}

/// Drops files that are copies of others in another format or compression. Any other mix of formats is refused.
pub(super) fn one_format(names: &[String], warnings: &mut Vec<String>) -> Result<Vec<String>> {
    fn stem(name: &str) -> &str {
        stem_and_extension(name).0
    }
    let mut stems: BTreeMap<Format, HashSet<&str>> = BTreeMap::new();
    for name in names {
        if let FileKind::Rows(format) = FileKind::of(name) {
            stems.entry(format).or_default().insert(stem(name));
        }
    }
    let commonest = stems.iter().max_by_key(|&(&format, stems)| (stems.len(), std::cmp::Reverse(format)));
    let (mut kept, mut copies, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    for name in names {
        let kind = FileKind::of(name);
        let is_commonest = commonest.is_some_and(|(&format, _)| kind == FileKind::Rows(format));
        // `a.jsonl.zip` has the stem `a.jsonl`.
        let has_twin = commonest.is_some_and(|(_, stems)| {
            stems.contains(stem(name)) || kind == FileKind::Zip && stems.contains(stem(stem(name)))
        });
        match kind {
            // Suffixed files are parts of the data if no file without a suffix lies beside them.
            FileKind::Suffixed(_) if commonest.is_none() => kept.push(name.clone()),
            FileKind::Suffixed(_) => {
                bail!("the end of its name does not tell whether {name} is part of the data")
            }
            _ if is_commonest && seen.insert(stem(name)) => kept.push(name.clone()),
            _ if has_twin => copies.push(name.as_str()),
            FileKind::Zip => kept.push(name.clone()),
            _ => {
                ensure!(kind.format().is_some(), "{name}: {}", kind.why_not_read());
                let usual = names
                    .iter()
                    .find(|name| FileKind::of(name).format() == commonest.map(|(&format, _)| format));
                bail!("{} and {name} both look like data, but differ in format", usual.unwrap_or(name));
            }
        }
    }
    if !copies.is_empty() {
        warnings
            .push(format!("Left out as copies of files in another format: {}.", abbreviate_names(&copies)));
    }
    Ok(kept)
}
