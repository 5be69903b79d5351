import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slimbayes.data.preprocessing import encode_dataset, prepare_dataset
from slimbayes.data.schema import Schema
from slimbayes.data.splitting import create_splittable_table
from slimbayes.exceptions import DataWarning

SAMPLES = pd.Index([f"s{index}" for index in range(40)])


def create_views():
    rng = np.random.default_rng(0)
    return {
        "rna": pd.DataFrame(rng.normal(size=(40, 3)), SAMPLES, ["a", "b", "c"]),
        "protein": pd.DataFrame(rng.normal(size=(30, 2)), SAMPLES[10:], ["x", "y"]),
    }


def prepare_factor_data(X, **options):
    return prepare_dataset(X, kind="factors", **options)


def decode_rows(rows):
    return rows.schema.decode(rows.values, rows.index)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.permutations(range(30)), st.integers(25, 40))
def test_rows_are_joined_by_label(order, row_count):
    views = create_views()
    views = {"rna": views["rna"][:row_count], "protein": views["protein"].iloc[order]}
    schema, rows, _ = prepare_factor_data(views)
    expected = pd.concat(views, axis=1, names=["view", "name"])
    pd.testing.assert_frame_equal(
        decode_rows(rows), expected.loc[rows.index], check_column_type=False
    )
    assert len(rows.index) == 40
    assert list(schema.views) == ["rna", "protein"]
    assert schema.variable_view.tolist() == [0, 0, 0, 1, 1]


def test_table_without_views_has_one_unnamed_view():
    schema = prepare_factor_data(create_views()["rna"])[0]
    assert schema.views.empty
    assert schema.variable_view.tolist() == [0, 0, 0]


def test_schema_with_views_survives_serialization():
    views = create_views()
    views["rna"]["constant"] = 1.0
    with pytest.warns(DataWarning, match="constant"):
        schema, rows, _ = prepare_factor_data(views)
    loaded = Schema.from_json(schema.to_json())
    assert loaded.views.equals(schema.views)
    assert loaded.get_index("y") == loaded.get_index(("protein", "y")) == 4
    np.testing.assert_array_equal(encode_dataset(loaded, views).values, rows.values)


def test_every_input_form_gives_the_same_dataset():
    views = create_views()
    schema, expected, findings = prepare_factor_data(views)
    assert "'protein' has 30" in findings[0].message
    flat = pd.concat(views.values(), axis=1)
    columns = {view: list(table) for view, table in views.items()}
    with pytest.warns(DataWarning, match="names the rows"):
        from_columns = prepare_factor_data({v: t.reset_index(names="id") for v, t in views.items()})
    for other, rows, _ in (
        prepare_factor_data(flat, views=columns),
        from_columns,
        prepare_factor_data(decode_rows(expected)),
    ):
        assert other.names.equals(schema.names)
        assert list(rows.index) == list(SAMPLES)
        np.testing.assert_allclose(rows.values, expected.values)
    for X in (flat[flat.columns[::-1]], flat.to_numpy(), decode_rows(expected)):
        np.testing.assert_allclose(encode_dataset(schema, X).values, expected.values)
    new_rows = encode_dataset(
        from_columns[0], {v: t.reset_index(names="id") for v, t in views.items()}
    )
    np.testing.assert_allclose(new_rows.values, expected.values)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_mudata_supplies_views_layers_and_annotations():
    mudata, anndata = pytest.importorskip("mudata"), pytest.importorskip("anndata")
    views = create_views()
    data = mudata.MuData({view: anndata.AnnData(table) for view, table in views.items()})
    data["rna"].layers["doubled"] = 2 * data["rna"].X
    data.obs["batch"] = ["p", "q"] * 20
    schema, rows, _ = prepare_factor_data(data, groups="batch", layer="doubled")
    np.testing.assert_allclose(decode_rows(rows)["rna"], 2 * views["rna"])
    np.testing.assert_allclose(decode_rows(rows)["protein"].dropna(), views["protein"])
    assert rows.group.tolist() == [0, 1] * 20
    np.testing.assert_array_equal(encode_dataset(schema, data).values, rows.values)


