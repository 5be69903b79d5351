"""Noise distributions: a scale times one of a finite set of standardised Gaussian mixtures.

Each mixture has mean 0 and variance 1. `values` are float32 residuals divided by the scale, and
`row_mask` is 1 for the rows that enter the likelihood and 0 for the others.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from slimbayes.numerics.arrays import Floats, Ints, Singles
from slimbayes.numerics.jit import jit_force_inline, jit_internal, jit_kernel, jit_no_refcount
from slimbayes.numerics.references import pass_by_reference

GAUSSIAN = 0
# Knots are evenly spaced in x / (2 + |x|): dense near 0, with the outermost at |x| = 65.
BINS, KNOT_LIMIT = 128, 0.97
# With this many knots, linear interpolation gives a log likelihood to about 0.05 nats.
FINE_BINS = 1024
# Rows per block: few enough to fit in the CPU cache and to keep float32 sums accurate.
BLOCK = 256
# Location and scale are matched between mixtures by the quantiles with this tail probability.
TAIL_PROBABILITY = 0.15
# Matching the quantiles at this level nearly minimises the distance between similar mixtures.
MOVE_TAIL_PROBABILITY = 0.05
HALF_LOG_TAU = 0.9189385332046727

f32 = np.float32


@pass_by_reference
class MixtureTable(NamedTuple):
    """A finite set of mixtures, its prior and its lookup tables; see `load_mixture_table`.

    A field without a stated shape has one entry per mixture.
    """

    weight: Floats  # (mixtures, components)
    mean: Floats  # (mixtures, components)
    sd: Floats  # (mixtures, components)
    log_prior: Floats
    table: Singles  # (knots, mixtures): log density
    slope: Singles  # (mixtures, knots): derivative of the negative log density
    curvature: Singles  # (mixtures, knots): working weight of a value in a Newton step
    scale_information: Floats  # Fisher information of the scale not covered by `curvature`
    quantile_center: Floats  # midpoint of the quantiles at TAIL_PROBABILITY and its complement
    quantile_spread: Floats  # half the distance between those quantiles
    matched_log_density: Singles  # (knots, mixtures): log density of (value - center) / spread
    information: Floats  # Fisher information of the location
    mirror: Ints  # index of the mixture that is the distribution of -value
    log_occam_factor: Floats  # half the log determinant of the information, less the Gaussian's
    # The three fields of quantile matching again, for MOVE_TAIL_PROBABILITY.
    tail_center: Floats
    tail_spread: Floats
    tail_log_density: Singles
    log_information: Floats
    scale_precision: Floats  # root of the information of the log sd, with the location unknown
    location_slope: Floats  # regression of the location, in sds, on the log sd
    fine_log_density: Singles  # (mixtures, FINE_BINS)
    tail_precision: Floats  # of the widest component


@jit_force_inline
def approximate_exp(x: np.float32) -> np.float32:
    """Return exp(x) for x <= 0, with error below 2e-7. Unlike `np.exp`, it vectorises."""
    log2_value = max(x * f32(1.442695041), f32(-100))
    exponent = np.rint(log2_value)
    r = (log2_value - exponent) * f32(0.6931471806)
    high_order_terms = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    series = f32(1) + r * (f32(1) + r * (f32(0.5) + r * (f32(1 / 6) + r * high_order_terms)))
    return series * np.int32((np.int32(exponent) + 127) << 23).view(np.float32)


@jit_force_inline
def hash_to_uniform(key: np.uint32, position: int) -> np.float32:
    """Hash `key` and `position` into (0, 1), so that one random key serves a block of rows."""
    bits = np.uint32(key + np.uint32(position) * np.uint32(0x9E3779B9))
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x7FEB352D))
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(15))) * np.uint32(0x846CA68B))
    return (f32(np.int32(bits >> np.uint32(9))) + f32(0.5)) * f32(2.0**-23)


@jit_internal
def _compute_log_heights(mixtures: MixtureTable, mixture_index: int) -> Singles:
    """Return log(weight / sd) of each component."""
    log_heights = np.empty(mixtures.weight.shape[1], np.float32)
    for component in range(len(log_heights)):
        log_heights[component] = np.log(
            mixtures.weight[mixture_index, component] / mixtures.sd[mixture_index, component]
        )
    return log_heights


@jit_internal
def _allocate_workspace(mixtures: MixtureTable) -> tuple[Singles, Singles, Singles]:
    # Separate arrays: loops over overlapping rows of a single one would not vectorise.
    cumulative = np.empty((mixtures.weight.shape[1], BLOCK), np.float32)
    return cumulative, np.empty(BLOCK, np.float32), np.empty(BLOCK, np.float32)


@jit_internal
def _accumulate_densities(
    mixtures: MixtureTable,
    mixture_index: int,
    log_heights: Singles,
    block: Singles,
    workspace: tuple[Singles, Singles, Singles],
) -> None:
    """Fill `workspace` with the cumulative component densities, their total and the log maximum.

    The densities of each value are divided by their maximum, to avoid underflow.
    """
    cumulative, total, log_max = workspace
    for i in range(len(block)):
        log_max[i], total[i] = f32(-1e30), f32(0)
    for component in range(len(log_heights)):
        partial_sums, mean, half_precision = (
            cumulative[component],
            f32(mixtures.mean[mixture_index, component]),
            f32(0.5 / mixtures.sd[mixture_index, component] ** 2),
        )
        log_height = log_heights[component]
        for i in range(len(block)):
            deviation = block[i] - mean
            log_density = log_height - half_precision * deviation * deviation
            partial_sums[i] = log_density
            log_max[i] = max(log_max[i], log_density)
    for component in range(len(log_heights)):
        partial_sums = cumulative[component]
        for i in range(len(block)):
            partial_sum = total[i] + approximate_exp(partial_sums[i] - log_max[i])
            partial_sums[i], total[i] = partial_sum, partial_sum


@jit_kernel
def draw_labels(
    rng: np.random.Generator,
    mixtures: MixtureTable,
    mixture_index: int,
    values: Singles,
    precision: Singles,
    mean: Singles,
) -> None:
    """Draw each value's component label; write that component's `precision` and `mean`."""
    if mixture_index == GAUSSIAN:
        for i in range(len(values)):
            precision[i], mean[i] = 1, 0
        return
    log_heights, workspace = (
        _compute_log_heights(mixtures, mixture_index),
        _allocate_workspace(mixtures),
    )
    cumulative, threshold, _ = workspace
    for start in range(0, len(values), BLOCK):
        block = values[start : start + BLOCK]
        _accumulate_densities(mixtures, mixture_index, log_heights, block, workspace)
        key = np.uint32(rng.random() * 2.0**32)
        for i in range(len(block)):
            threshold[i] *= hash_to_uniform(key, i)
        precisions, means = precision[start:], mean[start:]
        for component in range(len(log_heights) - 1, -1, -1):
            component_precision, component_mean = (
                f32(1 / mixtures.sd[mixture_index, component] ** 2),
                f32(mixtures.mean[mixture_index, component]),
            )
            partial_sums = cumulative[component]
            for i in range(len(block)):
                if threshold[i] <= partial_sums[i]:
                    precisions[i], means[i] = component_precision, component_mean


@jit_kernel
def compute_log_likelihood(
    mixtures: MixtureTable, mixture_index: int, values: Singles, row_mask: Singles
) -> float:
    """Return the sum of the log densities of `values`, without binning."""
    log_heights, workspace, result = (
        _compute_log_heights(mixtures, mixture_index),
        _allocate_workspace(mixtures),
        0.0,
    )
    _, total, log_max = workspace
    for start in range(0, len(values), BLOCK):
        block, block_mask = values[start : start + BLOCK], row_mask[start:]
        _accumulate_densities(mixtures, mixture_index, log_heights, block, workspace)
        product = 1.0  # each factor lies between 1 and the number of components
        for i in range(len(block)):
            result += block_mask[i] * (log_max[i] - HALF_LOG_TAU)
            product *= 1.0 + block_mask[i] * (total[i] - f32(1))
        result += np.log(product)
    return result


@jit_force_inline
def compute_bin_position(value: np.float32) -> np.float32:
    """Return the fractional knot index of `value`, in [0, BINS - 1)."""
    limit = f32(KNOT_LIMIT - 1e-4)
    compressed = min(max(value / (f32(2) + abs(value)), -limit), limit)
    return (compressed + f32(KNOT_LIMIT)) * f32((BINS - 1) / (2 * KNOT_LIMIT))


@jit_force_inline
def compute_knot_value(position: float) -> float:
    """Return the value at a fractional knot index; the inverse of `compute_bin_position`."""
    compressed = position * (2 * KNOT_LIMIT / (BINS - 1)) - KNOT_LIMIT
    return 2 * compressed / (1 - abs(compressed))


@jit_no_refcount
def interpolate_log_likelihood(
    mixtures: MixtureTable, mixture_index: int, values: Singles, row_mask: Singles,
    positions: Singles,
) -> float:  # fmt: skip
    """Return the sum of the log densities of `values`, from a table. `positions` is a workspace."""
    table, limit = mixtures.fine_log_density[mixture_index], f32(compute_knot_value(BINS - 1.0))
    excess, total = f32(0), 0.0
    for i in range(len(values)):
        positions[i] = compute_bin_position(values[i]) * f32((FINE_BINS - 1) / (BINS - 1))
        excess += row_mask[i] * max(values[i] * values[i] - limit * limit, f32(0))
    for i in range(len(values)):
        knot = np.uint32(np.int32(positions[i]) & (FINE_BINS - 1))
        lower, fraction = table[knot], positions[i] - np.floor(positions[i])
        total += row_mask[i] * (lower + fraction * (table[knot + np.uint32(1)] - lower))
    return total - 0.5 * excess * mixtures.tail_precision[mixture_index]


@jit_force_inline
def interpolate_log_density(mixtures: MixtureTable, mixture_index: int, value: np.float32) -> float:
    """Return `interpolate_log_likelihood` of one value."""
    position = compute_bin_position(value) * f32((FINE_BINS - 1) / (BINS - 1))
    knot, table = int(position) & (FINE_BINS - 1), mixtures.fine_log_density
    lower, upper = table[mixture_index, knot], table[mixture_index, knot + 1]
    excess = max(float(value * value) - compute_knot_value(BINS - 1.0) ** 2, 0.0)
    tail: float = 0.5 * excess * mixtures.tail_precision[mixture_index]
    return float(lower + (position - knot) * (upper - lower)) - tail


@jit_internal
def draw_noise(rng: np.random.Generator, mixtures: MixtureTable, mixture_index: int) -> float:
    """Draw one value from a mixture."""
    weight, component, remainder = mixtures.weight, 0, rng.random()
    while component < weight.shape[1] - 1 and remainder >= weight[mixture_index, component]:
        component, remainder = component + 1, remainder - weight[mixture_index, component]
    mean, sd = mixtures.mean[mixture_index, component], mixtures.sd[mixture_index, component]
    return float(mean + sd * rng.standard_normal())


@jit_internal
def count_at_knots(values: Singles, row_mask: Singles, out: Floats) -> None:
    """Fill `out` with linearly binned counts, which are continuous in `values`."""
    sums, positions = np.zeros((BINS, 2)), np.empty(BLOCK, np.float32)
    for start in range(0, len(values), BLOCK):
        block, block_mask = values[start : start + BLOCK], row_mask[start:]
        for i in range(len(block)):
            positions[i] = compute_bin_position(block[i])
        for i in range(len(block)):
            knot = np.uint32(positions[i]) & np.uint32(BINS - 1)
            sums[knot, 0] += block_mask[i]
            sums[knot, 1] += block_mask[i] * (positions[i] - f32(knot))
    from_lower_bin = 0.0
    for k in range(BINS):
        out[k], from_lower_bin = from_lower_bin + sums[k, 0] - sums[k, 1], sums[k, 1]


@jit_internal
def sum_over_knots(table: Singles, counts: Floats, out: Floats) -> None:
    """Fill `out` with `counts @ table`, for a (knots, mixtures) table."""
    for k in range(len(out)):
        out[k] = 0.0
    for knot in range(0, BINS, 4):  # four products are summed in float32, whose vectors are wider
        a, b = f32(counts[knot]), f32(counts[knot + 1])
        c, d = f32(counts[knot + 2]), f32(counts[knot + 3])
        rows = table[knot], table[knot + 1], table[knot + 2], table[knot + 3]
        for k in range(len(out) if a + b + c + d > 0 else 0):
            out[k] += a * rows[0][k] + b * rows[1][k] + c * rows[2][k] + d * rows[3][k]


@jit_kernel
def compute_binned_log_likelihoods(
    mixtures: MixtureTable, values: Singles, row_mask: Singles, out: Floats
) -> None:
    """Fill `out` with the log likelihood of the binned `values` under every mixture."""
    counts = np.empty(BINS)
    count_at_knots(values, row_mask, counts)
    sum_over_knots(mixtures.table, counts, out)


@jit_internal
def draw_index(rng: np.random.Generator, log_weights: Floats) -> int:
    """Draw an index with probability proportional to exp(log_weights)."""
    best = 0
    for index in range(len(log_weights)):
        if log_weights[index] > log_weights[best]:
            best = index
    chosen, total = best, 1.0
    for index in range(len(log_weights)):
        if index != best and log_weights[index] > log_weights[best] - 25:
            weight = np.exp(log_weights[index] - log_weights[best])
            total += weight
            if rng.random() * total < weight:
                chosen = index
    return chosen


@jit_internal
def accept_proposal(rng: np.random.Generator, log_ratio: float) -> bool:
    """Return True with probability min(1, exp(log_ratio)), and False if `log_ratio` is NaN."""
    return log_ratio >= 0 or (log_ratio > -40 and rng.random() < np.exp(log_ratio))


@jit_kernel
def update_mixture_index(
    rng: np.random.Generator,
    mixtures: MixtureTable,
    mixture_index: int,
    values: Singles,
    row_mask: Singles,
) -> int:
    """Return the mixture index after one independence Metropolis-Hastings step.

    The proposal is the posterior under the binned likelihood. Component labels are marginalised
    out, so the caller must redraw them before using them.
    """
    binned = np.empty(len(mixtures.log_prior))
    compute_binned_log_likelihoods(mixtures, values, row_mask, binned)
    current = binned[mixture_index]
    for candidate in range(len(binned)):
        binned[candidate] += mixtures.log_prior[candidate]
    proposed = draw_index(rng, binned)
    if proposed == mixture_index or mixtures.log_prior[mixture_index] == -np.inf:
        return proposed
    exact_log_ratio = compute_log_likelihood(
        mixtures, proposed, values, row_mask
    ) - compute_log_likelihood(mixtures, mixture_index, values, row_mask)
    binned_log_ratio = binned[proposed] - mixtures.log_prior[proposed] - current
    return proposed if accept_proposal(rng, exact_log_ratio - binned_log_ratio) else mixture_index
