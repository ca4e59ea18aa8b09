"""The built-in rewards. An answer that is a list holds alternatives."""

from collections.abc import Callable
from typing import Any

from jaxrl.episode import Episode, Stop
from jaxrl.rewards.answers import (
    find_last_number,
    find_leading_number,
    parse_expressions,
    parse_numbers,
    parse_texts,
)
from jaxrl.rewards.math_match import is_equivalent


def gsm8k(completion: str, answer: Any) -> float:
    """1 if the number after the last `####` is the answer, which may be a full solution."""
    expected = parse_numbers(answer)
    _, marker, suffix = completion.rpartition("####")
    return float(bool(marker) and find_leading_number(suffix) in expected)


def math(completion: str, answer: Any) -> float:
    """1 if math-verify finds the final expression equal to the answer."""
    return float(any(is_equivalent(completion, text) for text in parse_expressions(answer)))


def exact(completion: str, answer: Any) -> float:
    """1 if the completion is the answer, ignoring leading and trailing whitespace."""
    return float(completion.strip() in parse_texts(answer))


def last_number(completion: str, answer: Any, episode: Episode) -> float:
    """1 if the episode was not truncated and its last number is the answer."""
    is_correct = find_last_number(completion) in parse_numbers(answer)
    return float(is_correct and episode.stop in (Stop.EOS, Stop.DONE))


def digit_share(completion: str) -> float:
    """The fraction of characters that are digits, which even a random model can learn to raise."""
    return sum(character.isdigit() for character in completion) / max(len(completion), 1)


# These cannot hang, so they run without a worker.
INLINE_REWARDS: tuple[Callable[..., float], ...] = (gsm8k, exact, last_number, digit_share)
REWARDS = {reward.__name__: reward for reward in (math, *INLINE_REWARDS)}
ANSWER_PARSERS: dict[str, Callable[[Any], Any]] = {
    "gsm8k": parse_numbers,
    "math": parse_expressions,
    "exact": parse_texts,
    "last_number": parse_numbers,
}
