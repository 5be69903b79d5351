"""What the pilot graph teaches about the groups: rates of change, batches and gains."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.special import chdtrc, ndtri

from slimbayes.dag.feature_design import update_thresholds
from slimbayes.dag.graph import Graph
from slimbayes.dag.working_data import WorkingData
from slimbayes.experiments.change_kernels import MEAN, UNCHANGED
from slimbayes.experiments.change_model import OFF_TARGET, UNNAMED, ChangeModel, ChangePrior
from slimbayes.experiments.family_changes import create_group_regression
from slimbayes.mcmc.parallel import check_cancelled
from slimbayes.numerics.arrays import Floats, Mask

# For each role, the default rate counts as this many (group, variable) pairs, and the default
# shares as this many changes.
_PRIOR_PAIR_COUNT, _PRIOR_CHANGE_COUNT = 4.0, 20.0
_EM_ITERATIONS = 4
# Groups are batches if one variable is shifted in this many, and in this fraction, of them.
_MIN_BATCH_SHIFTS, _MIN_BATCH_FRACTION = 4, 0.25
_MIN_GAIN_ROWS = 20
# The significance levels of a difference in correlations, and of one in standard deviations.
_CORRELATION_LEVEL, _SPREAD_LEVEL = 0.005, 1e-4


def set_temperature(working: WorkingData, inverse_temperature: float) -> WorkingData:
    """The sum over changes is taken after tempering, so the local score depends on it."""
    model = working.forms.changes
    if model is None or model.inverse_temperature == inverse_temperature:
        return working
    return _set_model(working, replace(model, inverse_temperature=inverse_temperature))


def learn_change_prior(working: WorkingData, graph: Graph) -> WorkingData:
    """Return `working` with the prior that the families of `graph` support."""
    if (model := working.forms.changes) is None:
        return working
    probability, shift_probability = _estimate_rates(working, model, graph)
    is_unnamed = model.is_named.sum(axis=1) == 0
    is_unnamed[model.reference] = False
    is_shifted = (shift_probability > 0.5) & is_unnamed[:, None]
    is_batch = is_shifted.sum(axis=1) > max(2, is_shifted.shape[1] / 2)
    if is_shifted.sum(axis=0).max() >= max(
        _MIN_BATCH_SHIFTS, _MIN_BATCH_FRACTION * is_unnamed.sum()
    ):
        is_batch = is_unnamed
    gain = _estimate_gains(working, model, graph, is_unnamed)
    has_gain = (gain != 1).any(axis=1)
    prior = ChangePrior(probability, is_batch | has_gain, gain if has_gain.any() else None)
    has_new_batches = not np.array_equal(prior.is_batch, model.prior.is_batch)
    if has_new_batches or prior.gain is not None or model.prior.gain is not None:
        model = replace(model, cache={})
    working = replace(working, specification=replace(working.specification, change_prior=prior))
    return _set_model(working, replace(model, prior=prior))


def _set_model(working: WorkingData, model: ChangeModel) -> WorkingData:
    forms, local_score = replace(working.forms, changes=model), working.local_score
    local_score = local_score._replace(features=update_thresholds(local_score.features, forms))
    return replace(working, forms=forms, local_score=local_score)


def _estimate_rates(
    working: WorkingData, model: ChangeModel, graph: Graph
) -> tuple[Floats, Floats]:
    """Return `ChangePrior.probability` by EM, and (groups, variables) shift probabilities."""
    regressions = []
    for child, in_degree in enumerate(graph.in_degree):
        parents = graph.parents[child, :in_degree]
        curved = parents.tolist() if working.forms.is_flexible[child] else []
        regression = create_group_regression(working.local_score, model, child, parents, curved)
        if not working.forms.feature_map.is_categorical[child] and regression.row_mask.any():
            regressions.append((regression, regression.remove_all_changes().tail_factor))
    prior, shift_probability = model.default_prior, np.zeros(model.is_named.shape)
    for _ in range(_EM_ITERATIONS):
        counts = np.zeros_like(prior.probability)
        for regression, tail_factor in regressions:
            check_cancelled()
            _, fit = regression.fit(prior, model.inverse_temperature, tail_factor)
            by_kind = np.zeros((model.group_count, *counts.shape[1:]))
            np.add.at(
                by_kind.swapaxes(0, 1), regression.options.kind, fit.probability.swapaxes(0, 1)
            )
            by_kind[model.get_anchor(regression.child)] = 0
            shift_probability[:, regression.child] = by_kind[:, MEAN:].sum(axis=(1, 2))
            roles = model.get_roles(regression.child, regression.parents)
            if not len(regression.parents):  # every change of a root's mean looks the same
                shares = prior.probability[roles, MEAN:]
                by_kind[:, MEAN:] = by_kind[:, [MEAN]] * shares / shares.sum(axis=1, keepdims=True)
            np.add.at(counts, roles, by_kind)
        counts[OFF_TARGET] = 0
        prior = replace(prior, probability=_smooth_counts(counts, model.default_prior.probability))
    return prior.probability, shift_probability


def _smooth_counts(counts: Floats, default: Floats) -> Floats:
    """Return posterior means of each role's rate of change, and of the changes' shares in it."""
    default_rate = 1 - default[:, :1, :1]
    changed_count = counts.sum(axis=(1, 2), keepdims=True) - counts[:, :1, :1]
    rate = changed_count + _PRIOR_PAIR_COUNT * default_rate
    rate /= changed_count + counts[:, :1, :1] + _PRIOR_PAIR_COUNT
    prior_count = np.full(rate.shape, _PRIOR_CHANGE_COUNT)
    if rate[UNNAMED] > 0.5:  # these are batches, which the default shares do not describe
        prior_count[UNNAMED] = 1.0
    shares = counts + prior_count * default / default_rate
    probability: Floats = rate * shares / (changed_count + prior_count)
    probability[:, UNCHANGED, 0] = 1 - rate.ravel()
    return probability


def _estimate_gains(
    working: WorkingData, model: ChangeModel, graph: Graph, is_unnamed: Mask
) -> Floats:
    """Return the (groups, variables) sd ratios of the groups that were measured with another gain.

    Such a group differs from the reference in the sd of a linked variable, and in no correlation
    along an edge of `graph`. An intervention changes those correlations.
    """
    gain = np.ones(model.is_named.shape)
    is_real, sizes = ~model.has_levels, np.diff(model.starts)
    pairs = np.argwhere(graph.adjacency[:, : len(is_real)] & is_real & is_real[:, None])
    groups = np.flatnonzero(is_unnamed & (sizes >= _MIN_GAIN_ROWS))
    if working.data.design.max_lag:  # a lagged copy would need its variable's gain
        return gain
    if not len(pairs) or not len(groups) or sizes[model.reference] < _MIN_GAIN_ROWS:
        return gain
    variables, ends = np.unique(pairs, return_inverse=True)
    first, second = ends.reshape(-1, 2).T
    columns = working.local_score.design.columns[variables]

    def summarize_group(group: int) -> tuple[Floats, Floats]:
        """Return the log sds and Fisher-transformed correlations, and their variances."""
        block = columns[:, model.rows[model.starts[group] : model.starts[group + 1]]].astype(float)
        sd = block.std(axis=1) + 1e-9
        block = (block - block.mean(axis=1, keepdims=True)) / sd[:, None]
        correlation = (block[first] * block[second]).mean(axis=1).clip(-1 + 1e-9, 1 - 1e-9)
        spread = (np.square(np.square(block)).mean(axis=1) - 1).clip(min=2) / 4
        inflation = np.sqrt(spread[first] * spread[second]) * 2
        variance = np.append(spread, inflation) / (sizes[group] - 3)
        return np.append(np.log(sd), np.arctanh(correlation)), variance

    reference, reference_variance = summarize_group(model.reference)
    estimates, variances = np.stack([summarize_group(group) for group in groups.tolist()], axis=1)
    squares = np.square(estimates - reference) / (variances + reference_variance)
    spread, correlation = np.split(squares, [len(variables)], axis=1)
    is_invariant = correlation.max(axis=1) < ndtri(_CORRELATION_LEVEL / (2 * len(pairs))) ** 2
    has_gain = is_invariant & (chdtrc(1, spread.max(axis=1)) * len(variables) < _SPREAD_LEVEL)
    if has_gain.sum() >= _MIN_BATCH_SHIFTS:
        has_gain = is_invariant
    log_ratio = (estimates - reference)[has_gain, : len(variables)]
    gain[np.ix_(groups[has_gain], variables)] = np.exp(log_ratio)
    return gain
