"""Updates of a factor's mixture distribution and of the component label of each score.

Both depend strongly on the scores, so they are drawn with the scores integrated out. The
likelihood of each score is then summarised by an `estimate` and its `precision`.
"""

from __future__ import annotations

from functools import cache

import numpy as np
from numpy.typing import NDArray

from slimbayes.factors.normal_approximations import approximate_log
from slimbayes.factors.random_numbers import draw_key, fill_standard_normal
from slimbayes.factors.state import FactorState
from slimbayes.likelihoods.gaussian_mixture import (
    BINS,
    BLOCK,
    GAUSSIAN,
    KNOT_LIMIT,
    MixtureTable,
    accept_proposal,
    approximate_exp,
    compute_bin_position,
    draw_index,
    f32,
    hash_to_uniform,
)
from slimbayes.numerics.arrays import Floats, Singles
from slimbayes.numerics.jit import jit_internal, jit_kernel

MIN_PRECISION = 1e-9
# The noise levels of the proposal's table are evenly spaced in (1 + precision)^(-1/4).
_NOISE_LEVELS = 20
# With more rows, the table's error could exceed a nat, so the proposal is tempered to this many.
_MAX_PROPOSAL_ROWS = 4_000

Labels = NDArray[np.int32]


def tabulate_noisy_densities(mixtures: MixtureTable) -> Singles:
    """Return the log density (noise levels x knots, mixtures) of an estimate of variance 1."""
    components = np.array([mixtures.weight, mixtures.mean, mixtures.sd], np.float32)
    return _tabulate_components(components.tobytes(), len(mixtures.weight))


@cache
def _tabulate_components(components: bytes, mixture_count: int) -> Singles:
    parts = np.frombuffer(components, np.float32).reshape(3, mixture_count, -1)
    weight, mean, sd = parts.transpose(0, 2, 1)[:, :, None]
    compressed = np.linspace(-KNOT_LIMIT, KNOT_LIMIT, BINS, dtype=np.float32)[:, None]
    knots, levels = 2 * compressed / (1 - np.abs(compressed)), []
    for noise in np.linspace(0, 1, _NOISE_LEVELS, dtype=np.float32) ** 4:
        variance = (1 - noise) * sd**2 + noise
        exponent = -0.5 * (knots - np.sqrt(1 - noise) * mean) ** 2 / variance
        largest = exponent.max(axis=0)
        terms = weight / np.sqrt(variance) * np.exp((exponent - largest).clip(-60))
        levels.append(largest + np.log(terms.sum(axis=0)))
    return np.array(np.concatenate(levels), np.float32, order="C")


@jit_kernel
def draw_collapsed_labels(
    key: np.uint32,
    mixtures: MixtureTable,
    shape: int,
    precision: Singles,
    estimate: Singles,
    labels: Labels,
) -> float:
    """Draw the `labels` under mixture `shape`, and return the log marginal likelihood.

    That is the sum over the rows of log E exp(-precision (z - estimate)^2 / 2).
    """
    component_count, result = 1 if shape == GAUSSIAN else mixtures.weight.shape[1], 0.0
    exponents = np.empty((component_count, BLOCK), np.float32)
    heights = np.empty((component_count, BLOCK), np.float32)
    largest, total = np.empty(BLOCK, np.float32), np.empty(BLOCK, np.float32)
    for start in range(0, len(estimate), BLOCK):
        precisions, estimates, drawn = precision[start:], estimate[start:], labels[start:]
        width, block_sum = min(BLOCK, len(estimates)), f32(0)
        for t in range(width):
            largest[t], total[t], drawn[t] = -1e30, 0, 0
        for c in range(component_count):
            weight, mean = f32(mixtures.weight[shape, c]), f32(mixtures.mean[shape, c])
            variance, exponent, height = f32(mixtures.sd[shape, c] ** 2), exponents[c], heights[c]
            for t in range(width):
                shrinkage = f32(1) / np.sqrt(f32(1) + precisions[t] * variance)
                deviation = (estimates[t] - mean) * shrinkage
                value = f32(-0.5) * precisions[t] * deviation * deviation
                exponent[t], height[t] = value, weight * shrinkage
            for t in range(width):
                largest[t] = max(largest[t], exponent[t])
        for c in range(component_count):
            exponent, height = exponents[c], heights[c]
            for t in range(width):
                cumulative = total[t] + height[t] * approximate_exp(exponent[t] - largest[t])
                total[t] = height[t] = cumulative
        for t in range(width):
            block_sum += largest[t] + approximate_log(total[t])
        for t in range(width):
            total[t] *= hash_to_uniform(key, start + t)
        for c in range(component_count - 1):
            height = heights[c]
            for t in range(width):
                drawn[t] += np.int32(total[t] > height[t])
        result += float(block_sum)
    return result


