"""Accuracy of DAG and its peers on the real data sets that have a reference graph."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import slimbayes as sb
from benchmarks import peers
from benchmarks.suite import Options, Row, Suite
from benchmarks.timing import time_fit

HIGH_PROBABILITY = 0.95
OBSERVATIONAL_CELLS = 1755
_PEERS = ("DirectLiNGAM", "FLOP")


def read_reference(options: Options, file: str, names: pd.Index) -> np.ndarray:
    """Read an edge list as a [source, target] mask."""
    edges = pd.read_csv(options.get_data_path(file))
    counts = pd.crosstab(edges["source"], edges["target"])
    return counts.reindex(index=names, columns=names, fill_value=0).to_numpy() > 0


def count_edge_outcomes(true: np.ndarray, graph: Any) -> dict[str, int]:
    """Classify the entries of `graph` above 0.5. An undirected pair counts as missed."""
    found = np.asarray(graph) > 0.5
    right, reversed_count = int((found & true).sum()), int((found & true.T).sum())
    false, missed = (
        int(found.sum()) - right - reversed_count,
        int(true.sum()) - right - reversed_count,
    )
    return {
        "right": right,
        "reversed": reversed_count,
        "false": false,
        "missed": missed,
        "wrong": reversed_count + false + missed,
    }


def fit_peer_graph(peer: str, table: pd.DataFrame) -> np.ndarray:
    return peers.run_peer(peer, data=(table - table.mean()) / table.std())["graph"]


def _compare_graphs(
    options: Options, table: pd.DataFrame, files: list[str], log: bool = False, **per_row: Any
) -> list[Row]:
    fit, _ = time_fit(sb.DAG(log=log, random_state=options.seed), table, **per_row)
    probability = fit.edge_probability_.to_numpy()
    peer_graphs = {peer: fit_peer_graph(peer, np.log(table) if log else table) for peer in _PEERS}
    rows = []
    for file in files:
        true = read_reference(options, file, table.columns)
        counts = count_edge_outcomes(true, probability)
        wrong = {
            peer: count_edge_outcomes(true, graph)["wrong"] for peer, graph in peer_graphs.items()
        }
        margin = min(wrong.values()) - counts["wrong"]
        is_true = true[probability > HIGH_PROBABILITY]
        rows.append({
            "true edges": true.sum(),
            "right, reversed, false": "{right}, {reversed}, {false}".format(**counts),
            "true, of our edges above 0.95": f"{is_true.sum()} of {len(is_true)}",
            "slimbayes": counts["wrong"],
            **wrong,
            "outcome": "win" if margin > 0 else "loss" if margin < 0 else "tie",
        })  # fmt: skip
    return rows


def _read_targets(options: Options, file: str, groups: pd.Series) -> dict[str, list[str]]:
    table = pd.read_csv(options.get_data_path(file)).dropna(subset="target")
    table = table[table["condition"].isin(groups)]
    return table.groupby("condition")["target"].agg(list).to_dict()


def _measure_sachs(options: Options, n_rows: int | None, log: bool) -> list[Row]:
    cells = pd.read_csv(options.get_data_path("sachs/data.csv"), nrows=n_rows)
    groups = cells.pop("condition")
    targets = _read_targets(options, "sachs/targets.csv", groups) or None
    files = ["sachs/edges_sachs17.csv", "sachs/edges_consensus20.csv"]
    return _compare_graphs(options, cells, files, log, groups=groups, interventions=targets)


def _measure_tunnel_experiments(options: Options) -> list[Row]:
    table = pd.read_csv(options.get_data_path("chambers/interventional.csv"))
    groups = table.pop("condition")
    targets = _read_targets(options, "chambers/targets.csv", groups)
    return _compare_graphs(
        options, table, ["chambers/edges.csv"], groups=groups, interventions=targets
    )


def _measure_observational(directory: str, file: str, options: Options) -> list[Row]:
    table = pd.read_csv(options.get_data_path(f"{directory}/{file}")).drop(
        columns="subject", errors="ignore"
    )
    return _compare_graphs(options, table, [f"{directory}/edges.csv"])


def _measure_auto_mpg(options: Options) -> Row:
    table = pd.read_csv(options.get_data_path("auto-mpg/data.csv"))
    is_forbidden = read_reference(options, "auto-mpg/forbidden.csv", table.columns)
    fit, _ = time_fit(sb.DAG(random_state=options.seed), table)
    graphs = {peer: fit_peer_graph(peer, table) for peer in _PEERS}
    graphs["slimbayes"] = fit.edge_probability_.to_numpy()
    return {
        name: f"{is_forbidden[graph > 0.5].sum()} of {(graph > 0.5).sum()}"
        for name, graph in graphs.items()
    }


GRAPHS = Suite(
    "Wrong edges against the reference. Only slimbayes can use the conditions and their targets."
    " Sachs has two references. For auto-mpg only some edges are known to be impossible, so it"
    " shows how many of the directed edges found are among those.",
    [
        "true edges",
        "slimbayes",
        *_PEERS,
        "outcome",
        "right, reversed, false",
        "true, of our edges above 0.95",
    ],
    {
        "sachs-observational": partial(_measure_sachs, n_rows=OBSERVATIONAL_CELLS, log=False),
        "sachs-observational-log": partial(_measure_sachs, n_rows=OBSERVATIONAL_CELLS, log=True),
        "sachs-experiments": partial(_measure_sachs, n_rows=None, log=False),
        "sachs-experiments-log": partial(_measure_sachs, n_rows=None, log=True),
        "light-tunnel": partial(_measure_observational, "chambers", "observational.csv"),
        "light-tunnel-experiments": _measure_tunnel_experiments,
        "netsim-1": partial(_measure_observational, "netsim/sim1", "data.csv"),
        "netsim-2": partial(_measure_observational, "netsim/sim2", "data.csv"),
        "auto-mpg": _measure_auto_mpg,
    },
)
