"""Allocation and eviction of the pages in one replica's KV cache."""

from collections.abc import Callable, Mapping

import numpy as np

from jaxrl.models.inputs import BlockTable
from jaxrl.ops.arithmetic import ceil_div


class PageAllocator:
    def __init__(self, page_count: int, page_size: int) -> None:
        self.page_size = page_size
        self.free_list = [page * page_size for page in reversed(range(page_count))]
        self.owners: dict[BlockTable, None] = {}  # ordered by their first allocation

    def count_missing_pages(self, lengths: Mapping[BlockTable, int]) -> int:
        """Returns the pages that the tables lack to hold the given numbers of tokens."""
        return sum(ceil_div(n, self.page_size) - len(table.pages) for table, n in lengths.items())

    def allocate_pages(
        self,
        lengths: Mapping[BlockTable, int],
        get_running_tables: Callable[[], set[BlockTable]],
        watermark: int = 0,
    ) -> bool:
        """Grows the tables to `lengths`, evicting tables that are not running if necessary.

        Returns False and changes nothing if fewer than `watermark` pages would remain available.
        """
        missing_count = self.count_missing_pages(lengths)
        if missing_count + watermark > len(self.free_list):
            protected = get_running_tables() | set(lengths)
            evictable = [table for table in self.owners if table not in protected]
            evictable_count = sum(len(table.pages) for table in evictable)
            if missing_count + watermark > len(self.free_list) + evictable_count:
                return False
            # Completions are evicted before shared prefixes, and the newest of each kind first.
            evictable.sort(key=lambda table: table.prefix is not None)
            while missing_count > len(self.free_list):
                self.free_pages(evictable.pop())
        for table, length in lengths.items():
            if count := self.count_missing_pages({table: length}):
                pages = np.array([self.free_list.pop() for _ in range(count)], np.int32)
                table.pages = np.concatenate([table.pages, pages])
                self.owners[table] = None
        return True

    def free_pages(self, table: BlockTable) -> None:
        """Empties `table`. If it is needed again, prefill recomputes bitwise equal contents."""
        self.free_list += table.pages.tolist()
        table.pages, table.length = table.pages[:0], 0
        self.owners.pop(table, None)
