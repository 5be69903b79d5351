"""Round trips of fitted estimators, and loading of files of each format."""

from unittest import mock

import handmade
import numpy as np
import pandas as pd
import pytest
import saved
import xarray as xr
from fits import make

import slimbayes as sb
from slimbayes.io import netcdf


def assert_same_report(loaded, model, directory):
    """Compare the pages without figures, and the arrays from which those are drawn."""
    for name in ("draws", "summary"):
        xr.testing.assert_identical(*(getattr(each.posterior_, name) for each in (loaded, model)))
    assert loaded.posterior_.schema.to_json() == model.posterior_.schema.to_json()
    for name, labels in model.posterior_.labels.items():
        assert loaded.posterior_.labels[name].equals(labels)
    with mock.patch("slimbayes.plotting.report.render_svg", return_value=""):
        loaded.report(directory / "loaded.html")
        model.report(directory / "model.html")
    assert (directory / "loaded.html").read_bytes() == (directory / "model.html").read_bytes()


@pytest.mark.filterwarnings("ignore::slimbayes.ConvergenceWarning")
@pytest.mark.parametrize("name", make.BUILDERS)
def test_a_loaded_fit_gives_the_same_tables_report_and_scores(name, tmp_path):
    model, data, per_row = make.BUILDERS[name]()
    model.fit(data, **per_row).save(tmp_path / "fit.nc")
    loaded = sb.load(tmp_path / "fit.nc")

    assert (type(loaded), loaded.get_params()) == (type(model), model.get_params())
    if loaded.posterior_.schema.views.empty:
        assert list(loaded.feature_names_in_) == list(data.columns)
    assert (str(loaded), loaded.check()) == (str(model), model.check())
    tables = {"edges", "effects", "shifts", "loadings", "factors"} & set(dir(model))
    for method in tables:
        actual, expected = getattr(loaded, method)(), getattr(model, method)()
        pd.testing.assert_frame_equal(actual, expected, check_exact=True)
    np.testing.assert_array_equal(loaded.score_samples(data[:5]), model.score_samples(data[:5]))
    pd.testing.assert_frame_equal(loaded.sample(3), model.sample(3))
    assert_same_report(loaded, model, tmp_path)


def run_all_exports(model, directory):
    """Save and load the fit, make the report and every export from it, and return it."""
    model.save(directory / "fit.nc")
    loaded = sb.load(directory / "fit.nc")
    assert_same_report(loaded, model, directory)
    loaded.report(directory / "report.html")
    loaded.to_datatree().to_netcdf(directory / "tree.nc", engine="h5netcdf")
    if loaded.posterior_.has_edges:
        loaded.to_graphml(directory / "net.graphml")
    return loaded


@pytest.mark.filterwarnings("ignore::slimbayes.ConvergenceWarning")
@pytest.mark.parametrize("model", [sb.DAG, sb.Factors, sb.Hybrid])
def test_fit_without_structure_supports_all_exports(model, tmp_path):
    noise = np.random.default_rng(0).normal(size=(200, 3))
    loaded = run_all_exports(model(**make.BRIEF).fit(noise), tmp_path)
    assert "No structure found." in str(loaded)


@pytest.mark.parametrize(
    "names",
    [
        pd.Index([3, 1, 2]),
        pd.Index([1.5, "b", ("c", 1)], tupleize_cols=False),
        pd.MultiIndex.from_tuples([("rna", 1), ("rna", 2), ("protein", 1)], names=["view", "id"]),
        pd.date_range("2024-01-01", periods=3, tz="Europe/Paris"),
    ],
    ids=["numbers", "mixed", "levels", "dates"],
)
def test_labels_of_any_type_support_all_exports(names, tmp_path):
    posterior = handmade.network(names, {(0, 2): (1, 0.5)}, hidden=[(1, 2)])
    loaded = run_all_exports(sb.Hybrid()._set_posterior(posterior), tmp_path)
    assert list(loaded.edges().loc[0, ["source", "target"]]) == [names[0], names[2]]


@pytest.mark.parametrize("name", [*saved.MODELS, *saved.FORMAT_2_MODELS])
def test_committed_file_reproduces_its_densities(name):
    rows = pd.read_csv(saved.DIRECTORY / f"{name}.csv")
    expected = rows.pop("log_density")
    np.testing.assert_allclose(saved.fit(name).score_samples(rows), expected, atol=0.05)


@pytest.mark.parametrize("name", saved.MODELS)
def test_format_1_file_loads_with_the_parameters_of_its_model(name, tmp_path):
    saved.fit(name).save(tmp_path / "fit.nc")
    for model in (saved.fit(name), sb.load(tmp_path / "fit.nc")):
        assert getattr(model, "column_types", "continuous") == "continuous"
        assert getattr(model, "mechanism", "linear") == "linear"
        assert set(model.column_types_) == {"continuous"}
    assert saved.fit("dag").get_params()["mechanism"] == "linear"
    assert saved.fit("factors").get_params()["sparsity"] == "exact"


def test_format_2_files_keep_their_mechanisms_types_and_views(tmp_path):
    network, factors = (run_all_exports(saved.fit(n), tmp_path) for n in saved.FORMAT_2_MODELS)
    assert (network.mechanism, network.column_types_["job"]) == ("adaptive", "categorical")
    assert network.estimate_effect("dose", "response", (-2, 0)).effect == pytest.approx(-4, abs=0.4)
    assert factors.column_types_["clinic"].tolist() == ["binary", "ordinal", "count", "censored"]
    assert list(factors.variance_explained_by_view_.index) == ["assay", "clinic"]


def test_a_saved_fit_holds_no_cell_of_the_table():
    _, data, _ = make.build_dag()
    posterior = saved.fit("dag").posterior_
    sizes = {*posterior.draws.sizes.values(), *posterior.summary.sizes.values()}
    assert posterior.n_rows == len(data) - 3
    assert max(sizes) < posterior.n_rows


@pytest.mark.parametrize(("name", "params"), [("load", {}), ("DAG", {"lags": 2})])
def test_an_unknown_model_or_setting_asks_for_an_upgrade(name, params, tmp_path):
    netcdf.write_fit(tmp_path / "fit.nc", handmade.network(["a", "b"], {}), name, params)
    with pytest.raises(ValueError, match="upgrade slimbayes"):
        sb.load(tmp_path / "fit.nc")
