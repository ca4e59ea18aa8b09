import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl import UsageError
from jaxrl.data import dataset
from jaxrl.data.chat import ChatRenderer
from tests.support.data_files import CELL_TEXT, build_dataset, load_builtin_model


def test_dataset_drops_and_reports_prompts_over_limit_after_rendering(caplog):
    rows = [{"prompt": "x" * 40}, {"prompt": "x"}]
    assert [prompt.row for prompt in build_dataset(rows, max_tokens=50)] == [1]
    assert "1 of 2 prompts in data.train exceed data.max_prompt_tokens=50" in caplog.text
    with pytest.raises(UsageError, match=r"2 of 2 prompts .* data\.max_prompt_tokens=10"):
        build_dataset(rows, max_tokens=10)


@given(st.lists(CELL_TEXT, min_size=1, max_size=5), st.integers(60, 120), st.sampled_from([1, 3]))
def test_dataset_keeps_same_rows_with_lazy_tokenization(texts, max_tokens, repeat_count):
    rows = [{"prompt": text} for text in ["first row", *texts]]
    template = load_builtin_model("tiny").tokenizer.chat_template.replace(
        "content }}", f"content * {repeat_count} }}}}"
    )
    eager = build_dataset(rows, max_tokens, template)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dataset, "_EAGER_ROW_COUNT", 1)
        lazy = build_dataset(rows, max_tokens, template)
    assert [(p.row, p.tokens.tolist()) for p in lazy] == [(p.row, p.tokens.tolist()) for p in eager]
    assert eager.max_length <= lazy.max_length <= max_tokens


def test_dataset_accepts_tools_array_with_lazy_tokenization(monkeypatch):
    monkeypatch.setattr(dataset, "_EAGER_ROW_COUNT", 1)
    rows = [{"prompt": "Hi", "tools": np.array([{"name": "f"}, {"name": "g"}])}] * 2
    assert len(build_dataset(pd.DataFrame(rows), max_tokens=500)) == 2


def test_dataset_drops_huge_prompt_without_tokenizing_all_of_it(monkeypatch, caplog):
    encode, char_counts = ChatRenderer.encode, []

    def count_chars(chat, texts):
        char_counts.append(sum(map(len, texts)))
        return encode(chat, texts)

    monkeypatch.setattr(ChatRenderer, "encode", count_chars)
    assert len(build_dataset([{"prompt": "word " * 200_000}, {"prompt": "Hi"}])) == 1
    assert sum(char_counts) < 100_000
    assert "row 0 has over 384" in caplog.text


def test_dataset_keeps_long_prompt_within_limit_and_truncates_its_preview():
    prompts = build_dataset([{"prompt": "\x1b" + "x" * 70_000}], max_tokens=70_020)
    assert prompts.max_length == 70_020
    preview = prompts.render_first_prompt()
    assert preview.startswith("<|im_start|>user\n\\x1bxx")
    assert preview.endswith("<|im_start|>assistant\n")
    assert len(preview) < 1100


@given(st.integers(1, 30), st.integers(0, 2**32 - 1))
def test_get_shuffled_indices_returns_each_row_once_per_epoch(row_count, seed):
    indices = dataset.get_shuffled_indices(row_count, 0, 3, seed)
    indices += dataset.get_shuffled_indices(row_count, 3, 2 * row_count, seed)
    first_epoch, second_epoch = indices[:row_count], indices[row_count : 2 * row_count]
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(row_count))
