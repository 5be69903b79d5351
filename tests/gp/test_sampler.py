"""The Gaussian process solvers against dense algebra, and Geweke tests of their sweep."""

from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from factors.joint_model import (
    GROUP,
    NONE_MISSING,
    PRIOR,
    SOME_MISSING,
    build_data,
    compute_mean,
    draw_gaussian_cells,
    draw_state,
)
from geweke import PASS, geweke
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.stats import gamma

from slimbayes.factors.model import FactorChain, FactorModel
from slimbayes.gp.covariance import CORRELATION, KERNELS, MAX_BASIS, compute_kernel_terms
from slimbayes.gp.process import build_gp_design
from slimbayes.gp.updates import MAX_ROUGHNESS, MIN_ROUGHNESS
from slimbayes.likelihoods.mixture_table import load_mixture_table


def build_design(times, series=None, prior="gp", kernel="rbf"):
    times = np.reshape(np.asarray(times, float), (len(times), -1))
    series = np.zeros(len(times), int) if series is None else np.asarray(series)
    return build_gp_design(SimpleNamespace(times=times, series=series), prior, kernel)


def compute_dense_covariance(design, curves, factor=0):
    """Return the covariance of a factor over the rows, from the kernel's formula."""
    record, point = curves.record(), design.process.row_point
    where, series = design.points[point], design.process.point_series[point]
    own, size = record["own_share"][factor], curves.sigma[factor, series]
    shared = CORRELATION[design.kernel](cdist(where, where) / record["length_scale"][factor])
    shared *= series[:, None] == series
    return np.outer(size, size) * ((1 - own) * shared + own * np.eye(len(point)))


def build_gp_state(design, scale, roughness):
    curves = design.start(1)
    curves.hyper[0], curves.is_initialized[0] = (scale, roughness), True
    return curves


def compute_dense_evidence(covariance, precision, linear):
    system = np.eye(len(linear)) + covariance * precision
    fit = linear @ np.linalg.solve(system, covariance @ linear)
    return 0.5 * (fit - np.linalg.slogdet(system)[1])


@pytest.mark.parametrize("kernel", KERNELS)
def test_damped_cosines_match_the_formula(kernel):
    gap = np.linspace(0, 12, 600)[:, None]
    a, b, rate, frequency = compute_kernel_terms(kernel).T
    terms = np.exp(-rate * gap) * (a * np.cos(frequency * gap) + b * np.sin(frequency * gap))
    assert np.abs(terms.sum(axis=1) - CORRELATION[kernel](gap[:, 0])).max() < 5e-4


@given(st.integers(0, 999), st.sampled_from(KERNELS), st.sampled_from([0.0, 0.4, 1.0]))
def test_state_space_evidence_matches_dense_algebra(seed, kernel, roughness):
    """Unsorted and repeated times, unequal series, and rows with zero precision."""
    rng = np.random.default_rng(seed)
    times, series = 1e4 + rng.choice(rng.random(25), 40), rng.permutation(np.arange(40) % 7 % 3)
    design = build_design(times, series, "tp", kernel)
    curves = build_gp_state(design, 10 ** rng.uniform(-2, 0.3), roughness)
    curves.sigma[0] = rng.uniform(0.5, 1.5, 3)
    covariance = compute_dense_covariance(design, curves)
    precision = rng.uniform(0, 3, 40) * (rng.random(40) > 0.2)
    z = rng.multivariate_normal(np.zeros(40), covariance, method="eigh")
    linear = precision * z + np.sqrt(precision) * rng.standard_normal(40)
    expected = compute_dense_evidence(covariance, precision, linear)
    assert curves.compute_evidence(0, precision, linear) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("kernel", ["rbf", "matern12", "matern52"])
