"""The text form of list settings: comma-separated entries, quoted as in CSV."""

import os
import re
from collections.abc import Iterable

_LIST_ENTRY = re.compile(r'\s*+"((?:[^"]|"")*+)"\s*(?:,|\Z)|([^,]*),?')


def split_list(text: str) -> list[str]:
    """Splits `text` at commas outside double quotes. An existing path is never split."""
    if os.path.exists(text):
        return [text]
    entries = (q.replace('""', '"') or plain.strip() for q, plain in _LIST_ENTRY.findall(text))
    return [entry for entry in entries if entry]


def join_list(entries: Iterable[str]) -> str:
    """The inverse of `split_list`."""
    return ",".join(
        '"' + entry.replace('"', '""') + '"' if re.search(r',|^\s*"', entry) else entry
        for entry in entries
    )
