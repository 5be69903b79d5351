"""Heat maps with a column for each factor: by view, by factor and by annotation."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from slimbayes.factors.view_variance import compute_view_variance
from slimbayes.plotting.canvas import Canvas
from slimbayes.plotting.figures.matrices import draw_heatmap
from slimbayes.plotting.figures.selection import NO_FACTOR_MESSAGE, find_largest, select_factors
from slimbayes.plotting.links import get_factor_names
from slimbayes.posterior import Posterior

_MAX_FACTORS, _MAX_Q_VALUE = 40, 0.05


def draw_view_variance(posterior: Posterior, canvas: Canvas, *, factors: Any = None) -> None:
    if get_factor_names(posterior).empty:
        return canvas.draw_message(NO_FACTOR_MESSAGE)
    selected = select_factors(posterior, canvas, factors, _MAX_FACTORS)
    percent = 100 * compute_view_variance(posterior).iloc[:, selected]
    limit = max(float(percent.to_numpy().max()), 1.0)
    draw_heatmap(canvas, percent, "variance explained (%)", " by ", is_signed=False, limit=limit)


def draw_correlation(posterior: Posterior, canvas: Canvas, *, factors: Any = None) -> None:
    names = get_factor_names(posterior)
    if names.empty:
        return canvas.draw_message(NO_FACTOR_MESSAGE)
    selected = select_factors(posterior, canvas, factors, _MAX_FACTORS)
    values = posterior.summary["score_correlation"].to_numpy()[np.ix_(selected, selected)]
    table = pd.DataFrame(values, names[selected], names[selected])
    draw_heatmap(canvas, table, "correlation", " with ", is_signed=True)


def draw_associations(
    posterior: Posterior, canvas: Canvas, *, annotations: Any, factors: Any = None, top: int = 40
) -> None:
    """Draw the correlations that pass the false discovery rate, for the `top` annotations."""
    from slimbayes.factors.associations import build_association_table  # scipy.stats is slow.

    names = get_factor_names(posterior)
    if names.empty:
        return canvas.draw_message(NO_FACTOR_MESSAGE)
    selected = select_factors(posterior, canvas, factors, _MAX_FACTORS)
    table = build_association_table(posterior, annotations, 0.9)
    labels = [
        f"{row.variable}" if row.level is None else f"{row.variable} = {row.level}"
        for row in table.itertuples()
    ]
    row_indices, rows = pd.factorize(np.array(labels, object), sort=True)
    values = np.zeros((len(rows), len(names)))
    shown = table["correlation"].where(table["q_value"] <= _MAX_Q_VALUE, 0)
    values[row_indices, names.get_indexer(table["factor"])] = shown
    kept = find_largest(abs(values[:, selected]).max(axis=1), top)
    matrix = pd.DataFrame(values[np.ix_(kept, selected)], rows[kept], names[selected])
    draw_heatmap(canvas, matrix, "correlation", " with ", is_signed=True)
    canvas.notes.append(f"A cell is blank if its q-value is above {_MAX_Q_VALUE}.")
    if len(kept) < len(rows):
        canvas.notes.append(f"The {len(kept)} strongest of {len(rows):,} annotations.")
