"""Irregular tables, and how preprocessing handles each."""

import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from slimbayes import DataWarning, simulate
from slimbayes.data import limits
from slimbayes.data.preprocessing import encode_dataset, prepare_dataset
from slimbayes.data.schema import Schema

pytestmark = pytest.mark.filterwarnings("error")
KINDS = pytest.mark.parametrize("kind", ["network", "factors"])


@pytest.fixture
def table():
    values = np.asarray(simulate.dag(5, 200, random_state=0).data)
    return pd.DataFrame(values, columns=["raf", "mek", "erk", "akt", "pka"])


def prepare_values(table, **options):
    return prepare_dataset(table, kind="network", **options)[1].values


def prepare_with_warning(table, match, **options):
    with pytest.warns(DataWarning, match=match):
        return prepare_dataset(table, **{"kind": "network", **options})


@given(power=st.integers(-150, 150), offset=st.floats(-1e4, 1e4), order=st.permutations(range(4)))
def test_unit_offset_and_order_do_not_matter(power, offset, order):
    values = np.random.default_rng(0).laplace(size=(40, 4))
    schema, rows, _ = prepare_dataset((values[:, order] + offset) * 10.0**power, kind="network")
    np.testing.assert_allclose(rows.values, prepare_values(values)[:, order], atol=1e-9)
    np.testing.assert_allclose(schema.scale, values.std(0)[order] * 10.0**power, rtol=1e-9)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "Int64", "object", "string", "category"])
def test_dtype_does_not_matter(dtype):
    counts = pd.DataFrame(np.random.default_rng(0).integers(0, 250, (60, 3)))
    np.testing.assert_array_equal(prepare_values(counts.astype(dtype)), prepare_values(counts))


def test_partial_rows_are_kept(table):
    table.iloc[::3, 1] = np.nan
    table["erk"] = table["erk"].astype("Float64").mask(table.index == 4)
    table["akt"] = table["akt"].astype(object).mask(table.index == 5, "n/a")
    values = prepare_values(table)
    assert np.isnan(values).sum(0).tolist() == [0, 67, 1, 1, 0]
    np.testing.assert_allclose(np.nanstd(values, axis=0), 1)


def test_pair_never_observed_together_is_reported(table):
    table.loc[:99, "raf"] = table.loc[100:, "akt"] = np.nan
    _, _, [finding] = prepare_with_warning(table, "never observed together.*'raf' and 'akt'")
    assert finding.kind == "unseen_pair"
    assert prepare_dataset(table, kind="factors")[2] == []


@KINDS
@pytest.mark.parametrize(("cell", "reason"), [(np.nan, "empty"), (0.1, "constant")])
def test_empty_or_constant_column_is_left_out(table, kind, cell, reason):
    padded = table.copy()
    padded.insert(2, "flat", cell)
    flags = padded > 1
    schema, rows, _ = prepare_with_warning(
        padded, f"'flat' is {reason}", kind=kind, interventions=flags
    )
    assert list(schema.names) == list(table)
    assert list(schema.left_out) == ["flat"]
    np.testing.assert_array_equal(rows.values, prepare_values(table))
    np.testing.assert_array_equal(rows.intervened, table > 1)


def test_column_constant_but_for_rounding_is_left_out(table):
    prepare_with_warning(
        table.assign(one=(table.raf + 10) / 3 * 3 / (table.raf + 10)), "'one' is constant"
    )


def test_too_few_variables_gives_the_reason(table):
    with pytest.raises(ValueError, match=r"at least 2 variables.*'flat' is constant"):
        prepare_values(table[["raf"]].assign(flat=1))


@pytest.mark.parametrize("column", ["raf", "erk"])
@pytest.mark.parametrize("cell", [np.inf, -np.inf, "oops", "<0.1", "1,5"])
def test_invalid_cell_names_its_column_and_row(table, column, cell):
    table[column] = table[column].astype(type(cell) if cell == np.inf else object)
    table.loc[17, column] = cell
    with pytest.raises(ValueError, match=rf"Column '{column}' has .* in row 17"):
        prepare_values(table)


