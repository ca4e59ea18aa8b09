"""The scheduler without a model: a simulated cache holds token ids instead of keys and values."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxrl import Episode, Stop
from jaxrl.models.inputs import PADDING_INDEX
from jaxrl.ops.logits import SamplingParams
from jaxrl.sampler.model_runner import MAX_DECODE_STEPS_PER_CALL, DecodeOutput, SamplerShapes
from jaxrl.sampler.scheduler import Scheduler

PAGE_SIZE, MAX_SLOTS, MAX_PROMPT_TOKENS, MAX_NEW_TOKENS, STOP_ID = 32, 5, 192, 200, 257
MIN_PAGES, AMPLE_PAGES = 13, 1000  # for one episode, and for all of them
# Each is a prompt length and a group size.
group_shapes = st.lists(st.tuples(st.integers(1, MAX_PROMPT_TOKENS), st.integers(1, 6)), max_size=8)
page_counts = st.sampled_from([MIN_PAGES, 20, AMPLE_PAGES])


def build_scheduler(page_count, shapes, rng):
    """Returns a scheduler with one queued group for each of `shapes`, and all its sequences."""
    runner = SimpleNamespace(
        shapes=SamplerShapes((MAX_SLOTS,), 128, page_count, MAX_PROMPT_TOKENS + MAX_NEW_TOKENS),
        spec=SimpleNamespace(backend=SimpleNamespace(page_size=PAGE_SIZE)),
        sampling=SamplingParams(258),
        stop_ids=(STOP_ID,),
    )
    scheduler, sequences = Scheduler(runner, image_buffer_size=0), []
    for group, (prompt_length, group_size) in enumerate(shapes):
        prompt = rng.integers(250, size=prompt_length)
        episodes = [
            Episode.from_prompt(prompt, row=0, group=group, sample=i) for i in range(group_size)
        ]
        sequences += scheduler.add_group(episodes, MAX_NEW_TOKENS)
    return scheduler, sequences


def list_slots(pages):
    return (pages[:, None] + np.arange(PAGE_SIZE)).ravel()


def simulate_step(scheduler, cache, rng):
    """Returns the number of prefilled tokens, and the sequences whose turn has ended."""
    prefill_count = 0
    for tokens, _ in scheduler.schedule_step():
        is_valid = tokens.slot_mapping != PADDING_INDEX
        cache[tokens.slot_mapping[is_valid]] = tokens.token_ids[is_valid]
        prefill_count += is_valid.sum()
    batch, outputs = scheduler.build_decode_batch(MAX_SLOTS, (0, 0, 0)), []
    assert np.count_nonzero(batch.remaining_tokens) == len(scheduler.running)
    for slot, sequence in enumerate(scheduler.running):
        prefix_slots = list_slots(sequence.prefix.pages)[: batch.prefix_lengths[slot]]
        slots = np.r_[prefix_slots, list_slots(batch.block_tables[slot])]
        position = batch.positions[slot]
        context = [*cache[slots[:position]], batch.token_ids[slot]]
        assert context == sequence.episode.tokens.tolist()
        count = min(rng.integers(1, MAX_DECODE_STEPS_PER_CALL + 1), batch.remaining_tokens[slot])
        token_ids = np.r_[rng.integers(250, size=count - 1), rng.choice([5, STOP_ID])]
        cache[slots[position : position + count]] = [batch.token_ids[slot], *token_ids[:-1]]
        outputs.append(token_ids)
    token_counts = np.array([len(token_ids) for token_ids in outputs])
    output = DecodeOutput(outputs, [0.0 * token_ids for token_ids in outputs], token_counts)
    return prefill_count, scheduler.process_output(output)


def assert_all_pages_are_free(scheduler, page_count):
    expected = list(range(0, page_count * PAGE_SIZE, PAGE_SIZE))
    assert sorted(scheduler.allocator.free_list) == expected


@given(group_shapes, page_counts, st.integers(0, 99))
def test_cache_holds_each_context_under_random_turns_and_evictions(shapes, page_count, seed):
    rng, cache = np.random.default_rng(seed), np.full(page_count * PAGE_SIZE, -1)
    scheduler, sequences = build_scheduler(page_count, shapes, rng)
    paused, finished, prefill_count, tool_token_count = [], [], 0, 0
    while scheduler.has_waiting or scheduler.running or paused:
        count, stopped = simulate_step(scheduler, cache, rng)
        prefill_count, candidates, paused = prefill_count + count, paused + stopped, []
        for sequence in candidates:
            episode = sequence.episode
            if rng.random() < 0.5:  # Its tool call is still running.
                paused.append(sequence)
            elif rng.random() < 0.6 and len(episode.new_tokens) + 9 < MAX_NEW_TOKENS:
                episode.extend(rng.integers(250, size=9))
                episode.stop, tool_token_count = None, tool_token_count + 9
                scheduler.resume_sequence(sequence)
            else:
                scheduler.free_sequence(sequence)
                finished.append(episode)
    assert_all_pages_are_free(scheduler, page_count)
    assert len(finished) == len(set(finished)) == len(sequences)
    for episode in finished:
        assert episode.stop == (Stop.EOS if episode.tokens[-1] == STOP_ID else Stop.LENGTH)
        assert episode.stop == Stop.EOS or len(episode.new_tokens) == MAX_NEW_TOKENS
    if page_count == AMPLE_PAGES:  # A prompt is prefilled once for its group, and a turn once.
        assert prefill_count == sum(length - 1 for length, _ in shapes) + tool_token_count


@given(group_shapes, page_counts, st.integers(0, 99))
def test_aborted_sequences_free_their_pages_and_others_finish(shapes, page_count, seed):
    rng, cache = np.random.default_rng(seed), np.full(page_count * PAGE_SIZE, -1)
    scheduler, sequences = build_scheduler(page_count, shapes, rng)
    aborted_lengths = {}
    while scheduler.has_waiting or scheduler.running:
        for sequence in simulate_step(scheduler, cache, rng)[1]:
            scheduler.free_sequence(sequence)
        for sequence in [*scheduler.running, *scheduler.waiting, *scheduler.resume_queue]:
            if rng.random() < 0.1:
                scheduler.abort_sequence(sequence)
                aborted_lengths[sequence.episode] = len(sequence.episode.tokens)
    assert_all_pages_are_free(scheduler, page_count)
    assert all(len(episode.tokens) == length for episode, length in aborted_lengths.items())
    assert all(bool(each.episode.stop) != (each.episode in aborted_lengths) for each in sequences)


@given(group_shapes)
def test_scheduler_fills_slots_in_arrival_order(shapes):
    scheduler, sequences = build_scheduler(AMPLE_PAGES, shapes, np.random.default_rng(0))
    scheduler.schedule_step()
    assert scheduler.running == sequences[:MAX_SLOTS]
    assert list(scheduler.waiting) == sequences[MAX_SLOTS:]
