"""How often `check()` warns, under correct and under misspecified models."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.signal import lfilter

import slimbayes as sb
from benchmarks.suite import Options, Row, Suite
from benchmarks.timing import time_fit
from slimbayes.simulate import dag, factors


def _count_warnings(
    model: Callable[..., Any],
    simulate_problem: Callable[..., Any],
    options: Options,
    transform: Callable[[pd.DataFrame], Any] = lambda table: table,
) -> Row:
    runs = []
    for seed in options.get_seeds(10):
        fit, _ = time_fit(
            model(random_state=0), transform(simulate_problem(random_state=seed).data)
        )
        runs.append([finding.kind for finding in fit.check() if finding.level == "warning"])
    kinds = Counter(kind for run in runs for kind in run)
    return {
        "runs with a warning": f"{sum(map(bool, runs))} of {len(runs)}",
        "kinds": ", ".join(f"{kind} {count}" for kind, count in kinds.most_common()),
    }


def _add_autocorrelation(table: pd.DataFrame) -> np.ndarray:
    return lfilter([1], [1, -0.5], table, axis=0)


_NETWORK, _FACTORS = partial(dag, 10, 500), partial(factors, 50, 200, 3)

CHECKS = Suite(
    "Warnings from `check()` on 10 x 500 networks and 50 x 200 factor models. The cases that start"
    " with `right` are correctly specified.",
    ["runs with a warning", "kinds"],
    {
        "right-network": partial(_count_warnings, sb.DAG, _NETWORK),
        "right-network-sorted": partial(
            _count_warnings, sb.DAG, _NETWORK, transform=lambda table: table.sort_values("x1")
        ),
        "right-factors": partial(_count_warnings, sb.Factors, _FACTORS),
        "right-hybrid": partial(_count_warnings, sb.Hybrid, partial(_NETWORK, n_hidden=1)),
        "log-normal-network": partial(_count_warnings, sb.DAG, _NETWORK, transform=np.exp),
        "log-normal-factors": partial(_count_warnings, sb.Factors, _FACTORS, transform=np.exp),
        "time-series": partial(_count_warnings, sb.DAG, _NETWORK, transform=_add_autocorrelation),
        "hidden-causes": partial(_count_warnings, sb.DAG, partial(_NETWORK, n_hidden=2)),
        "too-few-factors": partial(_count_warnings, partial(sb.Factors, 2), _FACTORS),
    },
    slow=["right-hybrid"],
)
