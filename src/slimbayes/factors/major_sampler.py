"""The `Sampler` of the model with major and minor factors."""

from __future__ import annotations

import numpy as np

from slimbayes.factors.diagnostics import ChainAlignment
from slimbayes.factors.major_factors import MajorFactorChain, MajorFactorModel
from slimbayes.factors.posterior import compute_variance_explained
from slimbayes.factors.prior_network import Regulons
from slimbayes.factors.sampler import MIN_SWEEPS, ChainState, FactorSampler
from slimbayes.factors.structure import Structure
from slimbayes.factors.summaries import MAX_FACTOR_RHAT
from slimbayes.factors.update_schedule import (
    MAX_MEAN_REPEATS,
    allocate_repeats,
    estimate_autocorrelation_times,
)
from slimbayes.mcmc.diagnostics import Diagnostics

# Sweeps of burn-in, of measuring the autocorrelation and with repeats; then the rotation. The short
# stages are for tables whose size limits the number of sweeps.
_WARM_UP, _SHORT_WARM_UP, _SCHEDULE_STAGE = (30, 50, 20, 1), (25, 25, 10, 1), 1
# Repeats do not shorten an autocorrelation time below this many sweeps, which the scores cause.
_MIN_SLOW_TIME = 4.0
_MIN_CONVERGED_FRACTION = 0.6


class MajorFactorSampler(FactorSampler):
    """Chains of a `MajorFactorModel`. Each finds its own rotation at the end of its warm-up."""

    model: MajorFactorModel
    max_budget, cell_budget = MIN_SWEEPS, int(FactorSampler.cell_budget / MAX_MEAN_REPEATS)

    def __init__(self, structure: Structure, regulons: Regulons) -> None:
        super().__init__(structure, regulons)
        self.warm_up = _WARM_UP if self.budget == self.max_budget else _SHORT_WARM_UP
        self.autocorrelation_times = np.zeros(len(self.model.table.squares))

    def start(self, rng: np.random.Generator) -> ChainState:
        chain = self.model.start(rng)
        return ChainState(chain, self._create_moments(chain))

    def warm(self, rng: np.random.Generator, state: ChainState, stage: int) -> None:
        assert isinstance(state.chain, MajorFactorChain)
        is_last = stage == len(self.warm_up) - 1
        (self.model.rotate_reference if is_last else self.model.warm)(rng, state.chain)

    def adapt_after_stage(self, states: list[ChainState], stage: int) -> None:
        if stage == _SCHEDULE_STAGE:
            self._adapt_repeats(states, self.warm_up[stage])

    def adapt_after_diagnostics(self, states: list[ChainState], diagnostics: Diagnostics) -> bool:
        self._adapt_repeats(states, states[0].moments.count)
        return super().adapt_after_diagnostics(states, diagnostics)

    def _adapt_repeats(self, states: list[ChainState], sweep_count: int) -> None:
        """Reallocate the updates by the autocorrelation in the last `sweep_count` sweeps."""
        chains = [state.chain for state in states if isinstance(state.chain, MajorFactorChain)]
        traces = np.array([list(chain.history)[-sweep_count:] for chain in chains])
        times = estimate_autocorrelation_times(traces)
        times[times < _MIN_SLOW_TIME] = 0
        self.autocorrelation_times = np.maximum(
            self.autocorrelation_times, times * chains[0].repeats
        )
        for chain in chains:
            chain.repeats = allocate_repeats(self.autocorrelation_times)
            chain.history.clear()

    def _choose_sweeps_per_step(self, parameter_count: int) -> int:
        return 1

    def _estimate_shortfall(self, alignment: ChainAlignment, diagnostics: Diagnostics) -> float:
        """Also continue if the factors with most of the explained variance can converge."""
        shortfall, rhat = super()._estimate_shortfall(alignment, diagnostics), alignment.rhat
        if not len(rhat):
            return shortfall
        strength = compute_variance_explained(alignment, self.model.table).sum(axis=0)
        order = np.argsort(rhat)
        is_covered = strength[order].cumsum() >= _MIN_CONVERGED_FRACTION * strength.sum()
        leading = (rhat[order][is_covered.argmax()] - 1) / (MAX_FACTOR_RHAT - 1)
        return min(shortfall, float(leading)) if leading >= 1 else shortfall


def create_sampler(structure: Structure, regulons: Regulons) -> FactorSampler:
    has_minor_factors = isinstance(structure.model, MajorFactorModel)
    return (MajorFactorSampler if has_minor_factors else FactorSampler)(structure, regulons)
