"""TRL's trainers, run by the shardtune binary.

A trainer turns its arguments into files and flags, starts the binary, and follows the run's journal. The package
imports neither PyTorch nor any library that needs it, and knows their objects only by their attributes.
"""

from ._callbacks import EarlyStoppingCallback, TrainerCallback, TrainerControl
from ._errors import ShardtuneError, Stopped, UsageError
from ._flags import DPOConfig, KTOConfig, SFTConfig
from ._methods import DPOTrainer, KTOTrainer, SFTTrainer
from ._saved_model import SavedModel
from ._state import TrainerState, TrainOutput
from ._trainer import Plan

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "EarlyStoppingCallback",
    "KTOConfig",
    "KTOTrainer",
    "Plan",
    "SFTConfig",
    "SFTTrainer",
    "SavedModel",
    "ShardtuneError",
    "Stopped",
    "TrainOutput",
    "TrainerCallback",
    "TrainerControl",
    "TrainerState",
    "UsageError",
]
