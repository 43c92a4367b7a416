"""Generated preferences, and the row that each file format makes of one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Row = dict[str, Any]
Message = dict[str, str]


@dataclass(frozen=True)
class Pair:
    prompt: str
    chosen: str
    rejected: str
    # An earlier question and its answer. Only the conversational formats have them.
    history: tuple[tuple[str, str], ...] = ()
    # Whether an unpaired row holds the chosen answer, and so is desirable, or the rejected one.
    label: bool = True

    @property
    def completion(self) -> str:
        return self.chosen if self.label else self.rejected

    @property
    def turns(self) -> list[Message]:
        texts = [*(text for exchange in self.history for text in exchange), self.prompt]
        return [dict(role=("user", "assistant")[index % 2], content=text) for index, text in enumerate(texts)]


def reply(text: str) -> list[Message]:
    return [dict(role="assistant", content=text)]


def strings(pair: Pair) -> Row:
    return dict(prompt=pair.prompt, chosen=f" {pair.chosen}", rejected=f" {pair.rejected}")


def implicit_strings(pair: Pair) -> Row:
    return dict(chosen=f"{pair.prompt} {pair.chosen}", rejected=f"{pair.prompt} {pair.rejected}")


def messages(pair: Pair) -> Row:
    return dict(prompt=pair.turns, chosen=reply(pair.chosen), rejected=reply(pair.rejected))


def implicit_messages(pair: Pair) -> Row:
    return dict(chosen=pair.turns + reply(pair.chosen), rejected=pair.turns + reply(pair.rejected))


def labelled_strings(pair: Pair) -> Row:
    return dict(prompt=pair.prompt, completion=f" {pair.completion}", label=pair.label)


def labelled_messages(pair: Pair) -> Row:
    return dict(prompt=pair.turns, completion=reply(pair.completion), label=pair.label)


def alpaca_prompt(pair: Pair) -> Row:
    instruction, _, second_line = pair.prompt.partition("\n")
    return dict(instruction=instruction, input=second_line, history=pair.history)


def alpaca(pair: Pair) -> Row:
    return alpaca_prompt(pair) | dict(chosen=pair.chosen, rejected=pair.rejected)


def labelled_alpaca(pair: Pair) -> Row:
    return alpaca_prompt(pair) | dict(output=pair.completion, kto_tag=pair.label)


def sharegpt_turns(turns: list[Message]) -> list[Message]:
    return [{"from": dict(user="human", assistant="gpt")[turn["role"]], "value": turn["content"]} for turn in turns]


def sharegpt(pair: Pair) -> Row:
    chosen, rejected = sharegpt_turns(reply(pair.chosen) + reply(pair.rejected))
    return dict(conversations=sharegpt_turns(pair.turns), chosen=chosen, rejected=rejected)


def labelled_sharegpt(pair: Pair) -> Row:
    return dict(conversations=sharegpt_turns(pair.turns + reply(pair.completion)), kto_tag=pair.label)


def openai(pair: Pair) -> Row:
    outputs = dict(preferred_output=reply(pair.chosen), non_preferred_output=reply(pair.rejected))
    return dict(input=dict(messages=pair.turns), **outputs)


Format = Callable[[Pair], Row]
PAIRED: list[Format] = [strings, implicit_strings, messages, implicit_messages, alpaca, sharegpt, openai]
UNPAIRED: list[Format] = [labelled_strings, labelled_messages, labelled_alpaca, labelled_sharegpt]


def for_trl(form: Format) -> Format:
    """TRL reads neither LlamaFactory's files nor OpenAI's, so it gets the same rows as messages."""
    if form in (alpaca, sharegpt, openai):
        return messages
    return labelled_messages if form in (labelled_alpaca, labelled_sharegpt) else form
