//! What the tasks share.

mod cargo;
mod cases;
mod json;
mod paths;
mod process;
mod python;
mod sampling;
mod workloads;

pub(crate) use cargo::{Binary, build_executable, cargo, existing_file};
pub(crate) use cases::{copy_model_with_dropout, parity_cases};
pub(crate) use json::{journal_events, json_lines, read_json};
pub(crate) use paths::{cache, fixtures, lock_cache_entry, repository};
pub(crate) use process::{output, run};
pub(crate) use python::Python;
pub(crate) use sampling::{Sampling, run_seed};
pub(crate) use workloads::Workloads;
