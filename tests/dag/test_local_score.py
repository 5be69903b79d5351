"""The local score against slow estimates of the evidence, and its score equivalence."""

from collections import Counter, defaultdict
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from dag_fits import COLUMN_TYPES, discretize, simulate_mixed_table
from enumeration import create_least_squares_score, enumerate_graphs
from scipy import linalg, special, stats

from slimbayes.dag.continuous_gain import DiscreteChildScorer
from slimbayes.dag.family_scores import FamilyScorer
from slimbayes.dag.feature_design import EQUIVALENT_SAMPLE_SIZE
from slimbayes.dag.local_score import score_family
from slimbayes.dag.target import ModelOptions, build_target
from slimbayes.data.constraints import build_edge_constraints
from slimbayes.data.preprocessing import prepare_dataset
from slimbayes.mcmc.driver import Settings
from slimbayes.mechanisms import evidence
from slimbayes.numerics.ridge import compute_log_occam_factor

ROW_COUNT = 150
# The reference's prior on a block's variance: 0 if it is absent, and otherwise log-uniform.
BLOCK_VARIANCES = np.append(0, np.geomspace(1e-3, 10, 9))
LOG_BLOCK_PRIOR = np.log([1 - evidence.BLOCK_PROBABILITY, *[evidence.BLOCK_PROBABILITY / 9] * 9])
# The prior variance of a linear coefficient, relative to the residual variance.
LINEAR_VARIANCE = 100.0
# The score has a constant Occam factor in place of each integral over a block's variance.
MAX_ERROR_PER_BLOCK = 1.25


def build_local_score(table, noise="adaptive", column_types=None):
    schema, rows, _ = prepare_dataset(
        pd.DataFrame(table), kind="network", column_types=column_types, allow_categorical=True
    )
    prior, options = build_edge_constraints(schema).probability, ModelOptions(noise, True, 1.0)
    return build_target(schema, rows, prior, options, Settings(0, n_jobs=1)).working.local_score


def compute_score(local_score, child, parents=()):
    return score_family(local_score, child, np.array(parents, np.int64))


def create_regression(local_score):
    """Return the regression of the last variable on all others."""
    scorer, child = (
        FamilyScorer(local_score, np.arange(ROW_COUNT)),
        len(local_score.design.kind) - 1,
    )
    return scorer.create_regression(scorer.get_column(child), list(range(child)))


def compute_log_bayes_factor(local_score):
    """Return the last variable's score on all others, less that of its linear Gaussian form."""
    values = local_score.design.columns[:-1].T.astype(float)
    child = values.shape[1] - 1
    linear = create_least_squares_score(values)(child, np.arange(child))
    return compute_score(local_score, child, range(child)) - linear


def integrate_dense_gaussian(target, linear_columns, blocks, residual_variance):
    """Return the log evidence of a Gaussian process, with every variance integrated out."""
    base = np.eye(ROW_COUNT) + LINEAR_VARIANCE * linear_columns.T @ linear_columns
    kernels, terms = [block.T @ block / residual_variance for block in blocks], []
    for indices in product(range(len(BLOCK_VARIANCES)), repeat=len(blocks)):
        variances = BLOCK_VARIANCES[list(indices)]
        factor = np.linalg.cholesky(base + sum(map(np.multiply, variances, kernels)))
        square = np.square(linalg.solve_triangular(factor, target, lower=True)).sum()
        # The noise variance has the Jeffreys prior, and a closed-form integral.
        term = special.gammaln(ROW_COUNT / 2) - ROW_COUNT / 2 * np.log(np.pi * square) - np.log(2)
        terms.append(term - np.log(factor.diagonal()).sum() + LOG_BLOCK_PRIOR[list(indices)].sum())
    return special.logsumexp(terms)


def split_blocks(fit):
    return np.split(fit.columns, fit.mean.ridge.block_start[1:-1])


def average_forms(log_nonlinear, log_linear):
    return np.logaddexp(0, log_nonlinear - log_linear) - np.log(2)


MEAN_FUNCTIONS = {
    "linear": (1, lambda x: x),
    "weak curve": (1, lambda x: x + 0.25 * x**2),
    "U shape": (1, lambda x: x**2),
    "oscillation": (1, lambda x: 2 * np.sin(3 * x)),
    "additive": (2, lambda x, z: np.sin(2 * x) + 0.5 * z**2),
    "interaction": (2, lambda x, z: 1.5 * np.tanh(x) * z),
}


