"""Figures, tables and summaries of a factor model with views and annotations."""

from dataclasses import replace

import matplotlib as mpl
import numpy as np
import pytest
import saved
from fits import make
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot

import slimbayes as sb
from slimbayes.exceptions import Finding
from slimbayes.plotting.figures.selection import subsample_rows
from slimbayes.plotting.summary import build_overview

mpl.use("agg")


@pytest.fixture
def model():
    yield saved.fit_views()
    pyplot.close("all")


def read_heatmap(ax):
    rows, columns = ([t.get_text() for t in a.get_ticklabels()] for a in (ax.yaxis, ax.xaxis))
    cells = ax.collections[0]
    centers = [path.vertices[:4].mean(axis=0).round().astype(int) for path in cells.get_paths()]
    return dict(zip([(rows[y], columns[x]) for x, y in centers], cells.get_array(), strict=True))


def test_variance_by_view_separates_shared_from_private_factors(model):
    table = model.variance_explained_by_view_
    assert list(table.index) == ["rna", "protein"]
    np.testing.assert_allclose(table, [[0.43, 0.43], [0.86, 0]], atol=0.06)
    cells = read_heatmap(model.plot("variance_by_view"))
    assert cells["protein", "factor1"] == pytest.approx(100 * table.loc["protein", "factor1"])
    assert ("protein", "factor2") not in cells
    assert not hasattr(saved.fit("factors"), "variance_explained_by_view_")


def test_association_plot_shows_only_discoveries(model):
    annotations = make.create_views()[1]
    cells = read_heatmap(model.plot("associations", annotations=annotations))
    discoveries = model.associate_factors(annotations).query("q_value <= 0.05")
    assert cells["subtype = luminal", "factor1"] == discoveries.loc[0, "correlation"]
    assert sorted(cells.values()) == sorted(discoveries["correlation"])
    assert {row for row, _ in cells} == {"subtype = luminal"}


def test_numeric_groups_are_divided_into_quintiles(model):
    scores = model.scores_["factor1"]
    ax = model.plot("scores_by_group", factors="factor1", groups=scores)
    strips = sorted(ax.lines[1:], key=lambda line: line.get_ydata().mean())
    np.testing.assert_allclose(
        [np.sort(s.get_xdata()) for s in strips], np.sort(scores).reshape(5, 24)
    )


@given(st.integers(0, 999), st.integers(1, 6), st.integers(20, 400))
def test_subsample_keeps_the_extreme_rows(seed, factor_count, max_count):
    scores = np.random.default_rng(seed).standard_t(2, (500, factor_count))
    rows = subsample_rows(scores, max_count)
    assert len(set(rows)) == max_count
    assert {*scores.argmin(axis=0), *scores.argmax(axis=0)} <= set(rows)


def test_report_of_a_loaded_fit_has_views_and_correlations(model, tmp_path):
    model.save(tmp_path / "fit.nc")
    sb.load(tmp_path / "fit.nc").report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert all(f'id="{name}"' in page for name in ("views", "variance_by_view", "correlation"))
    assert "<td>protein: g0</td>" in page


@pytest.mark.parametrize(
    ("rhat", "verdicts", "status", "reliability"),
    [
        ([1.0, 2.0], ["converged", "unstable"], "warning", "May be used: 'factor1'."),
        ([2.0, 2.0], ["unstable", "unstable"], "error", "Do not rely on this fit yet"),
    ],
)
def test_summary_says_which_factors_may_be_used(model, rhat, verdicts, status, reliability):
    posterior = model.posterior_
    statistics = {"factor_rhat": ("factor", rhat), "factor_stability": ("factor", [0.5, 0.5])}
    posterior = replace(
        posterior,
        summary=posterior.summary.assign(statistics),
        diagnostics=replace(posterior.diagnostics, rhat=2.0),
        findings=(Finding("factor_reliability", "May be used: 'factor1'.", "note"),),
    )
    overview = build_overview(posterior, "Factors")
    assert [row[overview.header.index("verdict")] for row in overview.rows] == verdicts
    assert overview.status == status
    assert reliability in overview.reliability
