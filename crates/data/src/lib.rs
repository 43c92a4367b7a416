//! Rows to tokens: file formats, chat templates, masks, packing and order.

mod options;
mod order;

pub use options::{DataFiles, DataOptions, Limits, Packing, SourceOptions, Split, Truncation};
pub use order::{Sampling, epoch_order};
