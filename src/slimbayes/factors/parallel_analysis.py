"""Horn's parallel analysis, with the Marchenko-Pastur edge as the null distribution."""

from __future__ import annotations

import numpy as np
from sklearn.utils.extmath import randomized_svd

from slimbayes.data.chunks import iter_chunks
from slimbayes.factors.cells import CellModel
from slimbayes.factors.tables import get_missing_cells
from slimbayes.likelihoods.intervals import Intervals
from slimbayes.numerics.arrays import Floats, Singles

_INITIAL_RANK = 16


def count_major_components(cells: CellModel, max_count: int) -> int:
    """Count the eigenvalues of the correlation matrix that independent variables would not reach.

    With views, each view is then tested alone, less the components of the whole table. The result
    does not depend on the seed of the fit.
    """
    values, view = _compute_standard_scores(cells), cells.table.view_index
    components = _find_major_components(values, values, max_count)
    count = components.shape[1]
    for each in np.unique(view) if view.any() else ():
        part = values[:, view == each]
        residuals = part - (components @ (components.T @ part)).astype(np.float32)
        count += _find_major_components(residuals, part, max_count).shape[1]
    return min(count, max_count)


def _compute_standard_scores(cells: CellModel) -> Singles:
    """Return the cells, or their mean latent values, with variance 1 over the observed rows."""
    observations, values = cells.observations, cells.table.values
    if cells.is_exact.all():
        return values
    values = values.copy()
    for rows in iter_chunks(*values.shape):
        bounds = (bound.T[rows].astype(float) for bound in (observations.lower, observations.upper))
        values[rows, ~cells.is_exact] = Intervals(*bounds).compute_gradient(0.0, 1.0)[0]
    missing_cells = get_missing_cells(cells.table)
    values[missing_cells] = 0
    observed_count = len(values) - np.bincount(missing_cells[1], minlength=values.shape[1])
    values /= np.sqrt(np.einsum("ij,ij->j", values, values) / observed_count).clip(1e-6)
    return values


def _find_major_components(values: Singles, reference: Singles, max_count: int) -> Floats:
    """Return the left singular vectors above the edge for noise with the norm of `reference`."""
    shape = np.array([np.count_nonzero(reference.any(axis=1)), reference.shape[1]]).clip(1)
    edge, rank = np.linalg.norm(reference) * (shape**-0.5).sum(), _INITIAL_RANK
    while True:
        vectors, singular, _ = randomized_svd(values, rank, n_iter=6, random_state=0)
        if singular[-1] <= edge or rank >= min(max_count, *values.shape):
            return np.asarray(vectors[:, singular > edge])
        rank *= 2
