"""A suite is a table of named cases, printed as Markdown one row at a time."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Row = Mapping[str, Any]


class CaseSkipped(Exception):
    """The case cannot run; the message gives the reason."""


@dataclass(frozen=True)
class Options:
    """The command-line options, which every case receives."""

    data: Path | None = None
    seed: int = 0
    effort: float = 1.0
    timeout: float = 360.0

    def get_seeds(self, repeats: int) -> range:
        """Return one seed per problem; `repeats` is their number at an effort of 1."""
        first = 100_000 * self.seed
        return range(first, first + self.scale_count(repeats))

    def scale_count(self, count: int) -> int:
        """Return `count` times the effort, rounded and at least 1."""
        return max(1, round(count * self.effort))

    def get_data_path(self, name: str) -> Path:
        if self.data is None:
            raise CaseSkipped("needs --data")
        return self.data / name


@dataclass(frozen=True)
class Suite:
    """A set of cases with common columns; those in `slow` run only on request."""

    description: str
    columns: Sequence[str]
    cases: Mapping[str, Callable[[Options], Row | list[Row]]]
    slow: Sequence[str] = ()


def print_table(suite: Suite, names: Iterable[str], options: Options) -> bool:
    """Run the cases, continuing after a failure, and return whether none failed."""
    _print_row(["case", *suite.columns])
    _print_row(["---"] * (1 + len(suite.columns)))
    passed = True
    for name in names:
        try:
            rows = suite.cases[name](options)
        except CaseSkipped as reason:
            rows = {suite.columns[0]: f"skipped: {reason}"}
        except Exception as error:
            traceback.print_exc()
            rows, passed = {suite.columns[0]: f"failed: {type(error).__name__}"}, False
        for row in rows if isinstance(rows, list) else [rows]:
            _print_row([name, *(format_cell(row.get(column)) for column in suite.columns)])
    return passed


def format_cell(value: Any) -> str:
    """Format a value; a number gets three significant digits and no exponent."""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if value is None or isinstance(value, str):
        return value or ""
    if not np.isfinite(value):
        return ""
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return np.format_float_positional(float(value), precision=3, fractional=False, trim="-")


def _print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
