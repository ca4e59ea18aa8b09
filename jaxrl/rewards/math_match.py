"""Compares a completion with a LaTeX answer: by math-verify, unless the answer is not algebra."""

import logging
import re
import string
from fractions import Fraction
from typing import Any

from jaxrl.rewards.answers import parse_number

_DELIMITED = re.compile(r"\\boxed|(?<!\\)\$.*\$|\\\[|\\\(", re.DOTALL)
_TEXT_MARKUP = re.compile(r"\\(?:boxed|text\w*|math(?:rm|bf|it)|mbox)|\\[ ,()\[\]]|[{}$]")
_WORDS = re.compile(r"[^\W\d_]{2,}(?:(?:,? |['-])[^\W\d_]+)*")
_TIME_OR_DATE = re.compile(r"\d{1,2}:[0-5]\d(?::[0-5]\d)?|\d{4}-\d\d-\d\d|\d\d?/\d\d?/\d{4}")
# Forms that math-verify reads as a product or a difference: 1 000, and 1e-5.
_MISREAD_NUMBER = re.compile(r"-?(?:\d[\d.]*[eE][-+]?\d+|\d{1,3}(?: \d{3})+)")
_MIXED_NUMBER = re.compile(r"(-?)(\d+) (\d+)/(\d+)")  # math-verify drops the fraction
_DEFAULT_DECIMAL_PLACES = 6


def is_equivalent(completion: str, answer: str) -> bool:
    literal = _strip_markup(_extract_last_box(answer))
    if _is_literal(literal) and "$" not in answer:
        return _normalize_literal(
            _strip_markup(_extract_last_box(completion))
        ) == _normalize_literal(literal)

    import math_verify  # slow to import, so only workers do

    # Its timeouts are disabled, since they would score as wrong answers. It warns about that.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    expected = _parse_latex(answer if _DELIMITED.search(answer) else rf"\boxed{{{answer}}}")
    if not expected:
        raise ValueError(f"math-verify cannot parse the answer {answer!r:.60}")
    actual = _parse_latex(completion)
    places = _count_decimal_places(expected[0])
    return math_verify.verify(expected, actual, float_rounding=places, timeout_seconds=None)


def _parse_latex(text: str) -> list[Any]:
    """math-verify's expression, if any, followed by the text that it was parsed from."""
    import math_verify

    parsed = math_verify.parse(text, parsing_timeout=None)
    source = next((part for part in parsed if isinstance(part, str)), "")
    if mixed := _MIXED_NUMBER.fullmatch(source):
        latex = mixed.expand(r"\1(\2+\\frac{\3}{\4})")
    elif _MISREAD_NUMBER.fullmatch(source) and (value := parse_number(source)):
        latex = rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
    else:
        return parsed
    return math_verify.parse(rf"\boxed{{{latex}}}", parsing_timeout=None)


def _extract_last_box(text: str) -> str:
    """The argument of the last `\\boxed`, or all of `text` if it has none."""
    _, command, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer("[{}]", rest if command else ""):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return rest[: brace.start()]
    return text


def _normalize_literal(text: str) -> str:
    return re.sub(r"\s|\\cdot", "", text).casefold()


def _strip_markup(text: str) -> str:
    return " ".join(_TEXT_MARKUP.sub(" ", text).split()).strip(" .")


def _is_literal(text: str) -> bool:
    """Whether it is a word, a time or a date, which algebra would reorder or simplify."""
    if _WORDS.fullmatch(text):
        is_product = len(text) == 2 or text in string.ascii_lowercase  # such as xy or abc
        return not is_product or text.lower() == "no"
    return bool(_TIME_OR_DATE.fullmatch(text))


def _count_decimal_places(expected: Any) -> int:
    """math-verify rounds to six decimal places, at which all small numbers are equal."""
    try:
        magnitude = abs(Fraction(float(expected)))
    except TypeError, ValueError, OverflowError:
        return _DEFAULT_DECIMAL_PLACES
    leading_zero_count = len(str(int(1 / magnitude))) - 1 if magnitude else 0
    return max(_DEFAULT_DECIMAL_PLACES, leading_zero_count + 3)
