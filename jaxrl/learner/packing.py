"""Packs training examples into micro-batches of a few sizes, with each shared prefix once."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl.models.inputs import (
    BlockTable,
    ImagePlacement,
    PackedTokens,
    TokenSegment,
    get_max_tiles,
    pack_tokens,
    place_images,
)
from jaxrl.objectives.base import TrainingExample
from jaxrl.ops.arithmetic import ceil_div

_CALL_OVERHEAD_TOKENS = 192  # the approximate cost of reading every weight and summing its gradient


class Targets(NamedTuple):
    """One entry for each target token, in the order of the examples, followed by padding."""

    loss_mask: Any
    is_sampled: Any  # whether `sampler_logprobs` is set
    token_ids: Any
    logit_index: Any  # the packed token that predicts it
    # Its context is the tokens [prefix_start, prefix_end) and [completion_start, logit_index].
    prefix_start: Any
    prefix_end: Any
    completion_start: Any
    sampler_logprobs: Any
    advantages: Any
    loss_weights: Any


class PackedBatch(NamedTuple):
    tokens: PackedTokens
    targets: Targets


class MicroBatch(NamedTuple):
    token_count: int  # on each replica, including padding
    examples_by_replica: list[list[TrainingExample]]

    @property
    def example_count(self) -> int:
        return sum(map(len, self.examples_by_replica))


def split_micro_batches(
    examples: Sequence[TrainingExample], buckets: Sequence[int], replica_count: int, page_size: int
) -> Iterator[MicroBatch]:
    """Splits `examples` in order. The largest of `buckets` must hold the longest example."""

    def fill_micro_batch(start: int, token_count: int) -> MicroBatch:
        """Assigns `examples[start:]` to replicas in order, up to `token_count` tokens each."""
        batch = MicroBatch(token_count, [[] for _ in range(replica_count)])
        for assigned in batch.examples_by_replica:
            used_tokens, used_tiles = 0, 0
            while start < len(examples):
                example = examples[start]
                lengths = [len(example.tokens) - 1 - example.prefix_length]
                if not (assigned and _has_same_prefix(assigned[-1], example)):
                    lengths.append(example.prefix_length)
                used_tokens += sum(lengths)
                used_tiles += sum(ceil_div(length, page_size) for length in lengths)
                if used_tokens > token_count or used_tiles > get_max_tiles(token_count):
                    break
                assigned.append(example)
                start += 1
        return batch

    def minimize_padding(start: int, sizes: Sequence[int]) -> tuple[float, list[MicroBatch]]:
        """Returns the cost and the cheapest split of `examples[start:]` by decreasing size."""
        best: tuple[float, list[MicroBatch]] = (0 if start == len(examples) else math.inf, [])
        for index, size in enumerate(sizes):
            if (batch := fill_micro_batch(start, size)).example_count:
                cost, rest = minimize_padding(start + batch.example_count, sizes[:index])
                candidate = (cost + size + _CALL_OVERHEAD_TOKENS, [batch, *rest])
                best = min(best, candidate, key=lambda split: split[0])
        return best

    start = 0
    while start < len(examples):
        batches = [fill_micro_batch(start, buckets[-1])]
        if start + batches[0].example_count == len(examples):
            batches = minimize_padding(start, buckets)[1]
        yield from batches
        start += sum(batch.example_count for batch in batches)


def _has_same_prefix(a: TrainingExample, b: TrainingExample) -> bool:
    has_same_tokens = np.array_equal(a.tokens[: a.prefix_length], b.tokens[: b.prefix_length])
    return has_same_tokens and a.images == b.images


def pack_examples(
    examples: Sequence[TrainingExample],
    loss_weights: Mapping[TrainingExample, float],
    token_count: int,
    page_size: int,
) -> tuple[PackedBatch, list[ImagePlacement]]:
    """Packs one replica's `examples`. A page of keys is `page_size` consecutive packed tokens."""
    images: list[ImagePlacement] = []
    image_indices = itertools.count()
    dtypes = (*[bool] * 2, *[np.int32] * 5, *[np.float32] * 3)
    targets = Targets(*(np.zeros(token_count, dtype) for dtype in dtypes))
    segments, offset, target_offset = [], 0, 0
    for index, example in enumerate(examples):
        prefix_length, target_indices = example.prefix_length, example.target_indices
        if index == 0 or not _has_same_prefix(examples[index - 1], example):
            prefix_start, offset = offset, offset + prefix_length
            prefix = BlockTable(np.arange(prefix_start, offset, page_size), length=prefix_length)
            prefix.images = place_images(example.images, image_indices)
            segments.append(TokenSegment(example.tokens[:prefix_length], prefix))
            images += prefix.images
        completion = example.tokens[prefix_length:-1]
        pages = np.arange(offset, offset + len(completion), page_size)
        segments.append(TokenSegment(completion, BlockTable(pages, prefix)))
        is_sampled = example.sampler_logprobs is not None
        values = Targets(
            loss_mask=True,
            is_sampled=is_sampled,
            token_ids=example.tokens[target_indices],
            logit_index=offset + target_indices - 1 - prefix_length,
            prefix_start=prefix_start,
            prefix_end=prefix_start + prefix_length,
            completion_start=offset,
            sampler_logprobs=example.sampler_logprobs if is_sampled else 0,
            advantages=example.advantage,
            loss_weights=loss_weights.get(example, 0),
        )
        for array, value in zip(targets, values, strict=True):
            array[target_offset : target_offset + len(target_indices)] = value
        offset, target_offset = offset + len(completion), target_offset + len(target_indices)
    tokens = pack_tokens(segments, token_count, ceil_div(token_count, page_size), page_size)
    return PackedBatch(tokens, targets), images


def compute_loss_weights(
    examples: Sequence[TrainingExample], aggregation: str, max_new_tokens: int
) -> dict[TrainingExample, float]:
    """Returns each example's per-token weight, for `algo.average=aggregation` over all of them."""
    lengths, count = np.array([len(example.target_indices) for example in examples]), len(examples)
    denominators: dict[str, np.ndarray | float] = {
        "token": int(lengths.sum()),
        "sequence": count * lengths,
        "sequence_sum": count,
        "budget": count * max_new_tokens,
    }
    return dict(zip(examples, (np.ones(count) / denominators[aggregation]).tolist(), strict=True))
