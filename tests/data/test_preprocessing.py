"""Table types, per-row arguments, and new rows."""

import datetime
import json
import zoneinfo

import anndata
import numpy as np
import pandas as pd
import polars as pl
import pytest
from dateutil import tz
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

from slimbayes import DataWarning
from slimbayes.data.label_serialization import deserialize_labels, serialize_labels
from slimbayes.data.preprocessing import encode_dataset, prepare_dataset
from slimbayes.data.schema import Schema
from slimbayes.data.splitting import create_splittable_table

pytestmark = pytest.mark.filterwarnings("error")
N = 24
GROUPS = np.repeat(["none", "u0126", "pma"], N // 3)
CODES = np.repeat([0, 1, 2], N // 3)
INTERVENED = np.column_stack([CODES == 2, CODES == 1, CODES == 2])
TARGETS = {"u0126": "mek", "pma": ["raf", "erk"]}


def round_trip_labels(index):
    return deserialize_labels(json.loads(json.dumps(serialize_labels(index), allow_nan=False)))


@pytest.fixture
def table():
    values = np.random.default_rng(0).lognormal(0, 0.4, size=(N, 3))
    return pd.DataFrame(values, [f"s{k}" for k in range(N)], ["raf", "mek", "erk"])


def prepare_table(table, **options):
    return prepare_dataset(table, kind="network", **options)[:2]


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        np.asfortranarray,
        sparse.csr_array,
        sparse.dok_array,
        anndata.AnnData,
        np.ma.masked_array,
        lambda table: table.to_numpy().tolist(),
        lambda table: table.to_dict("list"),
        lambda table: table.to_records(index=False),
    ],
)
def test_table_types_agree(table, convert):
    before = table.copy()
    values = prepare_table(convert(table))[1].values
    np.testing.assert_array_equal(values, prepare_table(table)[1].values)
    assert values.flags.c_contiguous
    assert values.flags.writeable
    pd.testing.assert_frame_equal(table, before)


def test_anndata_layers_and_obs(table):
    data = anndata.AnnData(
        table * 0, obs=pd.DataFrame({"raf": pd.Categorical(GROUPS)}, table.index)
    )
    data.layers["counts"] = sparse.csr_matrix(table)
    schema, rows = prepare_table(data, layer="counts", groups="raf")
    np.testing.assert_array_equal(rows.values, prepare_table(table)[1].values)
    assert rows.index.equals(table.index)
    again = encode_dataset(schema, data[8:10])
    np.testing.assert_array_equal(again.values, rows.values[8:10])
    assert again.group.tolist() == [1, 1]
    with pytest.raises(ValueError, match="Did you mean 'counts'"):
        prepare_table(data, layer="count")


@pytest.mark.parametrize("form", [list, np.array, pd.Series, pd.Categorical, pd.Index, pl.Series])
def test_groups_as_values(table, form):
    schema, rows = prepare_table(table, groups=form(GROUPS.tolist()))
    assert list(schema.groups) == ["none", "u0126", "pma"]
    np.testing.assert_array_equal(rows.group, CODES)


def test_groups_as_a_column_or_a_level_of_the_index(table):
    table["condition"] = GROUPS
    for form in (table, table.set_index("condition", append=True), pl.from_pandas(table)):
        np.testing.assert_array_equal(prepare_table(form, groups="condition")[1].group, CODES)
    with pytest.raises(ValueError, match="Did you mean 'condition'"):
        prepare_table(table, groups="Conditon")


@given(order=st.permutations(range(N)), n_rows=st.integers(6, N))
def test_labelled_values_follow_their_rows(order, n_rows):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(N, 2)), np.arange(N) + 100)
    groups, rows = pd.Series(GROUPS, table.index), order[:n_rows]
    schema, prepared = prepare_table(table.iloc[rows], groups=groups)
    assert list(schema.groups[prepared.group]) == list(GROUPS[rows])


def test_ambiguous_row_alignment_is_refused(table):
    table, groups = table.reset_index(drop=True), pd.Series(GROUPS)
    shuffled = table.sample(frac=1, random_state=0)
    for rows, labels in [(shuffled, groups), (table, groups[shuffled.index])]:
        with pytest.raises(ValueError, match=r"in another order.*\.loc.*to_numpy"):
            prepare_table(rows, groups=labels)
    with pytest.raises(ValueError, match="24 values, but the table has 12 rows"):
        prepare_table(table[::2].reset_index(drop=True), groups=groups)


def test_values_under_other_labels_are_refused(table):
    with pytest.raises(ValueError, match=r"row labels of groups .* differ \(see row 's0'"):
        prepare_table(table, groups=pd.Series(GROUPS, table.index.str.upper()))


def test_missing_group_names_its_row(table):
    with pytest.raises(ValueError, match="group of row 's3' is missing in column 'c'"):
        prepare_table(table.assign(c=np.where(np.arange(N) == 3, None, GROUPS)), groups="c")


