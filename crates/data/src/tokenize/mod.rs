//! The first pass of preparation: each row becomes its untruncated token ids and labels.
//!
//! ```text
//! workers ─► labels (preference) ─► chat template ─► encoder (piece_cache) ─► turn_mask
//! ```

mod added_tokens;
mod config;
mod encoder;
mod labels;
mod piece_cache;
mod preference;
mod template_path;
mod turn_mask;
mod workers;

pub use added_tokens::add_tokens;
pub(crate) use config::TokenizeConfig;
pub(crate) use labels::{IGNORE_INDEX, Labeler};
pub(crate) use workers::Workers;
