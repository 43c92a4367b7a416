//! Compiles our kernels with NVRTC, once for each kind of GPU, and keeps the result on disk.

use std::ffi::{CStr, CString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::Path;
use std::{fs, ptr};

use anyhow::{Context, Result};

use crate::api::{Loaded, Nvrtc, out_param, text};

const SOURCE: &str = concat!(
    include_str!("../kernels/common.cu"),
    include_str!("../kernels/elementwise.cu"),
    include_str!("../kernels/reductions.cu"),
    include_str!("../kernels/attention.cu"),
);
const OPTIONS: [&CStr; 2] = [c"--std=c++17", c"--ptxas-options=-v"];

pub(crate) fn kernel_names() -> impl Iterator<Item = &'static str> {
    SOURCE.lines().filter_map(|line| Some(line.strip_prefix("KERNEL ")?.split_once('(')?.0))
}

/// Returns the cubin for sm_`capability`. A cache that is damaged or cannot be written only costs time.
pub(crate) fn cached(nvrtc: &Loaded<Nvrtc>, capability: usize, cache: Option<&Path>) -> Result<Vec<u8>> {
    let name =
        format!("sm_{capability}-{:016x}.cubin", digest((SOURCE, OPTIONS, nvrtc.version, &nvrtc.info.path)));
    let path = cache.map(|folder| folder.join(name));
    if let Some(code) = path.as_deref().and_then(read) {
        return Ok(code);
    }
    let (code, _) = compile(&nvrtc.api, capability).with_context(|| {
        let (version, path) = (&nvrtc.info.version, nvrtc.info.path.display());
        format!("NVRTC {version} ({path}) cannot compile for sm_{capability}; a newer one may")
    })?;
    _ = path.map(|path| write(&path, &code));
    Ok(code)
}

/// Returns the cubin, and the assembler's report of each kernel's registers and spills.
pub(crate) fn compile(nvrtc: &Nvrtc, capability: usize) -> Result<(Vec<u8>, String)> {
    let source = CString::new(SOURCE)?;
    let architecture = CString::new(format!("--gpu-architecture=sm_{capability}"))?;
    let options = [architecture.as_ptr(), OPTIONS[0].as_ptr(), OPTIONS[1].as_ptr()];
    // SAFETY: the strings outlive the calls, and each buffer has the size that NVRTC asks for.
    unsafe {
        let (name, none) = (c"shardtune.cu".as_ptr(), ptr::null());
        let mut program =
            out_param(|program| nvrtc.nvrtcCreateProgram(program, source.as_ptr(), name, 0, none, none))?;
        let compiled = nvrtc.nvrtcCompileProgram(program, options.len() as i32, options.as_ptr());
        let mut log = vec![0; out_param(|bytes| nvrtc.nvrtcGetProgramLogSize(program, bytes))? + 1];
        nvrtc.nvrtcGetProgramLog(program, log.as_mut_ptr())?;
        let log = text(log.as_ptr());
        compiled.with_context(|| log.trim().to_owned())?;
        let mut code = vec![0_u8; out_param(|bytes| nvrtc.nvrtcGetCUBINSize(program, bytes))?];
        nvrtc.nvrtcGetCUBIN(program, code.as_mut_ptr().cast())?;
        nvrtc.nvrtcDestroyProgram(&mut program)?;
        Ok((code, log))
    }
}

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A cache file ends in a checksum, because the driver trusts what it is given. The checksum covers the file's name, so
/// that the code for one GPU or source does not pass for another's.
fn checksum(path: &Path, code: &[u8]) -> [u8; 8] {
    digest((path.file_name(), code)).to_le_bytes()
}

fn read(path: &Path) -> Option<Vec<u8>> {
    let file = fs::read(path).ok()?;
    let (code, stored) = file.split_last_chunk()?;
    (checksum(path, code) == *stored).then(|| code.to_vec())
}

fn write(path: &Path, code: &[u8]) -> Result<()> {
    let folder = path.parent().context("the cache is not a folder")?;
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[code, &checksum(path, code)].concat())?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_cache_file_is_not_used() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("kernels/code");
        write(&path, b"machine code").unwrap();
        assert_eq!(read(&path).unwrap(), b"machine code");
        let whole = fs::read(&path).unwrap();
        for len in [0, 5, whole.len() - 1] {
            fs::write(&path, &whole[..len]).unwrap();
            assert_eq!(read(&path), None);
        }
        for at in 0..whole.len() {
            let mut damaged = whole.clone();
            damaged[at] ^= 1;
            fs::write(&path, damaged).unwrap();
            assert_eq!(read(&path), None);
        }
    }

    #[test]
    fn a_cache_file_under_another_name_is_not_used() {
        let folder = tempfile::tempdir().unwrap();
        let [ours, theirs] = ["sm_80.cubin", "sm_90.cubin"].map(|name| folder.path().join(name));
        write(&theirs, b"machine code").unwrap();
        fs::rename(theirs, &ours).unwrap();
        assert_eq!(read(&ours), None);
    }
}
