//! The hub crate.
