"""Accuracy, time and memory of DAG on non-linear networks, compared with lingam's RESIT."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import slimbayes as sb
from benchmarks import peers
from benchmarks.suite import Options, Row, Suite
from benchmarks.suites.real import HIGH_PROBABILITY, count_edge_outcomes, read_reference
from benchmarks.timing import get_peak_megabytes, run_in_subprocess, time_fit

# RESIT fits a number of random forests that is quadratic in the variables.
_MAX_RESIT_VARIABLES = 10
_PUBLIC_PROBLEM_COUNT = 5
_COLUMNS = [
    "problems",
    "true edges",
    "wrong edges",
    "true, of our edges above 0.95",
    "seconds",
    "converged",
    "peak MB",
    "RESIT wrong edges",
    "RESIT seconds",
]

Problem = tuple[pd.DataFrame, np.ndarray]  # a table and its true [source, target] mask


def _fit_table(table: pd.DataFrame) -> dict[str, Any]:
    fit, seconds = time_fit(sb.DAG(random_state=0), table)
    return {
        "graph": fit.edge_probability_.to_numpy(),
        "seconds": seconds,
        "converged": fit.converged_,
        "peak MB": get_peak_megabytes(),
    }


def _measure_problems(problems: Sequence[Problem], options: Options) -> Row:
    tables, truths = zip(*problems, strict=True)

    def count_wrong_edges(results: list[dict[str, Any]]) -> float:
        graphs = zip(truths, (result["graph"] for result in results), strict=True)
        return np.mean([count_edge_outcomes(truth, graph)["wrong"] for truth, graph in graphs])

    fits = [run_in_subprocess(_fit_table, table, timeout=options.timeout) for table in tables]
    is_true = np.array(truths)[np.array([fit["graph"] > HIGH_PROBABILITY for fit in fits])]
    row = {
        "problems": len(problems),
        "true edges": np.mean([truth.sum() for truth in truths]),
        "wrong edges": count_wrong_edges(fits),
        "true, of our edges above 0.95": f"{is_true.sum()} of {len(is_true)}",
        "seconds": np.mean([fit["seconds"] for fit in fits]),
        "converged": f"{sum(fit['converged'] for fit in fits)} of {len(fits)}",
        "peak MB": max(fit["peak MB"] for fit in fits),
    }
    if tables[0].shape[1] <= _MAX_RESIT_VARIABLES:
        results = [peers.run_peer("RESIT", data=table) for table in tables]
        row["RESIT wrong edges"] = count_wrong_edges(results)
        row["RESIT seconds"] = np.mean([result["seconds"] for result in results])
    return row


def _measure_simulated(mechanism: str, n_variables: int, repeats: int, options: Options) -> Row:
    problems = [
        sb.simulate.dag(n_variables, 1000, mechanism=mechanism, random_state=seed)
        for seed in options.get_seeds(repeats)
    ]
    return _measure_problems([(p.data, p.weights.to_numpy() != 0) for p in problems], options)


def _measure_public(name: str, options: Options) -> Row:
    rng, problems = np.random.default_rng(options.seed), []
    for index in range(min(options.scale_count(_PUBLIC_PROBLEM_COUNT), _PUBLIC_PROBLEM_COUNT)):
        directory = f"{name}/{index + 1:02}"
        table = pd.read_csv(options.get_data_path(f"{directory}/data.csv"))
        table = table[rng.permutation(table.columns)]
        problems.append((table, read_reference(options, f"{directory}/edges.csv", table.columns)))
    return _measure_problems(problems, options)


SIMULATED = Suite(
    "Mean wrong edges and seconds on variables x rows from `simulate.dag(mechanism=...)`, each fit"
    " in its own process. RESIT, with the random forest of lingam's tutorial, runs only on 10"
    " variables.",
    _COLUMNS,
    {
        f"{n_variables}x1000-{mechanism}": partial(
            _measure_simulated, mechanism, n_variables, repeats
        )
        for n_variables, repeats in ((10, 3), (50, 1))
        for mechanism in ("additive", "interaction", "heteroscedastic")
    },
)

PUBLIC = Suite(
    "The same measures on the simulated data of Lachapelle et al. (2020), with shuffled columns:"
    " Gaussian-process mechanisms on 10 x 1000, and SynTReN gene networks on 20 x 500.",
    _COLUMNS,
    {name: partial(_measure_public, name) for name in ("gp-d10-er1", "gp-d10-er4", "syntren")},
)
