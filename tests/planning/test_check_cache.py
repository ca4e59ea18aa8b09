import dataclasses

import pytest

from jaxrl.backends import invariance
from jaxrl.planning import check_cache
from jaxrl.planning.check_cache import CachedCase

RESULTS = {}


@dataclasses.dataclass(frozen=True)
class ScriptedCase:
    name: str
    uses_pallas = False

    def find_error(self):
        return RESULTS[self.name]


def run_case(name, result):
    """Only the results on disk remain. `result` is what the case would now return."""
    RESULTS[name] = result
    return CachedCase(ScriptedCase(name)).find_error()


@pytest.fixture(autouse=True)
def _disable_memory_cache(monkeypatch):
    monkeypatch.setattr(invariance, "_run_case", invariance._run_case.__wrapped__)


def test_passed_check_is_skipped_until_the_environment_changes(monkeypatch, tmp_path):
    assert run_case(str(tmp_path), None) is None
    assert run_case(str(tmp_path), "different") is None
    assert run_case(f"{tmp_path} at another shape", "different") == "different"
    monkeypatch.setattr(check_cache, "_describe_environment", lambda: ("another GPU",))
    assert run_case(str(tmp_path), "different") == "different"


def test_failed_check_is_run_again(tmp_path):
    assert run_case(str(tmp_path), "first") == "first"
    assert run_case(str(tmp_path), "second") == "second"
