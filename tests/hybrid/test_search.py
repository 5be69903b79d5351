"""The search for latents, on structures that the Gaussian score cannot distinguish."""

import numpy as np
import pytest
from hidden import build_block_scores, simulate_proxies
from hypothesis import given
from hypothesis.extra.numpy import arrays

import slimbayes as sb
from slimbayes.hybrid import initialization, sampler
from slimbayes.hybrid.slots import clear_invalid_slots, list_latents, replace_latents
from slimbayes.hybrid.sparse_sampler import SparseSampler
from slimbayes.hybrid.sparse_search import StochasticSearch
from slimbayes.mcmc.diagnostics import Diagnostics


def simulate_scores_and_truth(seed):
    problem = sb.simulate.dag(
        10, 1000, edges_per_variable=1.2, n_hidden=2, noise="laplace", random_state=seed
    )
    truth = np.column_stack([problem.weights.T, problem.loadings, np.zeros(10)]) != 0
    return build_block_scores(problem.data.to_numpy()), np.ascontiguousarray(truth)


def create_search(scores, start):
    return StochasticSearch(0.0, scores, start, np.zeros((len(start),) * 2, bool))


@pytest.mark.parametrize("seed", [1, 24])
def test_a_fit_that_starts_on_a_ridge_is_not_abandoned(seed):
    scores, truth = simulate_scores_and_truth(seed)
    for variable in range(10):
        score, upper_bound = scores.score_block(truth, variable, -np.inf)
        assert upper_bound >= score - 10


def test_refinement_merges_two_parts_of_a_latent():
    scores, truth = simulate_scores_and_truth(1)
    latents = set(list_latents(truth, 10))
    split = latents ^ {0b1100000001, 0b0100000001, 0b1100000000}
    search = create_search(scores, replace_latents(truth, 10, sorted(split)))
    search.refine_structure(0.0)
    assert set(list_latents(search.structure, 10)) == latents


def test_refinement_finds_a_latent_whose_covariance_an_edge_cancels():
    latent, *noise = np.random.default_rng(0).laplace(size=(4, 2000))
    cause = latent + noise[0]
    values = np.column_stack([cause, 2 * latent - cause + noise[1], noise[2]])
    search = create_search(build_block_scores(values), np.zeros((3, 6), bool))
    search.refine_structure(0.0)
    assert list_latents(search.structure, 3) == [0b011]
    assert search.structure[1, 0]


@given(arrays(bool, (4, 8)))
def test_cleared_slots_hold_each_valid_latent_once(structure):
    cleared = structure.copy()
    clear_invalid_slots(cleared, 4)
    expected = {each for each in list_latents(structure, 4) if each.bit_count() > 1}
    assert sorted(list_latents(cleared, 4)) == sorted(expected)
    assert np.array_equal(cleared[:, :4], structure[:, :4])


@pytest.mark.filterwarnings("ignore::slimbayes.ConvergenceWarning")
def test_chains_that_cannot_converge_within_their_limit_stop_early(monkeypatch):
    monkeypatch.setattr(SparseSampler, "max_node_updates_per_step", 0)
    monkeypatch.setattr(sampler, "diagnose_latents", lambda *_: Diagnostics(rhat=3.0))
    model = sb.Hybrid(random_state=0, n_jobs=1, chains=2).fit(simulate_proxies(200)[2])
    assert not model.converged_
    assert model.diagnostics_.sweeps < SparseSampler.max_steps * 16 / 4


@pytest.mark.filterwarnings("ignore::slimbayes.ConvergenceWarning")
def test_best_structure_that_one_search_found_is_not_converged(monkeypatch):
    table, original, calls = simulate_proxies(2000)[2], initialization.find_mode, []
    assert sb.Hybrid(random_state=0, n_jobs=1).fit(table).converged_

    def find_mode_once(scores, nodes, task):
        calls.append(task)
        if len(calls) == 1:
            return original(scores, nodes, task)
        return create_search(scores, task[1]).visited

    monkeypatch.setattr(initialization, "find_mode", find_mode_once)
    model = sb.Hybrid(random_state=0, n_jobs=1).fit(table)
    assert not model.converged_
    assert "Only one of 12 searches" in model.check()[0].message
