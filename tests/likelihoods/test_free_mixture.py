import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import special, stats

from slimbayes.likelihoods.free_mixture import (
    MAX_COMPONENTS,
    evaluate_free_mixture,
    fit_free_mixture,
)

SEEDS = st.integers(0, 10**6)


def compute_log_density(mixture, values):
    weight, mean, sd = mixture[..., None]
    return special.logsumexp(stats.norm.logpdf(values, mean, sd), b=weight, axis=0)


def draw_mixture(rng, size):
    return np.array(
        [rng.dirichlet([5] * size), rng.normal(0, 2, size), rng.uniform(0.4, 1.5, size)]
    )


def draw_values(rng, mixture, count):
    component = rng.choice(mixture.shape[1], count, p=mixture[0])
    return rng.normal(*mixture[1:, component])


@given(SEEDS, st.integers(1, MAX_COMPONENTS))
def test_likelihood_and_gradient_match_the_exact_density(seed, size):
    rng = np.random.default_rng(seed)
    mixture, values = draw_mixture(rng, size), rng.normal(0, 3, 50)
    precision, gradient = np.empty((2, 50))
    total = evaluate_free_mixture(mixture, values, precision, gradient)
    assert total == pytest.approx(compute_log_density(mixture, values).sum(), rel=1e-4)
    below, above = (compute_log_density(mixture, values + step) for step in (-1e-5, 1e-5))
    assert gradient == pytest.approx((below - above) / 2e-5, rel=2e-3, abs=2e-3)
    weighted = mixture[0, :, None] * stats.norm.pdf(values, *mixture[1:, :, None])
    assert precision == pytest.approx(mixture[2] ** -2 @ weighted / weighted.sum(axis=0), rel=2e-3)


@given(SEEDS, st.integers(1, 3))
def test_fit_is_close_to_the_generating_mixture(seed, size):
    rng = np.random.default_rng(seed)
    mixture = draw_mixture(rng, size)
    training, held_out = draw_values(rng, mixture, (2, 2000))
    fitted = fit_free_mixture(training, MAX_COMPONENTS)
    divergence = compute_log_density(mixture, held_out) - compute_log_density(fitted, held_out)
    assert divergence.mean() < 0.02
    assert fitted.shape[1] <= size + (size > 1)


@given(SEEDS, st.floats(-3, 3), st.floats(0.01, 100))
def test_fit_is_equivariant_to_location_and_scale(seed, location, scale):
    values = np.random.default_rng(seed).exponential(size=500)
    moved = scale * (values + location)
    first, second = (
        compute_log_density(fit_free_mixture(each, MAX_COMPONENTS), each)
        for each in (values, moved)
    )
    assert second.mean() + np.log(scale) == pytest.approx(first.mean(), abs=0.02)


@given(
    arrays(float, st.integers(2, 80), elements=st.floats(-100, 100)), st.integers(1, MAX_COMPONENTS)
)
def test_any_sample_gives_a_valid_mixture(values, max_components):
    weight, mean, sd = fit_free_mixture(values, max_components)
    assert len(weight) <= max_components
    assert weight.sum() == pytest.approx(1, abs=1e-2)
    assert np.isfinite([weight, mean, sd]).all()
    assert (sd > 0).all()
