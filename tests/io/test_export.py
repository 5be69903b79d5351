import anndata
import handmade
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import saved
import xarray as xr
from fits import make

from slimbayes.io import export

EDGES = {(0, 1): (1, 0.5), (2, 1): (0.8, -0.4)}
FIT = handmade.network(handmade.AWKWARD, EDGES, hidden=[(2, 3)])


def test_datatree_draws_are_in_original_units():
    tree = export.to_datatree(FIT)
    draw = tree["posterior"].to_dataset().isel(chain=0, draw=3)
    standardized, schema = FIT.draws.isel(chain=0, draw=3), FIT.schema
    x, z = pd.Series(np.random.default_rng(0).normal(30, 9, 7), schema.names), 0.7
    unit = ((x - schema.center) / schema.scale).to_numpy()
    expected = standardized["intercept"].to_numpy() + z * standardized["loading"].to_numpy()[:, 0]
    expected[1] += standardized["weight"].to_numpy() @ unit[[0, 2]]

    actual = (draw["intercept"] + z * draw["loading"].sel(factor="hidden 1")).to_series()
    actual["$x^$"] += draw["weight"].to_numpy() @ x[tree["constant_data"]["source"].to_numpy()]
    np.testing.assert_allclose(actual, schema.center + schema.scale * expected)
    np.testing.assert_allclose(draw["noise_sd"], schema.scale * standardized["noise_sd"])
    assert list(draw["edge"]) == ["<b> -> $x^$", "=A1 -> $x^$"]


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("name", saved.MODELS)
def test_arviz_summarises_all_variables_with_labels(name, tmp_path):
    import arviz

    tree = saved.fit(name).to_datatree()
    summary = arviz.summary(tree["posterior"].to_dataset(), round_to="none")
    draws = tree["posterior"]["noise_sd"].sel(variable="IL-1β")
    assert float(summary.loc["noise_sd[IL-1β]", "mean"]) == pytest.approx(float(draws.mean()))
    tree.to_netcdf(tmp_path / "tree.nc", engine="h5netcdf")
    with xr.open_datatree(tmp_path / "tree.nc", engine="h5netcdf") as reopened:
        xr.testing.assert_equal(reopened, tree)


def test_datatree_loadings_match_tables():
    model = saved.fit("factors")
    mean = model.to_datatree()["posterior"]["loading"].mean(["chain", "draw"]).to_pandas()
    is_certain = model.loading_probability_ == 1
    assert is_certain.any(axis=None)
    np.testing.assert_allclose(mean[is_certain], model.loadings_[is_certain], rtol=1e-3)


def create_anndata(obs_names, var_names):
    obs, var = pd.DataFrame(index=obs_names), pd.DataFrame(index=var_names)
    return anndata.AnnData(np.zeros((len(obs), len(var))), obs=obs, var=var)


def test_anndata_gets_results_by_name_and_can_be_written(tmp_path):
    adata = create_anndata(["4", "new", "0"], ["other", *handmade.AWKWARD[::-1]])
    export.annotate_anndata(adata, FIT, "net")
    adata.write_h5ad(tmp_path / "cells.h5ad")
    adata = anndata.read_h5ad(tmp_path / "cells.h5ad")

    scores = FIT.summary["score_mean"].to_numpy()
    np.testing.assert_array_equal(adata.obsm["X_net"], [scores[4], [np.nan], scores[0]])
    loadings = pd.Series(adata.varm["net_loadings"][:, 0], adata.var_names)
    np.testing.assert_array_equal(loadings[["=A1", "a/b", "<b>", "other"]], [1.5, 2, 0, np.nan])
    edges = pd.DataFrame(adata.varp["net_probability"].toarray(), adata.var_names, adata.var_names)
    assert (edges.loc["=A1", "$x^$"], edges.loc["$x^$", "=A1"]) == (0.8, 0)
    assert adata.varp["net_weights"].nnz == 2
    assert list(adata.uns["net"]["factors"]) == ["hidden 1"]


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
def test_mudata_gets_loadings_by_view_and_name():
    mudata = pytest.importorskip("mudata")
    model, views = saved.fit_views(), make.create_views()[0]
    data = mudata.MuData({view: anndata.AnnData(views[view]) for view in ("protein", "rna")})
    model.to_anndata(data)
    np.testing.assert_array_equal(
        data.varm["slimbayes_loadings"][:5], model.loadings_.loc["protein"]
    )
    np.testing.assert_array_equal(data.obsm["X_slimbayes"], model.scores_.loc[data.obs_names])


def test_anndata_with_other_rows_is_rejected_unmodified():
    adata = create_anndata(["x", "y"], handmade.AWKWARD)
    with pytest.raises(ValueError, match="None of the fit's rows"):
        export.annotate_anndata(adata, FIT)
    assert not [*adata.obsm, *adata.varm, *adata.varp, *adata.uns]


def test_graphml_preserves_attributes_and_isolated_nodes(tmp_path):
    export.to_graphml(tmp_path / "net.graphml", FIT)
    graph = nx.read_graphml(tmp_path / "net.graphml")
    assert [name for _, name in graph.nodes(data="name")] == [*handmade.AWKWARD, "hidden 1"]
    assert [node for node, hidden in graph.nodes(data="hidden") if hidden] == ["hidden 1"]
    assert graph.edges["=A1", "$x^$"]["probability"] == 0.8
    assert graph.edges["<b>", "$x^$"]["weight"] == pytest.approx(1.0, rel=0.05)
    assert graph.is_directed()
    assert graph.number_of_edges() == 4


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::RuntimeWarning")
def test_exports_give_no_number_for_an_edge_with_a_categorical_end(tmp_path):
    import arviz

    model = saved.fit_mixed()
    tree = model.to_datatree()
    means = arviz.summary(tree["posterior"].to_dataset(), round_to="none")["mean"].astype(float)
    assert means[["weight[region -> income]", "noise_sd[job]"]].isna().all()
    assert means["weight[age -> income]"] == pytest.approx(model.weights_.loc["age", "income"])
    constants = tree["constant_data"]
    assert constants["column_type"].sel(variable="job") == "categorical"
    assert constants["nonlinear_probability"].sel(edge="dose -> response") > 0.9
    assert tree["posterior"].attrs["temperature"] == model.temperature_

    adata = create_anndata(["row"], list(model.column_types_.index))
    model.to_anndata(adata)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    np.testing.assert_array_equal(adata.varp["slimbayes_weights"].toarray(), model.weights_)
    assert adata["row", ["dose", "response"]].varp["slimbayes_nonlinear"][0, 1] > 0.9
    assert list(adata.uns["slimbayes"]["column_types"]) == list(model.column_types_)

    model.to_graphml(tmp_path / "net.graphml")
    edges = nx.read_graphml(tmp_path / "net.graphml").edges
    assert "weight" not in edges["region", "income"]
    assert edges["age", "income"]["weight"] > 0
    assert ">nan<" not in (tmp_path / "net.graphml").read_text()


def test_graphml_has_the_group_node_of_to_networkx(tmp_path):
    model = saved.fit("dag")
    model.to_graphml(tmp_path / "net.graphml")
    graph = nx.read_graphml(tmp_path / "net.graphml")
    assert [node for node, is_group in graph.nodes(data="group") if is_group] == ["batch"]
    assert graph.has_edge("batch", "=A1")
    assert set(graph.edges) == set(model.to_networkx(mark_undecided=False).edges)
