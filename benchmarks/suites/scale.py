"""How time and memory grow with variables, rows, times, series and cores."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace

import numpy as np
from scipy.sparse import csr_array, vstack

import slimbayes as sb
from benchmarks.costs import COLUMNS, Cost, build_fit_operation
from benchmarks.suite import Suite
from slimbayes.simulate import dag, factors, smooth_factors, time_series


def _build_network_case(n_variables: int, n_rows: int, n_jobs: int = -1) -> Cost:
    make_input = partial(dag, n_variables, n_rows)
    return Cost(
        f"{n_variables:,} x {n_rows:,}", make_input, build_fit_operation(sb.DAG(n_jobs=n_jobs))
    )


def _build_factor_case(n_variables: int, n_rows: int, n_factors: int, n_jobs: int = -1) -> Cost:
    description = f"{n_variables:,} x {n_rows:,}, {n_factors} factors"
    model = sb.Factors(n_factors, n_jobs=n_jobs)
    return Cost(
        description, partial(factors, n_variables, n_rows, n_factors), build_fit_operation(model)
    )


def _build_gp_case(n_times: int, n_series: int) -> Cost:
    description = f"50 x {n_times:,} times x {n_series} series, 3 factors"
    make_input = partial(smooth_factors, 50, n_times, n_series=n_series)
    return Cost(
        description,
        make_input,
        build_fit_operation(sb.Factors(6, prior="gp"), times="times", series="series"),
    )


def _simulate_counts(n_genes: int, n_cells: int, random_state: int) -> SimpleNamespace:
    """Draw sparse Poisson counts of 10 cell types, with 30 weaker programmes and varying depth."""
    rng = np.random.default_rng(random_state)
    strength = np.r_[np.full(10, 0.7), np.geomspace(0.15, 0.04, 30)]
    loadings = rng.laplace(0, strength[:, None], (len(strength), n_genes)).clip(-4, 4)
    baseline, blocks = rng.normal(0, 1.3, n_genes), []
    for size in np.bincount(np.arange(n_cells) // 1000):
        scores = np.hstack([np.eye(10)[rng.integers(10, size=size)], rng.normal(size=(size, 30))])
        rates = np.exp(baseline + scores @ loadings)
        depth = rng.lognormal(np.log(0.25 * n_genes), 0.4, (size, 1))
        blocks.append(csr_array(rng.poisson(depth * rates / rates.sum(axis=1, keepdims=True))))
    return SimpleNamespace(data=vstack(blocks, format="csr"))


def _build_count_case(n_genes: int, n_cells: int) -> Cost:
    return Cost(
        f"{n_genes:,} x {n_cells:,}, sparse counts",
        partial(_simulate_counts, n_genes, n_cells),
        build_fit_operation(sb.Factors()),
    )


SCALE = Suite(
    "Each case in a process of its own, on variables x rows, with default settings.",
    COLUMNS,
    {
        "dag-1-core": _build_network_case(100, 2000, n_jobs=1),
        "dag-2-cores": _build_network_case(100, 2000, n_jobs=2),
        "factors-1-core": _build_factor_case(2000, 500, 10, n_jobs=1),
        "factors-2-cores": _build_factor_case(2000, 500, 10, n_jobs=2),
        "dag-1k-rows": _build_network_case(20, 1000),
        "dag-100k-rows": _build_network_case(20, 100_000),
        "dag-1m-rows": _build_network_case(20, 1_000_000),
        "dag-1k-variables": _build_network_case(1000, 2000),
        **{
            f"dag-missing-{n_variables}x{n_rows}": Cost(
                f"{n_variables} x {n_rows:,}, 20% missing",
                partial(dag, n_variables, n_rows, missing=0.2),
                build_fit_operation(sb.DAG()),
            )
            for n_variables, n_rows in [(20, 1000), (20, 10_000), (200, 1000)]
        },
        "lags-100-series": Cost(
            "100 x 5,000 steps, 5 lags",
            partial(time_series, 100, 5000, 5),
            build_fit_operation(sb.DAG(max_lag=5)),
        ),
        "lags-5k-subjects": Cost(
            "8 x 10 steps x 5,000 series, 1 lag",
            partial(time_series, 8, 10, 1, n_series=5000),
            build_fit_operation(sb.DAG(max_lag=1), times="times", series="series"),
        ),
        "smooth-1k-times": _build_gp_case(1000, 1),
        "smooth-10k-times": _build_gp_case(10_000, 1),
        "smooth-20-series": _build_gp_case(20, 20),
        "smooth-200-series": _build_gp_case(20, 200),
        "factors-20k-variables": _build_factor_case(20_000, 500, 20),
        "factors-5k-rows": _build_factor_case(2000, 5000, 20),
        "factors-50k-rows": _build_factor_case(2000, 50_000, 20),
        "counts-20k-cells": _build_count_case(2000, 20_000),
    },
    slow=["factors-50k-rows", "counts-20k-cells"],
)
