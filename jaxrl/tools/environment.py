"""The public base classes for tools and environments."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Result:
    """A return value of a tool or of `Environment.reply` with a reward or an end of episode."""

    text: Any = None
    reward: float = 0.0
    done: bool = False  # ends the episode, and `text` is not shown


class Environment:
    """One instance serves one episode. Its other public methods are the model's tools.

    Any method may be async. An episode's calls run one at a time, in the order sampled.
    """

    def start(self, row: Mapping[str, Any]) -> Any:
        """Called first, with the columns of the episode's row."""

    def reply(self, completion: str) -> Any:
        """Returns the user message after a turn with no tool call. None ends the episode."""

    def close(self) -> Any:
        """Always called last. A number that it returns is added to the reward."""
