"""Running moments of one chain, over more draws than can be stored."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from slimbayes.factors.alignment import match_factors
from slimbayes.factors.model import FactorChain
from slimbayes.factors.moment_updates import AlignedDraw, Sums, accumulate_draw
from slimbayes.factors.state import FactorState
from slimbayes.gp.updates import SCALE
from slimbayes.numerics.arrays import Floats, Ints, Singles

_MAX_TRACE_LENGTH = 512


class MonitoredIndices(NamedTuple):
    """The quantities whose traces are stored. `intercepts` indexes the flattened array."""

    variables: Ints
    rows: Ints
    intercepts: Ints


class TracePoint(NamedTuple):
    """One draw of the monitored quantities. All but `shared` have the factors as first axis."""

    loadings: Singles
    inclusion: Singles
    scores: Singles
    length_scales: Singles
    shared: Singles  # Noise variances, intercepts and covariate effects.


class RunningMoments:
    """Sums over draws, after scaling the scores to variance 1 and undoing label switching.

    Attributes
    ----------
    latest
        The last draw that was added.
    trace
        Every `stride`-th draw of the monitored quantities.
    """

    def __init__(
        self, state: FactorState, n_regulators: int, monitored: MonitoredIndices, is_dense: bool
    ) -> None:
        self.n_regulators, self.monitored, self.is_dense = n_regulators, monitored, is_dense
        self.count, self.stride = 0, 1
        (n_factors, n_rows), n_variables = state.scores.shape, len(state.loadings)
        by_variable, by_row = (n_factors, n_variables), (n_factors, n_rows)
        self.sums = Sums(
            loading=np.zeros(by_variable),
            loading_square=np.zeros(by_variable),
            inclusion=np.zeros(by_variable),
            present=np.zeros(by_variable),
            score=np.zeros(by_row),
            score_square=np.zeros(by_row),
            correlation=np.zeros((n_factors, n_factors)),
            noise_variance=np.zeros(n_variables),
            row_noise_variance=np.zeros(n_rows),
        )
        self.latest = AlignedDraw(
            order=np.arange(n_factors),
            signs=np.ones(n_factors),
            center=np.empty(n_factors),
            scale=np.empty(n_factors),
            loadings=np.empty(by_variable, np.float32),
            inclusion=np.empty(by_variable, np.float32),
            scores=np.empty(by_row),
            intercept=np.empty(state.intercept.shape, np.float32),
        )
        self.trace: list[TracePoint] = []

    def add(self, chain: FactorChain) -> None:
        state, draw, noise_variance = chain.state, self.latest, chain.total_noise_variance
        if self.count:
            match = match_factors(self.sums.loading.T, state.loadings, self.n_regulators)
            draw.order[:], draw.signs[:] = match
        accumulate_draw(state, noise_variance, self.is_dense, draw, self.sums)
        self.count += 1
        if chain.cells:
            self.sums.row_noise_variance[:] += 1 / chain.cells.table.row_weight
        if self.count % self.stride == 0:
            self._append_trace(chain, noise_variance)

    def compute_mean(self, name: str) -> Floats:
        return np.asarray(getattr(self.sums, name) / self.count)

    def _append_trace(self, chain: FactorChain, noise_variance: Floats) -> None:
        (variables, rows, intercepts), draw = self.monitored, self.latest
        shared = [noise_variance[variables], draw.intercept.take(intercepts).astype(float)]
        if chain.cells:
            shared += list(chain.cells.covariate_effect[:, variables])
        length_scales = chain.gp.hyper[draw.order, SCALE, None] if chain.gp else draw.scores[:, :0]
        point = TracePoint(
            draw.loadings.take(variables, axis=1),
            draw.inclusion.take(variables, axis=1),
            draw.scores.take(rows, axis=1).astype(np.float32),
            length_scales.astype(np.float32),
            np.concatenate(shared, dtype=np.float32),
        )
        self.trace.append(point)
        if len(self.trace) == _MAX_TRACE_LENGTH:
            self.trace, self.stride = self.trace[1::2], 2 * self.stride
