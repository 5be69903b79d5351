"""Simulate sparse factor models."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment

from slimbayes.numerics.arrays import Floats
from slimbayes.simulate.common import (
    Seed,
    build_edge_list,
    check_argument,
    create_names,
    draw_noise,
    draw_signed_uniform,
    draw_signs,
    mask_cells,
    standardize_columns,
)


@dataclass(frozen=True)
class FactorProblem:
    """Rows from a sparse factor model, with the true parameters.

    Attributes
    ----------
    data : (rows, variables)
    loadings : (variables, factors)
    scores : (rows, factors)
    times, series : (rows,)
    length_scales : (factors,)
        These three are None unless the factors are smooth.
    """

    data: pd.DataFrame
    loadings: pd.DataFrame
    scores: pd.DataFrame
    times: pd.Series | None = None
    series: pd.Series | None = None
    length_scales: pd.Series | None = None

    def prior_network(self, wrong: float = 0.0, random_state: Seed = None) -> pd.DataFrame:
        """Return a prior network (source, target, signed weight) with a fraction `wrong` of errors.

        Each false link replaces a true one, so the same fraction of true links is missing.
        `random_state` selects them.
        """
        check_argument(0 <= wrong <= 1, f"wrong must be between 0 and 1, not {wrong}")
        rng = np.random.default_rng(random_state)
        signs = np.sign(self.loadings.to_numpy())
        for column in signs.T:
            targets, non_targets = np.flatnonzero(column), np.flatnonzero(column == 0)
            count = min(round(wrong * len(targets)), len(non_targets))
            column[rng.permutation(targets)[:count]] = 0
            column[rng.permutation(non_targets)[:count]] = draw_signs(rng, count)
        return build_edge_list(pd.DataFrame(signs, self.loadings.index, self.loadings.columns).T)

    def loading_error(self, loadings: ArrayLike) -> float:
        """1 minus the mean |cosine| between true and matched columns of `loadings`."""
        return _compute_matching_error(self.loadings.to_numpy(), np.asarray(loadings))

    def score_error(self, scores: ArrayLike) -> float:
        """As `loading_error`, for the factors' `scores`."""
        return _compute_matching_error(self.scores.to_numpy(), np.asarray(scores))


def factors(
    n_variables: int = 50,
    n_rows: int = 200,
    n_factors: int = 3,
    *,
    law: str = "mixed",
    density: float = 0.2,
    noise_sd: float = 1.0,
    missing: float = 0.0,
    random_state: Seed = None,
) -> FactorProblem:
    """Draw sparse loadings of magnitude 0.4 to 1.5, independent factors and Gaussian noise.

    Parameters
    ----------
    n_variables, n_rows, missing, random_state
        As in `dag`.
    n_factors, law
        The number of factors, and their distribution: any `noise` of `dag`.
    density
        The expected fraction of variables that load on a factor. At least three do.
    noise_sd
        The noise sd of each variable is 0.5 to 1.5 times this.
    """
    rng = np.random.default_rng(random_state)
    scores = draw_noise(rng, law, n_rows, n_factors)
    return _build_factor_problem(rng, scores, n_variables, density, noise_sd, missing)


def smooth_factors(
    n_variables: int = 50,
    n_times: int = 100,
    n_factors: int = 3,
    *,
    n_series: int = 1,
    n_replicates: int = 1,
    length_scales: ArrayLike | None = None,
    density: float = 0.2,
    noise_sd: float = 1.0,
    missing: float = 0.0,
    random_state: Seed = None,
) -> FactorProblem:
    """As `factors`, but each factor is a Gaussian process at irregular times from 0 to 1.

    Parameters
    ----------
    n_times, n_series, n_replicates
        Each series has independent factors, observed in `n_replicates` rows at every time.
    length_scales
        The l of each covariance ``exp(-(t - s)**2 / (2 * l**2))``; by default 0.02 to 0.18.
    n_variables, n_factors, density, noise_sd, missing, random_state
        As in `factors`.
    """
    rng = np.random.default_rng(random_state)
    scales = np.geomspace(0.02, 0.18, n_factors) if length_scales is None else length_scales
    scales = np.broadcast_to(np.asarray(scales, float), n_factors)
    check_argument(bool((scales > 0).all()), "length_scales must be above 0")
    times = np.sort(rng.random(n_times))
    gp_values = np.zeros((n_series * n_times, n_factors))
    for column, scale in zip(gp_values.T, scales, strict=True):
        column[:] = _draw_gp_values(rng, times, scale, n_series).ravel()
    scores = standardize_columns(gp_values.repeat(n_replicates, axis=0))
    problem = _build_factor_problem(rng, scores, n_variables, density, noise_sd, missing)
    return replace(
        problem,
        times=pd.Series(np.tile(times, n_series).repeat(n_replicates), name="time"),
        series=pd.Series(create_names("s", n_series).repeat(n_times * n_replicates), name="series"),
        length_scales=pd.Series(scales.copy(), problem.loadings.columns),
    )


def _build_factor_problem(
    rng: Generator, scores: Floats, size: int, density: float, noise_sd: float, missing: float
) -> FactorProblem:
    check_argument(0 <= density <= 1, f"density must be between 0 and 1, not {density}")
    loadings = np.zeros((size, scores.shape[1]))
    for column in loadings.T:
        targets = rng.permutation(size)[: max(3, rng.binomial(size, density))]
        column[targets] = draw_signed_uniform(rng, 0.4, 1.5, len(targets))
    values = rng.normal(scores @ loadings.T, noise_sd * rng.uniform(0.5, 1.5, size))
    names, factor_names = create_names("x", size), create_names("z", scores.shape[1])
    sd, table = (
        values.std(axis=0),
        pd.DataFrame(standardize_columns(values), columns=names, copy=False),
    )
    return FactorProblem(
        data=mask_cells(rng, table, missing),
        loadings=pd.DataFrame(loadings / sd[:, None], names, factor_names),
        scores=pd.DataFrame(scores, columns=factor_names),
    )


def _draw_gp_values(rng: Generator, times: Floats, scale: float, count: int) -> Floats:
    """Draw RBF Gaussian processes by kernel convolution, without a times x times covariance."""
    knots = np.arange(-4 * scale, 1 + 4 * scale, scale / 2)
    kernel = np.exp(-(((times - knots[:, None]) / scale) ** 2))
    return rng.standard_normal((count, len(knots))) @ kernel


def _compute_matching_error(truth: Floats, estimate: Floats) -> float:
    norms = np.outer(np.linalg.norm(truth, axis=0), np.linalg.norm(estimate, axis=0))
    cosine = np.abs(truth.T @ estimate) / np.where(norms > 0, norms, 1.0)
    matched = cosine[linear_sum_assignment(cosine, maximize=True)]
    return float(1 - matched.sum() / truth.shape[1])
