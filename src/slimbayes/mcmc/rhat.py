"""Kernels for split R-hat and effective sample size (Vehtari et al. 2021).

A trace has shape (half chain, draw). An infinite value marks an excluded draw. With excluded
draws, each half chain is weighted by its number of included draws; without any, the formulas
are those of the paper.
"""

from __future__ import annotations

import numpy as np

from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.numerics.jit import jit_internal, jit_kernel


@jit_internal
def _sum_lagged_products(centred: Floats, lag: int) -> float:
    total = 0.0
    for chain in range(len(centred)):
        early, late = centred[chain], centred[chain][lag:]
        for t in range(len(late)):
            total += early[t] * late[t]
    return total


@jit_internal
def _center_chains(trace: Floats, origin: float) -> tuple[float, float]:
    """Subtract each chain's mean in place, and set excluded draws to 0.

    Return the within-chain variance and the pooled estimate of the posterior variance. `origin`
    is any included draw; subtracting it first makes both exactly 0 for a constant trace.
    """
    total, between_squares, draw_count, chain_count = 0.0, 0.0, 0, 0
    for chain in range(len(trace)):
        values, chain_total, count = trace[chain], 0.0, 0
        for t in range(len(values)):
            is_included = values[t] != np.inf
            values[t] -= origin
            chain_total += values[t] if is_included else 0.0
            count += is_included
        mean = chain_total / max(count, 1)
        for t in range(len(values)):
            values[t] = values[t] - mean if values[t] != np.inf else 0.0
        total, between_squares = total + chain_total, between_squares + chain_total * mean
        draw_count, chain_count = draw_count + count, chain_count + (count > 0)
    within_squares = _sum_lagged_products(trace, 0)
    between_squares = (between_squares - total * total / draw_count) * chain_count
    pooled = (within_squares + between_squares / max(chain_count - 1, 1)) / draw_count
    return within_squares / max(draw_count - chain_count, 1), pooled


@jit_internal
def _compute_ess(centred: Floats, count: int, within: float, pooled: float) -> float:
    """Return the ESS of `count` included draws, by Geyer's initial monotone sequence."""
    if pooled == 0:
        return float(count)
    autocorrelation_time, previous_pair = -1.0, np.inf
    for lag in range(0, centred.shape[1] - 3, 2):
        even = 1 - (within - _sum_lagged_products(centred, lag) / count) / pooled if lag else 1.0
        pair = even + 1 - (within - _sum_lagged_products(centred, lag + 1) / count) / pooled
        if pair < 0:
            autocorrelation_time += max(even, 0.0)
            break
        previous_pair = min(pair, previous_pair)
        autocorrelation_time += 2 * previous_pair
    return count / max(autocorrelation_time, 1 / np.log10(centred.size))


@jit_internal
def _assign_scores(sorted_values: Floats, order: Ints, scores: Floats, output: Floats) -> None:
    """Write the normal score of each value's average rank to `output[order]`; exclude the rest."""
    for index in range(len(output)):
        output[index] = np.inf
    first = 0
    while first < len(sorted_values):
        last = first
        while last + 1 < len(sorted_values) and sorted_values[last + 1] == sorted_values[first]:
            last += 1
        for index in range(first, last + 1):
            output[order[index]] = scores[first + last]
        first = last + 1


@jit_internal
def _sort_folded_values(values: Floats, order: Ints, distances: Floats, folded_order: Ints) -> None:
    """Sort the distances of sorted `values` from their median, by merging the two halves."""
    count = len(values)
    median = (values[(count - 1) // 2] + values[count // 2]) / 2
    below, above = count // 2 - 1, count // 2
    for index in range(count):
        lower = median - values[below] if below >= 0 else np.inf
        upper = values[above] - median if above < count else np.inf
        is_below = lower < upper or above == count
        distances[index] = min(lower, upper)
        folded_order[index] = order[below if is_below else above]
        below, above = below - is_below, above + 1 - is_below


@jit_kernel
def fill_rank_diagnostics(
    traces: Floats, order: Ints, quantities: Ints, scores: Floats, rhat: Floats, ess: Floats
) -> None:
    """Write rank-normalised R-hat and bulk ESS at the indices `quantities`; overwrite `traces`.

    `order[quantity]` sorts the flattened trace. These quantities have the same number of
    included draws, and `scores` holds the normal scores of the ranks 1, 1.5, ... up to it.
    """
    count = (len(scores) + 1) // 2
    values, distances, folded_order = np.empty(count), np.empty(count), np.empty(count, np.intp)
    for quantity in quantities:
        rhat[quantity], ess[quantity] = 1.0, 0.0
        if count == 0:
            continue
        trace, bulk_order = traces[quantity], order[quantity]
        flat = trace.reshape(trace.size)
        for index in range(count):
            values[index] = flat[bulk_order[index]]
        _assign_scores(values, bulk_order, scores, flat)
        within, pooled = _center_chains(trace, flat[bulk_order[0]])
        ess[quantity] = _compute_ess(trace, count, within, pooled)
        if pooled == 0:
            continue
        rhat[quantity] = np.sqrt(pooled / within)
        _sort_folded_values(values, bulk_order, distances, folded_order)
        _assign_scores(distances, folded_order, scores, flat)
        within, pooled = _center_chains(trace, flat[folded_order[0]])
        if pooled > 0:
            rhat[quantity] = max(rhat[quantity], np.sqrt(pooled / within))


@jit_kernel
def fill_mean_ess(traces: Floats, ess: Floats) -> None:
    """Write the ESS of each quantity's mean, without rank normalisation; overwrite `traces`."""
    for quantity in range(len(traces)):
        trace = traces[quantity]
        within, pooled = _center_chains(trace, trace[0, 0])
        ess[quantity] = _compute_ess(trace, trace.size, within, pooled)
