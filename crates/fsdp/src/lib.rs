//! The fsdp crate.
