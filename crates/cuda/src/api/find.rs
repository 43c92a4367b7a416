//! Finds NVIDIA's libraries, and says how to get those that are missing. Each is loaded once, for good.

use std::env;
use std::ffi::{CStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, OnceLock};

use anyhow::{Context, Result, anyhow, ensure};
use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};

use super::{CublasLt, Cudnn, Driver, Nccl, Nvrtc, out_param};

/// This is the first cuDNN that trains with windows and dropout together. 9.10.0 and 9.10.1 also have known faults.
const MIN_CUDNN_VERSION: usize = 91002;
const CUDA_MAJORS: [usize; 2] = [12, 13];

/// A loaded library's name, version and file.
#[derive(Clone, Debug)]
pub struct LibraryInfo {
    pub name: &'static str,
    pub version: String,
    pub path: PathBuf,
}

pub(crate) struct Loaded<T> {
    pub(crate) api: T,
    /// The version in the library's own encoding: 13020 is CUDA 13.2, and 92801 is cuDNN 9.28.1.
    pub(crate) version: usize,
    pub(crate) info: LibraryInfo,
    pub(crate) library: &'static Library,
}

/// The libraries that one GPU needs, all for the same major version of CUDA.
pub(crate) struct Toolkit {
    pub(crate) nvrtc: Loaded<Nvrtc>,
    pub(crate) cublas: Loaded<CublasLt>,
    pub(crate) cudnn: Loaded<Cudnn>,
}

pub(crate) fn driver() -> Result<&'static Loaded<Driver>> {
    static DRIVER: OnceLock<Result<Loaded<Driver>>> = OnceLock::new();
    once(&DRIVER, || {
        // The toolkit's folders hold only a stub of the driver, so this one is left to the system's loader.
        let library = open(Path::new("libcuda.so.1"))?;
        let api = Driver::load(library)?;
        // SAFETY: the call writes the version.
        let version = unsafe { out_param(|version| api.cuDriverGetVersion(version)) }? as usize;
        let info =
            library_info("NVIDIA driver", format!("for CUDA {}", cuda_version(version)), api.cuInit as _);
        Ok(Loaded { api, version, info, library })
    })
}

pub(crate) fn toolkit(driver_version: usize) -> Result<&'static Toolkit> {
    static TOOLKIT: OnceLock<Result<Toolkit>> = OnceLock::new();
    once(&TOOLKIT, || {
        let (driver, shown) = (driver_version / 1000, cuda_version(driver_version));
        ensure!(driver >= CUDA_MAJORS[0], "the NVIDIA driver is for CUDA {shown}; update it to 525 or later");
        let newest = driver.min(CUDA_MAJORS[1]);
        // cuDNN has one file name for both majors, and opens the other two for itself: so it decides the major.
        let cudnn = cudnn().map_err(|error| with_install_hint(error, newest))?;
        // SAFETY: it takes no arguments.
        let major = unsafe { (cudnn.api.cudnnGetCudartVersion)() } / 1000;
        if !(CUDA_MAJORS[0]..=newest).contains(&major) {
            let path = cudnn.info.path.display();
            return Err(with_install_hint(
                anyhow!("{path} is for CUDA {major}, and the driver for CUDA {shown}"),
                newest,
            ));
        }
        let rest = || Ok(Toolkit { nvrtc: nvrtc(major)?, cublas: cublas(major)?, cudnn });
        rest().map_err(|error| with_install_hint(error, major))
    })
}

pub(crate) fn nccl(toolkit: &Toolkit) -> Result<&'static Loaded<Nccl>> {
    static NCCL: OnceLock<Result<Loaded<Nccl>>> = OnceLock::new();
    let load = || {
        let (library, api) = find("libnccl.so.2", Nccl::load)?;
        // SAFETY: the call writes the version.
        let version = unsafe { out_param(|version| api.ncclGetVersion(version)) }? as usize;
        let info = library_info("NCCL", dotted(version), api.ncclGetErrorString as _);
        anyhow::Ok(Loaded { api, version, info, library })
    };
    let major = toolkit.nvrtc.version / 1000;
    once(&NCCL, || {
        load().map_err(|error| {
            anyhow!("several GPUs need NCCL, but {error:#}. Get it with `pip install nvidia-nccl-cu{major}`")
        })
    })
}

fn cudnn() -> Result<Loaded<Cudnn>> {
    let (library, api) = find("libcudnn.so.9", Cudnn::load)?;
    // SAFETY: it takes no arguments.
    let version = unsafe { (api.cudnnGetVersion)() };
    let info = library_info("cuDNN", dotted(version), api.cudnnGetVersion as _);
    let (path, oldest) = (info.path.display(), dotted(MIN_CUDNN_VERSION));
    ensure!(
        version >= MIN_CUDNN_VERSION,
        "{path} is cuDNN {}, and {oldest} or later is needed",
        info.version
    );
    Ok(Loaded { api, version, info, library })
}

pub(crate) fn nvrtc(major: usize) -> Result<Loaded<Nvrtc>> {
    let (library, api) = find(&format!("libnvrtc.so.{major}"), Nvrtc::load)?;
    let mut minor = 0;
    // SAFETY: the call writes both numbers.
    unsafe { out_param(|major| api.nvrtcVersion(major, &mut minor)) }?;
    let info = library_info("NVRTC", format!("{major}.{minor}"), api.nvrtcGetErrorString as _);
    // Some builds of NVRTC do not look in their own folder for their builtins.
    let builtins = info.path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
    if builtins.exists() {
        open(&builtins)?;
    }
    Ok(Loaded { api, version: major * 1000 + minor as usize * 10, info, library })
}

