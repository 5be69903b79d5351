"""Geweke and moment tests of the Metropolis-Hastings update of a linear family."""

import numpy as np
import pytest
from geweke import PASS, draw_shape, draw_values, geweke

from slimbayes.dag import weight_sampler
from slimbayes.dag.design_matrix import build_design_matrix, recompute_moments
from slimbayes.dag.graph import create_graph
from slimbayes.dag.parameter_updates import REGRESSION_PRIOR, create_weights
from slimbayes.dag.prior import build_edge_prior
from slimbayes.dag.score_cache import create_local_score
from slimbayes.likelihoods.mixture_regression import RegressionPrior
from slimbayes.likelihoods.mixture_table import load_mixture_table

PRIOR = RegressionPrior(noise_shape=4.0, noise_rate=2.5, slab_shape=5.0, slab_rate=1.5)
CHILD, COEFFICIENTS, CHILDREN = 2, [0, 1, 3], np.array([2])


def build_family(row_count):
    """Return a design with two correlated parents and one intervened row, and its graph."""
    first, second, child = np.random.default_rng(0).normal(size=(3, row_count))
    columns = np.array([first + 1, first + second, child, np.ones(row_count)], np.float32)
    intervened = np.zeros((row_count, 3), bool)
    intervened[-1] = True
    design = build_design_matrix(columns, np.zeros(3, np.int64), intervened)
    adjacency = np.zeros((3, 3), bool)
    adjacency[CHILD, :2] = True
    return design, create_graph(build_edge_prior(design, np.full((3, 3), np.nan)), adjacency)


def compute_geweke_z(family, acceptance_rate, row_count_error=0):
    """`acceptance_rate` selects independent or correlated proposals."""
    mixtures, row_count = load_mixture_table(family), 9
    design, graph = build_family(row_count)
    columns, local_score = design.columns, create_local_score(design, mixtures)
    cache = weight_sampler.create_proposal_cache(graph, mixtures)

    def draw_prior(rng):
        weights = create_weights(3, 3)
        weights.sd[CHILD] = sd = rng.gamma(PRIOR.noise_shape, 1 / PRIOR.noise_rate) ** -0.5
        slab = 1 / rng.gamma(PRIOR.slab_shape, 1 / PRIOR.slab_rate, 3)
        weights.coef[CHILD, COEFFICIENTS] = rng.normal(0, sd * np.sqrt(slab))
        weights.mixture_index[CHILD] = draw_shape(rng, mixtures)
        return weights

    def draw_data(rng, weights):
        noise = draw_values(rng, mixtures, weights.mixture_index[CHILD], row_count)
        columns[CHILD] = weights.coef[CHILD] @ columns + weights.sd[CHILD] * noise
        columns[CHILD, -1] = 3

    def run_sweep(rng, weights, _):
        current = recompute_moments(design)
        current = current._replace(row_count=current.row_count + row_count_error)
        score = local_score._replace(design=current, keys=rng.integers(1, 2**63, (2, 3)))
        for _ in range(2):  # the second visit fits several modes
            cache.counts[CHILD] = 1e6 * acceptance_rate, 1e6
            weight_sampler.draw_weights(rng, score, PRIOR, graph, weights, cache, CHILDREN)

    def compute_statistics(weights, _):
        coef, sd, index = weights.coef[CHILD], weights.sd[CHILD], weights.mixture_index[CHILD]
        z = np.tanh((columns[CHILD] - coef @ columns)[:-1] / sd)
        center = mixtures.quantile_center[index]
        log_spread = np.log(mixtures.quantile_spread[index])
        return [
            *np.tanh(coef[COEFFICIENTS]) ** 2, np.log(sd), z.mean(), (z**2).mean(), center,
            center * z.mean(), center * np.tanh(coef[-1]), log_spread, log_spread * np.log(sd),
            np.log(mixtures.information[index]), z @ columns[1, :-1],
        ]  # fmt: skip

    return geweke(draw_prior, draw_data, run_sweep, compute_statistics, rounds=2500)


@pytest.mark.parametrize(
    ("family", "acceptance_rate"), [("adaptive", 0.35), ("adaptive", 0.1), ("student", 0.1)]
)
def test_update_preserves_the_joint_distribution(family, acceptance_rate):
    assert compute_geweke_z(family, acceptance_rate) < PASS


@pytest.mark.parametrize("row_count_error", [-1, 1])
def test_geweke_catches_a_wrong_jacobian(row_count_error):
    assert compute_geweke_z("adaptive", 0.1, row_count_error) > PASS


def draw_parameters(design, graph, mixtures, is_restarted=False, count=400):
    rng, local_score = np.random.default_rng(0), create_local_score(design, mixtures)
    weights, cache = create_weights(3, 3), weight_sampler.create_proposal_cache(graph, mixtures)
    draws = []
    for _ in range(count):
        weights.sd[CHILD] *= not is_restarted
        weight_sampler.draw_weights(
            rng, local_score, REGRESSION_PRIOR, graph, weights, cache, CHILDREN
        )
        draws.append([*weights.coef[CHILD, COEFFICIENTS], weights.sd[CHILD]])
    return np.array(draws[2:])


def simulate_family(row_count, noise):
    design, graph = build_family(row_count)
    values = getattr(np.random.default_rng(1), noise)(size=row_count)
    design.columns[CHILD] = 0.5 * design.columns[0] - 0.3 * design.columns[1] + values
    return design, graph


def assert_same_moments(first, second):
    np.testing.assert_array_less(np.abs(first.mean(0) - second.mean(0)), 0.4 * second.std(0))
    np.testing.assert_allclose(first.std(0), second.std(0), rtol=0.2)


@pytest.mark.parametrize("noise", ["normal", "laplace", "exponential", "uniform"])
def test_first_draw_of_a_family_matches_its_stationary_draws(noise):
    design, graph = simulate_family(300, noise)
    arguments = recompute_moments(design), graph, load_mixture_table("adaptive")
    assert_same_moments(draw_parameters(*arguments, True), draw_parameters(*arguments))


@pytest.mark.parametrize("noise", ["laplace", "exponential"])
def test_uncorrected_draws_match_corrected_ones(noise):
    """The row mask excludes one row, so only the longer table reaches the threshold."""
    design, graph = simulate_family(weight_sampler.MIN_UNCORRECTED_ROWS + 1, noise)
    mixtures = load_mixture_table("adaptive")
    uncorrected = draw_parameters(recompute_moments(design), graph, mixtures)
    design.row_mask[0, 0] = 0
    assert_same_moments(uncorrected, draw_parameters(recompute_moments(design), graph, mixtures))
