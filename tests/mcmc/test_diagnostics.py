import numpy as np
import pytest
from arviz_stats.base import array_stats
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter

from slimbayes.mcmc.diagnostics import (
    MAX_RHAT,
    Diagnostics,
    compute_mixing,
    compute_probability_error,
    compute_worst_mixing,
)


@given(
    seed=st.integers(0, 10**6),
    autocorrelation=st.floats(0, 0.9),
    chain_count=st.integers(2, 5),
    draw_count=st.sampled_from([300, 301]),
    transform=st.sampled_from([np.asarray, np.exp, np.round]),
)
def test_rhat_and_bulk_ess_agree_with_arviz(
    seed, autocorrelation, chain_count, draw_count, transform
):
    noise = np.random.default_rng(seed).normal(size=(chain_count, draw_count))
    draws = transform(lfilter([1], [1, -autocorrelation], noise))
    [rhat], [ess] = compute_mixing(draws[..., None])
    assert rhat == pytest.approx(array_stats.rhat(draws, method="rank"))
    assert ess == pytest.approx(array_stats.ess(draws, method="bulk"), rel=0.02)


def test_rhat_detects_unequal_scales_and_shifted_heavy_tails():
    rng = np.random.default_rng(0)
    draws = np.stack([rng.normal(size=(4, 500)), rng.standard_cauchy((4, 500))], axis=-1)
    assert (compute_mixing(draws)[0] < 1.01).all()
    draws[0, :, 0] *= 4
    draws[0, :, 1] += 3
    assert (compute_mixing(draws)[0] > MAX_RHAT).all()


def test_spiked_diagnostics_are_conditional_on_inclusion():
    rng = np.random.default_rng(1)
    slab = 5 + rng.normal(size=(4, 2000, 1))
    is_included = rng.random(slab.shape) < np.array([0.1, 0.3, 0.5, 0.9])[:, None, None]
    rhat, ess = compute_worst_mixing(slab * is_included, spiked=True)
    assert rhat < 1.01
    assert ess == pytest.approx(is_included.sum(), rel=0.1)

    slab[0] += 1.5
    is_included = rng.random(slab.shape) < 0.3
    rhat, _ = compute_worst_mixing(slab * is_included, spiked=True)
    assert rhat == pytest.approx(compute_worst_mixing(slab)[0], abs=0.02)


def test_result_for_one_quantity_does_not_depend_on_the_others():
    rng = np.random.default_rng(2)
    draws = rng.normal(size=(2, 40, 600)) * (rng.random((2, 40, 600)) < 0.8)
    separate = [compute_mixing(draws[..., [index]], spiked=True) for index in range(600)]
    np.testing.assert_allclose(compute_mixing(draws, spiked=True), np.hstack(separate))


def test_constant_absent_and_non_finite_quantities():
    draws = np.full((4, 50, 4), 0.1)
    draws[..., 1], draws[0, 0, 2], draws[0, :, 3] = 0, np.nan, 0.2
    rhat, ess = compute_mixing(draws, spiked=True)
    np.testing.assert_equal([rhat[:3], ess[:3]], [[1, 1, np.nan], [200, 0, np.nan]])
    assert rhat[3] > 100
    assert not Diagnostics(*compute_worst_mixing(draws[..., 2:3])).converged


def test_probability_error_detects_chains_in_different_modes():
    independent = np.random.default_rng(0).random((4, 400, 1)) < 0.5
    assert compute_probability_error(independent) == pytest.approx(0.5 / 40, rel=0.5)
    stuck = np.zeros((4, 400, 1), bool)
    stuck[0] = True
    assert compute_probability_error(stuck) >= 0.25
