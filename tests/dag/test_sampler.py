"""The chain over graphs against exact enumeration, and the fast score against the exact one."""

from collections import Counter

import numpy as np
import pytest
from enumeration import compute_exact_posterior, create_least_squares_score, enumerate_graphs
from geweke import PASS, draw_values, geweke
from scipy import special, stats

from slimbayes.dag.data_augmentation import increase_iterations, run_data_augmentation
from slimbayes.dag.graph import create_graph, toggle_edges
from slimbayes.dag.informed_proposals import propose_replacement
from slimbayes.dag.local_score import score_family
from slimbayes.dag.moves import NEVER
from slimbayes.dag.network_data import build_network_data
from slimbayes.dag.parameter_updates import Weights, impute_cells
from slimbayes.dag.sampler import GraphSampler
from slimbayes.dag.schedule import add_jumps, create_statistics
from slimbayes.dag.score_cache import create_local_score, get_family_fit
from slimbayes.dag.target import ModelOptions, build_target
from slimbayes.data.constraints import build_edge_constraints
from slimbayes.data.preprocessing import prepare_dataset
from slimbayes.likelihoods.gaussian_mixture import compute_log_likelihood
from slimbayes.likelihoods.mixture_table import load_mixture_table
from slimbayes.mcmc.driver import Settings
from slimbayes.numerics.jit import jit_kernel

ROWS = 40
# The total variation distance that sampling error stays under, by the number of variables.
MAX_DISTANCE = {3: 0.025, 4: 0.06}


def simulate_weak_data(variables):
    rng = np.random.default_rng(variables)
    mixing = np.linalg.inv(
        np.eye(variables) - np.triu(np.full((variables,) * 2, {3: 0.55, 4: 0.35}[variables]), 1)
    )
    values = rng.gumbel(size=(ROWS, variables)).clip(max=3.5) @ mixing
    return (values - values.mean(axis=0)) / values.std(axis=0)


def build_data(values):
    schema, rows, _ = prepare_dataset(values, kind="network")
    prior = build_edge_constraints(schema).probability
    return build_network_data(rows, schema.binary, schema.is_discrete, prior)


def build_sampler(values, noise="gaussian"):
    """Return the sampler of the plain posterior of the linear model."""
    schema, rows, _ = prepare_dataset(values, kind="network")
    prior, options = build_edge_constraints(schema).probability, ModelOptions(noise, False, 1.0)
    target = build_target(schema, rows, prior, options, Settings(0, n_jobs=1))
    assert not len(target.working.isolated_cells), "the reference scores every row"
    return GraphSampler(target)


def compute_graph_probabilities(values, compute_score=None):
    graphs, probabilities = compute_exact_posterior(
        values.shape, compute_score or create_least_squares_score(values)
    )
    return dict(zip(map(np.ndarray.tobytes, graphs), probabilities, strict=True))


def compute_total_variation(exact, visits):
    total = visits.total()
    assert set(visits) <= set(exact), "the chain visited a graph with a cycle"
    return sum(abs(visits[graph] / total - probability) for graph, probability in exact.items()) / 2


def count_visits(sampler, draws, change=lambda schedule: schedule):
    rng = np.random.default_rng(1)
    state = sampler.start(rng)
    sampler.schedule = change(sampler.schedule)
    state.statistics = create_statistics(sampler.schedule)
    visits = Counter()
    for _ in range(draws):
        sampler.run_sweeps(rng, state, sampler.schedule, 4)
        visits[state.graph.adjacency.tobytes()] += 1
    return visits


def enable_all_moves(schedule):
    graphs = enumerate_graphs(len(schedule.reversal_period))
    schedule = add_jumps(schedule, zip(graphs[3:12], graphs[::-1], strict=False))
    return schedule._replace(toggle_period=np.zeros_like(schedule.toggle_period))


def enable_uneven_moves(schedule):
    """Replacements, repeats, and toggles whose two directions are proposed at different rates."""
    rng, shape = np.random.default_rng(0), schedule.toggle_period.shape
    return schedule._replace(
        toggle_period=rng.choice([0, 3, NEVER], shape).astype(np.uint8),
        is_likely=rng.random(shape) < 0.5,
        repeat_counts=rng.integers(1, 3, shape[0]),
        random_move_counts=np.zeros(shape[0], np.int64),
        replacement_counts=np.arange(shape[0]),
    )


def disable_scheduled_moves(schedule):
    assert (schedule.toggle_period == NEVER).all()
    return schedule._replace(reversal_period=np.full_like(schedule.reversal_period, 255))


@pytest.mark.parametrize("variables", [3, 4])
@pytest.mark.parametrize("moves", [enable_all_moves, enable_uneven_moves, disable_scheduled_moves])
def test_graph_frequencies_match_enumeration(variables, moves):
    values = simulate_weak_data(variables)
    exact = compute_graph_probabilities(values)
    assert len(exact) == {3: 25, 4: 543}[variables]
    assert max(exact.values()) < 0.3
    visits = count_visits(build_sampler(values), 30_000, moves)
    assert compute_total_variation(exact, visits) < MAX_DISTANCE[variables]


