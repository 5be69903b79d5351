"""Accuracy of the inferred direction on public cause-effect pairs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd

import slimbayes as sb
from benchmarks.suite import Options, Row, Suite
from benchmarks.suites.real import HIGH_PROBABILITY, fit_peer_graph
from benchmarks.timing import time_fit

FitGraph = Callable[[pd.DataFrame], np.ndarray]

_COLUMNS = [
    "pairs",
    "accuracy %",
    "right way likelier",
    "wrong way likelier",
    "right way above 0.95",
    "wrong way above 0.95",
]


def score_directions(
    fit_graph: FitGraph, pairs: Sequence[pd.DataFrame], weights: Sequence[float] | None = None
) -> Row:
    """Score `fit_graph` on (cause, effect) tables, every second one with its columns swapped."""
    probabilities = []
    for index, table in enumerate(pairs):
        cause = index % 2
        graph = fit_graph(table.iloc[:, [cause, 1 - cause]])
        probabilities.append([graph[cause, 1 - cause], graph[1 - cause, cause]])
    right, wrong = np.array(probabilities, float).T
    return {
        "pairs": len(pairs),
        "accuracy %": 50 + 50 * np.average(np.sign(right - wrong), weights=weights),
        "right way likelier": (right > wrong).sum(),
        "wrong way likelier": (wrong > right).sum(),
        "right way above 0.95": (right > HIGH_PROBABILITY).sum(),
        "wrong way above 0.95": (wrong > HIGH_PROBABILITY).sum(),
    }


def _fit_graph(table: pd.DataFrame) -> np.ndarray:
    return time_fit(sb.DAG(random_state=0), table)[0].edge_probability_.to_numpy()


def _measure_tuebingen(fit_graph: FitGraph, options: Options) -> Row:
    index = pd.read_csv(options.get_data_path("tuebingen/pairs.csv"))
    index = index.head(options.scale_count(len(index)))
    pairs = [
        pd.read_csv(options.get_data_path(f"tuebingen/pairs/{row.pair}.csv"))[
            [row.cause, row.effect]
        ]
        for row in index.itertuples()
    ]
    return score_directions(fit_graph, pairs, index["weight"])


def _measure_simulated(name: str, options: Options) -> list[Row]:
    with np.load(options.get_data_path(f"pairs/{name}.npz")) as arrays:
        keys = arrays.files[: options.scale_count(len(arrays.files))]
        tables = [pd.DataFrame(arrays[key], dtype=float) for key in keys]
    pairs = [(table - table.mean()) / table.std() for table in tables]  # scale reveals the cause
    methods = _METHODS | {"RESIT": partial(fit_peer_graph, "RESIT")}
    return [{"method": method, **score_directions(fit, pairs)} for method, fit in methods.items()]


_METHODS = {"slimbayes": _fit_graph, "DirectLiNGAM": partial(fit_peer_graph, "DirectLiNGAM")}

TUEBINGEN = Suite(
    "The Tübingen cause-effect pairs, most of which are not linear. Accuracy uses the published"
    " weights, and a tie counts as half. A peer's one graph counts as certain.",
    _COLUMNS,
    {method: partial(_measure_tuebingen, fit) for method, fit in _METHODS.items()},
)

SIMULATED = Suite(
    "Public simulated cause-effect pairs of 1,000 rows: AN and LS-s (Tagasovska et al. 2020), SIM"
    " and SIM-ln (Mooij et al. 2016). A tie counts as half, and a peer's one graph as certain.",
    ["method", *_COLUMNS],
    {name: partial(_measure_simulated, name) for name in ("AN", "LS-s", "SIM", "SIM-ln")},
)
