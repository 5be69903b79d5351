"""A Gaussian regression whose intercept, slopes and noise scale may change in each group.

The kernels take one Gram matrix for each group, over the columns [1, regressors, response], so
their cost is linear in the number of groups.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.numerics.jit import jit_kernel, jit_no_refcount
from slimbayes.numerics.linalg import factorize_cholesky, solve_lower, solve_upper

#: How a group's conditional mean differs from the shared one: not at all, in its intercept, by
#: having no parents, or in its intercept and some slopes.
UNCHANGED, MEAN, CUT, SLOPES = range(4)
MIN_VARIANCE = 1e-10
_MAX_SWEEPS = 6
# The rows that a group needs for a scale of its own, and for each column to have its own slopes.
_MIN_SCALE_ROWS, _ROWS_PER_COLUMN = 8, 3
# The typical log prior odds against a change of scale, which heavy tails multiply too.
_SCALE_PRIOR_COST = 3.0


class GroupMoments(NamedTuple):
    gram: Floats  # (groups, columns, columns)
    row_count: Floats  # (groups,)
    # (columns - 1,): the bit of a regressor's parent; 0 for the intercept and for a spline
    parent_bit: Ints
    ridge: Floats  # (columns - 1,): the prior precision, relative to that of the noise
    has_shared_columns: bool  # whether any regressor but the intercept has the bit 0


class ChangeOptions(NamedTuple):
    """The forms of a group's mean. Option k < 4 has kind k, and option SLOPES frees all slopes."""

    kind: Ints
    free_parents: Ints  # a bit mask
    log_weight: Floats  # the log prior probability of the option, given its kind


class FamilyPrior(NamedTuple):
    log_table: Floats  # (rows, kinds, 2): the last axis is whether the scale changes
    row: Ints  # (groups,): each group's row of `log_table`


class ChangeFit(NamedTuple):
    """The most probable changes, and each group's posterior given those of the other groups."""

    option: Ints  # (groups,)
    variance: Floats  # (groups,): 0 where the group shares the noise scale
    probability: Floats  # (groups, options, 2): the last axis is whether the scale changes
    own_variance: Floats  # (groups, options): the estimate if the scale changes
    tail_cost: Floats  # (groups,): what a unit of tail factor adds to the cost of an own scale


@jit_no_refcount
def _profile_gram(gram: Floats, parent_bit: Ints, kind: int, free_parents: int, out: Floats) -> int:
    """Fill `out` with `gram` after minimising over the group's own coefficients; count those."""
    size, free_count = len(gram), 0
    for a in range(size):
        for b in range(size):
            is_dropped = kind == CUT and (0 < a < size - 1 or 0 < b < size - 1)
            out[a, b] = 0.0 if is_dropped else gram[a, b]
    for c in range(size - 1 if kind != UNCHANGED else 0):
        if c and not parent_bit[c] & free_parents:
            continue
        free_count += 1
        if out[c, c] > 1e-9 * gram[c, c]:
            for a in range(size):
                factor = out[a, c] / out[c, c] if a != c else 0.0
                for b in range(size):
                    out[a, b] -= factor * out[c, b]
        for a in range(size):
            out[a, c] = out[c, a] = 0.0
    return free_count


@jit_no_refcount
def _add_scaled(total: Floats, matrix: Floats, factor: float) -> None:
    for a in range(len(total)):
        for b in range(len(total)):
            total[a, b] += factor * matrix[a, b]


@jit_no_refcount
def _sum_squares(gram: Floats, contrast: Floats) -> float:
    total = 0.0
    for a in range(len(gram)):
        for b in range(len(gram)):
            total += contrast[a] * gram[a, b] * contrast[b]
    return total


@jit_no_refcount
def _maximize_likelihood(
    shared: Floats, shared_count: float, weighted: Floats, gram: Floats, row_count: float,
    has_own_scale: bool | np.bool_, start: Floats, contrast: Floats, factor: Floats,
) -> tuple[float, float]:  # fmt: skip
    """Return the log likelihood of all groups, and the variance of the one with this `gram`.

    `shared` sums the other groups that share the scale, and `weighted` the rest, each divided by
    its variance. Reweighted least squares leads from `start` to `contrast`, [-coefficients, 1].
    """
    size, previous, variance, shared_precision, precision = len(gram) - 1, -np.inf, 1.0, 0.0, 0.0
    for a in range(size + 1):
        contrast[a] = start[a]
    for iteration in range(12):
        others, own = _sum_squares(shared, contrast), _sum_squares(gram, contrast)
        if has_own_scale:
            shared_variance, variance = others / shared_count, own / row_count
        else:
            shared_variance = variance = (others + own) / (shared_count + row_count)
        shared_variance = max(shared_variance, MIN_VARIANCE)
        variance = max(variance, MIN_VARIANCE)
        current = -0.5 * (shared_count * np.log(shared_variance) + row_count * np.log(variance))
        current -= 0.5 * _sum_squares(weighted, contrast)
        drift = abs(shared_variance * shared_precision - 1) + abs(variance * precision - 1)
        is_converged = drift * drift * min(shared_count, row_count + 1) < 0.2
        if iteration and (current < previous + 0.05 or is_converged):
            return current, variance
        previous, shared_precision, precision = current, 1 / shared_variance, 1 / variance
        for a in range(size + 1):
            for b in range(a + 1):
                factor[a, b] = shared[a, b] * shared_precision + weighted[a, b]
                factor[a, b] += gram[a, b] * precision
        factorize_cholesky(factor, size)
        for a in range(size):
            contrast[a] = -factor[size, a]
        solve_lower(factor, contrast, size)
        solve_upper(factor, contrast, size)
    return previous, variance


