"""The report and the summary as text. test_browser.py tests the page in a browser."""

import re
from dataclasses import replace
from html import unescape

import handmade
import matplotlib as mpl
import pytest
import saved
from matplotlib import pyplot

import slimbayes as sb
from slimbayes.exceptions import Finding
from slimbayes.plotting import style
from slimbayes.plotting.report import write_report
from slimbayes.plotting.summary import format_text_summary
from slimbayes.plotting.svg_export import render_svg

EDGES = {(0, 1): (1, 0.5), (1, 2): (0.55, 0.4), (2, 1): (0.45, 0.4), (0, 3): (0.7, -0.3)}
FIT = handmade.network(handmade.AWKWARD, EDGES)


def render_page(posterior, directory, **params):
    write_report(directory / "report.html", posterior, "DAG", params)
    return (directory / "report.html").read_text(encoding="utf-8")


def list_figures(page):
    return re.findall(r'<figure id="(\w+)"', page)


def test_summary_states_finding_edges_and_reliability():
    text = " ".join(format_text_summary(FIT, "DAG").split())
    assert text.startswith(
        "DAG: 7 variables, 30 rows Found 3 edges. One edge has a probability above"
    )
    assert re.search(r"<b> → \$x\^\$ 1.00 0.00 (1.0|0.99)", text)
    assert "$x^$ — =A1 0.55 0.45" in text
    assert text.endswith("The chains agree, and the checks gave no warning.")


@pytest.mark.parametrize(
    ("diagnostics", "findings", "reliability"),
    [
        ({"rhat": 1.3}, (), "Do not rely on this fit yet"),
        ({"partial": True}, (), "sampling was interrupted"),
        ({}, (Finding("curved", "Try --log."),), "Read with care"),
        ({}, (Finding("index", "Rows are labelled.", "note"),), "the checks gave no warning"),
    ],
)
@pytest.mark.usefixtures("empty_figures")
def test_reliability_depends_on_diagnostics_and_findings(
    tmp_path, diagnostics, findings, reliability
):
    fit = replace(FIT, diagnostics=replace(FIT.diagnostics, **diagnostics), findings=findings)
    page = render_page(fit, tmp_path)
    assert reliability in format_text_summary(fit, "DAG")
    assert page.index("Found 3 edges") < page.index(reliability) < page.index("<svg")
    assert all(finding.message in page for finding in findings)


def test_summary_truncates_edges_and_warnings():
    warnings = tuple(Finding("curved", f"Warning {index}.") for index in range(30))
    text = format_text_summary(replace(handmade.random_network(60, 100), findings=warnings), "DAG")
    assert len(text.splitlines()) < 25
    assert re.search(r"and \d+ more in edges\(\).*and 26 more in check\(\)", text, re.DOTALL)


def test_summary_lists_children_of_hidden_causes():
    text = " ".join(
        format_text_summary(
            handmade.network(list("abc"), {}, hidden=[(0, 2), ()]), "Hybrid"
        ).split()
    )
    assert (
        "Found 0 edges and 1 hidden cause. The hidden cause 'hidden 1' acts on 'a' and 'c'." in text
    )


def test_notebook_summary_escapes_names():
    fit = replace(FIT, findings=(Finding("odd", handmade.AWKWARD[-1]),))
    html = sb.DAG()._set_posterior(fit)._repr_mimebundle_()["text/html"]
    assert "<b>" not in html
    assert "<img" not in html
    assert "<b> → $x^$" in unescape(html)
    assert handmade.AWKWARD[-1] in unescape(html)


def test_report_of_empty_network(tmp_path):
    page = render_page(handmade.network(list("abc"), {}), tmp_path)
    assert "<h1>No structure found.</h1>" in page
    assert list_figures(page) == ["network", "probability", "traces"]


@pytest.mark.usefixtures("empty_figures")
def test_settings_list_seed_and_version_of_the_fit(tmp_path):
    page = render_page(replace(FIT, version="0.0.9"), tmp_path, random_state=None, tiers=[["<b>"]])
    settings = dict(re.findall(r"<dt>(.*?)</dt><dd>(.*?)</dd>", unescape(page)))
    assert settings == {
        "slimbayes": "0.0.9",
        "model": "DAG",
        "random_state": "7",
        "tiers": "[['<b>']]",
    }


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dag", {"network", "probability", "weights", "effects", "shifts"}),
        ("factors", {"trajectories", "variance", "top_loadings", "loadings", "scores"}),
        ("hybrid", {"network", "probability", "confounding", "loadings"}),
    ],
)
def test_report_contains_figures_of_each_model(name, expected):
    assert set(list_figures(saved.render_report(name))) >= expected | {"residuals", "traces"}


def test_report_omits_row_labels(tmp_path):
    fit = handmade.network(list("abcd"), {}, hidden=[(0, 1), (2, 3)])
    fit.labels["row"] = fit.labels["row"].map("patient-{}".format)
    write_report(tmp_path / "report.html", fit, "Hybrid", {}, groups=["ill", "well"] * 15)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert {"scores", "scores_by_group"} < set(list_figures(page))
    assert "patient-" not in page


def test_report_of_4000_edges_is_under_5_megabytes(tmp_path):
    page = render_page(handmade.random_network(200, 4000), tmp_path)
    assert len(page.encode()) < 5_000_000
    assert "The 1,200 most probable of 4,000 links" in page


def test_comparison_starts_with_verdict_and_failures(tmp_path):
    sb.report_comparison(handmade.comparison(), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    opening = page[page.index("<h1>") : page.index("<svg")]
    assert "$dag$ and &lt;i&gt; cannot be told apart." in opening
    assert "d: failed: &lt;u&gt;too wide" in opening
    assert "<dt>cv</dt><dd>5</dd>" in page


def test_report_is_independent_of_rcparams_and_opens_no_figure(tmp_path):
    expected = render_page(FIT, tmp_path)
    rc_params = {"text.usetex": True, "font.size": 30, "svg.fonttype": "path", "axes.grid": True}
    with mpl.rc_context(rc_params):
        assert render_page(FIT, tmp_path) == expected
        assert mpl.rcParams["font.size"] == 30
    assert not pyplot.get_fignums()


def test_element_ids_are_unique_and_references_resolve():
    page = saved.render_report("hybrid")
    ids = re.findall(r' id="([^"]+)"', page)
    assert len(ids) == len(set(ids))
    assert set(re.findall(r'(?:url\(|href=")#([\w-]+)', page)) < set(ids)


def test_reference_for_a_factor_model_is_rejected_before_writing(tmp_path):
    posterior, path = saved.fit("factors").posterior_, tmp_path / "report.html"
    with pytest.raises(ValueError, match="reference needs a fit with edges"):
        write_report(path, posterior, "Factors", {}, reference=[("<b>", "=A1")])
    assert not path.exists()


@pytest.mark.parametrize("prefix", ["", "$a$ long name "])
def test_exported_category_labels_are_drawn_exactly_as_tick_labels(prefix):
    def render_labels(for_export):
        def draw(canvas):
            ax = canvas.create_axes(400, 400)
            for axis in "xy":
                style.set_category_ticks(ax, axis, names, for_export=for_export)
            style.label_axes(ax, "target", "source")

        return sorted(re.findall("<text.*?</text>", render_svg(draw, "name", "title")))

    names = [f"{prefix}{index}" for index in range(20)]
    expected = render_labels(for_export=False)
    assert len(expected) == 42
    assert render_labels(for_export=True) == expected
