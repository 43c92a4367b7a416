//! Rows to tokens: file formats, chat templates, masks, packing and order. Nothing here knows models or ranks.
//!
//! [`prepare`] turns [`DataOptions`] into a cached file, which every rank maps as a [`Dataset`]:
//!
//! ```text
//! source ─► read ─► example ─► label (rows, chat, encode) ─► store ─► arrange (pack) ─► store
//! └───────────────────────── tokenise ─────────────────────────────┘
//! ```

mod arrange;
mod cache;
mod chat;
mod convention;
mod encode;
mod example;
mod fields;
mod label;
mod memo;
mod options;
mod order;
mod pack;
mod prepare;
mod preview;
mod prompt;
mod read;
mod remarks;
mod rows;
mod sequence;
mod source;
mod statistics;
mod store;
mod tokenise;
mod turn_mask;

pub use cache::cache_root;
pub use chat::TemplateTime;
pub use convention::add_tokens;
pub use options::{DataFiles, DataOptions, ModelLimits, Packing, SourceOptions, Split, Truncation};
pub use order::{Sampling, epoch_order};
pub use prepare::{Prepared, check_no_overlap, prepare};
pub use preview::{DocumentPreview, Preview, PreviewStyle, RowPreview, TextSpan};
pub use prompt::Prompt;
pub use source::ListRunFiles;
pub use statistics::{Bucket, Statistics};
pub use store::{Dataset, Row};
