"""The vectorised normal distribution functions, and latent cells drawn with them."""

import numba
import numpy as np
import pytest
from scipy.special import ndtr, ndtri
from scipy.stats import kstest, truncnorm

from slimbayes.factors.cell_updates import copy_columns, draw_cells
from slimbayes.factors.cells import CellModel, build_observations
from slimbayes.factors.model import FactorModel, center_within_groups
from slimbayes.factors.normal_approximations import approximate_cdf, approximate_quantile
from slimbayes.factors.random_numbers import fill_standard_normal
from slimbayes.likelihoods.mixture_table import load_mixture_table


def test_approximations_have_their_stated_error():
    @numba.njit
    def evaluate(points, levels, out):
        for i in range(len(points)):
            out[0, i], out[1, i] = approximate_cdf(points[i]), approximate_quantile(levels[i])

    points = np.float32([-np.inf, *np.linspace(-6.5, 5, 2000), np.inf])
    levels, out = np.float32(ndtr(points.clip(-6.5, 5))), np.empty((2, len(points)))
    evaluate(points, levels, out)
    np.testing.assert_allclose(out[0], ndtr(points.astype(float)), rtol=0, atol=3e-7)
    np.testing.assert_allclose(out[1], ndtri(levels.astype(float)), rtol=0, atol=3e-6)


@pytest.mark.parametrize("reflection_probability", [0.0, 0.9])
def test_latent_cells_are_truncated_normal(reflection_probability):
    lower = np.float32([-np.inf, -np.inf, -np.inf, 0.5, -1, 3.2, 3.8, -9, 2])
    upper = np.float32([np.inf, 1.5, -2, np.inf, 0.2, np.inf, 4.5, -8, 2.01])
    rng, shape = np.random.default_rng(0), (5000, len(lower))
    data = center_within_groups(np.zeros(shape), np.zeros(shape[0], int))
    bounds = (np.tile(bound, (shape[0], 1)).T for bound in (lower, upper))
    observations = build_observations(data.table, np.zeros(shape[1], bool), *bounds)
    model = CellModel(
        data.table, observations, *np.zeros((2, shape[1]), bool), np.empty((shape[0], 0))
    )
    factor_model = FactorModel(data, load_mixture_table("gaussian"), np.zeros((shape[1], 0)))
    state, cells = factor_model.create_state(np.zeros((1, shape[0]))), model.start(rng)
    previous = cells.table.values.copy()
    update = model.prepare_update(state, cells)
    copy_columns(cells.table, update, 0, False)
    for i in range(shape[1]):
        draw_cells(rng, observations, cells.table, update, i, reflection_probability, True)
    copy_columns(cells.table, update, 0, True)
    for values, low, high in zip(cells.table.values.T, lower, upper, strict=True):
        assert kstest(values, truncnorm(float(low), float(high)).cdf).pvalue > 1e-3
    correlation = np.corrcoef(previous[:, 0], cells.table.values[:, 0])[0, 1]
    assert correlation == pytest.approx(-reflection_probability, abs=0.05)


def test_hashed_normal_values_are_independent_and_normal():
    values, others = np.empty((2, 200_000), np.float32)
    fill_standard_normal(np.uint32(1), values)
    fill_standard_normal(np.uint32(2), others)
    assert kstest(values, "norm").pvalue > 1e-3
    series = np.array([others, *(np.roll(values, lag) for lag in range(9))])
    correlations = np.triu(np.corrcoef(np.vstack([series, series**2])), 1)
    assert np.abs(correlations).max() < 4 * np.sqrt(5 / len(values))
