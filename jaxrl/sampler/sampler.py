"""The decode loop, for training, evaluation and serving."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.stages import Traced

from jaxrl.distributed import multihost
from jaxrl.distributed.mesh import (
    concatenate_replicas,
    count_replicas,
    list_local_replicas,
    split_replicas,
)
from jaxrl.episode import Episode
from jaxrl.policy import Policy
from jaxrl.sampler.model_runner import (
    MAX_DECODE_STEPS_PER_CALL,
    MIN_DECODE_STEPS_PER_REFILL,
    DecodeBatch,
    DecodeOptions,
    DecodeOutput,
    ModelRunner,
)
from jaxrl.sampler.scheduler import PrefillBatch, Scheduler, SequenceState

_IDLE_POLL_SECONDS = 0.02  # the longest wait for a tool before the hosts synchronize again


class GenerationOptions(NamedTuple):
    max_new_tokens: int
    temperature: float  # 0 is greedy
    rng_seed: tuple[int, int, int]  # With the group, sample and position, it keys each token.
    # Called after each turn. It may append tokens and clear `stop` to request another turn.
    handle_turn: Callable[[Episode], Future[None]] | None = None
    max_decode_steps: int = MAX_DECODE_STEPS_PER_CALL  # in one step


class Sampler:
    """Holds an inference copy of the policy's current weights, the KV caches and the schedulers.

    Scheduling never changes an episode. All hosts take the same steps, idle ones with padding.
    """

    def __init__(self, policy: Policy, runner: ModelRunner, options: GenerationOptions) -> None:
        self._policy, self._runner, self._options = policy, runner, options
        self._mesh, buffer_size = policy.spec.mesh, policy.vision_runner.shapes.buffer_size
        self.schedulers = [Scheduler(runner, buffer_size) for _ in list_local_replicas(self._mesh)]
        self._model, self._caches = runner.prepare_model(policy.model)
        self._image_embeddings: Array | None = None
        self._output: DecodeOutput | None = None
        self._pending_turns: dict[Future[None], tuple[Scheduler, SequenceState]] = {}
        self._finished: list[Episode] = []

    def generate_episodes(self, groups: Sequence[Sequence[Episode]]) -> Iterator[Episode]:
        """Completes this host's part of `groups` in place, and yields each episode as it ends."""
        for scheduler, replica in zip(
            self.schedulers, list_local_replicas(self._mesh), strict=True
        ):
            for group in groups[replica :: count_replicas(self._mesh)]:
                scheduler.add_group(group, self._options.max_new_tokens)
        while self.launch_step():
            yield from self.pop_finished()  # The caller's work overlaps the decode call.
            self.finish_step()
        yield from self.pop_finished()

    def launch_step(self) -> bool:
        """Schedules, and dispatches the prefills and one decode call. False if no work remains."""
        poll_timeout_seconds = _IDLE_POLL_SECONDS if self._output is None else 0
        for future in wait(self._pending_turns, poll_timeout_seconds, FIRST_COMPLETED).done:
            future.result()
            self._finish_or_resume(*self._pending_turns.pop(future))
        prefills = [scheduler.schedule_step() for scheduler in self.schedulers]
        running_counts = [len(scheduler.running) for scheduler in self.schedulers]
        has_free_slot = min(running_counts) < self._runner.shapes.max_slots
        turn_count = len(self._pending_turns)
        prefill_count, max_running_count, has_pending_turns, returns_early = (
            multihost.synchronize_max(
                [
                    max(map(len, prefills)),
                    max(running_counts),
                    turn_count,
                    turn_count and has_free_slot,
                ]
            )
        )
        for index in range(prefill_count):
            self._run_prefill([queue[index] if index < len(queue) else None for queue in prefills])
        self._output = None
        if max_running_count:
            # A tool result can arrive at any time, and a free slot should take it soon.
            max_steps = (
                MIN_DECODE_STEPS_PER_REFILL if returns_early else self._options.max_decode_steps
            )
            inputs = self._build_decode_inputs(max_running_count, max_steps)
            self._caches, self._output = self._runner.decode(self._model, self._caches, *inputs)
        return bool(max_running_count or has_pending_turns)

    def finish_step(self) -> None:
        """Waits for the decode call, and appends its tokens to the episodes."""
        outputs = split_replicas(self._output) if self._output else ()
        for scheduler, output in zip(self.schedulers, outputs, strict=False):
            for sequence in scheduler.process_output(output):
                if handle_turn := self._options.handle_turn:
                    self._pending_turns[handle_turn(sequence.episode)] = scheduler, sequence
                else:
                    self._finish_or_resume(scheduler, sequence)

    def pop_finished(self) -> list[Episode]:
        finished, self._finished = self._finished, []
        return finished

    def trace_programs(self) -> Iterator[Traced]:
        """Yields prefill, and then decode at every batch size. The policy may be abstract."""
        batches = [scheduler.build_prefill_batch().tokens for scheduler in self.schedulers]
        tokens = concatenate_replicas(self._mesh, batches)
        image_embeddings = self._policy.vision_runner.get_abstract_buffer()
        yield self._runner.prefill.trace(self._model, self._caches, tokens, image_embeddings)
        for slot_count in self._runner.shapes.slot_buckets:
            inputs = self._build_decode_inputs(slot_count, max_steps=1)
            yield self._runner.decode.trace(self._model, self._caches, *inputs)

    def _finish_or_resume(self, scheduler: Scheduler, sequence: SequenceState) -> None:
        if sequence.episode.stop:
            scheduler.free_sequence(sequence)
            self._finished.append(sequence.episode)
        else:
            scheduler.resume_sequence(sequence)

    def _run_prefill(self, optional_batches: Sequence[PrefillBatch | None]) -> None:
        # The queues have been drained, so a scheduler builds an empty batch.
        batches = [each or self.schedulers[0].build_prefill_batch() for each in optional_batches]
        patches = self._policy.pack_images([batch.images for batch in batches])
        embeddings = self._policy.vision_runner.encode_images(
            self._model, patches, self._image_embeddings
        )
        tokens = concatenate_replicas(self._mesh, [batch.tokens for batch in batches])
        self._caches = self._runner.prefill(self._model, self._caches, tokens, embeddings)
        self._image_embeddings = embeddings

    def _build_decode_inputs(
        self, max_running_count: int, max_steps: int
    ) -> tuple[DecodeBatch, DecodeOptions]:
        buckets, options = (0, *self._runner.shapes.slot_buckets), self._options
        index = next(index for index, size in enumerate(buckets) if size >= max_running_count)

        def build_inputs(scheduler: Scheduler) -> tuple[DecodeBatch, DecodeOptions]:
            count, can_refill = len(scheduler.running), scheduler.has_waiting or options.handle_turn
            return scheduler.build_decode_batch(buckets[index], options.rng_seed), DecodeOptions(
                inverse_temperature=np.array([1 / (options.temperature or 1)], np.float32),
                is_greedy=np.array([options.temperature == 0]),
                max_steps=np.array([max_steps], np.int32),
                refill_threshold=np.array(
                    [count - max(1, count // 32) if can_refill else -1], np.int32
                ),
                shrink_threshold=np.array([buckets[index - 1]], np.int32),
            )

        return concatenate_replicas(self._mesh, [build_inputs(each) for each in self.schedulers])


def synchronize_episodes[Result](
    episodes: Sequence[Episode], process_local: Callable[[], dict[Episode, Result]]
) -> dict[Episode, Result]:
    """Runs `process_local` on each host, and copies its episodes and results to all hosts."""

    def serialize_results() -> list[tuple[int, dict[str, Any], Result]]:
        local = process_local()
        return [(i, e.get_saved_fields(), local[e]) for i, e in enumerate(episodes) if e in local]

    results = {}
    for index, fields, result in itertools.chain(*multihost.all_gather_objects(serialize_results)):
        vars(episodes[index]).update(fields)
        results[episodes[index]] = result
    return results