fn cublas(major: usize) -> Result<Loaded<CublasLt>> {
    let (library, api) = find(&format!("libcublasLt.so.{major}"), CublasLt::load)?;
    // SAFETY: it takes no arguments.
    let version = unsafe { (api.cublasLtGetVersion)() };
    let info = library_info("cuBLASLt", dotted(version), api.cublasLtGetVersion as _);
    Ok(Loaded { api, version, info, library })
}

fn with_install_hint(error: anyhow::Error, major: usize) -> anyhow::Error {
    let wheels = match major {
        12 => "nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12 nvidia-cudnn-cu12 nvidia-nccl-cu12",
        _ => "'nvidia-cuda-nvrtc==13.*' 'nvidia-cublas==13.*' nvidia-cudnn-cu13 nvidia-nccl-cu13",
    };
    let is_listed = env::var_os("LD_LIBRARY_PATH").is_some_and(|list| !list.is_empty());
    let caveat = if is_listed { "; a copy in LD_LIBRARY_PATH wins over those" } else { "" };
    anyhow!("{error:#}. Get NVIDIA's libraries with `pip install --upgrade {wheels}`{caveat}")
}

fn once<T>(cell: &'static OnceLock<Result<T>>, load: impl FnOnce() -> Result<T>) -> Result<&'static T> {
    cell.get_or_init(load).as_ref().map_err(|error| anyhow!("{error:#}"))
}

/// Searches from the most deliberate choice to the least. Python is started only if `LD_LIBRARY_PATH` lacks the file.
fn find<T>(file: &str, load: fn(&'static Library) -> Result<T>) -> Result<(&'static Library, T)> {
    static WHEELS: LazyLock<Vec<PathBuf>> = LazyLock::new(wheel_folders);
    let under = |variable, folder| Some(PathBuf::from(env::var_os(variable)?).join(folder));
    let listed = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let toolkits = [under("CONDA_PREFIX", "lib"), under("CUDA_HOME", "lib64"), under("CUDA_HOME", "lib")];
    let found = env::split_paths(&listed)
        .chain(std::iter::once_with(|| WHEELS.clone()).flatten())
        .chain(toolkits.into_iter().flatten())
        .chain([PathBuf::from("/usr/local/cuda/lib64")])
        .filter(|folder| folder.is_absolute())
        .map(|folder| folder.join(file))
        .find(|path| path.exists());
    let library = match &found {
        Some(path) => open(path)?,
        None => open(Path::new(file)).map_err(|_| {
            anyhow!(
                "{file} is not in LD_LIBRARY_PATH, the Python environment, CUDA_HOME or the system's folders"
            )
        })?,
    };
    let path = found.unwrap_or_else(|| file.into());
    Ok((library, load(library).with_context(|| format!("{} cannot be used", path.display()))?))
}

/// Lists the library folders of NVIDIA's wheels. Those of the environment that pip put this program in, which need not
/// be active, come before the active environment's.
fn wheel_folders() -> Vec<PathBuf> {
    let own = env::current_exe().ok().map(|program| program.with_file_name("python3"));
    let active =
        env::var_os("VIRTUAL_ENV").map_or("python3".into(), |root| Path::new(&root).join("bin/python"));
    own.into_iter().chain([active]).flat_map(importable_by).collect()
}

/// Lists every `nvidia/*/lib` on `python`'s `sys.path`, or nothing if there is no such Python.
fn importable_by(python: PathBuf) -> Vec<PathBuf> {
    let listing = Command::new(python).args(["-c", "import sys; print(*sys.path, sep='\\n')"]).output();
    let listing = listing.map(|output| output.stdout).unwrap_or_default();
    let roots = listing.split(|&byte| byte == b'\n').map(|line| Path::new(std::ffi::OsStr::from_bytes(line)));
    let packages = roots.filter_map(|root| root.join("nvidia").read_dir().ok()).flatten();
    packages.filter_map(|package| Some(package.ok()?.path().join("lib"))).collect()
}

fn open(path: &Path) -> Result<&'static Library> {
    // SAFETY: NVIDIA's libraries may be loaded at any time, from any thread.
    let library = unsafe { Library::open(Some(path), RTLD_LAZY | RTLD_LOCAL) };
    Ok(Box::leak(Box::new(library.with_context(|| format!("cannot load {}", path.display()))?)))
}

/// Finds a library's file from `function`, which is any of its functions.
fn library_info(name: &'static str, version: String, function: *const c_void) -> LibraryInfo {
    // SAFETY: the loader knows the file of a function that it gave us, and keeps that file's name.
    let path = unsafe {
        let mut symbol: libc::Dl_info = std::mem::zeroed();
        let known = libc::dladdr(function, &mut symbol) != 0;
        known.then(|| std::ffi::OsStr::from_bytes(CStr::from_ptr(symbol.dli_fname).to_bytes()).into())
    };
    LibraryInfo { name, version, path: path.unwrap_or_default() }
}

fn cuda_version(version: usize) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

fn dotted(version: usize) -> String {
    format!("{}.{}.{}", version / 10_000, version / 100 % 100, version % 100)
}
