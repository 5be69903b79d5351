"""Metropolis-Hastings over the permutations that make a square loading matrix triangular.

`ranks` is (2, size): the rank of each variable, then of each factor. The mask M keeps
a_ij where factor j comes no later than variable i, and the target is

    p(ranks) ∝ N(X | (M ⊙ A) Z, Ψ),

on the ranks in which variable a precedes variable b wherever `precedes[a, b]`.
"""

from __future__ import annotations

import numpy as np

from slimbayes.likelihoods.gaussian_mixture import accept_proposal
from slimbayes.numerics.arrays import Floats, Ints, Mask
from slimbayes.numerics.jit import jit_internal, jit_kernel

VARIABLES, FACTORS = 0, 1


@jit_internal
def _compute_mask_loss(
    loadings: Floats, zz: Floats, ez: Floats, ranks: Ints, masked: Ints
) -> float:
    """Return the decrease in log likelihood due to the mask. Only masked loadings contribute."""
    total = 0.0
    for i in range(len(loadings)):
        count = 0
        for j in range(len(loadings)):
            if ranks[FACTORS, j] > ranks[VARIABLES, i] and loadings[i, j] != 0:
                linear_term = ez[i, j] + 0.5 * zz[j, j] * loadings[i, j]
                for earlier in range(count):
                    linear_term += zz[j, masked[earlier]] * loadings[i, masked[earlier]]
                total += linear_term * loadings[i, j]
                masked[count] = j
                count += 1
    return total


@jit_internal
def _map_rank(rank: int, start: int, end: int, swap: bool) -> int:
    """Return the new value of `rank` when `start` is swapped with `end`, or reinserted there."""
    if rank == start:
        return end
    if swap:
        return start if rank == end else rank
    return rank - (start < rank <= end) + (end <= rank < start)


@jit_internal
def _propose_ranks(rng: np.random.Generator, ranks: Ints, proposed: Ints) -> None:
    """Make one of four symmetric proposals.

    Winther (2009) swaps two rows or two columns. That separates a variable from its own factor and
    is rarely accepted, so two further moves permute rows and columns together.
    """
    size, move = ranks.shape[1], int(4 * rng.random())
    start = int(size * rng.random())
    end = (start + 1 + int((size - 1) * rng.random())) % size
    for side in range(2):
        for index in range(size):
            rank = ranks[side, index]
            proposed[side, index] = (
                rank if move == 1 - side else _map_rank(rank, start, end, move < 3)
            )


@jit_internal
def _is_consistent(precedes: Mask, ranks: Ints) -> bool:
    for a in range(len(precedes)):
        for b in range(len(precedes)):
            if precedes[a, b] and ranks[VARIABLES, a] > ranks[VARIABLES, b]:
                return False
    return True


@jit_kernel
def update_ranks(
    rng: np.random.Generator,
    loadings: Floats,
    zz: Floats,
    ez: Floats,
    precedes: Mask,
    ranks: Ints,
    count: int,
) -> float:
    """Make `count` proposals, change `ranks` in place, and return the loss of its mask.

    With residuals E = X − AZ: `loadings` is Ψ^(-1/2) A, `zz` is ZZ' and `ez` is Ψ^(-1/2) EZ'.
    """
    proposed, masked = np.empty(ranks.shape, np.int64), np.empty(len(precedes), np.int64)
    loss = _compute_mask_loss(loadings, zz, ez, ranks, masked)
    for _ in range(count):
        _propose_ranks(rng, ranks, proposed)
        if not _is_consistent(precedes, proposed):
            continue
        new_loss = _compute_mask_loss(loadings, zz, ez, proposed, masked)
        if accept_proposal(rng, loss - new_loss):
            loss = new_loss
            for side in range(2):
                for index in range(len(precedes)):
                    ranks[side, index] = proposed[side, index]
    return loss
