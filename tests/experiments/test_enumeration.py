"""`DAG.fit` with groups, against the exact sum over all graphs and all changes.

The reference follows the formula in docs/experiments.md, and fits each set of changes to the rows.
"""

from functools import cache
from itertools import combinations, product
from math import comb

import numpy as np
import pandas as pd
import pytest
from enumeration import compute_exact_posterior
from scipy import special

import slimbayes as sb
from slimbayes.dag import target
from slimbayes.experiments import change_model, family_changes

pytestmark = pytest.mark.filterwarnings(
    "ignore::slimbayes.exceptions.ModelWarning", "ignore::slimbayes.exceptions.ConvergenceWarning"
)

SIZES = 70, 45, 45
GROUP = np.repeat(np.arange(3), SIZES)
# The probability of each change given that there is one, without and with a change of scale.
SOFT = {"none": (0, 0.15), "mean": (0.35, 0.15), "cut": (0.02, 0.03), "slopes": (0.15, 0.15)}
NAMED = {"none": (0, 0.05), "mean": (0.2, 0.2), "cut": (0.1, 0.3), "slopes": (0.05, 0.1)}
# By the number of groups. With two the sum is exact, and this allows for Monte Carlo error.
TOLERANCE = {2: 0.04, 3: 0.1}


def simulate_chain():
    """Group 1 shifts variable 1, and group 2 weakens the edge from it to variable 2."""
    noise = np.random.default_rng(3).normal(size=(3, len(GROUP)))
    noise = noise.clip(-2.3, 2.3)  # so that no tail factor applies
    second = 0.5 * noise[0] + noise[1] + 0.8 * (GROUP == 1)
    third = np.where(GROUP == 2, 0.1, 0.8) * second + noise[2]
    return np.column_stack([noise[0], second, third])


def list_changes(parents, rate, weights):
    """Yield (prior probability, kind, parents with a slope of their own, whether scaled)."""
    for (kind, by_scale), is_scaled in product(weights.items(), (0, 1)):
        prior = rate * by_scale[is_scaled] if is_scaled or kind != "none" else 1 - rate
        if kind == "slopes" and parents:
            for size in range(1, len(parents) + 1):
                for free in combinations(parents, size):
                    yield prior / (len(parents) * comb(len(parents), size)), kind, free, is_scaled
        else:
            yield prior, "mean" if kind == "slopes" else kind, (), is_scaled


def maximize_likelihood(values, child, parents, changes):
    """Return the log likelihood under one change for each group but the first."""
    shared = np.column_stack([np.ones(len(values)), values[:, parents]])
    own, scale_class = [], np.zeros(len(values), int)
    for group, (_, kind, free, is_scaled) in enumerate(changes, 1):
        is_member = GROUP[: len(values)] == group
        shared[is_member, 1:] *= kind != "cut"
        own += [is_member] * (kind != "none") + [is_member * values[:, p] for p in free]
        scale_class[is_member] = group * is_scaled
    design, sd = np.column_stack([shared, *own]), np.ones(len(values))
    for _ in range(6 if scale_class.any() else 1):
        weighted = design.T / sd**2
        residual = values[:, child] - design @ np.linalg.solve(
            weighted @ design, weighted @ values[:, child]
        )
        sd = np.sqrt(np.bincount(scale_class, residual**2) / np.bincount(scale_class).clip(1))
        sd = sd[scale_class]
    return -np.log(sd).sum()


