import _thread
import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest

from slimbayes.mcmc.diagnostics import Diagnostics, compute_worst_mixing
from slimbayes.mcmc.driver import Sampler, Settings, run_chains, stack_draws
from slimbayes.mcmc.parallel import check_cancelled, run_tasks


class Autoregression(Sampler):
    """An AR(1) process whose mean has standard deviation `spread` between chains."""

    warm_up, max_steps, max_kept = (10,), 3000, 200

    def __init__(self, coefficient, spread=0.0, interrupt_at=None):
        self.coefficient, self.spread, self.interrupt_at, self.steps = (
            coefficient,
            spread,
            interrupt_at,
            0,
        )

    def start(self, rng):
        return {"x": 0.0, "centre": self.spread * rng.normal()}

    def step(self, rng, state):
        state["x"] = self.coefficient * state["x"] + rng.normal()
        self.steps += 1
        if self.steps == self.interrupt_at:
            _thread.interrupt_main()

    def record(self, state):
        return {"x": np.array([state["x"] + state["centre"]])}

    def diagnose(self, states, draws):
        return Diagnostics(*compute_worst_mixing(stack_draws(draws, "x")))


def test_slower_mixing_gives_longer_chains():
    quick, slow = (
        run_chains(Autoregression(coefficient), Settings(0)).diagnostics
        for coefficient in (0.0, 0.95)
    )
    assert quick.converged
    assert slow.converged
    assert slow.sweeps > 4 * quick.sweeps
    assert slow.draws <= Autoregression.max_kept


def test_unconverged_chains_stop_at_max_steps():
    diagnostics = run_chains(Autoregression(0.0, spread=3.0), Settings(0)).diagnostics
    assert not diagnostics.converged
    assert (diagnostics.sweeps, diagnostics.equivalent_draws) == (3010, 3000)


def test_requested_draws_are_not_thinned():
    assert stack_draws(run_chains(Autoregression(0.9), Settings(0, 3, 450)).draws, "x").shape == (
        3,
        450,
        1,
    )


def test_thinned_draws_are_evenly_spaced():
    steps = stack_draws(run_chains(Autoregression(0.97), Settings(0)).draws, "step")
    assert len(np.unique(np.diff(steps))) == 1


@pytest.mark.usefixtures("default_sigint_handler")
@pytest.mark.parametrize("n_jobs", [1, 2])
def test_interruption_keeps_the_draws_so_far(n_jobs):
    run = run_chains(Autoregression(0.5, interrupt_at=2000), Settings(0, 4, 100_000, n_jobs))
    assert run.diagnostics.partial
    assert not run.diagnostics.converged
    assert 2 <= run.diagnostics.draws < 100_000


@pytest.mark.usefixtures("default_sigint_handler")
def test_interruption_before_any_draw_reaches_the_caller():
    with pytest.raises(KeyboardInterrupt):
        run_chains(Autoregression(0.5, interrupt_at=5), Settings(0, n_jobs=1))


def test_failing_task_cancels_the_others():
    started, ended = threading.Event(), threading.Event()

    def run_task(fails):
        if fails:
            started.wait(10)
            raise ZeroDivisionError
        started.set()
        try:
            for _ in range(1000):
                ended.wait(0.01)
                check_cancelled()
        except CancelledError:
            ended.set()

    with pytest.raises(ZeroDivisionError):
        run_tasks(run_task, [True, False], 2)
    assert ended.wait(5)
