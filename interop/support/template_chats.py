"""Chats for the template check, and the forms of each that say the same.

Every text holds a sentinel: a word such as `Usr1`, whose first letters say whose text it is.
"""

import copy
import itertools
import json
import re
from collections.abc import Callable
from typing import Any

Row = dict[str, Any]

SENTINEL = re.compile(r"(?:Sys|Usr|Res|Def|Ans|Arg|Why|Old)\d")
# The sentinels of a reply, a call's argument, the last turn's reasoning, and an earlier turn's.
ASSISTANT_SENTINELS = ("Ans", "Arg", "Why", "Old")
AWKWARD = "<b>&amp; 'a' \"b\" C:\\dir {{ x }} %s é 数 🙂\u00a0\tend"
PARAMETERS = {
    "place": {"type": "string", "description": "A town <or> 'port'", "enum": ["Hull", "Zürich"]},
    "margin": {"type": "number", "description": "How exact", "default": 1e-7},
    "days": {"type": "array", "description": "When", "items": {"type": "integer"}},
    "notes": {"type": "array", "description": "Anything"},
}
FUNCTION = {
    "name": "Def1",
    "description": "Tomorrow's tide <in m> & wind",
    "parameters": {"type": "object", "properties": PARAMETERS, "required": ["place"]},
}
TOOLS = [{"type": "function", "function": FUNCTION}]


def turn(role: str, content: object, **more: object) -> Row:
    return {"role": role, "content": content, **more}


def parts(text: str) -> list[Row]:
    return [{"type": "text", "text": text}]


def tool_chat(arguments: object, result: object = "Res1", **text: str) -> Row:
    call = {"type": "function", "id": "call00001", "function": {"name": "Def1", "arguments": arguments}}
    messages = [
        turn("user", "Usr1"),
        {"role": "assistant", **text, "tool_calls": [call]},
        turn("tool", result, name="Def1", tool_call_id="call00001"),
        turn("assistant", "Ans2"),
    ]
    return {"messages": messages, "tools": TOOLS}


def exchanges(*texts: object) -> list[Row]:
    return [turn(role, text) for role, text in zip(itertools.cycle(["user", "assistant"]), texts)]


TWO_EXCHANGES = exchanges("Usr1", "Ans1", "Usr2", "Ans2")
REASONED = [turn("user", "Usr1"), turn("assistant", "Ans1", reasoning_content="Old1")]
CHATS: dict[str, Row] = {
    "one exchange": {"messages": exchanges("Usr1", "Ans1")},
    "two exchanges": {"messages": TWO_EXCHANGES},
    "system": {"messages": [turn("system", "Sys1"), *TWO_EXCHANGES]},
    "awkward characters": {"messages": exchanges(f" {AWKWARD} Usr1\n", f"\n{AWKWARD}\r\nAns1 ")},
    "typed parts": {"messages": [turn("system", parts("Sys1")), *exchanges(parts("Usr1"), parts("Ans1"))]},
    "no thinking": {"messages": TWO_EXCHANGES, "chat_template_kwargs": {"enable_thinking": False}},
    "reasoning": {"messages": [*REASONED, turn("user", "Usr2"), turn("assistant", "Ans2", reasoning_content="Why2")]},
    "inline reasoning": {"messages": exchanges("Usr1", "<think>\nWhy1\n</think>\n\nAns1")},
    "arguments as an object": tool_chat({"place": "Arg1 é", "margin": 1e-7, "days": [1, 2]}, content=""),
    "arguments as text": tool_chat('{"place": "Arg1"}'),
    "text beside a call": tool_chat({"place": "Arg1"}, content="Ans1"),
    "a result as an object": tool_chat({"place": "Arg1"}, result={"height": "Res1"}, content=""),
}


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def switch_parts(*roles: str) -> Callable[[Row], None]:
    def switch(row: Row) -> None:
        for message in row["messages"]:
            content = message.get("content")
            if message["role"] in roles and isinstance(content, str):
                message["content"] = parts(content)
            elif message["role"] in roles and isinstance(content, list) and len(content) == 1:
                message["content"] = content[0]["text"]

    return switch


def calling(row: Row) -> list[Row]:
    return [message for message in row["messages"] if "tool_calls" in message]


def switch_arguments(row: Row) -> None:
    for message in calling(row):
        function = message["tool_calls"][0]["function"]
        arguments = function["arguments"]
        function["arguments"] = json.loads(arguments) if isinstance(arguments, str) else as_json(arguments)


def unwrap_calls(row: Row) -> None:
    for message in calling(row):
        message["tool_calls"] = [{"id": call["id"], **call["function"]} for call in message["tool_calls"]]


def unwrap_tools(row: Row) -> None:
    if "tools" in row:
        row["tools"] = [tool["function"] for tool in row["tools"]]


def no_text(**content: str | None) -> Callable[[Row], None]:
    def replace(row: Row) -> None:
        for message in calling(row):
            if not message.get("content"):
                message.pop("content", None)
                message.update(content)

    return replace


def result_as_text(row: Row) -> None:
    for message in row["messages"]:
        if isinstance(message.get("content"), dict):
            message["content"] = as_json(message["content"])


def move_reasoning(to_content: Callable[[str, str], object]) -> Callable[[Row], None]:
    def move(row: Row) -> None:
        for message in row["messages"]:
            if "reasoning_content" in message:
                message["content"] = to_content(message.pop("reasoning_content"), message["content"])

    return move


def lift_reasoning(row: Row) -> None:
    for message in row["messages"]:
        if inline := re.fullmatch(r"<think>\n(.*)\n</think>\n\n(.*)", str(message.get("content"))):
            message["reasoning_content"], message["content"] = inline.groups()


# A form makes at most one change of each list.
CHANGES: list[list[Callable[[Row], None]]] = [
    [lift_reasoning],
    [
        move_reasoning(lambda why, text: f"<think>\n{why}\n</think>\n\n{text}"),
        move_reasoning(lambda why, text: [{"type": "thinking", "thinking": why}, *parts(text)]),
    ],
    [result_as_text],
    [switch_arguments],
    [no_text(), no_text(content=""), no_text(content=None)],
    [unwrap_calls],
    [unwrap_tools],
    *([switch_parts(role)] for role in ("user", "assistant", "system", "tool")),
]


def forms(row: Row) -> list[Row]:
    """Returns the row itself, and then each of its other forms once."""
    found = {as_json(row): row}
    for changes in CHANGES:
        for form, change in itertools.product(list(found.values()), changes):
            changed = copy.deepcopy(form)
            change(changed)
            found.setdefault(as_json(changed), changed)
    return list(found.values())