class _Cavity(NamedTuple):
    """The profiled Gram matrices of all groups but one, and workspace for fitting that one."""

    shared: Floats  # summed over the groups that share the scale
    weighted: Floats  # summed over the others, each divided by its variance
    contrast: Floats  # [-coefficients, 1] of the most probable changes so far
    best_contrast: Floats
    trial_contrast: Floats
    trial_gram: Floats
    factor: Floats


@jit_no_refcount
def _update_group(
    moments: GroupMoments, options: ChangeOptions, log_prior: Floats, cost: float,
    scale_cost: float, inverse_temperature: float, margin: float, cavity: _Cavity,
    shared_count: float, count: float, group: int, fit: ChangeFit,
) -> tuple[float, float]:  # fmt: skip
    """Fill the entries of `group` in `fit`, and move `cavity.contrast` to its best option.

    Returns that option's tempered log likelihood, and what the sum over options adds to it.
    """
    gram, posterior, size = moments.gram[group], fit.probability[group], len(cavity.contrast)
    has_slopes = len(options.kind) > SLOPES and min(count, shared_count) >= _ROWS_PER_COLUMN * size
    has_scale = count >= _MIN_SCALE_ROWS and shared_count >= _MIN_SCALE_ROWS + size
    best, likelihood, bound, slope_bound = -np.inf, 0.0, np.inf, np.inf
    widest = 2 * (SLOPES if has_slopes else MEAN) + has_scale
    is_bounded = (has_slopes or len(options.kind) <= CUT) and not moments.has_shared_columns
    # No change comes first, and then the widest one, which bounds the likelihood of the others.
    for step in range(2 * len(options.kind)):
        index = widest if step == 1 else 1 if step == widest else step
        option, scale = index >> 1, index & 1
        kind, posterior[option, scale] = options.kind[option], -np.inf
        prior = log_prior[kind, scale] + options.log_weight[option] - scale * scale_cost
        if moments.row_count[group] == 0:  # no change could be sized
            prior = -np.inf if index else 0.0
        limit = slope_bound if option > SLOPES and not scale else bound
        if not is_bounded and kind == CUT:
            limit = np.inf
        if (
            prior == -np.inf
            or (scale and not has_scale)
            or (kind == SLOPES and not has_slopes)
            or limit + prior - cost * ((kind > UNCHANGED) + (kind == SLOPES)) < best - margin
        ):
            continue
        free = options.free_parents[option]
        prior -= cost * _profile_gram(gram, moments.parent_bit, kind, free, cavity.trial_gram)
        value, variance = _maximize_likelihood(
            cavity.shared, shared_count, cavity.weighted, cavity.trial_gram, count, scale > 0,
            cavity.contrast, cavity.trial_contrast, cavity.factor,
        )  # fmt: skip
        value *= inverse_temperature
        bound = value if step == 1 else bound
        slope_bound = value if option == SLOPES and not scale else min(slope_bound, bound)
        posterior[option, scale] = value + prior
        if scale:
            fit.own_variance[group, option] = variance
        if value + prior > best:
            best, likelihood = value + prior, value
            fit.option[group], fit.variance[group] = option, variance * scale
            for a in range(size):
                cavity.best_contrast[a] = cavity.trial_contrast[a]
    total = 0.0
    for index in range(posterior.size):
        relative = posterior[index >> 1, index & 1] - best
        posterior[index >> 1, index & 1] = np.exp(relative) if relative > -np.inf else 0.0
        total += posterior[index >> 1, index & 1]
    for index in range(posterior.size):
        posterior[index >> 1, index & 1] /= total
    for a in range(size):
        cavity.contrast[a] = cavity.best_contrast[a]
    return likelihood, best - likelihood + np.log(total)