def compute_constant_scale_error(case):
    """Return the error of the score for each block of columns."""
    parent_count, compute_mean = MEAN_FUNCTIONS[case]
    rng = np.random.default_rng(0)
    parents = rng.uniform(-2, 2, (parent_count, ROW_COUNT))
    table = np.column_stack([*parents, compute_mean(*parents) + 0.7 * rng.normal(size=ROW_COUNT)])
    local_score = build_local_score(table, "gaussian")
    regression = create_regression(local_score)
    fit = regression.fit_gaussian_form()
    (linear_columns, *blocks), variance = split_blocks(fit), fit.state.residual.var()
    assert len(blocks) == parent_count + (case == "interaction")
    linear, nonlinear = (
        integrate_dense_gaussian(regression.target, linear_columns, each, variance)
        for each in ([], blocks)
    )
    nonlinear += parent_count * LOG_BLOCK_PRIOR[0]  # no block of the scale is present
    return (compute_log_bayes_factor(local_score) - average_forms(nonlinear, linear)) / len(blocks)


@pytest.mark.parametrize("case", MEAN_FUNCTIONS)
def test_score_matches_the_dense_gaussian_evidence(case):
    assert abs(compute_constant_scale_error(case)) < MAX_ERROR_PER_BLOCK


@pytest.mark.parametrize("case", ["U shape", "additive"])
def test_dense_gaussian_evidence_catches_a_missing_occam_factor(monkeypatch, case):
    fit_gaussian_ridge = evidence.fit_gaussian_ridge

    def fit_with_bug(ridge, *arguments):
        score, variance = fit_gaussian_ridge(ridge, *arguments)
        return score - compute_log_occam_factor(ridge), variance

    monkeypatch.setattr(evidence, "fit_gaussian_ridge", fit_with_bug)
    assert compute_constant_scale_error(case) > 2 * MAX_ERROR_PER_BLOCK


def estimate_varying_scale_evidence(rng, regression, fit, draw_count=3000):
    """Return the log evidence and its standard error, by importance sampling of the log scale.

    Given the scale, the coefficients of the mean are integrated out in closed form.
    """
    ridge, target, columns = fit.log_scale.ridge, regression.target, fit.columns
    proposal = stats.multivariate_t(ridge.mean, 1.3 * ridge.root @ ridge.root.T, 5, seed=rng)
    draws = proposal.rvs(draw_count)
    log_scale = draws @ fit.log_scale.basis.build_columns(regression.features)
    log_prior = stats.norm.logpdf(draws[:, 1:, None], 0, BLOCK_VARIANCES[1:] ** 0.5).sum(axis=1)
    log_weight = special.logsumexp(log_prior + LOG_BLOCK_PRIOR[1:], axis=1) - proposal.logpdf(draws)
    precision, terms = np.exp(-2 * log_scale), []
    gram, moment = (columns * precision[:, None]) @ columns.T, (precision * target) @ columns.T
    for variance, log_probability in zip(BLOCK_VARIANCES, LOG_BLOCK_PRIOR, strict=True):
        sd = np.full(len(columns), variance**0.5)
        sd[:2] = (LINEAR_VARIANCE * fit.state.residual.var()) ** 0.5
        factor = np.linalg.cholesky(np.eye(len(sd)) + sd[:, None] * gram * sd)
        explained = np.square(np.linalg.solve(factor, (sd * moment)[..., None])).sum(axis=(1, 2))
        log_determinant = np.log(factor.diagonal(axis1=1, axis2=2)).sum(axis=1)
        terms.append(log_probability + 0.5 * explained - log_determinant)
    log_weight += special.logsumexp(terms, axis=0) - 0.5 * precision @ target**2
    log_weight -= log_scale.sum(axis=1) + ROW_COUNT / 2 * np.log(2 * np.pi)
    weight = np.exp(log_weight - log_weight.max())
    return log_weight.max() + np.log(weight.mean()), stats.sem(weight) / weight.mean()


