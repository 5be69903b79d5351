"""Partial regression must agree with least squares on all columns."""

import numpy as np
import pandas as pd
import pytest

import slimbayes as sb
from slimbayes.dag import estimator
from slimbayes.dag.equation_sampler import EquationSampler
from slimbayes.dag.local_score import drop_weak_parents
from slimbayes.mechanisms.family_posterior import linearize_summary

STRONG, CHILD = 1, 3


def create_table(seed, is_logged):
    rng = np.random.default_rng(seed)
    strong, first, second, other = rng.normal(size=(4, 800))
    first += 0.5 * strong
    child = np.sin(1.5 * strong) + 0.04 * first - 0.04 * second + 0.5 * rng.normal(size=800)
    columns = first, strong, second, np.exp(child) if is_logged else child, other
    return pd.DataFrame(np.column_stack(columns), columns=list("abcde"))


@pytest.mark.parametrize(("seed", "is_logged"), [(0, False), (1, False), (2, True)])
def test_added_parents_match_least_squares_and_their_average_slopes(seed, is_logged, monkeypatch):
    targets, build_target = [], estimator.build_target
    monkeypatch.setattr(
        estimator, "build_target", lambda *a: targets.append(build_target(*a)) or targets[-1]
    )
    sb.DAG(temperature=4, order=list("baced"), random_state=0).fit(create_table(seed, is_logged))
    sampler, local_score = EquationSampler(targets[0]), targets[0].working.local_score
    parents = np.arange(CHILD)
    assert drop_weak_parents(local_score, CHILD, parents).tolist() == [STRONG]

    partial = sampler._get_posterior(local_score, (0, CHILD, tuple(parents.tolist())))
    working, equation = targets[0].working, partial.equation
    features, observed = local_score.features.features, local_score.design.columns[CHILD]
    columns = equation.mechanism.mean_basis.build_columns(features)
    least_squares, residual_square = np.linalg.lstsq(columns.T, observed)[:2]
    sd = np.sqrt(np.diag(np.linalg.inv(columns @ columns.T)) * residual_square / len(observed))
    added = slice(len(columns) - 2, len(columns))
    np.testing.assert_allclose(equation.coefficients[added], least_squares[added], atol=0.008)
    np.testing.assert_allclose(np.linalg.norm(partial.mean_root[0, added], axis=1), sd[added], 0.2)

    regression = sampler._create_regression(local_score, CHILD, parents)
    summary, jacobian = linearize_summary(working.space, regression, equation)
    np.testing.assert_allclose(partial.summary, summary, atol=0.012 if is_logged else 0.004)
    expected_sd = np.linalg.norm(jacobian @ partial.mean_root[0], axis=1)
    np.testing.assert_allclose(np.linalg.norm(partial.summary_root, axis=1), expected_sd, rtol=0.1)
