"""The conditional mean and ancestral sampling, against dense linear algebra."""

from dataclasses import replace
from pathlib import Path

import handmade
import numpy as np
import pytest
from dag_fits import fit_dag
from hypothesis import given
from hypothesis import strategies as st

import slimbayes as sb
from slimbayes.posterior import Predictors
from slimbayes.predictive.sampling import draw_rows, solve_structural_equations

SIZE = 6


def build_case(seed):
    """Return a posterior with shuffled edges, shifts and a factor, a draw, and its weights."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(SIZE)
    pairs = rng.permutation(order[np.transpose(np.triu_indices(SIZE, 1))])[:9]
    edges = {tuple(pair): (0.7, rng.normal()) for pair in pairs.tolist()}
    posterior = handmade.network(range(SIZE), edges, hidden=[(0, 3)])
    shift = rng.normal(size=(handmade.CHAINS, handmade.DRAWS, 2, SIZE))
    draws = posterior.draws.assign(shift=(("chain", "draw", "group", "variable"), shift))
    draw, weights = rng.integers(posterior.n_draws), np.zeros((SIZE, SIZE))
    weights[tuple(pairs.T)] = posterior.pooled("weight")[draw]
    predictors = Predictors(
        rng.normal(size=(3, SIZE)), np.array([1, -1, 0]), rng.normal(size=(3, 1))
    )
    return replace(posterior, draws=draws), draw, weights, predictors


def compute_exogenous_mean(posterior, draw, predictors):
    shift = posterior.pooled("shift")[draw]
    return (
        posterior.pooled("intercept")[draw]
        + np.array([shift[1], np.zeros(SIZE), shift[0]])
        + predictors.scores @ posterior.pooled("loading")[draw].T
    )


@given(st.integers(0, 999), st.lists(st.integers(0, SIZE - 1), unique=True))
def test_conditional_mean_sums_all_terms_and_is_nan_only_for_a_missing_parent(seed, variables):
    posterior, draw, weights, predictors = build_case(seed)
    expected = compute_exogenous_mean(posterior, draw, predictors) + predictors.values @ weights
    predictors.values[0, 2] = expected[0, weights[2] != 0] = np.nan
    mean = posterior.compute_conditional_mean(draw, predictors, np.array(variables, int))
    np.testing.assert_allclose(mean, expected[:, variables])


@given(st.integers(0, 999))
def test_ancestral_solution_matches_the_matrix_inverse_under_interventions(seed):
    posterior, draw, weights, predictors = build_case(seed)
    rng = np.random.default_rng(seed)
    noise, is_fixed = rng.normal(size=(3, SIZE)), rng.random(SIZE) < 0.3
    exogenous = compute_exogenous_mean(posterior, draw, predictors)
    exogenous += posterior.pooled("noise_sd")[draw] * noise
    exogenous[:, is_fixed] = predictors.values[:, is_fixed]
    expected = exogenous @ np.linalg.inv(np.eye(SIZE) - weights * ~is_fixed)
    values = solve_structural_equations(posterior, draw, predictors, noise, is_fixed)
    np.testing.assert_allclose(values, expected)


def test_sampling_follows_a_nonlinear_mean_and_a_varying_scale():
    rng = np.random.default_rng(0)
    a = rng.uniform(-2, 2, 2000)
    b = a**2 + 0.3 * np.exp(0.5 * a) * rng.normal(size=2000)
    table = {"a": a, "b": b, "c": 2 * b + rng.normal(size=2000)}
    model = fit_dag(table, structure=[("a", "b"), ("b", "c")])
    for value in (-1.5, 0, 1.5):
        rows = model.sample(2000, do={"a": value})
        assert rows.mean().to_numpy() == pytest.approx([value, value**2, 2 * value**2], abs=0.2)
        assert rows.b.std() == pytest.approx(0.3 * np.exp(0.5 * value), rel=0.15)


def test_saved_gp_fit_without_a_mixture_table_samples_its_implied_variance():
    fit = sb.load(Path(__file__).parents[1] / "fits" / "factors.nc")
    posterior = fit.posterior_
    assert "shape_weight" not in posterior.summary
    variance = (posterior.pooled("loading") ** 2).sum(axis=2) + posterior.pooled("noise_sd") ** 2
    expected = variance.mean(axis=0) + posterior.pooled("intercept").var(axis=0)
    table = fit.sample(10_000, random_state=0) / posterior.schema.scale
    assert table.var().to_numpy() == pytest.approx(expected, rel=0.1)


def test_cyclic_draw_raises():
    posterior = handmade.network(list("ab"), {(0, 1): (1, 0.5), (1, 0): (1, 0.5)})
    with pytest.raises(ValueError, match="has a cycle"):
        draw_rows(np.random.default_rng(0), posterior, 1, {}, None)