@jit_no_refcount
def _add_group(cavity: _Cavity, gram: Floats, variance: float, sign: float) -> float:
    """Add `sign` times a group's `gram`. Return `sign` if the group shares the scale, else 0."""
    _add_scaled(cavity.weighted if variance else cavity.shared, gram, sign / (variance or 1.0))
    return 0.0 if variance else sign


@jit_kernel
def fit_changes(
    moments: GroupMoments, options: ChangeOptions, prior: FamilyPrior, tail_factor: Floats,
    inverse_temperature: float, margin: float, fit: ChangeFit,
) -> float:  # fmt: skip
    """Fill `fit`, and return the tempered log evidence, with the changes summed out.

    Coordinate ascent finds the most probable changes. The sum then runs over each group's options,
    with the other groups' changes fixed and the shared parameters refitted. That is exact if only
    one group may change. An option that a bound puts `margin` nats below the best is skipped.
    """
    grams, parent_bit, size = moments.gram, moments.parent_bit, moments.gram.shape[1]
    profiled = np.empty_like(grams)
    squares, vectors = np.empty((4, size, size)), np.zeros((3, size))
    cavity = _Cavity(
        squares[0], squares[1], vectors[0], vectors[1], vectors[2], squares[2], squares[3]
    )
    cavity.contrast[size - 1], total_count, fixed_count, evidence = 1.0, 0.0, 0.0, 0.0
    counts = np.empty(len(grams))
    for g in range(len(grams)):  # a batch spends one row on its intercept
        log_prior = prior.log_table[prior.row[g]]
        counts[g] = max(moments.row_count[g] - (log_prior[UNCHANGED, 0] == -np.inf), 0.0)
        total_count += counts[g]
        fixed_count += counts[g] * (log_prior[MEAN, 0] == -np.inf)
    for g in range(len(grams)):  # the ascent starts with every coefficient free that can be
        log_prior = prior.log_table[prior.row[g]]
        is_large = min(fixed_count, counts[g]) >= 4 * _ROWS_PER_COLUMN * size
        kind = SLOPES if is_large and log_prior[SLOPES, 0] > -np.inf else MEAN
        kind = kind if log_prior[MEAN, 0] > -np.inf else UNCHANGED
        _profile_gram(grams[g], parent_bit, kind, options.free_parents[kind], profiled[g])
        fit.option[g], fit.variance[g] = kind, 0.0

    for sweep in range(_MAX_SWEEPS):
        squares[:2], shared_count = 0.0, 0.0
        for a in range(size - 1):
            cavity.shared[a, a] = moments.ridge[a]
        for g in range(len(grams)):
            shared_count += counts[g] * _add_group(cavity, profiled[g], fit.variance[g], 1.0)
        is_stable, evidence = sweep > 0, 0.0
        for g in range(len(grams)):
            count, old_option, old_variance = counts[g], fit.option[g], fit.variance[g]
            shared_count += count * _add_group(cavity, profiled[g], old_variance, -1.0)
            information = count * (1 - count / max(total_count, 1.0))
            cost = 0.5 * np.log1p(inverse_temperature * information)
            fit.tail_cost[g] = cost + _SCALE_PRIOR_COST
            scale_cost = cost + (tail_factor[g] - 1) * fit.tail_cost[g]
            likelihood, remainder = _update_group(
                moments, options, prior.log_table[prior.row[g]], cost, scale_cost,
                inverse_temperature, margin if sweep else 0.0, cavity, shared_count, count, g, fit,
            )  # fmt: skip
            option, variance = fit.option[g], fit.variance[g]
            is_stable &= option == old_option and (variance > 0) == (old_variance > 0)
            kind, free = options.kind[option], options.free_parents[option]
            _profile_gram(grams[g], parent_bit, kind, free, profiled[g])
            shared_count += count * _add_group(cavity, profiled[g], variance, 1.0)
            evidence += remainder
            if g == len(grams) - 1:
                evidence += likelihood
            elif variance:  # the terms of this group's density that `weighted` leaves out
                evidence += inverse_temperature * 0.5 * count * (1 - np.log(variance))
        if is_stable:
            break
    return evidence


@jit_kernel
def apply_tail_factors(fit: ChangeFit, tail_factor: Floats) -> float:
    """Reweight a `fit` with tail factors of 1, and return the change of its tempered log evidence.

    This equals a refit if no group with a larger factor has its own scale in `fit`.
    """
    change = 0.0
    for g in range(len(tail_factor)):
        if tail_factor[g] > 1:
            posterior, total = fit.probability[g], 0.0
            weight = np.exp((1 - tail_factor[g]) * fit.tail_cost[g])
            for option in range(len(posterior)):
                posterior[option, 1] *= weight
                total += posterior[option, 0] + posterior[option, 1]
            for index in range(posterior.size):
                posterior[index >> 1, index & 1] /= total
            change += np.log(total)
    return change


