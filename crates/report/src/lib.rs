//! What a run says about itself, and everything that listens.
//!
//! Training appends [`Event`]s to a [`Journal`] and knows nothing else of this crate. The terminal, W&B,
//! TensorBoard and the HTML page all read that file, so none of them can delay or change a step.

mod event;
mod journal;
mod number;
mod sinks;

pub use event::{End, Event, Histogram, Histograms, Level, Log, Notice, Plan, Saved, Skipped, Start, Step};
pub use journal::Journal;
pub use number::number;
pub use sinks::{Sinks, Watch};
