import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score

import slimbayes as sb

CHAIN = [("a", "b"), ("b", "c"), ("c", "d")]
NAMES = list("abcde")


@pytest.fixture(scope="module")
def fit():
    """Finds the chain, and leaves e alone."""
    weights = nx.to_pandas_adjacency(nx.DiGraph(CHAIN)).reindex(index=NAMES, columns=NAMES)
    table = sb.simulate.from_weights(weights.fillna(0), 1000, noise="uniform", random_state=0).data
    with pytest.warns(sb.DataWarning, match="still"):
        return sb.DAG(n_jobs=1, random_state=0).fit(table.assign(still=1.0))


def get_outcomes(agreement):
    return {(row.source, row.target): row.outcome for row in agreement.edges.itertuples()}


def test_each_outcome(fit):
    agreement = fit.against([("a", "b"), ("c", "b"), ("e", "a")])
    assert get_outcomes(agreement) == {
        ("a", "b"): "right",
        ("b", "c"): "reversed",
        ("c", "d"): "false",
        ("e", "a"): "missed",
    }
    assert agreement.wrong == 3
    assert "1 right, 1 reversed, 1 false, 1 missed" in str(agreement)


def test_every_form_of_the_truth_agrees_fully(fit):
    graph = nx.DiGraph(CHAIN)
    for form in (CHAIN, graph, nx.to_pandas_edgelist(graph), nx.to_pandas_adjacency(graph)):
        agreement = fit.against(form)
        assert agreement.counts == {"right": 3, "reversed": 0, "false": 0, "missed": 0}
        assert agreement.average_precision == pytest.approx(1)


def test_a_link_both_ways_is_right_either_way_and_missed_once(fit):
    agreement = fit.against(
        [*CHAIN, ("b", "a"), ("d", "e"), ("e", "d"), ("a", "a"), ("a", "still")]
    )
    assert agreement.counts == {"right": 3, "reversed": 0, "false": 0, "missed": 1}


@given(st.sets(st.permutations(NAMES).map(lambda names: tuple(names[:2])), min_size=1))
def test_every_linked_pair_is_judged_once_and_the_curve_is_the_usual_one(fit, reference):
    agreement = fit.against(sorted(reference))
    pairs = [frozenset(edge) for edge in get_outcomes(agreement)]
    assert len(pairs) == len(agreement.edges) == len(set(pairs))
    assert set(pairs) == {frozenset(edge) for edge in [*reference, *CHAIN]}
    directions = [(a, b) for a in NAMES for b in NAMES if a != b]
    expected = average_precision_score(
        [direction in reference for direction in directions],
        [fit.edge_probability_.at[direction] for direction in directions],
    )
    assert agreement.average_precision == pytest.approx(expected)
    assert np.all(np.diff(agreement.curve.recall) >= 0)


def test_a_misspelt_or_empty_reference_is_refused(fit):
    with pytest.raises(ValueError, match="'bb'"):
        fit.against([("a", "bb")])
    with pytest.raises(ValueError, match="no edge"):
        fit.against(pd.DataFrame(columns=["source", "target"]))
