"""`DAG.fit`, with its pilot search and warm-up, against the exact sum over all graphs."""

import numpy as np
import pandas as pd
import pytest
from dag_fits import discretize, fit_dag
from enumeration import compute_exact_posterior, create_least_squares_score
from geweke import PASS

from slimbayes.dag import estimator, sampler
from slimbayes.dag.local_score import score_family
from slimbayes.dag.score_cache import create_local_score

CHAINS, DRAWS, BATCH_COUNT = 2, 1000, 40
# Less probable graphs are pooled, since a normal approximation needs enough expected visits.
MIN_GRAPH_PROBABILITY = 0.02


def simulate_linear(variable_count):
    rng = np.random.default_rng(variable_count)
    weights = np.triu(np.full((variable_count,) * 2, 1.5 / variable_count), 1)
    noise = rng.gumbel(size=(50, variable_count)).clip(max=3)
    return noise @ np.linalg.inv(np.eye(variable_count) - weights)


def simulate_nonlinear(variable_count):
    noise = np.random.default_rng(variable_count).normal(size=(4, 300))
    b = 1.5 * np.tanh(noise[0]) + 0.7 * noise[1]
    c = 0.6 * noise[0] ** 2 + 0.8 * b + noise[2]
    d = np.sin(1.5 * b) + 0.3 * c + 0.7 * noise[3]
    return np.column_stack([noise[0], b, c, d])[:, :variable_count]


def simulate_mixed(*column_types):
    rng = np.random.default_rng(len(column_types))
    table = pd.DataFrame({"continuous": rng.normal(size=90)})
    predictor = 0.5 * table.continuous.to_numpy()
    for column_type in column_types:
        table[column_type] = discretize(rng, predictor, column_type)
        codes = pd.factorize(table[column_type], sort=True)[0]
        predictor = 0.5 * predictor + 0.5 * (codes - codes.mean()) / codes.std()
    return table


CASES = {
    "gaussian 3": (simulate_linear(3), {"noise": "gaussian", "mechanism": "linear"}),
    "gaussian 4": (simulate_linear(4), {"noise": "gaussian", "mechanism": "linear"}),
    "linear 3": (simulate_linear(3), {}),
    "linear 4": (simulate_linear(4), {}),
    "nonlinear 3": (simulate_nonlinear(3), {"temperature": 25}),
    "nonlinear 4": (simulate_nonlinear(4), {"temperature": 25}),
    "automatic temperature": (simulate_nonlinear(4), {}),
    "mixed 3": (simulate_mixed("binary", "censored"), {}),
    "mixed 4": (simulate_mixed("categorical", "ordinal", "count"), {}),
    "order": (simulate_linear(4), {"order": [2, 0, 3, 1]}),
    "nonlinear order": (simulate_nonlinear(4), {"order": [2, 0, 3, 1], "temperature": 25}),
}


def fit_and_enumerate(monkeypatch, case):
    """Return the fit, every admissible graph, and their exact probabilities."""
    (table, options), targets, build_target = CASES[case], [], estimator.build_target

    def record_target(*arguments):
        targets.append(build_target(*arguments))
        return targets[-1]

    monkeypatch.setattr(estimator, "build_target", record_target)
    model = fit_dag(table, chains=CHAINS, draws=DRAWS, **options)
    working, is_allowed = targets[0].working, None
    assert not len(working.isolated_cells), "the reference counts every row"
    assert working.forms.is_flexible.all() or "nonlinear" not in case
    empty_cache = create_local_score(
        working.local_score.design, working.local_score.mixtures, working.forms
    )

    def compute_score(child, parents):
        return score_family(empty_cache, child, parents)

    if "gaussian" in case:
        compute_score = create_least_squares_score(table)
    if "order" in options:
        rank = np.argsort(options["order"])
        is_allowed = rank[:, None] > rank
    return model, *compute_exact_posterior(
        table.shape, compute_score, model.temperature_, is_allowed
    )