@pytest.mark.parametrize("variables", [3, 4])
def test_graph_frequencies_match_enumeration_under_learned_noise(variables):
    values = simulate_weak_data(variables)
    sampler = build_sampler(values, "adaptive")
    local_score = create_local_score(sampler.data.design, sampler.mixtures)
    exact = compute_graph_probabilities(values, lambda *family: score_family(local_score, *family))
    visits = count_visits(sampler, 30_000, enable_all_moves)
    assert compute_total_variation(exact, visits) < MAX_DISTANCE[variables]


def test_enumeration_catches_a_wrong_prior():
    values = simulate_weak_data(3)
    sampler = build_sampler(values)
    sampler.edge_prior = sampler.edge_prior._replace(
        class_sizes=1.5 * sampler.edge_prior.class_sizes
    )
    visits = count_visits(sampler, 10_000)
    assert (
        compute_total_variation(compute_graph_probabilities(values), visits) > 2 * MAX_DISTANCE[3]
    )


def test_enumeration_catches_a_wrong_hastings_term():
    def make_swaps_irreversible(schedule):
        """The Hastings term of a swap assumes that the relation between candidates is symmetric."""
        return disable_scheduled_moves(schedule)._replace(
            candidate_starts=np.arange(4), correlated_candidates=np.array([1, 2, 0])
        )

    values = simulate_weak_data(3)
    visits = count_visits(build_sampler(values), 10_000, make_swaps_irreversible)
    assert (
        compute_total_variation(compute_graph_probabilities(values), visits) > 2 * MAX_DISTANCE[3]
    )


@jit_kernel
def draw_replacement(rng, local_score, edge_prior, graph, child, edges):
    return propose_replacement(rng, local_score, edge_prior, graph, child, edges)


def compute_replacement_error(hastings_weight):
    """Return the total variation from a uniform target, over the 8 parent sets of variable 3."""
    sampler, rng = build_sampler(simulate_weak_data(4)), np.random.default_rng(0)
    graph, edges = create_graph(sampler.edge_prior), np.zeros((2, 2), np.int64)
    arguments, visits = (sampler.target.working.local_score, sampler.edge_prior, graph), np.zeros(8)
    for _ in range(30_000):
        count, log_hastings = draw_replacement(rng, *arguments, 3, edges)
        if hastings_weight * log_hastings > -rng.standard_exponential():
            toggle_edges(graph, edges[:count])
        visits[graph.adjacency[3, :3] @ [1, 2, 4]] += 1
    return np.abs(visits / visits.sum() - 1 / 8).sum() / 2


def test_replacement_needs_its_whole_hastings_term():
    assert compute_replacement_error(1.0) < 0.05
    assert compute_replacement_error(0.5) > 0.1


def estimate_exact_evidence(rng, mixtures, design, target):
    """The log marginal likelihood under the weight sampler's priors, by importance sampling."""
    rows, size = design.shape
    center = np.linalg.lstsq(design, target)[0]
    sd = (target - design @ center).std()
    spread = np.append(np.full(size, 1.3 * sd), 2.0) / np.sqrt(rows)
    proposal = stats.multivariate_t(np.append(center, np.log(sd)), np.diag(spread**2), 6, seed=rng)
    draws = proposal.rvs(1500)
    coef, sds = draws[:, :-1], np.exp(draws[:, -1:])
    prior = (stats.t.logpdf(coef / sds, 2) - np.log(sds)).sum(axis=1) - draws[:, -1]
    base = prior - proposal.logpdf(draws) - rows * draws[:, -1]
    residuals, row_mask = ((target - coef @ design.T) / sds).astype(np.float32), np.ones(rows, "f")

    def estimate_evidence(mixture_index, count):
        fits = [
            compute_log_likelihood(mixtures, mixture_index, row, row_mask)
            for row in residuals[:count]
        ]
        return (
            special.logsumexp(base[:count] + fits)
            - np.log(count)
            + mixtures.log_prior[mixture_index]
        )

    pilot_estimates = [
        estimate_evidence(mixture_index, 60) for mixture_index in range(len(mixtures.log_prior))
    ]
    return special.logsumexp(
        [
            estimate_evidence(mixture_index, 1500)
            for mixture_index in np.argsort(pilot_estimates)[-16:]
        ]
    )


@pytest.fixture(scope="module")
def exact_log_odds():
    """Per noise distribution: the data, and the log odds of x -> y against none and y -> x."""
    rng, mixtures, cases = np.random.default_rng(0), load_mixture_table("adaptive"), []
    for draw in (rng.laplace, rng.exponential, rng.uniform):
        noise = draw(size=(2, 150))
        values = np.column_stack([noise[0], 0.4 * noise[0] + noise[1]])
        data = build_data(values)
        x, y, ones = data.design.columns.astype(float)
        marginal = [estimate_exact_evidence(rng, mixtures, ones[:, None], each) for each in (x, y)]
        conditional = [
            estimate_exact_evidence(rng, mixtures, np.c_[a, ones], b) for a, b in ((y, x), (x, y))
        ]
        cases.append(
            (
                data,
                [
                    conditional[1] - marginal[1],
                    marginal[0] + conditional[1] - marginal[1] - conditional[0],
                ],
            )
        )
    return cases


