"""Accuracy and speed of the network models and their peers on simulated linear problems."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import slimbayes as sb
from benchmarks import peers
from benchmarks.suite import Options, Row, Suite
from benchmarks.suites.real import HIGH_PROBABILITY
from benchmarks.timing import time_fit
from slimbayes.simulate import NetworkProblem


def _simulate_problems(
    options: Options, repeats: int, *size: int, **design: Any
) -> list[NetworkProblem]:
    return [
        sb.simulate.dag(*size, **design, random_state=seed) for seed in options.get_seeds(repeats)
    ]


def _fit_model(model: Callable[..., Any], problems: list[NetworkProblem]) -> list[dict[str, Any]]:
    """Fit each problem, and return the results in the format of a peer's."""
    fits = [time_fit(model(random_state=0), problem.data) for problem in problems]
    return [
        {"graph": fit.edge_probability_.to_numpy(), "seconds": seconds, "converged": fit.converged_}
        for fit, seconds in fits
    ]


def _run_peer(peer: str, problems: list[NetworkProblem]) -> list[dict[str, Any]]:
    return [peers.run_peer(peer, data=problem.data) for problem in problems]


def _average_wrong_edges(problems: list[NetworkProblem], results: list[dict[str, Any]]) -> float:
    return np.mean([p.wrong_edges(a["graph"]) for p, a in zip(problems, results, strict=True)])


def _average_results(results: list[dict[str, Any]], key: str) -> float:
    return np.mean([result[key] for result in results])


def _describe_problems(problems: list[NetworkProblem]) -> dict[str, float]:
    return {"problems": len(problems), "true edges": np.mean([len(p.edges) for p in problems])}


def _measure_accuracy(problems: list[NetworkProblem]) -> Row:
    own_results = _fit_model(sb.DAG, problems)
    true = np.array([problem.weights != 0 for problem in problems])
    is_true_confident = true[
        np.array([result["graph"] > HIGH_PROBABILITY for result in own_results])
    ]
    return {
        **_describe_problems(problems),
        "slimbayes": _average_wrong_edges(problems, own_results),
        **{
            peer: _average_wrong_edges(problems, _run_peer(peer, problems))
            for peer in ("DirectLiNGAM", "FLOP")
        },
        "true, of our edges above 0.95": f"{is_true_confident.sum()} of {len(is_true_confident)}",
    }


def _build_simulated_case(repeats: int, *size: int, **design: Any) -> Callable[[Options], Row]:
    return lambda options: _measure_accuracy(_simulate_problems(options, repeats, *size, **design))


def _measure_published_network(name: str, options: Options) -> Row:
    nodes = pd.read_csv(options.get_data_path(f"networks/{name}/nodes.csv"), index_col="name")
    edges = pd.read_csv(options.get_data_path(f"networks/{name}/edges.csv"))
    weights = edges.pivot(index="source", columns="target", values="weight")
    weights = weights.reindex(index=nodes.index, columns=nodes.index).fillna(0)
    draw = partial(sb.simulate.from_weights, weights, 1000, noise_sd=nodes["sd"])
    return _measure_accuracy([draw(random_state=seed) for seed in options.get_seeds(1)])


ACCURACY = Suite(
    "Mean wrong edges (missed, false, reversed or left without a direction) on variables x rows."
    " Each variable has a noise distribution of its own unless the case names one.",
    [
        "problems",
        "true edges",
        "slimbayes",
        "DirectLiNGAM",
        "FLOP",
        "true, of our edges above 0.95",
    ],
    {
        "10x500": _build_simulated_case(20, 10, 500),
        "10x500-gaussian": _build_simulated_case(20, 10, 500, noise="gaussian"),
        "10x1000-dense": _build_simulated_case(10, 10, 1000, graph="dense", noise="power"),
        "20x200": _build_simulated_case(10, 20, 200),
        "30x1000-hubs": _build_simulated_case(2, 30, 1000, graph="hubs"),
        "30x1000-many-edges": _build_simulated_case(2, 30, 1000, edges_per_variable=5),
        "50x1000": _build_simulated_case(1, 50, 1000),
        "ecoli70": partial(_measure_published_network, "ecoli70"),
        "magic-niab": partial(_measure_published_network, "magic-niab"),
    },
)


def _measure_speed(peer: str, repeats: int, size: Sequence[int], options: Options) -> Row:
    problems = _simulate_problems(options, repeats, *size)
    own_results, peer_results = _fit_model(sb.DAG, problems), _run_peer(peer, problems)
    return {
        "problems": len(problems),
        "seconds": _average_results(own_results, "seconds"),
        "wrong edges": _average_wrong_edges(problems, own_results),
        "converged": all(result["converged"] for result in own_results),
        "peer": peer,
        "its seconds": _average_results(peer_results, "seconds"),
        "its wrong edges": _average_wrong_edges(problems, peer_results),
        "times faster": _average_results(peer_results, "seconds")
        / _average_results(own_results, "seconds"),
    }


SPEED = Suite(
    "Our whole posterior, against one graph from andrey-core's DirectLiNGAM and against 100"
    " resamples of lingam's.",
    [
        "problems",
        "seconds",
        "wrong edges",
        "converged",
        "peer",
        "its seconds",
        "its wrong edges",
        "times faster",
    ],
    {
        "50x1000": partial(_measure_speed, "andrey-core", 5, (50, 1000)),
        "100x1000": partial(_measure_speed, "andrey-core", 2, (100, 1000)),
        "200x1000": partial(_measure_speed, "andrey-core", 1, (200, 1000)),
        "20x500": partial(_measure_speed, "lingam bootstrap", 1, (20, 500)),
    },
)


def _build_confounded_case(
    repeats: int, *size: int, rcd: bool, **design: Any
) -> Callable[[Options], Row]:
    def run_case(options: Options) -> Row:
        problems = _simulate_problems(options, repeats, *size, edges_per_variable=1.2, **design)
        results = {"Hybrid": _fit_model(sb.Hybrid, problems), "DAG": _fit_model(sb.DAG, problems)}
        results |= {peer: _run_peer(peer, problems) for peer in ["DirectLiNGAM"] + ["RCD"] * rcd}
        return {
            **_describe_problems(problems),
            **{
                name: _average_wrong_edges(problems, results_of_method)
                for name, results_of_method in results.items()
            },
            **{
                f"{name} seconds": _average_results(results_of_method, "seconds")
                for name, results_of_method in results.items()
            },
        }

    return run_case


HIDDEN = Suite(
    "Mean wrong edges with hidden causes of three variables each, or a batch effect on four"
    " variables in five. Noise is Laplace where something is hidden. RCD runs only on 10 x 1000.",
    [
        "problems",
        "true edges",
        "Hybrid",
        "DAG",
        "DirectLiNGAM",
        "RCD",
        "Hybrid seconds",
        "RCD seconds",
    ],
    {
        "10x1000-2-hidden": _build_confounded_case(
            5, 10, 1000, rcd=True, n_hidden=2, noise="laplace"
        ),
        "10x5000-2-hidden": _build_confounded_case(
            5, 10, 5000, rcd=False, n_hidden=2, noise="laplace"
        ),
        "10x1000-batch": _build_confounded_case(
            3, 10, 1000, rcd=True, batch_effect=True, noise="laplace"
        ),
        "10x1000-none": _build_confounded_case(3, 10, 1000, rcd=True),
        "50x1000-3-hidden": _build_confounded_case(
            1, 50, 1000, rcd=False, n_hidden=3, noise="laplace"
        ),
    },
)
