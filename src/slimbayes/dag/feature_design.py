"""The features of a design matrix, and the scores that need only moments or a table of counts.

These scores are equal for Markov-equivalent graphs if no spline enters, so that the steps of a
discrete variable are never evidence of direction.
"""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slimbayes.dag.design_matrix import CONTINUOUS_KIND, GROUP, DesignMatrix, compute_moments
from slimbayes.mechanisms.features import FeatureMap, fit_feature_map
from slimbayes.numerics.arrays import Floats, Ints, Mask, Singles
from slimbayes.numerics.jit import jit_internal
from slimbayes.numerics.linalg import factorize_cholesky
from slimbayes.numerics.references import pass_by_reference

if TYPE_CHECKING:
    from slimbayes.experiments.change_model import ChangeModel

#: The equivalent sample size of the BDeu score.
EQUIVALENT_SAMPLE_SIZE = 4.0
# The screening score has this many splines for a parent, with this prior variance relative to the
# noise variance.
_SCREENING_SPLINES, _SCREENING_VARIANCE = 6, 10.0
_RIDGE = 1e-7
# This fraction of the covariance between groups stays, so a group-level variable is not constant.
_BETWEEN_FRACTION = 1e-7


@dataclass(frozen=True)
class Forms:
    """The forms that each family may take.

    Attributes
    ----------
    is_flexible : (variables,)
        Whether the variable's mechanism may be non-linear.
    table_levels
        {source: ascending working values} for each source that contingency tables score.
    max_components
        Of a free noise mixture.
    min_gain : (variables, columns)
        A parent that adds less than this to the screening score gets no non-linear fit of its own.
        By default every parent gets one.
    changes
        If given, what the groups change is summed out of each score, and no shift is a parent.
    """

    feature_map: FeatureMap
    is_flexible: Mask
    table_levels: dict[int, Floats]
    max_components: int
    min_gain: Floats | None = None
    changes: ChangeModel | None = None


@pass_by_reference
class FeatureDesign(NamedTuple):
    """The features of every row, their covariances, and the level codes of discrete variables."""

    feature_map: FeatureMap
    features: Singles
    is_flexible: Mask  # (variables,)
    max_components: int
    level_count: Ints  # (columns,): 0 unless the variable is scored by contingency tables
    codes: NDArray[np.uint8]  # (columns, rows)
    # Source j owns the rows start[j]:start[j + 1] of `covariance`: linear columns, then splines.
    start: Ints
    linear_count: Ints
    # (patterns, columns, columns). With a model of change, the covariances within the groups come
    # first, and the pooled ones follow.
    covariance: Floats
    min_gain: Floats  # empty if every parent gets a non-linear fit
    min_gain_hash: int  # lets several thresholds share one cache of scores
    change_key: int  # `ChangeModel.key`, or 0


_NO_INTS, _NO_FLAGS = np.zeros(0, np.int64), np.zeros(0, bool)
#: Serves a design in which every family is linear and continuous.
NO_FEATURES = FeatureDesign(
    fit_feature_map(np.zeros((0, 0)), _NO_FLAGS, _NO_INTS), np.zeros((0, 0), np.float32), _NO_FLAGS,
    1, _NO_INTS, np.zeros((0, 0), np.uint8), _NO_INTS, _NO_INTS, np.zeros((0, 0, 0)),
    np.zeros((0, 0)), 0, 0,
)  # fmt: skip


def create_linear_forms(design: DesignMatrix) -> Forms:
    no_splines = np.zeros(len(design.kind), bool)
    feature_map = fit_feature_map(design.columns[:-1], no_splines, no_splines.astype(np.int64))
    return Forms(feature_map, np.zeros(len(design.pattern), bool), {}, 1)


def build_feature_design(design: DesignMatrix, forms: Forms) -> FeatureDesign:
    is_continuous = design.kind[: len(design.pattern)] == CONTINUOUS_KIND
    if not forms.is_flexible.any() and is_continuous.all() and not forms.changes:
        return NO_FEATURES
    feature_map = forms.feature_map
    level_count = np.zeros(len(design.kind), np.int64)
    features = feature_map.compute_features(design.columns[:-1])
    codes = np.zeros((len(design.kind), design.columns.shape[1]), np.uint8)
    for variable, levels in forms.table_levels.items():
        codes[variable] = np.searchsorted((levels[1:] + levels[:-1]) / 2, design.columns[variable])
        level_count[variable] = len(levels)
    linear = [feature_map.get_linear_indices(source) for source in range(len(design.kind))]
    blocks = [
        indices
        if feature_map.is_categorical[source]
        else np.append(indices, feature_map.get_smooth_indices(source, _SCREENING_SPLINES))
        for source, indices in enumerate(linear)
    ]
    start = np.cumsum([0, *map(len, blocks)])
    _, center, covariance = compute_moments(
        features[np.concatenate([*blocks, [0]])], design.row_mask
    )
    if forms.changes:
        within = remove_group_means(center, covariance, start[:-1][design.term == GROUP])
        covariance = np.concatenate([within, covariance])
    feature_design = FeatureDesign(
        feature_map, features, forms.is_flexible, forms.max_components, level_count, codes, start,
        np.array([*map(len, linear)]), covariance, NO_FEATURES.min_gain, 0, 0,
    )  # fmt: skip
    return update_thresholds(feature_design, forms)


