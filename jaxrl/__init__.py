"""GRPO for language models in JAX, with sampler and trainer equal bit for bit."""

from typing import TYPE_CHECKING, Any

from jaxrl.config.loader import load_config
from jaxrl.episode import Episode, Stop
from jaxrl.errors import MismatchError, TrainingError, TransientError, UsageError
from jaxrl.objectives.advantages import assign_advantages
from jaxrl.tools.environment import Environment, Result
from jaxrl.utils.allocator import set_default_memory_fraction

if TYPE_CHECKING:
    from jaxrl.trainer import Trainer

set_default_memory_fraction()

__all__ = [
    "Environment",
    "Episode",
    "MismatchError",
    "Result",
    "Stop",
    "Trainer",
    "TrainingError",
    "TransientError",
    "UsageError",
    "assign_advantages",
    "load_config",
]


def __getattr__(name: str) -> Any:
    # Imported lazily: reward workers and invalid settings should not wait for JAX.
    if name == "Trainer":
        from jaxrl.trainer import Trainer

        return Trainer
    raise AttributeError(f"module 'jaxrl' has no attribute {name!r}")
