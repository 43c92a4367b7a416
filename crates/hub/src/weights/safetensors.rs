//! The header of a safetensors file: its length in eight bytes, then JSON that places each tensor.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use safetensors::tensor::Metadata;

use super::{StoredTensor, TRUNCATED};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The header's free-form `__metadata__` is added to `metadata`.
pub(super) fn index(
    file: &File,
    metadata: &mut HashMap<String, String>,
) -> Result<Vec<(String, StoredTensor)>> {
    let file_len = file.metadata()?.len();
    let mut header_len = [0; 8];
    file.read_exact_at(&mut header_len, 0).context(TRUNCATED)?;
    let header_len = u64::from_le_bytes(header_len);
    ensure!(header_len <= MAX_HEADER_BYTES.min(file_len - 8), TRUNCATED);
    let mut header = vec![0; header_len as usize];
    file.read_exact_at(&mut header, 8)?;
    let header: Metadata = serde_json::from_slice(&header).context("its header is damaged")?;
    let data_start = 8 + header_len;
    ensure!(header.data_len() as u64 == file_len - data_start, TRUNCATED);
    metadata.extend(header.metadata().clone().unwrap_or_default());

    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let first_byte = data_start + info.data_offsets.0 as u64;
        (
            name,
            StoredTensor { shape: info.shape.clone(), element_type: info.dtype, first_byte, strides: None },
        )
    });
    Ok(tensors.collect())
}
