"""Adapts the sampler to JetStream's `Engine` interface."""

import dataclasses
import itertools
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jetstream.engine import engine_api, tokenizer_api, tokenizer_pb2

from jaxrl.data.chat import ChatRenderer, to_messages
from jaxrl.episode import Episode
from jaxrl.models.decoder import Decoder
from jaxrl.planning.plan import RunPlan
from jaxrl.policy import Policy
from jaxrl.sampler.sampler import GenerationOptions, Sampler
from jaxrl.sampler.scheduler import Scheduler, SequenceState

_NO_TOKEN = -1  # JetStream prepends a BOS id even to ids that have one, and pads them.
_MAX_PADDED_LENGTH = 32768  # JetStream's largest bucket, so that it never truncates a prompt


@dataclasses.dataclass
class Prefix:
    """A prompt that waits for a slot. Prefill runs in `generate`, batched over all insertions."""

    episode: Episode
    max_new_tokens: int
    validation_error: str | None


@dataclasses.dataclass
class DecodeState:
    sampler: Sampler
    sequences: dict[int, SequenceState] = dataclasses.field(default_factory=dict)  # by slot

    def get_scheduler(self, slot: int) -> Scheduler:
        return self.sampler.schedulers[slot % len(self.sampler.schedulers)]


class Tokenizer(tokenizer_api.Tokenizer):
    """Encodes text as one user message in the model's chat template, as in training."""

    pad_id = bos_id = _NO_TOKEN

    def __init__(self, chat: ChatRenderer, system_prompt: str) -> None:
        self.chat, self._system_prompt = chat, system_prompt

    def encode(self, s: str, **_: Any) -> tuple[np.ndarray, int]:
        if not s.strip():
            return np.zeros(0, np.int32), 0
        [tokens] = self.chat.encode([self.chat.render(to_messages(s, self._system_prompt))])
        return tokens, len(tokens)

    def decode(self, token_ids: list[int], **_: Any) -> str:
        return self.chat.decode(np.array(token_ids))

    @property
    def eos_id(self) -> int:
        return min(self.stop_tokens, default=_NO_TOKEN)

    @property
    def stop_tokens(self) -> set[int]:
        return set(self.chat.stop_ids)


class Engine(engine_api.Engine):
    """No request can make a method raise, because JetStream's driver would kill the process."""

    samples_per_slot, max_prefill_length, colocated_cpus = 1, _MAX_PADDED_LENGTH, None

    def __init__(self, model: tuple[RunPlan, Policy], steps: int = 1) -> None:
        """`generate` samples up to `steps` tokens per slot. JetStream's own driver requires 1."""
        (self._plan, self._policy), self._steps = model, steps
        self._config, pretrained = self._plan.config, self._plan.pretrained
        data, vocab_size = self._config.data, pretrained.tokenizer_vocab_size
        chat = ChatRenderer(
            pretrained.tokenizer, data.template_kwargs, vocab_size, pretrained.stop_ids
        )
        self.tokenizer = Tokenizer(chat, data.system_prompt)
        self._request_counter = itertools.count()

    @property
    def max_concurrent_decodes(self) -> int:
        return self._plan.max_concurrent_sequences

    @property
    def mesh(self) -> Mesh:
        return self._plan.spec.mesh

    def load_params(self) -> Decoder:
        return self._policy.model

    def get_prefix_destination_sharding(self) -> None:
        """A prefix has no device arrays."""

    def get_tokenizer(self) -> Any:
        return tokenizer_pb2.TokenizerParameters(path=self._config.model.name)

    def build_tokenizer(self, metadata: Any) -> Tokenizer:
        return self.tokenizer

    def init_decode_state(self) -> DecodeState:
        config = self._config
        options = GenerationOptions(
            *(config.eval_max_new_tokens, config.eval.temperature, (config.seed, 0, 0)),
            max_decode_steps=self._steps,
        )
        return DecodeState(self._plan.build_sampler(self._policy, options))

    def prefill(
        self, *, padded_tokens: Any, true_length: int, max_tokens: int = 0, **_: Any
    ) -> Prefix:
        tokens = np.asarray(padded_tokens, np.int32)[:true_length]
        start = int(len(tokens) > 0 and tokens[0] == _NO_TOKEN)
        max_new_tokens = max_tokens or self._config.eval_max_new_tokens
        error = self._find_request_error(tokens[start:], true_length - start, max_new_tokens)
        group = 0 if error else next(self._request_counter) % 2**32  # It is part of the RNG key.
        return Prefix(
            Episode.from_prompt(tokens[start:], row=0, sample=0, group=group), max_new_tokens, error
        )

    def insert(self, prefix: Prefix, decode_state: DecodeState, slot: int) -> DecodeState:
        self.free_slot(decode_state, slot)  # JetStream does not report that a slot has finished.
        if not prefix.validation_error:
            scheduler = decode_state.get_scheduler(slot)
            [decode_state.sequences[slot]] = scheduler.add_group(
                [prefix.episode], prefix.max_new_tokens
            )
        return decode_state

    def free_slot(self, decode_state: DecodeState, slot: int) -> None:
        if (sequence := decode_state.sequences.pop(slot, None)) and not sequence.episode.stop:
            decode_state.get_scheduler(slot).abort_sequence(sequence)

    def generate(self, params: Decoder, decode_state: DecodeState) -> tuple[DecodeState, Any]:
        episodes = {slot: sequence.episode for slot, sequence in decode_state.sequences.items()}
        lengths = {slot: len(episode.tokens) for slot, episode in episodes.items()}
        decode_state.sampler.launch_step()
        decode_state.sampler.finish_step()
        decode_state.sampler.pop_finished()

        # Each row has the new tokens, their validity flags and the completion's length.
        width = self._steps
        data = np.zeros((self.max_concurrent_decodes, 2 * width + 1), np.int32)
        for slot, episode in episodes.items():
            tokens = episode.tokens[lengths[slot] :]
            data[slot, : len(tokens)], data[slot, width : width + len(tokens)] = tokens, 1
            data[slot, -1] = len(episode.logprobs)
            if episode.stop:
                self.free_slot(decode_state, slot)
        spans = (0, width), (width, 2 * width), (2 * width, 2 * width + 1)
        return decode_state, engine_api.ResultTokens(data, *spans, samples_per_slot=1)

    def _find_request_error(
        self, tokens: np.ndarray, length: int, max_new_tokens: int
    ) -> str | None:
        max_length, vocab_size = self._config.data.max_prompt_tokens, self._plan.sampling.vocab_size
        if not length:
            return "The prompt is empty."
        if length > min(max_length, len(tokens)):
            return f"The prompt has {length} tokens. data.max_prompt_tokens is {max_length}."
        if tokens.min() < 0 or tokens.max() >= vocab_size:
            return f"Token ids must be from 0 to {vocab_size - 1}."
        limit = self._config.eval_max_new_tokens
        if not 0 < max_new_tokens <= limit:
            return (
                f"max_tokens must be from 0 to eval.max_new_tokens={limit}, not {max_new_tokens}."
            )
        return None
