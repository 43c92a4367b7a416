"""With only the import changed, scripts in the form of TRL's quick starts give the command line's weights.

`installs` runs this with the Python of an installed wheel. The models and data sets that the scripts name are folders
of those names, which hold a tiny model and a few rows.
"""

import shutil
import sys
from pathlib import Path

from checks.manual import TEMPLATE
from support.harness import FIXTURES, REPOSITORY, Tally, flag_words, run, scratch

MODEL = "Qwen/Qwen3-0.6B"
CHATS, PAIRS = "trl-lib/Capybara", "trl-lib/ultrafeedback_binarized"
PLAIN = """
from trl import {name}Trainer
from datasets import load_dataset

trainer = {name}Trainer(model="{model}", train_dataset=load_dataset("{data}", split="train"))
trainer.train()
"""
LOADED = """
from datasets import load_dataset
from trl import {name}Config, {name}Trainer
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained("{model}")
tokenizer = AutoTokenizer.from_pretrained("{model}")
dataset = load_dataset("{data}", split="train")
args = {name}Config(output_dir="Qwen3-0.6B-{name}")
trainer = {name}Trainer(model=model, args=args, processing_class=tokenizer, train_dataset=dataset)
trainer.train()
"""
QUICK_STARTS = {"SFT": (PLAIN, CHATS), "DPO": (PLAIN, PAIRS), "KTO": (LOADED, PAIRS)}
ROWS = 10


def write_inputs(folder: Path) -> None:
    shutil.copytree(FIXTURES / "qwen3/model", folder / MODEL)
    (folder / MODEL / "chat_template.jinja").write_text(TEMPLATE)
    for name, example in ((CHATS, "lighthouse"), (PAIRS, "lighthouse-pairs")):
        rows = (REPOSITORY / "examples" / example / "train.jsonl").read_text().splitlines(keepends=True)
        (folder / name).mkdir(parents=True)
        (folder / name / "train.jsonl").write_text("".join(rows[:ROWS]))


def main() -> None:
    tally = Tally()
    binary = str(Path(sys.executable).with_name("shardtune"))
    with scratch() as folder:
        write_inputs(folder)
        # With no PATH, the package can find no binary but its own.
        env = {"HOME": str(folder), "PATH": "", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
        for name, (script, data) in QUICK_STARTS.items():
            with tally.attempt(name):
                script = script.format(name=name, model=MODEL, data=data).replace("from trl ", "from shardtune ")
                run([sys.executable, "-c", script], env, folder)
                flags = {"model_name_or_path": MODEL, "dataset_name": data, "output_dir": name}
                run([binary, name.lower(), *flag_words(flags)], env, folder)
                from_python, from_command, untrained = (
                    (folder / output / "model.safetensors").read_bytes()
                    for output in (f"Qwen3-0.6B-{name}", name, MODEL)
                )
                tally.expect(
                    from_python == from_command != untrained, f"{name}'s quick start gives the command's bytes"
                )
    tally.exit()


if __name__ == "__main__":
    main()