@jit_kernel
def draw_coefficients(
    moments: GroupMoments, options: ChangeOptions, option: Ints, variance: Floats, normal: Floats,
    coefficients: Floats, sd: Floats,
) -> None:  # fmt: skip
    """Draw each group's `coefficients` and `sd` given its changes; the shared ones come last.

    `normal` is (groups + 1, columns) standard normal draws. Zeros give the estimates.
    """
    grams, row_count, parent_bit, ridge, _ = moments
    group_count, size = len(grams), grams.shape[1] - 1
    profiled, factor = np.empty_like(grams[0]), np.zeros((size + 1, size + 1))
    shared, weighted = np.zeros_like(factor), np.zeros_like(factor)
    shared_count, freedom, contrast, start = 0.0, -size, np.empty(size + 1), np.zeros(size + 1)
    for a in range(size):
        shared[a, a] = ridge[a]
    for g in range(group_count):
        kind, free = options.kind[option[g]], options.free_parents[option[g]]
        free_count = _profile_gram(grams[g], parent_bit, kind, free, profiled)
        _add_scaled(weighted if variance[g] else shared, profiled, 1 / (variance[g] or 1.0))
        shared_count += 0.0 if variance[g] else row_count[g]
        freedom += 0.0 if variance[g] else row_count[g] - free_count
        sd[g] = np.sqrt(variance[g] * row_count[g] / max(row_count[g] - free_count, 1.0))
    start[size], profiled[:] = 1.0, 0.0
    _, shared_variance = _maximize_likelihood(
        shared, shared_count, weighted, profiled, 0.0, np.bool_(False), start, contrast, factor
    )
    inflation = np.sqrt(shared_count / max(freedom, 1.0))
    sd[-1] = np.sqrt(shared_variance) * inflation
    sd[-1] *= np.exp(normal[-1, size] / np.sqrt(2 * max(freedom, 1.0)))
    for a in range(size):
        start[a] = inflation * normal[-1, a]
    solve_upper(factor, start, size)
    for a in range(size):
        coefficients[-1, a] = start[a] - contrast[a]

    indices = np.empty(size, np.int64)
    for g in range(group_count):
        kind, free, own, count = options.kind[option[g]], options.free_parents[option[g]], start, 0
        sd[g] = sd[g] * np.exp(normal[g, size] / np.sqrt(2 * row_count[g])) if sd[g] else sd[-1]
        for a in range(size):
            coefficients[g, a] = 0.0 if kind == CUT and a else coefficients[-1, a]
            if kind != UNCHANGED and (a == 0 or parent_bit[a] & free):
                indices[count], count = a, count + 1
        for a in range(count):
            gram = grams[g, indices[a]]
            own[a] = gram[size]
            for b in range(size):
                own[a] -= gram[b] * coefficients[g, b]
            for b in range(a + 1):
                factor[a, b] = gram[indices[b]]
            factor[a, a] += 0.05 if a else 1e-6  # a parent may be constant within the group
        factorize_cholesky(factor, count)
        solve_lower(factor, own, count)
        for a in range(count):
            own[a] += sd[g] * normal[g, a]
        solve_upper(factor, own, count)
        for a in range(count):
            coefficients[g, indices[a]] += own[a]


@jit_kernel
def draw_changes(
    moments: GroupMoments, options: ChangeOptions, cumulative: Floats, own_variance: Floats,
    regressor_means: Floats, uniform: Floats, normal: Floats, choice: Ints, out: Floats,
) -> int:  # fmt: skip
    """Draw each group's `choice`, 2 * option + whether its scale changes; return their OR.

    `cumulative` is the distribution function of each group's choice. The last row of `out` gets the
    shared coefficients and log sd. Row g gets what group g adds to those, and then what it adds to
    its mean, given the `regressor_means` of each group's leading columns.
    """
    count, size, union = len(choice), normal.shape[1] - 1, 0
    option, variance = np.empty(count, np.int64), np.empty(count)
    for g in range(count):
        index = 0
        while cumulative[g, index] <= uniform[g]:
            index += 1
        choice[g], option[g], union = index, index >> 1, union | index
        variance[g] = own_variance[g, index >> 1] * (index & 1)
    coefficients, sd = np.empty((count + 1, size)), np.empty(count + 1)
    draw_coefficients(moments, options, option, variance, normal, coefficients, sd)
    for a in range(size):
        out[count, a] = coefficients[count, a]
    out[count, size] = np.log(sd[count])
    for g in range(count):
        total = 0.0
        for a in range(size):
            out[g, a] = coefficients[g, a] - coefficients[count, a]
            total += out[g, a] * regressor_means[g, a] if a < regressor_means.shape[1] else 0.0
        out[g, size], out[g, size + 1] = np.log(sd[g] / sd[count]), total
    return union
