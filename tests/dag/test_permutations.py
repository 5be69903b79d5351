"""The permutation chain against the enumeration of all 36 pairs of permutations of 3."""

from collections import Counter
from itertools import permutations, product

import numpy as np
import pytest
from scipy import stats

from slimbayes.dag.factor_search.permutations import update_ranks

UNCONSTRAINED = np.zeros((3, 3), bool)
STATES = list(product(permutations(range(3)), repeat=2))


@pytest.fixture(scope="module")
def model():
    """Weak data, so that many states carry mass; correlated scores, so that cross terms count."""
    rng = np.random.default_rng(0)
    loadings = rng.normal(0, 0.5, (3, 3)) * [[1, 1, 0], [1, 1, 1], [1, 1, 1]]
    scores = rng.laplace(size=(3, 5)) + 0.7 * rng.normal(size=5)
    sd = np.array([[1.5], [2.0], [2.6]])
    return rng.normal(loadings @ scores, sd), loadings, scores, sd


def compute_log_likelihood(model, state):
    """As the lecture has it: permute, keep the lower triangle, and permute back."""
    x, loadings, scores, sd = model
    rows, columns = (np.eye(3)[np.argsort(ranks)] for ranks in state)
    masked = rows.T @ np.tril(rows @ loadings @ columns.T) @ columns
    return stats.norm.logpdf(x, masked @ scores, sd).sum()


def compute_statistics(model):
    x, loadings, scores, sd = model
    return loadings / sd, scores @ scores.T, (x - loadings @ scores) @ scores.T / sd


def compute_p_value(model, given, precedes=UNCONSTRAINED, visits=6000):
    """The p-value of the visits to each state, thinned to independence, under the exact target."""
    rng, ranks, seen = np.random.default_rng(1), np.tile(np.arange(3), (2, 1)), Counter()
    for _ in range(visits):
        update_ranks(rng, *given, precedes, ranks, 100)
        seen[tuple(map(tuple, ranks.tolist()))] += 1
    allowed = [s for s in STATES if all(s[0][a] < s[0][b] for a, b in np.argwhere(precedes))]
    assert set(seen) <= set(allowed)
    exact = np.exp([compute_log_likelihood(model, state) for state in allowed])
    return stats.chisquare([seen[state] for state in allowed], visits * exact / exact.sum()).pvalue


def test_the_loss_is_the_fall_in_log_likelihood(model):
    x, loadings, scores, sd = model
    whole = stats.norm.logpdf(x, loadings @ scores, sd).sum()
    for state in STATES:
        loss = update_ranks(
            np.random.default_rng(0), *compute_statistics(model), UNCONSTRAINED, np.array(state), 0
        )
        assert loss == pytest.approx(whole - compute_log_likelihood(model, state))


def test_visits_match_the_enumeration(model):
    assert compute_p_value(model, compute_statistics(model)) > 0.001


def test_visits_match_the_enumeration_under_a_constraint(model):
    precedes = UNCONSTRAINED.copy()
    precedes[0, 2] = True
    assert compute_p_value(model, compute_statistics(model), precedes) > 0.001


def test_without_loadings_no_order_is_preferred(model):
    flat = (model[0], np.zeros((3, 3)), *model[2:])
    assert compute_p_value(flat, compute_statistics(flat)) > 0.001


@pytest.mark.parametrize("bug", ["transposed", "uncorrelated scores", "no residual"])
def test_a_planted_bug_is_caught(model, bug):
    loadings, zz, ez = compute_statistics(model)
    wrong = {
        "transposed": (loadings.T.copy(), zz, ez.T.copy()),
        "uncorrelated scores": (loadings, np.diag(np.diag(zz)), ez),
        "no residual": (loadings, zz, 0 * ez),
    }
    assert compute_p_value(model, wrong[bug]) < 1e-6