@pytest.mark.parametrize(
    "labels",
    [
        [f"s{k}" for k in range(200)],
        range(200),
        np.random.default_rng(0).permutation(200),
        np.arange(1.0, 201),
        pd.date_range("2020", periods=200),
    ],
    ids=["text", "from 0", "sorted", "from 1", "dates"],
)
def test_first_column_of_labels_is_the_index(table, labels):
    labelled = table.copy()
    labelled.insert(0, "id", labels)
    schema, rows, _ = prepare_with_warning(labelled, "'id' (names|counts) the rows")
    assert list(schema.names) == list(table)
    assert list(rows.index) == list(labels)


def test_ranks_are_variables(table):
    assert prepare_values(table.rank().astype(int)).shape == table.shape


def test_counter_elsewhere_is_not_modeled(table):
    schema, _, _ = prepare_with_warning(table.assign(n=range(200)), "'n' counts the rows.*--ignore")
    assert "n" not in schema.names


def test_counter_that_an_option_names_is_not_the_index(table):
    table.insert(0, "day", range(200))
    _, rows, findings = prepare_dataset(table, kind="factors", times="day")
    assert findings == []
    assert rows.times[:, 0].tolist() == list(range(200))


def test_text_column_points_to_the_options(table):
    with pytest.raises(ValueError, match=r"'batch' is categorical.*--group.*--ignore"):
        prepare_values(table.assign(batch=["a", "b", "c", "d"] * 50))


@pytest.mark.parametrize("form", ["{:.6f}%", "${:.6f}", "{:.6f} kg"])
def test_first_column_of_quantities_is_not_taken_for_labels(table, form):
    with pytest.raises(ValueError, match="'raf' holds text"):
        prepare_values(table.assign(raf=table.raf.abs().map(form.format)))


@KINDS
@pytest.mark.parametrize(
    "copy", [lambda x: x, lambda x: 32 - 1.8 * x, lambda x: x.astype("float32")]
)
@pytest.mark.parametrize("row_count", [4, 200])
def test_duplicate_column_is_named(table, kind, copy, row_count):
    with pytest.raises(ValueError, match="'copied' is a duplicate of 'mek'"):
        prepare_dataset(table.assign(copied=copy(table.mek)).head(row_count), kind=kind)


def test_duplicate_with_other_missing_cells_is_named(table):
    with pytest.raises(ValueError, match="'copied' is a duplicate of 'mek'"):
        prepare_values(table.assign(copied=table.mek.mask(table.index < 20)))


@KINDS
@pytest.mark.parametrize("digits", [15, 2])
def test_total_is_named_with_its_parts(table, kind, digits):
    with pytest.raises(ValueError, match=r"'sum' is .* of 'raf', 'erk' and 'pka' \("):
        prepare_dataset(
            table.assign(sum=table.raf + table.erk + table.pka).round(digits), kind=kind
        )


def test_tight_but_noisy_sum_is_a_variable(table):
    noise = 0.002 * np.random.default_rng(0).normal(size=200)
    assert prepare_values(table.assign(sum=table.raf + table.erk + noise)).shape == (200, 6)


@KINDS
@pytest.mark.parametrize("row_count", [3, 10, 30, 31, 34])
def test_more_variables_than_rows(kind, row_count):
    values = np.random.default_rng(row_count).normal(size=(row_count, 30))
    assert prepare_dataset(values, kind=kind)[1].values.shape == values.shape


def test_rare_genes_may_be_equal_by_chance():
    counts = np.random.default_rng(0).poisson(2.0, (80, 6))
    counts[:, :2] = np.arange(80)[:, None] == 7
    assert prepare_dataset(counts, kind="factors")[1].values.shape == (80, 6)


def test_discrete_and_tied_columns_are_marked(table):
    table["raf"] = table.raf > 0
    table["mek"] = pd.cut(table.mek, 5, labels=False)
    table["erk"] = table.erk.clip(lower=table.erk.quantile(0.4))
    table["akt"] = table.akt.round(2)
    schema, _, _ = prepare_dataset(table, kind="network")
    assert schema.binary.tolist() == [True, False, False, False, False]
    assert schema.is_discrete.tolist() == [True, True, True, False, False]
    assert schema.tie_share[2] == pytest.approx(0.4)


