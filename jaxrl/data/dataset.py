"""Tokenized prompts, and the order in which training iterates over them."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import logging
import os
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl.data import fingerprints, images, nesting
from jaxrl.data.chat import ChatRenderer
from jaxrl.data.image_processor import ImagePreprocessor
from jaxrl.data.readers import Record
from jaxrl.episode import Episode, ImageInput
from jaxrl.errors import UsageError, escape_control_characters

log = logging.getLogger(__name__)
# Later rows are tokenized on use, unless an upper bound on their length exceeds the limit.
_EAGER_ROW_COUNT = 20_000
_PREVIEW_CHARS = 500  # At each end of a truncated preview.
_MAX_BATCH_CHARS = 2**18  # The tokenizer allocates about 250 bytes per character.
_CHUNK_CHARS = 2**16


@dataclasses.dataclass(frozen=True)
class Prompt:
    row: int
    tokens: np.ndarray
    columns: Mapping[str, Any]
    images: tuple[ImageInput, ...]

    def create_episodes(self, group: int, sample_count: int) -> list[Episode]:
        return [
            Episode.from_prompt(
                self.tokens,
                row=self.row,
                group=group,
                sample=sample,
                messages=list(self.columns["messages"]),
                columns=self.columns,
                pictures=self.images,
            )
            for sample in range(sample_count)
        ]


class PromptDataset:
    """The rows whose rendered prompts have at most `max_tokens` tokens. Others are dropped."""

    def __init__(
        self,
        records: Sequence[Record],
        chat: ChatRenderer,
        max_tokens: int,
        setting: str,
        preprocessor: ImagePreprocessor | None = None,
    ) -> None:
        self._records, self._chat, self._preprocessor = list(records), chat, preprocessor
        self._max_tokens = max_tokens
        self._tokens: dict[int, np.ndarray] = {}
        image_rows = [row for row, record in enumerate(records) if self._has_images(record)]
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            self._images = dict(
                zip(image_rows, pool.map(self._load_images, image_rows), strict=True)
            )

        lengths = self._compute_lengths()
        self._rows = np.flatnonzero(lengths <= max_tokens)
        if dropped_count := len(records) - len(self._rows):
            row = int(np.argmax(lengths > max_tokens))
            length = f"over {2 * max_tokens}" if np.isinf(lengths[row]) else int(lengths[row])
            message = (
                f"{dropped_count} of {len(records)} prompts in {setting} exceed "
                f"data.max_prompt_tokens={max_tokens} ({records[row].location} has {length})"
            )
            if not len(self._rows):
                raise UsageError(f"{message}.")
            log.warning("%s, and are dropped.", message)
        self.max_length = int(lengths[self._rows].max())  # An upper bound, in tokens.

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Prompt]:
        return iter(self.get_batch(range(len(self))))

    def get_batch(self, indices: Iterable[int]) -> list[Prompt]:
        rows = self._rows[list(indices)].tolist()
        tokens = {row: self._tokens[row] for row in rows if row in self._tokens}
        tokens.update(self._tokenize_rows([row for row in rows if row not in tokens]))
        for row in rows:
            if row not in tokens or len(tokens[row]) > self._max_tokens:
                raise UsageError(
                    f"{self._records[row].location}: the rendered prompt exceeds "
                    f"data.max_prompt_tokens={self._max_tokens}."
                )
        return [
            Prompt(row, tokens[row], self._records[row].columns, self._images.get(row, ()))
            for row in rows
        ]

    def compute_fingerprint(self) -> str:
        """Hashes the message contents, answers and images of all rows. run.json stores it."""
        digest = hashlib.sha256()
        for _, columns, _ in self._records:
            texts = [str(message.get("content")) for message in columns["messages"]]
            digest.update(f"{texts}{columns.get('answer')}".encode(errors="replace"))
        for row_images in self._images.values():
            digest.update(repr([image.digest for image in row_images]).encode())
        return digest.hexdigest()[:16]

    def compute_column_fingerprints(self, names: Collection[str] | None) -> dict[str, str]:
        """Hashes each column in `names`, or every column for None. Omits absent columns."""
        rows = [record.columns for record in self._records]
        present = {name for row in rows for name in row}
        return {
            str(name): fingerprints.compute_fingerprint(row.get(name) for row in rows)
            for name in sorted(present if names is None else present & {*names}, key=str)
        }

    def render_first_prompt(self) -> str:
        text = self._render_row(self._rows.item(0))
        if (omitted_count := len(text) - 2 * _PREVIEW_CHARS) > 0:
            text = (
                f"{text[:_PREVIEW_CHARS]} [{omitted_count:,} characters omitted] "
                f"{text[-_PREVIEW_CHARS:]}"
            )
        return escape_control_characters(text)

    def _compute_lengths(self) -> np.ndarray:
        """Each row's token count or an upper bound on it, with infinity for very long rows."""
        lengths = np.full(len(self._records), np.inf)

        def measure_rows(rows: Iterable[int]) -> None:
            for row, tokens in self._tokenize_rows(rows):
                lengths[row] = len(tokens)
                if len(tokens) <= self._max_tokens:
                    self._tokens[row] = tokens

        eager_rows = range(min(_EAGER_ROW_COUNT, len(lengths)))
        measure_rows(eager_rows)
        if lazy_rows := range(len(eager_rows), len(lengths)):
            bounds = self._compute_length_bounds()
            # A template may repeat or escape message text, which invalidates the bounds.
            if all(np.isinf(lengths[row]) or lengths[row] <= bounds[row] for row in eager_rows):
                lengths[lazy_rows] = np.where(bounds <= self._max_tokens, bounds, np.inf)[lazy_rows]
            measure_rows(row for row in lazy_rows if np.isinf(lengths[row]))
        return lengths

    def _compute_length_bounds(self) -> np.ndarray:
        """Bounds each row's length by the template's tokens plus one token per byte of text."""

        @functools.lru_cache(maxsize=1024)
        def count_template_tokens(outline: tuple[tuple[str, str], ...]) -> int:
            text = self._chat.render([{"role": role, "content": text} for role, text in outline])
            return len(self._chat.encode([text])[0])

        bounds = np.full(len(self._records), np.inf)
        for row, (_, columns, _) in enumerate(self._records):
            messages = columns["messages"]
            # System messages repeat across rows, so they are tokenized with the template.
            outline = [
                (m["role"], m["content"] if m["role"] == "system" else "x") for m in messages
            ]
            texts = [m["content"] for m in messages if m["role"] != "system"]
            if (
                row not in self._images
                and nesting.is_empty(columns.get("tools"))
                and not any(
                    len(m) > 2 or self._chat.markup.is_present(m["content"]) for m in messages
                )
            ):
                # An invalid row has no bound, so it is tokenized, which raises with its location.
                with contextlib.suppress(UsageError, UnicodeEncodeError):
                    byte_count = sum(
                        len(unicodedata.normalize("NFC", t).encode()) + 2 for t in texts
                    )
                    bounds[row] = byte_count + count_template_tokens(tuple(outline))
        return bounds

    def _tokenize_rows(self, rows: Iterable[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Yields `(row, tokens)`, skipping rows that are far over the limit."""
        batch: dict[int, str] = {}
        char_count = 0
        for row in rows:
            text = self._render_row(row)
            if len(text) <= _CHUNK_CHARS or not self._is_far_over_limit(text):
                batch[row], char_count = text, char_count + len(text)
            if char_count >= _MAX_BATCH_CHARS:
                yield from self._encode_batch(batch)
                batch, char_count = {}, 0
        if batch:
            yield from self._encode_batch(batch)

    def _encode_batch(self, texts: Mapping[int, str]) -> Iterator[tuple[int, np.ndarray]]:
        for row, tokens in zip(texts, self._chat.encode([*texts.values()]), strict=True):
            if self._preprocessor and row in self._images:
                with self._add_error_location(row):
                    tokens, self._images[row] = images.expand_image_tokens(
                        tokens, self._preprocessor.image_token_id, self._images[row]
                    )
            yield row, tokens

    def _is_far_over_limit(self, text: str) -> bool:
        """Tokenizes `text` in chunks, and stops once it has over twice `max_tokens` tokens.

        The margin covers the few tokens that each chunk boundary can add.
        """
        counts = (
            len(self._chat.encode([text[start : start + _CHUNK_CHARS]])[0])
            for start in range(0, len(text), _CHUNK_CHARS)
        )
        return any(total > 2 * self._max_tokens + 64 for total in itertools.accumulate(counts))

    def _render_row(self, row: int) -> str:
        columns = self._records[row].columns
        with self._add_error_location(row):
            return self._chat.render(columns["messages"], columns.get("tools"), row in self._images)

    def _has_images(self, record: Record) -> bool:
        """For a text-only model, a placeholder or an `image` label such as "cat" is plain text."""
        messages = record.columns["messages"]
        if (
            record.images
            and not self._preprocessor
            and (
                images.count_placeholders(messages)
                or any(map(images.is_image_source, record.images))
            )
        ):
            raise UsageError(
                f"{record.location} has an image, but model.name has no vision encoder. "
                "Use a vision model, or remove the images from the dataset."
            )
        return bool(self._preprocessor and (record.images or images.count_placeholders(messages)))

    def _load_images(self, row: int) -> tuple[ImageInput, ...]:
        """Adds any missing placeholders to the row's messages, and validates its images."""
        assert self._preprocessor
        location, columns, sources = self._records[row]
        messages = images.insert_missing_placeholders(columns["messages"], len(sources))
        self._records[row] = Record(location, {**columns, "messages": messages}, sources)
        with self._add_error_location(row):
            if (placeholder_count := images.count_placeholders(messages)) != len(sources):
                raise UsageError(
                    f"the prompt has {placeholder_count} {images.IMAGE_PLACEHOLDER} "
                    f"placeholder(s) for {len(sources)} image(s). Each image needs one."
                )
            return tuple(map(self._preprocessor.inspect_image, sources))

    @contextlib.contextmanager
    def _add_error_location(self, row: int) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise UsageError(f"{self._records[row].location}: {error}") from error


def get_shuffled_indices(row_count: int, offset: int, count: int, seed: int | None) -> list[int]:
    """`count` indices from `offset` in a sequence of epochs. With no `seed`, none is shuffled."""
    positions = (divmod(position, row_count) for position in range(offset, offset + count))
    return [
        index if seed is None else _get_permutation(row_count, seed, epoch)[index]
        for epoch, index in positions
    ]


@functools.lru_cache(maxsize=2)
def _get_permutation(row_count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(row_count)
