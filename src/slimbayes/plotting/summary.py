"""The short summary of a fit for the terminal, notebooks and the report's heading."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field
from html import escape
from typing import Any, Literal

import pandas as pd

from slimbayes.data.labels import format_label, format_labels
from slimbayes.experiments.suggestions import describe_best_experiment
from slimbayes.experiments.summaries import build_shift_table
from slimbayes.factors.regulator_model import has_regulator_model
from slimbayes.factors.summaries import classify_factors
from slimbayes.numerics.arrays import Floats
from slimbayes.plotting import links
from slimbayes.plotting.edge_curves import BY_LEVEL, FORM_THRESHOLD, LINEAR
from slimbayes.plotting.formatting import (
    format_count,
    format_interval,
    format_link,
    truncate_name,
    truncate_names,
)
from slimbayes.plotting.links import DEFAULT_THRESHOLD, HIGH_PROBABILITY
from slimbayes.posterior import Posterior

_MAX_ROWS, _MAX_WARNINGS, _LINE_WIDTH = 8, 4, 88
_MAX_CHANGES = 3

_MODEL_FINDING_KINDS = (
    "incomplete_views",
    "column_types",
    "max_lag",
    "baselines",
    "approximate_zeros",
    "network_mode",
)

Status = Literal["ok", "warning", "error"]


@dataclass(frozen=True)
class Overview:
    """The content of a summary, independent of its output format.

    Attributes
    ----------
    finding, details
        The main result as one sentence, and further sentences about it.
    status, reliability
        The outcome of the convergence diagnostics and checks, as a level and as a sentence.
    header, rows, footer
        The table of the leading edges or factors. `footer` counts the omitted rows.
    model
        Sentences on what was inferred about the model, such as column types and the temperature.
    """

    title: str
    finding: str
    details: list[str]
    status: Status
    reliability: str
    warnings: list[str]
    header: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    footer: str = ""
    model: list[str] = field(default_factory=list)


def build_overview(posterior: Posterior, model_name: str, candidates: Any = None) -> Overview:
    """`candidates` are the variables that an experiment may target; by default, all."""
    schema = posterior.schema
    sizes = [format_count(len(schema.names), "variable"), format_count(posterior.n_rows, "row")]
    if len(schema.groups):
        sizes.append(format_count(len(schema.groups), "group"))
    if posterior.has_time_model and len(schema.series) > 1:
        sizes.append(f"{len(schema.series):,} series")
    if posterior.max_lag:
        sizes.append(f"lags up to {posterior.max_lag}")
    if len(schema.views):
        sizes.append(format_count(len(schema.views), "view"))
    if schema.log_offset is not None:
        sizes.append("on a log scale")
    if posterior.has_edges:
        edges = links.list_edges(posterior)
        finding, details = _describe_network(posterior, edges, candidates)
        header, method = ["edge", "probability", "reverse", "weight (90% interval)"], "edges()"
        rows = [_format_edge_row(edge) for edge in edges.head(_MAX_ROWS).itertuples()]
        if (edges["shape"] != LINEAR).any():
            header.append("shape")
            rows = [[*row, shape] for row, shape in zip(rows, edges["shape"], strict=False)]
        omitted_count = len(edges) - len(rows)
    else:
        fractions = links.compute_variance_fractions(posterior)
        finding, details = _describe_factors(posterior, fractions)
        header, method = ["factor", "variance", "links", "strongest"], "factors()"
        rows = _format_factor_rows(posterior, fractions)
        header[3:3] = ["verdict"] * links.has_verdicts(posterior)
        omitted_count = len(fractions) - len(rows)
    model = [each.message for each in posterior.findings if each.kind in _MODEL_FINDING_KINDS]
    if "temperature" in posterior.summary:
        model.append(_describe_temperature(float(posterior.summary["temperature"])))
    warnings = [each.message for each in posterior.findings if each.level == "warning"]
    status, reliability = _describe_reliability(posterior, len(warnings))
    footer = f"… and {omitted_count:,} more in {method}" if omitted_count else ""
    title = f"{model_name}: {', '.join(sizes)}"
    return Overview(
        title, finding, details, status, reliability, warnings, header, rows, footer, model
    )


def format_text_summary(posterior: Posterior, model_name: str) -> str:
    overview = build_overview(posterior, model_name)
    result = " ".join([overview.finding, *overview.details])
    lines = [overview.title, textwrap.fill(result, _LINE_WIDTH)]
    if overview.rows:
        table = [overview.header, *overview.rows]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines += ["", *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table)]
        if overview.footer:
            lines.append(f"  {overview.footer}")
    if overview.model:
        lines += ["", textwrap.fill(" ".join(overview.model), _LINE_WIDTH)]
    lines += ["", textwrap.fill(overview.reliability, _LINE_WIDTH)]
    for warning in _truncate_warnings(overview.warnings):
        lines.append(
            textwrap.fill(warning, _LINE_WIDTH, initial_indent="- ", subsequent_indent="  ")
        )
    return "\n".join(lines)


def format_html_summary(posterior: Posterior, model_name: str) -> str:
    """Return an HTML fragment that sets no colours, so that it suits any notebook theme."""
    overview = build_overview(posterior, model_name)

    def format_row(cells: list[str], tag: str) -> str:
        elements = (f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells)
        return f"<tr>{''.join(elements)}</tr>"

    table = "".join(format_row(cells, "td") for cells in overview.rows)
    if table:
        table = (
            f"<table>{format_row(overview.header, 'th')}{table}</table>{escape(overview.footer)}"
        )
    items = "".join(f"<li>{escape(each)}</li>" for each in _truncate_warnings(overview.warnings))
    # The classes stop MathJax from typesetting a name such as $x$.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><strong>{escape(overview.title)}</strong>'
        f"<br>{escape(' '.join([overview.finding, *overview.details]))}</p>{table}"
        f"<p>{escape(' '.join(overview.model))}</p>"
        f"<p>{escape(overview.reliability)}</p><ul>{items}</ul></div>"
    )


def _truncate_warnings(warnings: list[str]) -> list[str]:
    if len(warnings) <= _MAX_WARNINGS:
        return warnings
    return [*warnings[:_MAX_WARNINGS], f"… and {len(warnings) - _MAX_WARNINGS} more in check()"]


def _describe_network(
    posterior: Posterior, edges: pd.DataFrame, candidates: Any
) -> tuple[str, list[str]]:
    causes = [_describe_hidden_cause(posterior, i) for i in links.find_reported_factors(posterior)]
    if edges.empty and not causes:
        return "No structure found.", [
            "No two variables are linked with a probability of 0.5.",
            *_describe_changes(posterior),
        ]
    finding = f"Found {format_count(len(edges), 'edge')}"
    if posterior.has_factors:
        finding += (
            f" and {format_count(len(causes), 'hidden cause') if causes else 'no hidden cause'}"
        )
    details = []
    if len(edges):
        subject = _format_subset(
            (edges["probability"] > HIGH_PROBABILITY).sum(), len(edges), "edge"
        )
        details.append(f"{subject} a probability above {HIGH_PROBABILITY}, direction included.")
    if nonlinear_count := (edges["nonlinear_probability"] > FORM_THRESHOLD).sum():
        verb = "is" if nonlinear_count == 1 else "are"
        details.append(f"{format_count(nonlinear_count, 'edge')} {verb} non-linear.")
    details += [each.message for each in posterior.findings if each.kind == "open_directions"]
    details += describe_best_experiment(posterior, candidates) + _describe_changes(posterior)
    return f"{finding}.", details + causes[:_MAX_ROWS]


def _describe_changes(posterior: Posterior) -> list[str]:
    """Name the first changes that the groups make."""
    table = build_shift_table(posterior)
    listed = [
        f"the {row.kind} of {format_label(row.target)} in {format_label(row.group)}"
        for row in table.head(_MAX_CHANGES).itertuples()
    ]
    if len(table) > len(listed):
        listed.append(f"and {len(table) - len(listed):,} more in shifts()")
    return [f"Groups make {format_count(len(table), 'change')}: {', '.join(listed)}."] * bool(
        listed
    )


def _describe_temperature(temperature: float) -> str:
    if temperature == 1:
        return "The temperature is 1, which gives the plain posterior."
    return f"The temperature is {temperature:.3g}; 1 would give the plain posterior."


def _describe_hidden_cause(posterior: Posterior, factor: int) -> str:
    is_child = posterior.summary["loading_probability"].to_numpy()[:, factor] >= DEFAULT_THRESHOLD
    name = format_label(links.get_factor_names(posterior)[factor])
    return f"The hidden cause {name} acts on {format_labels(posterior.schema.names[is_child], 5)}."


def _format_edge_row(edge: Any) -> list[str]:
    probabilities = f"{edge.probability:.2f}", f"{edge.reverse_probability:.2f}"
    weight = "" if edge.shape == BY_LEVEL else format_interval(edge)
    return [format_link(edge), *probabilities, weight]


def _format_subset(count: int, total: int, noun: str) -> str:
    """Return the subject and verb of a sentence about `count` of `total` items."""
    if 0 < count == total:
        return f"The {noun} has" if total == 1 else f"Every {noun} has"
    special_cases = {0: f"No {noun} has", 1: f"One {noun} has"}
    return special_cases.get(count, f"Of these {noun}s, {count:,} have")


def _describe_factors(posterior: Posterior, fractions: Floats) -> tuple[str, list[str]]:
    if not len(fractions):
        return "No structure found.", ["The data support no common factor."]
    subject = format_count(len(fractions), "factor")
    verb = "explains" if len(fractions) == 1 else "explain"
    probability = posterior.summary["loading_probability"].to_numpy()
    is_probable = probability >= DEFAULT_THRESHOLD
    probable_count, high_count = int(is_probable.sum()), int((probability > HIGH_PROBABILITY).sum())
    link_count = format_count(probable_count, "link")
    variable_count = format_count(int(is_probable.any(axis=1).sum()), "variable")
    subset = _format_subset(high_count, probable_count, "link")
    detail = (
        f"The network gives {link_count} to {variable_count}."
        if has_regulator_model(posterior)
        else f"Found {link_count} to {variable_count}. {subset} a probability above "
        f"{HIGH_PROBABILITY}."
    )
    return f"{subject} {verb} {fractions.sum():.0%} of the variance.", [detail]


def _format_factor_rows(posterior: Posterior, fractions: Floats) -> list[list[str]]:
    names, summary, rows = links.get_factor_names(posterior), posterior.summary, []
    for factor in (-fractions).argsort(kind="stable")[:_MAX_ROWS]:
        is_probable = summary["loading_probability"].to_numpy()[:, factor] >= DEFAULT_THRESHOLD
        magnitude = abs(summary["loading_mean"].to_numpy()[:, factor]) * is_probable
        strongest = posterior.schema.names[(-magnitude).argsort()[: min(3, is_probable.sum())]]
        values = [f"{fractions[factor]:.1%}", f"{is_probable.sum():,}"]
        if links.has_verdicts(posterior):
            values.append(str(classify_factors(posterior)[factor]))
        rows.append([truncate_name(names[factor]), *values, ", ".join(truncate_names(strongest))])
    return rows


def _describe_reliability(posterior: Posterior, warning_count: int) -> tuple[Status, str]:
    if posterior.diagnostics.partial:
        return "error", "Do not rely on this fit: sampling was interrupted."
    verdicts = [each.message for each in posterior.findings if each.kind == "factor_reliability"]
    if verdicts and (classify_factors(posterior) != "unstable").any():
        return "warning", f"The chains do not agree on everything. {verdicts[0]}"
    if not posterior.diagnostics.converged:
        return "error", "Do not rely on this fit yet: its chains do not agree."
    basis = "fit needs no sampling" if has_regulator_model(posterior) else "chains agree"
    if warning_count:
        warnings = format_count(warning_count, "warning")
        return "warning", f"Read with care: the {basis}, but the checks gave {warnings}."
    return "ok", f"The {basis}, and the checks gave no warning."
