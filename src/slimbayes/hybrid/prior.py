"""The prior over structures: that of `DAG` for the edges, times a prior over latents."""

from __future__ import annotations

import math

import numpy as np

from slimbayes.dag.design_matrix import DesignMatrix
from slimbayes.dag.prior import REQUIRED, EdgePrior
from slimbayes.numerics.arrays import Floats, Ints, Mask

# The expected number of latents, before truncation at `n_hidden`.
_LATENT_RATE = 0.5
_MIN_NEIGHBOR_STATISTIC = 10.0  # chi-squared with one degree of freedom


def compute_size_penalties(variable_count: int) -> Floats:
    """Return the negative log prior of a latent with a particular set of 0, 1, 2, ... children.

    The number of children s has probability 1 / (s (s - 1)), uniform over the sets of that size.
    The mass is doubled, since Laplace's method integrates over one of the latent's two signs.
    """
    penalties = [
        math.log(size * (size - 1) * math.comb(variable_count, size)) - math.log(2 * _LATENT_RATE)
        for size in range(2, variable_count + 1)
    ]
    return np.array([0.0, -REQUIRED, *penalties])


def find_forbidden_neighbors(edge_prior: EdgePrior, design: DesignMatrix) -> Mask:
    """Return the pairs with a forbidden edge and a large partial correlation."""
    count, pattern = len(design.pattern), design.row_count.argmax()
    covariance = design.covariance[pattern]
    precision = np.linalg.inv(covariance + 1e-3 * np.eye(len(covariance)))[:count, :count]
    partial_r_squared = precision**2 / np.outer(precision.diagonal(), precision.diagonal())
    is_forbidden = np.isinf(edge_prior.fixed_penalty[:, :count]) & ~np.eye(count, dtype=bool)
    is_dependent: Mask = design.row_count[pattern] * partial_r_squared > _MIN_NEIGHBOR_STATISTIC
    return is_dependent & (is_forbidden | is_forbidden.T)


def count_common_neighbors(adjacency: Mask, edge_prior: EdgePrior, design: DesignMatrix) -> Ints:
    """Return that count for each pair of neighbours, and -1 for other pairs of variables.

    A latent that a graph omits turns its children into a clique of neighbours.
    """
    edges = adjacency[:, : len(adjacency)]
    is_adjacent = edges | edges.T | find_forbidden_neighbors(edge_prior, design)
    return np.where(is_adjacent, is_adjacent.astype(np.float32) @ is_adjacent, -1).astype(np.int64)
