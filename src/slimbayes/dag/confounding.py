"""The test that decides whether the default target of `DAG` includes latent confounders.

A graph absorbs the covariance that a latent causes, by extra edges. The residuals of neighbours are
then uncorrelated but, unless all noise is Gaussian, not independent. This module reads the pilot's
graph and its cached fits, and compiles nothing.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, ndtr

from slimbayes.dag.design_matrix import CONTINUOUS_KIND, VARIABLE
from slimbayes.dag.lagged_dataset import LaggedDataset
from slimbayes.dag.local_score import score_family
from slimbayes.dag.misspecification import get_observed_columns
from slimbayes.dag.score_cache import get_family_fit
from slimbayes.dag.target import Target
from slimbayes.data.column_types import CATEGORICAL
from slimbayes.data.labels import format_labels
from slimbayes.data.schema import Dataset, Schema
from slimbayes.exceptions import Finding
from slimbayes.experiments.change_score import ChangeScorer, fit_linear_residual
from slimbayes.likelihoods.gaussian_mixture import GAUSSIAN
from slimbayes.numerics.arrays import Floats, Mask

#: The limits of a model with latents: in variables, and in rows when `DAG` chooses it.
MAX_VARIABLES, MAX_ROWS = 300, 20_000
#: The probability that the test of dependence fires on a table without latents.
FALSE_ALARM_RATE = 0.03
# The level of the test of the mediators. It is higher for three variables, where a search is quick.
_MEDIATOR_LEVEL, _SMALL_TABLE_MEDIATOR_LEVEL = 0.01, 0.1
# Once a test has fired, the search for latents also covers the pairs that fail at this level.
_SEARCH_LEVEL = 0.05
# Without a search, a pair is reported at this level for the whole table.
_REPORTED_LEVEL = 0.001
# The share of the false alarm rate that goes to the terms of the fourth order alone.
_FOURTH_ORDER_SHARE = 0.75
# No linear latent accounts for a non-linear form that gains more than this, in nats per row.
_MAX_NONLINEAR_GAIN = 0.12
# A misfit is large if the temperature lets the rows count for fewer than the first number. Latents
# are then searched for only if the dependence is confined to the second number of variables.
_MIN_TOLERATED_ROWS, _MAX_VARIABLES_WITH_MISFIT = 140, 3
# The largest graph that is searched for latents without, and with, a pair at `_REPORTED_LEVEL`.
_MAX_SEARCHED_VARIABLES = 15, 50
_MIN_ROWS, _MAX_TESTED_ROWS, _MAX_RESIDUAL = 50, 10_000, 4.0


class ConfoundingEvidence(NamedTuple):
    """`is_searched` marks the variables at which to search for latents, if any.

    `is_dependent` marks those that fail the test at a level at which it may be reported on its own.
    """

    is_dependent: Mask
    is_searched: Mask


def detect_confounding(target: Target) -> ConfoundingEvidence | None:
    """Return None if the residuals under `target.pilot_mode` show no sign of a latent."""
    count, row_count = target.working.data.variable_count, target.working.specification.row_count
    inverse_temperature = target.working.data.edge_prior.inverse_temperature
    misfit = 1 - target.autocorrelation_time / target.temperature
    has_large_misfit = row_count * inverse_temperature < _MIN_TOLERATED_ROWS * misfit
    if count > MAX_VARIABLES:
        return None
    residuals, slopes, has_curve = _fit_linear_families(target)
    is_tested = np.count_nonzero(~np.isnan(residuals), axis=1) >= _MIN_ROWS
    is_edge = target.pilot_mode[:, :count] & is_tested & is_tested[:, None]
    if not is_edge.any():
        return None
    children, parents = np.nonzero(is_edge)
    p_values, z = compute_dependence(residuals, target.autocorrelation_time)
    p_values, z = p_values[children, parents], z[children, parents]
    is_rejected = p_values * len(children) < FALSE_ALARM_RATE
    # Between Gaussian residuals a rejection is nearly always a false alarm, and latents there are
    # not identified, so that their posterior is too diffuse to sample quickly.
    for edge in np.flatnonzero(is_rejected):
        is_rejected[edge] = any(_has_shaped_noise(target, end[edge]) for end in (children, parents))
    is_clear = is_rejected & (p_values * len(children) < _REPORTED_LEVEL)

    # Error in a mediator b attenuates b -> c, and adds a -> c with the sign of the path through b.
    path_signs = np.sign(slopes[parents] * slopes[children, parents, None] * slopes[children])
    is_mediator = (path_signs > 0).any(axis=1)
    # The residual of c then follows b more steeply in the tails of b's residual.
    mediator_p_values = ndtr(np.sign(slopes[children, parents]) * z[:, 0, 2])
    level = _MEDIATOR_LEVEL if count > 3 else _SMALL_TABLE_MEDIATOR_LEVEL
    is_noisy = is_mediator & (mediator_p_values * is_mediator.sum() < level)
    # If the residual of b is Gaussian, so is any error in it, and the test has no power.
    is_noisy[is_noisy] = [_has_shaped_noise(target, b) for b in parents[is_noisy].tolist()]
    is_dependent_pair, is_rejected = is_rejected, is_rejected | is_noisy
    if not is_rejected.any():
        return None
    is_searched, is_doubtful = np.zeros(count, bool), is_rejected.copy()
    if is_dependent_pair.any():  # a noisy mediator concerns its own triangle only
        is_doubtful |= p_values < _SEARCH_LEVEL
    is_adjacent = is_edge | is_edge.T
    is_searched[children[is_doubtful]] = is_searched[parents[is_doubtful]] = True
    is_searched |= (is_adjacent[children[is_rejected]] & is_adjacent[parents[is_rejected]]).any(
        axis=0
    )
    if has_large_misfit and is_searched.sum() > _MAX_VARIABLES_WITH_MISFIT:
        return None
    # A latent also distorts the edges next to its children.
    if is_dependent_pair.any() and not has_large_misfit:
        is_searched |= is_adjacent[is_searched].any(axis=0)
    is_dependent = np.zeros(count, bool)
    is_dependent[children[is_clear]] = is_dependent[parents[is_clear]] = True
    # A latent counts only if it removes all misfit, which it cannot do for a curve or elsewhere.
    is_flagged = (target.dependence.is_flagged & target.pilot_mode)[:, :count]
    if has_curve or is_flagged[np.ix_(~is_searched, ~is_searched)].any():
        is_searched[:] = False
    return ConfoundingEvidence(is_dependent & (not has_large_misfit), is_searched)


def compute_dependence(residuals: Floats, autocorrelation_time: float) -> tuple[Floats, Floats]:
    """Test each pair of rows of `residuals`, which may hold NaN, for dependence beyond correlation.

    Return the p-values, and the (variables, variables, 3, 3) z-scores of their features' products.
    """
    count, features = len(residuals), _compute_features(residuals).reshape(-1, residuals.shape[1])
    is_observed = np.asarray(~np.isnan(residuals), np.float32)
    scale = np.sqrt((is_observed @ is_observed.T).clip(min=1) * autocorrelation_time)
    z = (features @ features.T).reshape(count, 3, count, 3).swapaxes(1, 2) / scale[..., None, None]
    squares = z**2
    fourth_order = chdtrc(3, squares[..., 0, 2] + squares[..., 1, 1] + squares[..., 2, 0])
    any_order = chdtrc(8, squares.sum(axis=(2, 3)) - squares[..., 0, 0])
    return np.minimum(fourth_order / _FOURTH_ORDER_SHARE, any_order / (1 - _FOURTH_ORDER_SHARE)), z


def can_model_latents(schema: Schema, dataset: Dataset, evidence: ConfoundingEvidence) -> bool:
    """Return whether to search for latents: that model must keep all else that `DAG` does.

    The search takes minutes on a large graph, which a false alarm of the test must not cost.
    """
    has_clear_evidence = bool(evidence.is_dependent.any())
    if len(schema.names) > _MAX_SEARCHED_VARIABLES[has_clear_evidence]:
        return False
    is_plain = schema.groups.empty and not isinstance(dataset, LaggedDataset)
    has_categories = (schema.column_types == CATEGORICAL).any()
    return bool(is_plain and not has_categories and len(dataset.values) <= MAX_ROWS)


def describe_evidence(schema: Schema, evidence: ConfoundingEvidence) -> list[Finding]:
    """Return the warning for a table on which `DAG` cannot model latents."""
    if not evidence.is_dependent.any():
        return []
    has_categories = (schema.column_types == CATEGORICAL).any()
    message = (
        f"The residuals of {format_labels(schema.names[evidence.is_dependent], 6)} are dependent, "
        "as under a hidden common cause or an error of measurement, so edges among them may be "
        "false. To allow for that, use `Hybrid` (`slimbayes hybrid`)"
        f"{', without the categorical columns' if has_categories else ''}."
    )
    return [Finding("hidden_cause", message)]


def _has_shaped_noise(target: Target, child: int) -> bool:
    """Return whether the best noise of the linear family of `child` is not the Gaussian."""
    parents = np.flatnonzero(target.pilot_mode[child])
    return get_family_fit(target.working.local_score, child, parents, np.empty(0))[2] != GAUSSIAN


def _fit_linear_families(target: Target) -> tuple[Floats, Floats, bool]:
    """Return the (variables, rows) residuals and the [child, parent] slopes of the linear forms.

    A residual is NaN where it is unknown, and for a family that is discrete or clearly not linear.
    The last value is whether a family is clearly not linear.
    """
    data, local_score = target.working.data, target.working.local_score
    design, count = local_score.design, data.variable_count
    values = get_observed_columns(data, local_score)[:, :_MAX_TESTED_ROWS]
    residuals, slopes = np.full((count, values.shape[1]), np.nan), np.zeros((count, count))
    is_categorical, has_curve = target.working.forms.feature_map.is_categorical, False
    for child in np.flatnonzero(design.kind[:count] == CONTINUOUS_KIND).tolist():
        parents, pattern = np.flatnonzero(target.pilot_mode[child]), design.pattern[child]
        if is_categorical[parents].any():
            continue
        is_variable, response = design.term[parents] == VARIABLE, values[child]
        if changes := target.working.forms.changes:
            residual, weights = fit_linear_residual(local_score, child, parents)
            adjusted = residual[: len(response)] + weights @ values[parents]
            response, coef = np.where(np.isnan(response), np.nan, adjusted), np.append(weights, 0.0)
            gain = -ChangeScorer(local_score, changes, child).score_linear(parents)
        else:
            coef = np.empty(len(parents) + 1)
            gain = -get_family_fit(local_score, child, parents, coef)[0]
        gain += score_family(local_score, child, parents)
        if gain <= _MAX_NONLINEAR_GAIN * design.row_count[pattern] or not is_variable.any():
            is_included = design.row_mask[pattern, : values.shape[1]] > 0
            residuals[child, is_included] = (response - coef[:-1] @ values[parents])[is_included]
            slopes[child, parents[is_variable]] = coef[:-1][is_variable]
        else:
            has_curve = True
    return residuals, slopes, has_curve


def _compute_features(residuals: Floats) -> Floats:
    """Return (variables, 3, rows) orthonormal functions of each residual; 0 where it is NaN.

    They are robust counterparts of its first, second and third powers; the last has the opposite
    sign, since it flattens in the tails.
    """
    is_observed = ~np.isnan(residuals)
    counts = is_observed.sum(axis=1, keepdims=True).clip(min=1)

    def orthonormalize_rows(values: Floats, basis: list[Floats]) -> Floats:
        values = values * is_observed
        for other in basis:
            values -= other * (np.einsum("ij,ij->i", values, other)[:, None] / counts)
        variance = np.einsum("ij,ij->i", values, values)[:, None] / counts
        return values * np.where(variance > 1e-12, (variance + 1e-30) ** -0.5, 0.0)

    basis: list[Floats] = [is_observed.astype(float)]
    u = orthonormalize_rows(np.nan_to_num(residuals), basis).clip(-_MAX_RESIDUAL, _MAX_RESIDUAL)
    for function in (u, np.sqrt(0.25 + u**2), np.tanh(1.5 * u)):
        basis.append(orthonormalize_rows(function, basis))
    return np.stack(basis[1:], axis=1)
