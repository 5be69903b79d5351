"""Compilation, in other processes, of the kernels that a network's first fit reaches late.

The fit itself compiles each kernel when it first needs it. Meanwhile the workers call later kernels
on a tiny table, which stores them in the disk cache. A worker that fails only costs time.
"""

from __future__ import annotations

import atexit
import os
import sys
from contextlib import suppress
from functools import cache
from subprocess import DEVNULL, Popen

import numba
import numpy as np
from joblib import effective_n_jobs

from slimbayes.dag.family_scores import FamilyScorer
from slimbayes.dag.graph import create_graph
from slimbayes.dag.moves import update_nodes
from slimbayes.dag.parameter_updates import REGRESSION_PRIOR, create_weights
from slimbayes.dag.schedule import build_screening_schedule, create_schedule, create_statistics
from slimbayes.dag.weight_sampler import create_proposal_cache, draw_weights
from slimbayes.dag.working_data import ModelOptions, Specification, WorkingData, build_working_data
from slimbayes.data.constraints import build_edge_constraints
from slimbayes.data.preprocessing import prepare_dataset
from slimbayes.mcmc.diagnostics import compute_mixing, compute_probability_errors
from slimbayes.mcmc.parallel import is_inside_task
from slimbayes.numerics.jit import needs_compilation

_ROW_COUNT, _MAX_WORKERS = 100, 3


def start_precompilation(n_jobs: int | None) -> None:
    """Start one worker for each job beyond the first, if the sampler has never been compiled."""
    if not is_inside_task() and needs_compilation(update_nodes):
        _start_workers(min(effective_n_jobs(n_jobs) - 1, _MAX_WORKERS))


@cache
def _start_workers(worker_count: int) -> None:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "NUMBA_CACHE_DIR": vars(numba.config)["CACHE_DIR"],
    }
    for index in range(worker_count):
        command = [sys.executable, "-P", "-m", __name__, str(index), str(worker_count)]
        with suppress(OSError):
            worker = Popen(command, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, env=environment)
            atexit.register(_stop_worker, worker)


def _stop_worker(worker: Popen[bytes]) -> None:
    worker.kill()
    worker.wait()


def run_worker(index: int, worker_count: int) -> None:
    """Run every `worker_count`-th task. Those that call the kernels of the search come last."""
    cause, noise = np.random.default_rng(0).laplace(size=(2, _ROW_COUNT))
    table = np.column_stack([cause, np.tanh(cause) + 0.3 * cause * noise])
    schema, dataset, _ = prepare_dataset(table, kind="network")
    nothing, options = np.zeros(2, bool), ModelOptions("adaptive", True, 1.0)
    specification = Specification(options, nothing, nothing, nothing, nothing, ~nothing, _ROW_COUNT)
    prior_probability = build_edge_constraints(schema).probability
    working = build_working_data(schema, dataset, prior_probability, specification)
    tasks = _compile_forms, _compile_weight_sampler, _compile_moves, _compile_diagnostics
    for task in tasks[index::worker_count]:
        task(working)


def _compile_forms(working: WorkingData) -> None:
    scorer = FamilyScorer(working.local_score, np.arange(_ROW_COUNT))
    scorer.fit_linear(scorer.get_column(1), [0])
    scorer.create_regression(scorer.get_column(1), [0]).fit_adaptive()


def _compile_weight_sampler(working: WorkingData) -> None:
    graph, local_score = create_graph(working.data.edge_prior), working.local_score
    weights = create_weights(*graph.adjacency.shape)
    proposals = create_proposal_cache(graph, local_score.mixtures)
    rng = np.random.default_rng(0)
    draw_weights(rng, local_score, REGRESSION_PRIOR, graph, weights, proposals, np.arange(0))


def _compile_moves(working: WorkingData) -> None:
    graph, schedule = create_graph(working.data.edge_prior), create_schedule(working.data.design)
    arguments = working.local_score, working.data.edge_prior, graph
    counts, rng = np.zeros(graph.adjacency.shape, np.int64), np.random.default_rng(0)
    update_nodes(rng, *arguments, schedule, create_statistics(schedule), counts, 0, 0)
    build_screening_schedule(schedule, *arguments, graph.adjacency)


def _compile_diagnostics(working: WorkingData) -> None:
    draws = working.data.design.columns[:2, :, None]
    compute_mixing(draws)
    compute_probability_errors(draws > 0)


if __name__ == "__main__":
    run_worker(int(sys.argv[1]), int(sys.argv[2]))
