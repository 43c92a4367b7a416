"""The example notebook runs under a real Jupyter kernel, and interrupting a cell there saves the run.

`installs` runs this with the Python of an installed wheel. A quick run gives the model's name to a tiny one.
"""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

from checks.manual import TEMPLATE
from support.harness import FIXTURES, QUICK, REPOSITORY, Tally, events, scratch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CELL_SECONDS = 900
ENDLESS = f"""
from shardtune import SFTConfig, SFTTrainer
config = SFTConfig("interrupted", num_processes=2, max_steps=1_000_000, max_length=16)
SFTTrainer("{FIXTURES}/llama/model", config, train_dataset="{FIXTURES}/llama/train.jsonl").train()
"""


def check_example(folder: Path, tally: Tally) -> None:
    if QUICK:
        shutil.copytree(FIXTURES / "llama/model", folder / MODEL)
        (folder / MODEL / "chat_template.jinja").write_text(TEMPLATE)
    notebook = nbformat.read(folder / "lighthouse.ipynb", as_version=4)
    NotebookClient(notebook, timeout=CELL_SECONDS, resources={"metadata": {"path": str(folder)}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]

    plan = events(folder / "out", "start")[0]["plan"]
    tally.expect(plan["ranks"] == 2 and events(folder / "out", "end")[0]["exit_code"] == 0, "it trains on two ranks")
    full_bar = f'<progress value="{plan["steps"]}" max="{plan["steps"]}"'
    tally.expect(any(full_bar in output.get("data", {}).get("text/html", "") for output in outputs), "its bar fills")
    printed = "".join(output.get("text", "") for output in outputs)
    (line,) = (line for line in printed.splitlines() if line.startswith("eval_loss went from"))
    before, after = (float(word) for word in line.split()[3::2])
    tally.expect(after < before, line)
    tally.expect("tokens a second" in printed, "the result generates")


def check_interrupt(folder: Path, tally: Tally) -> None:
    manager, client = start_new_kernel(cwd=str(folder))
    was_interrupted = False

    def interrupt_in_training(message: dict[str, Any]) -> None:
        nonlocal was_interrupted
        if not was_interrupted and "loss" in message["content"].get("data", {}).get("text/plain", ""):
            was_interrupted = True
            manager.interrupt_kernel()

    try:
        reply = client.execute_interactive(ENDLESS, timeout=CELL_SECONDS, output_hook=interrupt_in_training)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    out = folder / "interrupted"
    is_saved = (out / f"checkpoint-{events(out, 'step')[-1]['step']}").is_dir()
    tally.expect(reply["content"]["ename"] == "KeyboardInterrupt" and is_saved, "an interrupt saves the last step")


def main() -> None:
    tally = Tally()
    with scratch() as root:
        folder = shutil.copytree(REPOSITORY / "examples", root / "examples")
        os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"
        # None of the user's own kernels or IPython settings may take part.
        os.environ.update(JUPYTER_DATA_DIR=str(root / "jupyter"), IPYTHONDIR=str(root / "ipython"))
        os.environ.update(HF_DATASETS_CACHE=str(root / "datasets"), SHARDTUNE_CACHE=str(root / "cache"))
        os.environ.update({"CUDA_VISIBLE_DEVICES": ""} | ({"HF_HUB_OFFLINE": "1"} if QUICK else {}))
        for check in (check_example, check_interrupt):
            with tally.attempt(check.__name__):
                check(folder, tally)
    tally.exit()


if __name__ == "__main__":
    main()
