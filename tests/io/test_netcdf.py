import datetime
import json
import os
from dataclasses import replace

import h5py
import handmade
import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from slimbayes.exceptions import Finding
from slimbayes.io import netcdf
from slimbayes.io.parameters import deserialize_value, serialize_value


@pytest.fixture(scope="module")
def posterior():
    base = handmade.network(handmade.AWKWARD, {(0, 1): (0.9, 0.5)}, hidden=[(2, 3)])
    summary = base.summary.assign(
        scalar=3.5, edge=("factor", [2]), nothing=("none", np.zeros(0, np.float32))
    )
    summary = summary.assign_coords(level=[0.1, 0.9]).assign_attrs(kernel="rbf")
    summary["scalar"].attrs["unit"] = "days"
    diagnostics = replace(base.diagnostics, ess=np.inf, partial=True)
    findings = (Finding("odd", "IL-1β <b>", "note"),)
    return replace(
        base, summary=summary, diagnostics=diagnostics, findings=findings, version="0.0.9"
    )


@pytest.fixture
def saved(posterior, tmp_path):
    netcdf.write_fit(tmp_path / "fit.nc", posterior, "Hybrid", {"tiers": [["<b>"], ["=A1"]]})
    return tmp_path / "fit.nc"


def assert_same(loaded, posterior):
    for name in ("draws", "summary"):
        actual, expected = getattr(loaded, name), getattr(posterior, name)
        xr.testing.assert_identical(actual, expected)
        assert actual.dtypes == expected.dtypes
    assert loaded.schema.to_json() == posterior.schema.to_json()
    assert loaded.labels.keys() == posterior.labels.keys()
    for name, labels in posterior.labels.items():
        pd.testing.assert_index_equal(loaded.labels[name], labels)
    for name in ("diagnostics", "findings", "seed", "n_rows", "version"):
        assert getattr(loaded, name) == getattr(posterior, name)


def test_round_trip_preserves_the_fit(posterior, saved):
    loaded, model_name, params, _ = netcdf.read_fit(saved)
    assert_same(loaded, posterior)
    assert (model_name, params) == ("Hybrid", {"tiers": [["<b>"], ["=A1"]]})


def test_round_trip_without_edges(tmp_path):
    empty = handmade.network([1, (2, "b")], {})
    netcdf.write_fit(tmp_path / "fit.nc", empty, "DAG", {})
    assert_same(netcdf.read_fit(tmp_path / "fit.nc").posterior, empty)


def test_xarray_reads_the_documented_layout(posterior, saved):
    with xr.open_datatree(saved, engine="h5netcdf") as tree:
        xr.testing.assert_equal(tree["draws"]["weight"], posterior.draws["weight"])
        assert tree["summary"]["direction_known"].dtype == bool
        assert json.loads(tree["header"].to_numpy().tobytes())["seed"] == posterior.seed


def test_header_is_strict_json_and_preserves_non_finite_numbers(posterior, tmp_path):
    params = {"values": [np.inf, -np.inf, np.nan, "Infinity"]}
    netcdf.write_fit(tmp_path / "fit.nc", posterior, "DAG", params)
    with h5py.File(tmp_path / "fit.nc") as file:
        json.loads(file["header"][...].tobytes(), parse_constant=pytest.fail)
    np.testing.assert_equal(netcdf.read_fit(tmp_path / "fit.nc").params, params)


def test_format_1_header_with_infinity_loads(posterior, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(netcdf, "FORMAT", 1)
        patch.setattr(netcdf, "_encode_header", lambda header: json.dumps(header).encode())
        netcdf.write_fit(tmp_path / "fit.nc", posterior, "DAG", {})
    assert netcdf.read_fit(tmp_path / "fit.nc").posterior.diagnostics.ess == np.inf


def test_failed_write_raises_and_keeps_the_old_file(posterior, saved):
    resource = pytest.importorskip("resource")
    content, limits = saved.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(content) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            netcdf.write_fit(saved, posterior, "DAG", {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved.read_bytes() == content
    assert os.listdir(saved.parent) == [saved.name]


def test_generator_is_saved_as_its_seed(posterior, tmp_path):
    netcdf.write_fit(
        tmp_path / "fit.nc", posterior, "DAG", {"random_state": np.random.default_rng()}
    )
    assert netcdf.read_fit(tmp_path / "fit.nc").params == {"random_state": posterior.seed}


def test_a_newer_format_asks_for_an_upgrade(saved):
    with h5py.File(saved, "r+") as file:
        file.attrs["slimbayes_format"] = netcdf.FORMAT + 1
    with pytest.raises(ValueError, match=r"fit\.nc was saved by a newer slimbayes.*Upgrade"):
        netcdf.read_fit(saved)


def test_other_files_are_not_mistaken_for_fits(tmp_path):
    (tmp_path / "edges.csv").write_text("source,target\n")
    (tmp_path / "empty.nc").touch()
    xr.Dataset({"a": ("x", [1.0])}).to_netcdf(tmp_path / "weather.nc", engine="h5netcdf")
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="is not a saved slimbayes fit"):
            netcdf.read_fit(path)
    with pytest.raises(FileNotFoundError):
        netcdf.read_fit(tmp_path / "absent.nc")


@pytest.mark.parametrize("fraction", [0.001, 0.5, 0.999])
def test_truncated_file_is_reported_as_damaged(saved, fraction):
    content = saved.read_bytes()
    saved.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(ValueError, match="is damaged or incomplete"):
        netcdf.read_fit(saved)


def test_a_flipped_bit_never_changes_a_result(posterior, saved):
    content, errors = saved.read_bytes(), []
    for offset in np.linspace(100, len(content) - 1, 25).astype(int):
        saved.write_bytes(content[:offset] + bytes([content[offset] ^ 4]) + content[offset + 1 :])
        try:
            assert_same(netcdf.read_fit(saved).posterior, posterior)  # The bit was in unused space.
        except ValueError as error:
            errors.append(str(error))
    assert len(errors) > 12
    assert all("is damaged" in error for error in errors)


def apply_round_trip(value):
    return deserialize_value(json.loads(json.dumps(serialize_value(value))))


labels = st.one_of(st.text(), st.integers(), st.booleans(), st.none(), st.floats(allow_nan=False))
nested = st.recursive(
    labels | st.dates(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(labels, inner),
    max_leaves=8,
)


@given(nested)
def test_parameters_keep_their_values_and_types(value):
    assert repr(apply_round_trip(value)) == repr(value)


def test_round_trip_of_tables_arrays_sets_and_graphs():
    table = pd.DataFrame(
        {
            "source": ["a", ("b", 1)],
            7: [0.5, np.nan],
            "sure": [True, False],
            "when": pd.to_datetime(["2020-01-01", "2021-06-01"]),
        },
        index=pd.Index([datetime.date(2020, 1, 1), "x"], name="row"),
    )
    pd.testing.assert_frame_equal(apply_round_trip(table), table)
    pd.testing.assert_series_equal(apply_round_trip(table[7]), table[7])
    pairs = np.array([["a", "b"], ["b", "c"]])
    np.testing.assert_array_equal(apply_round_trip(pairs), pairs, strict=True)
    assert apply_round_trip({("a", "b")}) == {("a", "b")}
    graph = nx.DiGraph([("a", "b", {"probability": 0.3})])
    assert nx.utils.graphs_equal(apply_round_trip(graph), graph)
    assert list(apply_round_trip(graph.edges)) == [("a", "b")]
    assert apply_round_trip(pl.DataFrame({"source": ["a"]})).equals(pd.DataFrame({"source": ["a"]}))
