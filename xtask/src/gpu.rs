//! The GPU back end, with no GPU: on the simulator, and against the parts of NVIDIA's libraries that need none.

use std::ffi::OsString;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::tools::{Binary, Python, cache, executable, output, repository, run};

/// The simulator is all of these at once.
const LIBRARIES: [&str; 5] =
    ["libcuda.so.1", "libnvrtc.so.13", "libcublasLt.so.13", "libcudnn.so.9", "libnccl.so.2"];

#[derive(clap::Args)]
pub(crate) struct Simulation {
    #[command(flatten)]
    binary: Binary,
    /// Run the part of the suite that CI runs, which still reaches every kernel
    #[arg(long)]
    quick: bool,
    /// Parts of the suite to run, by their names in interop/gpu/simulated.py [default: all]
    parts: Vec<String>,
    /// Run shardtune with these words, in place of the suite
    #[arg(last = true, value_name = "COMMAND")]
    words: Vec<OsString>,
}

impl Simulation {
    pub(crate) fn run(self) -> Result<()> {
        let (binary, python) = (self.binary.built()?, Python::pinned()?);
        let simulator = simulator(&python)?;
        if self.words.is_empty() {
            let mut suite = python.module("gpu.simulated");
            suite.args(self.quick.then_some("--quick")).args(self.parts);
            return run(suite.env("SHARDTUNE_BIN", binary).env("SHARDTUNE_SIMULATOR", simulator));
        }
        // In this process's place, so that signals and the exit status are shardtune's own.
        Err(Command::new(binary).args(self.words).env("LD_LIBRARY_PATH", simulator).exec())
            .context("cannot start shardtune")
    }
}

pub(crate) fn check_with_real_libraries() -> Result<()> {
    let tool = executable(&["--package", "shardtune-cuda", "--example", "offline"])?;
    run(Python::pinned()?.module("gpu.offline").arg(tool))
}

/// The folder that holds it. It is built once for each state of its sources.
pub(crate) fn simulator(python: &Python) -> Result<PathBuf> {
    let files = fs::read_dir(repository().join("crates/cuda/simulator"))?;
    let mut files = files.map(|file| Ok(file?.path())).collect::<Result<Vec<_>>>()?;
    files.sort();
    let mut digest = DefaultHasher::new();
    files.iter().try_for_each(|file| fs::read(file).map(|bytes| bytes.hash(&mut digest)))?;
    let folder = cache()?.join(format!("gpu-sim-{:016x}", digest.finish()));
    if folder.exists() {
        return Ok(folder);
    }

    eprintln!("Building the simulated GPUs in {}", folder.display());
    let (wheels, draft) = (
        output(python.command().args(["-c", "import nvidia; print(*nvidia.__path__)"]))?,
        tempfile::tempdir_in(cache()?)?,
    );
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
    // Another build may have finished first, with the same result.
    fs::rename(draft.path(), &folder).or_else(|error| if folder.exists() { Ok(()) } else { Err(error) })?;
    Ok(folder)
}
