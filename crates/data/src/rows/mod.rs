//! Rows in the formats that people write, each converted to an [`Example`].
//!
//! ```text
//! columns ─► schema ─► Fields ─► messages, alpaca, preference or row_templates ─► Example
//! ```

pub(crate) mod alpaca;
mod example;
mod fields;
mod messages;
mod preference;
mod prompt;
mod refusals;
mod row_templates;
mod schema;
mod suggest;

pub(crate) use example::{Example, Pretokenized, TrainOn};
pub(crate) use fields::{Field, Fields};
pub(crate) use preference::{Exchange, Preference, answer_name};
pub(crate) use prompt::{PromptKind, read_prompt};
pub(crate) use refusals::{MEDIA_REMEDY, is_media};
pub(crate) use schema::{Columns, Schema};
