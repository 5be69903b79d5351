"""The public entry points that draw a figure on Matplotlib axes."""

from __future__ import annotations

import inspect
import numbers
from typing import Any

import pandas as pd

from slimbayes.data.labels import format_label, format_labels, suggest_nearest_label
from slimbayes.mcmc.intervals import check_probability
from slimbayes.plotting.canvas import Canvas
from slimbayes.plotting.figures.intervals import draw_comparison
from slimbayes.plotting.kinds import KINDS, list_available_kinds
from slimbayes.posterior import Posterior


def plot(posterior: Posterior, kind: str | None = None, ax: Any = None, **options: Any) -> Any:
    """Draw the figure `kind`, and return its axes, or an array of them for several panels."""
    kind, available = kind or _get_default_kind(posterior), list_available_kinds(posterior)
    if kind not in available:
        hint = "" if kind in KINDS else f" {suggest_nearest_label(kind, available)}"
        choices = format_labels(available, len(available))
        raise ValueError(f"This fit has no plot {format_label(kind)}.{hint} It has {choices}.")
    _check_options(kind, options)
    canvas = Canvas(ax)
    KINDS[kind].draw(posterior, canvas, **options)
    return canvas.finalize()


def _get_default_kind(posterior: Posterior) -> str:
    if posterior.has_edges:
        return "network"
    return "trajectories" if "curve" in posterior.draws else "loadings"


def _check_options(kind: str, options: dict[str, Any]) -> None:
    try:
        inspect.signature(KINDS[kind].draw).bind(None, None, **options)
    except TypeError as error:
        names = format_labels(KINDS[kind].option_names, len(KINDS[kind].option_names)) or "none"
        raise ValueError(f"The plot {kind!r}: {error}. Its options are {names}.") from None
    check_probability(options.get("min_probability", 0.5), options.get("level", 0.9))
    top = options.get("top", 1)
    if not isinstance(top, numbers.Integral) or top < 1:
        raise ValueError(f"top must be an integer of 1 or more, not {top!r}.")


def plot_comparison(table: pd.DataFrame, ax: Any = None) -> Any:
    """Draw each model's elpd difference from the highest, with two paired standard errors.

    Parameters
    ----------
    table
        The result of `compare`.
    ax
        The Matplotlib axes to draw on; by default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    canvas = Canvas(ax)
    draw_comparison(table, canvas)
    return canvas.finalize()
