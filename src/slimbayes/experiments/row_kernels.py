"""The passes over the rows of a family: its Gram matrices, and the removal of its changes."""

from __future__ import annotations

import numpy as np

from slimbayes.experiments.change_kernels import MIN_VARIANCE
from slimbayes.numerics.arrays import Floats, Ints, Mask, Singles
from slimbayes.numerics.jit import jit_kernel


@jit_kernel
def compute_group_grams(
    features: Singles, indices: Ints, response: Singles, row_mask: Singles, is_unmasked: Mask,
    rows: Ints, starts: Ints, gram: Floats, row_count: Floats,
) -> None:  # fmt: skip
    """Group g owns ``rows[starts[g]:starts[g + 1]]``, and ignores `row_mask` if `is_unmasked`."""
    size = len(indices) + 1
    block, selected = np.empty((size, 256)), np.empty(256, np.int64)
    for group in range(len(gram)):
        for first in range(starts[group], starts[group + 1], 256):
            count = 0
            for row in rows[first : min(first + 256, starts[group + 1])]:
                selected[count] = row
                count += is_unmasked[group] or row_mask[row] > 0
            row_count[group] += count
            for a in range(size):
                column, values = features[indices[a]] if a < size - 1 else response, block[a]
                for i in range(count):
                    values[i] = column[np.uint64(selected[i])]
                for b in range(a + 1):
                    other, total = block[b], 0.0
                    for i in range(count):
                        total += values[i] * other[i]
                    gram[group, a, b] += total
                    gram[group, b, a] = gram[group, a, b]


@jit_kernel
def remove_changes(
    features: Singles, indices: Ints, response: Singles, row_mask: Singles, group: Ints,
    coefficients: Floats, sd: Floats, adjusted: Singles, residual: Floats, tail_factor: Floats,
) -> float:  # fmt: skip
    """Fill `adjusted` with the response as the shared equation would give it, and its `residual`.

    `coefficients` and `sd` come from `draw_coefficients`. Returns the root mean square residual.
    `tail_factor` gets the variance of each group's log scale, relative to that under Gaussian
    noise: (kurtosis - 1) / 2 less two standard errors, or the pooled value if that is larger.
    """
    for i in range(len(response)):
        residual[i], adjusted[i] = response[i], 0
    for a in range(len(indices)):
        column, shared = features[indices[a]], coefficients[-1, a]
        for i in range(len(response)):
            residual[i] -= coefficients[np.uint64(group[i]), a] * column[i]
            adjusted[i] += shared * column[i]
    for i in range(len(response)):
        residual[i] *= sd[-1] / sd[np.uint64(group[i])]
        adjusted[i] += residual[i]
    sums, pooled, total_count, square_sum = np.zeros((len(tail_factor), 5)), 0.0, 1e-300, 0.0
    for i in range(len(response)):
        term = float(row_mask[i])
        for power in range(5):
            sums[np.uint64(group[i]), power] += term
            term *= residual[i]
    for g in range(len(tail_factor)):
        count = sums[g, 0] + 1e-300
        mean, second, third = sums[g, 1] / count, sums[g, 2] / count, sums[g, 3] / count
        fourth = sums[g, 4] / count - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4
        factor = 0.5 * (fourth / max(second - mean**2, MIN_VARIANCE) ** 2 - 1)
        tail_factor[g] = factor - 2 * np.sqrt(6 / count)
        pooled, total_count = pooled + count * factor, total_count + count
        square_sum += sums[g, 2]
    pooled = max(pooled / total_count - 2 * np.sqrt(6 / total_count), 1.0)
    for g in range(len(tail_factor)):
        tail_factor[g] = max(tail_factor[g], pooled)
    return np.sqrt(max(square_sum / total_count, MIN_VARIANCE))
