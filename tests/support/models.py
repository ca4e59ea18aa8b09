"""Model directories for tests."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.helpers import IMAGE_ROWS, ROWS, write_model, write_vision_model

DATA = Path(os.environ.get("JAXRL_TEST_DATA", ""))
needs_data = pytest.mark.skipif("JAXRL_TEST_DATA" not in os.environ, reason="needs published files")


def get_family_settings(name, directory=Path("model"), **options):
    """Writes a random model of a `model_type`, or for "lora", and returns its settings and rows."""
    if name == "qwen3_vl":
        return {"model.name": write_vision_model(directory, **options)}, IMAGE_ROWS
    if name == "lora":
        return {
            "model.name": write_model(directory, "llama", **options),
            "model.lora_rank": 8,
        }, ROWS
    return {"model.name": write_model(directory, name, **options)}, ROWS


def write_published_model(name, directory, is_narrowed=True):
    """Writes a published config and tokenizer, without weights. All Qwen models share merges."""
    shutil.copytree(DATA / "models/Qwen2.5-7B-Instruct", directory, copy_function=shutil.copyfile)
    if name.startswith("Qwen3"):
        sibling = DATA / "models" / ("Qwen3-VL-4B-Instruct" if "VL" in name else "Qwen3-4B")
        shutil.copytree(sibling, directory, copy_function=shutil.copyfile, dirs_exist_ok=True)
    config = json.loads((DATA / "models" / name / "config.json").read_text())
    if is_narrowed:
        text = config.get("text_config", config)
        hidden = 8 * text["num_attention_heads"]
        text |= {"num_hidden_layers": 2, "hidden_size": hidden, "intermediate_size": 128}
        text |= {"moe_intermediate_size": 16} if "num_experts" in text else {}
        vision = {"depth": 2, "hidden_size": 128, "intermediate_size": 64, "num_heads": 4}
        vision |= {"out_hidden_size": hidden, "deepstack_visual_indexes": [0]}
        config.get("vision_config", {}).update(vision)
    Path(directory, "config.json").write_text(json.dumps(config))
    return directory
