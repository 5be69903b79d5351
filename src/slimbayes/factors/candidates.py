"""Initial scores for new factors, from the residuals of a fit, and their rotation."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy.linalg import svd
from sklearn.utils.extmath import randomized_svd

from slimbayes.data.chunks import iter_chunks
from slimbayes.factors.degeneracy import is_single_row
from slimbayes.factors.evidence import EvidenceEstimate
from slimbayes.factors.model import FactorModel
from slimbayes.factors.rotations import (
    compute_ica_rotation,
    compute_promax_transform,
    compute_sparse_rotation,
    project_to_orthonormal,
)
from slimbayes.factors.tables import get_missing_cells
from slimbayes.numerics.arrays import Floats, Singles

# The search for a correlated pair costs rows times variables squared.
_MAX_PAIR_ROWS, _MAX_PAIR_VARIABLES = 2_000, 25_000
# Up to these sizes, the full decomposition is faster than a randomised one.
_MAX_EXACT_SVD_RANK, _MAX_EXACT_SVD_CELLS = 64, 50_000
# Components computed at once, unless the fit already has more factors than this.
_MAX_BATCH = 30
# A singular value is significant if it exceeds the Marchenko-Pastur edge by this factor.
_EDGE_MARGIN = 1.03
# Random starts of varimax, which has local optima.
_START_COUNT = 4


def estimate_regulator_scores(model: FactorModel, signs: Floats) -> Floats:
    """Return initial activities, by ridge regression of each row on the signs of the links."""
    gram = signs.T @ signs
    linear = model.table.values @ signs.astype(np.float32)
    scores = np.linalg.solve(gram + np.diag(0.3 * gram.diagonal() + 1), linear.T)
    return scores / np.maximum(scores.std(axis=1, keepdims=True), 1e-9)


def iter_candidates(
    rng: np.random.Generator,
    model: FactorModel,
    fit: EvidenceEstimate,
    max_new: int,
    fallback_count: int = 1,
) -> Iterator[Floats]:
    """Yield scores (new factors, rows) to add to `fit`, the most significant first.

    If the table has no significant component, the last are its `fallback_count` leading ones.
    """
    residuals, size, view = (
        compute_residuals(model, fit),
        fit.chain.n_factors,
        model.table.view_index,
    )
    batch = min(max_new, max(_MAX_BATCH, size))
    components, significant_count = _find_components(rng, residuals, batch)
    if view.any() and significant_count:  # Equal total weights, so that no view dominates.
        balanced = np.divide(residuals, np.sqrt(np.bincount(view)[view]), dtype=np.float32)
        components = _find_components(rng, balanced, batch)[0]
    count = significant_count
    while count:
        if count == 1 or not model.is_narrow(size + count):
            yield components[:count]
        count //= 2
    for each in np.unique(view) if view.any() else ():
        view_components, count = _find_components(rng, residuals[:, view == each], batch)
        if count:
            yield view_components[:count]
    yield from _iter_correlated_pair(residuals)
    if not significant_count:
        yield components[:fallback_count]


def has_residual_components(
    rng: np.random.Generator, model: FactorModel, fit: EvidenceEstimate
) -> bool:
    """Return whether the residuals of `fit` have a significant principal component."""
    return _find_components(rng, compute_residuals(model, fit), 1)[1] > 0


def compute_components(
    rng: np.random.Generator, table: Singles | Floats, count: int
) -> tuple[Floats, Floats]:
    """Return the leading principal scores (count, rows) and their singular values."""
    if min(table.shape) <= _MAX_EXACT_SVD_RANK and table.size <= _MAX_EXACT_SVD_CELLS:
        left, singular, _ = svd(table, full_matrices=False, check_finite=False)
    else:
        left, singular, _ = randomized_svd(table, count, n_iter=6, random_state=rng.integers(2**31))
    return np.sqrt(len(left)) * left.T[:count].astype(float), singular[:count]


def _find_components(
    rng: np.random.Generator, residuals: Singles, count: int
) -> tuple[Floats, int]:
    """Return components that are not single rows, and how many of them are significant."""
    components, singular = compute_components(rng, residuals, count + 3)
    is_kept = ~is_single_row(components)
    is_kept |= not is_kept.any()
    edge = np.sqrt(residuals.shape).sum() * np.sqrt(np.count_nonzero(residuals) / residuals.size)
    return components[is_kept][:count], int((singular[is_kept][:count] > _EDGE_MARGIN * edge).sum())


def _iter_correlated_pair(residuals: Singles) -> Iterator[Floats]:
    """Yield the sum of the two most correlated columns, if their correlation is significant.

    Principal components of many variables do not detect a factor that has only a few.
    """
    sample = residuals[:: -(-len(residuals) // _MAX_PAIR_ROWS)]
    (n_rows, n_variables), best = sample.shape, (0.0, 0, 0)
    if not 2 < n_variables <= _MAX_PAIR_VARIABLES:
        return
    unit = sample / np.maximum(np.linalg.norm(sample, axis=0), 1e-9)
    for part in iter_chunks(n_variables, n_variables):
        correlations = np.abs(unit[:, part].T @ unit[:, part.start :])
        np.fill_diagonal(correlations, 0)
        first, second = divmod(int(correlations.argmax()), correlations.shape[1])
        best = max(best, (correlations[first, second], part.start + first, part.start + second))
    correlation, first, second = best
    if -0.5 * n_rows * np.log(max(1 - correlation**2, 1e-9)) > 2 * np.log(n_variables) + 1:
        total = residuals[:, [first, second]] @ [1, np.sign(sample[:, first] @ sample[:, second])]
        yield total[None] / total.std()


def compute_residuals(model: FactorModel, fit: EvidenceEstimate) -> Singles:
    """Return the standardised residuals (rows, variables) of the mean fit; 0 in missing cells."""
    table, state = model.table, fit.chain.state
    residuals, missing_cells = np.empty_like(table.values), get_missing_cells(table)
    for rows in iter_chunks(*residuals.shape):
        fitted = fit.scores[:, rows].T @ fit.loadings.T + state.intercept[table.group[rows]]
        residuals[rows] = (table.values[rows] - fitted) / np.sqrt(state.noise_variance)
    residuals[missing_cells] = 0
    residuals -= residuals.sum(axis=0) / model.data.observed_count.sum(axis=0)
    residuals[missing_cells] = 0
    residuals *= np.sqrt(table.row_weight)[:, None].astype(np.float32)
    return residuals


def rotate_scores(
    model: FactorModel,
    fit: EvidenceEstimate,
    scores: Floats,
    kind: str,
    rng: np.random.Generator | None = None,
) -> Floats:
    """Whiten and rotate the scores of the unnamed factors; with `rng`, from a random start.

    `kind` is "sparse", "oblique", "smooth" or "independent".
    """
    named, free = scores[: model.n_regulators], scores[model.n_regulators :]
    (size, n_rows), table = free.shape, model.table
    if size < 2:
        return scores
    white = np.sqrt(n_rows) * project_to_orthonormal((free - free.mean(axis=1, keepdims=True)).T)
    starts = [np.eye(size)]
    if rng:
        starts = [
            project_to_orthonormal(each) for each in rng.standard_normal((_START_COUNT, size, size))
        ]
    if kind == "smooth" and model.design is not None:
        transform = model.design.compute_slow_rotation(white)
    elif kind == "independent":
        transform = compute_ica_rotation(white, starts[0])
    else:
        loadings = (white.T.astype(np.float32) @ table.values).T / n_rows
        loadings = loadings - fit.loadings[:, : len(named)] @ (named @ white) / n_rows
        error = float(np.median(np.sqrt(fit.chain.state.noise_variance / n_rows)))
        rotate = compute_promax_transform if kind == "oblique" else compute_sparse_rotation
        transform = rotate(loadings, starts, error)
    return np.vstack([named, (white @ transform).T])
