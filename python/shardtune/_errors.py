"""The exceptions, and the logger that gets the package's own warnings."""

from __future__ import annotations

import logging

logger = logging.getLogger("shardtune")

USAGE = 2
# The number of the signal that stopped the job is added to this.
SIGNALLED = 128


class ShardtuneError(RuntimeError):
    """The binary failed. The text is its message."""

    def __init__(self, message: str, exit_status: int = 1) -> None:
        super().__init__(message)
        self.exit_status = exit_status


class UsageError(ShardtuneError, ValueError):
    """An argument or a flag is wrong or cannot be honoured. Nothing was started."""

    def __init__(self, message: str, exit_status: int = USAGE) -> None:
        super().__init__(message, exit_status)


class Stopped(ShardtuneError):
    """A signal from elsewhere, such as W&B's Stop button, stopped the job."""


def error_for(message: str, exit_status: int) -> ShardtuneError:
    if exit_status > SIGNALLED:
        return Stopped(message, exit_status)
    return (UsageError if exit_status == USAGE else ShardtuneError)(message, exit_status)
