"""The loop that runs chains: seeding, warm-up, thinning and the stopping rule."""

from __future__ import annotations

import math
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from slimbayes.mcmc.diagnostics import Diagnostics
from slimbayes.mcmc.parallel import check_cancelled, is_inside_task, run_tasks
from slimbayes.mcmc.progress import ProgressCounter

if TYPE_CHECKING:
    from slimbayes.data.schema import Dataset, Schema
    from slimbayes.posterior import Posterior

State = TypeVar("State")
Draw = dict[str, NDArray[Any]]

# After a failed convergence test, the chains grow by `Diagnostics.shortfall` times this margin,
# within these bounds.
_GROWTH_MARGIN, _MIN_GROWTH, _MAX_GROWTH = 1.15, 1.3, 2.0
# Sampling stops early if convergence would need this multiple of the budget.
_FUTILITY_RATIO = 2
# Seconds that an interrupted run waits for the threads to finish their current step.
_CANCEL_TIMEOUT = 0.5


class Sampler(ABC, Generic[State]):
    """The interface between a model and `run_chains`.

    A sampler holds the data and a state holds one chain; both must be picklable. `start`, `warm`
    and `step` run in parallel and may modify only the state. If they take longer than a fraction
    of a second, they must call `check_cancelled` periodically.
    """

    #: Steps in each warm-up stage. `adapt_after_stage` follows each, and may append another.
    warm_up: Sequence[int] = (50,)
    #: Steps before the first convergence test, and the limit on all steps after the warm-up.
    min_steps: int = 100
    max_steps: int = 3200
    #: Draws stored per chain. The thinning interval doubles as needed to stay within it.
    max_kept: int = 400
    #: The same limit when `Settings.draws` is given; it bounds memory.
    max_requested_kept: int = sys.maxsize
    #: Sweeps per step, for `Diagnostics.sweeps`.
    sweeps_per_step: int = 1

    @abstractmethod
    def start(self, rng: np.random.Generator) -> State:
        """Return the initial state of a chain."""

    @abstractmethod
    def step(self, rng: np.random.Generator, state: State) -> None:
        """Advance the state to its next draw, and update its running sums."""

    @abstractmethod
    def record(self, state: State) -> Draw:
        """Return copies of the arrays to store for the current draw."""

    @abstractmethod
    def diagnose(self, states: list[State], draws: list[list[Draw]]) -> Diagnostics:
        """Return the convergence diagnostics, given the stored draws of each chain."""

    def warm(self, rng: np.random.Generator, state: State, stage: int) -> None:
        """Run one warm-up step, which may adapt."""
        self.step(rng, state)

    def adapt_after_stage(self, states: list[State], stage: int) -> None:
        """Adapt the sampler or the states after a warm-up stage, using all chains."""

    def compute_step_limit(self, states: list[State], diagnostics: Diagnostics) -> int:
        """Return the limit on all steps after the warm-up, given the latest `diagnostics`."""
        return self.max_steps

    def adapt_after_diagnostics(self, states: list[State], diagnostics: Diagnostics) -> bool:
        """Adapt after a failed convergence test. Return True to discard the draws as warm-up."""
        return False


class ModelSampler(Sampler[State]):
    """A sampler whose draws are the result of a fit."""

    @abstractmethod
    def to_posterior(
        self, run: Run[State], schema: Schema, dataset: Dataset, seed: int
    ) -> Posterior:
        """Convert the run, so that no result reads the sampler or its states."""


@dataclass(frozen=True)
class Settings:
    """Options of `run_chains`.

    `draws=None` samples until convergence. `report` receives a phase and its completed fraction.
    """

    seed: int
    chains: int = 4
    draws: int | None = None
    n_jobs: int | None = -1
    report: Callable[[str, float], None] = lambda phase, fraction: None


@dataclass(frozen=True)
class Run(Generic[State]):
    """The final state and the stored draws of each chain."""

    states: list[State]
    draws: list[list[Draw]]
    diagnostics: Diagnostics


def is_futile(required: float, spent: float, min_spent: float, budget: float) -> bool:
    """Return whether to stop a chain that is past `min_spent`, and needs far over its `budget`."""
    return spent >= min_spent and required > _FUTILITY_RATIO * budget


def stack_draws(draws: list[list[Draw]], name: str) -> NDArray[Any]:
    """Return the entry `name` of all draws as an array (chain, draw, ...)."""
    return np.array([[draw[name] for draw in chain] for chain in draws])


@dataclass
class _Chain:
    rng: np.random.Generator
    state: Any = None
    draws: list[Draw] = field(default_factory=list)
    step_count: int = 0


class _RunningTasks:
    """A context manager that counts the sampling tasks running in this process."""

    def __init__(self) -> None:
        self.count, self.condition = 0, threading.Condition()

    def __reduce__(self) -> tuple[Any, ...]:
        return _RunningTasks, ()

    def __enter__(self) -> None:
        with self.condition:
            self.count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self.condition:
            self.count -= 1
            self.condition.notify_all()

    def wait_until_idle(self, timeout: float) -> None:
        with self.condition:
            self.condition.wait_for(lambda: not self.count, timeout)


