//! The second pass of preparation: tokenized rows are selected, truncated or packed, shuffled and counted.

mod statistics;
mod strategies;
mod truncate_and_pack;

pub use statistics::{Bucket, Statistics};
pub(crate) use truncate_and_pack::{PackOptions, PackSummary, StreamCounter, TokenizedPart};
