"""Print the tables that the documentation shows, as Markdown."""

from __future__ import annotations

import argparse
import sys
from fnmatch import filter as filter_names
from pathlib import Path

from benchmarks.suite import Options, print_table
from benchmarks.suites import SUITES


def main(arguments: list[str] | None = None) -> int:
    parser = _build_parser()
    parsed = parser.parse_args(arguments)
    selected: dict[str, list[str]] = {}
    for selector in list(SUITES) if parsed.selectors in ([], ["all"]) else parsed.selectors:
        name, _, pattern = selector.partition(":")
        if name not in SUITES:
            parser.error(f"unknown suite {name!r}; expected one of {', '.join(SUITES)}")
        suite = SUITES[name]
        default_cases = [case for case in suite.cases if parsed.slow or case not in suite.slow]
        cases = filter_names(suite.cases, pattern) if pattern else default_cases
        if not cases:
            parser.error(f"{name} has no case {pattern!r}; it has {', '.join(suite.cases)}")
        selected.setdefault(name, []).extend(cases)
    if not parsed.selectors:
        _print_suites()
        return 0
    data = parsed.data and parsed.data.resolve()
    options, passed = Options(data, parsed.seed, parsed.effort, parsed.timeout), True
    for name, cases in selected.items():
        print(f"\n## {name}\n\n{SUITES[name].description}\n")
        passed &= print_table(SUITES[name], cases, options)
    return 0 if passed else 1


def _print_suites() -> None:
    for name, suite in SUITES.items():
        cases = (f"{case} (slow)" if case in suite.slow else case for case in suite.cases)
        print(f"{name}\n    {', '.join(cases)}")


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "selectors",
        nargs="*",
        metavar="SUITE[:CASE]",
        help="'all', or none for a list; CASE may hold *",
    )
    add(
        "--data",
        type=Path,
        help="the directory of data sets; cases that need it are skipped without",
    )
    add("--slow", action="store_true", help="also run the cases that are marked slow")
    add("--effort", type=float, default=1.0, help="multiplies the number of problems in a case")
    add("--seed", type=int, default=0, help="selects other random problems")
    add(
        "--timeout",
        type=float,
        default=Options.timeout,
        help="seconds allowed for a case that runs in a subprocess",
    )
    return parser


if __name__ == "__main__":
    sys.exit(main())
