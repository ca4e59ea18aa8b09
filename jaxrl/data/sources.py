"""Resolves a data source to rows: files, hub datasets, built-in datasets or Python objects."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec

from jaxrl.config.lists import join_list, split_list
from jaxrl.data import builtin, nesting
from jaxrl.data.readers import READERS, HeaderPredicate, Record, enumerate_records
from jaxrl.errors import UsageError, suggest_name
from jaxrl.utils import hub

log = logging.getLogger(__name__)
DataSource = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
# The rows of one file or dataset, and the base directory for their relative image paths.
type Table = tuple[list[Record], str]
_DEFAULT_SPLITS = {"data.train": ("train",), "data.eval": ("test", "validation")}


def read_tables(
    source: DataSource, setting: str, has_prompt_column: HeaderPredicate
) -> Iterator[Table]:
    if not isinstance(source, str | os.PathLike):
        rows = source.to_dict("records") if hasattr(source, "iloc") else source  # type: ignore[attr-defined]
        yield _validate_records(enumerate_records(rows, setting), setting), ""
        return
    if not (entries := split_list(os.fspath(source))):
        raise UsageError(f"{setting} is not set. Specify a file, or a hub or built-in dataset.")
    for entry in entries:
        if entry in builtin.DATA:
            yield list(enumerate_records(builtin.DATA[entry](), entry)), ""
        elif _is_hub_dataset(entry):
            yield _read_hub_dataset(entry, setting)
        else:
            yield from _read_files(entry, setting, has_prompt_column)


def parse_evaluation_sets(sources: DataSource | Mapping[str, DataSource]) -> dict[str, DataSource]:
    """Maps names to evaluation sources. An entry without `name=` is named after its file."""
    if not isinstance(sources, str | os.PathLike):
        return dict(sources) if isinstance(sources, Mapping) else {"eval": sources}
    entries = [_split_name(entry) for entry in split_list(os.fspath(sources))]
    stems = [
        re.sub(r"[^\w-]+", "_", PurePosixPath(source).name.partition(".")[0]).strip("_")
        for _, source in entries
    ]
    sets: dict[str, DataSource] = {}
    for (name, source), stem in zip(entries, stems, strict=True):
        # verl's layout has a test.parquet in each dataset's directory.
        name = name or (PurePosixPath(source).parent.name if stems.count(stem) > 1 else stem)
        if not name or name in sets:
            raise UsageError(f"data.eval: {source} needs a unique name. Write name={source}.")
        sets[name] = join_list([source])
    return sets


def select_evaluation_source(train_source: DataSource, eval_source: str) -> str:
    """Returns `eval_source`, or "" if it is built in and `train_source` is not."""
    is_builtin_train = isinstance(train_source, str) and train_source in builtin.DATA
    if eval_source in builtin.DATA and not is_builtin_train:
        log.warning("Not evaluating on the built-in %s. Set data.eval to a file.", eval_source)
        return ""
    return eval_source


def _split_name(entry: str) -> tuple[str, str]:
    """Splits `name=source`. The name is empty if there is none, or if `entry` is a path."""
    match = not os.path.exists(entry) and re.fullmatch(r"([\w.-]+)=(.+)", entry)
    return (match[1], match[2]) if match else ("", entry)


def _get_format(path: str) -> str:
    return PurePosixPath(re.sub(r"\.(gz|bz2|xz|zst)$", "", path.lower())).suffix.lstrip(".")


def _is_hub_dataset(entry: str) -> bool:
    """Whether `entry` is a directory or a hub id. `a/b` is a file name if directory `a` exists."""
    if "://" in entry or os.path.isfile(entry):
        return False
    path = Path(entry.partition(":")[0]).expanduser()
    is_id = re.fullmatch(r"[\w.-]+/[\w.-]+", str(path)) and _get_format(str(path)) not in READERS
    return path.is_dir() or bool(is_id and not path.parent.exists())


def _read_hub_dataset(entry: str, setting: str) -> Table:
    """Reads `name`, `name:config`, `name:config:split` or `name::split` with `datasets`."""
    import datasets  # Deferred, because the import is slow.

    name, subset, split, *_ = *entry.split(":", 2), "", ""
    name = os.path.expanduser(name)

    def load_dataset() -> Any:
        if Path(name, "state.json").exists() or Path(name, "dataset_dict.json").exists():
            return datasets.load_from_disk(name)
        return datasets.load_dataset(name, subset or None, split=split or None)

    dataset = hub.call_with_retries(load_dataset, f"{setting}: cannot load the dataset {entry}")
    if isinstance(dataset, dict):
        splits = [key for key in ([split] if split else _DEFAULT_SPLITS[setting]) if key in dataset]
        if not splits:
            raise UsageError(
                f"{setting}: {name} has the splits {list(dataset)}. "
                f"Select one as {name}:{subset}:SPLIT."
            )
        dataset = dataset[splits[0]]
    records = enumerate_records(dataset.to_list(), entry)
    return _validate_records(records, entry), os.path.abspath(name)


def _read_files(entry: str, setting: str, has_prompt_column: HeaderPredicate) -> Iterator[Table]:
    name = entry
    try:
        filesystem, pattern = fsspec.url_to_fs(entry)
        paths = [pattern] if filesystem.isfile(pattern) else sorted(filesystem.glob(pattern))
        if not paths:
            raise UsageError(
                f"{setting}: {entry} is neither a file nor a built-in dataset "
                f"({', '.join(builtin.DATA)}).{suggest_name(entry, builtin.DATA)}"
            )
        for path in paths:
            name = entry if path == pattern else path
            if not (reader := READERS.get(_get_format(path))):
                raise UsageError(f"{setting}: {name} must end in .{', .'.join(READERS)}.")
            directory = os.path.dirname(filesystem.unstrip_protocol(path)).removeprefix("file://")
            with filesystem.open(path, "rb", compression="infer") as file:
                yield _validate_records(reader(file, name, has_prompt_column), name), directory
    except UsageError:
        raise
    except Exception as error:  # File systems share no exception base class.
        raise UsageError(f"{setting}: cannot read {name}: {error}") from error


def _validate_records(records: Iterable[Record], name: str) -> list[Record]:
    valid_records = []
    for record in records:
        if not isinstance(record.columns, dict | Mapping):
            raise UsageError(
                f"{record.location}: a row must be an object of columns, "
                f"not a {type(record.columns).__name__}."
            )
        if any(value is not None for value in record.columns.values()):
            valid_records.append(record)
    if not valid_records:
        raise UsageError(f"{name} has no rows.")
    if nesting.exceeds_max_depth(record.columns for record in valid_records):
        location = next(r.location for r in valid_records if nesting.exceeds_max_depth([r.columns]))
        raise UsageError(
            f"{location}: the row is nested more than {nesting.MAX_DEPTH} levels deep."
        )
    return valid_records