def compute_max_z(model, graphs, probabilities):
    """Return the largest error of an edge's or a graph's probability, in standard errors."""
    posterior, drawn = model.posterior_, np.zeros((CHAINS * DRAWS, *graphs.shape[1:]), bool)
    for draw, adjacency in enumerate(drawn):
        source, target, _ = posterior.get_edges(draw)
        adjacency[target, source] = True
    is_visit = (drawn[:, None] == graphs).all(axis=(2, 3))
    assert is_visit.any(axis=1).all(), "a draw has a cycle or a forbidden edge"
    is_frequent = probabilities >= MIN_GRAPH_PROBABILITY
    events = np.vstack([graphs.reshape(len(graphs), -1).T, np.eye(len(graphs))[is_frequent]])
    events = np.vstack([events, ~is_frequent])
    indicators, exact = is_visit @ events.T, (events @ probabilities).clip(0, 1)
    batch_means = indicators.reshape(BATCH_COUNT, -1, len(events)).mean(axis=1)
    independent_variance = (exact * (1 - exact) + 1 / len(drawn)) / len(drawn)
    error = np.sqrt(np.maximum(batch_means.var(axis=0, ddof=1) / BATCH_COUNT, independent_variance))
    # The reported probabilities also count the sweeps between draws, so their error is no larger.
    reported, edges = model.edge_probability_.to_numpy().T.ravel(), slice(graphs[0].size)
    z = (indicators.mean(axis=0) - exact) / error, (reported - exact[edges]) / error[edges]
    return np.abs(np.concatenate(z)).max()


@pytest.mark.parametrize("case", CASES)
def test_fit_matches_enumeration(monkeypatch, case):
    model, graphs, probabilities = fit_and_enumerate(monkeypatch, case)
    assert probabilities.max() < 0.8
    assert model.temperature_ > 1 or "temperature" not in case
    assert compute_max_z(model, graphs, probabilities) < PASS


def force_block_moves(monkeypatch, plant_bug=lambda catalog: catalog):
    """Start block moves in the warm-up, and make them dominate each sweep."""
    update_blocks = sampler.update_blocks
    monkeypatch.setattr(sampler, "has_many_disputed_edges", lambda _: True)
    monkeypatch.setattr(
        sampler, "update_blocks", lambda *state: update_blocks(*state[:4], plant_bug(state[4]), 6)
    )


@pytest.mark.parametrize("case", ["gaussian 4", "nonlinear 4", "mixed 4", "order"])
def test_fit_with_block_moves_matches_enumeration(monkeypatch, case):
    force_block_moves(monkeypatch)
    assert compute_max_z(*fit_and_enumerate(monkeypatch, case)) < PASS


def test_block_moves_are_exact_under_stale_scores(monkeypatch):
    force_block_moves(
        monkeypatch, lambda catalog: catalog._replace(score=catalog.score + np.sin(catalog.score))
    )
    assert compute_max_z(*fit_and_enumerate(monkeypatch, "gaussian 4")) < PASS


def test_enumeration_catches_a_family_that_the_catalog_lists_repeatedly(monkeypatch):
    def repeat_empty_families(catalog):
        repeats = 1 + 2 * (np.diff(catalog.parent_starts) == 0)
        return catalog._replace(
            starts=np.append(0, repeats.cumsum())[catalog.starts],
            parent_starts=np.repeat(catalog.parent_starts, [*repeats, 1]),
            score=np.repeat(catalog.score, repeats),
        )

    force_block_moves(monkeypatch, repeat_empty_families)
    assert compute_max_z(*fit_and_enumerate(monkeypatch, "mixed 4")) > PASS


def omit_temperature_from_penalty(edge_prior):
    change = 0.5 * np.log(edge_prior.inverse_temperature)
    return edge_prior._replace(fixed_penalty=edge_prior.fixed_penalty - change)


def misstate_temperature(edge_prior):
    return edge_prior._replace(inverse_temperature=1.3 * edge_prior.inverse_temperature)


def triple_in_degree_penalty(edge_prior):
    return edge_prior._replace(typical_penalty=3 * edge_prior.typical_penalty)


def count_forbidden_pairs(edge_prior):
    return edge_prior._replace(class_sizes=2 * edge_prior.class_sizes)


@pytest.mark.parametrize(
    ("case", "plant_bug"),
    [
        ("gaussian 4", triple_in_degree_penalty),
        ("nonlinear 3", omit_temperature_from_penalty),
        ("mixed 3", misstate_temperature),
        ("order", count_forbidden_pairs),
    ],
)
def test_enumeration_catches_a_planted_bug(monkeypatch, case, plant_bug):
    update_nodes = sampler.update_nodes

    def update_with_bug(rng, local_score, edge_prior, *arguments):
        update_nodes(rng, local_score, plant_bug(edge_prior), *arguments)

    monkeypatch.setattr(sampler, "update_nodes", update_with_bug)
    assert compute_max_z(*fit_and_enumerate(monkeypatch, case)) > PASS
