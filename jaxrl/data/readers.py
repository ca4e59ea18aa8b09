"""Parquet, JSON and CSV readers. Each row has a location for error messages."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

from jaxrl.data.nesting import parse_object_text
from jaxrl.errors import UsageError

# Returns whether a set of column names includes the prompt column.
type HeaderPredicate = Callable[[Iterable[Any]], bool]
_MAX_TITLE_LINES = 50
_HEADER_SAMPLE_ROW_COUNT = 20
_NESTED_COLUMNS = ("tools", "reward_model", "extra_info")
_NON_WHITESPACE = re.compile(r"\S")


class Record(NamedTuple):
    location: str  # Such as "train.csv, line 7".
    columns: Mapping[str, Any]
    images: tuple[Any, ...] = ()


def enumerate_records(rows: Iterable[Any], name: str) -> Iterator[Record]:
    return (Record(f"{name}, row {index}", row) for index, row in enumerate(rows))


def normalize_name(column: Any) -> str:
    return str(column).strip().lower()


def read_parquet(file: BinaryIO, name: str, _: HeaderPredicate) -> Iterator[Record]:
    import pyarrow.parquet  # Deferred, because the import is slow.

    batches = pyarrow.parquet.ParquetFile(file).iter_batches()
    return enumerate_records((row for batch in batches for row in batch.to_pylist()), name)


def read_json(file: BinaryIO, name: str, has_prompt_column: HeaderPredicate) -> Iterator[Record]:
    """Reads JSONL, an array of rows, an object with one such array, or an object of columns."""
    records = list(_parse_json_values(_read_text(file, name), name))
    document: Any = records[0].columns if len(records) == 1 else None
    if isinstance(document, dict):
        lists = [value for value in document.values() if isinstance(value, list)]
        tables = [rows for rows in lists if rows and isinstance(rows[0], dict)]
        if len(tables) == 1 and not has_prompt_column(document):  # Such as {"data": [...]}.
            document = tables[0]
        elif not tables and len(lists) == len(document) and len(set(map(len, lists))) == 1:
            document = [dict(zip(document, row, strict=True)) for row in zip(*lists, strict=True)]
    return enumerate_records(document, name) if isinstance(document, list) else iter(records)


def read_csv(file: BinaryIO, name: str, has_prompt_column: HeaderPredicate) -> Iterator[Record]:
    """Reads CSV or TSV. The header is found by its prompt column, and determines the delimiter."""
    lines = io.StringIO(_read_text(file, name), newline="").readlines()
    if not any(line.strip() for line in lines):
        return
    csv.field_size_limit(max(csv.field_size_limit(), 2**30))
    header_index, delimiter = _find_header(lines, name, has_prompt_column)
    rows = _parse_csv_rows(lines, header_index, delimiter, name)
    location, header = next(rows)
    header = [cell.strip() for cell in header]
    names = [normalize_name(column) for column in header if column]
    if duplicates := [column for column in names if names.count(column) > 1]:
        raise UsageError(f"{location}: two columns are named {duplicates[0]}.")
    column_count = max(index for index, column in enumerate(header) if column) + 1
    nested_keys = [column for column in header if normalize_name(column) in _NESTED_COLUMNS]
    for location, cells in rows:
        if not "".join(cells).strip() or cells in (header, ["```"]):
            continue
        if len(cells) < column_count or "".join(cells[column_count:]).strip():
            raise UsageError(
                f"{location}: {len(cells)} cells, but the header has {column_count}. "
                f"A cell that contains {delimiter!r} or a line break must be in double quotes."
            )
        row = {key: cell or None for key, cell in zip(header, cells, strict=False) if key}
        yield Record(location, row | {key: parse_object_text(row[key]) for key in nested_keys})


READERS = {
    "parquet": read_parquet,
    **dict.fromkeys(("jsonl", "ndjson", "json"), read_json),
    **dict.fromkeys(("csv", "tsv"), read_csv),
}


def _read_text(file: BinaryIO, name: str) -> str:
    try:
        return file.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name} is not UTF-8 text (line {line}). Save it as UTF-8.") from error


def _build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        for key, value in pairs:
            if value is not values[key] and value != values[key]:
                raise ValueError(f"the key {key!r:.80} occurs twice, with different values.")
    return values


def _parse_json_values(text: str, name: str) -> Iterator[Record]:
    decoder = json.JSONDecoder(object_pairs_hook=_build_json_object)
    line, start, end = 1, 0, 0
    while match := _NON_WHITESPACE.search(text, end):
        line, start = line + text.count("\n", start, match.start()), match.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # The decoder detects a truncated JSONL object only on the following line.
            error_line = error.lineno if match[0] == "[" or error.lineno > line + 1 else line
            raise UsageError(
                f"{name}, line {error_line}: invalid JSON "
                f"({error.msg}: line {error.lineno}, column {error.colno})."
            ) from error
        except RecursionError as error:
            raise UsageError(f"{name}, line {line}: the JSON is nested too deeply.") from error
        except ValueError as error:
            raise UsageError(f"{name}, line {line}: {error}") from error
        yield Record(f"{name}, line {line}", value)


def _find_header(
    lines: list[str], name: str, has_prompt_column: HeaderPredicate
) -> tuple[int, str]:
    candidates = sorted(
        (index, -len(cells), delimiter, sum(map(bool, cells)) == 1)
        for index, delimiter in itertools.product(range(len(lines[:_MAX_TITLE_LINES])), ",\t;|")
        for cells in csv.reader([lines[index]], delimiter=delimiter, skipinitialspace=True)
        if has_prompt_column(cells)
    )
    if not candidates:
        raise UsageError(
            f"{name}: found no header that names the prompt column. The first line is "
            f"{next(filter(None, map(str.strip, lines)))!r:.100}. "
            "Add a header, or set data.prompt_key."
        )
    # A line with only the prompt column's name is either a title or a one-column header.
    single_column = [candidate for candidate in candidates if candidate[-1]]
    single_index, _, single_delimiter, _ = (single_column or candidates)[0]
    for index, negated_cell_count, delimiter, _ in (c for c in candidates if not c[-1]):
        if index <= single_index:
            return index, delimiter
        if _has_matching_rows(lines[index + 1 :], delimiter, -negated_cell_count):
            is_title = delimiter in lines[single_index] or not lines[index - 1].strip()
            if delimiter + " " in lines[index] and not is_title:
                raise UsageError(
                    f"{name}: the header could be line {single_index + 1} or line {index + 1}. "
                    "Remove the lines above the header, or put each prompt in double quotes."
                )
            return index, delimiter
    return single_index, single_delimiter


def _has_matching_rows(lines: list[str], delimiter: str, column_count: int) -> bool:
    """Whether most of the first rows in `lines` have exactly `column_count` cells."""
    rows = filter(any, csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    sample = list(itertools.islice(rows, _HEADER_SAMPLE_ROW_COUNT))
    return 2 * sum(len(row) == column_count for row in sample) > len(sample)


def _parse_csv_rows(
    lines: list[str], header_index: int, delimiter: str, name: str
) -> Iterator[tuple[str, list[str]]]:
    """Yields the location and cells of the header and of each later row.

    Raises if two literal double quotes may have merged several rows into one quoted cell.
    """
    is_padded = delimiter + " " in lines[header_index]
    reader = csv.reader(
        lines[header_index:], delimiter=delimiter, skipinitialspace=is_padded, strict=True
    )
    uses_quoting = '"' in lines[header_index]  # Whether a CSV writer evidently quoted some cell.
    start, column_count, merged_location = header_index, 0, ""

    def is_complete_row(line: str) -> bool:
        is_prose = delimiter in ",;" and not is_padded and delimiter + " " in line
        return line.count(delimiter) + 1 == column_count > 1 and not is_prose and '""' not in line

    try:
        for cells in reader:
            location, end = f"{name}, line {start + 1}", header_index + reader.line_num
            if column_count and '"' in lines[start]:
                row_lines = [line for line in lines[start:end] if line.strip()]
                if len(row_lines) > 1 and all(map(is_complete_row, row_lines)):
                    merged_location = merged_location or location
                    if delimiter == "\t" and len(row_lines) > 2:  # Many TSV writers never quote.
                        uses_quoting = False
                        break
                elif not uses_quoting:
                    has_escape = '""' in row_lines[0] and any('"' in cell for cell in cells)
                    uses_quoting = has_escape or any(delimiter in c or "\n" in c for c in cells)
            yield location, cells
            start, column_count = end, column_count or len(cells)
    except csv.Error as error:
        raise UsageError(
            f"{name}, line {start + 1}: a double quote is not closed, or not doubled inside its "
            f"cell ({error})."
        ) from error
    if merged_location and not uses_quoting:
        raise UsageError(
            f"{merged_location}: a double quote opens a cell of several lines, but each of those "
            "lines is also a complete row. If the quote is part of the text, double it and put "
            "its cell in double quotes. Otherwise save the file as JSONL."
        )
