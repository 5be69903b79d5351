"""Resolves the options that select variables, edges, factors and series."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from slimbayes.data.labels import locate_labels
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.plotting.canvas import Canvas
from slimbayes.plotting.links import get_factor_names
from slimbayes.posterior import Posterior

NO_FACTOR_MESSAGE = "No factor was found."


def select_labels(labels: pd.Index, requested: Any, noun: str = "variable") -> Ints:
    """Return the indices of one label or of several. None selects all."""
    if requested is None:
        return np.arange(len(labels))
    is_single = not is_list_like(requested) or (
        isinstance(requested, tuple) and requested in labels
    )
    indices = locate_labels(labels, [requested] if is_single else requested, noun)
    if not len(indices):
        raise ValueError(f"Name at least one {noun}, or omit the option.")
    return indices


def select_edges(
    posterior: Posterior, table: pd.DataFrame, source: Any, target: Any
) -> pd.DataFrame:
    """Return the rows of an edge table from the variables `source` to the variables `target`."""
    sources, targets = (select_labels(posterior.schema.names, end) for end in (source, target))
    return table[table["source_variable"].isin(sources) & table["target_index"].isin(targets)]


def select_factors(posterior: Posterior, canvas: Canvas, requested: Any, max_count: int) -> Ints:
    """Return the requested factors, or else the `max_count` largest, with a note on `canvas`."""
    names = get_factor_names(posterior)
    if requested is not None or len(names) <= max_count:
        return select_labels(names, requested, "factor")
    canvas.notes.append(f"The {max_count} largest of {len(names):,} factors.")
    return find_largest((posterior.summary["loading_mean"].to_numpy() ** 2).sum(axis=0), max_count)


def subsample_rows(scores: Floats, max_count: int) -> Ints:
    """Return up to `max_count` rows: a tenth from the ends of the columns, and others at random."""
    if len(scores) <= max_count:
        return np.arange(len(scores))
    tail_count = max(1, max_count // (20 * scores.shape[1]))
    order = np.argsort(scores, axis=0)
    priority = np.random.default_rng(0).random(len(scores))
    priority[order[:tail_count]] = priority[order[-tail_count:]] = 2
    return find_largest(priority, max_count)


def find_largest(values: Any, count: int) -> Ints:
    """Return the indices of the `count` largest values, in increasing order of index."""
    return np.sort(np.argsort(-values, kind="stable")[:count])
