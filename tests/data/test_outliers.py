"""Outliers are masked; heavy tails are not."""

import warnings

import numpy as np
import pandas as pd
import pytest

from slimbayes import DataWarning, simulate
from slimbayes.data.preprocessing import encode_dataset, prepare_dataset


@pytest.fixture
def table():
    values = np.asarray(simulate.dag(8, 300, random_state=1).data)
    return pd.DataFrame(5 + values / values.std(0), columns=list("abcdefgh"))


def find_masked_cells(table, **per_row):
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        rows = prepare_dataset(table, kind="factors", **per_row)[1]
    return np.argwhere(np.isnan(rows.values)).tolist()


def list_row_cells(row, column_count=8):
    return [[row, column] for column in range(column_count)]


@pytest.mark.parametrize("typo", [lambda x: 100 * x, lambda x: -999, lambda x: 1e30])
def test_typing_error_equals_a_missing_cell(table, typo):
    blank = table.copy()
    blank.loc[17, "c"] = np.nan
    table.loc[17, "c"] = typo(table.loc[17, "c"])
    with pytest.warns(DataWarning, match="'c' in row 17"):
        schema, rows, [finding] = prepare_dataset(table, kind="network")
    assert finding.kind == "wild_values"
    np.testing.assert_array_equal(rows.values, prepare_dataset(blank, kind="network")[1].values)
    assert not np.isnan(encode_dataset(schema, table).values).any()


def test_equal_outliers_do_not_mask_each_other(table):
    table.loc[[3, 50, 90], "b"] = -750
    assert find_masked_cells(table) == [[3, 1], [50, 1], [90, 1]]


def test_row_in_another_unit(table):
    table.loc[4] *= 10
    with pytest.warns(DataWarning, match="all of row 4"):
        prepare_dataset(table, kind="network")
    assert find_masked_cells(table) == list_row_cells(4)


@pytest.fixture
def correlated():
    rng = np.random.default_rng(0)
    return rng.normal(size=(300, 1)) + 0.05 * rng.normal(size=(300, 8))


def test_row_with_outlying_mahalanobis_distance(correlated):
    correlated[9] = [1.5, -1.5] * 4
    assert find_masked_cells(correlated) == list_row_cells(9)


def test_cell_with_outlying_residual(correlated):
    correlated[9, 2] += 2.5
    assert find_masked_cells(correlated) == [[9, 2]]


def test_outlier_row_of_a_wide_table():
    values = np.array(simulate.factors(300, 40, 3, random_state=0).data)
    values[6] *= 12
    assert find_masked_cells(values) == list_row_cells(6, 300)


def test_small_groups_and_interventions_are_exempt(table):
    table.loc[[0, 1], ["a", "b"]] += 500
    assert len(find_masked_cells(table)) >= 4
    assert find_masked_cells(table, groups=table.index < 2) == []
    assert find_masked_cells(table, interventions=pd.DataFrame({"a": table.index < 2})) == []


HEAVY_TAILED = {
    "student": lambda rng, shape: rng.standard_t(3, shape),
    "log-normal": lambda rng, shape: rng.lognormal(0, 1.5, shape),
    "counts": lambda rng, shape: rng.negative_binomial(0.5, 0.3, shape),
    "one heavy cause": lambda rng, shape: rng.standard_t(3, (shape[0], 1)) + rng.random(shape),
}


@pytest.mark.parametrize("distribution", HEAVY_TAILED)
@pytest.mark.parametrize("shape", [(40, 5), (600, 8)])
def test_heavy_tails_are_rarely_masked(distribution, shape):
    rng = np.random.default_rng(0)
    assert (
        sum(bool(find_masked_cells(HEAVY_TAILED[distribution](rng, shape))) for _ in range(100))
        <= 4
    )


def test_raw_flow_cytometry_is_not_masked(shared_data):
    cells = pd.read_csv(shared_data / "sachs" / "data.csv")
    assert find_masked_cells(cells, groups="condition") == []
    for _, rows in cells.groupby("condition"):
        assert find_masked_cells(rows.drop(columns="condition")) == []
