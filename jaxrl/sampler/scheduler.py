"""The host-side scheduler of one replica: admission, preemption and the prefill queue."""

import bisect
import collections
import dataclasses
import heapq
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrl.episode import Episode, ImageInput, Stop
from jaxrl.models.inputs import (
    BlockTable,
    ImagePlacement,
    PackedTokens,
    TokenSegment,
    build_prefix_tiles,
    get_max_tiles,
    pack_tokens,
    place_images,
)
from jaxrl.ops.arithmetic import ceil_div
from jaxrl.sampler.model_runner import (
    DECODE_PREFIX_TILE_SIZE,
    MAX_DECODE_STEPS_PER_CALL,
    DecodeBatch,
    DecodeOutput,
    ModelRunner,
)
from jaxrl.sampler.page_allocator import PageAllocator


@dataclasses.dataclass(order=True)
class SequenceState:
    """An unfinished episode. Between turns it has no slot, but keeps its pages until evicted."""

    turn: int
    arrival_index: int
    episode: Episode = dataclasses.field(compare=False)
    prefix: BlockTable = dataclasses.field(compare=False)
    completion: BlockTable = dataclasses.field(compare=False)
    max_new_tokens: int = dataclasses.field(compare=False)


class PrefillBatch(NamedTuple):
    tokens: PackedTokens
    images: list[ImagePlacement]  # to encode before the prefill


