"""Interval likelihoods, against SciPy's distributions and by summation over their levels."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.integrate import quad

from slimbayes.likelihoods.censored import CensoredLikelihood
from slimbayes.likelihoods.count import CountLikelihood
from slimbayes.likelihoods.intervals import Intervals
from slimbayes.likelihoods.ordinal import OrdinalLikelihood

INF = np.inf
BOUNDS = [
    (-INF, INF), (-INF, 0.3), (0.2, INF), (-INF, -2.0), (-0.5, 1.0), (-3.0, 0.1), (0.4, 2.3),
    (1.0, 1.2), (1.0, 2.5), (-9.0, -8.0), (35.0, 35.1), (40.0, INF),
]  # fmt: skip
ORDINAL = OrdinalLikelihood(np.array([-1.0, 0.2, 0.5, 3.0]), np.array([-0.8, 0.1, 1.5]))
COUNT = CountLikelihood(rate=2.5, size=1.7, center=2.0, scale=3.0)
COUNT_VALUES = (np.arange(2000) - 2.0) / 3.0


@pytest.mark.parametrize(("lower", "upper"), BOUNDS)
def test_draws_and_moments_match_scipy(lower, upper):
    expected = stats.truncnorm(lower, upper)
    intervals = Intervals(np.full(4000, 1 + 2 * lower), np.full(4000, 1 + 2 * upper))
    draws = (intervals.draw_latent(np.random.default_rng(0), 1.0, 2.0) - 1) / 2
    assert stats.kstest(draws, expected.cdf).pvalue > 1e-3

    gradient, precision = intervals.compute_gradient(1.0, 2.0)
    assert 2 * gradient[0] == pytest.approx(expected.mean(), abs=1e-7)
    assert 1 - 4 * precision[0] == pytest.approx(expected.var(), abs=1e-5)
    median = expected.median()
    log_probability = stats.norm.logpdf(median) - expected.logpdf(median)
    assert intervals.compute_log_probability(1.0, 2.0)[0] == pytest.approx(
        log_probability, abs=1e-8
    )


@given(st.floats(-2, 2), st.floats(0.2, 1.5), st.floats(0.1, 5))
def test_probabilities_sum_to_one(mean, sd, depth):
    assert np.exp(ORDINAL.log_prob(ORDINAL.level_values, mean, sd)).sum() == pytest.approx(1)
    assert np.exp(COUNT.log_prob(COUNT_VALUES, mean, sd, depth)).sum() == pytest.approx(1)


def test_censored_masses_and_density_sum_to_one():
    likelihood = CensoredLikelihood(-0.5, 1.2)
    masses = np.exp(likelihood.log_prob(np.array([-0.5, 1.2]), 0.3, 0.7))
    interior, _ = quad(lambda x: np.exp(likelihood.log_prob(np.array([x]), 0.3, 0.7)[0]), -0.5, 1.2)
    assert masses[0] == pytest.approx(stats.norm.cdf(-0.5, 0.3, 0.7))
    assert masses.sum() + interior == pytest.approx(1)


@given(st.integers(0, 999), st.sampled_from([ORDINAL, COUNT, CensoredLikelihood(-0.5, INF)]))
def test_latent_value_lies_in_the_interval_of_its_cell(seed, likelihood):
    rng = np.random.default_rng(seed)
    latent, depth = rng.normal(0, 3, 50), rng.lognormal(0, 2, 50)
    lower, upper = likelihood.compute_intervals(likelihood.decode(latent, depth), depth)
    assert ((lower <= latent) & (latent <= upper)).all()


@pytest.mark.parametrize("likelihood", [ORDINAL, COUNT, CensoredLikelihood(0.0, INF)])
def test_missing_cell_has_probability_one_and_no_precision(likelihood):
    intervals = likelihood.compute_intervals(np.array([np.nan]))
    assert intervals.compute_log_probability(0.4, 2.0) == 0
    assert intervals.compute_gradient(0.4, 2.0) == (0, 0)


def test_standard_normal_latent_gives_the_negative_binomial():
    expected = stats.nbinom.logpmf(np.arange(300), 1.7, 1.7 / (1.7 + 2.5 * 4))
    np.testing.assert_allclose(COUNT.log_prob(COUNT_VALUES[:300], 0, 1, 4.0), expected, rtol=1e-7)


def test_fit_recovers_the_parameters_from_samples():
    rng = np.random.default_rng(0)
    depth, mean = rng.lognormal(0, 0.7, 20_000), np.zeros(20_000)
    count = CountLikelihood.fit(COUNT.sample(rng, mean, 1.0, depth), depth, 2.0, 3.0)
    assert (count.rate, count.size) == pytest.approx((2.5, 1.7), rel=0.05)
    ordinal = OrdinalLikelihood.fit(ORDINAL.sample(rng, mean, 1.0), ORDINAL.level_values)
    np.testing.assert_allclose(ordinal.thresholds, ORDINAL.thresholds, atol=0.04)


def test_extreme_count_has_a_finite_log_probability():
    likelihood = CountLikelihood(rate=1000.0, size=1e5)
    assert np.isfinite(likelihood.log_prob(np.array([0.0, 1.0, 1e9]), 0, 1)).all()
