"""The report's tables, formatted as text."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from slimbayes.dag.reference import Agreement
from slimbayes.experiments.suggestions import list_useful_experiments
from slimbayes.experiments.summaries import build_shift_table
from slimbayes.factors.regulator_model import has_regulator_model
from slimbayes.factors.summaries import build_factor_table, classify_factors
from slimbayes.factors.view_variance import compute_view_variance
from slimbayes.mcmc.diagnostics import MAX_PROBABILITY_ERROR, MAX_RHAT, MIN_ESS
from slimbayes.plotting import links
from slimbayes.plotting.formatting import (
    format_count,
    format_name,
    format_number,
    format_probability,
)
from slimbayes.posterior import Posterior

_MAX_ASSOCIATIONS, _MAX_SHIFTS, _MAX_EXPERIMENTS = 200, 200, 5
_PROBABILITY_COLUMNS = (
    "probability",
    "link_probability",
    "cut_probability",
    "difference_probability",
    "forward",
    "reverse",
    "from_data",
    "stability",
)


@dataclass(frozen=True)
class ReportTable:
    """A formatted table. Its first `name_count` columns stay visible when it scrolls sideways."""

    title: str
    header: list[str]
    is_numeric: list[bool]
    rows: list[tuple[str, ...]]
    caption: str
    name_count: int = 1


def format_link_table(
    posterior: Posterior, min_probability: float, agreement: Agreement | None = None
) -> ReportTable:
    """List every edge and loading that reaches `min_probability`.

    The page's script relies on the first two columns being the source and the target, and on the
    column `link_probability`. It treats the other text columns as statuses.
    """
    parts = [links.list_edges(posterior, min_probability)] if posterior.has_edges else []
    if posterior.has_factors:
        parts.append(links.list_loadings(posterior, min_probability))
    table = links.concatenate_links(parts)
    table = table.iloc[np.argsort(-table["link_probability"].round(2).to_numpy(), kind="stable")]
    frame = table[["source", "target", "link_probability"]].copy()
    units = "the data's units" if posterior.schema.log_offset is None else "units of the logarithms"
    caption = f"Weights and their 90% intervals are in {units}, given that the link exists."
    if posterior.has_edges:
        frame["forward"], frame["reverse"] = table["probability"], table["reverse_probability"]
        direction = np.where(table["direction_known"], "known", "undecided")
        frame["direction"] = np.where(frame["reverse"].isna(), "hidden cause", direction)
        caption = f"The link probability is the sum of forward and reverse. {caption}"
    if posterior.max_lag:
        names = links.get_node_names(posterior)
        table["source"] = frame["source"] = names[table["source_variable"]]
        frame.insert(2, "lag", table["lag"])
    if posterior.has_mechanisms:
        frame["shape"] = table["shape"]
        caption += (
            " A weight is the average slope of the target's mean, which can be near 0 for a "
            "strong non-monotonic edge. An edge with a categorical end has no single weight."
        )
    if has_regulator_model(posterior):
        caption = f"The weights are the prior network's, scaled to {units}. Its links are assumed."
    if "network_weight" in posterior.summary:
        from slimbayes.factors.network_links import build_network_link_table

        frame["prior_network"] = _lookup_links(table, build_network_link_table(posterior), "status")
    if agreement is not None:
        frame["reference"] = _lookup_links(table, agreement.edges, "outcome")
    frame = frame.join(table[["weight", "lower", "upper"]])
    return _format_table("Edges" if posterior.has_edges else "Loadings", frame, caption, 2)


def _lookup_links(table: pd.DataFrame, other: pd.DataFrame, column: str) -> list[str]:
    """Return `other[column]` for each (source, target) of `table`, or "" if `other` lacks it."""
    values = dict(
        zip(zip(other["source"], other["target"], strict=True), other[column], strict=True)
    )
    return [values.get(pair, "") for pair in zip(table["source"], table["target"], strict=True)]


def format_estimate_table(table: pd.DataFrame) -> ReportTable:
    caption = (
        "The change in the outcome's mean, or in the probability of its level, between two "
        "interventions on the treatment. The probability is that of a causal path."
    )
    return _format_table("Requested effects", table, caption, 2)


def format_shift_table(posterior: Posterior) -> ReportTable | None:
    frame = build_shift_table(posterior).sort_values("probability", ascending=False, kind="stable")
    caption = (
        "The variables whose equation a group changes, relative to the largest group without "
        "experiments. The shift is that of the mean given the parents, with its 90% interval. A "
        "cut is a hard intervention. The role is that in the group's named experiment."
    )
    if len(frame) > _MAX_SHIFTS:
        caption += f" These are the {_MAX_SHIFTS} most probable of {len(frame):,}."
    frame = frame[:_MAX_SHIFTS]
    return _format_table("Changes between groups", frame, caption, 2) if len(frame) else None


def format_experiment_table(posterior: Posterior, candidates: Any = None) -> ReportTable | None:
    frame = list_useful_experiments(posterior, candidates)[:_MAX_EXPERIMENTS]
    caption = (
        "The variables that would be most informative to set from outside. The information about "
        "the graph is in bits, and assumes a large experiment. The last column is the expected "
        "number of undecided edges that it orients."
    )
    return _format_table("Next experiments", frame, caption) if len(frame) else None


def format_comparison_of_groups(table: pd.DataFrame, labels: tuple[Any, Any]) -> ReportTable:
    first, second = map(format_name, labels)
    caption = (
        f"Weight a is that in {first}, and weight b that in {second}. The interval is of b - a."
    )
    frame = table.drop(columns=["probability", "reverse_probability"])
    return _format_table("Comparison of two groups", frame, caption, 2)


def format_reference_table(agreement: Agreement) -> ReportTable:
    names = {"probability": "forward", "reverse_probability": "reverse"}
    frame = agreement.edges.rename(columns=names)
    frame = frame.loc[frame["outcome"] != "right", ["source", "target", "outcome", *names.values()]]
    caption = "Missed edges have the direction of the reference, and the others that of the fit."
    return _format_table("Differences from the reference", frame, caption, 2)


def format_factor_table(posterior: Posterior) -> ReportTable:
    frame = build_factor_table(posterior).rename(columns={"n_loadings": "links"})
    caption = "From data is 1 minus the mean posterior variance of the scores; 0 is the prior."
    if has_regulator_model(posterior):
        frame = frame.drop(columns=["stability", "rhat"])
    if "stability" in frame:
        caption += " Stability is 1 if every chain found the same factor."
    if links.has_verdicts(posterior):
        frame["verdict"] = classify_factors(posterior)
        caption += " A converged factor may be used; a stable one, except for its intervals."
    if "curve" in posterior.draws:
        from slimbayes.factors.trajectories import build_length_scale_table

        frame = frame.join(build_length_scale_table(posterior)[["length_scale", "smooth"]])
        caption += " Length scales are in the units of the times, or in days for dates."
    reported = frame.iloc[links.find_reported_factors(posterior)]
    if omitted_count := len(frame) - len(reported):
        candidates = format_count(omitted_count, "candidate")
        caption += f" Not counted: {candidates} without a link of probability 0.5 or more."
    title = "Hidden causes" if posterior.has_edges else "Factors"
    return _format_table(title, reported.rename(index=str).reset_index(names="name"), caption)


def format_view_table(posterior: Posterior) -> ReportTable:
    fractions = compute_view_variance(posterior).T
    rows = [
        (format_name(name), *(f"{value:.1%}" for value in values))
        for name, values in [*fractions.iterrows(), ("all factors", fractions.sum())]
    ]
    header = ["factor", *map(format_name, fractions.columns)]
    is_numeric = [False] + [True] * fractions.shape[1]
    caption = "Each figure is a mean over the view's variables."
    return ReportTable("Variance explained by view", header, is_numeric, rows, caption)


def format_association_table(posterior: Posterior, annotations: Any) -> ReportTable:
    from slimbayes.factors.associations import build_association_table  # scipy.stats is slow.

    table = build_association_table(posterior, annotations, links.DEFAULT_LEVEL)
    caption = (
        "Correlations of the posterior mean scores, with 90% intervals that assume independent "
        "rows. The q-value is the false discovery rate over all pairs."
    )
    if len(table) > _MAX_ASSOCIATIONS:
        caption += f" These are the {_MAX_ASSOCIATIONS} strongest of {len(table):,}."
    frame = table.head(_MAX_ASSOCIATIONS).rename(columns={"n_rows": "rows"})
    return _format_table("Associations", frame, caption, 2)


def format_convergence_table(posterior: Posterior) -> ReportTable:
    diagnostics = posterior.diagnostics
    ess = f"{diagnostics.ess:,.0f}" if np.isfinite(diagnostics.ess) else "n/a"
    rows = [
        ("Largest R-hat", f"{diagnostics.rhat:.3f}", f"below {MAX_RHAT}"),
        ("Smallest effective sample size", ess, f"above {MIN_ESS}"),
        (
            "Largest Monte Carlo error of a probability",
            f"{diagnostics.probability_error:.3f}",
            f"below {MAX_PROBABILITY_ERROR}",
        ),
    ]
    chains = format_count(diagnostics.chains, "chain")
    sweeps = format_count(diagnostics.sweeps, "sweep")
    caption = (
        f"{chains} of {sweeps}, with {format_count(diagnostics.draws, 'draw')} kept from each."
    )
    if has_regulator_model(posterior):
        caption = "The posterior has a closed form, so nothing was sampled."
    frame = pd.DataFrame(rows, columns=["diagnostic", "value", "expected"])
    return _format_table("Convergence", frame, caption)


def classify_models(table: pd.DataFrame) -> list[str]:
    """Label each row of a comparison "best", "first choice", "tied", "worse" or "failed".

    The `tied` column is also true for the highest score, so a tie needs two such rows.
    """
    if {"elpd", "diff", "diff_se", "tied"} - set(getattr(table, "columns", ())) or table.empty:
        raise ValueError("table must be the result of slimbayes.compare, with all its columns.")
    results = np.select([table["elpd"].isna(), table["tied"]], ["failed", "tied"], "worse").tolist()
    if "tied" in results:
        results[results.index("tied")] = "best" if results.count("tied") == 1 else "first choice"
    return list(results)


def format_comparison_table(table: pd.DataFrame) -> ReportTable:
    caption = (
        "elpd is the log predictive density, summed over the held-out rows; higher is better. "
        "diff is its difference from the highest, and se is a standard error."
    )
    frame = pd.DataFrame(table).drop(columns="tied").rename(index=str).reset_index(names="model")
    frame.insert(1, "result", classify_models(table))
    return _format_table("Ranking", frame, caption)


def _format_table(
    title: str, frame: pd.DataFrame, caption: str, name_count: int = 1
) -> ReportTable:
    frame = frame.astype(dict.fromkeys(frame.columns[:name_count], object))
    columns = [_format_column(str(name), column) for name, column in frame.items()]
    header = [str(name).replace("_", " ") for name in frame.columns]
    is_numeric = [dtype.kind in "iufm" for dtype in frame.dtypes]
    rows = list(zip(*columns, strict=True))
    return ReportTable(title, header, is_numeric, rows, caption, name_count)


def _format_column(name: str, column: pd.Series) -> list[str]:
    if column.dtype.kind == "b":
        return ["yes" if value else "no" for value in column]
    if column.dtype.kind == "m":
        return [f"{format_number(days)} days" for days in column / pd.Timedelta(days=1)]
    if column.dtype.kind in "iu":
        return [f"{value:,}" for value in column]
    if column.dtype.kind != "f":
        return ["" if value is None else format_name(value) for value in column]
    if name == "variance_explained":
        return [f"{value:.1%}" for value in column]
    format_value = format_probability if name in _PROBABILITY_COLUMNS else format_number
    return ["" if math.isnan(value) else format_value(value) for value in column.tolist()]


def list_settings(
    posterior: Posterior, model_name: str, params: Mapping[str, Any]
) -> dict[str, Any]:
    """Return what reproduces the fit from the data. The seed replaces ``random_state=None``."""
    schema = posterior.schema
    targets: dict[Any, list[Any]] = {}
    for group, name in zip(schema.target_groups, schema.target_names, strict=True):
        targets.setdefault(group, []).append(name)
    fit_arguments = {
        "groups": list(schema.group_columns) or _describe_labels(schema.groups),
        "interventions": targets or list(schema.intervention_columns),
        "times": list(schema.time_columns) or ("given as values" if schema.time_axis else None),
        "series": list(schema.series_columns) or _describe_labels(schema.series),
        "covariates": list(schema.covariate_columns),
        "layer": schema.layer,
        "columns left out": list(schema.left_out),
    }
    settings = {"slimbayes": posterior.version, "model": model_name, "random_state": posterior.seed}
    ignored = ("random_state", "n_jobs", "progress")  # The last two do not affect the draws.
    settings |= {name: value for name, value in params.items() if name not in ignored}
    return settings | {name: value for name, value in fit_arguments.items() if value}


def _describe_labels(labels: pd.Index) -> str:
    return f"{len(labels):,}, given as values" if len(labels) else ""


def format_setting(value: Any) -> str:
    if isinstance(value, pd.DataFrame):
        return f"a table of {format_count(len(value), 'row')}"
    formatter = reprlib.Repr()
    formatter.maxlist = formatter.maxtuple = formatter.maxdict = formatter.maxset = 60
    formatter.maxstring = formatter.maxother = 400
    return value if isinstance(value, str) else formatter.repr(value)
