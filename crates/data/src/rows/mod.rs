//! Rows as people write them, brought to the form that a chat template renders, and checked to arrive whole.
//!
//! ```text
//! message (parts, tools), instruction, templates ─► Chat ─► form (found by probe) ─► chat template ─► content
//! ```

mod content;
mod form;
pub(crate) mod instruction;
pub(crate) mod meaning;
mod message;
mod parts;
mod probe;
mod renderer;
mod templates;
mod tools;
pub(crate) mod values;

pub(crate) use meaning::preference_pair;
pub(crate) use message::{
    is_messages, is_reply, is_result, is_system, messages, role, say, system_message, weight,
};
pub(crate) use renderer::Renderer;
pub(crate) use templates::{RowTemplates, list_names, propose_flags};
pub(crate) use tools::{tools, wrapped};
