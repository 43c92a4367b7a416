//! The settings that TRL's `--accelerate_config` knows by name.

use std::path::Path;

use anyhow::{Result, anyhow};
use serde_json::{Map, Value};

/// Each has a name, a `distributed_type`, a number of processes and a ZeRO stage. All compute in bf16, and the two
/// for FSDP shard fully.
const PRESETS: [(&str, &str, u64, Option<u64>); 7] = [
    ("fsdp1", "FSDP", 8, None),
    ("fsdp2", "FSDP", 8, None),
    ("zero1", "DEEPSPEED", 8, Some(1)),
    ("zero2", "DEEPSPEED", 8, Some(2)),
    ("zero3", "DEEPSPEED", 8, Some(3)),
    ("multi_gpu", "MULTI_GPU", 8, None),
    ("single_gpu", "NO", 1, None),
];

/// Returns a preset's keys, as accelerate's file would give them. This is `None` if `path` is meant as a file.
pub(crate) fn read(path: &Path) -> Option<Result<Map<String, Value>>> {
    let name = path.to_str().filter(|name| !name.contains(['/', '.']) && !path.is_file())?;
    // Earlier releases of TRL had this prefix.
    let short_name = name.strip_prefix("deepspeed_").unwrap_or(name);
    let Some(&(_, engine, processes, stage)) = PRESETS.iter().find(|preset| preset.0 == short_name) else {
        let names = PRESETS.map(|preset| preset.0).join(", ");
        return Some(Err(anyhow!("{name:?} is neither a file nor one of the presets {names}")));
    };
    let keys: [(&str, Value); _] = [
        ("distributed_type", engine.into()),
        ("num_processes", processes.into()),
        ("zero_stage", stage.into()),
        ("mixed_precision", "bf16".into()),
    ];
    Some(Ok(keys.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()))
}