@pytest.mark.parametrize(
    "interventions",
    [
        TARGETS,
        INTERVENED,
        INTERVENED.astype(int).tolist(),
        pd.DataFrame(INTERVENED, columns=["raf", "mek", "erk"])[["erk", "raf", "mek"]],
        np.array([None, "mek", "raf; erk"])[CODES],
        [[[], ["mek"], ["raf", "erk"]][code] for code in CODES],
    ],
    ids=["by group", "mask", "numbers", "named mask", "names", "lists of names"],
)
def test_forms_of_interventions_agree(table, interventions):
    rows = prepare_table(table, groups=GROUPS, interventions=interventions)[1]
    np.testing.assert_array_equal(rows.intervened, INTERVENED)


def test_interventions_as_a_column(table):
    table["target"] = np.array(["", "mek", "raf,erk"])[CODES]
    schema, rows = prepare_table(table, interventions="target")
    np.testing.assert_array_equal(rows.intervened, INTERVENED)
    np.testing.assert_array_equal(encode_dataset(schema, table[::-1]).intervened, INTERVENED[::-1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": GROUPS, "interventions": {"pma": ["mekk"]}}, "'mekk'.*Did you mean 'mek'"),
        ({"groups": GROUPS, "interventions": {"U0126": "mek"}}, "no group 'U0126'.*'u0126'"),
        ({"interventions": TARGETS}, "need the group of each row"),
        ({"interventions": ["mek"]}, "must hold the name of each row's target"),
        ({"interventions": INTERVENED[:, :2]}, "2 columns, but there are 3"),
        ({"interventions": INTERVENED * 0.5}, "only True and False.*row 's8'"),
    ],
)
def test_bad_interventions(table, options, message):
    with pytest.raises(ValueError, match=message):
        prepare_table(table, **options)


def test_new_rows_reuse_the_training_design(table):
    table = table.assign(c=GROUPS, t=np.arange(N) % 4, who=CODES // 2, run="x")
    options = {"groups": "c", "times": "t", "series": ["run", "who"], "interventions": TARGETS}
    with pytest.raises(ValueError, match="no group 'pma'"):
        prepare_table(table[:16], **options)
    schema, _ = prepare_table(table[:16], **options | {"interventions": TARGETS | {"none": []}})
    rows = encode_dataset(
        Schema.from_json(schema.to_json()), table.iloc[:, ::-1].assign(extra="text")
    )
    assert rows.group.tolist() == [0] * 8 + [1] * 8 + [-1] * 8
    assert rows.series.tolist() == [0] * 16 + [1] * 8
    np.testing.assert_array_equal(rows.intervened, INTERVENED)
    np.testing.assert_array_equal(rows.times[:, 0], table.t)
    np.testing.assert_allclose(schema.decode(rows.values), table[["raf", "mek", "erk"]])


def test_new_rows_by_position_or_with_a_column_missing(table):
    schema, rows = prepare_table(table)
    np.testing.assert_array_equal(
        encode_dataset(schema, table.to_numpy()[:1]).values, rows.values[:1]
    )
    with pytest.raises(ValueError, match="lack 'mek'"):
        encode_dataset(schema, table.drop(columns="mek"))
    with pytest.raises(ValueError, match="2 features"):
        encode_dataset(schema, table.to_numpy()[:, :2])


def test_jacobian_gives_the_density_in_the_data_units(table):
    table.iloc[0, 0] = np.nan
    schema, rows = prepare_table(table, log=0.5, interventions=INTERVENED)
    actual = np.where(INTERVENED, 0, np.nan_to_num(stats.norm.logpdf(rows.values))).sum(1)
    exact = stats.lognorm.logpdf(table, schema.scale, -0.5, np.exp(schema.center))
    np.testing.assert_allclose(
        actual + rows.log_jacobian, np.nansum(np.where(INTERVENED, 0, exact), 1)
    )
    np.testing.assert_allclose(schema.decode(rows.values), table)
    assert schema.standardize_value("mek", table.mek.iloc[3]) == pytest.approx(rows.values[3, 1])


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2024-03-25", periods=N, freq="36h"),
        pd.date_range("2024-03-25", periods=N, freq="36h", tz="Europe/Berlin"),
        pd.to_timedelta(np.arange(N) * 1.5, unit="D"),
        np.arange(N) * 1.5,
    ],
    ids=["dates", "zoned", "durations", "numbers"],
)
def test_times_round_trip(table, times):
    schema, rows = prepare_table(table, times=times)
    axis = Schema.from_json(schema.to_json()).time_axis
    np.testing.assert_allclose(np.diff(rows.times[:, 0]), 1.5)
    assert list(axis.decode(rows.times)["time"]) == list(times)
    np.testing.assert_array_equal(axis.encode(times[2]), rows.times[2:3])


