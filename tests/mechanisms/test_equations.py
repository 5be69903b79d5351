"""Fitted equations of every column type: normalisation, imputation and predictive densities."""

from functools import cache
from itertools import product

import numpy as np
import pandas as pd
import pytest
from dag_fits import COLUMN_TYPES, discretize, fit_dag, simulate_mixed_table
from geweke import PASS
from scipy import integrate, special, stats

from slimbayes.dag.design_matrix import build_design_matrix
from slimbayes.dag.imputation import impute_by_metropolis
from slimbayes.dag.network_data import NetworkData
from slimbayes.predictive import network_density

pytestmark = pytest.mark.filterwarnings(
    "ignore::slimbayes.ConvergenceWarning", "ignore::slimbayes.exceptions.ModelWarning"
)

MIDDLE_TYPES = ("continuous", "logged", *COLUMN_TYPES)


@cache
def fit_chain(middle_type):
    """Return the posterior of x -> middle -> y, and the equations of one draw."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 600)
    if middle_type == "continuous":
        middle = signal = np.sin(1.5 * x) + 0.4 * np.exp(0.4 * x) * rng.gumbel(size=600)
    elif middle_type == "logged":
        middle = np.exp(signal := x + 0.7 * rng.normal(size=600))
    else:
        middle = discretize(rng, x, middle_type)
        signal = stats.zscore(pd.factorize(middle, sort=True)[0])
    table = {"x": x, "middle": middle, "y": 2 * np.tanh(signal) + 0.6 * rng.laplace(size=600)}
    column_types = {"middle": middle_type.replace("logged", "continuous")}
    structure = [("x", "middle"), ("middle", "y")]
    posterior = fit_dag(table, structure=structure, column_types=column_types, draws=8).posterior_
    is_logged = posterior.space.columns[1].logarithm is not None
    assert is_logged == (middle_type in ("logged", "count"))
    return posterior, [posterior.get_equation(0, variable) for variable in range(3)]


def compute_features(posterior, values):
    return posterior.space.compute_features(values, None, np.arange(3))


@pytest.mark.parametrize("middle_type", MIDDLE_TYPES)
@pytest.mark.parametrize("parent", [-1.2, 0.3, 2.5])
def test_distribution_is_normalised_and_matches_its_draws(middle_type, parent):
    posterior, (_, equation, _) = fit_chain(middle_type)
    schema, column = posterior.schema, equation.column

    def repeat_features(count):
        return compute_features(posterior, np.tile([parent, 0.0, 0.0], (count, 1)))

    grid = np.linspace(-12, 12, 24_001)
    if middle_type == "count":
        values, measure = (np.arange(2000) - schema.center[1]) / schema.scale[1], 1.0
    elif len(column.level_values):
        values, measure = column.level_values, 1.0
    elif middle_type == "censored":
        values = np.append(schema.limits[1, 0], schema.limits[1, 0] + 12.0005 + grid)
        measure = np.append(1.0, np.full(len(grid), 1e-3))
    else:
        values = column.from_working(grid)
        measure = np.gradient(values)
    density = np.exp(equation.compute_log_density(repeat_features(len(values)), values))
    assert np.sum(density * measure) == pytest.approx(1, abs=1e-4)
    draws = np.tanh(equation.draw_values(np.random.default_rng(0), repeat_features(4000)))
    error = draws.mean() - (density * measure) @ np.tanh(values)
    assert abs(error) < PASS * stats.sem(draws) + 1e-3


def test_probabilities_of_all_rows_of_a_discrete_table_sum_to_one():
    table = simulate_mixed_table(400)[["binary", "ordinal", "categorical"]]
    rows = pd.DataFrame(product(*(table[name].unique() for name in table)), columns=table.columns)
    assert np.exp(fit_dag(table).score_samples(rows)).sum() == pytest.approx(1, abs=1e-6)


def compute_imputation_z(middle_type, equation_count=3, row_count=4000):
    """Start from exact draws of the joint distribution, which the update must preserve.

    The rows are independent, so each statistic has a paired z test.
    """
    (posterior, equations), rng = fit_chain(middle_type), np.random.default_rng(1)
    space, values = posterior.space, np.zeros((row_count, 3))
    for variable, equation in enumerate(equations):
        values[:, variable] = equation.draw_values(rng, compute_features(posterior, values))
    working = [column.to_working(v) for column, v in zip(space.columns, values.T, strict=True)]
    columns = np.array([*working, np.ones(row_count)], np.float32)
    design = build_design_matrix(columns, np.zeros(3, np.int64), np.zeros(values.shape, bool))
    variables, rows = np.nonzero(rng.random((3, row_count)) < [[0.5], [0.7], [0.2]])
    starts = np.searchsorted(variables, np.arange(4)).clip(max=np.sum(variables < equation_count))
    data = NetworkData(design, None, space.shifted_groups, starts, rows[: starts[-1]])

    def compute_statistics():
        x, middle, y = np.tanh(columns[:3].astype(float))
        return np.array([x, middle, y, x**2, middle**2, y**2, x * middle, middle * y, x * y])

    before = compute_statistics()
    for _ in range(2):
        impute_by_metropolis(rng, data, space, design, equations[:equation_count])
    change = compute_statistics() - before
    assert (change[:2] != 0).mean(axis=1).min() > 0.02, "the update does not move"
    assert space.columns[1].round_working(columns[1]) == pytest.approx(columns[1], abs=1e-4)
    return np.max(np.abs(change.mean(axis=1)) / (stats.sem(change, axis=1) + 1e-12))


@pytest.mark.parametrize("middle_type", MIDDLE_TYPES)
def test_imputation_preserves_the_joint_distribution(middle_type):
    assert compute_imputation_z(middle_type) < PASS


@pytest.mark.parametrize("middle_type", MIDDLE_TYPES)
def test_invariance_catches_an_imputation_that_ignores_a_child(middle_type):
    assert compute_imputation_z(middle_type, equation_count=2) > PASS


@cache
def fit_fork():
    """Return the fit of a -> b, b -> c and b -> d, some rows without b, and their log densities."""
    a, *noise = np.random.default_rng(0).normal(size=(4, 1500))
    b = np.sin(a) + 0.7 * noise[0]
    table = pd.DataFrame(
        {"a": a, "b": b, "c": b + 0.4 * b**2 + 0.5 * noise[1], "d": b + 0.5 * noise[2] > 0}
    )
    model = fit_dag(table, structure=[("a", "b"), ("b", "c"), ("b", "d")], draws=32)
    rows, grid = table.head(60), np.linspace(-4, 4, 81)
    completed = rows.loc[rows.index.repeat(len(grid))].assign(b=np.tile(grid, len(rows)))
    density = np.exp(model.score_samples(completed)).reshape(len(rows), -1)
    return model, rows.assign(b=np.nan), np.log(integrate.trapezoid(density, grid))


def compute_particle_filter_z():
    """Return the largest z of one row's density, and of the mean ratio over rows."""
    model, rows, expected = fit_fork()
    estimate, error = model.score_samples(rows, return_error=True)
    ratio_error = special.expm1(estimate - expected)
    assert np.median(error) < 0.1
    return max(np.abs(ratio_error / error).max(), abs(ratio_error.mean()) / stats.sem(ratio_error))


def test_particle_filter_matches_quadrature():
    assert compute_particle_filter_z() < PASS


def test_quadrature_catches_a_particle_filter_without_resampling(monkeypatch):
    def keep_particles(rng, weight):
        return np.indices(weight.shape)[1]

    monkeypatch.setattr(network_density, "_resample_systematically", keep_particles)
    assert compute_particle_filter_z() > PASS
