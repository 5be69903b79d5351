import io
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import handmade
import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
import saved
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import dates, pyplot
from matplotlib.colors import to_hex

import slimbayes as sb
from slimbayes.plotting import style
from slimbayes.plotting.canvas import Canvas
from slimbayes.plotting.formatting import format_name, format_probability, truncate_name
from slimbayes.plotting.kinds import KINDS, list_available_kinds
from slimbayes.plotting.plots import plot
from slimbayes.plotting.svg_export import render_svg

mpl.use("agg")

EDGES = {(0, 1): (1, 0.5), (1, 2): (0.55, 0.4), (2, 1): (0.45, 0.4), (0, 3): (0.7, -0.3)}
SMALL = handmade.network(list("abcdef"), EDGES | {(3, 4): (0.2, 0.3)}, hidden=[(3, 5)])


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def draw_figure(posterior, kind="network", **options):
    canvas = Canvas(for_export=True)
    KINDS[kind].draw(posterior, canvas, **options)
    return canvas


def get_link_artists(canvas):
    """Return the artists of each link, keyed by the first line of its tooltip."""
    tooltips = [tooltip for tooltip in canvas.tooltips if "name" not in tooltip.data]
    return {tooltip.text.splitlines()[0]: tooltip.artists for tooltip in tooltips}


def export_svg(posterior, kind="network", **options):
    svg = render_svg(partial(KINDS[kind].draw, posterior, **options), kind, kind)
    return ElementTree.fromstring(svg)


def get_texts(root):
    return {text.text for text in root.findall(".//{*}text")}


def get_saved_texts(figure):
    """Return the strings in a saved figure. A name parsed as mathtext would be split, or raise."""
    stream = io.StringIO()
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(stream, format="svg")
    return get_texts(ElementTree.fromstring(stream.getvalue()))


