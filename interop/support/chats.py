"""Made-up rows and a model for them, for the data check and the data benchmark."""

import json
import random
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import snapshot_download

Row = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = """the of and to in is that for it as was with be by on not he this are or his from at which but have an they
you were her she there been one all we their has would when if so no will shard gradient rank weight Paris Tuesday
don't it's WE'LL 3.14 2048 1,000,000 x86-64 café naïve Straße 数据 模型。 привет 🙂 (see [1]) "quoted" a/b foo_bar() ...
e\u0301 --flag <b>&amp;</b> {{braces}} C:\\dir""".split()
GAPS = [" "] * 12 + ["  ", "\n", "\n\n", ", ", ". ", "\t", " \n ", "\u00a0", "\r\n"]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "forecast",
            "description": "Tomorrow's weather <in °C> & wind",
            "parameters": {
                "type": "object",
                "properties": {
                    "place": {"type": "string", "description": "A town"},
                    "margin": {"type": "number", "description": "How exact"},
                },
                "required": ["place"],
            },
        },
    }
]


def make_chat_model(folder: Path) -> Path:
    """Writes a tiny Llama with the real tokenizer and template."""
    real = Path(snapshot_download(MODEL, allow_patterns=["*.json"]))
    config = transformers.AutoConfig.from_pretrained(real)
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, head_dim=8)
    config.update(sizes | dict(num_key_value_heads=2, initializer_range=0.2, dtype="float32"))
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(real / name, folder / name)
    return folder


def text(rng: random.Random, longest: int = 30) -> str:
    """Returns words and gaps chosen to trouble a tokenizer, sometimes with space at either end."""
    body = "".join(rng.choice(WORDS) + rng.choice(GAPS) for _ in range(rng.randint(1, longest)))
    return rng.choice(["", "", "", " ", "\n"]) + (body if rng.random() < 0.3 else body.rstrip())


def turn(role: str, content: str, **more: object) -> Row:
    return {"role": role, "content": content, **more}


def chat(rng: random.Random) -> list[Row]:
    turns = [turn("system", text(rng))] if rng.random() < 0.4 else []
    for _ in range(rng.randint(1, 3)):
        turns += [turn("user", text(rng)), turn("assistant", text(rng))]
    return turns


def tool_chat(rng: random.Random) -> Row:
    arguments = {"place": rng.choice(["Zürich", 'the "Loop"']), "margin": rng.choice([0.5, 1e-7, 2.0, 1e20])}
    call = {"type": "function", "function": {"name": "forecast", "arguments": arguments}}
    turns = [
        turn("user", text(rng)),
        turn("assistant", rng.choice(["", "Let me look."]), tool_calls=[call]),
        turn("tool", "12 degrees", name="forecast"),
        turn("assistant", text(rng)),
    ]
    return {"messages": turns, "tools": TOOLS}


def write_rows(path: Path, rows: Iterable[Row]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    return path
