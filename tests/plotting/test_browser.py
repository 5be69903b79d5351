"""The report in Chromium, opened offline from the file that the test wrote."""

import os
import shutil
from dataclasses import replace
from importlib.util import find_spec
from xml.etree import ElementTree

import handmade
import numpy as np
import pytest
import saved

import slimbayes as sb
from slimbayes.exceptions import Finding
from slimbayes.plotting.report import MAX_DISPLAYED_ROWS, write_report

FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync"]
EDGES = {(0, 1): (1, 0.5), (1, 2): (0.8, 0.1), (0, 3): (0.6, -0.3), (4, 6): (0.3, 9.0)}
PHONE = {"width": 375, "height": 667}
VISIBLE_NETWORK = "#network .viewport:not([hidden])"


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable or not find_spec("playwright"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Playwright and Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=FLAGS)


@pytest.fixture
def open_file(browser):
    """Open a page. On teardown, assert that it logged no error and requested no other URL."""
    context = browser.new_context(offline=True)
    errors, requested_urls, opened_urls = [], set(), set()

    def open_page(path):
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: requested_urls.add(request.url))
        opened_urls.add(path.as_uri())
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert errors == []
    assert requested_urls == opened_urls


@pytest.fixture
def open_report(open_file, tmp_path):
    def open_page(result, **options):
        path = tmp_path / "report.html"
        if hasattr(result, "columns"):
            sb.report_comparison(result, path)
        else:
            write_report(path, result, "Model", {}, **options)
        return open_file(path)

    return open_page


@pytest.fixture
def network_figure_only(monkeypatch):
    monkeypatch.setattr("slimbayes.plotting.report._render_section", lambda *_: [])


@pytest.fixture(scope="module")
def report_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    posterior = handmade.network(handmade.AWKWARD, EDGES)
    posterior = replace(posterior, findings=(Finding("odd", handmade.AWKWARD[-1]),))
    write_report(path, posterior, "DAG", {"order": handmade.AWKWARD})
    return path


@pytest.fixture
def page(open_file, report_path):
    return open_file(report_path)


def get_column(page, header, table="#links"):
    position = page.locator(f"{table} th").all_inner_texts().index(header) + 1
    return page.locator(f"{table} tbody td:nth-child({position})").all_inner_texts()


def get_table_links(page):
    return set(zip(get_column(page, "source"), get_column(page, "target"), strict=True))


def get_highlighted_links(page):
    links = page.locator(f"{VISIBLE_NETWORK} [data-source][display=inline][opacity='1']")
    script = "(links) => links.map(({ dataset }) => [dataset.source, dataset.target])"
    return set(map(tuple, links.evaluate_all(script)))


def get_node(page, name):
    return page.locator(f'{VISIBLE_NETWORK} [data-name="{name}"]')


def is_unobscured(locator):
    return locator.evaluate("""(element) => {
        const { x, y, width, height } = element.getBoundingClientRect();
        return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    }""")


def test_slider_filters_network_and_table(page):
    for threshold, count in [("0.5", 3), ("0.8", 2), ("1", 1), ("0.3", 4), ("0.31", 3)]:
        page.locator("#threshold").fill(threshold)
        assert len(get_table_links(page)) == count
        assert get_highlighted_links(page) == get_table_links(page)


@pytest.mark.usefixtures("network_figure_only")
def test_slider_thresholds_the_displayed_link_probability(open_report):
    edges = {(0, 1): (0.45, 0.4), (1, 0): (0.347, 0.4), (1, 2): (0.497, 0.4)}
    page = open_report(handmade.network(list("abc"), edges))
    assert page.locator("h1").inner_text() == "Found 1 edge."
    assert get_column(page, "forward") == ["0.45"]
    expected = {"0.49": ["0.80", "0.49"], "0.5": ["0.80"], "0.8": ["0.80"], "0.81": []}
    for threshold, probabilities in expected.items():
        page.locator("#threshold").fill(threshold)
        assert get_column(page, "link probability") == probabilities
        assert len(get_highlighted_links(page)) == len(probabilities)


def test_table_sorts_numerically(page):
    page.locator("#threshold").fill("0.1")
    ascending = ["a/b", "=A1", "$x^$", handmade.AWKWARD[-1]]
    for expected in (ascending, ascending[::-1]):
        page.locator("#links").get_by_role("button", name="weight").click()
        assert get_column(page, "target") == expected