def test_new_rows_may_lack_a_view_but_not_misspell_one():
    views = create_views()
    schema, rows, _ = prepare_factor_data(views)
    for X in ({"protein": views["protein"]}, views["protein"]):
        values = encode_dataset(schema, X).values
        assert np.isnan(values[:, :3]).all()
        np.testing.assert_allclose(values[:, 3:], rows.values[10:, 3:])
    with pytest.raises(ValueError, match="Did you mean 'protein'"):
        encode_dataset(schema, {"rna": views["rna"], "proteins": views["protein"]})
    with pytest.raises(ValueError, match=r"lack \('rna', 'c'\)"):
        encode_dataset(schema, {"rna": views["rna"][["a", "b"]]})


def test_per_row_argument_may_name_a_column_of_any_view():
    views = create_views()
    views["rna"]["batch"] = ["p", "q"] * 20
    views["protein"]["batch"] = ["p", "q"] * 15
    schema, rows, _ = prepare_factor_data(views, groups="batch")
    assert len(schema.names) == 5
    assert rows.group.tolist() == encode_dataset(schema, views).group.tolist() == [0, 1] * 20
    views["protein"].loc["s12", "batch"] = "q"
    with pytest.raises(ValueError, match="disagree on column 'batch' in row 's12'"):
        prepare_factor_data(views, groups="batch")


def test_count_table_is_inferred_for_each_view():
    rng, views = np.random.default_rng(1), create_views()
    means = np.geomspace(2, 500, 30)
    views["counts"] = pd.DataFrame(rng.negative_binomial(2, 2 / (2 + means), (35, 30)), SAMPLES[5:])
    schema = prepare_factor_data(views)[0]
    assert schema.column_types.tolist() == ["continuous"] * 5 + ["count"] * 30
    declared = {"counts": "continuous", ("counts", 3): "count"}
    assert np.flatnonzero(
        prepare_factor_data(views, column_types=declared)[0].column_types == "count"
    ) == [8]


def test_text_and_boolean_columns_keep_their_levels_when_rows_lack_the_view():
    views = create_views()
    views["protein"] = views["protein"].assign(sex=["f", "m"] * 15, flag=[True, True, False] * 10)
    schema, rows, _ = prepare_factor_data(views)
    assert schema.column_types[-2:].tolist() == ["binary", "binary"]
    assert np.isnan(rows.values[:10, -2:]).all()


def test_views_that_share_no_row_are_reported():
    views = create_views()
    with pytest.raises(ValueError, match=r"share no row.*'s0'.*'S10'"):
        prepare_factor_data(views | {"protein": views["protein"].rename(index=str.upper)})
    views["lipid"] = views["rna"][:10].abs().pow(0.3)
    with pytest.warns(DataWarning, match="'protein' and 'lipid' share no row"):
        prepare_factor_data(views)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda table: table.reset_index(drop=True), "'protein' have no labels"),
        (lambda table: table.to_numpy(), "'protein' have no labels"),
        (lambda table: table.rename(index={"s11": "s10"}), "'s10' twice"),
        (lambda table: table[:0], "'protein' is empty"),
        (lambda table: table["x"], "View 'protein': X must be a table"),
    ],
)
def test_ambiguous_join_is_refused(transform, message):
    views = create_views()
    with pytest.raises(ValueError, match=message):
        prepare_factor_data(views | {"protein": transform(views["protein"])})


def test_unlabeled_views_of_equal_length_are_joined_by_position():
    arrays = {view: table.to_numpy()[:30] for view, table in create_views().items()}
    schema, rows, _ = prepare_factor_data(arrays)
    np.testing.assert_allclose(decode_rows(rows), np.hstack(list(arrays.values())))
    np.testing.assert_array_equal(encode_dataset(schema, arrays).values, rows.values)


def test_invalid_view_specification_is_refused():
    table = create_views()["rna"]
    with pytest.raises(ValueError, match="'b' is in more than one view"):
        prepare_factor_data(table, views={"p": ["a", "b"], "q": ["b", "c"]})
    with pytest.raises(ValueError, match="no column 'z'"):
        prepare_factor_data(table, views={"p": ["a", "z"]})
    with pytest.raises(ValueError, match="Only Factors takes views"):
        prepare_dataset(create_views(), kind="network")


def test_fold_keeps_the_views():
    views = create_views()
    views["rna"]["batch"] = ["p", "q"] * 20
    fold, per_row = create_splittable_table(views, groups="batch").select_rows(np.arange(5, 35))
    schema, rows, _ = prepare_factor_data(fold, **per_row)
    assert list(schema.views) == ["rna", "protein"]
    assert rows.group.tolist() == [0, 1] * 15