def test_low_rank_evidence_matches_dense_algebra(kernel):
    rng = np.random.default_rng(1)
    layout = rng.random((15, 2))[rng.integers(15, size=30)]
    points = np.vstack([layout, layout, rng.random((10, 2))])
    design = build_design(points, np.repeat([0, 1, 2], [30, 30, 10]), "tp", kernel)
    curves = build_gp_state(design, 0.3, 0.4)
    curves.sigma[0] = 0.6, 1.0, 1.7
    precision, linear = np.full(70, 2.0), 2 * rng.standard_normal(70)
    expected = compute_dense_evidence(compute_dense_covariance(design, curves), precision, linear)
    assert curves.compute_evidence(0, precision, linear) == pytest.approx(expected, abs=1e-3)


def test_truncated_basis_represents_a_smooth_field():
    rng = np.random.default_rng(2)
    points = rng.random((MAX_BASIS + 100, 2))
    design = build_design(points)
    curves, precision = build_gp_state(design, 0.2, 0.0), np.full(len(points), 2.0)
    linear = 2 * np.sin(5 * points).sum(axis=1) + 2**0.5 * rng.standard_normal(len(points))
    expected = compute_dense_evidence(compute_dense_covariance(design, curves), precision, linear)
    assert curves.compute_evidence(0, precision, linear) == pytest.approx(expected, abs=0.02)
    assert design.process.bases.offsets[..., 2].max() <= MAX_BASIS


@pytest.mark.parametrize("kernel", KERNELS)
def test_filter_is_accurate_for_nearly_equal_times(kernel):
    rng = np.random.default_rng(3)
    times = np.concatenate([rng.random(150), 0.5 + 1e-9 * rng.random(150)])
    design = build_design(times, kernel=kernel)
    curves, precision = build_gp_state(design, 1.5, 0.0), np.full(300, 20.0)
    linear = 20 * np.sin(times) + 20**0.5 * rng.standard_normal(300)
    expected = compute_dense_evidence(compute_dense_covariance(design, curves), precision, linear)
    assert curves.compute_evidence(0, precision, linear) == pytest.approx(expected, abs=0.3)


def test_copies_of_a_chain_share_the_design():
    curves = build_design(np.arange(5)).start(2)
    copy = deepcopy(curves)
    assert copy.design is curves.design
    assert not np.shares_memory(copy.hyper, curves.hyper)


TIMES = np.array([0.3, 1.0, 1.0, 2.4, 0.0, 1.5, 2.2])
POINTS = np.column_stack([TIMES, [0.0, 0.7, 0.7, 0.2, 1.0, 0.1, 0.4]])
ROW_WEIGHT = np.array([0.5, 1.0, 2.0, 3.0, 0.7, 1.5, 0.4])
SERIES = np.array([0, 0, 0, 0, 1, 1, 1])


def draw_curves_from_prior(rng, design, n_factors):
    """The hyperparameters and the factors' values in the rows."""
    process, curves = design.process, design.start(n_factors)
    distribution = gamma(process.shape, scale=1 / process.rate)
    ends = distribution.cdf([process.max_scale**-2, process.min_scale**-2])
    curves.hyper[:, 0] = distribution.ppf(rng.uniform(*ends, n_factors)) ** -0.5
    curves.hyper[:, 1] = rng.uniform(MIN_ROUGHNESS, MAX_ROUGHNESS, n_factors)
    if process.degrees_of_freedom:
        curves.sigma[:] = (
            rng.chisquare(process.degrees_of_freedom, curves.sigma.shape)
            / (process.degrees_of_freedom - 2)
        ) ** -0.5
    curves.is_initialized[:] = True
    covariances = [compute_dense_covariance(design, curves, j) for j in range(n_factors)]
    roots = np.linalg.cholesky(covariances + 1e-9 * np.eye(len(TIMES)))
    return curves, (roots @ rng.standard_normal((n_factors, len(TIMES), 1)))[..., 0]


