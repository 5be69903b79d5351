"""The local score of any family, and the cheaper screening score that guides proposals.

A continuous child averages its linear and non-linear forms. A discrete or censored child gets a
score-equivalent term for its discrete parents, plus the gain from its continuous parents. With
a model of change, `experiments.change_score` supplies all of the first and a term of the second.
"""

from __future__ import annotations

import numba
import numpy as np

from slimbayes.dag.design_matrix import CONTINUOUS_KIND, GROUP, LAG, DesignMatrix
from slimbayes.dag.feature_design import compute_bdeu_score, compute_moment_score
from slimbayes.dag.graph import toggle_parent
from slimbayes.dag.linear_score import compute_gaussian_score
from slimbayes.dag.score_cache import (
    LocalScore,
    get_family_fit,
    get_linear_score,
    hash_family,
    read_score,
    write_score,
)
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.numerics.jit import (
    jit_internal,
    jit_kernel,
    jit_no_refcount,
    jit_with_python,
)

# The parts that `family_scores.score_in_python` computes.
LINEAR_PART, NONLINEAR_PART, CONTINUOUS_GAIN, CHANGE_PART = range(4)
#: A discrete variable may also reweight a continuous one's density instead of shifting it. That
#: form gains the Gaussian mutual information, which is accurate up to this many nats per row.
MAX_TILT_PER_ROW = 0.1
# Salts that separate the kinds of entry in the cache of scores.
_TOTAL, _SCREENING, _PART = 0x1D872B41C6E97F35, 0x5851F42D4C957F2D, 0x2545F4914F6CDD1D


@jit_no_refcount
def is_linear_family(local_score: LocalScore, child: int, parents: Ints) -> bool:
    """Return whether the family is linear, and has only continuous variables and group shifts."""
    if not local_score.features.features.size:
        return True
    kind, term = local_score.design.kind, local_score.design.term
    is_linear = kind[child] == CONTINUOUS_KIND and not local_score.features.is_flexible[child]
    for a in range(len(parents)):
        is_linear &= kind[parents[a]] == CONTINUOUS_KIND or term[parents[a]] == GROUP
    return is_linear


@jit_no_refcount
def _hash_total(local_score: LocalScore, child: int, parents: Ints) -> int:
    key = hash_family(local_score.keys, child, parents) ^ _TOTAL
    return key ^ local_score.features.min_gain_hash ^ local_score.features.change_key


@jit_no_refcount
def get_family_score(local_score: LocalScore, child: int, parents: Ints, empty: Floats) -> float:
    """Return the local score inside a kernel; `empty` is any array of length 0."""
    if not local_score.features.change_key and is_linear_family(local_score, child, parents):
        return get_linear_score(local_score, child, parents, empty)
    score = read_score(local_score.scores, _hash_total(local_score, child, parents))
    return score if score == score else score_family(local_score, child, parents)


@jit_no_refcount
def get_screening_score(local_score: LocalScore, child: int, parents: Ints) -> float:
    """Return the screening score inside a kernel."""
    if is_linear_family(local_score, child, parents):
        design = local_score.design
        covariance, row_count = design.covariance, design.row_count[design.pattern[child]]
        return compute_gaussian_score(covariance[design.pattern[child]], row_count, parents, child)
    return _get_cached_screening_score(local_score, child, parents)


@jit_no_refcount
def _get_cached_screening_score(local_score: LocalScore, child: int, parents: Ints) -> float:
    key = hash_family(local_score.keys, child, parents) ^ _SCREENING
    score = read_score(local_score.scores, key)
    if score != score:
        score = _compute_base_score(local_score, child, parents, np.bool_(True))
        write_score(local_score.scores, key, score)
    return score


