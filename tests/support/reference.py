"""Log-probs and gradients from transformers and PyTorch, for comparison with jaxrl's."""

import jax
import numpy as np
import optax
import pytest
import torch
import transformers

from jaxrl.data.image_processor import open_image
from jaxrl.models.tensor_names import map_weights
from tests.support.helpers import write_model

# These suppress the LM head's rows that have no token, for `write_vision_model` and for `tiny`.
NO_SPARE_IDS = [transformers.SuppressTokensLogitsProcessor(range(261, 264))]
NO_SPARE_TINY_IDS = [transformers.SuppressTokensLogitsProcessor(range(258, 320))]
# With these, Adam's first moment equals the gradient.
RAW_GRADIENT_SETTINGS = {"model.dtype": "float32", "optim.b1": 0, "optim.clip_norm": 0}
LINEAR_ROPE = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}


def write_shared_model(directory):
    """Writes the Qwen3 whose float32 programs several tests share, and returns its settings."""
    name = write_model(directory, "qwen3", rope_parameters=LINEAR_ROPE)
    return RAW_GRADIENT_SETTINGS | {"model.name": name}


def load_reference_model(directory):
    config = transformers.AutoConfig.from_pretrained(directory)
    if config.model_type != "qwen3_vl":
        return transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    model = transformers.AutoModelForImageTextToText.from_pretrained(directory)
    model.processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(directory)
    # transformers would treat a sampled placeholder as an image token, so images use an unused id.
    model.placeholder_id, model.config.image_token_id = config.image_token_id, 263
    return model


def compute_reference_logits(model, episode):
    """Returns the logits [new tokens, vocabulary] that predict each token after the prompt."""
    tokens, inputs = torch.tensor(episode.tokens, dtype=torch.long)[None], {}
    if episode.pictures:
        is_prompt = torch.arange(tokens.shape[1]) < episode.prompt_length
        is_image = (tokens == model.placeholder_id) & is_prompt
        images = [open_image(image.source) for image in episode.pictures]
        inputs = {
            "mm_token_type_ids": is_image.int(),
            **model.processor(images, return_tensors="pt"),
        }
        tokens = torch.where(is_image, model.config.image_token_id, tokens)
    return model(input_ids=tokens, **inputs).logits[0, episode.prompt_length - 1 : -1]


def compute_reference_logprobs(model, episode, processors=()):
    tokens, start = torch.tensor(episode.tokens, dtype=torch.long)[None], episode.prompt_length
    logits = compute_reference_logits(model, episode)
    for processor in processors:
        # The ids are distinct, because the penalty's scatter would add a gradient for each repeat.
        contexts = (tokens[0, : start + index].unique()[None] for index in range(len(logits)))
        logits = torch.cat([*map(processor, contexts, logits[:, None], strict=True)])
    logprobs = logits.log_softmax(-1).gather(1, tokens[0, start:, None])[:, 0]
    return logprobs[torch.tensor(episode.sampled[start:] == 1)]


def assert_same_logprobs(model, episodes, processors=(), tolerance=1e-3):
    with torch.no_grad():
        for episode in episodes:
            expected = compute_reference_logprobs(model, episode, processors)
            np.testing.assert_allclose(episode.logprobs, expected, atol=tolerance, rtol=0)


def assert_same_gradient(trainer, model, episodes, compute_token_losses, tolerance=1e-4):
    """Compares `trainer.update` with the token mean of the losses, and returns its metrics."""
    (loss := torch.cat([*map(compute_token_losses, episodes)]).mean()).backward()
    metrics = trainer.update(episodes)
    assert metrics["train/loss"] == pytest.approx(loss.item(), abs=tolerance)
    assert_moment_is_gradient(trainer.learner, model, tolerance)
    return metrics


def get_reference_gradients(model):
    """Returns the gradients by checkpoint name, without PEFT's affixes or fused experts."""
    gradients = {}
    for name, weight in model.named_parameters():
        if not weight.requires_grad:
            continue
        name = name.removeprefix("base_model.model.").removesuffix(".default.weight")
        layer, _, fused_name = name.partition(".experts.")
        if not fused_name:
            gradients[name] = weight.grad.numpy()
            continue
        matrices = ["gate_proj", "up_proj"] if fused_name == "gate_up_proj" else [fused_name]
        for index, gradient in enumerate(weight.grad):
            for matrix, values in zip(matrices, gradient.chunk(len(matrices)), strict=True):
                gradients[f"{layer}.experts.{index}.{matrix}.weight"] = values.numpy()
    return gradients


def assert_moment_is_gradient(learner, model, tolerance=1e-4):
    expected, mappings = get_reference_gradients(model), map_weights(learner.policy.model)
    actual = {
        tensor_name: moment[index]
        for name, moment in jax.device_get(optax.tree.get(learner.optimizer_state, "mu")).items()
        for index, tensor_name in mappings[name].tensor_names.items()
    }
    assert actual.keys() == expected.keys()
    for name in expected:
        error = np.linalg.norm(actual[name].ravel() - expected[name].ravel())
        assert error <= tolerance * np.linalg.norm(expected[name]) + 1e-7, name


def build_surrogate_loss(model, processors=()):
    def compute_token_losses(episode):
        logprobs = compute_reference_logprobs(model, episode, processors)
        return -episode.advantage * (logprobs - logprobs.detach()).exp()

    return compute_token_losses
