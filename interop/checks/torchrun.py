"""Started as the ranks of a real torchrun, the binary ends on the weights that its own launcher gives."""

import socket
import sys

from support.harness import FIXTURES, Tally, run, scratch, sft, sft_command

CASE = FIXTURES / "llama"
RANKS = 3


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def main() -> None:
    flags = {
        "model_name_or_path": CASE / "model",
        "dataset_name": CASE / "train.jsonl",
        "max_length": 48,
        "max_steps": 3,
    }
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", f"--nproc_per_node={RANKS}"]
    torchrun += ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    tally = Tally()
    with scratch() as folder, tally.attempt("torchrun"):
        sft(output_dir=folder / "ours", num_processes=RANKS, **flags)
        run(torchrun + sft_command(output_dir=folder / "theirs", **flags))
        ours, theirs = ((folder / name / "model.safetensors").read_bytes() for name in ["ours", "theirs"])
        tally.expect(ours == theirs, f"{RANKS} ranks under torchrun give the same bytes")
    tally.exit()


if __name__ == "__main__":
    main()
