import copy
import json

import pytest
import tokenizers

from jaxrl import UsageError
from jaxrl.config.loader import read_config
from jaxrl.data import dataset
from jaxrl.data.chat import ChatRenderer, to_messages
from jaxrl.task import Task
from jaxrl.tools.call_formats import detect_call_form
from tests.support.data_files import (
    SYSTEM,
    USER,
    build_chat,
    build_chat_template,
    build_dataset,
    load_builtin_model,
    to_parquet,
    write_file,
)
from tests.support.models import DATA, needs_data

RENDERED = "<|im_start|>user\n3 * 5?<|im_end|>\n<|im_start|>assistant\n"
XML_CALL = (
    "<tool_call><function={{ f.name }}>{% for k, v in f.arguments.items() %}"
    "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function></tool_call>"
)


@pytest.mark.parametrize("text", [RENDERED, RENDERED + "<think>", RENDERED.rstrip()])
def test_render_keeps_prerendered_prompt(text):
    assert build_chat().render(to_messages(text)) == text


def test_render_detects_plain_text_template_and_adds_bos_token_once():
    tokenizer = copy.deepcopy(load_builtin_model("tiny").tokenizer)
    tokenizer.bos_token = "<|im_start|>"
    tokenizer.chat_template = "{{ bos_token }}Q: {{ messages[0].content }}\nA:"
    chat = ChatRenderer(tokenizer, {}, 258, ())
    for text in ("Why?", "Q: Why?\nA:", "<|im_start|>Q: Why?\nA:"):
        assert chat.render(to_messages(text)) == "<|im_start|>Q: Why?\nA:"


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        (RENDERED, {"system_prompt": "Reason."}),
        (RENDERED + "15<|im_end|>", {}),
        ("<|im_start|>user\n3 * 5?<|im_end|>", {}),
        (RENDERED.removeprefix("<|im_start|>user\n"), {}),
        ("<s>[INST] 3 * 5? [/INST]", {}),
    ],
)
def test_render_rejects_partial_markup_in_lazily_tokenized_row(text, settings, monkeypatch):
    monkeypatch.setattr(dataset, "_EAGER_ROW_COUNT", 1)
    with pytest.raises(UsageError, match="row 1: the prompt already contains chat template"):
        build_dataset([{"prompt": "Hi"}, {"prompt": text}], max_tokens=1000, **settings)


def test_render_rejects_message_that_template_omits():
    chat = build_chat("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}")
    with pytest.raises(UsageError, match="omits a message with the role 'system'"):
        chat.render([SYSTEM, USER])


def test_render_passes_template_kwargs():
    chat = build_chat("{{ messages[0].content }}{{ suffix }}", suffix="!")
    assert chat.render(to_messages("Hi")) == "Hi!"


def test_render_drops_nulls_that_parquet_adds_to_tool_schemas():
    def build_row(name, parameter):
        function = {"name": name, "parameters": {"properties": {parameter: {"type": "string"}}}}
        return {"prompt": "Hi", "tools": [{"type": "function", "function": function}]}

    rows = [build_row("f", "a"), build_row("g", "b")]
    actual = build_dataset(write_file("a.parquet", to_parquet(rows)), max_tokens=500)
    expected = build_dataset(rows, max_tokens=500)
    assert [p.tokens.tolist() for p in actual] == [p.tokens.tolist() for p in expected]
    assert '"a"' in actual.render_first_prompt()
    assert '"b"' not in actual.render_first_prompt()


def test_encode_adds_no_second_bos_token():
    tokenizer = copy.deepcopy(load_builtin_model("tiny").tokenizer)
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 256)]
    )
    assert tokenizer("Hi")["input_ids"][0] == 256
    chat = ChatRenderer(tokenizer, {}, 258, ())
    [tokens] = chat.encode([chat.render([USER])])
    assert (tokens[:2] == 256).tolist() == [True, False]


def build_calculator_task(settings):
    defaults = {"reward.workers": 0, "tools.workers": 0, "data.max_prompt_tokens": 900}
    config = read_config("tiny", defaults | settings)
    return Task(config, "digit_share", "calculator", [{"prompt": "Hi"}], "")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (build_chat_template("<tool_call>{{ f | tojson }}</tool_call>"), "hermes"),
        (build_chat_template("{{ f | tojson }}"), "llama3"),
        (build_chat_template(XML_CALL), "xml"),
        (build_chat_template(instructions="{{ tools }} Write <tool_call>\n<function=NAME>"), "xml"),
        (build_chat_template(instructions=""), "hermes"),
    ],
)
def test_detect_call_form_follows_template(template, expected):
    assert detect_call_form(build_chat(template)) == expected


@pytest.mark.parametrize(
    "template",
    [
        build_chat_template("[CALL]{{ f.name }}({{ f.arguments }})"),
        build_chat_template("<tool_call>{{ f.name }} {{ f.arguments }}</tool_call>"),
        build_chat_template(
            instructions="{{ tools }} Write <function_calls>f(x=1)</function_calls>"
        ),
    ],
)
def test_task_rejects_unknown_call_form_unless_one_is_set(template):
    settings = {"data.template_kwargs.chat_template": template}
    with pytest.raises(UsageError, match=r"tools\.call_form"):
        build_calculator_task(settings)
    assert build_calculator_task(settings | {"tools.call_form": "hermes"}).tool_loop


def test_tool_instructions_show_configured_call_form():
    prompt = build_calculator_task({"tools.call_form": "llama3"}).train.render_first_prompt()
    assert '{"name": "its name", "parameters"' in prompt
    assert "<tool_call>" not in prompt


@needs_data
def test_detect_call_form_handles_published_templates():
    def detect_from_file(name):
        return detect_call_form(
            build_chat((DATA / "models" / name / "chat_template.jinja").read_text())
        )

    assert detect_from_file("Qwen3.5-0.8B") == "xml"
    for name in ("Qwen2.5-7B-Instruct", "Qwen3-4B", "Qwen3-VL-4B-Instruct"):
        config = json.loads((DATA / "models" / name / "tokenizer_config.json").read_text())
        assert detect_call_form(build_chat(config["chat_template"])) == "hermes"
    for name in ("gemma-4-E2B-it", "gpt-oss-20b"):
        with pytest.raises(UsageError, match=r"tools\.call_form"):
            detect_from_file(name)
