//! Turns rows into tokens: file formats, chat templates, masks, packing and order. It knows nothing of models
//! or ranks.
//!
//! [`prepare()`] turns [`DataOptions`] into a cached file, which every rank maps as a [`Dataset`]:
//!
//! ```text
//! source ─► read ─► rows ─► tokenize (chat) ─► store ─► pack ─► store
//! ```
//!
//! `source` selects files, `read` splits them into records, and `rows` makes an example of each. `tokenize` gives an
//! example its ids and labels, with `chat` rendering the chat template. `pack` truncates, packs and shuffles.
//! In `rows`, `tokenize` and `pack`, a module `preference` does the same for the rows of DPO and KTO.

mod chat;
mod diagnostics;
mod display;
mod json;
mod options;
mod order;
mod pack;
mod prepare;
mod preview;
mod prompt;
mod read;
mod rows;
mod source;
mod store;
mod tokenize;

pub use chat::TemplateTime;
pub use options::{
    DataFiles, DataOptions, ModelLimits, Packing, RowKind, SourceOptions, Split, TemplateOverride, Truncation,
};
pub use order::{Sampling, epoch_order};
pub use pack::{Bucket, Statistics};
pub use prepare::{Prepared, check_no_overlap, prepare};
pub use preview::{DocumentPreview, Preview, PreviewStyle, RowPreview, TextSpan};
pub use prompt::{Prompt, PromptTokenizer, Tool, read_prompts, read_prompts_from, read_tools};
pub use source::ListRunFiles;
pub use store::cache_root;
pub use store::{Dataset, Row};
pub use tokenize::add_tokens;

/// The limit on one row, about four million tokens. Tokenizing takes a hundred times a row's size in memory.
const MAX_ROW_BYTES: usize = 16 << 20;