def test_chance_tie_in_a_tiny_table_is_not_discrete(table):
    table.loc[1, "raf"] = table.loc[0, "raf"]
    assert not prepare_dataset(table.head(8), kind="network")[0].is_discrete.any()


def test_logarithms_name_every_invalid_column(table):
    positive = np.exp(table / 3)
    positive.loc[5, ["mek", "pka"]] = 0
    with pytest.raises(ValueError, match=r"'mek' and 'pka' cannot be logged.*row 5.*--log-offset"):
        prepare_values(positive, log=True)
    np.testing.assert_allclose(
        prepare_values(positive, log=1), prepare_values(np.log1p(positive)), atol=1e-12
    )


def test_repeated_name_is_refused(table):
    with pytest.raises(ValueError, match="More than one column is named 'raf'"):
        prepare_values(table.rename(columns={"akt": "raf"}))


def measure_peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_is_one_copy_of_a_long_table(monkeypatch):
    monkeypatch.setattr("slimbayes.data.chunks._CELLS_PER_BLOCK", 100_000)
    values = np.random.default_rng(0).normal(size=(100_000, 20))
    assert measure_peak_bytes(lambda: prepare_values(values)) < 1.8 * values.nbytes


@pytest.mark.parametrize(
    ("shape", "kind", "message"),
    [
        ((10_000, 20_000), "network", "20,000 columns.*2,000 variables.*slimbayes factors"),
        ((100_000, 30_000), "factors", "24.0 GB"),
        ((limits.MAX_ROWS + 1, 2), "factors", "sample of the rows"),
    ],
)
def test_limits_are_checked_before_allocating(shape, kind, message):
    def assert_refused():
        with pytest.raises(ValueError, match=message):
            prepare_dataset(sparse.coo_array(shape), kind=kind)

    assert measure_peak_bytes(assert_refused) < 1e6


def test_a_group_for_every_row_is_refused(table):
    with pytest.raises(ValueError, match="group of its own"):
        prepare_values(table, groups=np.arange(200))


def test_too_many_groups_are_assert_refused():
    values = np.random.default_rng(0).normal(size=(12_000, 2))
    with pytest.raises(ValueError, match="6,000 groups"):
        prepare_values(values, groups=np.arange(12_000) // 2)


@pytest.mark.parametrize(
    ("name", "position", "labels"),
    [
        ("x", 0, 1001 + 3 * np.arange(200)),
        ("x", 0, 5000 + np.random.default_rng(0).permutation(400)[:200]),
        ("x", 0, np.random.default_rng(0).integers(10**7, 10**8, 200)),
        ("PatientID", 3, np.random.default_rng(0).integers(0, 10**8, 200)),
        ("animal_id", 3, np.arange(200) // 4),
    ],
)
def test_numeric_identifier_is_not_modeled_unless_declared(table, name, position, labels):
    table.insert(position, name, labels)
    schema, _, _ = prepare_with_warning(table, f"'{name}' .* not modelled")
    assert list(schema.left_out) == [name]
    assert prepare_values(table, column_types={name: "continuous"}).shape == (200, 6)


def test_unique_integer_measurements_are_modeled(table):
    table = table.head(20).copy()
    table.insert(0, "grams", np.random.default_rng(0).normal(3400, 500, 20).round())
    assert table.grams.is_unique
    assert prepare_values(table).shape == (20, 6)


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("code", [-99, -9, 9999, -999.9])
def test_missing_value_code_equals_missing_cells(table, code, log):
    table = np.exp(table / 5).assign(flat=1, pka=1 + np.arange(200) * 7 % 5)
    table = table[["flat", *table.columns[:-1]]]
    is_missing = np.random.default_rng(0).random(table.shape) < [0, 0.05, 0, 0.01, 0, 0.05]
    coded = table.mask(is_missing, code)
    with pytest.warns(DataWarning):
        (schema, rows, findings), (_, expected, _) = (
            prepare_dataset(each, kind="network", log=log)
            for each in (coded, table.mask(is_missing))
        )
    assert f"{code} in 'raf'" in findings[0].message
    np.testing.assert_array_equal(rows.values, expected.values)
    restored = Schema.from_json(schema.to_json())
    np.testing.assert_array_equal(encode_dataset(restored, coded).values, expected.values)


def test_code_within_the_range_of_a_column_is_a_value(table):
    table["raf"] = np.random.default_rng(0).integers(18, 95, 200)
    table.loc[:4, "raf"] = 99
    assert not np.isnan(prepare_values(table)).any()


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda table: table.corr().round(3), "a correlation matrix"),
        (lambda table: table.corr().where(np.tri(5, dtype=bool)), "a correlation matrix"),
        (lambda table: table.cov().reset_index(), "covariance matrix"),
        (lambda table: table.reset_index().melt("index"), r"long format.*columns='variable'"),
        (
            lambda table: table.assign(s=table.index // 4, t=table.index % 4).melt(["s", "t"]),
            r"long format.*index=\['s', 't'\]",
        ),
    ],
)
def test_table_of_another_layout_is_refused(table, convert, message):
    with pytest.raises(ValueError, match=message):
        prepare_values(convert(table))


