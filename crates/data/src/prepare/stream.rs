//! `--dataset_streaming` with `--max_steps`: files are fetched and tokenized in order until the run has its rows.

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::input::{CachedTokenizer, InputRange};
use crate::options::DataOptions;
use crate::pack::StreamCounter;
use crate::read::count_rows;
use crate::source::{Slice, Source};

/// Names the option, if any, that needs all rows before the first ones are known.
pub(super) fn why_not_streamed(options: &DataOptions, sources: &[Source]) -> Option<&'static str> {
    let mut parts = sources.iter().flat_map(|source| &source.parts);
    let reasons = [
        (options.rows_needed.is_none(), "a run without --max_steps"),
        (options.test_split_size.is_some(), "--test_split_size"),
        (options.shuffle_dataset, "--shuffle_dataset"),
        (sources.iter().any(|source| source.fraction.is_some()), "a mixture's `fraction`"),
        (parts.any(|part| part.slice.without_count().is_none()), "a slice by percent or from the end"),
    ];
    reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
}

/// Returns ranges of the first files that hold the rows that `counter` asks for, or all rows if there are too
/// few.
pub(super) fn inputs<'a>(
    sources: &'a [Source],
    counter: &mut StreamCounter,
    cached_tokenizer: &CachedTokenizer,
    warnings: &mut Vec<String>,
) -> Result<Vec<InputRange<'a>>> {
    // Each range is a cached file that stays open, and a split may have thousands of shards.
    let maximum = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

    let mut inputs = Vec::new();
    for (index, source) in sources.iter().enumerate() {
        for part in &source.parts {
            // `wanted` holds the slice's rows, counted from the start of the current file.
            let mut wanted = part.slice.without_count().unwrap_or_default();
            for name in &part.names {
                if wanted.is_empty() || counter.has_enough() {
                    break;
                }
                let file = InputRange::new(index, source, source.fetch(name, warnings)?)?;
                let mut next = match wanted.start {
                    0 => 0,
                    start => start.min(count_rows(&file.files, &source.schema)?),
                };
                let mut has_ended = next < wanted.start;
                while !has_ended && next < wanted.end && !counter.has_enough() {
                    let range = next..wanted.end.min(next.saturating_add(counter.rows_to_read()));
                    let input = InputRange { slice: Slice::rows(range.clone()), ..file.clone() };
                    let rows = cached_tokenizer.rows(&input, &range)?;
                    counter.add(&rows);
                    (next, has_ended) = (next + rows.len(), rows.len() < range.len());
                    inputs.push(input);
                }
                wanted = wanted.start.saturating_sub(next)..wanted.end - next;
            }
        }
    }
    Ok(inputs)
}
