"""Dataset files, and data components that are built without a Task or a Trainer."""

import csv
import functools
import io
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
from hypothesis import strategies as st

from jaxrl.config.schema import DataConfig
from jaxrl.data.chat import ChatRenderer
from jaxrl.data.columns import read_records
from jaxrl.data.dataset import PromptDataset
from jaxrl.models.pretrained import PretrainedModel

ROWS = [{"question": 'aé, "b";\nc', "answer": "01"}, {"question": "b", "answer": "2"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'question,answer\n"aé, ""b"";\nc",01\nb,2\n'
SYSTEM = {"role": "system", "content": "Reason."}
USER = {"role": "user", "content": "3 * 5?"}
SOLUTION = {"role": "assistant", "content": "It is 15."}
CELL_TEXT = st.text(st.characters(codec="utf-8", exclude_characters="{\0"), min_size=1).filter(
    str.strip
)

# The result is shared, so callers must not mutate it.
load_builtin_model = functools.cache(PretrainedModel.from_name)


def write_file(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def to_parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


def to_csv(rows, **dialect):
    writer = csv.DictWriter(buffer := io.StringIO(), rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue()


def to_verl_row(row):
    return {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": row["question"]}],
        "reward_model": {"style": "rule", "ground_truth": row["answer"]},
        "extra_info": {"index": 0},
    }


def encode_image(image, image_format="PNG", **options):
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def read_rows(source, setting="data.train", **data_settings):
    return [r.columns for r in read_records(source, setting, DataConfig(**data_settings))]


def assert_reads_as(source, expected_rows, setting="data.train"):
    """`source` has the questions and answers of `expected_rows`."""
    assert [(row["messages"], row["answer"]) for row in read_rows(source, setting)] == [
        ([{"role": "user", "content": row["question"]}], row["answer"]) for row in expected_rows
    ]


def build_chat(template=None, model_name="tiny", tools=(), call_form="auto", **template_kwargs):
    model = load_builtin_model(model_name)
    template_kwargs |= {"chat_template": template} if template else {}
    return ChatRenderer(
        model.tokenizer,
        template_kwargs,
        model.tokenizer_vocab_size,
        [model.tokenizer.eos_token_id],
        tools,
        call_form,
    )


def build_dataset(source, max_tokens=192, template=None, model_name="tiny", **data_settings):
    config = DataConfig(**data_settings)
    return PromptDataset(
        read_records(source, "data.train", config),
        build_chat(template, model_name),
        max_tokens,
        "data.train",
        load_builtin_model(model_name).build_image_preprocessor(config.max_pixels),
    )


def build_chat_template(call="", end="<|im_end|>", instructions="{{ tools | tojson }}"):
    """`call` renders the function `f` of each tool call, and `end` closes each turn."""
    return (
        f"{{% if tools %}}{instructions}{{% endif %}}"
        "{% for m in messages %}{{ m.role }}: {{ m.content }}"
        f"{{% for c in m.tool_calls or [] %}}{{% set f = c.function %}}{call}{{% endfor %}}{end}"
        "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )
