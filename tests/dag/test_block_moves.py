"""Block moves on graphs larger than a block, and the stop of chains in distant modes."""

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import slimbayes as sb
from slimbayes.dag import multimodality, sampler
from slimbayes.dag.block_moves import update_blocks
from slimbayes.dag.family_catalog import BlockSchedule, create_snapshot
from slimbayes.dag.graph import create_graph
from slimbayes.dag.search import rescore_graph
from slimbayes.dag.target import ModelOptions, fit_linear_pilot
from slimbayes.data.constraints import build_edge_constraints
from slimbayes.data.preprocessing import prepare_dataset
from slimbayes.mcmc.driver import Settings

VARIABLE_COUNT = 14


@pytest.fixture(scope="module")
def working():
    values = np.random.default_rng(0).normal(size=(200, VARIABLE_COUNT))
    schema, rows, _ = prepare_dataset(values, kind="network")
    prior, options = (
        build_edge_constraints(schema).probability,
        ModelOptions("gaussian", False, 1.0),
    )
    return fit_linear_pilot(schema, rows, prior, options, Settings(0, n_jobs=1))[0]


def draw_graph(rng, working):
    rank = rng.permutation(VARIABLE_COUNT)
    adjacency = (rank[:, None] > rank) & (rng.random((VARIABLE_COUNT,) * 2) < 0.3)
    graph = create_graph(working.data.edge_prior, adjacency)
    rescore_graph(working.local_score, graph)
    return graph


@given(st.integers(0, 2**32))
def test_block_moves_combine_listed_families_into_acyclic_scored_graphs(working, seed):
    rng, blocks = np.random.default_rng(seed), BlockSchedule(working.data.design, True)
    graphs = [draw_graph(rng, working) for _ in range(8)]
    listed = np.array([graph.adjacency for graph in graphs])
    blocks.add_snapshots(map(create_snapshot, graphs))
    blocks.update_catalog(listed.astype(float))
    graph = graphs[0]
    update_blocks(rng, working.local_score, working.data.edge_prior, graph, blocks.catalog, 60)

    assert not (graph.adjacency == listed).all(axis=(1, 2)).any()
    assert (graph.adjacency == listed).all(axis=2).any(axis=0).all()
    assert nx.is_directed_acyclic_graph(nx.DiGraph(graph.adjacency))
    scores = graph.score.copy()
    rescore_graph(working.local_score, graph)
    assert scores == pytest.approx(graph.score)


@pytest.mark.parametrize(("shared_count", "disputed_count", "expected"), [
    (20, 7, 0), (20, 8, 8), (200, 15, 0), (200, 25, 25),
])  # fmt: skip
def test_modes_are_distant_if_many_edges_are_disputed(shared_count, disputed_count, expected):
    frequencies = np.zeros((4, 400))
    frequencies[:, :shared_count] = frequencies[0, -disputed_count:] = 1
    assert multimodality.find_distant_modes(frequencies.reshape(4, 20, 20)).sum() == expected


def test_chains_in_distant_modes_stop_early_and_name_the_variables(monkeypatch):
    """Without any move, each chain keeps the order that its search gave to a complete graph."""
    monkeypatch.setattr(sampler, "update_blocks", lambda *_: None)
    monkeypatch.setattr(sampler, "update_nodes", count_edges)
    values = np.random.default_rng(0).normal(size=(2000, 7))
    with pytest.warns(sb.ConvergenceWarning, match=r"different modes for \d+ edges, into \d"):
        model = sb.DAG(noise="gaussian", mechanism="linear", random_state=0, n_jobs=1).fit(
            values[:, 1:] + values[:, :1]
        )
    assert model.diagnostics_.draws == sampler.GraphSampler.min_steps


def count_edges(rng, local_score, edge_prior, graph, schedule, statistics, counts, start, stop):
    counts += graph.adjacency * (stop // len(counts) - start // len(counts))
