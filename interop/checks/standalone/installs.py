"""Both ways of installing give a binary that passes a parity case outside the checkout.

cargo installs the last commit, and the wheel is built from the files as they are. Both reuse the dependencies
in `target`.
"""

import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import transformers as hf

from reference.check_case import Case
from reference.make_case import make_case
from support.harness import INTEROP, RunFailed, Tally, run, scratch, sft_command

REPOSITORY = INTEROP.parent.resolve()
BUILD_SECONDS = 3600
UV = [sys.executable, "-m", "uv"]


def with_cargo(root: Path, env: dict[str, str]) -> None:
    # Cargo would take the working tree's built crates for the commit's, so it gets a copy of `target` without them.
    target = root.with_name("target")
    shutil.copytree(Path(env["CARGO_TARGET_DIR"]) / "release", target / "release")
    env = env | {"CARGO_TARGET_DIR": str(target), "CARGO_TERM_COLOR": "never"}
    run(["cargo", "clean", "--release", "--workspace"], env, REPOSITORY)
    command = ["cargo", "install", "--locked", "--git", REPOSITORY.as_uri(), "--root", str(root), "shardtune"]
    said = run(command, env, root.parent, BUILD_SECONDS)
    if said.count("Compiling shardtune") != len(list(REPOSITORY.glob("crates/*/Cargo.toml"))):
        raise RunFailed(f"cargo did not compile each of the commit's crates:\n{said[-2000:]}")


def with_pip(root: Path, env: dict[str, str]) -> None:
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
    command, env = [str(root / "bin/shardtune"), "doctor"], {"LD_LIBRARY_PATH": str(driver)}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as doctor:
        # The list of libraries comes before the checks, which real ones cannot pass on this driver.
        said = "".join(itertools.takewhile(lambda line: "CPU kernels" not in line, doctor.stdout or []))
        doctor.kill()
    for library in ("libnvrtc", "libcublasLt", "libcudnn", "libnccl"):
        found = any(str(root) in line and library in line for line in said.splitlines())
        tally.expect(found, f"the cuda extra's {library} is found" + ("" if found else f"\n{said}"))


def main() -> None:
    hf.logging.disable_progress_bar()
    tally = Tally()
    env = {name: value for name, value in os.environ.items() if not name.startswith(("CARGO_PKG_", "CARGO_MANIFEST_"))}
    env.setdefault("CARGO_TARGET_DIR", str(REPOSITORY / "target"))
    with scratch() as folder:
        expected = make_case("qwen3", 0, True, folder / "case")
        flags = expected["flags"] | expected["batch_flags"][2] | dict(num_processes=2, device="cpu")
        for install in (with_pip, with_cargo):
            name = install.__name__
            with tally.attempt(name):
                install(folder / name, env)
                command = sft_command(model_name_or_path="case/model", dataset_name="case/train.jsonl", **flags)
                command[0] = str(folder / name / "bin/shardtune")
                run([*command, "--output_dir", f"{name}-out"], {"HOME": str(folder)}, folder)
                worst = Case(folder / "case").judge(folder / f"{name}-out", bf16=False)[-1]
                tally.expect(worst.share <= 1, f"installed {name.replace('_', ' ')}: {str(worst)[5:]}")
        with tally.attempt("the cuda extra"):
            check_extra(folder / "with_pip", tally)
    tally.exit()


if __name__ == "__main__":
    main()