def test_dates_as_text_are_read_unless_ambiguous(table):
    dates = pd.date_range("2024-01-01", periods=N)
    for form in ("%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y %H:%M", "%d %b %Y"):
        schema, rows = prepare_table(table, times=dates.strftime(form))
        np.testing.assert_array_equal(rows.times, prepare_table(table, times=dates)[1].times)
    with pytest.raises(ValueError, match=r"'02/01/2024'.*two dates.*year first"):
        prepare_table(table[:12], times=dates[:12].strftime("%d/%m/%Y"))
    with pytest.raises(ValueError, match="row 's5' is '2h'"):
        prepare_table(table, times=np.where(np.arange(N) == 5, "2h", "1"))
    with pytest.raises(ValueError, match="dates, but these are numbers"):
        schema.time_axis.encode([1, 2])


def test_two_dimensional_times_are_matched_by_name(table):
    table = table.assign(x=np.arange(N) % 4, y=np.arange(N) // 4)
    schema, rows = prepare_table(table, times=["x", "y"])
    np.testing.assert_array_equal(schema.time_axis.encode(table[["y", "x"]]), rows.times)
    assert schema.time_axis.encode((1, 2)).tolist() == [[1, 2]]


PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(st.lists(PLAIN | st.dates() | st.tuples(PLAIN, PLAIN)))
def test_labels_keep_their_types(labels):
    restored = round_trip_labels(pd.Index(labels, object, tupleize_cols=False))
    assert [(each, type(each)) for each in restored] == [(each, type(each)) for each in labels]


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(1, 9, name="row"),
        pd.Index(["<b>", "=A1", "IL-1β", "1"]),
        pd.Index([0.5, np.nan]),
        pd.DatetimeIndex(["2024-01-01", "2024-03-05"], tz="Asia/Tokyo"),
        pd.to_timedelta([1, 2], unit="h"),
        pd.MultiIndex.from_product([["a"], [1, 2]], names=["run", None]),
    ],
)
def test_indexes_survive_json(index):
    pd.testing.assert_index_equal(round_trip_labels(index), index)


def test_position_of_a_left_out_column_gives_the_reason(table):
    with pytest.warns(DataWarning):
        schema, _ = prepare_table(table.assign(flat=1))
    assert schema.get_index("erk") == 2
    with pytest.raises(ValueError, match="'flat' is not in the model"):
        schema.get_index("flat")


def test_a_fold_needs_neither_its_counter_nor_every_group(table):
    table.insert(0, "n", range(N))
    whole = create_splittable_table(
        table.assign(c=GROUPS), groups="c", interventions=TARGETS, times=None
    )
    train, train_rows = whole.select_rows(np.arange(0, 16, 2))
    test, test_rows = whole.select_rows(np.arange(16, N))
    schema, _ = prepare_table(train, **train_rows)
    assert list(schema.names) == ["raf", "mek", "erk"]
    np.testing.assert_array_equal(
        encode_dataset(schema, test, **test_rows).intervened, INTERVENED[16:]
    )


@pytest.mark.parametrize(
    ("option", "values"),
    [("groups", GROUPS), ("interventions", INTERVENED), ("times", np.arange(N)), ("series", CODES)],
)
def test_new_rows_need_the_training_arguments(table, option, values):
    schema = Schema.from_json(prepare_table(table, **{option: values})[0].to_json())
    with pytest.raises(ValueError, match=f"fitted with {option}, and these rows have none"):
        encode_dataset(schema, table)
    assert encode_dataset(schema, table, **{option: values}).schema is schema


def test_new_rows_may_be_observational_or_of_an_unknown_group(table):
    schema, _ = prepare_table(table.assign(c=GROUPS), groups="c", interventions=INTERVENED)
    with pytest.raises(ValueError, match="include 'c' in X"):
        encode_dataset(schema, table, interventions={})
    rows = encode_dataset(schema, table, groups=["new"] * N, interventions={})
    assert (rows.group == -1).all()
    assert not rows.intervened.any()


def test_repeated_group_column_counts_once(table):
    schema, rows = prepare_table(table.assign(c=GROUPS), groups=["c", "c"])
    assert list(schema.groups[rows.group]) == list(GROUPS)


def test_anndata_raw(table):
    data = anndata.AnnData(table, obs=pd.DataFrame({"c": GROUPS}, table.index))
    data.raw = data
    schema, rows = prepare_table(data[:, :2].copy().raw, groups="c")
    assert list(schema.names) == list(table)
    np.testing.assert_array_equal(rows.values, prepare_table(table)[1].values)


@pytest.mark.parametrize(
    "zone",
    [
        datetime.timezone(datetime.timedelta(hours=-3.5)),
        datetime.timezone(datetime.timedelta(hours=2), "summer time"),
        tz.tzoffset(None, 7200),
        tz.tzutc(),
        zoneinfo.ZoneInfo("Europe/Berlin"),
    ],
    ids=str,
)
def test_time_zones_round_trip(table, zone):
    times = pd.date_range("2024-03-25", periods=N, tz=zone)
    schema, rows = prepare_table(table, times=times)
    decoded = Schema.from_json(schema.to_json()).time_axis.decode(rows.times)["time"]
    expected = [time.isoformat() for time in times]
    assert [time.isoformat() for time in decoded] == expected
    assert [time.isoformat() for time in round_trip_labels(times)] == expected
