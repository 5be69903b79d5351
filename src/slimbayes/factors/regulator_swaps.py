"""A move that exchanges the names of two regulators with overlapping targets.

Either of them can explain the shared targets, and no other move passes between these modes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, triu

from slimbayes.factors.state import FactorState
from slimbayes.numerics.arrays import Ints, Mask

if TYPE_CHECKING:
    from slimbayes.gp.process import GPState

# With a smaller Jaccard index of the listed targets, the prior rejects nearly every exchange.
_MIN_OVERLAP = 0.5
_MAX_PROPOSALS = 20


def find_overlapping_regulators(is_listed: Mask, min_overlap: float = _MIN_OVERLAP) -> Ints:
    """Return the pairs (count, 2) whose listed targets have a Jaccard index of `min_overlap`."""
    targets = csr_array(is_listed, dtype=float)
    shared, sizes = triu(targets.T @ targets, 1), targets.sum(axis=0)
    is_close = shared.data >= min_overlap * (sizes[shared.row] + sizes[shared.col] - shared.data)
    return np.column_stack([shared.row, shared.col])[is_close].astype(np.int64)


def swap_regulators(
    rng: np.random.Generator, pairs: Ints, state: FactorState, gp: GPState | None
) -> None:
    """Make Metropolis steps that exchange everything of two factors but their prior odds."""
    if not len(pairs):
        return
    arrays: list[NDArray[Any]] = [
        state.scores, state.loadings.T, state.inclusion_probability.T, state.slab.T,
        state.slab_rate.T, state.shape, state.label_precision, state.label_mean,
        *([gp.hyper, gp.sigma, gp.values] if gp else []),
    ]  # fmt: skip
    # A random number of proposals keeps the chain aperiodic where all of them are accepted.
    count = rng.binomial(min(len(pairs), _MAX_PROPOSALS), 0.5)
    for pair in pairs[rng.integers(len(pairs), size=count)]:
        log_odds = np.log(state.odds[:, pair].clip(1e-300, 1e300))
        is_present = state.loadings[:, pair] != 0
        log_ratio = (log_odds * is_present[:, ::-1] - log_odds * is_present).sum()
        if rng.standard_exponential() > -log_ratio:
            for array in arrays:
                array[pair] = array[pair[::-1]]
