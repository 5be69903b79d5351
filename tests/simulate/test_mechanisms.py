"""Non-linear problems have the stated form, edges and average slopes."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slimbayes import simulate
from slimbayes.simulate.mechanisms import draw_mechanism

NONLINEAR = ["additive", "interaction", "heteroscedastic"]


def draw_pair(mechanism, seed, n_rows=10_000, **options):
    """Return the problem of one edge with Gaussian noise, and the names of its ends."""
    problem = simulate.dag(
        2, n_rows, mechanism=mechanism, noise="gaussian", random_state=seed, **options
    )
    [(source, target, _)] = problem.edges.to_numpy()
    return problem, source, target


def group_by_cause(problem, source, target):
    return problem.data[target].groupby(pd.qcut(problem.data[source], 50), observed=True)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.sampled_from(NONLINEAR), st.sampled_from(["random", "hubs", "dense"]), st.integers(0, 999)
)
def test_graph_is_that_of_the_linear_problem_with_the_same_seed(mechanism, graph, seed):
    options = {"graph": graph, "n_hidden": 1, "n_experiments": 2, "random_state": seed}
    linear, problem = (simulate.dag(7, 60, mechanism=m, **options) for m in ("linear", mechanism))
    assert problem.edges[["source", "target"]].equals(linear.edges[["source", "target"]])
    assert problem.wrong_edges(linear.weights != 0) == 0
    assert np.allclose(problem.data.std(ddof=0), 1)


@pytest.mark.parametrize("kind", NONLINEAR)
def test_average_slopes_equal_least_squares_for_gaussian_parents(kind):
    """Stein's lemma: E[df/dx] = Cov(f, x) / Var(x) for independent Gaussian x."""
    rng = np.random.default_rng(0)
    parents = rng.normal(1.0, [1.0, 2.0, 0.5], (40_000, 3))
    mechanism = draw_mechanism(rng, kind, parents, np.array([0.3, -1.0, 0.6]))
    least_squares = np.linalg.lstsq(parents - parents.mean(axis=0), mechanism.mean)[0]
    error = (mechanism.slopes.mean(axis=0) - least_squares) * parents.std(axis=0)
    assert np.abs(error).max() < 0.06


def test_weights_are_average_slopes_in_standardized_units_and_include_u_shapes():
    u_shape_count = 0
    for seed in range(20):
        problem, source, target = draw_pair("additive", seed)
        weight = problem.weights.loc[source, target]
        assert weight == pytest.approx(problem.data.corr().iloc[0, 1], abs=0.04)
        assert group_by_cause(problem, source, target).mean().var() > 0.15
        square_correlation = problem.data[target].corr(problem.data[source] ** 2)
        u_shape_count += abs(weight) < 0.05 and abs(square_correlation) > 0.4
    assert 2 <= u_shape_count <= 10


@pytest.mark.parametrize("kind", NONLINEAR)
def test_only_interaction_has_a_non_additive_mean(kind):
    grid = np.stack(np.meshgrid(*[np.linspace(-2, 2, 20)] * 2), axis=-1).reshape(-1, 2)
    mean = draw_mechanism(np.random.default_rng(0), kind, grid, np.ones(2)).mean.reshape(20, 20)
    interaction = mean - mean.mean(axis=0) - mean.mean(axis=1, keepdims=True) + mean.mean()
    assert interaction.std() == pytest.approx(1.5 * (kind == "interaction"), abs=1e-9)


@pytest.mark.parametrize("mechanism", NONLINEAR)
def test_only_heteroscedastic_has_a_varying_noise_sd(mechanism):
    noise_sd = group_by_cause(*draw_pair(mechanism, 0, 50_000)).std().iloc[1:-1]
    assert (noise_sd.max() / noise_sd.min() > 1.5) == (mechanism == "heteroscedastic")


def test_intervened_cells_do_not_depend_on_their_parents():
    problem, source, target = draw_pair("heteroscedastic", 0, n_experiments=2)
    linear, _, _ = draw_pair("linear", 0, n_experiments=2)
    is_set = problem.interventions[target]
    assert problem.data[target][is_set].corr(linear.data[target][is_set]) == pytest.approx(1)
    assert problem.data[source].equals(linear.data[source])
