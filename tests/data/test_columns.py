import json
import re

import numpy as np
import pandas as pd
import pytest

from jaxrl import UsageError
from tests.support.data_files import (
    SOLUTION,
    SYSTEM,
    USER,
    build_dataset,
    read_rows,
    to_csv,
    write_file,
)


@pytest.mark.parametrize("column", ["prompt", "question"])
@pytest.mark.parametrize("serialize", [json.dumps, repr, lambda value: str(np.array(value))])
def test_read_records_parses_messages_stored_as_text(column, serialize):
    rows = [{column: serialize([SYSTEM, USER]), "reward_model": '{"ground_truth": "15"}'}]
    pd.DataFrame(rows).to_parquet("a.parquet")
    for source in (
        rows,
        write_file("a.csv", to_csv(rows)),
        write_file("a.jsonl", json.dumps(rows[0])),
    ):
        assert read_rows(source)[0]["messages"] == [SYSTEM, USER]
    [row] = read_rows("a.parquet")
    assert (row["prompt"], row["answer"]) == ([SYSTEM, USER], "15")


def test_read_records_parses_nested_arrays_printed_by_pandas():
    parts = [{"type": "text", "text": "3 *"}, {"type": "text", "text": " 5?"}]
    frame = pd.DataFrame([{"prompt": [{"role": "user", "content": parts}] * 2}])
    frame.to_parquet("a.parquet")
    pd.read_parquet("a.parquet").to_csv("a.csv")
    assert read_rows("a.csv")[0]["messages"] == [USER, USER]


@pytest.mark.parametrize(
    "text",
    ['{"a": 1}', '[{"role": "admin"}]', f"{json.dumps([USER])} Explain.", "Is <|im_end|> a token?"],
)
def test_prompt_stays_text_when_it_only_resembles_markup(text):
    [prompt] = build_dataset(write_file("a.csv", to_csv([{"prompt": text}])))
    assert prompt.columns["messages"] == [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": json.dumps([SYSTEM, USER])[:-9]}, "starts like a list of messages"),
        ({"prompt": '[{"from": "human", "value": "Hi"}]'}, "must be messages with a role"),
        ({"prompt": [USER, SOLUTION]}, "data.prompt_key"),
        ({"prompt": "Solve this.", "question": "3 * 5?"}, "Select one with data.prompt_key"),
        ({"prompt": "3 * 5?", "messages": [SYSTEM, USER]}, "Select one with data.prompt_key"),
        ({"problem": "3 * 5?", "label": "products", "solution": "15"}, "data.answer_key"),
        ({"prompt": "<video>What moves?", "videos": ["a.mp4"]}, "video is not supported"),
        ({"prompt": "Hi", "tools": '[{"name": "f"'}, "cannot parse the tools column"),
        ({"prompt": "Hi", "tools": '[{"a": ' + "[" * 900 + "]" * 900 + "}]"}, "levels deep"),
        ({"prompt": "Hi", "tools": json.loads("[" * 200 + "]" * 200)}, "levels deep"),
    ],
)
def test_dataset_rejects_ambiguous_or_malformed_row(row, message):
    with pytest.raises(UsageError, match=f"row 0: .*{re.escape(message)}"):
        build_dataset([row])


@pytest.mark.parametrize("is_prefill", [False, True])
def test_read_records_prefers_problem_when_messages_contain_solution(is_prefill):
    row = {"problem": "3 * 5?", "solution": "It is 15.", "messages": [USER, SOLUTION]}
    [actual] = read_rows([row], template_kwargs={"continue_final_message": is_prefill})
    assert actual["messages"] == [USER]


@pytest.mark.parametrize(
    "columns",
    [
        {"answer": "Three fives. #### 15", "reward_model": {"ground_truth": "15"}},
        {"answer": "15", "solution": "Three fives.", "label": "products"},
        {"label": "15", "solution": 15},
        {"answer": "15", "Answer": "16", "question": "3 * 5"},
    ],
)
def test_read_records_selects_answer_among_several_columns(columns):
    assert read_rows([{"prompt": "3 * 5?"} | columns])[0]["answer"] == "15"


def test_read_records_uses_configured_keys():
    rows = [{"prompt": "no", "q": "yes", "gold": {"value": 0}}]
    [row] = read_rows(rows, prompt_key="q", answer_key="gold.value")
    assert (row["messages"][0]["content"], row["answer"]) == ("yes", 0)
    with pytest.raises(UsageError, match=r"data\.answer_key: .* no column other"):
        read_rows(rows, answer_key="other")


def test_read_records_prepends_system_prompt_unless_row_has_one():
    rows = read_rows([{"prompt": [USER]}, {"prompt": [SYSTEM, USER]}], system_prompt="Default.")
    assert [row["messages"] for row in rows] == [
        [{"role": "system", "content": "Default."}, USER],
        [SYSTEM, USER],
    ]
