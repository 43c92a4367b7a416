"""Both ways of installing give a binary that passes a parity case outside the checkout, and the wheel's Python
package passes its tests, TRL's quick starts and the example notebook.

cargo installs the last commit, and the wheel is built from the files as they are. Both reuse the dependencies
in `target`. A quick run builds in the dev profile, whose dependencies `cargo test` has compiled.
"""

import itertools
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import transformers as hf

from reference.check_case import Case
from support.harness import FIXTURES, QUICK, REPOSITORY, RunFailed, Tally, run, scratch, sft_command

BUILD_SECONDS = 3600
UV = [sys.executable, "-m", "uv"]


def with_cargo(root: Path, env: dict[str, str]) -> None:
    # Cargo would take the working tree's built crates for the commit's, so it gets a copy of `target` without them.
    target, profile = root.with_name("target"), "debug" if QUICK else "release"
    own = shutil.ignore_patterns("*shardtune*", "integration-*", "xtask*", "readers*", "examples", "incremental")
    shutil.copytree(Path(env["CARGO_TARGET_DIR"]) / profile, target / profile, ignore=own)
    env = env | {"CARGO_TARGET_DIR": str(target), "CARGO_TERM_COLOR": "never"}
    command = ["cargo", "install", "--locked", "--git", REPOSITORY.as_uri(), "--root", str(root), "shardtune"]
    printed = run(command + ["--debug"] * QUICK, env, root.parent, BUILD_SECONDS)
    if printed.count("Compiling shardtune") != len(list(REPOSITORY.glob("crates/*/Cargo.toml"))):
        raise RunFailed(f"cargo did not compile each of the commit's crates:\n{printed[-2000:]}")


def with_pip(root: Path, env: dict[str, str]) -> None:
    if QUICK:
        env = env | {"MATURIN_PEP517_ARGS": "--profile dev --strip"}
    wheels = root.with_name("wheels")
    run([*UV, "build", "--wheel", "--out-dir", str(wheels)], env, REPOSITORY, BUILD_SECONDS)
    (wheel,) = wheels.glob("*.whl")
    run([sys.executable, "-m", "venv", str(root)])
    run([str(root / "bin/pip"), "install", "--no-index", str(wheel)], {})
    # uv links the gigabytes from its cache, where pip would download them again.
    run([*UV, "pip", "install", "--python", str(root), f"{wheel}[cuda]"], timeout=BUILD_SECONDS)


def check_extra(root: Path, tally: Tally) -> None:
    """Only the driver is simulated, so the other libraries can come from nowhere but the extra."""
    driver = root.with_name("driver")
    driver.mkdir()
    (driver / "libcuda.so.1").symlink_to(Path(os.environ["SHARDTUNE_SIMULATOR"]) / "libcuda.so.1")
    command = [str(root / "bin/shardtune"), "doctor"]
    env = {"LD_LIBRARY_PATH": str(driver)}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as doctor:
        # The list of libraries comes before the checks, which real ones cannot pass on this driver.
        printed = "".join(itertools.takewhile(lambda line: "CPU kernels" not in line, doctor.stdout or []))
        doctor.kill()
    for library in ("libnvrtc", "libcublasLt", "libcudnn", "libnccl"):
        found = any(str(root) in line and library in line for line in printed.splitlines())
        tally.expect(found, f"the cuda extra's {library} is found" + ("" if found else f"\n{printed}"))


def check_package(root: Path, tally: Tally) -> None:
    """The wheel's environment gets the pinned libraries by a path, which is quicker than installing them again."""
    (packages,) = root.glob("lib/python*/site-packages")
    (packages / "pinned.pth").write_text(sysconfig.get_path("purelib"))
    env = {name: value for name, value in os.environ.items() if name != "SHARDTUNE_BIN"} | {"OMP_NUM_THREADS": "1"}
    checks = {
        "the package's tests": ["pytest", "--quiet", "-p", "no:cacheprovider", str(REPOSITORY / "python/tests")],
        "the quick starts": ["checks.standalone.quick_starts"],
        "the notebook": ["checks.standalone.notebook"],
    }
    for name, module in checks.items():
        with tally.attempt(name):
            printed = run([str(root / "bin/python"), "-m", *module], env, root.parent, BUILD_SECONDS)
            tally.expect(True, f"{name}: {printed.splitlines()[-1]}")


def main() -> None:
    hf.logging.disable_progress_bar()
    tally = Tally()
    env = {name: value for name, value in os.environ.items() if not name.startswith(("CARGO_PKG_", "CARGO_MANIFEST_"))}
    env.setdefault("CARGO_TARGET_DIR", str(REPOSITORY / "target"))
    with scratch() as folder:
        case = Case(shutil.copytree(FIXTURES / "qwen3", folder / "case"))
        for install in (with_pip, with_cargo):
            name = install.__name__
            with tally.attempt(name):
                install(folder / name, env)
                command = sft_command(num_processes=2, device="cpu", **case.flags(2))
                command[0] = str(folder / name / "bin/shardtune")
                run([*command, "--output_dir", f"{name}-out"], {"HOME": str(folder)}, folder)
                worst = case.compare(folder / f"{name}-out", bf16=False)[-1]
                tally.expect(worst.ratio <= 1, f"installed {name.replace('_', ' ')}: {worst.details()}")
        with tally.attempt("the cuda extra"):
            check_extra(folder / "with_pip", tally)
        with tally.attempt("the Python package"):
            check_package(folder / "with_pip", tally)
    tally.exit()


if __name__ == "__main__":
    main()