@cache
def enumerate_exactly(group_count, named_target, temperature):
    """Return the [source, target] edge probabilities and the [group, variable] change ones."""
    values, groups = simulate_chain()[group_count > GROUP], range(1, group_count)
    values = (values - values.mean(axis=0)) / values.std(axis=0)
    costs = [
        0.5 * np.log1p(size * (1 - size / len(values)) / temperature)
        for size in SIZES[1:group_count]
    ]

    def get_prior(group, child, parents):
        if named_target is None or group == 2:
            return 0.2, SOFT
        if child == named_target:
            return 0.9, NAMED
        return (0.5 if named_target in parents else 0.05 / 3), SOFT

    @cache
    def sum_changes(child, parents):
        options = [[*list_changes(parents, *get_prior(g, child, parents))] for g in groups]
        terms, is_changed = [], []
        for changes in product(*options):
            term = maximize_likelihood(values, child, list(parents), changes) / temperature
            for cost, (prior, kind, free, is_scaled) in zip(costs, changes, strict=True):
                term += np.log(prior) - cost * ((kind != "none") + len(free) + is_scaled)
            terms.append(term)
            is_changed.append([kind != "none" or is_scaled for _, kind, _, is_scaled in changes])
        return special.logsumexp(terms), special.softmax(terms) @ np.array(is_changed, float)

    def compute_penalty(row_count, in_degree):
        k, typical_penalty = np.arange(1, in_degree + 1), np.log(1.5 * len(values) ** 0.5)
        return np.sum(0.5 * np.log(row_count) + typical_penalty * (k + 1) / (row_count - k - 1))

    def compute_score(child, parents):
        """The penalty of an edge into a named target does not count the experiment's rows."""
        row_count = len(values) - SIZES[1] * (child == named_target)
        refund = compute_penalty(len(values), len(parents)) - compute_penalty(
            row_count, len(parents)
        )
        return temperature * (sum_changes(child, tuple(parents))[0] + refund)

    graphs, probability = compute_exact_posterior(values.shape, compute_score, temperature)
    changes = [
        [sum_changes(child, tuple(np.flatnonzero(row)))[1] for child, row in enumerate(graph)]
        for graph in graphs
    ]
    return np.tensordot(probability, graphs, 1).T, np.tensordot(probability, changes, 1).T


def compute_largest_error(monkeypatch, group_count, named_target, temperature):
    """The pilot's learned rates are replaced by the defaults, which the reference knows."""
    monkeypatch.setattr(target, "learn_change_prior", lambda working, graph: working)
    model = sb.DAG(
        noise="gaussian", mechanism="linear", temperature=temperature, chains=2, draws=600,
        n_jobs=1, random_state=0,
    )  # fmt: skip
    interventions = None if named_target is None else {1: [named_target]}
    rows = group_count > GROUP
    model.fit(pd.DataFrame(simulate_chain()[rows]), groups=GROUP[rows], interventions=interventions)
    edges, changes = enumerate_exactly(group_count, named_target, temperature)
    assert ((edges > 0.1) & (edges < 0.9)).sum() >= 2, "the data must leave the graph open"
    shifts = model.shifts(min_probability=0).set_index(["group", "target"])["probability"]
    found = (
        shifts.reindex(list(product(range(1, group_count), range(3))), fill_value=0)
        .to_numpy()
        .reshape(-1, 3)
    )
    return max(abs(model.edge_probability_.to_numpy() - edges).max(), abs(found - changes).max())


@pytest.mark.parametrize("case", [(2, None, 1), (2, 1, 1), (2, 1, 4), (3, None, 1), (3, 1, 1)])
def test_fit_matches_the_sum_over_graphs_and_changes(monkeypatch, case):
    assert compute_largest_error(monkeypatch, *case) < TOLERANCE[case[0]]


def test_enumeration_catches_a_prior_that_ignores_the_children_of_a_target(monkeypatch):
    get_roles = change_model.ChangeModel.get_roles
    monkeypatch.setattr(
        change_model.ChangeModel,
        "get_roles",
        lambda model, child, parents: get_roles(model, child, parents[:0]),
    )
    assert compute_largest_error(monkeypatch, 2, 1, 1) > 2 * TOLERANCE[2]


def test_enumeration_catches_changes_that_are_summed_before_tempering(monkeypatch):
    fit = family_changes.GroupRegression.fit
    monkeypatch.setattr(
        family_changes.GroupRegression,
        "fit",
        lambda regression, prior, _, *others: fit(regression, prior, 1.0, *others),
    )
    assert compute_largest_error(monkeypatch, 2, 1, 4) > 2 * TOLERANCE[2]