class Scheduler:
    def __init__(self, runner: ModelRunner, image_buffer_size: int) -> None:
        self._runner, self._shapes = runner, runner.shapes
        self._page_size = runner.spec.backend.page_size
        self._max_pages = ceil_div(runner.shapes.max_length, self._page_size)
        self.allocator = PageAllocator(runner.shapes.page_count, self._page_size)
        self.running: list[SequenceState] = []  # in arrival order, so a group is adjacent
        self.waiting: collections.deque[SequenceState] = collections.deque()
        self.resume_queue: list[SequenceState] = []  # a heap of preempted or continued sequences
        self._prefill_queue: collections.deque[TokenSegment] = collections.deque()
        self._prefix_ref_counts: dict[BlockTable, int] = {}
        self._pending_images: dict[BlockTable, Sequence[ImageInput]] = {}
        self._arrival_counter = itertools.count()
        # A ring buffer, large enough for one prefill and the rest of the last prompt in it.
        self._image_indices = itertools.cycle(range(image_buffer_size))

    @property
    def has_waiting(self) -> bool:
        return bool(self.waiting or self.resume_queue)

    def add_group(self, episodes: Sequence[Episode], max_new_tokens: int) -> list[SequenceState]:
        """Queues `episodes`, which share one prompt."""
        no_pages = np.zeros(0, np.int32)
        prefix = BlockTable(no_pages)
        self._prefix_ref_counts[prefix] = len(episodes)
        sequences = [
            SequenceState(0, index, episode, prefix, BlockTable(no_pages, prefix), max_new_tokens)
            for episode, index in zip(episodes, self._arrival_counter, strict=False)
        ]
        self.waiting += sequences
        return sequences

    def schedule_step(self) -> list[PrefillBatch]:
        """Allocates pages for one decode call and admits sequences. Returns their prefills."""
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if not self._count_new_pages(sequence, 1) or self._allocate_pages(sequence):
                index += 1
            else:
                heapq.heappush(self.resume_queue, self.running.pop())
        # Admitting up to the last page would force a preemption in the next step.
        watermark = sum(self._count_new_pages(sequence, 2) for sequence in self.running)
        while self.has_waiting and len(self.running) < self._shapes.max_slots:
            is_new = self._prefers_new_sequence(watermark)
            sequence = self.waiting[0] if is_new else self.resume_queue[0]
            if not self._allocate_pages(sequence, watermark):
                assert self.running, "The cache has capacity for at least one episode."
                break
            self._admit_sequence(
                self.waiting.popleft() if is_new else heapq.heappop(self.resume_queue)
            )
            watermark += self._count_new_pages(sequence, 2)
        prefills = []
        while self._prefill_queue:
            prefills.append(self.build_prefill_batch())
        return prefills

    def build_prefill_batch(self) -> PrefillBatch:
        """Takes as many queued tokens as fit one call, splitting the last segment if necessary."""
        free_tokens = self._shapes.prefill_tokens
        free_tiles, segments, images = get_max_tiles(free_tokens), [], []
        while self._prefill_queue and (capacity := min(free_tokens, free_tiles * self._page_size)):
            token_ids, table, start = self._prefill_queue.popleft()
            if table in self._pending_images:
                table.images = place_images(self._pending_images.pop(table), self._image_indices)
                images += table.images
            token_ids, rest = token_ids[:capacity], token_ids[capacity:]
            if len(rest):
                self._prefill_queue.appendleft(TokenSegment(rest, table, start + capacity))
            segments.append(TokenSegment(token_ids, table, start))
            free_tokens -= len(token_ids)
            free_tiles -= ceil_div(len(token_ids), self._page_size)
        tokens = pack_tokens(
            segments, self._shapes.prefill_tokens, self._max_pages, self._page_size
        )
        return PrefillBatch(tokens, images)

    def build_decode_batch(self, slot_count: int, rng_seed: tuple[int, ...]) -> DecodeBatch:
        """Puts the running sequences in the first of `slot_count` slots."""
        history_length = self._shapes.max_length * self._runner.sampling.has_repetition_penalty
        prefixes = [(sequence.prefix, 1) for sequence in self.running]
        batch = DecodeBatch(
            token_ids=np.zeros(slot_count, np.int32),
            positions=np.zeros(slot_count, np.int32),
            rope_deltas=np.zeros(slot_count, np.int32),
            remaining_tokens=np.zeros(slot_count, np.int32),
            prefix_lengths=np.zeros(slot_count, np.int32),
            block_tables=np.zeros((slot_count, self._max_pages), np.int32),
            prefix_tiles=build_prefix_tiles(
                prefixes, DECODE_PREFIX_TILE_SIZE, slot_count, self._max_pages
            ),
            rng_key_data=np.zeros((slot_count, len(rng_seed) + 2), np.uint32),
            token_history=np.zeros((slot_count, history_length), np.int32),
        )
        for slot, sequence in enumerate(self.running):
            episode, completion = sequence.episode, sequence.completion
            batch.token_ids[slot] = episode.tokens[-1]
            batch.positions[slot] = len(episode.tokens) - 1
            batch.rope_deltas[slot] = sum(image.rope_delta for image in episode.pictures)
            batch.remaining_tokens[slot] = sequence.max_new_tokens - completion.length
            batch.prefix_lengths[slot] = sequence.prefix.length
            batch.block_tables[slot, : len(completion.pages)] = completion.pages
            batch.rng_key_data[slot] = (*rng_seed, episode.group, episode.sample)
            if history_length:
                batch.token_history[slot, : len(episode.tokens)] = episode.tokens
        return batch

    def process_output(self, output: DecodeOutput) -> list[SequenceState]:
        """Appends the sampled tokens. Returns the sequences whose turn ended, without slots."""
        slots = zip(self.running, *output[:2], output.token_counts.tolist(), strict=False)
        for sequence, token_ids, logprobs, count in slots:
            sequence.episode.extend(token_ids[:count], logprobs[:count])
            sequence.completion.length += count
            if sequence.episode.tokens.item(-1) in self._runner.stop_ids:
                sequence.episode.stop = Stop.EOS
            elif sequence.completion.length == sequence.max_new_tokens:
                sequence.episode.stop = Stop.LENGTH
        stopped = [sequence for sequence in self.running if sequence.episode.stop]
        self.running = [sequence for sequence in self.running if not sequence.episode.stop]
        return stopped

    def resume_sequence(self, sequence: SequenceState) -> None:
        """Queues the next turn of `sequence`, whose episode has received its tool results."""
        sequence.turn += 1
        heapq.heappush(self.resume_queue, sequence)

    def free_sequence(self, sequence: SequenceState) -> None:
        self.allocator.free_pages(sequence.completion)
        self._prefix_ref_counts[sequence.prefix] -= 1
        if not self._prefix_ref_counts[sequence.prefix]:
            self.allocator.free_pages(sequence.prefix)
            del self._prefix_ref_counts[sequence.prefix]

    def abort_sequence(self, sequence: SequenceState) -> None:
        """Removes an unfinished `sequence` from every queue, between two steps."""
        self.running = [other for other in self.running if other is not sequence]
        self.resume_queue = sorted(other for other in self.resume_queue if other is not sequence)
        self.waiting = collections.deque(other for other in self.waiting if other is not sequence)
        self.free_sequence(sequence)

    def _prefers_new_sequence(self, watermark: int) -> bool:
        """New sequences go first unless that evicts pages, so that more tool calls overlap."""
        if not (self.waiting and self.resume_queue):
            return bool(self.waiting)
        missing_count = self.allocator.count_missing_pages(self._get_max_lengths(self.waiting[0]))
        return missing_count + watermark <= len(self.allocator.free_list)

    def _admit_sequence(self, sequence: SequenceState) -> None:
        episode = sequence.episode
        if episode.pictures and not sequence.prefix.length:
            self._pending_images[sequence.prefix] = episode.pictures
        prefix_ids, completion_ids = np.split(episode.tokens[:-1], [episode.prefix_length])
        for table, ids in ((sequence.prefix, prefix_ids), (sequence.completion, completion_ids)):
            if table.length < len(ids):
                self._prefill_queue.append(TokenSegment(ids[table.length :], table, table.length))
                table.length = len(ids)
        bisect.insort(self.running, sequence, key=lambda each: each.arrival_index)

    def _allocate_pages(self, sequence: SequenceState, watermark: int = 0) -> bool:
        return self.allocator.allocate_pages(
            self._get_max_lengths(sequence),
            lambda: {table for each in self.running for table in (each.prefix, each.completion)},
            watermark,
        )

    def _get_max_lengths(self, sequence: SequenceState) -> dict[BlockTable, int]:
        """Returns the tokens that each table of `sequence` can hold after one decode call."""
        length = len(sequence.episode.new_tokens) + MAX_DECODE_STEPS_PER_CALL
        return {
            sequence.prefix: sequence.episode.prefix_length,
            sequence.completion: min(sequence.max_new_tokens, length),
        }

    def _count_new_pages(self, sequence: SequenceState, call_count: int) -> int:
        """Returns the pages that a running `sequence` lacks for `call_count` decode calls."""
        length = sequence.completion.length + call_count * MAX_DECODE_STEPS_PER_CALL
        page_count = ceil_div(min(sequence.max_new_tokens, length), self._page_size)
        return page_count - len(sequence.completion.pages)
