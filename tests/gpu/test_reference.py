"""Log-probs and gradients on this device agree with those of transformers on the CPU."""

import pytest

from tests.support.helpers import IMAGE_ROWS, ROWS, make_trainer, write_model, write_vision_model
from tests.support.reference import (
    NO_SPARE_IDS,
    RAW_GRADIENT_SETTINGS,
    assert_same_gradient,
    assert_same_logprobs,
    build_surrogate_loss,
    load_reference_model,
)

pytestmark = pytest.mark.gpu

# The largest error of a log-prob, and the largest relative error of a weight's gradient.
TOLERANCES = {"float32": (1e-3, 1e-4), "bfloat16": (0.1, 0.05)}


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *((family, dtype) for family in ("llama", "qwen2", "qwen3_vl") for dtype in TOLERANCES),
        ("qwen3", "bfloat16"),
        ("qwen3_moe", "float32"),  # In bf16, nearly tied experts are chosen differently.
    ],
)
def test_logprobs_and_gradients_match_transformers(family, dtype, tmp_path):
    has_vision, directory = family == "qwen3_vl", tmp_path / "model"
    name = write_vision_model(directory) if has_vision else write_model(directory, family)
    trainer = make_trainer(
        RAW_GRADIENT_SETTINGS | {"model.name": name, "model.dtype": dtype},
        train_data=IMAGE_ROWS if has_vision else ROWS,
    )
    model, episodes, processors = (
        load_reference_model(name),
        trainer.rollout(),
        NO_SPARE_IDS * has_vision,
    )
    logprob_tolerance, gradient_tolerance = TOLERANCES[dtype]
    assert_same_logprobs(model, episodes, processors, logprob_tolerance)
    assert_same_gradient(
        trainer, model, episodes, build_surrogate_loss(model, processors), gradient_tolerance
    )
