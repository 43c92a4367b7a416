//! The second pass of preparation: tokenized rows are selected, truncated or packed, shuffled and counted.

mod preference;
mod rows;
mod statistics;
mod strategies;
mod stream_counter;
mod truncate_and_pack;

pub(crate) use rows::{PackSummary, TokenizedPart, TokenizedRows};
pub use statistics::{Bucket, Statistics};
pub(crate) use stream_counter::StreamCounter;
pub(crate) use truncate_and_pack::PackOptions;
