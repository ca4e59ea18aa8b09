import os
import subprocess
import sys

import pytest

from jaxrl.data.fingerprints import compute_fingerprint
from tests.support.data_files import build_dataset


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("addition_eval", "5a6b7ffef5dc39be"),
        ("arithmetic_eval", "cdf892a24f85246e"),
        ("colours_eval", "2134fe962ec3e8d9"),
    ],
)
def test_dataset_fingerprint_equals_value_stored_by_earlier_runs(name, expected):
    assert build_dataset(name, 1024, model_name="tiny-vl").compute_fingerprint() == expected


def test_column_fingerprints_change_only_for_edited_column():
    before, after = (
        build_dataset([{"prompt": "Hi", "tests": tests, "info": info}]).compute_column_fingerprints(
            ["tests", "info", "absent"]
        )
        for tests, info in [(1, {"a": 1, 2: b"x"}), (50, {2: b"x", "a": 1})]
    )
    assert {name: before[name] == after[name] for name in before} == {"info": True, "tests": False}


def test_compute_fingerprint_is_independent_of_hash_seed_and_imports_no_jax():
    code = (
        "import sys, jaxrl.data.columns, jaxrl.data.dataset\n"
        "assert 'jax' not in sys.modules\n"
        "print(jaxrl.data.fingerprints.compute_fingerprint([{*'abcde'}, object()]))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.strip() == compute_fingerprint([{*"abcde"}, object()])
