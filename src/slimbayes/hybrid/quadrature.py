"""The likelihood of a block under mixture distributions, with its latents integrated out.

Each row's integral uses a lattice rule, centred and scaled by the row's Gaussian posterior. A node
displaces a source from its linear estimate by the same amount in every row. Rows whose estimates
round to the same grid point therefore share one vector of that source's density at the nodes, and
the integrand is a product of such vectors. The lattice is offset from row to row, so that the
errors at a narrow peak average out. See `block_likelihood` for the symbols.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from slimbayes.hybrid.block_likelihood import Block, compute_source_posterior, multiply_transposed
from slimbayes.hybrid.sources import Integrand, add_scaled, estimate_sources
from slimbayes.likelihoods.gaussian_mixture import GAUSSIAN
from slimbayes.numerics.arrays import Floats, Ints, Mask, Singles
from slimbayes.numerics.jit import jit_internal

# Grid points per standard deviation, and the half-width of the grid in standard deviations.
TABLE_RESOLUTION, TABLE_RANGE = 32, 24
# Estimates are clipped to this index, so that every node stays inside the grid.
_MAX_GRID_INDEX = TABLE_RESOLUTION * (TABLE_RANGE - 7)
_MAX_STRIDE = 4
# Lower bounds on a density and on a product of densities, which avoid slow subnormal numbers.
_MIN_FACTOR, _MIN_PRODUCT = 1e-15, 1e-20
_CHUNK_SIZE = 1024
# A larger coefficient indicates nearly collinear columns, whose information matrix would be
# indefinite if its products were summed in float32.
_MAX_FLOAT32_COEFFICIENT = 10.0

f32, u64 = np.float32, np.uint64


class DensityRows(NamedTuple):
    first: Ints  # (sources, rows): the start of the row's vector in `density` and `slope`
    rounding: Singles  # (sources, rows): the rounded estimate minus the exact one
    density: Singles  # each vector divided by its maximum
    slope: Singles
    log_scale: float  # the logs of those maxima, summed over rows and sources


@jit_internal
def _tabulate_densities(
    integrand: Integrand, mixture_indices: Ints, sources: Singles, displacements: Floats
) -> DensityRows:
    """`displacements` is (sources, nodes). A mixture index of -1 gives a constant density."""
    node_count, mixture_count = displacements.shape[1], integrand.log_prior.shape[1]
    first, rounding = np.empty(sources.shape, np.int64), np.empty(sources.shape, np.float32)
    counts = np.zeros((len(mixture_indices), 2 * TABLE_RESOLUTION * TABLE_RANGE), np.int64)
    distinct_count = 0
    for s in range(len(mixture_indices)):
        level = (
            _MAX_STRIDE if mixture_indices[s] <= GAUSSIAN else mixture_indices[s] // mixture_count
        )
        stride = min(max(level, 1), _MAX_STRIDE)
        values, steps, errors, lookup = sources[s], first[s], rounding[s], counts[s]
        for i in range(len(values)):
            exact = min(
                f32(_MAX_GRID_INDEX), max(f32(-_MAX_GRID_INDEX), f32(TABLE_RESOLUTION) * values[i])
            )
            rounded = np.rint(exact * f32(1 / stride)) * f32(stride)
            steps[i] = np.int32(rounded) + TABLE_RESOLUTION * TABLE_RANGE
            errors[i] = (rounded - exact) / f32(TABLE_RESOLUTION)
        for i in range(len(values)):
            distinct_count += lookup[u64(steps[i])] == 0
            lookup[u64(steps[i])] += 1
    density = np.ones(distinct_count * node_count, np.float32)
    slope = np.zeros(distinct_count * node_count, np.float32)
    integer_part, fractional_part = np.empty(node_count, np.int64), np.empty(node_count, np.float32)
    log_scale, start = 0.0, 0
    for s in range(len(mixture_indices)):
        densities = integrand.density[mixture_indices[s]]
        slopes = integrand.slope[mixture_indices[s]]
        lookup = counts[s]
        for q in range(node_count):
            integer_part[q] = np.floor(TABLE_RESOLUTION * displacements[s, q])
            fractional_part[q] = TABLE_RESOLUTION * displacements[s, q] - integer_part[q]
        for step in range(len(lookup)):
            if lookup[step] == 0:
                continue
            density_row = density[start : start + node_count]
            slope_row = slope[start:]
            maximum = f32(0)
            for q in range(node_count if mixture_indices[s] >= 0 else 0):
                low, high = u64(step + integer_part[q]), u64(step + integer_part[q] + 1)
                density_row[q] = densities[low] + fractional_part[q] * (
                    densities[high] - densities[low]
                )
                slope_row[q] = slopes[low] + fractional_part[q] * (slopes[high] - slopes[low])
                maximum = max(maximum, density_row[q])
            if mixture_indices[s] >= 0:
                log_scale += lookup[step] * np.log(np.float64(maximum))
                for q in range(node_count):
                    density_row[q] = max(density_row[q] * (f32(1) / maximum), f32(_MIN_FACTOR))
            lookup[step], start = start, start + node_count
        steps = first[s]
        for i in range(len(steps)):
            steps[i] = lookup[u64(steps[i])]
    return DensityRows(first, rounding, density, slope, log_scale)


@jit_internal
def _integrate_rows(
    density_rows: DensityRows,
    latent_nodes: Singles,
    has_loading: Mask,
    start: int,
    slope_moments: Singles,
) -> float:
    """Return the log integral of the rows from `start` on, minus `density_rows.log_scale`.

    `latent_nodes` is the (latents, nodes) displacement of each latent. `slope_moments[s]` gets the
    posterior mean of the slope of source s times each displacement that `has_loading[s]` marks, and
    lastly of the slope alone.
    """
    first, rounding, density, slope, _ = density_rows
    node_count = u64(latent_nodes.shape[1])
    weight, total = np.empty(latent_nodes.shape[1], np.float32), 0.0
    for i in range(slope_moments.shape[2]):
        for q in range(node_count):
            weight[q] = 1
        for s in range(len(first)):
            index = u64(first[s, start + i])
            for q in range(node_count):
                weight[q] = max(weight[q] * density[index + q], f32(_MIN_PRODUCT))
        mass = f32(0)
        for q in range(node_count):
            mass += weight[q]
        correction, inverse_mass = f32(0), f32(1) / mass
        for s in range(len(first)):
            index, total_slope = u64(first[s, start + i]), f32(0)
            for q in range(node_count):
                total_slope += weight[q] * slope[index + q]
            slope_moments[s, 3, i] = inverse_mass * total_slope
            for h in range(has_loading.shape[1]):
                if has_loading[s, h]:
                    moment = f32(0)
                    for q in range(node_count):
                        moment += weight[q] * slope[index + q] * latent_nodes[h, q]
                    slope_moments[s, h, i] = inverse_mass * moment
            correction += inverse_mass * total_slope * rounding[s, start + i]
        # The slopes correct the rounding to first order, and in expectation to second order.
        total += np.log(mass) + correction - f32(0.5) * correction * correction
    return total


@jit_internal
def _add_scores(
    block: Block, theta: Floats, columns: Singles, first: int, sources: Singles, start: int,
    slope_moments: Singles, regime: int, gradient: Floats, information: Floats,
) -> None:  # fmt: skip
    """Add a chunk's score vectors to `gradient`, and their outer products to `information`."""
    is_ill_conditioned = False
    for value in theta:
        is_ill_conditioned |= abs(value) > _MAX_FLOAT32_COEFFICIENT
    scores = np.empty((len(theta), slope_moments.shape[2]), np.float32)
    for p in range(len(theta)):
        a, t, score = block.equation[p], block.column[p], scores[p]
        mean_slope, latent = slope_moments[a, 3], t - len(columns)
        if latent < 0:
            values = columns[t][first + start :]
            jacobian_term = f32(
                block.is_included[regime, a] / theta[p] if t == block.members[a] else 0
            )
            for i in range(len(score)):
                score[i] = jacobian_term - mean_slope[i] * values[i]
        else:
            values = sources[len(block.members) + latent][start:]
            cross_moment = slope_moments[a, latent]
            for i in range(len(score)):
                score[i] = cross_moment[i] + mean_slope[i] * values[i]
        for q in range(-1, p + 1):
            other, product = scores[q] if q >= 0 else columns[-1], 0.0
            if is_ill_conditioned:
                for i in range(len(score)):
                    product += np.float64(score[i]) * np.float64(other[i])
            else:
                single = f32(0)
                for i in range(len(score)):
                    single += score[i] * other[i]
                product += single  # type: ignore[assignment]
            if q < 0:
                gradient[p] += product
            else:
                information[p, q] += product


