"""The built-in generated datasets."""

import functools
import itertools
import operator
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

_QUESTIONS = {
    "What is {a} plus {b}?": operator.add,
    "Add {a} and {b}.": operator.add,
    "What is {a} minus {b}?": operator.sub,
    "Subtract {b} from {a}.": operator.sub,
    "Multiply {a} by {b}.": operator.mul,
    "How many pens are in {a} boxes of {b}?": operator.mul,
}
_COLORS = {"r": (220, 30, 30), "g": (30, 200, 30), "b": (30, 30, 220), "y": (230, 220, 30)}


def _generate_addition(is_eval: bool) -> list[dict[str, Any]]:
    """Two-digit sums. `a + b` and `b + a` are in the same split, to prevent leakage."""
    return [
        {"prompt": f"What is {a} + {b}?", "answer": str(a + b)}
        for a, b in itertools.product(range(10, 50), repeat=2)
        if _is_in_eval_split(sorted((a, b))) == is_eval
    ]


def _generate_arithmetic(is_eval: bool) -> list[dict[str, Any]]:
    call = '{"name": "calculator", "arguments": {"expression": "58 * 713"}}'
    example = [
        {"role": "user", "content": "What is 58 * 713?"},
        {"role": "assistant", "content": f"<tool_call>\n{call}\n</tool_call>"},
        {"role": "tool", "content": "41354"},
        {"role": "assistant", "content": "41354"},
    ]
    pairs = itertools.product(range(5003, 10000, 151), range(1007, 5000, 127))
    return [
        {
            "prompt": [*example, {"role": "user", "content": text.format(a=a, b=b)}],
            "answer": str(operation(a, b)),
        }
        for (a, b), (text, operation) in zip(pairs, itertools.cycle(_QUESTIONS.items()))
        if _is_in_eval_split(f"{a} {b}".encode()) == is_eval
    ]


def _generate_counting(is_eval: bool) -> list[dict[str, Any]]:
    return [{"prompt": f"Count to {n}"} for n in range(200) if _is_in_eval_split([n]) == is_eval]


def _generate_colors(is_eval: bool) -> list[dict[str, Any]]:
    """A colored square on gray noise. The prompt text does not reveal the color."""
    rng, rows = np.random.default_rng(int(is_eval)), []
    for letter, color in list(_COLORS.items()) * (32 if is_eval else 128):
        height, width = 16 * rng.integers(2, 4, size=2)
        pixels = rng.integers(96, 160, (height, width, 3), np.uint8)
        top, left = rng.integers([height - 20, width - 20])
        pixels[top : top + 20, left : left + 20] = color
        rows.append(
            {"prompt": "<image>Colour?", "image": Image.fromarray(pixels), "answer": letter}
        )
    return rows


def _is_in_eval_split(key: Iterable[int]) -> bool:
    return zlib.crc32(bytes(key)) % 16 == 0


DATA = {
    name + suffix: functools.partial(generate_rows, is_eval=bool(suffix))
    for name, generate_rows in [
        ("addition", _generate_addition),
        ("arithmetic", _generate_arithmetic),
        ("colours", _generate_colors),
        ("counting", _generate_counting),
    ]
    for suffix in ("", "_eval")
}