def get_tick_texts(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def test_network_encodes_sign_probability_direction_and_hidden_causes():
    links = get_link_artists(draw_figure(SMALL))
    assert set(links) == {"a → b", "b → c", "a → d", "hidden 1 → d", "hidden 1 → f"}
    line, arrowhead = links["a → b"]
    negative_line, bar, label = links["a → d"]
    (undecided_line,) = links["b → c"]
    assert to_hex(line.get_edgecolor()) == style.BLUE
    assert to_hex(negative_line.get_edgecolor()) == style.VERMILION
    assert [len(head.get_xy()) - 1 for head in (arrowhead, bar)] == [3, 4]
    assert negative_line.get_linewidth() < line.get_linewidth()
    assert label.get_text() == "0.70"
    assert undecided_line.get_linestyle() == style.DASHED
    assert links["hidden 1 → d"][0].get_linestyle() == style.DOTTED


@pytest.mark.parametrize(("undecided", "artist_count"), [([], 3), ([(0, 1)], 1)])
def test_arrowhead_requires_direction_known(undecided, artist_count):
    edges = {(0, 1): (0.92, 0.5), (1, 0): (0.08, 0.5)}
    posterior = handmade.network(["a", "b"], edges, undecided=undecided)
    assert len(get_link_artists(draw_figure(posterior))["a → b"]) == artist_count


def test_min_probability_and_variables_select_links():
    assert "d → e" in get_link_artists(draw_figure(SMALL, min_probability=0.1))
    assert set(get_link_artists(draw_figure(SMALL, variables="b"))) == {"a → b", "b → c"}


def test_reference_colors_links_by_outcome():
    canvas = draw_figure(SMALL, reference=[("a", "b"), ("d", "a"), ("e", "f")])
    legend = {handle.get_label(): handle.get_color() for handle in canvas.legend}
    outcomes = {"a → b": "right", "a → d": "reversed", "b → c": "false", "e → f": "missed"}
    for name, outcome in outcomes.items():
        assert to_hex(get_link_artists(canvas)[name][0].get_edgecolor()) == legend[f"{outcome} (1)"]
    assert len({legend[f"{outcome} (1)"] for outcome in outcomes.values()}) == 4


def test_probability_matrix_has_sources_in_rows():
    ax = plot(SMALL, "probability")
    rows, columns, cells = get_tick_texts(ax.yaxis), get_tick_texts(ax.xaxis), ax.collections[0]
    centers = [path.vertices[:4].mean(axis=0).round().astype(int) for path in cells.get_paths()]
    values = dict(zip([(rows[y], columns[x]) for x, y in centers], cells.get_array(), strict=True))
    assert values["a", "d"] == 0.7
    assert ("d", "a") not in values


@pytest.mark.parametrize("edges", [{(0, 1): (0.7, 0.5)}, EDGES], ids=["one cell", "four cells"])
def test_heatmap_tooltips_are_on_their_cells(edges):
    root = export_svg(handmade.network(list("abcd"), edges), "probability")
    cells = root.findall(".//*[{http://www.w3.org/2000/svg}title]")
    assert len(cells) == len(edges)
    for cell in cells:
        probability = float(cell[0].text.split(": ")[1])
        assert to_hex(style.PROBABILITY_COLORMAP(probability)) in cell.get("style")


@pytest.mark.parametrize(("standardise", "direct", "total"), [(True, 0.5, 0.2), (False, 1.0, 0.6)])
def test_forest_plots_show_the_estimates(standardise, direct, total):
    for kind, name, expected in [("weights", "a → b", direct), ("effects", "a → c", total)]:
        links = get_link_artists(draw_figure(SMALL, kind, source="a", standardise=standardise))
        assert all(link.startswith("a") for link in links)
        lower, estimate, upper = links[name][0].get_xdata()
        assert lower < estimate < upper
        assert estimate == pytest.approx(expected, rel=0.05)


def test_group_labels_are_aligned_by_row_index():
    scores = SMALL.summary["score_mean"].to_numpy()[:, 0]
    labels = pd.Series(np.where(scores > 0, "high", "low"))[::-1]
    ax = plot(SMALL, "scores_by_group", groups=labels)
    strips = {round(np.mean(line.get_ydata())): line.get_xdata() for line in ax.lines[1:]}
    assert get_tick_texts(ax.yaxis) == ["high", "low"]
    assert strips[0].min() > 0 > strips[1].max()


def test_curves_equal_the_trajectory_table():
    model = saved.fit("factors")
    factor, series = model.scores_.columns[-1], model.posterior_.schema.series[-1]
    table = model.trajectories(series=series).query("factor == @factor")
    curve = model.plot("trajectories", factors=factor, series=series).lines[-1]
    np.testing.assert_allclose(curve.get_xydata(), table[["time", "mean"]])


def test_dates_are_drawn_at_their_values():
    posterior = saved.fit("factors").posterior_
    schema = replace(posterior.schema, time_axis=replace(posterior.schema.time_axis, unit="date"))
    times = pd.date_range("1970-01-01", periods=3, freq="6h")
    ax = plot(replace(posterior, schema=schema), "trajectories", times=times)[0]
    assert isinstance(ax.xaxis.get_major_formatter(), dates.ConciseDateFormatter)
    np.testing.assert_allclose(ax.lines[-1].get_xdata(), dates.date2num(times))


def test_two_coordinates_are_drawn_as_a_map():
    posterior = saved.fit("factors").posterior_
    times = posterior.summary["point_time"]
    points = np.c_[times, np.random.default_rng(0).uniform(size=len(times))]
    summary = posterior.summary.drop_vars("point_time").assign(point_time=(times.dims, points))
    time_axis = replace(posterior.schema.time_axis, names=("east", "north"))
    schema = replace(posterior.schema, time_axis=time_axis)
    ax = plot(replace(posterior, schema=schema, summary=summary), "trajectories")[0]
    is_first_series = summary["point_series"].to_numpy() == 0
    drawn = ax.collections[0].get_offsets()
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("east", "north")
    np.testing.assert_allclose(np.sort(drawn, axis=0), np.sort(points[is_first_series], axis=0))


def test_labels_of_outer_edges_are_not_clipped():
    names = ["a", "a long mediator", "c"]
    edges = {(0, 1): (1, 0.5), (1, 2): (1, 0.5), (0, 2): (0.74, 0.5)}
    ax = plot(handmade.network(names, edges), "network")
    ax.figure.draw_without_rendering()
    [label] = [text for text in ax.texts if text.get_text() == "0.74"]
    box = label.get_window_extent()
    assert not (ax.bbox.x0 < box.x0 and box.x1 < ax.bbox.x1)
    assert not label.get_clip_on()
    assert 0 < box.x0 < box.x1 < ax.figure.bbox.x1


@pytest.mark.parametrize(("weight", "expected"), [(0.5, "positive"), (-0.5, "negative")])
def test_legend_lists_only_the_signs_that_are_drawn(weight, expected):
    [legend] = plot(handmade.network(list("ab"), {(0, 1): (1, weight)})).figure.legends
    assert [text.get_text() for text in legend.get_texts()] == [expected]


def test_every_kind_draws_within_its_figure():
    posteriors = [saved.fit_views().posterior_, *(saved.fit(n).posterior_ for n in saved.MODELS)]
    series = sb.simulate.time_series(3, 200, 1, random_state=0).data
    lagged = sb.DAG(max_lag=1, mechanism="linear", chains=2, n_jobs=1, random_state=0)
    posteriors.insert(0, lagged.fit(series, groups=np.arange(len(series)) // 100).posterior_)
    by_kind = {kind: each for each in posteriors for kind in list_available_kinds(each)}
    assert set(by_kind) == set(KINDS)
    for kind, posterior in by_kind.items():
        options = {"reference": [("<b>", "=A1")]} if kind == "precision" else {}
        if kind == "associations":
            options = {"annotations": posterior.summary["score_mean"].to_numpy()}
        figure = np.ravel(plot(posterior, kind, **options))[0].figure
        figure.draw_without_rendering()
        content = figure.get_tightbbox()
        assert (content.min > -0.02).all(), kind
        assert (content.max < figure.get_size_inches() + 0.02).all(), kind
        pyplot.close(figure)


@pytest.mark.parametrize("kind", ["network", "probability", "scores", "trajectories"])
def test_names_are_not_parsed_as_mathtext(kind):
    names = handmade.AWKWARD[:-1]
    posterior = handmade.network(names, {(0, 1): (1, 0.5)}, hidden=[(2, 3), (4, 5)])
    options = {"groups": np.resize(names, 30)} if kind == "scores" else {}
    if kind == "trajectories":
        posterior, names = saved.fit("factors").posterior_, names[:2]
        posterior = replace(posterior, labels=posterior.labels | {"factor": pd.Index(names)})
    assert set(names) <= get_texts(export_svg(posterior, kind, **options))
    assert set(names) <= get_saved_texts(np.ravel(plot(posterior, kind, **options))[0].figure)


@pytest.mark.filterwarnings("error")
@given(st.lists(st.text(min_size=1, max_size=60), min_size=2, max_size=2, unique=True))
def test_arbitrary_names_give_valid_svg(names):
    root = export_svg(handmade.network(names, {(0, 1): (1, 0.5)}))
    assert {truncate_name(name) for name in names} <= get_texts(root)


@pytest.mark.parametrize(
    "names",
    [
        pd.Index([3, 1, 2]),
        pd.Index([1.5, "b", ("c", 1)], tupleize_cols=False),
        pd.MultiIndex.from_tuples([("rna", 1), ("rna", 2), ("protein", 1)]),
        pd.date_range("2024-01-01", periods=3, tz="Europe/Paris"),
    ],
    ids=["integers", "mixed", "multiindex", "dates"],
)
def test_every_kind_accepts_labels_of_any_type(names):
    posterior = handmade.network(names, {(0, 2): (1, 0.5)}, hidden=[(1, 2)])
    for kind in set(list_available_kinds(posterior)) - {"precision", "associations"}:
        assert draw_figure(posterior, kind).axes[0].axison == (kind != "network")
    source, _, target = names.tolist()
    for kind in ("weights", "effects"):
        links = get_link_artists(draw_figure(posterior, kind, source=source))
        assert list(links) == [f"{format_name(source)} → {format_name(target)}"]


@pytest.mark.parametrize("inches", [1.5, 9])
def test_names_fit_their_nodes_at_any_axes_size(inches):
    posterior = handmade.network(["WWWWWWWW", "illicit", "Phospho-ERK1/2"], {(0, 1): (1, 0.5)})
    figure, ax = pyplot.subplots(figsize=(inches, inches), dpi=200)
    assert plot(posterior, ax=ax) is ax
    figure.canvas.draw()
    boxes = [patch for patch in ax.patches if hasattr(patch, "get_boxstyle")]
    assert len(boxes) == 3
    for box, text in zip(boxes, ax.texts, strict=True):
        assert 0.4 < text.get_window_extent().width / box.get_window_extent().width < 1


@pytest.mark.parametrize(("inches", "axis"), [((6, 1), 0), ((1.5, 5), 1)])
def test_path_graph_follows_the_longer_side_of_given_axes(inches, axis):
    path = handmade.network(list("abcde"), {(node, node + 1): (1, 0.5) for node in range(4)})
    ax = plot(path, ax=pyplot.subplots(figsize=inches)[1])
    positions = np.array([text.get_position() for text in ax.texts])
    assert (np.diff(positions[:, axis]) > 30).all()


def test_panels_use_one_axes_each_or_subdivide_one():
    figure, axes = pyplot.subplots(2, 2)
    assert list(plot(SMALL, "traces", axes[0], top=2)) == list(axes[0])
    insets = list(plot(SMALL, "traces", axes[1, 0], top=3))
    assert insets == axes[1, 0].child_axes
    figure.canvas.draw()
    assert [inset.bbox.count_overlaps([each.bbox for each in insets]) for inset in insets] == [
        1
    ] * 3
    assert len(pyplot.get_fignums()) == 1
    with pytest.raises(ValueError, match="3 panels, but ax holds 2"):
        plot(SMALL, "traces", axes[0], top=3)


def test_heatmap_values_fit_their_cells_on_given_axes():
    figure, (_, ax) = pyplot.subplots(1, 2, figsize=(8.4, 3.6), layout="constrained")
    plot(handmade.network(list("abcdefghijk"), EDGES), "probability", ax)
    figure.draw_without_rendering()
    assert sorted(text.get_text() for text in ax.texts) == ["0.45", "0.55", "0.70", "1.00"]
    assert all(text.get_window_extent().width < ax.bbox.width / 11 for text in ax.texts)


def test_empty_results_draw_a_message():
    empty = handmade.network(list("abc"), {})
    assert {"a", "No link reaches a probability of 0.5."} <= get_texts(export_svg(empty))
    assert "No total effect is probable enough to show." in get_texts(export_svg(empty, "effects"))
    assert len(draw_figure(empty, "traces").axes) == 4


def test_truncated_figures_have_a_note():
    wide = handmade.network(range(400), {}, hidden=[range(300), [398, 399]])
    canvas = draw_figure(wide, "loadings", top=10)
    assert {"398", "399"} < set(get_tick_texts(canvas.axes[0].yaxis))
    assert "10 of 400 variables" in canvas.notes[0]
    assert "200 most connected of 400" in draw_figure(wide, "probability").notes[0]


def test_loadings_heatmap_omits_variables_without_a_loading():
    assert get_tick_texts(plot(SMALL, "loadings").yaxis) == ["d", "f"]
    assert get_tick_texts(plot(SMALL, "loadings", variables=["a", "d"]).yaxis) == ["a", "d"]


def test_manual_lists_every_kind_with_its_options():
    manual = (Path(__file__).parents[2] / "docs" / "results.md").read_text(encoding="utf-8")
    rows = re.findall(r'^\| `"(\w+)"` \|.*\|(.*)\|$', manual, re.MULTILINE)
    expected = {name: kind.option_names for name, kind in KINDS.items()}
    assert {name: re.findall(r"\w+", options) for name, options in rows} == expected


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("netwrk", {}, "Did you mean 'network'"),
        ("trajectories", {}, "This fit has no plot 'trajectories'. It has 'network'"),
        ("network", {"top": 3}, "Its options are 'min_probability', 'variables', 'reference' and"),
        ("network", {"variables": ["aa"]}, "no variable 'aa'. Did you mean 'a'"),
        ("weights", {"top": 0}, "top must be an integer"),
        ("precision", {}, "missing a required.*'reference'"),
        ("scores", {"groups": ["x"]}, "one label for each of the 30 training rows"),
    ],
)
def test_invalid_arguments_raise_and_open_no_figure(kind, options, message):
    with pytest.raises(ValueError, match=message):
        plot(SMALL, kind, **options)
    assert not pyplot.get_fignums()


def test_comparison_shows_two_standard_errors_and_failures():
    ax = sb.plot_comparison(handmade.comparison())
    assert get_tick_texts(ax.yaxis) == ["$dag$", "<i>", "c", "d (failed)"]
    intervals = [list(line.get_xdata()) for line in ax.lines[:3]]
    assert intervals == [[-5, -1, 3], [0, 0, 0], [-50, -40, -30]]


@given(st.floats(0, 1) | st.floats(0.49, 0.51))
def test_formatted_probability_is_on_the_same_side_of_the_default_threshold(probability):
    formatted = float(format_probability(probability))
    assert (formatted >= 0.5) == (probability >= 0.5)
    assert abs(formatted - probability) <= 0.01
