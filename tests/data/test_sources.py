import re
from pathlib import Path

import datasets
import fsspec
import pytest

from jaxrl import UsageError
from jaxrl.data.sources import parse_evaluation_sets
from tests.support.data_files import (
    ROWS,
    assert_reads_as,
    read_rows,
    to_csv,
    to_parquet,
    to_verl_row,
    write_file,
)


@pytest.mark.parametrize("source", ["missing.jsonl", "missing/a.csv", "*.csv", "existing/train"])
def test_read_tables_reports_missing_file_without_querying_hub(source):
    Path("existing").mkdir()
    with pytest.raises(UsageError, match=re.escape(f"data.train: {source} is neither a file")):
        read_rows(source)


@pytest.mark.parametrize("source", ["parts/*", "parts/1.csv, parts/2.parquet"])
def test_read_tables_concatenates_files_with_different_column_names(source):
    write_file("parts/1.csv", to_csv(ROWS[:1]))
    write_file("parts/2.parquet", to_parquet([to_verl_row(ROWS[1])]))
    assert_reads_as(source, ROWS)


def test_read_tables_reads_bucket_through_fsspec():
    class FakeBucket(type(fsspec.filesystem("memory"))):
        protocol = "gs"
        _strip_protocol = classmethod(lambda _, path: "/" + path.removeprefix("gs://").strip("/"))

    original = fsspec.get_filesystem_class("gs")
    assert original.__module__.startswith("gcsfs")
    fsspec.register_implementation("gs", FakeBucket, clobber=True)
    try:
        FakeBucket().pipe("gs://bucket/train-0.parquet", to_parquet(ROWS))
        assert_reads_as("gs://bucket/train-*.parquet", ROWS)
    finally:
        fsspec.register_implementation("gs", original, clobber=True)


def test_read_tables_selects_hub_split_for_setting(monkeypatch):
    write_file("local/train.parquet", to_parquet(ROWS))
    write_file("local/test.parquet", to_parquet(ROWS[:1]))
    load_dataset, calls = datasets.load_dataset, []

    def load_local_dataset(name, subset, split):
        calls.append((name, subset, split))
        return load_dataset("local", split=split, cache_dir="cache")

    monkeypatch.setattr(datasets, "load_dataset", load_local_dataset)
    assert_reads_as("local", ROWS)
    assert_reads_as("owner/name", ROWS[:1], setting="data.eval")
    assert_reads_as("owner/name:main:test", ROWS[:1])
    assert calls[1:] == [("owner/name", None, None), ("owner/name", "main", "test")]
    with pytest.raises(UsageError, match="cannot load the dataset owner/name::missing"):
        read_rows("owner/name::missing")


def test_read_tables_accepts_dataset_dataframe_and_saved_dataset():
    in_memory = datasets.Dataset.from_list(ROWS)
    in_memory.save_to_disk("on_disk")
    for source in (in_memory, in_memory.to_pandas(), "on_disk"):
        assert_reads_as(source, ROWS)


def test_read_tables_rejects_cyclic_row():
    cycle = []
    cycle += [cycle, cycle]
    with pytest.raises(UsageError, match="row 1: the row is nested"):
        read_rows([{"prompt": "a"}, {"prompt": "b", "extra_info": cycle}])


def test_parse_evaluation_sets_assigns_unique_names():
    assert list(parse_evaluation_sets("a/easy.csv, hard=b.csv")) == ["easy", "hard"]
    assert list(parse_evaluation_sets("addition_eval")) == ["addition_eval"]
    assert list(parse_evaluation_sets("gsm8k/test.parquet,math/test.parquet")) == ["gsm8k", "math"]
    with pytest.raises(UsageError, match="needs a unique name"):
        parse_evaluation_sets("a=1.csv,a=2.csv")
