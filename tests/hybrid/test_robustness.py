"""States and blocks that are numerically delicate, and the coverage of the diagnostics."""

import copy
from itertools import combinations, product

import numpy as np
import pytest
from hidden import (
    build_block_scores,
    build_hybrid_sampler,
    build_structure,
    simulate_confounded_chain,
)

from slimbayes.hybrid.diagnostics import diagnose_latents
from slimbayes.mcmc.driver import Settings, run_chains


@pytest.mark.parametrize("seed", range(3))
def test_superfluous_latents_do_not_outscore_the_truth_with_a_near_duplicate(seed):
    rng = np.random.default_rng(seed)
    values = rng.laplace(size=(200, 4))
    values[:, 1] += values[:, 0]
    values[:, 2] += values[:, 1]
    values[:, 3] = values[:, 0] + 3e-4 * rng.uniform(-1, 1, 200)
    scores, parents = build_block_scores(values), (0, 0b1, 0b10, 0b1)
    true_score = scores.score_structure(build_structure(parents))
    graphs = parents, (0b1000, 0, 0b10, 0b110), (0b1000, 0, 0b1010, 0), (0, 0b1, 0b11, 0b111)
    for graph, pair in product(graphs, combinations((0b0110, 0b0111, 0b1011, 0b1110), 2)):
        structure = build_structure(graph, (*pair, 0b1111))
        assert true_score - 300 < scores.score_structure(structure) < true_score
        posterior = scores.get_posterior(structure, *scores.list_blocks(structure))
        assert np.isfinite(posterior.root).all()


def test_former_child_does_not_enter_the_update_of_a_latent():
    rng = np.random.default_rng(0)
    latent = rng.laplace(size=300)
    values = rng.laplace(size=(300, 4)) + 2 * latent[:, None]
    scores, best = build_block_scores(values), build_structure((0,) * 4, [0b1111])
    sampler = build_hybrid_sampler(values, scores, best)
    state = sampler.start(rng)
    sampler.step(rng, state)
    state.graphs = [scores.create_graph(build_structure((0,) * 4, [0b0111]))]
    sampler.sweeps_per_step = 0
    sampler.step(rng, state)
    assert not state.gibbs_state.loadings[3].any()
    assert abs(np.corrcoef(state.gibbs_state.design.columns[4], latent)[0, 1]) > 0.85


@pytest.fixture(scope="module")
def run():
    values = simulate_confounded_chain(1000)[:, :4]
    best = build_structure((0, 0b1, 0b10, 0), [0b1110])
    sampler = build_hybrid_sampler(values, build_block_scores(values), best)
    return run_chains(sampler, Settings(0, 2, 100, 1))


@pytest.mark.parametrize("quantity", ["noise_sd", "intercept", "scores"])
def test_diagnostics_detect_a_disagreement_between_chains(run, quantity):
    draws, sums = copy.deepcopy((run.draws, [state.score_sums for state in run.states]))
    gibbs_state = run.states[0].gibbs_state
    assert diagnose_latents(draws, gibbs_state, sums).rhat < 1.2
    if quantity == "scores":
        for moments in sums[0].values():
            moments[:] = moments[:, ::-1].copy()
    else:
        for draw in draws[0]:
            draw[quantity][0] += 0.5
    assert diagnose_latents(draws, gibbs_state, sums).rhat > 1.5
