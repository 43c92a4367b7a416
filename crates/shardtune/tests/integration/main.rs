//! Tests that drive the real binary. They form one executable, so that they are linked once and share the cores.
//!
//! `cargo test -p shardtune --test integration parity::` runs one module.

mod common;
#[path = "../../../hub/src/tests/server.rs"]
mod hub_server;
#[path = "../../../report/src/tests/server.rs"]
#[allow(dead_code, reason = "the report crate's own tests use the rest")]
mod wandb_server;

mod checkpoints;
mod cli;
mod damage;
mod data;
mod devices;
mod finished;
mod generate;
mod hub;
mod identity;
mod launcher;
mod lora;
mod memory;
mod one_folder;
mod parity;
mod released;
mod rendezvous;
mod replacement;
mod reporting;
mod reruns;
mod rounding;
mod signals;
mod token_cache;
mod tokens;
mod training;
mod upload;
mod users_files;