@jit_kernel
def score_family(local_score: LocalScore, child: int, parents: Ints) -> float:
    """Return the local score of a family, through the caches."""
    if not local_score.features.change_key and is_linear_family(local_score, child, parents):
        return get_family_fit(local_score, child, parents, np.empty(0))[0]
    key = _hash_total(local_score, child, parents)
    score = read_score(local_score.scores, key)
    if score == score:
        return score
    design, no = local_score.design, np.bool_(False)
    row_count = design.row_count[design.pattern[child]]
    if row_count < len(parents) + 2:
        score = 0.0
    elif design.kind[child] != CONTINUOUS_KIND:
        score = _score_discrete(local_score, child, parents)
        if local_score.features.change_key:
            score += _get_part(local_score, np.int64(CHANGE_PART), child, parents)
    else:
        score = _score_continuous(local_score, child, parents)
        subset = _select_same_kind(design, child, parents)
        if len(subset) < len(parents):
            tilt = _compute_base_score(local_score, child, parents, no)
            tilt -= _compute_base_score(local_score, child, subset, no)
            tilt = min(tilt, MAX_TILT_PER_ROW * row_count)
            tilt = max(tilt, _compute_reversed_gain(local_score, child, parents))
            score = max(score, _score_continuous(local_score, child, subset) + tilt)
    score = score if score == score else -np.inf
    write_score(local_score.scores, key, score)
    return score


@jit_internal
def _compute_reversed_gain(local_score: LocalScore, child: int, parents: Ints) -> float:
    """Return what a lone discrete parent would gain from `child`, or -inf if it is not alone."""
    pattern, term = local_score.design.pattern, local_score.design.term
    is_alone = parents[0] < len(pattern) and (len(parents) == 1 or term[parents[1]] >= GROUP)
    if not is_alone or pattern[parents[0]] != pattern[child]:
        return -np.inf
    if local_score.design.kind[parents[0]] == CONTINUOUS_KIND:
        return -np.inf
    return _get_part(local_score, np.int64(CONTINUOUS_GAIN), parents[0], np.full(1, child))


@jit_internal
def _select_same_kind(design: DesignMatrix, child: int, parents: Ints) -> Ints:
    """Return the parents that are continuous exactly if `child` is, and those of known direction.

    The latter are lags, baselines and group shifts.
    """
    subset, size, is_continuous = np.empty_like(parents), 0, design.kind[child] == CONTINUOUS_KIND
    for parent in parents:
        is_exogenous = LAG <= design.term[parent] <= GROUP
        if is_exogenous or (design.kind[parent] == CONTINUOUS_KIND) == is_continuous:
            subset[size], size = parent, size + 1
    return subset[:size]


@jit_kernel
def drop_weak_parents(local_score: LocalScore, child: int, parents: Ints) -> Ints:
    """Eliminate parents backwards while the screening score loses less than their `min_gain`."""
    min_gain, kept = local_score.features.min_gain, parents.copy()
    while min_gain.size and len(kept):
        score, others = _get_cached_screening_score(local_score, child, kept), kept[1:].copy()
        weakest, smallest_gain = -1, np.inf
        for a in range(len(kept)):
            if a:
                others[a - 1] = kept[a - 1]
            gain = score - _get_cached_screening_score(local_score, child, others)
            if gain < min(smallest_gain, min_gain[child, kept[a]]):
                weakest, smallest_gain = a, gain
        if weakest < 0:
            break
        kept = kept[: toggle_parent(kept, len(kept), kept[weakest])]
    return kept


@jit_internal
def _compute_screening_gain(
    local_score: LocalScore, child: int, parents: Ints, reference: Ints
) -> float:
    score = _get_cached_screening_score(local_score, child, parents)
    return score - _get_cached_screening_score(local_score, child, reference)


@jit_internal
def _score_discrete(local_score: LocalScore, child: int, parents: Ints) -> float:
    design, no = local_score.design, np.bool_(False)
    if len(_select_same_kind(design, child, parents)) == len(parents):
        return _compute_base_score(local_score, child, parents, no)
    strong = drop_weak_parents(local_score, child, parents)
    subset = _select_same_kind(design, child, strong)
    score = _compute_base_score(local_score, child, subset, no)
    if len(subset) < len(strong):
        score += _get_part(local_score, np.int64(CONTINUOUS_GAIN), child, strong)
    return score + _compute_screening_gain(local_score, child, parents, strong)