def compute_varying_scale_error(curvature, scale_slope):
    """Return the error of the score beyond three standard errors, for each of its two blocks."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, ROW_COUNT)
    y = x + curvature * x**2 + 0.5 * np.exp(scale_slope * x) * rng.normal(size=ROW_COUNT)
    local_score = build_local_score({"x": x, "y": y}, "gaussian")
    regression = create_regression(local_score)
    fit = regression.fit_adaptive().best
    (linear_columns, *blocks), variance = split_blocks(fit), fit.state.residual.var()
    linear, constant = (
        integrate_dense_gaussian(regression.target, linear_columns, each, variance)
        for each in ([], blocks)
    )
    varying, standard_error = estimate_varying_scale_evidence(rng, regression, fit)
    assert standard_error < 0.15
    expected = average_forms(np.logaddexp(varying, constant + LOG_BLOCK_PRIOR[0]), linear)
    return (abs(compute_log_bayes_factor(local_score) - expected) - 3 * standard_error) / 2


@pytest.mark.parametrize(("curvature", "scale_slope"), [(0, 0.3), (0, 0.7), (0.7, 0.5)])
def test_score_matches_importance_sampling_of_a_varying_scale(curvature, scale_slope):
    assert compute_varying_scale_error(curvature, scale_slope) < MAX_ERROR_PER_BLOCK


def test_importance_sampling_catches_a_missing_occam_factor_of_the_scale(monkeypatch):
    fit_reweighted = evidence.fit_reweighted

    def fit_with_bug(columns, scale_columns, target, ridge, scale_ridge, *arguments):
        score = fit_reweighted(columns, scale_columns, target, ridge, scale_ridge, *arguments)
        return score - compute_log_occam_factor(scale_ridge)

    monkeypatch.setattr(evidence, "fit_reweighted", fit_with_bug)
    assert compute_varying_scale_error(0, 0.7) > 2 * MAX_ERROR_PER_BLOCK


def compute_sequential_log_probability(table, child, parents):
    """Return the product over rows of the Dirichlet-multinomial predictive probability."""
    level_counts = table.nunique().to_numpy()
    row_prior = EQUIVALENT_SAMPLE_SIZE / level_counts[list(parents)].prod()
    cell_counts, row_counts, total = Counter(), Counter(), 0.0
    for row in table.to_numpy():
        configuration, level = tuple(row[list(parents)]), row[child]
        numerator = cell_counts[configuration, level] + row_prior / level_counts[child]
        total += np.log(numerator / (row_counts[configuration] + row_prior))
        cell_counts[configuration, level] += 1
        row_counts[configuration] += 1
    return total


def compute_max_bdeu_error(extra_levels):
    """Three parents have more configurations than there are rows."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers([2, 3, 4, 5], size=(50, 4)))
    table[3] = np.where(rng.random(50) < 0.5, table[1], table[3])
    column_types = dict(enumerate(["binary", *["categorical"] * 3]))
    local_score, errors = build_local_score(table, column_types=column_types), []
    local_score.features.level_count[0] += extra_levels
    local_score.scores[:] = 0
    for child, size in product(range(4), range(4)):
        for parents in combinations(sorted({*range(4)} - {child}), size):
            # The score cancels the half log of the row count in each edge's penalty.
            score = compute_score(local_score, child, parents) - 0.5 * size * np.log(50)
            errors.append(score - compute_sequential_log_probability(table, child, parents))
    return np.abs(errors).max()


def test_bdeu_score_is_the_sequential_predictive_probability():
    assert compute_max_bdeu_error(0) < 1e-3


def test_sequential_probability_catches_a_wrong_number_of_levels():
    assert compute_max_bdeu_error(1) > 1


def compute_max_equivalent_difference(table, column_types=None):
    """Return the largest difference between the scores of two Markov-equivalent graphs."""
    local_score, classes = build_local_score(table, column_types=column_types), defaultdict(list)
    for graph in enumerate_graphs(table.shape[1]):
        skeleton = graph | graph.T
        colliders = graph[:, :, None] & graph[:, None] & np.triu(~skeleton, 1)
        score = sum(compute_score(local_score, j, row.nonzero()[0]) for j, row in enumerate(graph))
        classes[skeleton.tobytes(), colliders.tobytes()].append(score)
    assert len(classes) == {2: 2, 4: 185}[table.shape[1]]
    return max(map(np.ptp, classes.values()))


@pytest.mark.parametrize("column_type", COLUMN_TYPES)
@pytest.mark.parametrize(("noise", "slope"), [("normal", 0.3), ("normal", 2), ("laplace", 1)])
def test_lone_edge_with_a_discrete_end_scores_the_same_in_both_directions(
    column_type, noise, slope
):
    rng = np.random.default_rng(0)
    x = getattr(rng, noise)(size=400)
    table = pd.DataFrame({"x": x, "y": discretize(rng, slope * x, column_type)})
    assert compute_max_equivalent_difference(table, {"y": column_type}) < 0.2


@pytest.mark.parametrize("fourth_type", ["count", "censored"])
def test_markov_equivalent_discrete_graphs_score_the_same(fourth_type):
    table = simulate_mixed_table(300)[["binary", "categorical", "ordinal", fourth_type]]
    assert compute_max_equivalent_difference(table) < 1e-3


def test_score_equivalence_catches_a_linear_probability_model(monkeypatch):
    def compute_gaussian_gain(self, parents):
        scorer, child = self.scorer, self.child
        correlation = np.corrcoef(scorer.get_column(child), scorer.get_column(parents[0]))[0, 1]
        return -0.5 * len(scorer.rows) * np.log1p(-(correlation**2))

    monkeypatch.setattr(DiscreteChildScorer, "compute_continuous_gain", compute_gaussian_gain)
    rng = np.random.default_rng(0)
    y = rng.random(400) < 0.5
    table = pd.DataFrame({"x": y + rng.exponential(size=400), "y": y})
    assert compute_max_equivalent_difference(table) > 5
