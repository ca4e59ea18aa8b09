"""Parses answers and numbers for the built-in rewards.

A part of a longer number or expression is never parsed as a number. The functions that take an
`answer` raise `ValueError` if it is invalid.
"""

import math
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

_MAX_NUMBER_CHARS = 1000
_THOUSANDS_SEPARATOR = r"(?:,\\!|,|\{,\}|\\[, ]|[ _'\u00a0\u2009\u202f])"
_SCRIPTS = r"\u00b2\u00b3\u00b9\u00bc-\u00be\u2070-\u2079\u2150-\u215e"  # powers and fractions
_SIGN = r"[-+\u2212\u2013]"
_CURRENCY = r"\\?\$|[\u00a3\u00a5\u20ac]"
_DECIMAL = (
    rf"(?:(?:[1-9]\d{{0,2}}(?:{_THOUSANDS_SEPARATOR}\d{{3}})++|\d++)(?:\.\d++)?|\.\d++)"
    r"(?:[eE][-+]?\d{1,3})?"
)
_NUMBER = re.compile(
    rf"(?P<sign>{_SIGN})?(?:{_CURRENCY})?(?P<inner_sign>{_SIGN})?"
    rf"(?:(?P<value>{_DECIMAL})(?: ?/ ?(?P<divisor>{_DECIMAL}))?"
    rf"|\\[dt]?frac\{{(?P<numerator>-?{_DECIMAL})\}}\{{(?P<denominator>{_DECIMAL})\}})"
)
# Digits and everything that binds to them. It need not be a number: 2,5 and 2^3 and 4:30 match.
_TOKEN = re.compile(
    rf"(?:(?<![\w)\]}}]){_SIGN})?(?:(?:{_CURRENCY}){_SIGN}?)?"
    r"(?:\\[dt]?frac\{[^{}]*+\}\{[^{}]*+\}"
    r"|(?:(?:\\[dt]?frac|\\sqrt|sqrt|\u221a|\^|(?<=[a-zA-Z)])/)[{(]?-?)?"
    r"(?:(?<![\w.])\.)?\d++)"
    rf"(?:{_THOUSANDS_SEPARATOR}\d{{3}}(?!\d)|(?:[.,:]|\{{,\}}|\}}+\{{|\*\*|[eE][-+]?)\d++"
    rf"| ?[/\u2044] ?\.?\d++|/[a-z(\\](?![a-z])|\^[{{(]?-?\w*+|[{_SCRIPTS}]"
    r"| \d++(?=/\d)| ?\\(?:[dt]?frac|sqrt)\{?\d*+| ?(?:\\pi\b|\u03c0|\u221a\d*+))*+"
)
_DEGREES = re.compile(r"\^\{?\\circ\}?")
_CONTINUATION = re.compile(
    r"[ *$]*+(?:[-+*/=,;x\u00d7\u00f7\u2212\u2013]|\\times|\\cdot|or|and|to)?[ *$\\]*+-?\.?\d"
)


def parse_number(text: str) -> Fraction | None:
    """The exact value if all of `text` is one integer, decimal or fraction."""
    if len(text) > _MAX_NUMBER_CHARS or not (match := _NUMBER.fullmatch(text)):
        return None
    numerator, denominator = (
        Fraction(re.sub(_THOUSANDS_SEPARATOR, "", part))
        for part in (
            match["value"] or match["numerator"],
            match["divisor"] or match["denominator"] or "1",
        )
    )
    is_negative = (match["sign"] or match["inner_sign"] or "+") != "+"
    return (-numerator if is_negative else numerator) / denominator if denominator else None


def find_last_number(text: str) -> Fraction | None:
    """The value of the last numeric token, or None if there is none or it is not a number."""
    tokens = _TOKEN.findall(_DEGREES.sub(" deg", text))
    return parse_number(tokens[-1]) if tokens else None


def find_leading_number(text: str) -> Fraction | None:
    """The number that starts `text`, unless arithmetic or a second number follows it."""
    text = _DEGREES.sub(" deg", re.sub(r"\A[\s*$]+", "", text))
    token = _TOKEN.match(text)
    return parse_number(token[0]) if token and not _CONTINUATION.match(text, token.end()) else None


def parse_texts(answer: Any) -> list[str]:
    """The accepted strings. A list holds alternatives, and a float has several string forms."""
    answer = answer.tolist() if isinstance(answer, np.ndarray | np.generic) else answer
    match answer:
        case str() if answer.strip():
            return [answer.strip()]
        case list() | tuple() if answer:
            return [text for alternative in answer for text in parse_texts(alternative)]
        case bool():
            return [str(answer), str(answer).lower()]
        case int() | Fraction():
            return [str(answer)]
        case float() | Decimal() if math.isfinite(answer):
            return _format_number(answer)
        case float() | Decimal():
            raise ValueError(f"the answer is {answer}")
        case str() | list() | tuple() | None:
            raise ValueError("the answer is empty")
    raise ValueError(f"the answer {answer!r:.60} is not text, a number or a list of them")


def parse_numbers(answer: Any) -> set[Fraction]:
    """The accepted values. An answer may be a full solution that ends in `####` and a number."""
    values = set()
    for text in map(_strip_solution, parse_texts(answer)):
        if (value := parse_number(text.removesuffix("."))) is not None:
            values.add(value)
        elif re.fullmatch(r"-?[\d. ]+,\d+", text):
            raise ValueError(
                f"the answer {text!r:.60} is ambiguous, since its comma does not separate "
                "thousands; write decimals with a point"
            )
        else:
            raise ValueError(f"the answer {text!r:.60} is not a number, and has none after ####")
    return values


def parse_expressions(answer: Any) -> list[str]:
    """The accepted LaTeX expressions. They are not parsed here, because that is slow."""
    texts = [*map(_strip_solution, parse_texts(answer))]
    for text in texts:
        content = re.sub(r"\\(?:boxed|text)", "", text)
        if text.lower() in ("nan", "#n/a") or not re.search(r"[^\s\\${}()\[\]?.,;:-]", content):
            raise ValueError(f"the answer {text!r:.60} contains no expression")
        unescaped = re.sub(r"\\.", "", text)
        if unescaped.count("{") != unescaped.count("}"):
            raise ValueError(f"the answer {text!r:.60} has unbalanced braces")
    return texts


def _strip_solution(text: str) -> str:
    return text.rpartition("####")[2].strip()


def _format_number(number: float | Decimal) -> list[str]:
    texts = [format(Decimal(str(number)).normalize(), "f"), str(number)]
    if isinstance(number, float) and not number.is_integer():
        # A float32 column widens 0.1 to 0.10000000149011612.
        as_float32 = np.float32(number)
        if float(as_float32) == number:
            texts.append(np.format_float_positional(as_float32))
    return list(dict.fromkeys(texts))