def compute_geweke_z(design, is_missing, sampled=None, rounds=2000):
    """To plant a bug, pass a `sampled` design that differs from the generating one."""
    mixtures = load_mixture_table("gaussian")

    def draw_prior(rng):
        state = draw_state(rng, mixtures, GROUP, is_missing.shape[1], 2)
        curves, state.scores[:] = draw_curves_from_prior(rng, design, 2)
        return FactorChain(state, curves)

    def draw_data(rng, chain):
        return draw_gaussian_cells(rng, chain.state, is_missing, ROW_WEIGHT)

    def run_sweep(rng, chain, values):
        data = build_data(values, GROUP, chain.state, weight=ROW_WEIGHT)
        chain.gp.design = sampled or design
        FactorModel(data, mixtures, np.zeros((3, 0)), design, PRIOR).advance(rng, chain, 2)
        chain.state.intercept[:] += data.center

    def compute_statistics(chain, values):
        state, curves = chain.state, chain.gp
        residuals = np.nan_to_num(
            (values - compute_mean(state)) / np.sqrt(state.noise_variance / ROW_WEIGHT[:, None])
        )
        relative = state.loadings / np.sqrt(state.slab * state.noise_variance[:, None])
        z, log_scale = state.scores.clip(-3, 3), np.log(curves.hyper[:, 0])
        steps = (z[:, 0] - z[:, 1]) ** 2
        return [
            log_scale.mean(), curves.hyper[:, 1].mean(), *np.log(curves.sigma).mean(0),
            *(z**2).mean(1), (z.mean(1) ** 2).mean(), steps.mean(), (steps * log_scale).mean(),
            ((z[:, 1] - z[:, 2]) ** 2).mean(), (z[:, 3] * z[:, 6]).mean(), (z[0] @ z[1] / 7) ** 2,
            (z[:, 4] ** 2 * np.log(curves.sigma[:, 1])).mean(), np.log(state.slab_rate).mean(),
            (relative != 0).mean(), (relative**2).mean(),
            (relative[:, 0] * relative[:, 1]).mean() * (z[0] @ z[1]),
            np.log(state.noise_variance).mean(), *(residuals**2).mean(0),
            residuals[GROUP == 0].mean() ** 2, ((z @ residuals) ** 2).mean(),
        ]  # fmt: skip

    return geweke(draw_prior, draw_data, run_sweep, compute_statistics, rounds=rounds)


@pytest.mark.parametrize(
    ("where", "prior", "kernel", "is_missing"),
    [
        (TIMES, "gp", "rbf", NONE_MISSING),
        (TIMES, "tp", "matern32", SOME_MISSING),
        (TIMES, "gp", "periodic", SOME_MISSING),
        (POINTS, "tp", "matern52", SOME_MISSING),
    ],
    ids=["gp", "tp with gaps", "periodic with gaps", "plane with gaps"],
)
def test_geweke(where, prior, kernel, is_missing):
    assert compute_geweke_z(build_design(where, SERIES, prior, kernel), is_missing) < PASS


TOO_FAST = compute_kernel_terms("rbf") * [1, 1, 10, 10]


@pytest.mark.parametrize(
    ("prior", "bug"),
    [("gp", {"shape": 0.6}), ("tp", {"degrees_of_freedom": 12.0}), ("gp", {"terms": TOO_FAST})],
    ids=["length-scale prior", "degrees", "kernel"],
)
def test_geweke_catches_a_planted_bug(prior, bug):
    design = build_design(TIMES, SERIES, prior)
    wrong = replace(design, process=design.process._replace(**bug))
    assert compute_geweke_z(design, NONE_MISSING, wrong, rounds=1500) > PASS


def test_one_factor_alone_passes_geweke():
    """The update that models with their own loadings call, with unequal precisions in the plane."""
    design, precision = build_design(POINTS, SERIES), np.array([0, 1, 3, 0.5, 2, 0, 1.0])

    def draw_data(rng, state):
        return precision * state[1][0] + np.sqrt(precision) * rng.standard_normal(7)

    def run_sweep(rng, state, linear):
        state[1][0] = state[0].draw(rng, 0, precision, linear, state[1][0])

    def compute_statistics(state, linear):
        z = state[1][0]
        return [*np.log(state[0].hyper[:, 0]), *z**2, *(z * linear), z[0] * z[1], z[1] * z[2]]

    def draw_prior(rng):
        return draw_curves_from_prior(rng, design, 1)

    assert geweke(draw_prior, draw_data, run_sweep, compute_statistics, rounds=1500) < PASS