def compute_max_score_error(cases, family):
    """In units of one nat plus a tenth of the exact log odds."""
    errors = []
    for data, exact in cases:
        local_score, none = (
            create_local_score(data.design, load_mixture_table(family)),
            np.zeros(0, np.int64),
        )
        x, y = (score_family(local_score, child, none) for child in (0, 1))
        back, forth = (score_family(local_score, child, np.array([1 - child])) for child in (0, 1))
        fast = [forth - y - 0.5 * np.log(150), x + forth - y - back]
        errors += list(np.subtract(fast, exact) / (1 + 0.1 * np.abs(exact)))
    return np.abs(errors).max()


def test_fast_score_agrees_with_the_exact_one(exact_log_odds):
    assert compute_max_score_error(exact_log_odds, "adaptive") < 1.2


@pytest.mark.parametrize("wrong_family", ["gaussian", "laplace"])
def test_exact_score_catches_a_wrong_distribution(exact_log_odds, wrong_family):
    assert compute_max_score_error(exact_log_odds, wrong_family) > 4


def test_cache_round_trips_and_rejects_a_corrupt_entry():
    local_score = create_local_score(
        build_data(simulate_weak_data(4)).design, load_mixture_table("adaptive")
    )
    fits = []
    for corruption in (0, 0, 1):
        local_score.cache[:, 5] ^= corruption
        coef = np.empty(3)
        fits.append((*get_family_fit(local_score, 3, np.array([0, 2]), coef), *coef))
    assert fits[0] == fits[1] == fits[2]


def run_imputation_geweke(assumed_slope):
    """Three variables in a chain with a shortcut. Redrawing some cells must preserve the joint."""
    mixtures, rows = load_mixture_table("adaptive"), 3
    coef = np.array([[0, 0, 0, 0.3], [0.8, 0, 0, -0.2], [-0.5, 0.7, 0, 0.1]])
    weights = Weights(coef, np.array([1.2, 0.6, 0.9]), np.array([85, 1, 20]))
    assumed = weights._replace(coef=np.where(coef == 0.8, assumed_slope, coef))
    table = build_data(simulate_weak_data(3)).design._replace(
        row_mask=np.ones((1, rows), np.float32)
    )
    starts, missing_rows = np.array([0, 2, 4, 5]), np.array([0, 2, 1, 2, 2])

    def draw_data(rng, _):
        columns = np.ones((4, rows), np.float32)
        for j in range(3):
            noise = weights.sd[j] * draw_values(rng, mixtures, weights.mixture_index[j], rows)
            columns[j] = coef[j, :j] @ columns[:j] + coef[j, 3] + noise
        return columns

    def run_sweep(rng, _, columns):
        for _ in range(3):
            impute_cells(
                rng, table._replace(columns=columns), mixtures, assumed, starts, missing_rows
            )

    def compute_statistics(_, columns):
        residuals = np.tanh((columns[:3] - coef @ columns) / weights.sd[:, None])
        return [*residuals.ravel(), *residuals.ravel() ** 2, *(residuals[0] * residuals[1])]

    return geweke(lambda rng: None, draw_data, run_sweep, compute_statistics)


def test_imputation_preserves_the_joint_distribution():
    assert run_imputation_geweke(0.8) < PASS


def test_geweke_catches_a_wrong_imputation():
    assert run_imputation_geweke(0.55) > PASS


def test_uneven_data_augmentation_gives_the_posterior_of_the_complete_rows():
    """If only the child lacks cells, its incomplete rows hold no information."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(400, 3)) @ np.array([[1, 2, 0], [0, 1, 0], [0, 0, 1]])
    values[100:, 1] = values[::2, 2] = np.nan
    sampler = build_sampler(values)
    state, slopes = sampler.start(rng), []
    graph = create_graph(sampler.edge_prior, np.arange(9).reshape(3, 3) == 3)
    arguments = sampler.data, state.local_score, graph, state.weights, state.proposals
    for _ in range(500):
        run_data_augmentation(rng, *arguments, np.array([2, 9, 3]))
        slopes.append(state.weights.coef[1, 0])
    expected = stats.linregress(*state.local_score.design.columns[:2, :100].astype(float))
    assert np.mean(slopes) == pytest.approx(expected.slope, abs=0.3 * expected.stderr)
    assert np.std(slopes) == pytest.approx(expected.stderr, rel=0.15)


def test_only_slow_families_get_more_iterations_and_their_total_is_bounded():
    values = simulate_weak_data(4)
    values[:8] = np.where(np.eye(4), np.nan, 1).repeat(2, axis=0) * values[:8]
    data, counts = build_data(values), np.ones(4, np.int64)
    assert increase_iterations(data, counts, np.array([0.1, 0.5, 3, 0])).tolist() == [1, 1, 5, 1]
    assert increase_iterations(data, counts, np.full(4, np.inf)).tolist() == [1, 1, 1, 1]
