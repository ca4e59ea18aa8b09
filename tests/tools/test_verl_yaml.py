"""OmegaConf's syntax in verl's tool YAML."""

import re
from pathlib import Path

import pytest

from jaxrl import UsageError
from jaxrl.tools.verl_yaml import read_tool_entries


def read_config_value(text):
    entry = f"- class_name: a.B\n  config:\n    port: 80\n    value: {text}\n"
    Path("tools.yaml").write_text(f"limit: 5\ntools:\n{entry}")
    return read_tool_entries("tools.yaml")[0].config["value"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("${oc.env:TOOL_HOST}", "localhost"),
        ("http://${oc.env:TOOL_HOST}:${.port}/", "http://localhost:80/"),
        ("${oc.env:TOOL_UNSET,'a, b'}", "a, b"),
        ("${oc.env:TOOL_UNSET,${oc.env:TOOL_HOST}}", "localhost"),
        ("${oc.env:TOOL_UNSET,null}", None),
        ("${limit}", 5),
        ("${tools[0].config.port}", 80),
        (r"\${limit}", "${limit}"),
        ("1e-3", 0.001),
    ],
)
def test_tool_yaml_resolves_interpolations(text, expected, monkeypatch):
    monkeypatch.setenv("TOOL_HOST", "localhost")
    assert read_config_value(text) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("${oc.env:TOOL_UNSET}", "TOOL_UNSET is not set"),
        ("${now:%H}", "resolver other than oc.env"),
        ("${missing}", "names no key"),
        ("${.value}", "refers to itself"),
        ("???", "has no value"),
        ("1\n    port: 81", "port is repeated"),
    ],
)
def test_tool_yaml_is_rejected_if_a_value_is_unresolved(text, cause):
    with pytest.raises(UsageError, match=re.escape(cause)):
        read_config_value(text)
