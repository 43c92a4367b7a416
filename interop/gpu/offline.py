"""NVIDIA's real libraries accept the GPU back end's kernels and graphs, which needs no GPU.

    python -m gpu.offline TOOL      (crates/cuda/examples/offline.rs, built)

NVRTC compiles every kernel without spilling a register, and cuDNN turns our attention graphs into the same machine
code as those of NVIDIA's front end. Equal code says nothing of pointers or offsets: the simulator checks those.
"""

import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import nvidia

from support.harness import Tally, run, sample, scratch

HERE = Path(__file__).parent
WHEELS = Path(next(iter(nvidia.__path__)))
# The number of SMs and the shared memory that a block may ask for, by compute capability.
GPUS = {80: (108, 166912), 89: (128, 101376), 90: (132, 232448), 100: (148, 232448), 120: (170, 101376)}


class Attention(NamedTuple):
    capability: int
    heads: int
    kv_heads: int
    head_dim: int
    window: int = 0
    dropout: float = 0
    bottom_right: int = 0
    slots: int = 8
    length: int = 1024

    def words(self) -> list[str]:
        return [str(self.capability), properties(self.capability), *map(str, [*self[-2:], *self[1:-2]])]


ATTENTIONS = [
    Attention(90, 12, 2, 128),
    Attention(90, 16, 16, 64, dropout=0.1),
    Attention(90, 8, 2, 64, window=256, dropout=0.1),
    Attention(90, 4, 2, 72),
    Attention(90, 8, 2, 256, slots=13, length=1408),
    Attention(90, 12, 2, 128, slots=1, length=128),
    Attention(80, 12, 2, 128, slots=21, length=768),
    Attention(80, 12, 2, 128, window=256),
    Attention(89, 16, 16, 64, dropout=0.1),
    Attention(100, 12, 2, 128),
    Attention(120, 14, 2, 64),
    Attention(90, 12, 2, 128, bottom_right=1, length=1152),
    Attention(90, 8, 8, 256, window=256, bottom_right=1),
    Attention(90, 4, 2, 72, window=70, bottom_right=1, slots=1, length=128),
    Attention(80, 12, 2, 128, bottom_right=1),
    Attention(89, 16, 16, 64, window=256, bottom_right=1),
    Attention(100, 12, 2, 128, window=256, bottom_right=1),
    Attention(120, 14, 2, 64, bottom_right=1),
]


def properties(capability: int) -> str:
    """Returns cuDNN's description of a GPU. The format is undocumented, which is one reason to pin cuDNN."""
    processors, shared = GPUS[capability]
    return json.dumps({
        "deviceVer": 10 * capability, "multiProcessorCount": processors, "maxSharedMemoryPerBlockOptin": shared,
        "maxGridSize": [2**31 - 1, 65535, 65535], "maxBlockSize": [1024, 1024, 64], "regsPerBlock": 65536,
        "warpSize": 32, "maxSharedMemoryPerBlock": 49152, "reservedSharedMemoryPerBlock": 1024,
        "oversizedSharedMemoryPerBlock": 0, "maxRegistersPerSM": 65536, "maxCtasPerSM": 32,
        "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "pciDeviceId": 0, "isTccDriver": 0,
        "supportCoopLaunch": 1, "totalGlobalMem": 80 << 30, "smClockRateKHz": 1980000, "memClockRateKHz": 2619000,
        "memoryBusWidth": 5120, "l2CacheSize": 50 << 20, "cudaDeviceId": 0, "driverVer": 13020, "deviceName": "GPU",
    })  # fmt: skip


def build_mock_driver(folder: Path) -> None:
    mock = HERE / "mock_driver.c"
    declared = run(["cc", "-E", "-P", "-D__CUDA_API_VERSION_INTERNAL", str(WHEELS / "cu13/include/cuda.h")])
    others = set(re.findall(r"\b(cu[A-Z]\w+) *\(", declared)) - set(re.findall(r"int (cu\w+)\(", mock.read_text()))
    # 34 says that the driver is a stub.
    (folder / "others.c").write_text("".join(f"int {name}(void) {{ return 34; }}\n" for name in sorted(others)))
    run(["cc", "-shared", "-fPIC", str(mock), "others.c", "-o", "libcuda.so.1"], cwd=folder)


def check_libraries(tool: str, tally: Tally) -> None:
    with tally.attempt("finding the libraries"):
        paths = run([tool, "libraries"], {"PATH": str(Path(sys.executable).parent)}).splitlines()
        found = len(paths) == 4 and all(Path(path).is_relative_to(WHEELS) for path in paths)
        tally.expect(found, f"Python's wheels are found and have every function: {[Path(p).name for p in paths]}")


def check_kernels(tool: str, env: dict[str, str], folder: Path, tally: Tally) -> None:
    names = set(run([tool, "names"]).split())
    # Users have older compilers than the pinned one, and those accept less.
    for major, capability in [(12, 90), *sample([(13, 80), (13, 90), (13, 100)], 1, "architectures")]:
        with tally.attempt(what := f"NVRTC {major} for sm_{capability}"):
            log = run([tool, "kernels", str(major), str(capability), str(folder)], env, timeout=1200)
            pattern = r"^kernel (.*?)$.*?(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill"
            found = re.findall(pattern, log, re.MULTILINE | re.DOTALL)
            spilled = [kernel for kernel, *sizes in found if any(map(int, sizes))]
            missed = names - {kernel.partition("<")[0] for kernel, *_ in found}
            max_registers = max(map(int, re.findall(r"Used (\d+) registers", log)))
            tally.expect(
                not missed and not spilled and "warning" not in log,
                f"{what}: {len(found)} instances of {len(names) - len(missed)} of {len(names)} kernels "
                f"compile with at most {max_registers} registers; stack or spills in {spilled or 'none'}",
            )


def machine_code(command: list[str], env: dict[str, str]) -> list[str]:
    return sorted(line for line in run(command, env).splitlines() if line.startswith("code "))


def check_attention(tool: str, env: dict[str, str], tally: Tally) -> None:
    planners = [[tool, "attention"], [sys.executable, str(HERE / "front_end.py")]]
    attentions = sample(ATTENTIONS, 3, "attention graphs")
    with ThreadPoolExecutor(2) as pool:
        plans = [[pool.submit(machine_code, p + attention.words(), env) for p in planners] for attention in attentions]
        for attention, both in zip(attentions, plans, strict=True):
            with tally.attempt(str(attention)):
                ours, theirs = (plan.result() for plan in both)
                difference = "".join(f"\n  {line}" for line in sorted(set(ours) ^ set(theirs)))
                claim = f"{attention}: {len(ours)} kernels, the same as the front end's{difference}"
                tally.expect(ours == theirs and len(ours) >= 2, claim)


def main() -> None:
    tally = Tally()
    check_libraries(sys.argv[1], tally)
    with scratch() as folder:
        build_mock_driver(folder)
        path = os.pathsep.join(map(str, [folder, WHEELS / "cu13/lib", WHEELS / "cudnn/lib", WHEELS / "cuda_nvrtc/lib"]))
        env = os.environ | {"LD_LIBRARY_PATH": path}
        check_kernels(sys.argv[1], env, folder, tally)
        check_attention(sys.argv[1], env, tally)
    tally.exit()


if __name__ == "__main__":
    main()