@jit_internal
def accumulate_mixture_likelihood(
    block: Block, integrand: Integrand, theta: Floats, mixture_indices: Ints,
    gradient: Floats, information: Floats,
) -> float:  # fmt: skip
    """Return the log likelihood; add to `gradient` and to the lower triangle of `information`."""
    m, total, active = len(block.members), 0.0, np.empty(len(mixture_indices), np.int64)
    has_loading = np.zeros((len(mixture_indices), block.n_hidden), np.bool_)
    for p in range(len(theta)):
        if block.column[p] >= len(integrand.columns):
            has_loading[block.equation[p], block.column[p] - len(integrand.columns)] = True
    for regime in range(len(block.gram)):
        mean, root, log_determinant = compute_source_posterior(block, theta, regime)
        sources = estimate_sources(block, integrand, theta, mean, regime)
        displacements = multiply_transposed(root, integrand.nodes)
        latent_nodes = np.zeros((block.n_hidden, len(integrand.nodes)), np.float32)
        row_count, period = sources.shape[1], integrand.offsets.shape[1]
        for s in range(len(mixture_indices)):
            active[s] = mixture_indices[s] if s >= m or block.is_included[regime, s] > 0 else -1
            for h in range(block.n_hidden):
                for start in range(0, row_count, period):
                    add_scaled(sources[s][start : start + period], root[s, h], integrand.offsets[h])
            for q in range(len(integrand.nodes) if s >= m else 0):
                latent_nodes[s - m, q] = displacements[s, q]
        density_rows = _tabulate_densities(integrand, active, sources, displacements)
        total += density_rows.log_scale + row_count * (log_determinant + integrand.log_node_weight)
        for start in range(0, row_count, _CHUNK_SIZE):
            slope_moments = np.empty(
                (len(mixture_indices), 4, min(_CHUNK_SIZE, row_count - start)), np.float32
            )
            total += _integrate_rows(density_rows, latent_nodes, has_loading, start, slope_moments)
            arguments = integrand.columns, integrand.starts[regime], sources, start
            _add_scores(block, theta, *arguments, slope_moments, regime, gradient, information)
        for p in range(len(theta)):
            if block.column[p] == block.members[block.equation[p]]:
                total += block.is_included[regime, block.equation[p]] * row_count * np.log(theta[p])
    return total
