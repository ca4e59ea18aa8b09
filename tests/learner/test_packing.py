import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.learner.packing import Targets, pack_examples, split_micro_batches
from jaxrl.objectives.base import TrainingExample

PAGE_SIZE = 32


def make_example(group, prompt_length, completion_length):
    tokens = np.r_[np.full(prompt_length, group + 1), np.arange(completion_length) + 100]
    return TrainingExample(tokens, np.arange(len(tokens)) >= prompt_length, group)


@given(
    st.lists(st.tuples(st.integers(1, 120), st.lists(st.integers(1, 130), min_size=1, max_size=9))),
    st.integers(1, 4),
)
def test_packing_preserves_every_target_and_its_context(groups, replica_count):
    examples = [
        make_example(group, prompt_length, completion_length)
        for group, (prompt_length, completion_lengths) in enumerate(groups)
        for completion_length in completion_lengths
    ]
    batches = split_micro_batches(examples, (64, 128, 256), replica_count, PAGE_SIZE)
    parts = [(part, batch.token_count) for batch in batches for part in batch.examples_by_replica]
    assert [example for part, _ in parts for example in part] == examples
    for part, token_count in parts:
        (tokens, targets), _ = pack_examples(part, {}, token_count, PAGE_SIZE)
        expected = [(example, index) for example in part for index in example.target_indices]
        prefix_tokens = sum({example.group: example.prefix_length for example in part}.values())
        assert targets.loss_mask.sum() == len(expected)
        assert np.count_nonzero(tokens.token_ids) == prefix_tokens + len(expected)
        for (example, index), target in zip(
            expected, map(Targets, *targets, strict=True), strict=False
        ):
            context = np.r_[
                target.prefix_start : target.prefix_end,
                target.completion_start : target.logit_index + 1,
            ]
            actual = [*tokens.token_ids[context], target.token_ids]
            assert actual == example.tokens[: index + 1].tolist()
            assert tokens.positions[target.logit_index].tolist() == [index - 1] * 3
