//! Tests that drive the real binary. They form one executable, so that they are linked once and share the cores.
//!
//! `cargo test -p shardtune --test integration parity::` runs one module.

mod common;
#[path = "../../../hub/src/tests/server.rs"]
mod hub_server;
#[path = "../../../report/src/tests/server.rs"]
#[allow(dead_code, reason = "the report crate's own tests use the rest")]
mod wandb_server;

mod added_tokens;
mod base_identity;
mod checkpoints;
mod cli;
mod conversation;
mod corruption;
mod data;
mod devices;
mod early_stopping;
mod eval;
mod experts;
mod export_rounding;
mod format_v1;
mod generate;
mod hub;
mod launcher;
mod lora;
mod memory;
mod methods;
mod output_dir;
mod parity;
mod preferences;
mod public_commands;
mod quantization;
mod rendezvous;
mod report_page;
mod reporting;
mod samples;
mod sharing;
mod signals;
mod token_cache;
mod training;
mod upload;
mod wandb_sweeps;
mod wrappers;