def test_annotations_among_counts_are_refused():
    rng = np.random.default_rng(0)
    start = rng.integers(10**5, 10**8, 50)
    genes = pd.DataFrame({"Start": start, "End": start + 900, "Length": rng.integers(1, 900, 50)})
    genes = genes.join(pd.DataFrame(rng.poisson(50, (50, 8))).add_prefix("s"))
    for layout in (genes, genes.T):
        with pytest.raises(ValueError, match=r"'Start', 'End' and 'Length' look like.*--ignore"):
            prepare_dataset(layout, kind="factors")
    assert prepare_values(genes.drop(columns=["Start", "End"])).shape == (50, 9)


def test_zeros_among_intensities_may_mean_not_detected(table):
    intensities = (2 ** (24 + table / 2)).mask(
        np.random.default_rng(0).random(table.shape) < 0.1, 0
    )
    with pytest.raises(ValueError, match=r"not detected.*missing"):
        prepare_values(intensities, log=True)
    prepare_with_warning(intensities, "zeros are far below.*not detected", log=1)


@KINDS
def test_column_with_two_observed_cells_is_left_out(table, kind):
    table.loc[2:, "mek"] = np.nan
    schema, _, _ = prepare_with_warning(table, "'mek' is observed in fewer than", kind=kind)
    assert list(schema.left_out) == ["mek"]


@KINDS
@pytest.mark.parametrize(("kg_decimals", "lb_decimals"), [(15, 2), (1, 1), (0, 0), (15, 0)])
def test_rounded_duplicate_in_another_unit_is_refused(table, kind, kg_decimals, lb_decimals):
    mass = 70 + 10 * table.pop("raf")
    table = table.assign(kg=mass.round(kg_decimals), lb=(2.20462 * mass).round(lb_decimals))
    with pytest.raises(ValueError, match="'lb' is a duplicate of 'kg'"):
        prepare_dataset(table, kind=kind)
    noise = np.random.default_rng(1).normal(0, 1.5, 200)
    assert prepare_values(table.assign(lb=(table.lb + noise).round(lb_decimals))).shape == (200, 6)


def test_dose_response_by_group_is_not_long_format(table):
    design = pd.DataFrame(
        {"line": list("abcd") * 50, "dose": 0.5 * (table.index // 4), "y": table.raf}
    )
    assert prepare_values(design, groups="line").shape == (200, 2)


@pytest.mark.parametrize(
    ("row_count", "observed_count", "is_kept"), [(200, 9, False), (200, 10, True), (12, 6, True)]
)
def test_minimum_of_observed_cells_in_a_network(table, row_count, observed_count, is_kept):
    table.loc[observed_count:, "mek"] = np.nan
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        schema, _, _ = prepare_dataset(table.head(row_count), kind="network")
    assert ("mek" in schema.names) == is_kept
