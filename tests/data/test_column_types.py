"""Inference, declaration, encoding and decoding of column types."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slimbayes import DataWarning, read_table
from slimbayes.data.preprocessing import encode_dataset, prepare_dataset
from slimbayes.data.schema import Schema
from slimbayes.data.splitting import create_splittable_table

pytestmark = pytest.mark.filterwarnings("error")
N = 400
EXPECTED_TYPES = {
    "height": "continuous",
    "age": "continuous",
    "grams": "continuous",
    "sex": "binary",
    "smoker": "binary",
    "treated": "binary",
    "rating": "ordinal",
    "stage": "ordinal",
    "site": "categorical",
    "visits": "count",
    "level": "censored",
}


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    return pd.DataFrame({
        "height": rng.normal(170, 10, N),
        "age": rng.integers(18, 80, N),
        "grams": rng.normal(3400, 500, N).round(),
        "sex": rng.choice(["male", "female"], N),
        "smoker": rng.random(N) < 0.3,
        "treated": rng.integers(0, 2, N),
        "rating": rng.integers(1, 6, N),
        "stage": pd.Categorical.from_codes(rng.integers(0, 3, N), ["new", "mid", "end"], True),
        "site": rng.choice(["site 10", "site 2", "Bern"], N),
        "visits": rng.negative_binomial(1, 0.25, N),
        "level": rng.lognormal(0, 0.5, N).clip(0.45),
    })  # fmt: skip


def prepare_table(table, **options):
    return prepare_dataset(table, kind="factors", allow_categorical=True, **options)


def get_types(schema):
    return dict(zip(schema.names, schema.column_types, strict=True))


def test_types_are_inferred_and_announced_in_a_note(table):
    schema, rows, [note] = prepare_table(table)
    assert get_types(schema) == EXPECTED_TYPES
    assert (note.kind, note.level) == ("column_types", "note")
    assert all(f"'{name}'" in note.message for name in table.columns[3:])
    assert "numbers in 'rating' are read as ordered" in note.message
    assert list(schema.levels[7]) == ["new", "mid", "end"]
    assert list(schema.levels[8]) == ["Bern", "site 2", "site 10"]
    for index in range(3, 9):
        np.testing.assert_array_equal(np.unique(rows.values[:, index]), schema.level_values[index])
    assert schema.limits[10].tolist() == [rows.values[:, 10].min(), np.inf]
    assert np.isinf(schema.limits[:10]).all()


@pytest.mark.parametrize("log", [False, 1])
def test_decode_inverts_encode_after_json(table, log):
    schema, rows, _ = prepare_table(table, log=log)
    text = schema.to_json()
    assert "Infinity" not in text
    assert "NaN" not in text
    restored = Schema.from_json(text)
    np.testing.assert_array_equal(restored.limits, schema.limits)
    np.testing.assert_array_equal(encode_dataset(restored, table).values, rows.values)
    decoded = restored.decode(rows.values)
    expected = table.astype({"stage": str})
    pd.testing.assert_frame_equal(
        decoded, expected, check_dtype=False, check_exact=False, atol=1e-9
    )
    assert [decoded[name].dtype.kind for name in ("smoker", "treated", "rating")] == list("bii")
    assert decoded.visits.dtype.kind == ("f" if log else "i")
    assert decoded.level.min() == 0.45


def test_labels_and_values_between_levels(table):
    schema, rows, _ = prepare_table(table)
    values = rows.values[:2].copy()
    female, male = (schema.standardize_value("sex", label) for label in ("female", "male"))
    assert [female, male] == schema.level_values[3].tolist()
    values[:, 3] = 0.4 * female + 0.6 * male, np.nan
    values[0, 6] = schema.standardize_value("rating", 2.5)
    decoded = schema.decode(values)
    assert decoded.sex[0] == "male"
    assert pd.isna(decoded.sex[1])
    assert decoded.rating.tolist() == [pytest.approx(2.5), table.rating[1]]
    assert schema.standardize_value("smoker", 1) == schema.standardize_value("smoker", True)
    with pytest.raises(ValueError, match="levels 'female' and 'male', not 'other'"):
        schema.standardize_value("sex", "other")


def test_schema_without_types_is_continuous(table):
    schema = prepare_table(table[["height", "rating"]], log=True, column_types="continuous")[0]
    added = ("column_types", "levels", "limits", "missing_codes", "required_arguments")
    stored = {key: value for key, value in json.loads(schema.to_json()).items() if key not in added}
    restored = Schema.from_json(json.dumps(stored))
    assert restored.to_json() == schema.to_json()
    assert restored.is_logged.all()


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 999),
    labels=st.sampled_from(
        [
            ["no", "yes"],
            ["FALSE", "TRUE"],
            ["control", "case"],
            ["low", "medium", "high"],
            list("abcd"),
        ]
    ),
)
def test_text_codes_and_categoricals_agree(tmp_path_factory, seed, labels):
    rng = np.random.default_rng(seed)
    codes = rng.permutation(np.arange(60) % (len(labels) + 1) - 1)  # -1 is missing
    categorical = pd.Categorical.from_codes(codes, labels)
    table = pd.DataFrame({"x": rng.normal(size=60), "y": np.asarray(categorical)})
    path = tmp_path_factory.mktemp("levels") / "table.csv"
    table.to_csv(path, index=False, na_rep="NA")
    polars = pl.DataFrame(
        {"x": table.x.to_numpy(), "y": [labels[c] if c >= 0 else None for c in codes]}
    )
    schema, expected, _ = prepare_table(table)
    for form in (
        table.assign(y=np.where(codes < 0, np.nan, codes)),
        table.assign(y=categorical.reorder_categories(labels[::-1]).add_categories("unused")),
        polars.cast({"y": pl.Categorical}),
        read_table(path),
    ):
        actual = prepare_table(form, column_types={"y": schema.column_types[1]})[1]
        np.testing.assert_array_equal(actual.values, expected.values)


def test_none_is_a_level_unless_it_is_beside_yes_and_no(table):
    table = table.assign(
        pain=np.resize(["None", "mild", "severe", "NA"], N),
        agrees=np.resize(["Yes", "no", "None"], N),
    )
    schema, rows, _ = prepare_table(table)
    assert [list(levels) for levels in schema.levels[-2:]] == [
        ["None", "mild", "severe"],
        ["no", "Yes"],
    ]
    assert np.isnan(rows.values[:, -2:]).sum(axis=0).tolist() == [N // 4, N // 3]


@pytest.mark.parametrize(
    "given",
    [
        {"rating": "Categorical", "visits": "CONTINUOUS"},
        pd.Series({"rating": "categorical", "visits": "continuous"}),
        pd.DataFrame({"Name": ["rating", "visits"], "Type": ["categorical", "continuous"]}),
    ],
)
def test_declared_types_override_inference(table, given):
    expected = EXPECTED_TYPES | {"rating": "categorical", "visits": "continuous"}
    assert get_types(prepare_table(table, column_types=given)[0]) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("nominal", "column_types must be one of"),
        ({"ratng": "ordinal"}, "Did you mean 'rating'"),
        ({"rating": "binary"}, "'rating' is declared binary, but has 5 levels"),
        ({"height": "count"}, "'height' has type count, but holds"),
        ({"site": "ordinal"}, "order of 'Bern'.* is unknown"),
        ({"sex": "continuous"}, "'sex' holds text"),
        ({"age": "categorical"}, "'age' is categorical with 62 levels.*50.*--group.*--ignore"),
    ],
)
def test_invalid_declarations(table, given, message):
    with pytest.raises(ValueError, match=message):
        prepare_table(table, column_types=given)


def test_categorical_columns_need_allow_categorical(table):
    with pytest.raises(ValueError, match=r"'site' is categorical.*only DAG.*--group"):
        prepare_dataset(table, kind="network")


@pytest.mark.parametrize(
    ("name", "cell", "message"),
    [
        ("site", "Graz", "new level 'Graz'"),
        ("rating", 6, "new level 6"),
        ("visits", -1, "holds -1"),
    ],
)
def test_new_rows_outside_the_support_are_refused(table, name, cell, message):
    schema = prepare_table(table)[0]
    table.loc[7, name] = cell
    with pytest.raises(ValueError, match=f"'{name}' .*{message} in row 7"):
        encode_dataset(schema, table)


def test_log_applies_to_real_and_count_columns_only(table):
    plain, logged = prepare_table(table)[1], prepare_table(table, log=1)[1]
    np.testing.assert_array_equal(logged.values[:, 3:9], plain.values[:, 3:9])
    real = table.iloc[:, [0, 1, 2, 9, 10]]
    assert list(logged.schema.names[logged.schema.is_logged]) == list(real)
    assert "count" not in logged.schema.column_types
    expected = -np.log1p(real).sum(axis=1) - np.log(logged.schema.scale).sum()
    np.testing.assert_allclose(logged.log_jacobian, expected)


@pytest.mark.parametrize("decimals", [15, 2])
def test_censoring_is_detected_at_a_few_percent(decimals):
    values = np.random.default_rng(0).normal(size=(1000, 30)).round(decimals)
    values[:, 0], values[:, 1] = values[:, 0].clip(-1.8), values[:, 1].clip(max=1.8)
    schema = prepare_table(values)[0]
    assert schema.column_types.tolist() == ["censored"] * 2 + ["continuous"] * 28
    limits = schema.limits[:2] * schema.scale[:2, None] + schema.center[:2, None]
    np.testing.assert_allclose(limits, [[-1.8, np.inf], [-np.inf, 1.8]])


def test_wide_integer_table_is_typed_as_a_whole():
    rng = np.random.default_rng(0)
    counts = rng.negative_binomial(2, 2 / (2 + np.geomspace(0.1, 3000, 60)), (100, 60))
    ratings = np.minimum(rng.geometric(0.5, (100, 60)) - 1, 4)
    measurements = rng.normal(120, 15, (100, 60)).round()
    for values, expected in [(counts, "count"), (ratings, "ordinal"), (measurements, "continuous")]:
        schema, _, findings = prepare_table(values)
        assert set(schema.column_types) == {expected}
        assert all(len(finding.message) < 400 for finding in findings)


def test_outlier_masking_spares_discrete_and_count_cells(table):
    table.loc[5, ["height", "age", "grams", "level", "visits"]] *= 1000
    with pytest.warns(DataWarning, match="all of row 5"):
        _, rows, _ = prepare_table(table, column_types={"visits": "count"})
    assert np.argwhere(np.isnan(rows.values)).tolist() == [[5, 0], [5, 1], [5, 2], [5, 10]]


def test_typing_error_in_a_rating_is_not_a_level(table):
    table.loc[5, "rating"] = 444
    with pytest.warns(DataWarning, match="'rating' in row 5"):
        schema, _, _ = prepare_table(table)
    assert schema.levels[6].tolist() == [1, 2, 3, 4, 5]


def test_fold_keeps_the_types_and_levels_of_the_whole_table(table):
    expected = prepare_table(table)[0]
    whole = create_splittable_table(table)
    train_rows = np.flatnonzero((table.site != "Bern") & (table.rating < 3) & (table.level > 0.45))
    schema = prepare_table(whole.select_rows(train_rows)[0])[0]
    assert get_types(schema) == EXPECTED_TYPES
    assert all(map(pd.Index.equals, schema.levels, expected.levels))
    assert schema.limits[10, 0] == schema.standardize_value("level", 0.45)
    decoded = schema.decode(encode_dataset(schema, whole.select_rows(np.arange(N))[0]).values)
    assert decoded[["site", "rating"]].equals(table[["site", "rating"]])
