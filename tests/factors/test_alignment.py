"""Alignment of factors within and between chains, and the diagnostics of each factor."""

import numpy as np
import pytest
from factors.joint_model import draw_state
from hypothesis import given
from hypothesis import strategies as st

from slimbayes.factors.alignment import align_draws, compute_canonical_form, match_factors
from slimbayes.factors.diagnostics import align_chains, compute_diagnostics
from slimbayes.factors.model import FactorChain
from slimbayes.factors.rotations import compute_sparse_rotation, project_to_orthonormal
from slimbayes.factors.running_moments import MonitoredIndices, RunningMoments
from slimbayes.likelihoods.mixture_table import load_mixture_table
from slimbayes.mcmc.intervals import summarize_nonzero_draws

GAUSSIAN = load_mixture_table("gaussian")
seeds, counts = st.integers(0, 10_000), st.integers(1, 6)


def permute_factors(rng, loadings):
    size = loadings.shape[1]
    return loadings[:, rng.permutation(size)] * rng.choice([-1, 1], size)


@given(seeds, counts)
def test_matching_undoes_any_order_and_signs(seed, size):
    rng = np.random.default_rng(seed)
    loadings = rng.normal(size=(12, size))
    other = permute_factors(rng, loadings)
    order, signs = match_factors(loadings, other)
    np.testing.assert_array_equal(other[:, order] * signs, loadings)
    first, second = (
        a[:, compute_canonical_form(a)[0]] * compute_canonical_form(a)[1] for a in (loadings, other)
    )
    np.testing.assert_array_equal(first, second)


def test_named_factors_are_not_permuted():
    order, _ = match_factors(np.eye(4), np.eye(4)[:, [1, 0, 3, 2]], n_named=2)
    assert list(order) == [0, 1, 3, 2]


@given(seeds, counts)
def test_aligned_draws_differ_only_by_their_noise(seed, size):
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=(20, size))
    draws = np.array([permute_factors(rng, rng.normal(truth, 0.05)) for _ in range(12)])
    draws = draws.reshape(2, 6, 20, size)
    orders, signs = align_draws(draws)
    aligned = np.take_along_axis(draws, orders[:, :, None], axis=3) * signs[:, :, None]
    assert aligned.std(axis=(0, 1)).max() < 0.1


@given(seeds, st.integers(2, 6))
def test_a_sparse_rotation_is_found_from_any_start(seed, size):
    rng = np.random.default_rng(seed)
    truth = (rng.random((200, size)) < 0.2) * rng.uniform(0.4, 0.8, (200, size))
    mixed = truth @ project_to_orthonormal(rng.normal(size=(size, size)))
    found = mixed @ compute_sparse_rotation(mixed, [np.eye(size)], error=0.01)
    order, signs = match_factors(truth, found)
    np.testing.assert_allclose(found[:, order] * signs, truth, atol=0.01)


def simulate_chain(rng, loadings, scores, noise_level=1.0, intercept=0.0):
    """Return the moments of noisy draws whose order, signs and scale change at every step."""
    (n_variables, size), n_rows = loadings.shape, scores.shape[1]
    monitored = MonitoredIndices(np.arange(10), np.arange(n_rows), np.arange(n_variables))
    template = draw_state(rng, GAUSSIAN, np.zeros(n_rows, int), n_variables, size)
    moments = RunningMoments(template, 0, monitored, is_dense=False)
    for _ in range(200):
        order, multiplier = rng.permutation(size), rng.choice([-2, -1, 0.5, 1], size)
        state = template._replace(
            loadings=rng.normal(loadings, 0.05).take(order, axis=1) / multiplier,
            scores=rng.normal(scores, 0.1)[order] * multiplier[:, None],
            inclusion_probability=np.ones(loadings.shape, np.float32),
            noise_variance=noise_level * rng.uniform(1, 2, n_variables),
            intercept=rng.normal(intercept, 0.1, (1, n_variables)),
        )
        moments.add(FactorChain(state))
    return moments


def diagnose_chains(other_loadings=lambda loadings: loadings, **other):
    """Diagnose two equal chains and a third with the given differences."""
    rng = np.random.default_rng(0)
    loadings, scores = rng.normal(size=(30, 3)), rng.normal(size=(3, 40))
    chains = [simulate_chain(rng, loadings, scores) for _ in range(2)]
    alignment = align_chains(
        [simulate_chain(rng, other_loadings(loadings), scores, **other), *chains]
    )
    diagnostics, alignment = compute_diagnostics(alignment)
    return alignment, diagnostics, alignment.rhat


def test_label_switching_does_not_affect_convergence():
    alignment, diagnostics, _ = diagnose_chains()
    assert diagnostics.converged
    assert (alignment.stability > 0.999).all()


def test_factor_that_differs_in_one_chain_is_the_only_one_reported():
    alignment, diagnostics, rhat = diagnose_chains(
        lambda a: np.column_stack([a[:, :2], a[::-1, 2]])
    )
    assert len(alignment.moments) == 3
    assert sorted(alignment.stability > 0.99) == [False, True, True]
    np.testing.assert_array_equal(rhat < 1.1, alignment.stability > 0.99)
    assert "1 of the 3 factors" in diagnostics.disagreement


def test_difference_in_an_unmonitored_loading_raises_rhat():
    assert diagnose_chains(lambda a: a + 0.2 * np.eye(30, 3, -25))[1].rhat > 1.2


@pytest.mark.parametrize("difference", [{"noise_level": 1.5}, {"intercept": 0.3}])
def test_difference_in_noise_or_intercepts_prevents_convergence(difference):
    _, diagnostics, rhat = diagnose_chains(**difference)
    assert diagnostics.rhat > 1.1 > rhat.max()


@given(seeds, st.floats(0.5, 0.99))
def test_intervals_are_quantiles_of_the_draws_that_have_the_link(seed, level):
    rng = np.random.default_rng(seed)
    draws = rng.normal(size=(30, 4)) * (rng.random((30, 4)) < [1, 0.5, 0.3, 0])
    for column, *found in zip(draws.T, *summarize_nonzero_draws(draws, level), strict=True):
        present, tails = column[column != 0], [(1 - level) / 2, (1 + level) / 2]
        if len(present):
            np.testing.assert_allclose(
                found, [present.mean(), *np.quantile(present, tails, method="weibull")]
            )
        else:
            assert np.isnan(found).all()
