import csv
import gzip
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl import UsageError
from tests.support.data_files import (
    CELL_TEXT,
    CSV,
    JSONL,
    ROWS,
    assert_reads_as,
    build_dataset,
    read_rows,
    to_csv,
    to_parquet,
    to_verl_row,
    write_file,
)
from tests.support.models import DATA, needs_data

FILE_VARIANTS = [
    ("a.jsonl", "\ufeff" + JSONL),
    ("a.jsonl", JSONL.replace("\n", "\r\n")),
    ("a.jsonl", "\n" + JSONL.replace("\n", "\n  \n")),
    ("a.jsonl", JSONL.strip()),
    ("a.jsonl", JSONL.replace("question", "Question").replace("answer", "ANSWER ")),
    ("a.jsonl", JSONL.replace("question", "problem").replace("answer", "label")),
    ("a.jsonl", json.dumps(ROWS)),
    ("a.jsonl.gz", gzip.compress(JSONL.encode())),
    ("a.json", JSONL),
    ("a.json", json.dumps(ROWS, indent=2)),
    ("a.json", json.dumps({"version": 1, "data": ROWS})),
    ("a.json", json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]})),
    ("a.parquet", to_parquet(ROWS)),
    ("a.parquet", to_parquet([*map(to_verl_row, ROWS)])),
    ("a.csv", CSV),
    ("a.csv", f"```csv\n{CSV}```\n"),
    ("A [1], b.CSV", "\ufeff" + to_csv(ROWS)),
    ("a.csv", "sep=;\n" + to_csv(ROWS, delimiter=";")),
    ("a.csv", to_csv(ROWS, delimiter="|", quoting=csv.QUOTE_ALL)),
    ("a.tsv", to_csv(ROWS, delimiter="\t")),
    ("a.csv", "Question,\nMy sums; 2026,\n,\n\n" + CSV + ",\n\n"),
    ("a.csv", CSV.replace("question,answer", " Question ,ANSWER")),
    ("a.csv", 'question, answer\n"aé, ""b"";\nc", 01\nb, "2"\n'),
    ("a.csv", ',question,answer,\n0,"aé, ""b"";\nc",01,\n1,b,2,\n'),
    ("a.csv", CSV.replace("b,2", "question,answer\nb,2")),
    ("a.csv", to_csv([*map(to_verl_row, ROWS)])),
]


@pytest.mark.parametrize(("name", "content"), FILE_VARIANTS, ids=range(len(FILE_VARIANTS)))
def test_reader_returns_same_rows_for_file_variant(name, content):
    assert_reads_as(write_file(name, content), ROWS)


@given(st.lists(st.tuples(CELL_TEXT, CELL_TEXT), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_read_csv_round_trips_any_text(pairs, delimiter):
    rows = [{"question": question, "answer": answer} for question, answer in pairs]
    assert_reads_as(write_file("a.csv", to_csv(rows, delimiter=delimiter)), rows)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "\n", "a.jsonl has no rows"),
        ("a.jsonl", JSONL + '\n{"question": "c', "a.jsonl, line 4: invalid JSON"),
        ("a.jsonl", '{"question": "c"\n' + JSONL, "a.jsonl, line 1: invalid JSON"),
        ("a.jsonl", JSONL + "[1]", "a.jsonl, line 3: a row must be an object"),
        ("a.jsonl", JSONL + '{"answer": "3"}', "line 3: the prompt column question is missing"),
        ("a.jsonl", JSONL + '{"question": 7}', "a.jsonl, line 3: a prompt must be text"),
        ("a.jsonl", JSONL + '{"question": " "}', "a.jsonl, line 3: a prompt must be text"),
        ("a.jsonl", JSONL + '{"question": [{"role": "user"}]}', "line 3: a prompt must be"),
        ("a.jsonl", JSONL + '{"question": "\\ud800"}', "line 3: the chat template cannot"),
        ("a.jsonl", '{"prompt": [{"role": "assistant", "content": "4"}]}', "the prompt ends with"),
        ("a.jsonl", '{"text": "a"}', "among the columns ['text']. Set data.prompt_key"),
        ("a.jsonl", JSONL.encode("utf-16"), "a.jsonl is not UTF-8"),
        ("a.json", '[\n{"question": "a"},\n{"question" "b"}]', "a.json, line 3: invalid JSON"),
        ("a.jsonl", '{"prompt": "a", "x": 1, "x": 2}', "line 1: the key 'x' occurs twice"),
        ("a.csv", "prompt\nPick: remark, question\nHi, you\n", "could be line 1 or line 2"),
        ("a.json", "[]", "a.json has no rows"),
        ("a.csv", "", "a.csv has no rows"),
        ("a.csv", "question,answer\n", "a.csv has no rows"),
        ("a.csv", CSV + "c,d,3\n", "a.csv, line 5: 3 cells, but the header has 2"),
        ("a.csv", "question,answer\n,1\n", "line 2: the prompt column question is missing"),
        ("a.csv", CSV + "c\n", "a.csv, line 5: 1 cells"),
        ("a.csv", CSV + ",3\n", "a.csv, line 5: the prompt column question is missing"),
        ("a.csv", CSV + '"c,3\nd,4\n', "a.csv, line 5: a double quote is not closed"),
        ("a.csv", "text,answer\na,1\n", "found no header that names the prompt column"),
        ("a.csv", "question,Question\na,b\n", "two columns are named question"),
        ("a.csv", CSV.encode("cp1252"), "a.csv is not UTF-8 text (line 2)"),
        ("a.parquet", to_parquet(ROWS)[:-9], "cannot read a.parquet: Parquet magic bytes"),
        ("a.parquet", to_parquet([*ROWS, {"answer": "3"}]), "a.parquet, row 2: the prompt column"),
        ("a.xlsx", "PK", "a.xlsx must end in .parquet"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_reader_rejects_invalid_file_with_error_location(name, content, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        build_dataset(write_file(name, content))


@pytest.mark.parametrize("delimiter", "\t,;")
@pytest.mark.parametrize("middle_lines", [[], ["Sum of 1 and 2|3"]])
def test_read_csv_rejects_rows_merged_by_stray_quotes(delimiter, middle_lines):
    lines = ["question|answer", '"Call me Ishmael is from|Moby-Dick', *middle_lines, 'Halve 8"|4']
    with pytest.raises(UsageError, match="line 2: a double quote opens a cell"):
        read_rows(write_file("a.csv", "\n".join(lines).replace("|", delimiter)))


def test_read_csv_accepts_multiline_cell_when_other_cells_are_quoted():
    rows = [{"question": text, "answer": "1"} for text in ("Let p=(1,2).\nFind x.", "Yes, or no?")]
    assert len(read_rows(write_file("a.csv", to_csv(rows)))) == 2


@pytest.mark.parametrize("text", ["Pick: remark; question; order", "a,prompt,b", "Question"])
@pytest.mark.parametrize("index", [0, 1, 2])
def test_read_csv_keeps_one_column_when_a_row_resembles_a_header(text, index):
    texts = ["Name a river.", "Name a tree."]
    texts.insert(index, text)
    rows = read_rows(write_file("a.csv", "\n".join(["prompt", *texts])))
    assert [row["prompt"] for row in rows] == texts


@needs_data
def test_read_json_reads_published_gsm8k():
    path = DATA / "gsm8k/test.jsonl"
    expected = [json.loads(line) for line in path.read_text().splitlines()]
    assert_reads_as(path, expected)
    assert len(build_dataset(path, max_tokens=1024)) == len(expected) == 1319
