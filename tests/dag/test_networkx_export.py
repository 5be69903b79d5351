"""The exported graph holds every confounder, and marks the edges of unknown direction."""

import handmade
import networkx as nx
import numpy as np
import pandas as pd
import pytest

import slimbayes as sb


def simulate_batches():
    rng = np.random.default_rng(1)
    batch = rng.choice(["early", "late"], 500)
    dose, pain, height = rng.laplace(size=(3, 500))
    dose += 3 * (batch == "late")
    pain += 5 * (batch == "late") - 0.7 * dose
    return pd.DataFrame({"dose": dose, "pain": pain, "height": height, "batch": batch})


def export_graph(table, **per_row):
    return sb.DAG(random_state=0, n_jobs=1).fit(table, **per_row).to_networkx()


def test_group_column_is_a_parent_of_the_variables_that_it_shifts():
    graph = export_graph(simulate_batches(), groups="batch")
    assert set(graph.edges) == {("dose", "pain"), ("batch", "dose"), ("batch", "pain")}
    assert [node for node, is_group in graph.nodes(data="group") if is_group] == ["batch"]
    assert graph.nodes["dose"]["group"] is False


@pytest.mark.parametrize(("variable", "expected"), [("height", "group"), ("group", "group1")])
def test_groups_given_as_values_get_a_unique_node_name(variable, expected):
    table = simulate_batches().rename(columns={"height": variable})
    graph = export_graph(table.drop(columns="batch"), groups=table["batch"].to_numpy())
    assert graph.nodes[expected]["group"]
    assert set(graph.successors(expected)) == {"dose", "pain"}


def test_group_is_a_parent_of_the_targets_of_its_experiment():
    graph = export_graph(simulate_batches(), groups="batch", interventions={"late": ["height"]})
    assert graph.edges["batch", "height"]["probability"] == 1


def test_no_adjustment_set_identifies_an_undecided_edge():
    edges = {(0, 1): (1, 0.5), (1, 2): (1, 0.5)}
    posterior = handmade.network(["a", "b", "undecided1"], edges, undecided=[(0, 1)])
    model = sb.DAG()._set_posterior(posterior)
    graph = model.to_networkx()
    assert not graph.edges["a", "b"]["direction_known"]
    assert graph.nodes["undecided2"] == {"hidden": True, "group": False, "undecided": True}
    graph.remove_edges_from([("a", "b"), ("b", "undecided1")])
    assert not nx.is_d_separator(graph, "a", "b", {"undecided1"})
    assert nx.is_d_separator(graph, "b", "undecided1", set())
    assert len(model.to_networkx(mark_undecided=False)) == 3
