"""Accuracy and speed of Factors and its peers on simulated problems."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import pandas as pd

import slimbayes as sb
from benchmarks import peers
from benchmarks.suite import Options, Row, Suite
from benchmarks.timing import time_fit


def _average_repeats(repeats: int, measure: Callable[[int], Row], options: Options) -> Row:
    rows = pd.DataFrame([measure(seed) for seed in options.get_seeds(repeats)])
    return {
        **rows.mean(),
        "converged": f"{rows['converged'].sum()} of {len(rows)}",
        "times faster": rows["peer seconds"].sum() / rows["seconds"].sum(),
    }


def _measure_sparse(n_variables: int, n_rows: int, n_factors: int, seed: int) -> Row:
    problem = sb.simulate.factors(n_variables, n_rows, n_factors, random_state=seed)
    fit, seconds = time_fit(sb.Factors(2 * n_factors, random_state=0), problem.data)
    mofa = peers.run_peer("MOFA+", data=problem.data, n_factors=2 * n_factors)
    varimax = peers.run_peer("varimax", data=problem.data, n_factors=n_factors)
    return {
        "slimbayes": problem.loading_error(fit.loadings_),
        "MOFA+": problem.loading_error(mofa["loadings"]),
        "varimax": problem.loading_error(varimax["loadings"]),
        "factors found": fit.loadings_.shape[1],
        "converged": fit.converged_,
        "seconds": seconds,
        "peer seconds": float(mofa["seconds"]),
    }


def _measure_gp(n_variables: int, n_times: int, n_factors: int, noise_sd: float, seed: int) -> Row:
    problem = sb.simulate.smooth_factors(
        n_variables, n_times, n_factors, noise_sd=noise_sd, random_state=seed
    )
    model = sb.Factors(2 * n_factors, prior="gp", random_state=0)
    fit, seconds = time_fit(model, problem.data, times=problem.times)
    mefisto = peers.run_peer(
        "MOFA+", data=problem.data, n_factors=2 * n_factors, times=problem.times
    )
    return {
        "slimbayes": problem.score_error(fit.scores_),
        "MEFISTO": problem.score_error(mefisto["scores"]),
        "factors found": fit.loadings_.shape[1],
        "converged": fit.converged_,
        "seconds": seconds,
        "peer seconds": float(mefisto["seconds"]),
    }


_COST_COLUMNS = ["factors found", "converged", "seconds", "peer seconds", "times faster"]

SPARSE = Suite(
    "Loading error (1 minus the mean cosine with the true columns) on variables x rows x factors."
    " Varimax is told the number of factors; MOFA+, the timed peer, is offered twice as many, as we"
    " are.",
    ["slimbayes", "MOFA+", "varimax", *_COST_COLUMNS],
    {
        "60x200x3": partial(_average_repeats, 5, partial(_measure_sparse, 60, 200, 3)),
        "100x2000x10": partial(_average_repeats, 1, partial(_measure_sparse, 100, 2000, 10)),
        "1000x200x10": partial(_average_repeats, 2, partial(_measure_sparse, 1000, 200, 10)),
        "5000x500x15": partial(_average_repeats, 1, partial(_measure_sparse, 5000, 500, 15)),
    },
    slow=["5000x500x15"],
)

SMOOTH = Suite(
    "Error of the factors' curves (1 minus the mean cosine with the true ones) on variables x times"
    " x factors. Both programs are offered twice the number of factors.",
    ["slimbayes", "MEFISTO", *_COST_COLUMNS],
    {
        "50x100x3": partial(_average_repeats, 2, partial(_measure_gp, 50, 100, 3, 2.0)),
        "200x300x4": partial(_average_repeats, 1, partial(_measure_gp, 200, 300, 4, 3.0)),
    },
    slow=["200x300x4"],
)
