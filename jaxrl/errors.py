"""jaxrl's exception types, and helpers for their messages."""

import difflib
import re
from collections.abc import Iterable


class UsageError(ValueError):
    """A setting or an input file is invalid. Commands print it and exit with status 2."""


class TrainingError(RuntimeError):
    """The run cannot continue safely. Commands print it and exit with status 1."""


class MismatchError(TrainingError):
    """The trainer's log-probs differ from the sampler's, so the update was not applied."""


class TransientError(RuntimeError):
    """A service or device failed, and a restart may succeed. Commands exit with status 75."""


# Commands print these without a traceback, and hosts raise them together.
REPORTED_ERRORS = (UsageError, TrainingError, TransientError)


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Returns a sentence that names the closest of `known_names`, or an empty string."""
    matches = difflib.get_close_matches(name, list(known_names), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def escape_control_characters(text: object) -> str:
    """Escapes the characters in dataset or model text that a terminal would interpret."""
    pattern = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"
    return re.sub(pattern, lambda match: ascii(match[0])[1:-1], str(text))
