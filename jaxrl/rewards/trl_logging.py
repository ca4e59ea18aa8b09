"""TRL's `log_metric` and `log_extra`. Workers import this module, so it has few imports."""

import json
from collections.abc import Iterable
from typing import Any


class RewardLog:
    """Collects what one call of a reward function logs."""

    def __init__(self) -> None:
        self.metrics: dict[str, list[float]] = {}
        self.columns: dict[str, list[Any]] = {}

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(str(name), []).append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        # Episodes are saved as strict JSON, so other objects, NaN and infinity become text.
        text = json.dumps(list(values), default=_to_json, skipkeys=True)
        self.columns.setdefault(str(column), []).extend(json.loads(text, parse_constant=str))


def _to_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