def update_thresholds(features: FeatureDesign, forms: Forms) -> FeatureDesign:
    """Follow a change of `forms.min_gain` or of `forms.changes`, neither of which has moments."""
    min_gain = NO_FEATURES.min_gain if forms.min_gain is None else forms.min_gain
    return features._replace(
        min_gain=min_gain,
        min_gain_hash=zlib.crc32(min_gain.tobytes()),
        change_key=forms.changes.key if forms.changes else 0,
    )


def remove_group_means(center: Floats, covariance: Floats, indicators: Ints) -> Floats:
    """Return each pattern's covariance within the groups; all but one have `indicators`."""
    fraction, deviation = center[:, indicators], covariance[:, indicators]
    fraction = np.hstack([fraction, 1 - fraction.sum(axis=1, keepdims=True)])
    deviation = np.hstack([deviation, deviation.sum(axis=1, keepdims=True)])
    deviation /= np.sqrt(fraction.clip(min=1e-12))[:, :, None]
    within: Floats = covariance - (1 - _BETWEEN_FRACTION) * (deviation.swapaxes(1, 2) @ deviation)
    return within


@jit_internal
def compute_moment_score(
    features: FeatureDesign, pattern: int, row_count: float, child: int, parents: Ints,
    with_splines: bool | np.bool_,
) -> float:  # fmt: skip
    """Return the Gaussian score of a family, with indicators for the levels of a categorical.

    It charges half the log of `row_count` for each linear weight beyond one for each edge. With
    `with_splines`, the parents' splines are integrated out under a fixed prior.
    """
    start, linear_count = features.start, features.linear_count
    covariance, size = features.covariance[pattern], linear_count[child]
    for parent in parents:
        size += start[parent + 1] - start[parent]
    indices, count = np.empty(size, np.int64), 0
    for parent in parents:
        for column in range(start[parent], start[parent] + linear_count[parent]):
            indices[count], count = column, count + 1
    first_spline = count
    for parent in parents[: len(parents) if with_splines else 0]:
        for column in range(start[parent] + linear_count[parent], start[parent + 1]):
            indices[count], count = column, count + 1
    first_child = count
    for column in range(start[child], start[child] + linear_count[child]):
        indices[count], count = column, count + 1

    factor, spline_precision = np.empty((count, count)), 1 / (_SCREENING_VARIANCE * row_count)
    for a in range(count):
        for b in range(a + 1):
            factor[a, b] = covariance[indices[a], indices[b]]
        factor[a, a] += spline_precision if first_spline <= a < first_child else _RIDGE
    factorize_cholesky(factor, count)
    score = -0.5 * np.log(row_count) * (first_spline * linear_count[child] - len(parents))
    for a in range(first_spline, first_child):
        score -= 0.5 * linear_count[child] * np.log(factor[a, a] ** 2 / spline_precision)
    for a in range(first_child, count):
        score -= row_count * np.log(factor[a, a])
    return score


@jit_internal
def compute_bdeu_score(
    features: FeatureDesign, row_mask: Singles, child: int, parents: Ints
) -> float:
    """Return the BDeu log marginal likelihood (Heckerman et al. 1995) of a discrete family."""
    row_count, level_count = len(row_mask), features.level_count[child]
    configuration, occupied_count, possible_count = np.zeros(row_count, np.uint32), 1, 1.0
    for parent in parents:
        codes, radix = features.codes[parent], np.uint32(features.level_count[parent])
        for i in range(row_count):
            configuration[i] = configuration[i] * radix + codes[i]
        occupied_count, possible_count = occupied_count * int(radix), possible_count * radix
        if occupied_count > row_count:  # renumber the configurations that occur
            labels, occupied_count = np.full(occupied_count, -1), 0
            for i in range(row_count):
                if labels[configuration[i]] < 0:
                    labels[configuration[i]], occupied_count = occupied_count, occupied_count + 1
                configuration[i] = labels[configuration[i]]
    counts, codes = np.zeros((occupied_count, level_count), np.float32), features.codes[child]
    for i in range(row_count):
        counts[configuration[i], codes[i]] += row_mask[i]
    row_prior = EQUIVALENT_SAMPLE_SIZE / possible_count
    cell_prior, score = row_prior / level_count, 0.0
    empty_row, empty_cell = math.lgamma(row_prior), math.lgamma(cell_prior)
    for row in counts:
        total = 0.0
        for count in row:
            if count > 0:
                total += count
                score += math.lgamma(cell_prior + count) - empty_cell
        if total > 0:
            score += empty_row - math.lgamma(row_prior + total)
    return score
