"""The parts of the local score that read the features row by row.

Compiled moves call `score_in_python` on a cache miss. The kernels behind it are therefore compiled
only for tables that need them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from slimbayes.dag.design_matrix import GROUP
from slimbayes.dag.local_score import (
    CHANGE_PART,
    LINEAR_PART,
    NONLINEAR_PART,
)
from slimbayes.dag.score_cache import LocalScore
from slimbayes.likelihoods.mixture_evidence import RegressionProblem, fit_mixture
from slimbayes.mcmc.parallel import check_cancelled
from slimbayes.mechanisms.evidence import FamilyRegression
from slimbayes.numerics.arrays import Floats, Ints

#: The ridge penalty of a least-squares fit, for each row.
RIDGE = 1e-7


def score_in_python(local_score: LocalScore, part: int, child: int, parents: Ints) -> float:
    """Return one part of a family's score; `local_score.py` names the parts."""
    check_cancelled()
    if part == CHANGE_PART:
        from slimbayes.experiments.change_score import score_changes

        return score_changes(local_score, child, parents)
    # The other parts condition on the groups, and so need no model of change.
    local_score = local_score._replace(features=local_score.features._replace(change_key=0))
    design = local_score.design
    scorer = FamilyScorer(local_score, np.flatnonzero(design.row_mask[design.pattern[child]]))
    if part == LINEAR_PART:
        return scorer.fit_linear(scorer.get_column(child), parents.tolist())[0]
    if part == NONLINEAR_PART:
        regression = scorer.create_regression(scorer.get_column(child), parents.tolist())
        return regression.fit_adaptive().score
    from slimbayes.dag.continuous_gain import DiscreteChildScorer

    return DiscreteChildScorer(scorer, child).compute_continuous_gain(parents.tolist())


@dataclass(frozen=True)
class FamilyScorer:
    """Scores any target on any parents, in the ascending `rows`.

    Without `uses_groups`, the target is taken to be free of the groups' effects.
    """

    local_score: LocalScore
    rows: Ints
    uses_groups: bool = True

    def get_column(self, source: int) -> Floats:
        return self.local_score.design.columns[source][self.rows].astype(float)

    @cached_property
    def groups(self) -> list[int]:
        return np.flatnonzero((self.local_score.design.term == GROUP) & self.uses_groups).tolist()

    def create_regression(self, target: Floats, parents: Sequence[int]) -> FamilyRegression:
        features = self.local_score.features
        return FamilyRegression(
            features.feature_map, features.features, self.rows, target, parents, self.groups,
            features.max_components,
        )  # fmt: skip

    def fit_linear(self, target: Floats, parents: Sequence[int]) -> tuple[float, Floats]:
        """Return the score of the linear form under the table of mixtures, and its residuals."""
        columns = self.build_regressors(parents)
        coef, row_count = solve_least_squares(columns, target), float(len(self.rows))
        residual = target - coef @ columns
        sd = max(np.sqrt(np.mean(residual**2)), 1e-6)
        score = -row_count * np.log(sd) - 0.5 * np.log(row_count) * (len(coef) - 1 - len(parents))
        if len(self.local_score.mixtures.log_prior) > 1:
            singles = columns.astype(np.float32, order="C")
            problem = RegressionProblem(
                singles, np.arange(len(coef)), target.astype(np.float32), singles[-1], row_count
            )
            score += fit_mixture(self.local_score.mixtures, problem, coef, sd)[0]
        return score, residual

    def count_columns(self, sources: Sequence[int]) -> int:
        return int(self.local_score.features.linear_count[list(sources)].sum())

    def build_regressors(self, sources: Sequence[int]) -> Floats:
        """Return the linear columns of `sources`, followed by the intercept."""
        features = self.local_score.features
        indices = [i for s in sources for i in features.feature_map.get_linear_indices(s).tolist()]
        return features.features[[*indices, 0]].take(self.rows, axis=1).astype(float)


def solve_least_squares(columns: Floats, target: Floats) -> Floats:
    """`columns` is (coefficients, rows), and `target` is (rows,) or (rows, targets)."""
    gram = columns @ columns.T + RIDGE * columns.shape[1] * np.eye(len(columns))
    solution: Floats = np.linalg.solve(gram, columns @ target)
    return solution
