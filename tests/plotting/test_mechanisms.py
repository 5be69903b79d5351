"""Figures, tables and summaries of a fit with non-linear mechanisms and discrete columns."""

import handmade
import matplotlib as mpl
import numpy as np
import pytest
import saved
from fits import make
from matplotlib import pyplot
from matplotlib.colors import to_hex

import slimbayes as sb
from slimbayes.plotting import links, style
from slimbayes.plotting.canvas import Canvas
from slimbayes.plotting.kinds import KINDS, list_available_kinds
from slimbayes.plotting.plots import plot

mpl.use("agg")


@pytest.fixture
def model():
    yield saved.fit_mixed()
    pyplot.close("all")


def get_line_colors(posterior, kind):
    canvas = Canvas(for_export=True)
    KINDS[kind].draw(posterior, canvas)
    lines = {t.text.splitlines()[0]: t.artists[0] for t in canvas.tooltips if "→" in t.text}
    return {
        name: to_hex(line.get_edgecolor() if kind == "network" else line.get_color())
        for name, line in lines.items()
    }


def test_curve_follows_the_true_function_in_data_units(model):
    ax = model.plot("mechanisms", source="dose", target="response")
    dose, response = ax.lines[0].get_data()
    assert (dose.min(), dose.max()) == pytest.approx((-2, 2), abs=0.3)
    np.testing.assert_allclose(response, dose**2, atol=0.3)
    band = ax.collections[0].get_paths()[0]
    assert band.contains_points(ax.lines[0].get_xydata()[1:-1]).all()


def test_linear_edge_is_a_line_with_the_slope_of_its_weight():
    posterior = handmade.network(["a", "b"], {(0, 1): (1, 0.5)})
    slope, intercept = np.polyfit(*plot(posterior, "mechanisms").lines[0].get_data(), 1)
    assert (slope, intercept + 10 * slope) == pytest.approx((1, 20), rel=0.02)


def test_logged_variables_are_drawn_in_data_units():
    cause, noise = np.random.default_rng(0).uniform(1, 3, (2, 200))
    data = np.c_[cause, cause**2 * noise**0.1]
    fit = sb.DAG(log=True, order=[0, 1], **make.BRIEF | {"draws": 200}).fit(data)
    x, y = fit.plot("mechanisms").lines[0].get_data()
    np.testing.assert_allclose(y, 1.067 * x**2, rtol=0.05)


def test_discrete_ends_show_their_levels(model):
    ax = model.plot("mechanisms", source="region", target="income")
    assert [label.get_text() for label in ax.get_xticklabels()] == ["$x^$", "north", "south"]
    assert np.diff(ax.lines[0].get_ydata()) == pytest.approx([0, 10], abs=0.8)

    ax = model.plot("mechanisms", source="age", target="job")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["a", "b", "c"]
    probabilities = np.array([line.get_ydata() for line in ax.lines])
    np.testing.assert_allclose(probabilities.sum(axis=0), 1)
    assert probabilities[:, [0, -1]].argmax(axis=0).tolist() == [2, 0]

    ax = model.plot("mechanisms", source="dose", target="cured")
    assert ax.get_ylabel() == "P(cured = yes)"
    assert ax.lines[0].get_ydata()[[0, -1]] == pytest.approx([0.97, 0.03], abs=0.05)


def test_varying_spread_is_drawn(model):
    _, lower, upper = model.plot("mechanisms", source="dose", target="spread").lines
    sd = (upper.get_ydata() - lower.get_ydata()) / 2
    np.testing.assert_allclose(sd, np.exp(0.8 * upper.get_xdata()), rtol=0.35)


def test_only_monotonic_edges_are_colored_by_sign(model):
    edges = links.list_edges(model.posterior_).set_index(["source", "target"])["shape"]
    expected = {
        ("age", "income"): "monotonic",
        ("dose", "response"): "non-monotonic",
        ("dose", "spread"): "spread only",
        ("region", "income"): "by level",
    }
    assert {pair: edges[pair] for pair in expected} == expected
    for kind in ("network", "weights", "effects"):
        colors = get_line_colors(model.posterior_, kind)
        assert colors["age → income"] == style.BLUE
        assert colors["dose → response"] == style.GREEN
        assert colors.get("region → income") == (style.GREEN if kind == "network" else None)
    assert get_line_colors(model.posterior_, "network")["dose → cured"] == style.VERMILION


@pytest.mark.filterwarnings("error")
def test_every_output_handles_missing_weights(model, tmp_path):
    for kind in set(list_available_kinds(model.posterior_)) - {"precision"}:
        for ax in np.ravel(model.plot(kind)):
            assert np.isfinite(ax.axis()).all(), kind
        pyplot.close("all")
    model.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert 'id="mechanisms"' in page
    assert "<td>non-monotonic</td>" in page
    assert "linear effects" not in page
    for text in (page, str(model)):
        assert ">nan<" not in text
        assert "n/a" not in text


def test_summary_announces_column_types_and_temperature(model):
    summary = " ".join(str(model).split())
    assert "categorical: 'region' and 'job'" in summary
    assert f"The temperature is {model.temperature_:.3g}" in summary
    assert "temperature" not in str(saved.fit("dag"))
