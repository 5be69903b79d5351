"""Proofs of the two chains behind Hybrid: that over structures, and the exact Gibbs sampler."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from geweke import PASS, draw_shape, draw_values, geweke
from hidden import (
    build_block_scores,
    build_hybrid_sampler,
    build_latent_model,
    build_structure,
    prepare_working_data,
    simulate_proxies,
)
from hypothesis import given
from hypothesis import strategies as st
from networkx import DiGraph, is_directed_acyclic_graph
from scipy.special import betaln, softmax

from slimbayes.dag.graph import create_graph
from slimbayes.hybrid.block_posterior import BlockPosterior
from slimbayes.hybrid.block_score import BlockScores
from slimbayes.hybrid.jumps import MAX_SCORE_DEFICIT, add_jumps, pack_jumps
from slimbayes.hybrid.nonlinear_gain import NonlinearGain
from slimbayes.hybrid.slots import copy_component, list_latents, split_difference
from slimbayes.hybrid.state import GibbsState
from slimbayes.likelihoods.mixture_regression import RegressionPrior

ALL_EDGES = build_structure((0, 0b001, 0b011), slot_count=2)
ALL_HIDDEN = build_structure((0, 0, 0), (0b111, 0b011), 2)


def get_key(structure):
    count = len(structure)
    return structure[:, :count].tobytes(), frozenset(list_latents(structure, count))


def enumerate_structures():
    """All 25 graphs on three variables, each with up to two of the four possible causes."""
    sets = [each for size in range(3) for each in itertools.combinations((3, 5, 6, 7), size)]
    for parents in itertools.product(range(8), repeat=3):
        edges = [(i, j) for j in range(3) for i in range(3) if parents[j] >> i & 1]
        if is_directed_acyclic_graph(DiGraph(edges)):
            yield from (build_structure(parents, latents, 2) for latents in sets)


def enumerate_posterior(scores):
    """Return `scores`, the structures and their probabilities, with the density integrated out."""
    structures, size = list(enumerate_structures()), scores.edge_prior.class_sizes[1]
    counts = np.array([structure[:, :3].sum() for structure in structures])
    totals = np.array([scores.score_structure(structure) for structure in structures])
    totals += counts * scores.create_graph(ALL_EDGES).neg_log_prior_odds[1]
    return scores, structures, softmax(totals + betaln(1 + counts, 1 + size - counts))


@pytest.fixture(scope="module")
def weak_problem():
    """Scores under which many structures have mass, and the exact posterior."""
    rng = np.random.default_rng(1)
    values = rng.laplace(size=(40, 3)) + rng.laplace(size=(40, 1))
    return enumerate_posterior(build_block_scores(values, n_hidden=2))


def create_sampler(problem, start, jump_count):
    """Return a sampler with jumps from the best structure to the next `jump_count`."""
    scores, structures, mass = problem
    sampler = build_hybrid_sampler(scores.design.columns[:3].T.astype(float), scores, start)
    best, *others = (structures[index] for index in np.argsort(-mass))
    sampler.set_jumps(add_jumps({}, scores, [(best, other) for other in others[:jump_count]]))
    return sampler


def compute_total_variation(problem, sampler, draw_count=10_000):
    rng, visits = np.random.default_rng(0), Counter()
    state = sampler.start(rng)
    for sweep in range(0, 4 * draw_count, 4):
        sampler.run_sweeps(rng, state, 0, sampler.schedule, range(sweep, sweep + 4))
        visits[get_key(state.graphs[0].adjacency)] += 1 / draw_count
    exact = dict(zip(map(get_key, problem[1]), problem[2], strict=True))
    assert set(visits) <= set(exact)
    return sum(abs(visits[key] - mass) for key, mass in exact.items()) / 2


@pytest.mark.parametrize("jump_count", [0, 25])
@pytest.mark.parametrize("start", [ALL_EDGES, ALL_HIDDEN], ids=["all edges", "all hidden"])
def test_structure_frequencies_match_enumeration(weak_problem, start, jump_count):
    _, structures, mass = weak_problem
    assert len(structures) == 275
    assert 0.1 < mass @ [structure[:, 3:].any() for structure in structures] < 0.9
    sampler = create_sampler(weak_problem, start, jump_count)
    assert compute_total_variation(weak_problem, sampler) < 0.05


def test_chain_matches_enumeration_with_a_binary_variable_and_nonlinear_forms():
    rng = np.random.default_rng(1)
    values = rng.laplace(size=(60, 3)) + rng.laplace(size=(60, 1))
    values[:, 1] += 0.1 * values[:, 0] ** 2
    values[:, 2] = values[:, 2] > 0
    linear = build_block_scores(values, n_hidden=2)
    gain = NonlinearGain(prepare_working_data(values, is_flexible=True), 60)
    scores = BlockScores(
        replace(linear.model, nonlinear_gain=gain), linear.design, linear.reference
    )
    problem = enumerate_posterior(scores)
    assert compute_total_variation(problem, create_sampler(problem, ALL_EDGES, 25)) < 0.05
    without_gain = create_sampler((linear, *problem[1:]), ALL_EDGES, 0)
    assert compute_total_variation(problem, without_gain, 3000) > 0.1


def test_enumeration_catches_a_jump_that_is_not_reversible(weak_problem):
    sampler = create_sampler(weak_problem, ALL_EDGES, 25)
    # With a probability above 1, the Hastings ratio no longer matches the proposal.
    sampler.jumps.probability[:, 0] *= 20
    assert compute_total_variation(weak_problem, sampler, 3000) > 0.14


def test_enumeration_catches_a_swap_without_a_reverse(weak_problem):
    sampler = create_sampler(weak_problem, ALL_EDGES, 0)
    # The relation between a parent and the candidates for its swap is not symmetric.
    sampler.schedule = sampler.schedule._replace(
        candidate_starts=np.array([0, 1, 2, 3, 3, 3]),
        correlated_candidates=np.zeros(3, np.int64),
        random_move_counts=np.full(3, 30),
    )
    assert compute_total_variation(weak_problem, sampler, 5000) > 0.07


def test_composed_step_matches_enumeration(weak_problem):
    sampler, rng = create_sampler(weak_problem, ALL_EDGES, 0), np.random.default_rng(0)
    state, sampler.sweeps_per_step = sampler.start(rng), 8
    for _ in range(500):
        sampler.step(rng, state)
        assert np.array_equal(state.weights.coef[:, :-1] != 0, state.graph.adjacency)
    expected = np.tensordot(weak_problem[2], weak_problem[1], 1)[:, :3]
    np.testing.assert_allclose(state.edge_counts[:, :3] / 500, expected, atol=0.07)


def compute_block_bias():
    """Return the largest error of a mean, in sds, if the approximation is off centre and wide."""
    scores = build_block_scores(simulate_proxies(300)[2].to_numpy())
    structure = build_structure((0, 0, 0), [0b111])
    centered = scores.get_posterior(structure, *scores.list_blocks(structure))
    sd, means = np.linalg.norm(centered.root, axis=1), []
    shifted = centered.fit._replace(
        theta=centered.fit.theta + 0.9 * centered.root @ centered.root[0] / sd[0]
    )
    for posterior in (centered, centered._replace(fit=shifted, root=1.1 * centered.root)):
        rng, draw, total = np.random.default_rng(0), None, 0
        for _ in range(500):
            draw = posterior.update_draw(rng, draw, 1)
            total += posterior.root @ draw.z / 500
        means.append(posterior.fit.theta + total)
    return np.abs((means[1] - means[0]) / sd).max()


def test_block_parameters_do_not_depend_on_their_approximation():
    assert compute_block_bias() < 0.3


def test_uncorrected_laplace_draws_depend_on_their_approximation(monkeypatch):
    original = BlockPosterior.update_draw
    monkeypatch.setattr(
        BlockPosterior, "update_draw", lambda self, rng, *_: original(self, rng, None, 0)
    )
    assert compute_block_bias() > 0.6


def test_jump_to_a_much_better_structure_is_added():
    rng = np.random.default_rng(0)
    scores = build_block_scores(rng.laplace(size=(2000, 3)) + 2 * rng.laplace(size=(2000, 1)))
    stuck, better = build_structure((0, 0, 0)), build_structure((0, 0, 0), [0b111])
    assert scores.compute_gain(stuck, better) > 100 * MAX_SCORE_DEFICIT
    jumps = pack_jumps(add_jumps({}, scores, [(stuck, better)]), 3)
    [(uphill, downhill)] = jumps.probability
    assert jumps.entries.tolist() == [[-1, 0, 1]]
    assert jumps.latents.all()
    assert uphill > 0.5 > downhill > 0
    assert not add_jumps({}, scores, [(better, stuck)])


def generate_structures(n=6):
    parents = st.tuples(*(st.integers(0, 2**j - 1) for j in range(n)))
    children = st.integers(3, 2**n - 1).filter(lambda bitset: bitset.bit_count() > 1)
    return st.builds(build_structure, parents, st.frozensets(children, max_size=3), st.just(6))


@given(generate_structures(), generate_structures())
def test_components_compose_to_the_difference(first, second):
    structure = first
    for component in split_difference(first, second, 6):
        copied = copy_component(structure, second, 6, component)
        assert list(split_difference(structure, copied, 6)) == [component]
        structure = copied
    assert get_key(structure) == get_key(second)


@pytest.fixture(scope="module")
def six_variables():
    return build_block_scores(np.random.default_rng(0).laplace(size=(50, 6)), n_hidden=6)


@given(generate_structures(), st.permutations(range(6, 12)))
def test_blocks_partition_the_structure_in_any_order_of_the_slots(six_variables, structure, order):
    blocks, shuffled = (
        six_variables.list_blocks(each, np.arange(6))
        for each in (structure, structure.take([*range(6), *order], axis=1))
    )
    assert sorted(j for index in blocks for j in index.members) == list(range(6))
    assert sum(structure[np.ix_(index.members, index.slots)].sum() for index in blocks) == (
        structure[:, 6:].sum()
    )
    assert [index.key for index in blocks] == [index.key for index in shuffled]


def run_gibbs_geweke(latent_family, add_bug=lambda gibbs_state: None):
    """Geweke's test on 0 -> 1 -> 2 with two causes, an experiment and two missing cells."""
    values, is_set = np.random.default_rng(0).normal(size=(9, 3)), np.zeros((9, 3), bool)
    values[0, 1] = values[3, 0] = np.nan
    is_set[7:, 1] = True
    model = build_latent_model(values, 2, latent_family, latent_family, is_set)
    adjacency = build_structure((0, 0b001, 0b010), (0b011, 0b111), 2)
    graph, links = (
        create_graph(model.completed_data.edge_prior, adjacency),
        np.column_stack([adjacency, [True] * 3]),
    )
    prior = RegressionPrior(4.0, 3.0, 5.0, 1.5)

    def draw_prior(rng):
        state = GibbsState(model, model.data.design, prior)
        coef, sd, shape = state.weights
        sd[:] = rng.gamma(prior.noise_shape, 1 / prior.noise_rate, 3) ** -0.5
        slab = 1 / rng.gamma(prior.slab_shape, 1 / prior.slab_rate, coef.shape)
        coef[:] = links * sd[:, None] * np.sqrt(slab) * rng.standard_normal(slab.shape)
        shape[:] = [draw_shape(rng, state.mixtures) for _ in shape]
        for slot, column in enumerate(model.slots):
            state.latent_mixture_indices[slot] = draw_shape(rng, state.latent_mixtures)
            state.design.columns[column] = draw_values(
                rng, state.latent_mixtures, state.latent_mixture_indices[slot], 9
            )
        return state

    def draw_data(rng, state):
        (coef, sd, shape), columns = state.weights, state.design.columns
        for j in range(3):
            drawn = coef[j] @ columns + sd[j] * draw_values(rng, state.mixtures, shape[j], 9)
            columns[j] = np.where(is_set[:, j], 4.0, drawn)

    def run_sweep(rng, state, _):
        add_bug(state)
        state.run_sweeps(rng, graph, 1)

    def compute_statistics(state, _):
        (coef, sd, shape), columns = state.weights, state.design.columns
        errors, z = (columns[:3] - coef @ columns) / sd[:, None], columns[model.slots]
        sizes = [errors[:, :4], z, coef[links], columns[[1, 0], [0, 3]]]
        cross_moments = np.tanh(errors[:, :4] * (coef[:, model.slots] @ z)[:, :4]).mean(axis=1)
        spreads = np.concatenate([np.log1p(size**2).ravel() for size in sizes])
        return [
            *spreads,
            *cross_moments,
            *np.log(sd),
            *(shape == 0),
            *(state.latent_mixture_indices == 0),
        ]

    return geweke(draw_prior, draw_data, run_sweep, compute_statistics, rounds=3000)


@pytest.mark.parametrize("latent_family", ["adaptive", "laplace", "gaussian"])
def test_the_gibbs_sampler_passes_geweke(latent_family):
    assert run_gibbs_geweke(latent_family) < PASS


def test_geweke_catches_a_wrong_latent_distribution():
    def add_bug(state):
        state.latent_mixtures = state.mixtures._replace(sd=1.3 * state.mixtures.sd)

    assert run_gibbs_geweke("laplace", add_bug) > PASS


def test_geweke_catches_a_latent_that_ignores_interventions():
    def add_bug(state):
        original = type(state).draw_latents

        def draw_ignoring_interventions(rng, slots, rounds):
            table, state.design = (
                state.design,
                state.design._replace(row_mask=np.ones_like(state.design.row_mask)),
            )
            original(state, rng, slots, rounds)
            state.design = table

        state.draw_latents = draw_ignoring_interventions

    assert run_gibbs_geweke("gaussian", add_bug) > PASS