def test_click_and_filter_share_one_selection(page):
    page.locator("#filter").fill("=a")
    assert get_table_links(page) == get_highlighted_links(page) == {("$x^$", "=A1")}
    get_node(page, "a/b").click()
    assert page.locator("#filter").input_value() == "a/b"
    assert get_table_links(page) == get_highlighted_links(page) == {("<b>", "a/b")}
    page.locator("#links").get_by_role("button", name="<b>").click()
    assert get_table_links(page) == get_highlighted_links(page) == {("<b>", "a/b"), ("<b>", "$x^$")}
    assert page.locator("#match-count").inner_text() == "2 links"
    get_node(page, "<b>").click()
    assert page.locator("#filter").input_value() == ""
    assert len(get_table_links(page)) == len(get_highlighted_links(page)) == 3


def test_selection_is_reachable_by_keyboard(page):
    page.locator("#network .download").focus()
    for key in ("Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert get_node(page, "=A1").get_attribute("aria-pressed") == "true"
    assert get_table_links(page) == {("$x^$", "=A1")}
    page.keyboard.press("Escape")
    assert len(get_table_links(page)) == 3
    page.locator("#links").get_by_role("button", name="a/b").focus()
    for expected_count in (1, 3):  # The second key press needs the focus to have been restored.
        page.keyboard.press("Enter")
        assert len(get_table_links(page)) == expected_count


@pytest.mark.usefixtures("network_figure_only")
def test_selection_scrolls_to_its_node(open_report):
    page = open_report(handmade.random_network(40, 60))
    page.set_viewport_size(PHONE)
    page.locator("#network .enlarge").click()
    nodes = page.locator(f"{VISIBLE_NETWORK} [data-name]")
    boxes = nodes.evaluate_all("(nodes) => nodes.map((node) => node.getBoundingClientRect())")
    node = nodes.nth(int(np.argmax([box["x"] + box["y"] for box in boxes])))
    assert not is_unobscured(node)
    page.locator("#filter").fill(node.get_attribute("data-name"))
    assert is_unobscured(node)


def test_saved_svg_keeps_threshold_and_highlight(page, open_file, tmp_path):
    page.locator("#threshold").fill("0.7")
    get_node(page, "=A1").click()
    with page.expect_download() as download:
        page.locator("#network .download").click()
    assert download.value.suggested_filename == "network.svg"
    download.value.save_as(tmp_path / "network.svg")
    assert ElementTree.parse(tmp_path / "network.svg").getroot().tag.endswith("}svg")
    styles = open_file(tmp_path / "network.svg").evaluate("""() => Object.fromEntries(
        [...document.querySelectorAll("[data-target]")].map((link) =>
            [link.dataset.target, [getComputedStyle(link).display, getComputedStyle(link).opacity]])
    )""")
    assert styles == {"=A1": ["inline", "1"], "$x^$": ["inline", "0.1"], "a/b": ["none", "0.1"]}


@pytest.mark.usefixtures("network_figure_only")
def test_filter_searches_links_beyond_the_displayed_rows(open_report):
    posterior = handmade.network(
        [f"gene{index}" for index in range(520)], {}, hidden=[range(520)] * 6
    )
    posterior.summary["loading_mean"][-1] *= 0.5  # Its six links rank last of 3,120.
    page = open_report(replace(posterior, draws=posterior.draws.drop_vars("weight")))
    assert page.locator("#match-count").inner_text() == "3,120 links"
    assert len(get_column(page, "target")) == MAX_DISPLAYED_ROWS
    assert "gene519" not in get_column(page, "target")
    page.locator("#filter").fill("gene519")
    assert get_column(page, "target") == ["gene519"] * 6


@pytest.mark.usefixtures("network_figure_only")
def test_filter_prefers_an_exact_name(open_report):
    names = ["factor1", "factor10", "Factor1", "cell size", "y"]
    page = open_report(handmade.network(names, {(node, 4): (1, 0.5) for node in range(4)}))
    expected = {
        "factor1": {"factor1"},
        "Factor1": {"Factor1"},
        "FACTOR10": {"factor10"},
        "fact": set(names[:3]),
        "cell size": {"cell size"},
        '"cell size" y': {"cell size"},
        "factor1 factor10": set(),
    }
    for query, sources in expected.items():
        page.locator("#filter").fill(query)
        assert set(get_column(page, "source")) == sources, query


@pytest.mark.usefixtures("network_figure_only")
def test_filter_matches_a_prior_network_status(open_report):
    posterior = handmade.network(list("abc"), {}, hidden=[(0, 1, 2)])
    prior_weight = ("variable", "regulator"), np.array([[1.0], [-1.0], [0.0]])
    summary = posterior.summary.assign(network_weight=prior_weight, network_signed=True)
    page = open_report(
        replace(posterior, draws=posterior.draws.drop_vars("weight"), summary=summary)
    )
    for query, target in {"supported": "a", "opposed": "b", '"hidden 1" added': "c"}.items():
        page.locator("#filter").fill(query)
        assert get_table_links(page) == get_highlighted_links(page) == {("hidden 1", target)}


def test_reference_is_shown_and_filterable(open_report):
    reference = [("a", "b"), ("d", "a"), ("e", "f")]
    page = open_report(handmade.network(list("abcdefg"), EDGES), reference=reference)
    assert "1 right, 1 reversed, 1 false, 1 missed" in page.locator("#finding").inner_text()
    assert page.locator("#reference figure svg:visible").count() == 2
    columns = [get_column(page, name, "#differences") for name in ("source", "target", "outcome")]
    expected = [("b", "c", "false"), ("a", "d", "reversed"), ("e", "f", "missed")]
    assert list(zip(*columns, strict=True)) == expected
    page.locator("#filter").fill("reversed")
    assert get_table_links(page) == {("a", "d")}


def test_names_stay_visible_when_a_table_scrolls_at_375_pixels(page):
    page.set_viewport_size(PHONE)
    cells = page.locator("#links tbody tr").first.locator("td")
    cells.last.scroll_into_view_if_needed()
    assert page.locator("#links .scroll").evaluate("(element) => element.scrollLeft") > 100
    assert all(map(is_unobscured, (cells.nth(0), cells.nth(1), cells.last)))


@pytest.mark.parametrize(
    ("rows", "expected"),
    [([0, 1, 2, 3], ["first choice", "tied", "worse", "failed"]), ([1, 2], ["best", "worse"])],
)
def test_only_a_shared_top_score_is_marked_as_tied(open_report, rows, expected):
    page = open_report(handmade.comparison().iloc[rows])
    assert get_column(page, "result", "#ranking") == expected
    assert "tied" not in page.locator("#ranking th").all_inner_texts()
    assert ("tied" in page.locator("svg text").all_text_contents()) == ("tied" in expected)


def test_headline_and_table_count_the_same_hidden_causes(open_report):
    posterior = handmade.network(list("abcd"), {}, hidden=[(0, 1), (2, 3)])
    posterior.summary["loading_probability"][:, 1] *= 0.3
    page = open_report(posterior)
    assert page.locator("h1").inner_text() == "Found 0 edges and 1 hidden cause."
    assert get_column(page, "name", "#factors") == ["hidden 1"]
    assert "Not counted: 1 candidate" in page.locator("#factors").inner_text()
    assert "hidden 2" not in page.locator("#loadings text").all_text_contents()


def test_names_are_not_parsed_as_markup(page):
    assert page.locator("img, b").count() == 0
    assert page.locator("script:not([type='application/json'])").count() == 1
    assert handmade.AWKWARD[-1] in page.locator("#reliability").inner_text()
    texts = page.locator(f"{VISIBLE_NETWORK} [data-name] text").all_text_contents()
    assert texts[:-1] == handmade.AWKWARD[:-1]
    tooltips = page.locator(f"{VISIBLE_NETWORK} [data-source] > title").all_text_contents()
    assert tooltips[0].startswith("<b> → $x^$\nprobability 1.00\nweight ")


LIST_CLIPPED_TEXTS = """() => [...document.querySelectorAll(".viewport:not([hidden]) text")]
  .filter((text) => {
    const [a, b] = [text, text.ownerSVGElement].map((each) => each.getBoundingClientRect());
    return Math.max(b.left - a.left, a.right - b.right, b.top - a.top, a.bottom - b.bottom) > 1;
  }).map((text) => text.textContent)"""


@pytest.mark.parametrize("name", [*saved.MODELS, "comparison"])
def test_report_has_no_clipped_text_and_fits_375_pixels(open_file, tmp_path, name):
    path = tmp_path / "report.html"
    if name == "comparison":
        sb.report_comparison(handmade.comparison(), path)
    else:
        path.write_text(saved.render_report(name), encoding="utf-8")
    page = open_file(path)
    assert page.locator("figure .download:visible").count() > 0  # The script ran to completion.
    assert page.evaluate(LIST_CLIPPED_TEXTS) == []
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
