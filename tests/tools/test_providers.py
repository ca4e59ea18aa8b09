"""Invalid entries of `rollout.tools`."""

import re
from pathlib import Path

import pytest

import jaxrl
from jaxrl.config.schema import ToolsConfig
from jaxrl.tools.providers import load_tool_providers
from tests.support.tasks import VERL_YAML, add


def omit_docstring(a: int): ...


def omit_types(a):
    """Has no annotation."""


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([omit_docstring], "omit_docstring needs a docstring"),
        ([omit_types], "omit_types needs a docstring and a type"),
        ([add, add], "two tools are named add"),
        ([jaxrl.Environment] * 2, "only one environment"),
        ([3], "neither a function nor"),
        ("calculater", "is not file.py:name"),
        ("missing.yaml", "cannot read missing.yaml"),
        ("empty.yaml", "must list tools"),
        ("other.yaml", "cannot import verl.tools.search_tool"),
    ],
)
def test_load_tool_providers_rejects_an_invalid_entry(tools, message):
    Path("empty.yaml").touch()
    Path("other.yaml").write_text(VERL_YAML.format("verl.tools.search_tool.SearchTool", "search"))
    with pytest.raises(jaxrl.UsageError, match=re.escape(message)):
        load_tool_providers(tools, ToolsConfig())
