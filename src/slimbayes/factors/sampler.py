"""The `Sampler` of the factor model: independent chains under one selected structure."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from slimbayes.data.schema import Dataset, Schema
from slimbayes.factors.alignment import compute_cosines, match_factors
from slimbayes.factors.diagnostics import ChainAlignment, align_chains, compute_diagnostics
from slimbayes.factors.evidence import EvidenceEstimate, estimate_evidence
from slimbayes.factors.initialization import initialize_chain, search_factors
from slimbayes.factors.model import FactorChain
from slimbayes.factors.posterior import build_posterior, record_draw
from slimbayes.factors.prior_network import Regulons
from slimbayes.factors.running_moments import MonitoredIndices, RunningMoments
from slimbayes.factors.structure import Structure
from slimbayes.factors.summaries import MIN_STABILITY
from slimbayes.mcmc.diagnostics import Diagnostics
from slimbayes.mcmc.driver import Draw, ModelSampler, Run, is_futile
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.posterior import Posterior

# Memory for the stored draws of one chain: by default, and if the user sets `draws`.
_DRAW_BYTES, _MAX_DRAW_BYTES = 85_000_000, 256_000_000
_MIN_KEPT, _MAX_KEPT = 16, 256
# The budget of a chain, in scores and loadings drawn, and its bounds in sweeps. If convergence is
# within reach, the budget grows as needed, up to _BUDGET_EXTENSION times.
_PARAMETER_BUDGET, MIN_SWEEPS, _MAX_SWEEPS, _BUDGET_EXTENSION = 4_000_000, 800, 2_400, 3
_EXTENSION_MARGIN = 1.4
# With an observation model, the limit on the cells drawn, and its lower bound in sweeps.
_CELL_BUDGET, _MIN_CELL_SWEEPS = 6_000_000_000, 150
# With fewer scores and loadings, a step makes several sweeps to amortise its bookkeeping.
_SMALL_PARAMETER_COUNT = 2_500
_MONITORED_LOADINGS, _MONITORED_ROWS, _MONITORED_INTERCEPTS = 12_000, 100, 1_000
# A chain with other factors than the best restarts if its evidence is lower by this many nats, plus
# the error of the estimates.
_EVIDENCE_MARGIN, _MAX_RESTARTS = 8.0, 3
# Above this R-hat, early draws are discarded as warm-up.
_WARM_UP_RHAT = 1.3


@dataclass
class ChainState:
    chain: FactorChain
    moments: RunningMoments
    warm_up_steps: int = 0
    estimate: EvidenceEstimate | None = None  # Kept only until the chain is restarted, or not.


class FactorSampler(ModelSampler[ChainState]):
    """Chains that share the structure, but no state: none is copied from another, or dropped."""

    max_budget, cell_budget = _MAX_SWEEPS, _CELL_BUDGET
    alignment: ChainAlignment  # Of the last call of `diagnose`.

    def __init__(self, structure: Structure, regulons: Regulons) -> None:
        self.structure, self.regulons = structure, regulons
        model = self.model = structure.model
        self.n_factors, (n_rows, n_variables) = structure.n_factors, model.table.values.shape
        self.monitored = MonitoredIndices(
            variables=_select_monitored_variables(structure.pilot.loadings, self.n_factors),
            rows=_subsample_indices(np.arange(n_rows), _MONITORED_ROWS),
            intercepts=_subsample_indices(
                np.flatnonzero(model.data.observed_count), _MONITORED_INTERCEPTS
            ),
        )
        self.discarded_steps, self.min_evidence = 0, -np.inf
        self.best_loadings = structure.pilot.loadings

        parameter_count = (n_rows + n_variables) * max(self.n_factors, 1)
        sweeps = int(np.clip(_PARAMETER_BUDGET // parameter_count, MIN_SWEEPS, self.max_budget))
        max_sweeps = _BUDGET_EXTENSION * sweeps
        if model.cells:
            cell_sweeps = max(self.cell_budget // (n_rows * n_variables), _MIN_CELL_SWEEPS)
            sweeps, max_sweeps = min(sweeps, cell_sweeps), min(max_sweeps, cell_sweeps)
        self.sweeps_per_step = self._choose_sweeps_per_step(parameter_count)
        self.budget = sweeps // self.sweeps_per_step
        self.extended_budget = max_sweeps // self.sweeps_per_step
        self.min_steps = min(self.min_steps, self.budget)
        burn_in = 8 + 8 // self.sweeps_per_step
        is_slow = model.n_regulators or model.cells or model.is_correlated or model.is_dense
        self.warm_up = (1 + (self.budget // 8 if is_slow else burn_in), 1 + burn_in)

        covariate_count = model.cells.covariates.shape[1] + 3 if model.cells else 0
        point_count = len(model.design.points) if model.design else 0
        columns = self.n_factors + len(model.data.center) + covariate_count + 1
        size = 4 * (n_variables * columns + self.n_factors * point_count)
        self.max_kept = int(np.clip(_DRAW_BYTES // size, _MIN_KEPT, _MAX_KEPT))
        self.max_requested_kept = max(_MAX_DRAW_BYTES // size, _MIN_KEPT)

    def start(self, rng: np.random.Generator) -> ChainState:
        named, rotation = self.structure.named, self.structure.rotation
        chain = initialize_chain(rng, self.model, named, rotation, self.n_factors)
        return ChainState(chain, self._create_moments(chain))

    def warm(self, rng: np.random.Generator, state: ChainState, stage: int) -> None:
        """The last step of stage 0 estimates the evidence, and the next one may restart."""
        state.warm_up_steps += 1
        # The evidence needs the same Gaussian cells in all chains, and exact zeros.
        has_evidence = not (self.model.cells or self.model.is_dense)
        if state.estimate:
            self._restart_chain(rng, state, state.estimate)
            state.estimate = None
        elif has_evidence and state.warm_up_steps == self.warm_up[0]:
            state.estimate = self._estimate_evidence(rng, state.chain)
        else:
            self.model.advance(rng, state.chain, self.sweeps_per_step)

    def adapt_after_stage(self, states: list[ChainState], stage: int) -> None:
        if estimates := [state.estimate for state in states if state.estimate]:
            best = max(self.structure.pilot, *estimates, key=lambda each: each.evidence)
            error = float(np.mean([each.error for each in estimates]))
            self.min_evidence = best.evidence - _EVIDENCE_MARGIN - 5 * error
            self.best_loadings = best.loadings

    def adapt_after_diagnostics(self, states: list[ChainState], diagnostics: Diagnostics) -> bool:
        """Extend the warm-up over the draws so far, at doubling intervals up to budget / 3."""
        steps = states[0].moments.count
        is_due = self.discarded_steps <= steps <= self.budget // 3 - self.discarded_steps
        if not is_due or diagnostics.rhat < _WARM_UP_RHAT:
            return False
        self.discarded_steps += steps
        for state in states:
            state.moments = self._create_moments(state.chain)
        return True

    def step(self, rng: np.random.Generator, state: ChainState) -> None:
        self.model.advance(rng, state.chain, self.sweeps_per_step)
        state.moments.add(state.chain)

    def record(self, state: ChainState) -> Draw:
        return record_draw(self.model, state.chain, state.moments.latest)

    def diagnose(self, states: list[ChainState], draws: list[list[Draw]]) -> Diagnostics:
        diagnostics, alignment = compute_diagnostics(
            align_chains([each.moments for each in states])
        )
        self.alignment = replace(alignment, moments=[])  # The sampler is sent to every task.
        return diagnostics

    def compute_step_limit(self, states: list[ChainState], diagnostics: Diagnostics) -> int:
        steps, extended = states[0].moments.count, self.extended_budget
        shortfall = self._estimate_shortfall(self._get_alignment(states), diagnostics)
        required = shortfall * steps + self.discarded_steps
        if is_futile(required, steps + self.discarded_steps, self.budget / 2, extended):
            return 0
        extension = int(min(_EXTENSION_MARGIN * required, extended)) if required < extended else 0
        return max(extension, self.budget)

    def to_posterior(
        self, run: Run[ChainState], schema: Schema, dataset: Dataset, seed: int
    ) -> Posterior:
        """Pool all chains of `run`. Its loadings are moved, not copied, into the result."""
        alignment = self._get_alignment(run.states)
        return build_posterior(self.model, self.regulons, run, alignment, schema, dataset, seed)

    def _get_alignment(self, states: list[ChainState]) -> ChainAlignment:
        return replace(self.alignment, moments=[state.moments for state in states])

    def _choose_sweeps_per_step(self, parameter_count: int) -> int:
        is_small = parameter_count < _SMALL_PARAMETER_COUNT
        return 4 if self.model.is_narrow(self.n_factors) else 1 + 2 * is_small

    def _estimate_shortfall(self, alignment: ChainAlignment, diagnostics: Diagnostics) -> float:
        """Return the factor by which the chains must grow to be of more use; infinite if none."""
        return np.inf if diagnostics.disagreement else diagnostics.shortfall

    def _create_moments(self, chain: FactorChain) -> RunningMoments:
        model = self.model
        return RunningMoments(chain.state, model.n_regulators, self.monitored, model.is_dense)

    def _estimate_evidence(self, rng: np.random.Generator, chain: FactorChain) -> EvidenceEstimate:
        count = 16 if self.model.n_regulators else 4
        return estimate_evidence(rng, self.model, chain, count, self.sweeps_per_step)

    def _restart_chain(
        self, rng: np.random.Generator, state: ChainState, current: EvidenceEstimate
    ) -> None:
        """While the chain is in a mode of negligible mass, search again and keep the better."""
        model, named = self.model, self.structure.named
        for _ in range(_MAX_RESTARTS):
            if current.evidence >= self.min_evidence or self._is_in_best_mode(current.loadings):
                return
            result = search_factors(rng, model, named, self.structure.rotation, self.n_factors)
            chain = result.fit.chain
            if chain.n_factors < self.n_factors:
                chain = initialize_chain(
                    rng, model, result.fit.scores, result.rotation, self.n_factors
                )
            model.advance(rng, chain, (self.warm_up[0] - 1) * self.sweeps_per_step)
            estimate = self._estimate_evidence(rng, chain)
            if estimate.evidence > current.evidence:
                state.chain, current = chain, estimate

    def _is_in_best_mode(self, loadings: Floats) -> bool:
        order, signs = match_factors(self.best_loadings, loadings, self.model.n_regulators)
        cosines = compute_cosines(self.best_loadings, loadings[:, order] * signs)
        return bool((cosines >= MIN_STABILITY).all())


def _subsample_indices(indices: Ints, max_count: int) -> Ints:
    return indices[np.unique(np.linspace(0, len(indices) - 1, max_count).astype(np.int64))]


def _select_monitored_variables(loadings: Floats, n_factors: int) -> Ints:
    """Return all variables, or an even subsample and each factor's strongest, which mix slowest."""
    n_variables = len(loadings)
    if n_variables * max(n_factors, 4) <= _MONITORED_LOADINGS:
        return np.arange(n_variables)
    half = _MONITORED_LOADINGS // (2 * max(n_factors, 4))
    strongest = np.argsort(-np.abs(loadings), axis=0)[: half // max(n_factors, 1) + 1]
    return np.union1d(strongest, _subsample_indices(np.arange(n_variables), half))
