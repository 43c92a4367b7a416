//! Checks the GPU back end with no GPU: on the simulator, and against NVIDIA's real compilers.

use std::ffi::OsString;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::tools::{
    Binary, Python, Sampling, build_executable, cache, existing_file, lock_cache_entry, output, repository,
    run,
};

/// The simulator is one library that stands in for all of these.
const LIBRARIES: [&str; 5] =
    ["libcuda.so.1", "libnvrtc.so.13", "libcublasLt.so.13", "libcudnn.so.9", "libnccl.so.2"];

#[derive(clap::Args)]
pub(crate) struct SimulationOptions {
    #[command(flatten)]
    binary: Binary,
    #[command(flatten)]
    sampling: Sampling,
    /// Parts of the suite to run, by their names in interop/gpu/simulated.py [default: all]
    parts: Vec<String>,
    /// Run shardtune with these words, in place of the suite
    #[arg(last = true, value_name = "COMMAND")]
    words: Vec<OsString>,
}

#[derive(clap::Args)]
pub(crate) struct OfflineOptions {
    /// A build of crates/cuda/examples/offline.rs [default: one of this tree]
    #[arg(long, value_name = "PATH")]
    tool: Option<PathBuf>,
    #[command(flatten)]
    sampling: Sampling,
}

pub(crate) fn simulate(options: &SimulationOptions) -> Result<()> {
    let binary = options.binary.given_or_release()?;
    let python = Python::pinned()?;
    let simulator = simulator(&python)?;
    if options.words.is_empty() {
        let mut suite = python.module("gpu.simulated");
        options.sampling.apply(&mut suite).args(&options.parts);
        return run(suite.env("SHARDTUNE_BIN", binary).env("SHARDTUNE_SIMULATOR", simulator));
    }
    // shardtune replaces this process, so that signals and the exit status are its own.
    let error = Command::new(binary).args(&options.words).env("LD_LIBRARY_PATH", simulator).exec();
    Err(error).context("cannot start shardtune")
}

pub(crate) fn check_with_real_libraries(options: &OfflineOptions) -> Result<()> {
    let tool = match &options.tool {
        Some(path) => existing_file(path)?,
        None => build_executable(&["--package", "shardtune-cuda", "--example", "offline"])?,
    };
    let mut check = Python::pinned()?.module("gpu.offline");
    run(options.sampling.apply(&mut check).arg(tool))
}

/// Returns the folder that holds the simulator, which is built once for each state of its sources.
pub(crate) fn simulator(python: &Python) -> Result<PathBuf> {
    let files = fs::read_dir(repository().join("crates/cuda/simulator"))?;
    let mut files = files.map(|file| Ok(file?.path())).collect::<Result<Vec<_>>>()?;
    files.sort();
    let mut digest = DefaultHasher::new();
    files.iter().try_for_each(|file| fs::read(file).map(|bytes| bytes.hash(&mut digest)))?;
    let folder = cache()?.join(format!("gpu-sim-{:016x}", digest.finish()));
    let _lock = lock_cache_entry("gpu-sim")?;
    if folder.exists() {
        return Ok(folder);
    }

    eprintln!("Building the simulated GPUs in {}", folder.display());
    let wheels = output(python.command().args(["-c", "import nvidia; print(*nvidia.__path__)"]))?;
    let draft = tempfile::tempdir_in(cache()?)?;
    let mut compiler = Command::new("g++");
    compiler.args([
        "-std=c++20",
        "-O2",
        "-fopenmp-simd",
        "-shared",
        "-fPIC",
        "-fno-semantic-interposition",
        "-Wall",
        "-Wextra",
        "-Werror",
    ]);
    for package in ["cu13", "cudnn", "nccl"] {
        compiler.arg("-isystem").arg(Path::new(wheels.trim()).join(package).join("include"));
    }
    compiler.arg(format!("-DSIMULATOR_FOLDER=\"{}\"", folder.display()));
    compiler.args(files.iter().filter(|file| file.extension().is_some_and(|extension| extension == "cpp")));
    run(compiler.arg("-o").arg(draft.path().join("libsimulator.so")))
        .context("the simulator needs g++ 11 or later")?;
    fs::copy(repository().join("crates/cuda/simulator/device.h"), draft.path().join("device.h"))?;
    LIBRARIES.iter().try_for_each(|name| symlink("libsimulator.so", draft.path().join(name)))?;
    fs::rename(draft.path(), &folder)?;
    Ok(folder)
}
