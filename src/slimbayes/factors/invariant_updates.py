"""Updates of the factor model whose prior, and so whose posterior, is invariant to rotation.

z_n ~ N(0, I);  a_i ~ N(0, psi_i inverse(Omega_v)) for variable i in view v
Omega_v ~ Wishart(d_v, I / s_v)
m_i ~ N(0, psi_i / k_v) for the mean of the fitted values, which is flat if k_v is 0
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.linalg.lapack import dtrtri
from scipy.sparse import csr_array

from slimbayes.factors.score_updates import compute_score_statistics, draw_scores
from slimbayes.factors.state import FactorData, FactorPrior, FactorState
from slimbayes.factors.tables import get_missing_cells
from slimbayes.factors.view_regressions import ViewRegressions
from slimbayes.numerics.arrays import Floats, Ints, Mask

# The prior on Omega adds (d - s Omega) / rows to the variance of the scores. The views' d therefore
# sum to factors + 2, which offsets the shrinkage of that variance in a finite sample; a view with
# few variables needs more. s limits the other term to this value, for a factor that a view lacks.
_MAX_VARIANCE_BIAS = 0.05
# Up to this many groups, a dense indicator matrix is faster than a sparse one.
_MAX_DENSE_GROUPS = 8


@dataclass(frozen=True)
class ViewLayout:
    """The variables, rows and prior of each view.

    Attributes
    ----------
    has_view : (views, rows)
        False where all cells of the view are missing. Those are integrated out, not imputed.
    members : (groups, rows)
    group_size : (groups, 1)
    precision_df, precision_scale : (views,)
        d and s.
    mean_weight : (views,)
        k. Unless all are 0, the table must have one group, equal row weights and no missing cell.
    """

    variables: list[Ints]
    has_view: Mask
    members: csr_array | Floats
    group_size: Ints
    precision_df: Floats
    precision_scale: Floats
    mean_weight: Floats

    @classmethod
    def from_table(cls, table: FactorData, n_factors: int, mean_weight: Floats) -> ViewLayout:
        (rows, columns), n_rows = get_missing_cells(table), len(table.group)
        view, sizes = table.view_index[columns], np.bincount(table.view_index)
        missing_count = np.bincount(view * n_rows + rows, minlength=len(sizes) * n_rows)
        members = csr_array((np.ones(n_rows), (table.group, np.arange(n_rows))))
        return cls(
            variables=[np.flatnonzero(table.view_index == each) for each in range(len(sizes))],
            has_view=missing_count.reshape(-1, n_rows) < sizes[:, None],
            members=members.toarray() if members.shape[0] <= _MAX_DENSE_GROUPS else members,
            group_size=np.bincount(table.group)[:, None],
            precision_df=np.maximum((n_factors + 2) / len(sizes), n_factors + 2 - sizes),
            precision_scale=_MAX_VARIANCE_BIAS**2 * n_rows / sizes,
            mean_weight=mean_weight,
        )


def build_regressions(
    table: FactorData,
    layout: ViewLayout,
    prior: FactorPrior,
    scores: Floats,
    view_precision: Floats,
    overrelaxation: Floats,
    repeats: Ints,
) -> ViewRegressions:
    weight = table.row_weight * layout.has_view
    group_weight = np.ascontiguousarray((layout.members @ weight.T).T)
    degrees_of_freedom = layout.has_view.sum(axis=1) - (group_weight > 0).sum(axis=1)
    degrees_of_freedom += layout.mean_weight > 0
    group_weight[group_weight == 0] = 1.0
    weighted_scores = np.empty((len(weight), *scores.shape), np.float32)
    score_mean, precision = np.empty((*group_weight.shape, len(scores))), view_precision.copy()
    for view, means in enumerate(score_mean):
        means[:] = layout.members @ (scores * weight[view]).T / group_weight[view, :, None]
        centered = scores - (means.T if len(means) == 1 else means.T.take(table.group, axis=1))
        weighted_scores[view] = weighted = centered * weight[view]
        precision[view] += weighted @ centered.T
    return ViewRegressions(
        weight=weight.astype(np.float32),
        weighted_scores=weighted_scores,
        group_weight=group_weight + layout.mean_weight[:, None],
        score_mean=score_mean,
        cholesky=np.asarray(np.linalg.cholesky(precision), np.float64),
        noise_shape=prior.noise_shape + degrees_of_freedom / 2,
        noise_rate=prior.noise_rate,
        overrelaxation=overrelaxation,
        repeats=repeats,
    )


def update_view_precisions(
    rng: np.random.Generator, layout: ViewLayout, state: FactorState, view_precision: Floats
) -> None:
    """Draw each Omega from its Wishart full conditional."""
    relative = state.loadings / np.sqrt(state.noise_variance)[:, None]
    for view, variables in enumerate(layout.variables):
        part = relative.take(variables, axis=0)
        scatter = part.T @ part
        scatter.flat[:: len(scatter) + 1] += layout.precision_scale[view]
        root = _draw_wishart_root(rng, layout.precision_df[view] + len(variables), scatter)
        view_precision[view] = root.T @ root


def update_basis(
    rng: np.random.Generator, layout: ViewLayout, state: FactorState, view_precision: Floats
) -> None:
    """Shift the scores of each group, and apply a linear map G, at constant fitted values.

    Both are generalised Gibbs steps (Liu and Sabatti 2000). G'G has a Wishart distribution.
    """
    sums, sizes = layout.members @ state.scores.T, layout.group_size
    shift = (np.sqrt(sizes) * rng.standard_normal(sums.shape) - sums) / sizes
    scores = state.scores + shift.T @ layout.members
    state.intercept[:] -= shift @ state.loadings.T
    scatter = scores @ scores.T + view_precision.T @ layout.precision_scale
    matrix = _draw_wishart_root(rng, scores.shape[1] + layout.precision_df.sum(), scatter)
    np.matmul(matrix, scores, out=state.scores)
    state.loadings[:] = state.loadings @ np.linalg.inv(matrix)
    view_precision[:] = matrix @ view_precision @ matrix.T


def _draw_wishart_root(
    rng: np.random.Generator, degrees_of_freedom: float, scatter: Floats
) -> Floats:
    """Return a matrix G with G'G ~ Wishart(inverse(`scatter`)), by Bartlett's decomposition."""
    diagonal = np.arange(len(scatter))
    bartlett = rng.standard_normal(scatter.shape) * (diagonal[:, None] < diagonal)
    bartlett[diagonal, diagonal] = np.sqrt(rng.chisquare(degrees_of_freedom - diagonal))
    root: Floats = bartlett @ dtrtri(np.linalg.cholesky(scatter), lower=True)[0]
    return root


def update_scores(
    rng: np.random.Generator, table: FactorData, layout: ViewLayout, state: FactorState,
    overrelaxation: float,
) -> None:  # fmt: skip
    """Draw the scores, with missing cells integrated out, and overrelaxed (Adler 1981).

    If m has a prior, the mean of each factor is kept. It is independent of the centred scores.
    """
    gram, linear = np.zeros((len(state.scores),) * 2), np.empty(state.scores.shape)
    means = state.scores.mean(axis=1, keepdims=True) if layout.mean_weight.any() else None
    compute_score_statistics(table, state, gram, linear)
    draw_scores(rng, table, state, gram, linear, overrelaxation)
    if means is not None:
        state.scores[:] += means - state.scores.mean(axis=1, keepdims=True)
