"""Text formatting for figures, the summary and the report. Does not import Matplotlib."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Iterable
from typing import Any


def format_name(label: object) -> str:
    """Convert `label` to one line of text, with spaces in place of non-printable characters.

    A variable (view, name) becomes ``view: name``.
    """
    text = ": ".join(map(str, label)) if isinstance(label, tuple) else str(label)
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def truncate_name(label: object, max_length: int = 30) -> str:
    """Elide the middle of a long label, since names often differ only in their suffix."""
    text, half = format_name(label), max_length // 2
    return text if len(text) <= max_length else f"{text[:half]}…{text[1 - half :]}"


def truncate_names(labels: Iterable[Any]) -> list[str]:
    return [truncate_name(label) for label in labels]


def format_number(value: float) -> str:
    """Format `value` with three significant digits and a Unicode minus sign."""
    if math.isnan(value):
        return "n/a"
    text = f"{value:,.0f}" if 999.5 <= abs(value) < 1e7 else f"{value + 0.0:#.3g}".rstrip(".")
    return text.replace("-", "−")


def format_probability(value: float) -> str:
    """Round to two decimals, but never up to 0.50, the default threshold for listing a link."""
    return f"{min(value, 0.49) if value < 0.5 else value:.2f}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_link(link: Any, max_length: int = 30) -> str:
    """Return ``a → b``, or ``a — b`` if `link.direction_known` is false."""
    symbol = "→" if link.direction_known else "—"
    source, target = (truncate_name(end, max_length) for end in (link.source, link.target))
    return f"{source} {symbol} {target}"


def format_link_tooltip(link: Any) -> str:
    heading = f"{format_name(link.source)} → {format_name(link.target)}"
    return f"{heading}\nprobability {format_probability(link.probability)}"


def format_interval(link: Any) -> str:
    weight, lower, upper = map(format_number, (link.weight, link.lower, link.upper))
    return f"{weight} ({lower} to {upper})"


def estimate_text_width(text: str, font_size: float) -> float:
    """Approximate the width of `text` in DejaVu Sans, in points, without a renderer.

    East Asian characters, which that font lacks and a browser draws, count as one em.
    """
    return font_size * sum(map(_estimate_character_width, text))


def _estimate_character_width(character: str) -> float:
    if character in " !'(),-./:;I[]fijlrt|":
        return 0.36
    if character in "%@MWmw…→" or unicodedata.east_asian_width(character) in "WF":
        return 1.0
    return 0.72 if character.isupper() else 0.63
