"""Shows the binary's lines, with a progress bar in a notebook or a terminal."""

from __future__ import annotations

import datetime
import html
import shutil
import sys
import time
from typing import Any

from ._journal import Event

REDRAW_SECONDS = 0.2
BAR_WIDTH = 24
CLEAR_LINE = "\r\x1b[K"


class Progress:
    def __init__(self, wants_bar: bool) -> None:
        ipython = sys.modules.get("IPython")
        self._is_notebook = wants_bar and ipython is not None and hasattr(ipython.get_ipython(), "kernel")
        self._is_terminal = wants_bar and not self._is_notebook and sys.stderr.isatty()
        self._display: Any = None
        self._first_step = self._steps = 0
        self._step_seconds = 0.0
        # The work that is done, all of it, and the text beside the bar.
        self._bar: tuple[int, int, str] | None = None
        self._drawn: tuple[int, int, str] | None = None
        self._drawn_at = 0.0

    def observe(self, event: Event) -> None:
        if event["event"] == "start":
            self._first_step, self._steps = event["resumed_from"] or 0, event["plan"]["steps"]
            self._step_seconds = 0.0
            self._bar = (self._first_step, self._steps, f"step {self._first_step}/{self._steps}")
        elif event["event"] == "reference":
            self._bar = (event["rows_done"], event["rows"], f"reference {event['rows_done']}/{event['rows']}")
        elif event["event"] == "step":
            step = event["step"]
            self._step_seconds += event["seconds"]
            left = self._step_seconds / (step - self._first_step) * (self._steps - step)
            text = f"step {step}/{self._steps}  epoch {event['epoch']:.2f}  loss {event['loss']:.4f}"
            self._bar = (step, self._steps, f"{text}  {datetime.timedelta(seconds=round(left))} left")

    def show(self, output: str, notes: str) -> None:
        if output or notes:
            self._erase()
            for stream, text in ((sys.stderr, notes), (sys.stdout, output)):
                stream.write(text)
                stream.flush()
        if time.monotonic() - self._drawn_at > REDRAW_SECONDS:
            self._draw()

    def close(self) -> None:
        """A notebook keeps the bar's last state."""
        self._draw()
        self._erase()

    def _erase(self) -> None:
        if self._is_terminal and self._drawn is not None:
            sys.stderr.write(CLEAR_LINE)
            sys.stderr.flush()
            self._drawn = None

    def _draw(self) -> None:
        if self._bar is None or self._bar == self._drawn:
            return
        self._drawn, self._drawn_at = self._bar, time.monotonic()
        done, total, text = self._bar
        if self._is_notebook:
            bar = f'<progress value="{done}" max="{total}" style="width: 300px"></progress> {html.escape(text)}'
            forms = {"text/html": bar, "text/plain": text}
            if self._display is None:
                self._display = sys.modules["IPython"].display.display(forms, raw=True, display_id=True)
            else:
                self._display.update(forms, raw=True)
        elif self._is_terminal:
            filled = BAR_WIDTH * done // max(total, 1)
            line = f"{'━' * filled}{'─' * (BAR_WIDTH - filled)} {text}"
            sys.stderr.write(CLEAR_LINE + line[: shutil.get_terminal_size().columns - 1])
            sys.stderr.flush()
