//! Renders a chat to the same text as transformers' `apply_chat_template`, and checks that no content is lost.
//!
//! ```text
//! Chat ─► form (found by form_probe) ─► template (run with python's semantics) ─► lost_content
//! └──────────────────────────────────── renderer ─────────────────────────────────────────────┘
//! ```

mod clock;
mod form;
mod form_probe;
mod lost_content;
pub(crate) mod message;
mod python;
mod renderer;
mod template;
pub(crate) mod tools;

pub use clock::TemplateTime;
pub(crate) use python::environment;
pub(crate) use renderer::Renderer;
pub(crate) use template::Template;