@jit_kernel
def _compute_base_score(
    local_score: LocalScore, child: int, parents: Ints, may_use_splines: bool | np.bool_
) -> float:
    """Return the moment score, with BDeu in its place for the parents that a table can hold."""
    features, pattern, no = local_score.features, local_score.design.pattern[child], np.bool_(False)
    row_count = local_score.design.row_count[pattern]
    if row_count == 0:
        return 0.0
    tabulated, size, score = np.empty_like(parents), 0, 0.0
    for parent in parents:
        if features.level_count[parent] and features.level_count[child]:
            tabulated[size], size = parent, size + 1
    tabulated = tabulated[:size]
    if features.level_count[child]:
        # BDeu has its own Occam factor, so the half log of the rows in each edge penalty is undone.
        score = compute_bdeu_score(features, local_score.design.row_mask[pattern], child, tabulated)
        score += 0.5 * size * np.log(row_count)
        pooled = pattern + len(features.covariance) - len(local_score.design.row_count)
        if size == len(parents) and pooled == pattern:
            return score
        score -= compute_moment_score(features, pooled, row_count, child, tabulated, no)
    moment_score = compute_moment_score(features, pattern, row_count, child, parents, no)
    if may_use_splines and features.is_flexible[child] and len(parents):
        splines = compute_moment_score(
            features, pattern, row_count, child, parents, may_use_splines
        )
        moment_score = max(moment_score, splines)
    return score + moment_score


@jit_internal
def _score_continuous(local_score: LocalScore, child: int, parents: Ints) -> float:
    """Return the log of the mean evidence of the linear and the non-linear forms.

    The non-linear forms are fitted with every group shift and without the weak parents. The
    screening score supplies the difference between that family and `parents`.
    """
    design, features = local_score.design, local_score.features
    if features.change_key:
        return _get_part(local_score, np.int64(CHANGE_PART), child, parents)
    has_categorical = False
    for parent in parents:
        has_categorical |= features.feature_map.is_categorical[parent]
    if has_categorical:
        linear = _get_part(local_score, np.int64(LINEAR_PART), child, parents)
    else:
        linear = get_family_fit(local_score, child, parents, np.empty(0))[0]
    if not features.is_flexible[child]:
        return linear
    fitted, size = np.empty(len(design.term), np.int64), 0
    for parent in drop_weak_parents(local_score, child, parents):
        if design.term[parent] < GROUP:
            fitted[size], size = parent, size + 1
    for shift in range(len(design.pattern), len(design.term)):
        if design.term[shift] >= GROUP:
            fitted[size], size = shift, size + 1
    nonlinear = _get_part(local_score, np.int64(NONLINEAR_PART), child, fitted[:size])
    nonlinear += _compute_screening_gain(local_score, child, parents, fitted[:size])
    return np.logaddexp(linear, nonlinear) - np.log(2)


@jit_internal
def _get_part(local_score: LocalScore, part: np.int64, child: int, parents: Ints) -> float:
    key = hash_family(local_score.keys, child, parents) ^ (_PART >> int(part))
    if part == CHANGE_PART:
        key ^= local_score.features.min_gain_hash ^ local_score.features.change_key
    score = read_score(local_score.scores, key)
    if score != score:
        score = _call_python(local_score, part, child, parents)
        write_score(local_score.scores, key, score)
    return score


def _score_in_python(local_score: LocalScore, part: int, child: int, parents: Ints) -> float:
    from slimbayes.dag.family_scores import score_in_python

    return float(score_in_python(local_score, part, child, parents))


@jit_with_python
def _call_python(local_score: LocalScore, part: np.int64, child: int, parents: Ints) -> float:
    owned = parents.copy()
    with numba.objmode(score="float64"):
        score = _score_in_python(local_score, int(part), child, owned)
    return score
