import numpy as np
import pytest
from geweke import draw_values
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from slimbayes.likelihoods.gaussian_mixture import (
    compute_binned_log_likelihoods,
    compute_log_likelihood,
    draw_labels,
)
from slimbayes.likelihoods.mixture_table import FAMILIES, load_mixture_table

MIXTURES = load_mixture_table("adaptive")
mixture_indices = st.integers(0, len(MIXTURES.weight) - 1)


def compute_component_densities(mixtures, mixture_index, values):
    return mixtures.weight[mixture_index] * stats.norm.pdf(
        values[:, None], mixtures.mean[mixture_index], mixtures.sd[mixture_index]
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_mixtures_are_standardized_and_priors_sum_to_1(family):
    mixtures = load_mixture_table(family)
    np.testing.assert_allclose((mixtures.weight * mixtures.mean).sum(axis=1), 0, atol=1e-12)
    np.testing.assert_allclose(
        (mixtures.weight * (mixtures.mean**2 + mixtures.sd**2)).sum(axis=1), 1
    )
    assert np.exp(mixtures.log_prior).sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("family", "mixture_index", "distribution"),
    [("laplace", 1, stats.laplace), ("student", 4, stats.t(5))],
)
def test_kl_divergence_from_named_distribution_is_below_1e_4(family, mixture_index, distribution):
    values = distribution.ppf(np.linspace(0, 1, 200_001)[1::2])
    mixture_density = (
        compute_component_densities(
            load_mixture_table(family), mixture_index, values / distribution.std()
        ).sum(axis=1)
        / distribution.std()
    )
    assert abs(np.mean(distribution.logpdf(values) - np.log(mixture_density))) < 1e-4


@given(mixture_indices, st.integers(1, 700))
def test_log_likelihood_matches_reference_and_mirrored_mixture(mixture_index, count):
    rng = np.random.default_rng(count)
    values, row_mask = rng.normal(size=count).astype("f"), (rng.random(count) < 0.8).astype("f")
    expected = row_mask @ np.log(
        compute_component_densities(MIXTURES, mixture_index, values).sum(axis=1)
    )
    assert compute_log_likelihood(MIXTURES, mixture_index, values, row_mask) == pytest.approx(
        expected, rel=1e-4, abs=1e-4
    )
    mirrored = compute_log_likelihood(MIXTURES, MIXTURES.mirror[mixture_index], -values, row_mask)
    assert mirrored == pytest.approx(expected, rel=1e-4, abs=1e-4)


@given(mixture_indices)
def test_binned_log_likelihood_is_close_to_exact(mixture_index):
    values = draw_values(np.random.default_rng(0), MIXTURES, mixture_index, 2000).astype("f")
    row_mask, binned = np.ones_like(values), np.empty(len(MIXTURES.weight))
    compute_binned_log_likelihoods(MIXTURES, values, row_mask, binned)
    error = abs(
        binned[mixture_index] - compute_log_likelihood(MIXTURES, mixture_index, values, row_mask)
    )
    assert error < 1 + 0.4 * MIXTURES.information[mixture_index]


@given(mixture_indices, st.floats(-2, 2))
def test_labels_follow_their_conditional_distribution(mixture_index, value):
    precision, mean = np.empty((2, 20_000), np.float32)
    draw_labels(
        np.random.default_rng(0),
        MIXTURES,
        mixture_index,
        np.full(20_000, value, "f"),
        precision,
        mean,
    )
    [probabilities] = compute_component_densities(MIXTURES, mixture_index, np.array([value]))
    probabilities /= probabilities.sum()
    for drawn, component_values in (
        (precision, MIXTURES.sd[mixture_index] ** -2),
        (mean, MIXTURES.mean[mixture_index]),
    ):
        expected = probabilities @ component_values
        error = (
            np.sqrt(probabilities @ (component_values - expected) ** 2 / 20_000)
            + np.ptp(component_values) / 20_000
        )
        assert abs(drawn.mean(dtype=float) - expected) < 5 * error + 1e-6
