"""Dense confounders: a proof of their chain, and their recovery by the estimator."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hidden import create_hybrid, prepare_working_data
from networkx import DiGraph, is_directed_acyclic_graph
from scipy.special import logsumexp, softmax
from scipy.stats import norm

import slimbayes as sb
from slimbayes.dag.prior import build_edge_prior, temper_likelihood
from slimbayes.dag.schedule import create_schedule, create_statistics
from slimbayes.hybrid import confounded_dag, dense_model
from slimbayes.hybrid.dense_sampler import DenseSampler
from slimbayes.hybrid.dense_search import find_required_links
from slimbayes.hybrid.prior import compute_size_penalties

pytestmark = pytest.mark.filterwarnings("ignore::slimbayes.ModelWarning")

ROW_COUNT, TEMPERATURE = 40, 2.0
CHILD_SETS = [(0, 1), (0, 2), (1, 2), (0, 1, 2)]


def compute_gain(gains, child, terms):
    """An arbitrary gain, which favours one direction and one loading. Term 3 is the latent."""
    return 1.0 * (child == 1 and 0 in terms) - 0.7 * (child == 2 and 3 in terms)


@pytest.fixture(scope="module")
def chain():
    """A chain on three variables and one latent, with an experiment on the second variable."""
    rng, is_set = np.random.default_rng(0), np.zeros((ROW_COUNT, 3), bool)
    values, is_set[:12, 1] = rng.normal(size=(ROW_COUNT, 3)) + rng.normal(size=(ROW_COUNT, 1)), True
    network = prepare_working_data(values, interventions=is_set).data
    edge_prior = build_edge_prior(network.design, 0.6 * (1 - np.eye(3)))
    network.__dict__["edge_prior"] = temper_likelihood(edge_prior, 1 / TEMPERATURE)
    data = dense_model.build_dense_data(network.design, 1 / TEMPERATURE, np.zeros(1, np.int64))
    no_edges, is_child = np.zeros((3, 3), bool), np.ones((3, 1), bool)
    return dense_model.create_chain(
        network, data, no_edges, is_child, rng.normal(size=(1, ROW_COUNT))
    )


def estimate_log_evidence(chain, adjacency, children, sample_count=1500):
    """Integrate the weights analytically, and the loadings and scales by importance sampling."""
    rng, data = np.random.default_rng(0), chain.data
    log_scale = rng.normal(-0.05, 0.3, (sample_count, 3))
    fraction = rng.uniform(-1, 1, (sample_count, 3)) * np.isin(range(3), children)
    correlation = fraction[:, :, None] * fraction[:, None] * (1 - np.eye(3)) + np.eye(3)
    covariance = correlation * np.exp(log_scale[:, :, None] + log_scale[:, None])
    total = -norm.logpdf(log_scale, -0.05, 0.3).sum(axis=1)
    child, column = np.nonzero(np.column_stack([adjacency, [True] * 3]))
    quadratic, linear = 0, 0
    for gram, is_included in zip(data.gram, data.is_included, strict=True):
        own = np.where(np.outer(is_included, is_included), covariance, np.eye(3))
        precision = np.linalg.inv(own) * np.outer(is_included, is_included)
        total -= 0.5 * (
            gram[-1, -1] * np.linalg.slogdet(own)[1] + (precision * gram[:3, :3]).sum((1, 2))
        )
        quadratic += precision[:, child][:, :, child] * gram[np.ix_(column, column)]
        linear += (precision[:, child] * gram[column, :3]).sum(axis=2)
    total += 0.5 * (linear * np.linalg.solve(quadratic, linear[..., None])[..., 0]).sum(axis=1)
    total -= 0.5 * np.linalg.slogdet(quadratic)[1] + log_scale @ adjacency.sum(axis=1)
    for j, parents in enumerate(map(np.flatnonzero, adjacency)):
        pattern = chain.design.pattern[j]
        total += (
            0.5 * np.linalg.slogdet(chain.design.covariance[pattern][np.ix_(parents, parents)])[1]
        )
        degrees = chain.design.row_count[pattern] - np.arange(2, len(parents) + 2)
        total -= chain.edge_prior.typical_penalty * np.sum(np.arange(2, len(parents) + 2) / degrees)
        total += len(parents) * np.log(0.6 / 0.4)
        total += compute_gain(None, j, [*parents, *[3] * (j in children)])
    return logsumexp(total) - compute_size_penalties(3)[len(children)]


def compute_exact_marginals(chain, child_sets):
    """Return the probability of each [child, parent] edge, and lastly of each loading."""
    links, log_evidence = [], []
    for cells in itertools.product((False, True), repeat=6):
        adjacency = np.zeros((3, 3), bool)
        adjacency[~np.eye(3, dtype=bool)] = cells
        for children in child_sets if is_directed_acyclic_graph(DiGraph(adjacency)) else ():
            links.append(np.column_stack([adjacency, np.isin(range(3), children)]))
            log_evidence.append(estimate_log_evidence(chain, adjacency, children))
    assert len(links) == 25 * len(child_sets)
    return np.tensordot(softmax(log_evidence), links, 1)


@pytest.fixture(scope="module")
def exact_marginals(chain):
    return compute_exact_marginals(chain, CHILD_SETS)


def sample_marginals(chain, monkeypatch, draw_count=5000):
    monkeypatch.setattr(dense_model, "compute_family_gain", compute_gain)
    chain, rng, visits = dense_model.copy_chain(chain), np.random.default_rng(0), Counter()
    local_score = prepare_working_data(rng.normal(size=(10, 3))).local_score
    gains, schedule = (
        dense_model.create_gains(local_score, 1.0, np.arange(4)),
        create_schedule(chain.design),
    )
    schedule.toggle_period[:] = 0
    statistics = create_statistics(schedule)
    for _ in range(draw_count):
        dense_model.run_sweeps(rng, chain, gains, schedule, statistics, range(4))
        visits["links"] += np.column_stack([chain.graph.adjacency, chain.parameters.is_child])
    return visits["links"] / draw_count


def test_link_frequencies_match_numerical_integration(chain, exact_marginals, monkeypatch):
    assert ((exact_marginals > 0.1) & (exact_marginals < 0.9)).sum() >= 6
    np.testing.assert_allclose(sample_marginals(chain, monkeypatch), exact_marginals, atol=0.035)


def test_integration_catches_a_latent_that_ignores_interventions(
    chain, exact_marginals, monkeypatch
):
    wrong = chain._replace(
        data=chain.data._replace(is_included=np.ones_like(chain.data.is_included))
    )
    assert np.abs(sample_marginals(wrong, monkeypatch, 1500) - exact_marginals).max() > 0.08


def test_rotation_leaves_the_score_unchanged_and_reaches_the_reference(chain):
    rng, network = np.random.default_rng(0), prepare_working_data(np.eye(8)[:, :3] + 0.1).data
    data = dense_model.build_dense_data(network.design, 1.0, np.zeros(2, np.int64))
    links = np.zeros((3, 3), bool), np.ones((3, 2), bool)
    rotated = dense_model.create_chain(network, data, *links, rng.normal(size=(2, 8)))
    score, reference = (
        dense_model.compute_gaussian_score(rotated),
        rotated.parameters.loading @ [[0.6, 0.8], [0.8, -0.6]],
    )
    dense_model.align_rotation(rotated, reference)
    np.testing.assert_allclose(rotated.parameters.loading, reference)
    assert dense_model.compute_gaussian_score(rotated) == pytest.approx(score)


def simulate_dense_confounders(variable_count, latent_count, row_count):
    rng = np.random.default_rng(0)
    latents = rng.laplace(size=(row_count, latent_count))
    values = rng.laplace(size=(row_count, variable_count))
    values += latents @ rng.normal(0, 0.7, (latent_count, variable_count))
    values[:, 1] += 0.8 * values[:, 0]
    values[:, 3] -= 0.8 * values[:, 2]
    return values, latents


def test_four_confounders_of_the_same_variables_are_counted_and_converge(monkeypatch):
    monkeypatch.setattr("slimbayes.hybrid.dense_search._FURTHER_SEARCHES", 0)
    values, latents = simulate_dense_confounders(18, 4, 400)
    model = sb.Hybrid(random_state=0, n_jobs=1).fit(values)
    assert model.converged_
    assert model.scores_.shape[1] == 4
    assert np.argwhere(model.edge_probability_.to_numpy() > 0.5).tolist() == [[0, 1], [2, 3]]
    residual = latents - model.scores_.to_numpy() @ np.linalg.lstsq(model.scores_, latents)[0]
    assert (residual.var(axis=0) / latents.var(axis=0)).max() < 0.25


@pytest.mark.filterwarnings("ignore::slimbayes.ConvergenceWarning")
def test_dense_confounder_is_found_with_missing_cells_an_experiment_and_a_binary_column():
    (values, latents), rng = simulate_dense_confounders(12, 1, 600), np.random.default_rng(1)
    values[:150, 5], values[:, 11] = rng.normal(size=150), values[:, 11] > 0
    values[rng.random(values.shape) < 0.05] = np.nan
    arm = np.where(np.arange(600) < 150, "trial", "ward")
    model = create_hybrid(draws=20).fit(values, groups=arm, interventions={"trial": [5]})
    assert np.argwhere(model.edge_probability_.to_numpy() > 0.5).tolist() == [[0, 1], [2, 3]]
    assert abs(np.corrcoef(model.scores_["hidden1"], latents[:, 0])[0, 1]) > 0.8
    assert np.isfinite(model.sample(5, group="ward")).all(axis=None)


def test_required_link_conditions_the_posterior_on_that_link(chain, monkeypatch):
    is_required = np.array([[False], [False], [True]])
    conditioned = chain._replace(data=chain.data._replace(is_required=is_required))
    expected = compute_exact_marginals(chain, [each for each in CHILD_SETS if 2 in each])
    np.testing.assert_allclose(sample_marginals(conditioned, monkeypatch), expected, atol=0.035)


def test_only_strong_loadings_are_required():
    rng = np.random.default_rng(0)
    latents = rng.normal(size=(1, 400))
    network = prepare_working_data(rng.normal(size=(400, 3)) + latents.T * [1, -1, 0.1]).data
    data = dense_model.build_dense_data(network.design, 1.0, np.zeros(1, np.int64))
    links = np.zeros((3, 3), bool), np.ones((3, 1), bool)
    chain = dense_model.create_chain(network, data, *links, latents)
    assert find_required_links(chain).ravel().tolist() == [True, True, False]


@pytest.mark.filterwarnings("ignore::slimbayes.ConvergenceWarning")
def test_dense_latent_that_only_the_sparse_search_finds_gets_the_dense_chain(monkeypatch):
    samplers, run_chains = [], confounded_dag.run_chains

    def record_sampler(sampler, settings):
        samplers.append(type(sampler))
        return run_chains(sampler, settings)

    monkeypatch.setattr(confounded_dag, "find_dense_fit", lambda *_: None)
    monkeypatch.setattr(confounded_dag, "run_chains", record_sampler)
    rng = np.random.default_rng(0)
    latent = rng.laplace(size=(300, 1))
    model = create_hybrid(1, draws=20).fit(latent + rng.laplace(size=(300, 6)))
    assert samplers == [DenseSampler]
    assert abs(np.corrcoef(model.scores_["hidden1"], latent[:, 0])[0, 1]) > 0.85
    assert len(model.edges()) <= 1  # a graph without the latent needs 15
