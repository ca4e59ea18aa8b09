"""Values derived from the chat template, and the exported files that preserve them."""

import json
from pathlib import Path

import pytest
import transformers

from jaxrl.config.loader import read_config
from jaxrl.config.schema import DataConfig
from jaxrl.models.pretrained import PretrainedModel
from jaxrl.task import Task
from tests.support.data_files import build_chat, build_chat_template, load_builtin_model
from tests.support.helpers import LLAMA3_ROPE, write_model, write_vision_model

START_ID, END_ID = 256, 257
MESSAGES = [{"role": "user", "content": "Hi"}]


def apply_template_kwargs(**template_kwargs):
    return load_builtin_model("tiny").apply_data_settings(
        DataConfig(template_kwargs=template_kwargs)
    )


def read_json(path):
    return json.loads(Path(path).read_text())


def test_template_renders_fixed_date_for_clock_calls():
    template = "{{ strftime_now('%d %b %Y') }} {{ strftime_now(\"%Y\") }}" + build_chat_template()
    assert build_chat(template).render(MESSAGES).startswith("26 Jul 2024 2024")
    tokenizer = apply_template_kwargs(chat_template=template).tokenizer
    assert tokenizer.apply_chat_template(MESSAGES, tokenize=False).startswith("26 Jul 2024 2024")


@pytest.mark.parametrize(
    ("end", "expected"),
    [
        ("<|im_start|>", (START_ID, END_ID)),
        (" \n<|im_start|>\n", (START_ID, END_ID)),
        ("{% if not loop.last %}<|im_start|>{% endif %}", (START_ID, END_ID)),
        ("{{ '<|im_start|>' if m.tool_calls else '<|im_end|>' }}", (START_ID, END_ID)),
        ("<|im_end|><|im_start|>", (END_ID,)),
        ("\n\n", (END_ID,)),
    ],
)
def test_stop_ids_include_end_of_turn_token(end, expected):
    template = build_chat_template("{{ f | tojson }}", end)
    assert apply_template_kwargs(chat_template=template).stop_ids == expected


def test_save_writes_template_and_stop_ids_used_in_training():
    template = "\n{{ greeting }}{{ '!' if loud is undefined or loud }}" + build_chat_template(
        end="<|im_start|>"
    )
    options = {"chat_template": template, "greeting": 'it\'s "%}"\n', "loud": False}
    config = read_config("tiny", {"reward.workers": 0, "data.template_kwargs": options})
    task = Task(config, "digit_share", "", [{"prompt": "Hi"}], "")
    assert task.chat.stop_ids == task.model.stop_ids == (START_ID, END_ID)
    task.model.save(Path("out"))

    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    text = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
    assert text == task.train.render_first_prompt()
    assert text.startswith('\nit\'s "%}"\nuser: Hi')
    assert "!" in tokenizer.apply_chat_template(MESSAGES, tokenize=False, loud=True)
    assert transformers.GenerationConfig.from_pretrained("out").eos_token_id == [END_ID, START_ID]
    reopened = PretrainedModel.from_name("out").apply_data_settings(
        DataConfig(template_kwargs=options)
    )
    assert reopened.tokenizer.chat_template == tokenizer.chat_template


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_save_writes_keys_that_transformers_4_reads(family):
    rope = LLAMA3_ROPE if family == "llama" else {"rope_type": "default", "rope_theta": 5000.0}
    write_model(Path("model"), family, rope_parameters=dict(rope))
    model = PretrainedModel.from_name("model")
    model.tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>"]})
    model.save(Path("out"), "bfloat16")

    config, tokenizer_config = read_json("out/config.json"), read_json("out/tokenizer_config.json")
    assert (config["rope_theta"], config["torch_dtype"]) == (5000.0, "bfloat16")
    if family == "llama":
        assert config["rope_scaling"] | {"rope_theta": 5000.0} == LLAMA3_ROPE
    else:
        assert (config["rope_scaling"], config["num_experts"]) == (None, 8)
    assert tokenizer_config["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert tokenizer_config["additional_special_tokens"] == ["<|im_start|>"]
    assert "extra_special_tokens" not in tokenizer_config
    assert PretrainedModel.from_name("out").model_config == model.model_config


def test_save_writes_vision_settings_used_in_training():
    write_vision_model(Path("model"), tied=True)
    Path("model/chat_template.json").write_text('{"chat_template": "stale"}')
    model = PretrainedModel.from_name("model")
    model.apply_data_settings(DataConfig(max_pixels=4096)).save(Path("out"))

    text_config = read_json("out/config.json")["text_config"]
    assert text_config["rope_scaling"]["mrope_section"] == [4, 2, 2]
    assert (text_config["rope_theta"], text_config["tie_word_embeddings"]) == (1e4, True)
    assert read_json("out/preprocessor_config.json")["max_pixels"] == 4096
    assert PretrainedModel.from_name("out").image_processor.size.longest_edge == 4096
    assert model.image_processor.size.longest_edge == 2**24
    assert not Path("out/chat_template.json").exists()
