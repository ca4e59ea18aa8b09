"""The sampler with a model. The tests use the default model's shapes, to share its programs."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from jaxrl import Stop
from jaxrl.sampler.model_runner import MIN_DECODE_STEPS_PER_REFILL
from jaxrl.sampler.scheduler import Scheduler
from tests.support.backends import FULL_MESH, assert_counts_fit, sample_episodes
from tests.support.helpers import ROWS, assert_exact_update, make_trainer, save_tensors

STOP_IDS = list(range(0, 258, 12))


@pytest.fixture
def model_directory():
    """A checkpoint of the default model, whose LM head has 320 rows for 258 token ids."""
    make_trainer().export("model")
    return Path("model").absolute()


@pytest.fixture
def trainer_with_stop_ids(model_directory):
    """Id 257 is the tokenizer's EOS token and the padding token, and occurs in every prompt."""
    config_path = model_directory / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"pad_token_id": 257}))
    (model_directory / "generation_config.json").write_text(json.dumps({"eos_token_id": STOP_IDS}))
    return make_trainer({"model.name": str(model_directory)})


def test_completions_follow_their_recorded_logprobs():
    """Completions have two tokens, so the samples at both positions must also be independent."""
    trainer = make_trainer({"rollout.top_k": 4})
    group = next(iter(trainer.task.train)).create_episodes(0, 4000)
    episodes = sample_episodes(trainer, [group], max_new_tokens=2)
    sequences = [episode.tokens.tobytes() for episode in episodes]
    _, indices, counts = np.unique(sequences, return_index=True, return_counts=True)
    probabilities = np.exp([episodes[index].logprobs.sum(dtype=float) for index in indices])
    assert probabilities.sum() == pytest.approx(1, abs=1e-5)
    assert_counts_fit(counts, probabilities)


def test_rng_keys_differ_across_seeds_steps_groups_and_samples():
    sequences = set()  # Random weights do not depend on `seed`, so it affects only the sampler.
    for seed, step in [(0, 0), (0, 1), (1, 0)]:
        trainer = make_trainer(FULL_MESH | {"seed": seed}, train_data=ROWS[-1:])
        trainer.step = step
        sequences |= {episode.tokens.tobytes() for episode in trainer.rollout()}
    assert len(sequences) == 3 * 15


def test_padding_rows_of_lm_head_are_exported_but_never_sampled(model_directory):
    tensors = safetensors.numpy.load_file(model_directory / "model.safetensors")
    tensors["lm_head.weight"][258:] *= 50
    save_tensors(model_directory, tensors)
    trainer = make_trainer({"model.name": str(model_directory)})
    trainer.export("exported")
    exported = safetensors.numpy.load_file("exported/model.safetensors")
    assert {name: tensor.tobytes() for name, tensor in exported.items()} == {
        name: tensor.tobytes() for name, tensor in tensors.items()
    }
    episodes = trainer.rollout()
    assert max(episode.tokens.max() for episode in episodes) < 258
    assert_exact_update(trainer, episodes)


def test_every_stop_id_ends_episode_and_is_trained_on(trainer_with_stop_ids):
    trainer = trainer_with_stop_ids
    episodes = trainer.rollout()
    for episode in episodes:
        *is_early_stop, ends_with_stop = np.isin(episode.new_tokens, [*STOP_IDS, 257])
        assert not any(is_early_stop)
        assert episode.stop == (Stop.EOS if ends_with_stop else Stop.LENGTH)
        assert 257 in episode.tokens[: episode.prompt_length]
        text_ids = episode.new_tokens[:-1] if ends_with_stop else episode.new_tokens
        assert episode.completion == trainer.tokenizer.decode(text_ids, skip_special_tokens=True)
    assert len({episode.tokens[-1] for episode in episodes if episode.stop == Stop.EOS}) > 1
    assert_exact_update(trainer, episodes)


def test_decode_returns_for_refill_after_minimum_step_count(trainer_with_stop_ids, monkeypatch):
    process_output, step_counts = Scheduler.process_output, []

    def record_step_count(scheduler, output):
        if scheduler.has_waiting:
            step_counts.append(output.token_counts.max())
        return process_output(scheduler, output)

    monkeypatch.setattr(Scheduler, "process_output", record_step_count)
    group = next(iter(trainer_with_stop_ids.task.train)).create_episodes(0, 80)
    sample_episodes(trainer_with_stop_ids, [group], max_new_tokens=40)
    assert set(step_counts) == {MIN_DECODE_STEPS_PER_REFILL}
