//! Rows as people write them, brought to the form that a chat template renders, and checked to arrive whole.
//!
//! ```text
//! message (parts, tools), instruction, templates ─► Chat ─► form (found by probe) ─► chat template ─► content
//! ```

pub(crate) mod alpaca;
pub(crate) mod example;
pub(crate) mod fields;
pub(crate) mod messages;
mod refusals;
mod row_templates;

pub(crate) use crate::chat::tools::{tools, wrapped};
pub(crate) use messages::{
    is_messages, is_reply, is_result, is_system, messages, role, say, system_message, weight,
};
pub(crate) use refusals::preference_pair;
pub(crate) use row_templates::{RowTemplates, list_names, propose_flags};
