"""Blocks that stand in for one with discrete variables, which no mixture density describes.

A link with a discrete end is scored by its Gaussian gain. The gain from non-Gaussian sources comes
from blocks whose latents have only continuous children, since a latent could otherwise fit ties.
"""

from __future__ import annotations

import numpy as np

from slimbayes.dag.design_matrix import CONTINUOUS_KIND, VARIABLE
from slimbayes.dag.local_score import MAX_TILT_PER_ROW
from slimbayes.dag.network_data import NetworkData
from slimbayes.hybrid.slots import clear_invalid_slots
from slimbayes.numerics.arrays import Ints, Mask

# The Gaussian mutual information with a discrete variable is accurate up to about half of its
# min-entropy. That limit is kept between the one of `DAG` and this, in nats per row.
_MAX_INFORMATION = 0.5


class DiscreteLinks:
    """`is_discrete` marks the columns that are discrete variables."""

    def __init__(self, data: NetworkData) -> None:
        design = data.design
        self._is_continuous = design.kind == CONTINUOUS_KIND
        self.is_discrete = ~self._is_continuous & (design.term == VARIABLE)
        self._max_gains = np.zeros(len(design.kind))
        effective_rows = data.edge_prior.inverse_temperature * design.row_count.max()
        for j in np.flatnonzero(self.is_discrete):
            values = np.delete(design.columns[j], data.list_missing_rows()[j])
            entropy = np.log(len(values) / np.unique(values, return_counts=True)[1].max())
            limit = np.clip(entropy / 2, MAX_TILT_PER_ROW, _MAX_INFORMATION)
            self._max_gains[j] = effective_rows * limit

    def list_forms(self, adjacency: Mask, members: Ints) -> list[tuple[Mask, float]]:
        """Return the stand-ins of a block, each with a limit on the block's Gaussian gain over it.

        In the first, the discrete children of a latent shift its continuous children. In the
        second, discrete variables reweight the density of the continuous ones, and are not linked
        to them. The list is empty if the block has no such link.

        A latent can cancel the noise of a parent that it also drives, which leaves that parent's
        own parents. A discrete child inherits those, or it would gain more than its entropy.
        """
        first_slot, is_discrete = len(self.is_discrete), self.is_discrete[members]
        parents, loadings = adjacency[members, :first_slot], adjacency[members, first_slot:]
        is_cut = parents & np.where(is_discrete[:, None], self._is_continuous, self.is_discrete)
        is_linked = is_cut[~is_discrete].any(axis=0)
        is_linked[members] |= is_discrete & (loadings.any(axis=1) | is_cut.any(axis=1))
        if not is_linked.any():
            return []
        siblings = np.zeros_like(parents)
        siblings[:, members] = loadings @ loadings.T
        inherited = parents.copy()
        for _ in range(len(members) - 1):
            inherited |= (inherited & siblings)[:, members] @ parents
        shifted, unlinked = np.zeros((2, *adjacency.shape), bool)
        shifted[members, :first_slot] = np.where(
            is_discrete[:, None], inherited & ~siblings, parents | siblings & self.is_discrete
        )
        unlinked[members, :first_slot] = parents & ~is_cut
        for form in (shifted, unlinked):
            form[members, first_slot:] = loadings & ~is_discrete[:, None]
            clear_invalid_slots(form, first_slot)
        return [(shifted, np.inf), (unlinked, float(self._max_gains[is_linked].sum()))]
