"""Calibration of the prior odds of links that the prior network does not list.

Real variables share unmodelled causes, such as a batch or an unlisted regulator, which inflate the
evidence for every unlisted link. Nearly all unlisted links are absent, so their test statistics
estimate the null distribution in this table: an empirical null (Efron 2004).
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.special import betaincc, chdtri

from slimbayes.factors.evidence import EvidenceEstimate, compute_score_means
from slimbayes.factors.model import FactorModel
from slimbayes.numerics.arrays import Floats, Mask

_MAX_VARIABLES, _MAX_ROWS = 300, 2_000
# The median of chi-squared(1), and sqrt(n) times the relative standard error of a sample median.
_NULL_MEDIAN, _MEDIAN_ERROR = 0.455, 2.33
# Past this, the odds of an unlisted link would underflow.
_MAX_INFLATION = 10.0


def estimate_inflation(model: FactorModel, fit: EvidenceEstimate) -> float:
    """Return the inflation factor of the unlisted links' statistics; 1 unless significant."""
    is_unlisted = _is_unlisted(model.link_odds)
    tested = np.flatnonzero(is_unlisted.any(axis=1))
    if not len(tested):
        return 1.0
    table, state = model.table, fit.chain.state
    rows = np.arange(0, len(table.group), -(-len(table.group) // _MAX_ROWS))
    scores = (state.scores[:, rows] - compute_score_means(model, state)[:, table.group[rows]]).T
    degrees_of_freedom = len(rows) * (1 - len(table.group_weight) / len(table.group))
    given = np.ones(state.odds.shape, bool)
    given[:, : model.n_regulators] = model.link_odds >= 1
    p_values = [
        _compute_p_values(
            table.values[rows, i],
            scores[:, given[i]],
            scores[:, np.flatnonzero(is_unlisted[i])],
            degrees_of_freedom,
        )
        for i in tested[:: -(-len(tested) // _MAX_VARIABLES)]
    ]
    pooled = np.concatenate(p_values)
    if not len(pooled):
        return 1.0
    ratio = chdtri(1, np.median(pooled)) / _NULL_MEDIAN
    # Tests of one variable are dependent, so the sample size is the number of variables.
    is_significant = ratio > 1 + 2 * _MEDIAN_ERROR / np.sqrt(len(p_values))
    return float(min(ratio, _MAX_INFLATION)) if is_significant else 1.0


def penalize_unlisted_links(model: FactorModel, factor: float) -> FactorModel:
    """Return the model in which an unlisted link needs `factor` times the log likelihood ratio.

    That threshold is the negative log prior odds plus an Occam term of log(rows) / 2.
    """
    odds, weight_cost = model.link_odds, np.sqrt(len(model.table.group))
    penalized = np.where(_is_unlisted(odds), odds, 0.0) / weight_cost
    return replace(model, link_odds=np.where(odds < 1, weight_cost * penalized**factor, odds))


def _is_unlisted(odds: Floats) -> Mask:
    return (odds > 0) & (odds < 1)


def _compute_p_values(
    values: Floats, given: Floats, others: Floats, degrees_of_freedom: float
) -> Floats:
    """Test the partial correlation of `values` with each column of `others`, given `given`."""
    residual_df = degrees_of_freedom - given.shape[1] - 1
    if residual_df < 1:
        return np.empty(0)
    both, basis = np.column_stack([values, others]), np.linalg.qr(given)[0]
    both -= basis @ (basis.T @ both)
    both /= np.maximum(np.linalg.norm(both, axis=0), 1e-12)
    p_values: Floats = betaincc(
        0.5, residual_df / 2, np.minimum((both[:, 0] @ both[:, 1:]) ** 2, 1)
    )
    return p_values
