"""Faults that the stand-in injects.

mode      none      behave
          hang      never answer and never apply; the connection closes when the fault ends
          slow      wait, then behave
          down      reset the connection without applying the request
          drop      apply the request, then reset the connection instead of answering
          garbage   answer 200 with a body that is not JSON, without applying the request
          stop      behave, but report that the user pressed Stop in the web page
          500, 429, 401, or any other status from 400 to 599: answer that, without applying
only      graphql, file_stream or upload (default: all three)
count     the fault ends after this many requests
seconds   the fault ends after this many seconds
delay     the wait of "slow", and the Retry-After of 429 (default 1)
"""

import re
import time
from typing import Any

from standins.wandb.validation import Json, fields, need

MODES = ("none", "hang", "slow", "down", "drop", "garbage", "stop")


class Faults:
    def __init__(self) -> None:
        self.current: Json = {"mode": "none"}

    def is_stop_pressed(self) -> bool:
        return bool(self.current["mode"] == "stop")

    def set(self, spec: Any) -> Json:
        fault = fields(spec, "mode", "only count seconds delay")
        fault["mode"] = mode = str(fault["mode"])
        need(mode in MODES or re.fullmatch(r"[45]\d\d", mode), f"unknown mode {mode!r}")
        need(fault.get("only") in (None, "graphql", "file_stream", "upload"), "unknown kind in only")
        need(
            all(type(fault.get(k, 0)) in (int, float) for k in ("count", "seconds", "delay")),
            "count, seconds and delay are numbers",
        )
        self.current = {**fault, "since": time.monotonic()}
        return {"mode": mode}

    def in_force(self, fault: Json) -> bool:
        return fault is self.current and time.monotonic() - fault["since"] < fault.get("seconds", 1e18)

    def take(self, kind: str | None) -> Json:
        """Returns the fault that the next request of this kind meets, and counts the request."""
        fault = self.current
        if fault["mode"] != "none" and not self.in_force(fault):
            fault = self.current = {"mode": "none"}
        if fault.get("only", kind) != kind or fault.get("count", 1) <= 0:
            return {"mode": "none"}
        if "count" in fault:
            fault["count"] -= 1
        return fault