@jit_internal
def _approximate_log_likelihoods(table: Singles, precision: Singles, estimate: Singles) -> Floats:
    """Return the tempered log likelihood of every mixture, by bilinear interpolation in `table`."""
    n_rows, counts = len(estimate), np.zeros(len(table), np.float32)
    knots, levels = np.empty(n_rows, np.float32), np.empty(n_rows, np.float32)
    for row in range(n_rows):
        noise = f32(1) / (f32(1) + precision[row])
        knots[row] = compute_bin_position(estimate[row] * np.sqrt(precision[row] * noise))
        levels[row] = np.sqrt(np.sqrt(noise)) * f32(_NOISE_LEVELS - 1.001)
    for row in range(n_rows):
        knot, level = np.int32(knots[row]), np.int32(levels[row])
        right, upper = knots[row] - f32(knot), levels[row] - f32(level)
        # The bound keeps the index of a NaN inside the table.
        corner = np.uint32(min(max(int(level * BINS + knot), 0), len(table) - BINS - 2))
        counts[corner] += (f32(1) - upper) * (f32(1) - right)
        counts[corner + 1] += (f32(1) - upper) * right
        counts[corner + BINS] += upper * (f32(1) - right)
        counts[corner + BINS + 1] += upper * right
    result, temperature = np.zeros(table.shape[1]), max(1.0, n_rows / _MAX_PROPOSAL_ROWS)
    for index in range(len(table)):
        if counts[index] > 0:
            weight = counts[index] / temperature
            for shape in range(len(result)):
                result[shape] += weight * table[index, shape]
    return result


@jit_internal
def update_factor(
    rng: np.random.Generator,
    mixtures: MixtureTable,
    noisy_densities: Singles,
    state: FactorState,
    j: int,
    precision: Floats,
    linear: Floats,
    update_mixture: bool,
) -> None:
    """Redraw the labels and scores of factor j, and first its mixture if `update_mixture`.

    The likelihood of a score z is exp(linear z - precision z^2 / 2). The mixture is proposed from
    its approximate posterior, and corrected by Metropolis-Hastings.
    """
    shape, n_rows, key = state.shape[j], len(linear), draw_key(rng)
    clipped, estimate = np.empty(n_rows, np.float32), np.empty(n_rows, np.float32)
    labels, other_labels = np.empty(n_rows, np.int32), np.empty(n_rows, np.int32)
    for row in range(n_rows):
        clipped[row] = max(precision[row], MIN_PRECISION)
        estimate[row] = f32(linear[row]) / clipped[row]
    current = draw_collapsed_labels(key, mixtures, shape, clipped, estimate, labels)
    if update_mixture:
        weights = _approximate_log_likelihoods(noisy_densities, clipped, estimate)
        for index in range(len(weights)):
            weights[index] += mixtures.log_prior[index]
        other = draw_index(rng, weights)
        if other != shape:
            proposed = draw_collapsed_labels(key, mixtures, other, clipped, estimate, other_labels)
            log_ratio = proposed + mixtures.log_prior[other] - weights[other]
            log_ratio -= current + mixtures.log_prior[shape] - weights[shape]
            if mixtures.log_prior[shape] == -np.inf or accept_proposal(rng, log_ratio):
                state.shape[j], shape, labels = other, other, other_labels

    scores, weight, mean = state.scores[j], state.label_precision[j], state.label_mean[j]
    sds, means, noise = mixtures.sd[shape], mixtures.mean[shape], estimate
    for row in range(n_rows):
        weight[row], mean[row] = sds[np.uint32(labels[row])], means[np.uint32(labels[row])]
    fill_standard_normal(draw_key(rng), noise)
    for row in range(n_rows):
        weight[row] = f32(1) / (weight[row] * weight[row])
    for row in range(n_rows):
        sd = f32(1) / np.sqrt(clipped[row] + weight[row])
        scores[row] = ((f32(linear[row]) + weight[row] * mean[row]) * sd + noise[row]) * sd
