"""How the stand-in refuses a request that a correct client would not send."""

import base64
import json
from typing import Any

Json = dict[str, Any]

ENTITY = "test-entity"


class Refused(Exception):
    """A request that a correct client would not send. Its args are the message and the HTTP status."""


def need(condition: object, message: str, status: int = 400) -> None:
    if not condition:
        raise Refused(message, status)


def fields(given: Any, required: str, optional: str = "") -> Json:
    """Checks an input object's keys, and returns it without its nulls."""
    need(isinstance(given, dict), f"expected an object, got {given!r:.80}")
    unknown = set(given) - set(required.split()) - set(optional.split())
    need(not unknown, f"unknown fields {sorted(unknown)}")
    missing = [k for k in required.split() if given.get(k) is None]
    need(not missing, f"missing fields {missing}")
    return {k: v for k, v in given.items() if v is not None}


def json_object(text: Any, what: str) -> Json:
    """Parses a string that holds a JSON object, in which W&B allows bare NaN and Infinity."""
    need(isinstance(text, str), f"{what} must be a string that holds JSON")
    try:
        value = json.loads(text, parse_constant=lambda name: {"$float": name})
    except ValueError as e:
        raise Refused(f"{what} is not JSON: {e}", 400) from e
    need(isinstance(value, dict), f"{what} is not a JSON object")
    return dict(value)


def b64(digest: bytes) -> str:
    return base64.b64encode(digest).decode()
