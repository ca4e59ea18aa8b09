import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.models.inputs import BlockTable
from jaxrl.ops.arithmetic import ceil_div
from jaxrl.sampler.page_allocator import PageAllocator

PAGE_SIZE = 4


def create_table(prefix=None):
    return BlockTable(np.zeros(0, np.int32), prefix)


@given(page_count=st.integers(1, 24), seed=st.integers(0, 999))
def test_allocator_conserves_pages_and_evicts_only_when_necessary(page_count, seed):
    rng, allocator = np.random.default_rng(seed), PageAllocator(page_count, PAGE_SIZE)
    prefixes = [create_table() for _ in range(2)]
    tables = [*prefixes, *(create_table(prefix) for prefix in prefixes * 2)]
    for _ in range(40):
        table = tables[rng.integers(len(tables))]
        if rng.random() < 0.2:
            allocator.free_pages(table)
            assert (len(table.pages), table.length) == (0, 0)
        running = {each for each in tables if rng.random() < 0.4}
        length, watermark = table.length + int(rng.integers(12)), int(rng.integers(3))
        previous = {each: each.pages.tolist() for each in tables}
        missing_count = ceil_div(length, PAGE_SIZE) - len(table.pages)
        free_count, protected = len(allocator.free_list), running | {table}
        available_count = page_count - sum(len(each.pages) for each in protected)

        is_allocated = allocator.allocate_pages({table: length}, running.copy, watermark)

        assert is_allocated == (missing_count + watermark <= available_count)
        changed = {each for each in tables if each.pages.tolist() != previous[each]}
        if is_allocated:
            assert len(table.pages) == ceil_div(length, PAGE_SIZE)
            assert table.pages[: len(previous[table])].tolist() == previous[table]
            table.length, evicted = length, changed - {table}
            assert not evicted & running
            assert bool(evicted) == (missing_count > free_count)
            assert all(each.length == len(each.pages) == 0 for each in evicted)
        else:
            assert not changed
        pages = [*allocator.free_list, *(page for each in tables for page in each.pages)]
        assert sorted(pages) == list(range(0, page_count * PAGE_SIZE, PAGE_SIZE))
        assert set(allocator.owners) == {each for each in tables if len(each.pages)}


def test_allocator_evicts_completions_before_prefixes_and_newest_first():
    allocator, old_prefix, new_prefix = PageAllocator(4, PAGE_SIZE), create_table(), create_table()
    old_completion, new_completion = create_table(old_prefix), create_table(new_prefix)
    for table in (old_prefix, old_completion, new_completion, new_prefix):
        assert allocator.allocate_pages({table: 1}, set)
    growing = create_table()
    for count, expected in enumerate((new_completion, old_completion, new_prefix, old_prefix), 1):
        assert len(expected.pages) == 1
        assert allocator.allocate_pages({growing: count * PAGE_SIZE}, set)
        assert len(expected.pages) == 0
