"""Convergence diagnostics, residual checks and agreement with a reference network."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from slimbayes.dag.reference import compare_with_reference
from slimbayes.data.column_types import CATEGORICAL
from slimbayes.numerics.arrays import Ints
from slimbayes.plotting import style
from slimbayes.plotting.canvas import Canvas
from slimbayes.plotting.figures.selection import select_labels
from slimbayes.plotting.formatting import format_number, truncate_name
from slimbayes.plotting.links import get_factor_names
from slimbayes.posterior import Posterior
from slimbayes.predictive.checks import MAX_ROWS
from slimbayes.predictive.dependence import compute_critical_z

_MAX_DRAWS, _MAX_CANDIDATE_LOADINGS = 250, 2000


class _Trace(NamedTuple):
    title: str
    quantity: str
    draws: NDArray[Any]  # (chain, draw)


def draw_traces(
    posterior: Posterior, canvas: Canvas, *, variables: Any = None, top: int = 6
) -> None:
    """Draw the link counts, then the standardised parameters on which the chains differ most."""
    selected = select_labels(posterior.schema.names, variables)
    counts, families, posterior = [], [], posterior.unrolled
    if posterior.has_edges:
        counts.append(_Trace("edges", "count", np.count_nonzero(posterior.draws["weight"], axis=2)))
        families.append(_list_weight_traces(posterior, selected, top))
    if len(get_factor_names(posterior)):
        loading_count = np.count_nonzero(posterior.draws["loading"], axis=(2, 3))
        if "loading_threshold" not in posterior.summary:  # Otherwise no loading is exactly 0.
            counts.append(_Trace("loadings", "count", loading_count))
        families.append(_list_loading_traces(posterior, selected, top))
    families.append(_list_noise_traces(posterior, selected, top))
    interleaved = [family[rank] for rank in range(top) for family in families if rank < len(family)]
    traces = ((counts if variables is None else []) + interleaved)[:top]
    if not traces:
        return canvas.draw_message("These variables have no parameter to trace.")

    chain_count, draw_count = posterior.draws.sizes["chain"], posterior.draws.sizes["draw"]
    colors = style.CATEGORY_COLORS[:chain_count]
    steps = np.arange(0, draw_count, math.ceil(draw_count / _MAX_DRAWS))
    for ax, trace in zip(canvas.create_grid(len(traces), 150, 70), traces, strict=True):
        for chain, color in zip(trace.draws, colors, strict=False):
            ax.plot(steps, chain[steps], color=color, linewidth=0.6, alpha=0.8)
        ax.margins(x=0)
        if trace.quantity == "count":  # A range of at least 4 keeps the ticks at integers.
            lower = max(trace.draws.min() - 2, 0)
            ax.set_ylim(lower - 0.2, max(trace.draws.max() + 2, lower + 4))
        style.label_axes(ax, "draw", trace.quantity, trace.title)
    for index, color in enumerate(colors):
        canvas.legend.append(style.create_legend_handle(f"chain {index + 1}", color))
    if chain_count > len(colors):
        canvas.notes.append(f"The first {len(colors)} of {chain_count} chains.")


def _find_worst_mixing(draws: NDArray[Any], count: int) -> Ints:
    """Rank the last axis of (chain, draw, parameter) by between-half-chain over total variance."""
    half = draws.shape[1] // 2
    means = np.r_[draws[:, :half].mean(axis=1), draws[:, half:].mean(axis=1)]
    return np.argsort(-means.var(axis=0) / (draws.var(axis=(0, 1)) + 1e-12))[:count]


def _list_noise_traces(posterior: Posterior, selected: Ints, top: int) -> list[_Trace]:
    draws = posterior.draws["noise_sd"].to_numpy()
    selected = selected[np.ptp(draws[..., selected], axis=(0, 1)) > 0]  # It can be fixed by type.
    draws = draws[..., selected]
    names = posterior.schema.names[selected]
    return [
        _Trace(truncate_name(names[index]), "noise sd", draws[..., index])
        for index in _find_worst_mixing(draws, top)
    ]


def _list_weight_traces(posterior: Posterior, selected: Ints, top: int) -> list[_Trace]:
    source, target = (posterior.summary[end].to_numpy() for end in ("edge_source", "edge_target"))
    is_probable = posterior.summary["edge_probability"].to_numpy()[source, target] >= 0.3
    has_weight = posterior.schema.column_types != CATEGORICAL
    is_selected = np.isin(source, selected) | np.isin(target, selected)
    edges = np.flatnonzero(is_probable & is_selected & has_weight[source] & has_weight[target])
    draws, names = posterior.draws["weight"].to_numpy()[..., edges], posterior.schema.names
    return _list_link_traces(names[source[edges]], names[target[edges]], "weight", draws, top)


def _list_loading_traces(posterior: Posterior, selected: Ints, top: int) -> list[_Trace]:
    magnitude = abs(posterior.summary["loading_mean"].to_numpy()[selected])
    candidates = np.argsort(-magnitude, axis=None)[:_MAX_CANDIDATE_LOADINGS]
    row, factor = np.divmod(candidates, magnitude.shape[1])
    is_probable = posterior.summary["loading_probability"].to_numpy()[selected[row], factor] >= 0.5
    variable, factor = selected[row[is_probable]], factor[is_probable]
    draws = posterior.draws["loading"].to_numpy()[:, :, variable, factor]
    if "score_scale" in posterior.draws:  # As in the tables, the scores have variance 1.
        draws = draws * posterior.draws["score_scale"].to_numpy()[:, :, factor]
    sources, targets = get_factor_names(posterior)[factor], posterior.schema.names[variable]
    return _list_link_traces(sources, targets, "loading", draws, top)


def _list_link_traces(
    sources: Any, targets: Any, quantity: str, draws: NDArray[Any], top: int
) -> list[_Trace]:
    traces = []
    for index in _find_worst_mixing(draws, top):
        title = f"{truncate_name(sources[index], 16)} → {truncate_name(targets[index], 16)}"
        traces.append(_Trace(title, quantity, draws[..., index]))
    return traces


def draw_residuals(
    posterior: Posterior, canvas: Canvas, *, variables: Any = None, top: int = 4
) -> None:
    """Draw a Q-Q plot and the binned residual mean and sd of the worst-fitting variables."""
    names, summary = posterior.schema.names, posterior.summary
    selected = select_labels(names, variables)
    selected = selected[np.isfinite(summary["check_quantile"].to_numpy()[selected]).any(axis=1)]
    if not len(selected):
        return canvas.draw_message("These residuals were not checked.")
    if variables is None:
        discrepancy = summary["check_misfit"].to_numpy()[selected]
        selected = selected[np.argsort(-discrepancy, kind="stable")[:top]]
    count = len(selected)
    if not np.isfinite(summary["check_fitted"].to_numpy()[selected]).any():
        quantile_axes, trend_axes = canvas.create_grid(count, 112, 95, 4), []
    elif count <= 4:
        axes = canvas.create_grid(2 * count, 112, 95, max(count, 2))
        quantile_axes, trend_axes = axes[:count], axes[count:]
    else:
        axes = canvas.create_grid(2 * count, 112, 95, 4)
        quantile_axes, trend_axes = axes[::2], axes[1::2]
    for ax, index in zip(quantile_axes, selected, strict=True):
        _draw_quantiles(ax, summary.isel(variable=index), truncate_name(names[index], 20))
    for ax, index in zip(trend_axes, selected, strict=False):
        _draw_trend(canvas, ax, summary.isel(variable=index), truncate_name(names[index], 20))


def _draw_quantiles(ax: Axes, checks: Any, title: str) -> None:
    expected, observed, lower, upper = (
        checks[f"check_{name}"].to_numpy() for name in ("expected", "quantile", "lower", "upper")
    )
    style.draw_band(ax, expected, lower, upper, style.GREY)
    ax.plot(expected, expected, **style.REFERENCE_LINE)
    ax.plot(expected, observed, "o", color=style.BLUE, markersize=2.5)
    style.label_axes(ax, "expected quantile", "residual quantile", title)


def _draw_trend(canvas: Canvas, ax: Axes, checks: Any, title: str) -> None:
    values = np.array([checks[f"check_{name}"].to_numpy() for name in ("fitted", "mean", "sd")])
    fitted, mean, sd = values[:, np.isfinite(values).all(axis=0)]
    style.label_axes(ax, "fitted value", "residual mean ± sd", title)
    if not len(fitted):
        return canvas.draw_message("no predictors", ax)
    style.draw_band(ax, fitted, mean - sd, mean + sd, style.BLUE)
    ax.axhline(0, **style.REFERENCE_LINE)
    ax.plot(fitted, mean, "o-", color=style.BLUE, linewidth=1.3, markersize=2.5)


def draw_residual_pairs(posterior: Posterior, canvas: Canvas, *, top: int = 10) -> None:
    """Draw the correlations of the most dependent pairs of residuals, and the null range."""
    first, second, correlation = (
        posterior.summary[f"check_pair_{name}"].to_numpy()
        for name in ("first", "second", "correlation")
    )
    pairs = np.argsort(-abs(correlation), kind="stable")[: min(top, np.isfinite(correlation).sum())]
    if not len(pairs):
        return canvas.draw_message("No pair of residuals was checked.")
    names, values = posterior.schema.names, correlation[pairs]
    labels = [f"{truncate_name(names[first[i]])}, {truncate_name(names[second[i]])}" for i in pairs]
    critical_z = compute_critical_z(math.comb(len(names), 2))
    critical = min(critical_z / math.sqrt(min(posterior.n_rows, MAX_ROWS)), 1)

    ax = canvas.create_axes(250, 13 * (len(pairs) + 1))
    ax.axvspan(-critical, critical, color=style.GREY, alpha=0.22, linewidth=0)
    ax.axvline(0, **style.REFERENCE_LINE)
    bars = ax.barh(range(len(pairs)), values, 0.7, color=list(map(style.get_sign_color, values)))
    for bar, label, value in zip(bars, labels, values, strict=True):
        canvas.add_tooltip([bar], f"{label}: {format_number(value)}")
    limit = 1.05 * max(0.5, critical, float(abs(values).max()))
    ax.set_xlim(-limit, limit)
    style.set_category_ticks(ax, "y", labels)
    style.label_axes(ax, "residual correlation")
    canvas.notes.append("The grey band is the range expected under independence.")


def draw_precision(posterior: Posterior, canvas: Canvas, *, reference: Any) -> None:
    """Draw the precision-recall curve of the directed edges."""
    agreement = compare_with_reference(posterior, reference)
    recall, precision = (agreement.curve[name].to_numpy() for name in ("recall", "precision"))
    ax = canvas.create_axes(200, 200)
    ax.step(np.r_[0, recall], np.r_[precision[0], precision], where="pre", color=style.BLUE)
    ax.set(xlim=(0, 1.02), ylim=(0, 1.03))
    title = f"average precision {agreement.average_precision:.2f}"
    style.label_axes(ax, "recall", "precision", title)
