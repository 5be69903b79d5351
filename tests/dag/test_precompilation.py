"""The workers compile the signatures that a fit uses, and start only where they can help."""

import pytest

import slimbayes as sb
from slimbayes.dag import precompilation
from slimbayes.dag.moves import update_nodes
from slimbayes.dag.screening import fill_score_test_gains
from slimbayes.dag.weight_sampler import draw_weights
from slimbayes.likelihoods.mixture_evidence import fit_mixture
from slimbayes.mcmc.rhat import fill_rank_diagnostics
from slimbayes.mechanisms.location_scale import fit_reweighted


@pytest.mark.filterwarnings("ignore::slimbayes.ConvergenceWarning")
def test_worker_compiles_the_signatures_of_a_fit():
    table = sb.simulate.dag(3, 200, mechanism="additive", random_state=0).data
    sb.DAG(draws=10, temperature=2, random_state=0).fit(table)
    kernels = update_nodes, draw_weights, fill_score_test_gains, fit_mixture, fit_reweighted
    kernels += (fill_rank_diagnostics,)
    signatures = [set(kernel.signatures) for kernel in kernels]
    precompilation.run_worker(0, 1)
    assert all(signatures)
    assert [set(kernel.signatures) for kernel in kernels] == signatures


@pytest.mark.parametrize(
    ("n_jobs", "is_compiled", "expected_count"), [(1, False, 0), (3, False, 2), (3, True, 0)]
)
def test_workers_start_once_and_only_with_spare_jobs(
    monkeypatch, n_jobs, is_compiled, expected_count
):
    workers = []
    monkeypatch.setattr(precompilation, "needs_compilation", lambda kernel: not is_compiled)
    monkeypatch.setattr(precompilation, "Popen", lambda command, **options: command)
    monkeypatch.setattr(precompilation.atexit, "register", lambda _, worker: workers.append(worker))
    precompilation._start_workers.cache_clear()
    for _ in range(2):
        precompilation.start_precompilation(n_jobs)
    assert len(workers) == expected_count
