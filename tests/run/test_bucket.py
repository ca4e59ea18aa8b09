"""Run directories in a bucket."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import bucket_server


@pytest.mark.parametrize(
    "marks",
    [
        pytest.param("not long", marks=pytest.mark.slow),
        pytest.param("long", marks=pytest.mark.long),
    ],
)
def test_bucket_cases_pass_against_emulator(marks, tmp_path):
    """Runs in a new process, since Google's libraries read their environment once.

    It inherits neither credentials nor a PATH on which those libraries could find gcloud.
    """
    prefixes = ("JAX_", "XLA_", "PYTHON", "LD_LIBRARY_PATH", "TMPDIR")
    inherited = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    isolated = dict.fromkeys(("HOME", "PATH", "CLOUDSDK_CONFIG"), str(tmp_path))
    cases = Path(__file__).with_name("bucket_cases.py")
    with bucket_server.start_emulator() as emulator_environment:
        process = subprocess.run(
            [
                sys.executable,
                "-m",
                "pytest",
                "-q",
                "--tb=short",
                "-p",
                "no:cacheprovider",
                "-m",
                marks,
                cases,
            ],
            env=inherited | isolated | emulator_environment | {"JAXRL_TEST_BUCKET": "1"},
            timeout=600,
        )
    assert process.returncode == 0
