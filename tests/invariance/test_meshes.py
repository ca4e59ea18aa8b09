"""In bf16, episodes are bitwise equal for any slot count, micro-batch size and mesh."""

import jax
import pytest

from tests.support.backends import FULL_MESH, run_exact_steps
from tests.support.helpers import episodes_to_bytes, get_train_state, make_trainer, mark_long
from tests.support.models import get_family_settings

slow = pytest.mark.slow
LAYOUTS = [
    pytest.param({"rollout.slots": 1, "optim.micro_batch_tokens": 1}, marks=slow),
    {"rollout.cache_tokens": 1},  # so that episodes wait for pages, and are evicted
    FULL_MESH,
    *mark_long({"mesh.tensor": 8}, {"mesh.fsdp": 8}),
    # `tensor` divides no axis.
    pytest.param(
        {"mesh.data": 2, "mesh.tensor": 3, "rollout.slots": 4, "optim.micro_batch_tokens": 480},
        marks=slow,
    ),
]


@pytest.fixture(scope="module")
def expected_episodes():
    return episodes_to_bytes(make_trainer().rollout())


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_episodes_are_exact_and_independent_of_layout(layout, expected_episodes):
    assert episodes_to_bytes(run_exact_steps(make_trainer(layout))[0]) == expected_episodes


@slow
@pytest.mark.parametrize("family", ["qwen2", *mark_long("llama")])
def test_episodes_are_exact_when_mesh_does_not_divide_heads(family):
    """Qwen2 has 2 KV heads, biases and a tied LM head. Llama has 3, as in the LoRA mesh test."""
    settings, _ = get_family_settings(family, vocab_size=264)
    episodes, _ = run_exact_steps(make_trainer(settings | {"mesh.fsdp": 2, "mesh.tensor": 4}))
    assert episodes_to_bytes(episodes) == episodes_to_bytes(make_trainer(settings).rollout())


def test_weights_and_optimizer_state_are_sharded():
    state = get_train_state(make_trainer(FULL_MESH))
    matrices = [leaf for leaf in jax.tree.leaves(state) if leaf.size > 1000]
    assert len(matrices) == 3 * 9
    # They are replicated over `data`.
    assert all(leaf.addressable_shards[0].data.size * 4 == leaf.size for leaf in matrices)
