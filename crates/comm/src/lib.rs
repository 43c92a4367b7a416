//! The comm crate.
