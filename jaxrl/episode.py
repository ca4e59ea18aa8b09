"""The record that carries a sample from its dataset row to the learner."""

import dataclasses
import enum
import re
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from jaxrl.utils.display import render_conversation

Message = Mapping[str, Any]
_UNSAVED_FIELDS = ("columns", "pictures", "tool_fields")


class Stop(enum.StrEnum):
    """Why an episode ended."""

    EOS = "eos"
    LENGTH = "length"  # It reached the token limit, or the next tool result would exceed it.
    TURNS = "turns"  # The last allowed turn called a tool, or the environment replied to it.
    DONE = "done"  # A tool or the environment ended it.
    ERROR = "error"  # The environment failed, so the episode has no reward.


@dataclasses.dataclass(frozen=True)
class ImageInput:
    """An image in a prompt. Two are equal if their pixels, size and position are."""

    source: Any = dataclasses.field(compare=False, repr=False)  # as in the dataset
    digest: int  # CRC-32 of the pixels
    height: int  # in tokens
    width: int
    start: int = 0  # index of its first token in the prompt

    @property
    def token_count(self) -> int:
        return self.height * self.width

    @property
    def rope_delta(self) -> int:
        """Its token count minus the number of M-RoPE positions that it occupies."""
        return self.token_count - max(self.height, self.width)


@dataclasses.dataclass(eq=False)
class Episode:
    """A prompt, followed by sampled turns and any tool or user messages between them."""

    row: int  # index in the dataset
    sample: int  # index in the group
    tokens: np.ndarray  # int32, including the prompt
    sampled: np.ndarray  # 1 for each token that the model sampled, else 0
    logprobs: np.ndarray  # float32, one for each sampled token
    reward: float | None = None  # None excludes the episode from training
    advantage: float = 0.0
    stop: Stop | None = None
    completion: str = ""  # the last assistant turn
    group: int = 0  # index of the prompt in its batch
    messages: list[Message] = dataclasses.field(default_factory=list)  # including the prompt's
    scores: dict[str, float | None] = dataclasses.field(default_factory=dict)  # reward components
    penalty: float = 0.0  # for length and KL; subtracted from the reward for the advantage
    tool_calls: int = 0
    tool_errors: int = 0
    error: str = ""  # the message, if `stop` is ERROR
    columns: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    pictures: tuple[ImageInput, ...] = ()
    tool_rewards: list[float] = dataclasses.field(default_factory=list)  # one for each call
    # What verl's tools stored in `agent_data.extra_fields`, for the reward's `extra_info`.
    tool_fields: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)  # from TRL's `log_extra`

    @classmethod
    def from_prompt(cls, tokens: np.ndarray, **fields: Any) -> Episode:
        sampled = np.zeros(len(tokens), np.int8)
        return cls(tokens=tokens, sampled=sampled, logprobs=np.zeros(0, np.float32), **fields)

    @property
    def prompt_length(self) -> int:
        return int(self.sampled.argmax()) if len(self.logprobs) else len(self.tokens)

    @property
    def prefix_length(self) -> int:
        """The number of tokens that are computed once for the group.

        The prompt's last token predicts the first sampled token, so it belongs to each sample. The
        prefix therefore needs no logits, and every token is sampled by a decode step.
        """
        return self.prompt_length - 1

    @property
    def new_tokens(self) -> np.ndarray:
        """The tokens after the prompt, which `rollout.max_new_tokens` limits."""
        return self.tokens[self.prompt_length :]

    @property
    def turns(self) -> list[slice]:
        """The range of each assistant turn in `tokens`."""
        flags = self.sampled.astype(bool).tobytes()
        return [slice(*turn.span()) for turn in re.finditer(b"\1+", flags)]

    def extend(self, tokens: np.ndarray, logprobs: np.ndarray | None = None) -> None:
        """Appends sampled tokens or, without `logprobs`, tokens that are not trained on."""
        flags = np.full(len(tokens), logprobs is not None, np.int8)
        self.tokens = np.concatenate([self.tokens, tokens])
        self.sampled = np.concatenate([self.sampled, flags])
        if logprobs is not None:
            self.logprobs = np.concatenate([self.logprobs, logprobs])

    def get_saved_fields(self) -> dict[str, Any]:
        """Returns the fields that are saved in a run directory and sent to other hosts."""
        return {name: value for name, value in vars(self).items() if name not in _UNSAVED_FIELDS}

    def _repr_html_(self) -> str:
        heading = f"Row {self.row}, sample {self.sample}: reward {self.reward}, stop {self.stop}"
        return render_conversation(heading, self.messages, len(self.turns))

    def to_json(self) -> dict[str, Any]:
        """A float32 converts to a Python float exactly, so log-probs read back bitwise equal."""
        fields = self.get_saved_fields()
        return {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in fields.items()}


class _GroupMember(Protocol):
    """An `Episode` or a `TrainingExample`."""

    group: int
    tokens: np.ndarray

    @property
    def prefix_length(self) -> int: ...


def group_episodes[Member: _GroupMember](episodes: Iterable[Member]) -> list[list[Member]]:
    """Groups `episodes` by their `group`, in order of first appearance."""
    groups: dict[int, list[Member]] = {}
    for episode in episodes:
        groups.setdefault(episode.group, []).append(episode)
    return list(groups.values())


def count_packed_tokens(episodes: Iterable[_GroupMember]) -> int:
    """Returns the tokens that the model computes, with each group's prefix counted once."""
    return sum(
        group[0].prefix_length + sum(len(e.tokens) - 1 - e.prefix_length for e in group)
        for group in group_episodes(episodes)
    )


def has_reward_variance(group: Iterable[Episode]) -> bool:
    return len({episode.reward for episode in group} - {None}) > 1
