from itertools import combinations

import networkx as nx
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from slimbayes.plotting.graph_layout import compute_layout
from slimbayes.plotting.layers import assign_layers


@st.composite
def generate_graphs(draw, acyclic=False):
    size = draw(st.integers(2, 14))
    pairs = draw(st.lists(st.sampled_from(list(combinations(range(size), 2))), unique=True))
    edges = [pair[::-1] if not acyclic and draw(st.booleans()) else pair for pair in pairs]
    widths = draw(st.lists(st.integers(30, 160), min_size=size, max_size=size))
    return np.array([(width, 19.0) for width in widths]), edges


def sample_route(route):
    t = np.linspace(0, 1, 30)[:, None]
    segments = zip(route[:-1:3], route[1::3], route[2::3], route[3::3], strict=True)
    return np.concatenate([
        (1 - t) ** 3 * a + 3 * t * (1 - t) ** 2 * b + 3 * t**2 * (1 - t) * c + t**3 * d
        for a, b, c, d in segments
    ])  # fmt: skip


def compute_penetration(points, layout):
    """Return (points, nodes): positive where the point is inside the node."""
    return (layout.sizes / 2 - abs(points[:, None] - layout.centers)).min(axis=2)


@given(generate_graphs())
def test_nodes_are_disjoint_and_within_the_extent(graph):
    layout = compute_layout(*graph)
    assert (layout.sizes >= graph[0]).all()
    low, high = layout.centers - layout.sizes / 2, layout.centers + layout.sizes / 2
    assert (low >= 0).all()
    assert (high <= layout.extent).all()
    for a, b in combinations(range(len(low)), 2):
        assert (high[a] < low[b]).any() or (high[b] < low[a]).any()


@given(generate_graphs())
def test_routes_connect_their_endpoints_and_intersect_no_node(graph):
    layout = compute_layout(*graph)
    for (source, target), route in zip(graph[1], layout.routes, strict=True):
        inside = compute_penetration(sample_route(route), layout)
        np.testing.assert_allclose([inside[0, source], inside[-1, target]], 0, atol=1e-6)
        assert inside.max() < 1e-6


@given(generate_graphs(acyclic=True))
def test_sources_precede_targets(graph):
    sizes, edges = graph
    centers = compute_layout(sizes, edges).centers
    steps = np.array([centers[target] - centers[source] for source, target in edges]).reshape(-1, 2)
    assert (steps > 0).all(axis=0).any()


def test_last_edge_of_a_cycle_is_reversed():
    assert assign_layers(3, [(1, 2), (2, 0), (0, 1)]).tolist() == [2, 0, 1]


def test_permuted_tree_has_no_crossing():
    shuffled = np.random.default_rng(0).permutation(15).tolist()
    edges = [(shuffled[a], shuffled[b]) for a, b in nx.balanced_tree(2, 3).edges]
    ends = compute_layout(np.tile([30.0, 19.0], (15, 1)), edges).centers[edges]
    down = int(len(np.unique(ends[..., 1])) == 4)
    for a, b in combinations(ends, 2):
        if a[0, down] == b[0, down]:
            assert np.prod(a[:, 1 - down] - b[:, 1 - down]) >= 0
