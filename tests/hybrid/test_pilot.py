"""The graph without latents, which every latent has to beat."""

import numpy as np

import slimbayes as sb
from slimbayes.dag.graph import list_edges, toggle_edges
from slimbayes.dag.target import fit_linear_pilot
from slimbayes.dag.working_data import ModelOptions
from slimbayes.data.constraints import build_edge_constraints
from slimbayes.data.preprocessing import prepare_dataset
from slimbayes.hybrid import pilot
from slimbayes.mcmc.driver import Settings


def test_edge_that_the_search_omitted_is_restored(monkeypatch):
    schema, rows, _ = prepare_dataset(sb.simulate.dag(6, 800, random_state=0).data, kind="network")
    prior, options = (
        build_edge_constraints(schema).probability,
        ModelOptions("adaptive", True, None),
    )
    arguments = schema, rows, prior, options, Settings(0, n_jobs=1)
    working, mode = fit_linear_pilot(*arguments)
    expected = mode.graph.adjacency.copy()
    np.testing.assert_array_equal(pilot.LatentPilot(*arguments).mode.graph.adjacency, expected)

    toggle_edges(mode.graph, list_edges(expected)[:1])
    monkeypatch.setattr(pilot, "fit_linear_pilot", lambda *_: (working, mode))
    assert pilot.LatentPilot(*arguments).mode.graph.adjacency[expected].all()
