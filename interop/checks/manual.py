"""Every shardtune command that the README, the docs and the examples show runs, word for word.

The models and data sets that they name are folders of those names, which hold a tiny model and a few rows.
"""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from standins.wandb.rig import StandIn
from support.harness import BINARY, FIXTURES, REPOSITORY, Tally, run, scratch

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "facebook/opt-350m", "Qwen/Qwen2.5-1.5B", "Qwen/Qwen2.5-7B"]
MODELS += ["openai/gpt-oss-20b", "my-sft-model"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
# The line on standard input is what a reader would type in a conversation.
PREAMBLE = 'shardtune() { "$0" "$@"; }; exec <<< "Who are you?"'
FROM_SOURCE = "cargo run --release -p shardtune --"


def commands(page: Path) -> Iterator[str]:
    text = page.read_text()
    blocks = (
        re.findall(r"^#   (.*)", text, re.M) if page.suffix == ".yaml" else re.findall(r"```sh(.*?)```", text, re.S)
    )
    for line in "\n".join(blocks).replace("\\\n", " ").replace(FROM_SOURCE, "shardtune").splitlines():
        # `cargo xtask cluster` has the second machine that such a command waits for.
        if line.startswith("shardtune ") and "--machine_rank" not in line:
            yield " ".join(line.split())


def write_shown_files(page: Path, folder: Path) -> None:
    """Writes the files that a page has its reader make with `cat`."""
    for name, text in re.findall(r"^cat > (\S+) <<'END'\n(.*?)^END$", page.read_text(), re.M | re.S):
        (folder / name).write_text(text)


def write_inputs(folder: Path, env: dict[str, str]) -> None:
    """Writes what a reader has after the README's example, and the files that the pages take for granted."""
    shutil.copytree(REPOSITORY / "examples", folder / "examples")
    for name in MODELS:
        shutil.copytree(FIXTURES / "llama/model", folder / name)
        (folder / name / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "timdettmers/openassistant-guanaco").mkdir(parents=True)
    for name in ("rows.jsonl", "timdettmers/openassistant-guanaco/train.jsonl"):
        shutil.copy(FIXTURES / "llama/train.jsonl", folder / name)
    shutil.copy(folder / "examples/lighthouse/train.jsonl", folder / "chats.jsonl")
    shutil.copy(folder / "examples/lighthouse-pairs/train.jsonl", folder / "pairs.jsonl")
    (folder / "quiz.csv").write_text("question,hint,right answer\nIs the tide in?,Look at the boats.,Not yet.\n")
    (folder / "job.yaml").write_text(f"model_name_or_path: {MODELS[0]}\ndataset_name: rows.jsonl\noutput_dir: job\n")
    run([BINARY, "sft", "--config", "examples/lighthouse.yaml"], env, folder)
    shutil.copytree(folder / "out", folder / "other-out")


def main() -> None:
    tally = Tally()
    pages = [
        REPOSITORY / "README.md",
        *sorted(REPOSITORY.glob("docs/*.md")),
        *sorted(REPOSITORY.glob("examples/*.yaml")),
    ]
    with scratch() as root:
        env = StandIn(root / "home").env
        write_inputs(root / "prepared", env)
        for page in pages:
            folder = shutil.copytree(root / "prepared", root / page.name)
            write_shown_files(page, folder)
            for command in commands(page):
                with tally.attempt(page.name):
                    run(["bash", "-c", f"{PREAMBLE}; {command}", BINARY], env, folder)
                    tally.expect(True, f"{page.name}: {command}")
    tally.exit()


if __name__ == "__main__":
    main()
