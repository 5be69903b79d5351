"""Series that repeat their last value, as sensors do that are read more often than they update.

Such an innovation has a point mass. A noise mixture or a varying scale then gains hundreds of nats
from any parent that predicts the updates, and the posterior splits into modes.
"""

from __future__ import annotations

import numpy as np

from slimbayes.data.column_types import REAL_TYPES
from slimbayes.data.schema import Schema
from slimbayes.numerics.arrays import Floats, Mask
from slimbayes.temporal.autoregression import Autoregression
from slimbayes.temporal.timeline import Timeline

_MIN_HELD_FRACTION = 0.25
# With fewer, the chains still mix under the non-linear forms, whose varying scale finds more edges.
_MIN_HELD_SERIES = 8
# Rounding also repeats values, but not this many times as often as any other step occurs.
_MIN_MASS_RATIO = 5


def find_held_series(schema: Schema, timeline: Timeline, values: Floats) -> Mask:
    """Return the real series whose steps have a point mass at 0, if they are many and a majority.

    `values` are in time order.
    """
    steps = np.diff(values, axis=0)[timeline.history_length[1:] > 0]
    is_real, zero_counts = np.isin(schema.column_types, REAL_TYPES), np.sum(steps == 0, axis=0)
    is_held: Mask = is_real & (zero_counts > _MIN_HELD_FRACTION * np.sum(~np.isnan(steps), axis=0))
    for variable in np.flatnonzero(is_held):
        changes = steps[np.abs(steps[:, variable]) > 0, variable]
        counts = np.unique(changes.round(9), return_counts=True)[1]
        is_held[variable] = zero_counts[variable] > _MIN_MASS_RATIO * counts.max(initial=0)
    return is_held & (is_held.sum() >= _MIN_HELD_SERIES and 2 * is_held.sum() > is_real.sum())


def estimate_sandwich_ratio(autoregression: Autoregression, has_history: Mask) -> float:
    """Return by how much a varying variance inflates the Gaussian score of an edge.

    It is the ratio of White's (1980) variance of a coefficient to the plain one: the larger of its
    median over instantaneous pairs, and its mean over cross lags. That mean has the squared t
    statistics as weights, since the largest of those become edges.
    """
    windows = autoregression.deviations[has_history]
    lags, width = windows[:, 1:].reshape(len(windows), -1), windows.shape[2]
    squares = np.square(windows[:, 0] - lags @ autoregression.coefficients)
    influence = np.square(lags @ np.linalg.pinv(lags.T @ lags, hermitian=True))
    variance = np.outer(influence.sum(axis=0), squares.mean(axis=0)).clip(min=1e-300)
    is_cross = np.arange(lags.shape[1])[:, None] % width != np.arange(width)
    weight = is_cross * autoregression.coefficients**2 / variance
    lagged = np.sum(weight * (influence.T @ squares / variance)) / (weight.sum() + 1e-300)
    squares /= squares.mean(axis=0) + 1e-300
    instantaneous = np.median((squares.T @ squares)[np.triu_indices(width, 1)]) / len(squares)
    return max(float(lagged), float(instantaneous), 1.0)
