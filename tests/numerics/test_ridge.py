"""Ridge regression against dense Gaussian algebra."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from slimbayes.numerics.ridge import (
    FLAT_VARIANCE,
    compute_log_bayes_factor,
    compute_log_occam_factor,
    create_ridge,
    fit_gaussian_ridge,
    solve_ridge,
)

ROW_COUNT, NOISE_VARIANCE = 60, 0.3


@st.composite
def problems(draw):
    """A solved ridge with two penalised blocks, its (coefficients, rows) columns and its target."""
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    sizes = draw(st.lists(st.integers(1, 5), min_size=3, max_size=3))
    ridge = create_ridge(np.cumsum([0, *sizes]), 1.0)
    ridge.variance[1:] = rng.lognormal(-1, 1, 2)
    columns = rng.normal(size=(sum(sizes), ROW_COUNT)) + 0.5 * rng.normal(size=ROW_COUNT)
    target = rng.normal(rng.normal(0, 0.5, sum(sizes)) @ columns, NOISE_VARIANCE**0.5)
    solve_ridge(ridge, columns @ columns.T, columns @ target, 1 / NOISE_VARIANCE)
    return ridge, columns, target


def compute_dense_evidence(ridge, columns, target, block_variances, noise_variance=NOISE_VARIANCE):
    prior_variance = np.repeat(block_variances, np.diff(ridge.block_start))
    covariance = (columns.T * prior_variance) @ columns + noise_variance * np.eye(ROW_COUNT)
    return stats.multivariate_normal.logpdf(
        target, cov=stats.Covariance.from_cholesky(np.linalg.cholesky(covariance))
    )


@given(problems())
def test_posterior_matches_the_matrix_inverse(problem):
    ridge, columns, target = problem
    prior_precision = np.diag(1 / np.repeat(ridge.variance, np.diff(ridge.block_start)))
    covariance = np.linalg.inv(columns @ columns.T / NOISE_VARIANCE + prior_precision)
    assert ridge.root @ ridge.root.T == pytest.approx(covariance, abs=1e-10)
    assert ridge.mean == pytest.approx(covariance @ columns @ target / NOISE_VARIANCE)


@given(problems())
def test_bayes_factor_is_the_ratio_of_evidences(problem):
    ridge = problem[0]
    present, absent = (compute_dense_evidence(*problem, ridge.variance * [1, k, 1]) for k in (1, 0))
    indices = np.arange(*ridge.block_start[1:3])
    assert compute_log_bayes_factor(ridge, 1, indices) == pytest.approx(present - absent, abs=1e-6)


@given(problems())
def test_occam_factor_completes_the_evidence(problem):
    """The factor of block 0 is the same with and without the penalised blocks."""
    ridge, columns, target = problem
    flat = slice(ridge.block_start[1])
    precision = columns[flat] @ columns[flat].T / NOISE_VARIANCE
    flat_factor = np.linalg.slogdet(np.eye(len(precision)) + FLAT_VARIANCE * precision)[1]
    flat_factor += np.square(ridge.mean[flat]).sum() / FLAT_VARIANCE
    at_mode = stats.norm.logpdf(target, ridge.mean @ columns, NOISE_VARIANCE**0.5).sum()
    assert at_mode + compute_log_occam_factor(ridge) - 0.5 * flat_factor == pytest.approx(
        compute_dense_evidence(*problem, ridge.variance)
    )


@given(problems())
def test_fitted_variances_come_within_one_nat_of_the_maximum_evidence(problem):
    ridge, columns, target = problem
    moments = columns @ columns.T, columns @ target, target @ target
    noise_variance = fit_gaussian_ridge(ridge, *moments, float(ROW_COUNT))[1]

    def compute_loss(log_variances):
        *blocks, noise = np.exp(log_variances)
        return -compute_dense_evidence(*problem, [FLAT_VARIANCE, *blocks], noise)

    fitted = np.log([*ridge.variance[1:], noise_variance])
    optimum = optimize.minimize(compute_loss, fitted, bounds=[(-21, 7)] * 2 + [(-4, 3)], tol=1e-3)
    assert compute_loss(fitted) < optimum.fun + 1
