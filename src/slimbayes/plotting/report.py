"""A self-contained HTML page about a fit or a comparison. It holds summaries, never the data."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib import resources
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup, escape

from slimbayes import __version__
from slimbayes.dag.reference import compare_with_reference
from slimbayes.experiments.summaries import compare_groups
from slimbayes.factors.regulator_model import has_regulator_model
from slimbayes.io.atomic import PathLike, replace_atomically
from slimbayes.plotting import links, tables
from slimbayes.plotting.figures.intervals import draw_comparison
from slimbayes.plotting.formatting import format_count
from slimbayes.plotting.kinds import KINDS, list_available_kinds
from slimbayes.plotting.summary import Overview, build_overview
from slimbayes.plotting.svg_export import render_svg
from slimbayes.posterior import Posterior

#: The lower bound of the page's probability slider.
MIN_THRESHOLD = 0.1
#: The page holds every link, and displays this many of those that match the filter.
MAX_DISPLAYED_ROWS = 500
# A factor model with more links than this is shown as a heat map only.
_MAX_FACTOR_NETWORK_LINKS = 300
# Curves are the slowest figure, so the report of a network with more variables draws fewer.
_MAX_SMALL_NETWORK, _LARGE_NETWORK_CURVES = 25, 6

#: Keyed by (has_edges, has_factors).
_ASSUMPTIONS = {
    (True, False): "The probabilities assume {}no feedback, and that every common cause is in the "
    "table.",
    (True, True): "The probabilities assume {}no feedback. If the data cannot distinguish an edge "
    "from a hidden cause, the probability is split between them.",
    (False, True): "The probabilities assume that each variable, or the latent value behind a "
    "discrete one, is a linear combination of the factors plus independent noise. A factor "
    "describes shared variation and need not be a cause.",
}


@dataclass(frozen=True)
class ReportFigure:
    """`low_threshold_svg` replaces `svg` while the slider is below its default value."""

    name: str
    title: str
    caption: str
    svg: Markup
    low_threshold_svg: Markup | None = None


def write_report(
    path: PathLike,
    posterior: Posterior,
    model_name: str,
    params: Mapping[str, Any],
    groups: Any = None,
    reference: Any = None,
    estimates: pd.DataFrame | None = None,
    annotations: Any = None,
    compared_groups: tuple[Any, Any] | None = None,
    candidates: Any = None,
) -> None:
    """Write the report of a fit to `path`.

    `groups`, one label for each training row, colours the scores. `reference`, a network in any
    form that ``against`` accepts, adds a section that compares the edges with it. `estimates`
    is a table of requested effects, and `annotations` are correlated with the factors.
    `compared_groups` are two groups to compare, and `candidates` are those of an experiment.
    """
    agreement = None
    if annotations is not None and not posterior.has_factors:
        raise ValueError("annotations need a fit with factors: Factors or Hybrid.")
    if reference is not None:
        links.require_edges(posterior)
        agreement = compare_with_reference(posterior, reference, links.DEFAULT_THRESHOLD)
    link_table = tables.format_link_table(posterior, MIN_THRESHOLD, agreement)
    factors = links.get_factor_names(posterior)[links.find_reported_factors(posterior)]
    options = {"groups": groups, "reference": reference, "annotations": annotations}
    if len(factors) < len(links.get_factor_names(posterior)):
        options["factors"] = factors
    group_tables = []
    if posterior.has_edges:
        group_tables = [
            tables.format_shift_table(posterior),
            tables.format_experiment_table(posterior, candidates),
        ]
    if compared_groups is not None:
        options["a"], options["b"] = compared_groups
        comparison = compare_groups(posterior, *compared_groups)
        group_tables.insert(1, tables.format_comparison_of_groups(comparison, compared_groups))
    reference_figures = _render_section(posterior, "reference", options)
    if reference is not None:
        reference_figures.insert(0, _render_reference_network(posterior, reference))
    has_view_table = len(factors) and len(posterior.schema.views)
    _write_page(
        path,
        overview=build_overview(posterior, model_name, candidates),
        assumptions=_describe_assumptions(posterior, params),
        has_edges=posterior.has_edges,
        network=_render_network(posterior, link_table),
        link_table=link_table,
        group_tables=[table for table in group_tables if table],
        estimate_table=None if estimates is None else tables.format_estimate_table(estimates),
        slider={"min": MIN_THRESHOLD, "default": links.DEFAULT_THRESHOLD},
        agreement=agreement,
        reference_figures=reference_figures,
        reference_table=tables.format_reference_table(agreement) if agreement else None,
        factor_table=tables.format_factor_table(posterior) if len(factors) else None,
        view_table=tables.format_view_table(posterior) if has_view_table else None,
        association_table=(
            tables.format_association_table(posterior, annotations)
            if annotations is not None and len(factors)
            else None
        ),
        result_figures=_render_section(posterior, "results", options),
        findings=posterior.findings,
        convergence_table=tables.format_convergence_table(posterior),
        check_figures=_render_section(posterior, "checks", options),
        settings=tables.list_settings(posterior, model_name, params),
    )


def _describe_assumptions(posterior: Posterior, params: Mapping[str, Any]) -> str:
    if has_regulator_model(posterior):
        return (
            "The activities assume that every link of the prior network exists with its listed "
            "sign and relative weight. An activity describes its targets and need not be a cause."
        )
    is_adaptive = params.get("mechanism") == "adaptive" and params.get("search") != "factor"
    is_linear = not is_adaptive or params.get("noise") in ("laplace", "student")
    template = _ASSUMPTIONS[posterior.has_edges, posterior.has_factors]
    if posterior.max_lag:
        template = template.replace("no feedback", "no feedback within one time step")
    return template.format("linear effects and " * is_linear)


def _render_section(
    posterior: Posterior, section: str, options: Mapping[str, Any]
) -> list[ReportFigure]:
    """Render the figures of `section`, passing each the `options` that it accepts."""
    figures = []
    for name in list_available_kinds(posterior):
        kind = KINDS[name]
        has_option = kind.required_option is None or options[kind.required_option] is not None
        if kind.section == section and has_option and kind.is_reported(posterior):
            accepted = {key: value for key, value in options.items() if key in kind.option_names}
            if name == "mechanisms" and len(posterior.schema.names) > _MAX_SMALL_NETWORK:
                accepted["top"] = _LARGE_NETWORK_CURVES
            figures.append(_render_figure(posterior, name, name, **accepted))
    return figures


def _render_figure(posterior: Posterior, kind: str, name: str, **options: Any) -> ReportFigure:
    entry = KINDS[kind]
    svg = render_svg(partial(entry.draw, posterior, **options), name, entry.title)
    return ReportFigure(name, entry.title, entry.caption, Markup(svg))


def _render_network(posterior: Posterior, link_table: tables.ReportTable) -> ReportFigure | None:
    """Improbable links get a second layout, so that they do not affect the default one."""
    column = link_table.header.index("link probability")
    probabilities = [float(row[column]) for row in link_table.rows]
    if not posterior.has_edges and not 0 < len(probabilities) <= _MAX_FACTOR_NETWORK_LINKS:
        return None
    figure = _render_figure(posterior, "network", "network")
    if posterior.max_lag:
        figure = replace(figure, caption=figure.caption.replace("A number", "A number in brackets"))
    if min(probabilities, default=1) >= links.DEFAULT_THRESHOLD:
        return figure
    second = _render_figure(posterior, "network", "low-threshold", min_probability=MIN_THRESHOLD)
    return replace(figure, low_threshold_svg=second.svg)


def _render_reference_network(posterior: Posterior, reference: Any) -> ReportFigure:
    return replace(
        _render_figure(posterior, "network", "reference-network", reference=reference),
        title="Edges by outcome",
        caption="The fit's edges with a link probability of 0.5 or more, and the reference's "
        "edges that it misses.",
    )


def report_comparison(table: pd.DataFrame, path: PathLike) -> None:
    """Write one self-contained HTML page about a comparison of models.

    Parameters
    ----------
    table
        The result of `compare`.
    path
        The file to write, such as ``report.html``.
    """
    title = "Held-out scores"
    caption = (
        "A model whose interval reaches 0 cannot be distinguished from the one with the highest "
        "score. Among tied models, the most restricted is the first choice."
    )
    svg = Markup(render_svg(partial(draw_comparison, table), "comparison", title))
    statuses = table.get("status", pd.Series("ok", table.index))
    warnings = [f"{name}: {status}" for name, status in statuses.items() if status != "ok"]
    reliability = "Every model converged on every fold."
    if warnings:
        reliability = (
            f"Read with care: {format_count(len(warnings), 'model')} failed or did not converge."
        )
    verdict = table.attrs.get("verdict", f"{table.index[0]} ranks first.")
    finding, *details = re.split(r"(?<=\.) ", verdict, maxsplit=1)
    heading = f"Comparison of {format_count(len(table), 'model')} on held-out rows"
    _write_page(
        path,
        overview=Overview(
            heading, finding, details, "warning" if warnings else "ok", reliability, warnings
        ),
        assumptions="A score measures how well a model predicts held-out rows. The best of these "
        "models may still fit poorly, so also read its checks.",
        result_figures=[ReportFigure("comparison", title, caption, svg)],
        ranking_table=tables.format_comparison_table(table),
        settings={"slimbayes": __version__} | table.attrs.get("settings", {}),
    )


def _write_page(path: PathLike, **context: Any) -> None:
    assets = resources.files("slimbayes.plotting") / "assets"
    template, style, script = (
        (assets / f"report.{suffix}").read_text(encoding="utf-8")
        for suffix in ("html", "css", "js")
    )
    # The Content Security Policy allows only the script with this hash, and no network request.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"format_code": _format_code, "format_setting": tables.format_setting}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    context |= {"style": Markup(style), "script": Markup(script), "digest": digest}
    page = environment.from_string(template).render(context, max_rows=MAX_DISPLAYED_ROWS)
    with replace_atomically(path) as temporary:
        temporary.write_text(page, encoding="utf-8")


def _format_code(message: str) -> Markup:
    """Escape `message`, and convert spans between backticks to ``<code>`` elements."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(message))))
