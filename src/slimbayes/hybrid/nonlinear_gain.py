"""What the non-linear forms of `DAG` add to the score of a block."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from slimbayes.dag.design_matrix import CONTINUOUS_KIND, VARIABLE
from slimbayes.dag.local_score import score_family
from slimbayes.dag.score_cache import create_local_score
from slimbayes.dag.working_data import WorkingData
from slimbayes.numerics.arrays import Ints, Mask


class NonlinearGain:
    """`working` may hold a subsample, whose gains are scaled to `row_count` rows."""

    def __init__(self, working: WorkingData, row_count: int) -> None:
        self._adaptive = adaptive = working.local_score
        linear_forms = replace(working.forms, is_flexible=np.zeros_like(working.forms.is_flexible))
        self._linear = create_local_score(adaptive.design, adaptive.mixtures, linear_forms)
        self._row_ratio = row_count / working.specification.row_count
        self._is_kept = (adaptive.design.kind == CONTINUOUS_KIND) | (
            adaptive.design.term != VARIABLE
        )

    def compute_gain(self, adjacency: Mask, children: Ints) -> float:
        """Return the adaptive minus the linear score, summed over the eligible `children`.

        Those are continuous and have no latent parent. Their discrete parents are left out, so that
        a link with a discrete end scores the same with and without a latent.
        """
        total, first_slot = 0.0, len(self._is_kept)
        for child in children.tolist():
            if self._is_kept[child] and not adjacency[child, first_slot:].any():
                family = child, np.flatnonzero(adjacency[child, :first_slot] & self._is_kept)
                gain = score_family(self._adaptive, *family) - score_family(self._linear, *family)
                total += float(gain) if math.isfinite(gain) else 0.0
        return self._row_ratio * total
