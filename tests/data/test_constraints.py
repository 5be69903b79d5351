"""Prior constraints in all its forms."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slimbayes import DataWarning
from slimbayes.data.constraints import build_edge_constraints
from slimbayes.data.edge_lists import parse_edge_list
from slimbayes.data.preprocessing import prepare_dataset

NAMES = ["raf", "mek", "erk", "akt"]
CHAIN = [("erk", "mek"), ("mek", "raf")]


@pytest.fixture(scope="module")
def schema():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 4)), columns=NAMES)
    with pytest.warns(DataWarning):
        return prepare_dataset(table.assign(flat=1), kind="network")[0]


def build_matrix(schema, **options):
    return pd.DataFrame(build_edge_constraints(schema, **options).probability, NAMES, NAMES)


def test_no_constraints(schema):
    constraints = build_edge_constraints(schema)
    np.testing.assert_array_equal(constraints.probability, np.where(np.eye(4), 0, np.nan))
    assert constraints.order is None


@pytest.mark.parametrize(
    "edges",
    [
        CHAIN,
        set(CHAIN),
        np.array(CHAIN),
        pd.DataFrame(CHAIN, columns=["Source", "Target"]).assign(note="x").iloc[:, ::-1],
        nx.DiGraph(CHAIN),
        nx.to_pandas_adjacency(nx.DiGraph(CHAIN)).iloc[::-1],
    ],
)
def test_forms_of_edges(schema, edges):
    probability = build_matrix(schema, required=edges)
    assert set(probability.stack().loc[lambda p: p == 1].index) == set(CHAIN)
    assert probability.loc["raf", "mek"] == 0


@pytest.mark.parametrize(
    "tiers",
    [
        [["akt"], ["raf", "mek", "flat"]],
        ["akt", ("raf", "mek")],
        {"raf": 10, "mek": 10, "akt": 9},
        pd.DataFrame({"name": ["raf", "mek", "akt"], "tier": ["10", "10", "9"]}),
    ],
)
def test_tiers_forbid_only_backward_edges(schema, tiers):
    assert build_matrix(schema, tiers=tiers).equals(
        build_matrix(schema, forbidden=[("raf", "akt"), ("mek", "akt")])
    )


def test_edge_prior_is_overridden_by_hard_constraints(schema):
    probability = build_matrix(
        schema, edge_prior=0.2, required=CHAIN[:1], forbidden=[("akt", "raf")]
    )
    assert probability.loc[["erk", "akt"], ["mek", "raf"]].to_numpy().tolist() == [
        [1, 0.2],
        [0.2, 0],
    ]
    probability = build_matrix(schema, edge_prior={("raf", "akt"): 0.9})
    assert probability.loc["raf", "akt"] == 0.9
    assert np.isnan(probability.loc["akt", "raf"])


@given(order=st.permutations(range(4)), kept=st.lists(st.booleans(), min_size=6, max_size=6))
def test_structure_is_exact_and_its_order_is_topological(schema, order, kept):
    graph = np.zeros((4, 4))
    graph[np.triu_indices(4, 1)] = kept
    graph = graph[np.ix_(order, order)]
    edges = [(NAMES[source], NAMES[target]) for source, target in np.argwhere(graph)]
    constraints = build_edge_constraints(schema, structure=edges)
    np.testing.assert_array_equal(constraints.probability, graph)
    assert not np.tril(graph[np.ix_(constraints.order, constraints.order)]).any()


@given(order=st.permutations(range(4)))
def test_order_allows_only_forward_edges(schema, order):
    constraints = build_edge_constraints(schema, order=[NAMES[index] for index in order])
    assert constraints.order.tolist() == order
    open_edges = np.isnan(constraints.probability)[np.ix_(order, order)]
    np.testing.assert_array_equal(open_edges, np.triu(np.ones((4, 4)), 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"required": [*CHAIN, ("raf", "erk")]}, "cycle: .*'erk' -> 'mek'"),
        ({"structure": [("raf", "raf")]}, "cycle: 'raf' -> 'raf'"),
        ({"forbidden": [("raf", "MEK")]}, "'MEK' .given in forbidden.*Did you mean 'mek'"),
        ({"required": CHAIN, "forbidden": CHAIN[1:]}, "'mek' -> 'raf'.*`required`.*`forbidden`"),
        ({"required": CHAIN, "tiers": [["raf"], ["mek"]]}, "'mek' -> 'raf'.*`tiers`"),
        ({"structure": CHAIN, "order": NAMES}, "`structure`.*`order`"),
        ({"required": [("flat", "raf")]}, "'flat' is not in the model"),
        ({"required": ("raf", "mek")}, r"list of \(source, target\)"),
        ({"required": nx.Graph(CHAIN)}, "directed"),
        ({"tiers": [["raf"], ["raf"]]}, "'raf' in more than one tier"),
        ({"order": NAMES[:3]}, "lacks 'akt'"),
        ({"order": [*NAMES, "raf"]}, "'raf' more than once"),
        ({"edge_prior": 1.5}, "above 0 and below 1"),
        ({"edge_prior": [("raf", "mek", 20)]}, "'raf' -> 'mek' a probability that is not"),
        ({"edge_prior": [("raf", "mek", 0.1), ("raf", "mek", 0.2)]}, "two different"),
    ],
)
def test_errors_name_the_cause(schema, options, message):
    with pytest.raises(ValueError, match=message):
        build_edge_constraints(schema, **options)


@pytest.mark.parametrize("option", ["required", "forbidden", "structure", "edge_prior"])
@pytest.mark.parametrize("cell", [-1, 2])
def test_signed_or_coded_matrix_is_refused(schema, option, cell):
    matrix = pd.DataFrame(0, NAMES, NAMES)
    matrix.loc["raf", "mek"] = cell
    with pytest.raises(ValueError, match=rf"{option} .*(only 0 and 1|from 0 to 1)"):
        build_edge_constraints(schema, **{option: matrix})


@pytest.mark.parametrize("as_graph", [False, True])
def test_unknown_direction_is_not_a_constraint(schema, as_graph):
    edges = pd.DataFrame(CHAIN, columns=["source", "target"]).assign(direction_known=[True, False])
    if as_graph:
        edges = nx.from_pandas_edgelist(edges, edge_attr=True, create_using=nx.DiGraph)
        edges.add_nodes_from([("batch", {"group": True}), ("hidden1", {"hidden": True})])
        edges.add_edges_from([("batch", "akt"), ("hidden1", "akt")])
    for option in ("required", "structure"):
        with pytest.raises(
            ValueError, match=rf"{option} has 1 edge.*'mek' -> 'raf' in row 1.*Orient"
        ):
            build_edge_constraints(schema, **{option: edges})
    expected = [*CHAIN, ("raf", "mek")]
    assert build_matrix(schema, forbidden=edges).equals(build_matrix(schema, forbidden=expected))
    assert list(parse_edge_list(edges, "reference").itertuples(index=False)) == expected