def run_chains(sampler: Sampler[State], settings: Settings) -> Run[State]:
    """Warm up, then sample until convergence, or for `settings.draws` steps per chain.

    After Ctrl-C, return the draws that all chains have, marked as partial. If no chain has two
    draws, re-raise `KeyboardInterrupt`.
    """
    chains = _warm_up_chains(sampler, settings)
    max_stored = min(settings.draws or sampler.max_kept, sampler.max_requested_kept)
    target_steps, discarded_steps, phase = settings.draws or sampler.min_steps, 0, "Sampling"
    summarize_run = partial(_summarize_run, sampler, sampler.sweeps_per_step)
    running = _RunningTasks()
    while True:
        counter = _create_counter(settings, phase, target_steps * len(chains))
        counter.advance(sum(chain.step_count for chain in chains))
        thinning = 2 ** max(0, math.ceil(math.log2(target_steps / max_stored)))
        extend_chain = partial(_extend_chain, sampler, target_steps, thinning, counter, running)
        try:
            chains = run_tasks(extend_chain, chains, settings.n_jobs)
            run = summarize_run(chains, discarded_steps)
            check_cancelled()
        except KeyboardInterrupt:
            running.wait_until_idle(_CANCEL_TIMEOUT)
            chains = [chain for chain in chains if len(chain.draws) >= 2]
            if not chains or is_inside_task():
                raise
            run = summarize_run(chains, discarded_steps)
            return replace(run, diagnostics=replace(run.diagnostics, partial=True))
        step_limit = sampler.compute_step_limit(run.states, run.diagnostics)
        remaining_steps = step_limit - discarded_steps - target_steps
        if settings.draws or run.diagnostics.converged or remaining_steps <= 0:
            return run
        phase = f"Sampling (R-hat {run.diagnostics.rhat:.2f})"
        can_restart = remaining_steps >= 2 * target_steps
        if can_restart and sampler.adapt_after_diagnostics(run.states, run.diagnostics):
            chains = [_Chain(chain.rng, chain.state) for chain in chains]
            discarded_steps += target_steps
        else:
            growth = min(max(_GROWTH_MARGIN * run.diagnostics.shortfall, _MIN_GROWTH), _MAX_GROWTH)
            target_steps = min(math.ceil(target_steps * growth), target_steps + remaining_steps)


def _create_counter(settings: Settings, phase: str, total_steps: int) -> ProgressCounter:
    return ProgressCounter(lambda count: settings.report(phase, count / total_steps))


def _warm_up_chains(sampler: Sampler[State], settings: Settings) -> list[_Chain]:
    chains = [_Chain(rng) for rng in np.random.default_rng(settings.seed).spawn(settings.chains)]
    counter = ProgressCounter(
        lambda count: settings.report(
            "Warming up", count / (sum(sampler.warm_up) + 1) / len(chains)
        )
    )
    counter.advance(0)
    stage = 0
    while stage < len(sampler.warm_up):
        run_stage = partial(_run_warm_up_stage, sampler, stage, counter)
        chains = run_tasks(run_stage, chains, settings.n_jobs)
        sampler.adapt_after_stage([chain.state for chain in chains], stage)
        stage += 1
    return chains


def _run_warm_up_stage(
    sampler: Sampler[State], stage: int, counter: ProgressCounter, chain: _Chain
) -> _Chain:
    if chain.state is None:
        chain.state = sampler.start(chain.rng)
        counter.advance()
    for _ in range(sampler.warm_up[stage]):
        check_cancelled()
        sampler.warm(chain.rng, chain.state, stage)
        counter.advance()
    return chain


def _extend_chain(
    sampler: Sampler[State],
    target_steps: int,
    thinning: int,
    counter: ProgressCounter,
    running: _RunningTasks,
    chain: _Chain,
) -> _Chain:
    with running:
        chain.draws = [draw for draw in chain.draws if draw["step"] % thinning == 0]
        while chain.step_count < target_steps:
            check_cancelled()
            sampler.step(chain.rng, chain.state)
            chain.step_count += 1
            if chain.step_count % thinning == 0:
                draw = sampler.record(chain.state) | {"step": np.array(chain.step_count)}
                chain.draws.append(draw)
            counter.advance()
    return chain


def _summarize_run(
    sampler: Sampler[State],
    initial_sweeps_per_step: int,
    chains: list[_Chain],
    discarded_steps: int,
) -> Run[State]:
    draw_count = min(len(chain.draws) for chain in chains)
    states = [chain.state for chain in chains]
    draws = [chain.draws[:draw_count] for chain in chains]
    step_count = min(chain.step_count for chain in chains)
    total_steps = sum(sampler.warm_up) + discarded_steps + step_count
    diagnostics = sampler.diagnose(states, draws)
    diagnostics = replace(
        diagnostics,
        chains=len(chains),
        draws=draw_count,
        sweeps=diagnostics.sweeps or total_steps * sampler.sweeps_per_step,
        equivalent_draws=step_count * sampler.sweeps_per_step // initial_sweeps_per_step,
    )
    return Run(states, draws, diagnostics)
