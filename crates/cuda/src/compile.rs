//! Compiles each instance of a kernel with NVRTC, once for each kind of GPU, and keeps the result on disk.

use std::ffi::{CStr, CString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::{fs, ptr};

use anyhow::{Context, Result};

use crate::api::{Loaded, Nvrtc, out_param, text};
use crate::codebooks;
use crate::launch::Kernel;

const COMMON: &str = concat!(include_str!("../kernels/common.cu"), include_str!("../kernels/functions.cu"));
const SOURCES: [&str; 19] = [
    include_str!("../kernels/activation.cu"),
    include_str!("../kernels/conv.cu"),
    include_str!("../kernels/cudnn_operands.cu"),
    include_str!("../kernels/decode_attention.cu"),
    include_str!("../kernels/delta_gates.cu"),
    concat!(include_str!("../kernels/tiles.cu"), include_str!("../kernels/delta_rule.cu")),
    include_str!("../kernels/dequantize.cu"),
    include_str!("../kernels/dora.cu"),
    include_str!("../kernels/elementwise.cu"),
    include_str!("../kernels/glu.cu"),
    concat!(include_str!("../kernels/tiles.cu"), include_str!("../kernels/grouped_matmul.cu")),
    include_str!("../kernels/loss.cu"),
    include_str!("../kernels/matmul.cu"),
    include_str!("../kernels/norm.cu"),
    include_str!("../kernels/optim.cu"),
    include_str!("../kernels/routing.cu"),
    include_str!("../kernels/sinks.cu"),
    include_str!("../kernels/sums.cu"),
    include_str!("../kernels/tiled_attention.cu"),
];
/// NVRTC 13.0 and older take a generic lambda for host code unless told otherwise. Warning 177 is of a constant
/// that this instance does not use.
const OPTIONS: [&CStr; 4] =
    [c"--std=c++17", c"--device-as-default-execution-space", c"--diag-suppress=177", c"--ptxas-options=-v"];

pub(crate) fn kernel_names() -> impl Iterator<Item = &'static str> {
    SOURCES.into_iter().flat_map(names_in)
}

/// A kernel's definition has a line that starts `KERNEL(threads) name(`.
fn names_in(source: &str) -> impl Iterator<Item = &str> {
    source
        .lines()
        .filter_map(|line| Some(line.strip_prefix("KERNEL(")?.split_once(") ")?.1.split_once('(')?.0))
}

fn source_of(kernel: &Kernel) -> String {
    let file = SOURCES.into_iter().find(|source| names_in(source).any(|name| name == kernel.name));
    let file = file.expect("every kernel that is launched has a definition");
    let tables = if file.contains(codebooks::USE) { codebooks::source() } else { String::new() };
    [COMMON, &tables, file].concat()
}

pub(crate) struct Compiler {
    pub(crate) nvrtc: &'static Loaded<Nvrtc>,
    pub(crate) capability: usize,
    /// The folder in which cubins are kept.
    pub(crate) cache: Option<PathBuf>,
}

/// The machine code of one kernel.
pub(crate) struct Cubin {
    /// The kernel's mangled name.
    pub(crate) symbol: CString,
    pub(crate) code: Vec<u8>,
}

impl Compiler {
    /// A cache that is damaged or cannot be written only costs time.
    pub(crate) fn cached(&self, kernel: &Kernel) -> Result<Cubin> {
        let Self { nvrtc, capability, cache } = self;
        let key = digest((source_of(kernel), kernel.to_string(), OPTIONS, nvrtc.version, &nvrtc.info.path));
        let path =
            cache.as_ref().map(|folder| folder.join(format!("{}-sm_{capability}-{key:016x}", kernel.name)));
        // A file holds the symbol with its closing zero, and then the code.
        if let Some(file) = path.as_deref().and_then(read)
            && let Ok(symbol) = CStr::from_bytes_until_nul(&file)
        {
            return Ok(Cubin { symbol: symbol.into(), code: file[symbol.count_bytes() + 1..].to_vec() });
        }
        let (cubin, _) = self.compile(kernel).with_context(|| {
            let (version, path) = (&nvrtc.info.version, nvrtc.info.path.display());
            format!("NVRTC {version} ({path}) cannot compile {kernel} for sm_{capability}; a newer one may")
        })?;
        if let Some(path) = path {
            _ = write(&path, &[cubin.symbol.as_bytes_with_nul(), &cubin.code].concat());
        }
        Ok(cubin)
    }

    /// Also returns the assembler's report of the kernel's registers and spills.
    pub(crate) fn compile(&self, kernel: &Kernel) -> Result<(Cubin, String)> {
        let nvrtc = &self.nvrtc.api;
        let (source, instance) = (CString::new(source_of(kernel))?, CString::new(kernel.to_string())?);
        let architecture = CString::new(format!("--gpu-architecture=sm_{}", self.capability))?;
        let options: Vec<_> = [&*architecture].into_iter().chain(OPTIONS).map(CStr::as_ptr).collect();
        // SAFETY: the strings outlive the calls, each buffer has the size that NVRTC asks for, and the symbol is copied
        // while the program lives.
        unsafe {
            let (name, none) = (c"shardtune.cu".as_ptr(), ptr::null());
            let mut program =
                out_param(|program| nvrtc.nvrtcCreateProgram(program, source.as_ptr(), name, 0, none, none))?;
            nvrtc.nvrtcAddNameExpression(program, instance.as_ptr())?;
            let compiled = nvrtc.nvrtcCompileProgram(program, options.len() as i32, options.as_ptr());
            let mut log = vec![0; out_param(|bytes| nvrtc.nvrtcGetProgramLogSize(program, bytes))? + 1];
            nvrtc.nvrtcGetProgramLog(program, log.as_mut_ptr())?;
            let log = text(log.as_ptr());
            compiled.with_context(|| log.trim().to_owned())?;
            let symbol = out_param(|symbol| nvrtc.nvrtcGetLoweredName(program, instance.as_ptr(), symbol))?;
            let symbol = CStr::from_ptr(symbol).to_owned();
            let mut code = vec![0_u8; out_param(|bytes| nvrtc.nvrtcGetCUBINSize(program, bytes))?];
            nvrtc.nvrtcGetCUBIN(program, code.as_mut_ptr().cast())?;
            nvrtc.nvrtcDestroyProgram(&mut program)?;
            Ok((Cubin { symbol, code }, log))
        }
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
