import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.__main__ import main  # noqa: E402
from benchmarks.suite import Options, Suite, format_cell, print_table  # noqa: E402
from benchmarks.suites import SUITES  # noqa: E402
from benchmarks.suites.pairs import score_directions  # noqa: E402
from benchmarks.suites.real import count_edge_outcomes  # noqa: E402
from benchmarks.timing import time_command  # noqa: E402


def test_numbers_have_three_digits_and_no_exponent():
    formatted = [
        format_cell(value) for value in (0.000012345, 12.345, 12345.6, 7, np.inf, None, np.True_)
    ]
    assert formatted == ["0.0000123", "12.3", "12,346", "7", "", "", "yes"]


def test_failing_case_is_reported_and_later_cases_run(capsys):
    cases = {
        "bad": lambda _: 1 / 0,
        "real": lambda o: o.get_data_path("x"),
        "good": lambda _: {"n": 2},
    }
    assert not print_table(Suite("", ["n"], cases), cases, Options())
    assert capsys.readouterr().out.splitlines()[2:] == [
        "| bad | failed: ZeroDivisionError |",
        "| real | skipped: needs --data |",
        "| good | 2 |",
    ]


def test_an_edge_without_a_direction_counts_as_missed():
    true, found = np.eye(4, k=1, dtype=bool), np.zeros((4, 4))
    found[0, 1] = found[2, 1] = found[0, 3] = 1
    found[2, 3] = found[3, 2] = 0.5
    assert count_edge_outcomes(true, found) == {
        "right": 1,
        "reversed": 1,
        "false": 1,
        "missed": 1,
        "wrong": 3,
    }


def test_every_second_pair_is_swapped_and_a_tie_counts_as_half():
    pairs = [pd.DataFrame({"cause": [0.0], "effect": [1.0]})] * 4
    first_to_second = score_directions(lambda _: np.eye(2, k=1), pairs, [3, 1, 3, 1])
    assert first_to_second["accuracy %"] == 75
    assert first_to_second["wrong way above 0.95"] == 2
    oracle = score_directions(lambda table: np.outer(1 - table.iloc[0], table.iloc[0]), pairs)
    assert oracle["right way above 0.95"] == 4
    assert score_directions(lambda _: np.zeros((2, 2)), pairs)["accuracy %"] == 50


def test_suites_are_listed_without_arguments(capsys):
    assert main([]) == 0
    assert set(SUITES) <= set(capsys.readouterr().out.splitlines())


def test_peak_memory_of_a_command_excludes_its_parent(tmp_path):
    def measure_peak(code):
        return time_command([sys.executable, "-c", code], tmp_path, 60, {})[1]

    assert measure_peak("pass") < 50
    assert 200 < measure_peak("b'x' * 200_000_000") < 250


def test_case_is_selected_by_pattern(capsys):
    assert main(["checks:too-few-f*", "--effort", "0.1"]) == 0
    assert "| too-few-factors | 1 of 1 |" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["checks:nothing"])
    assert "right-network" in capsys.readouterr().err
