"""Posteriors with known content, for testing outputs without fitting a model."""

import numpy as np
import pandas as pd
import xarray as xr

from slimbayes.data.labels import as_index
from slimbayes.data.schema import Schema
from slimbayes.mcmc.diagnostics import Diagnostics
from slimbayes.posterior import Posterior

AWKWARD = ["<b>", "$x^$", "=A1", "a/b", "IL-1β", "_first", '</script><img src=x onerror="f()">']
CHAINS, DRAWS = 2, 50


def network(names, edges, hidden=(), undecided=()):
    """`edges` maps (source, target) indices to (probability, standardised weight).

    `hidden` lists the children of each hidden cause. Variable i has the scale i + 1.
    """
    rng, size = np.random.default_rng(0), len(names)
    source, target = np.array(list(edges), int).reshape(-1, 2).T
    edge_probability, weight = np.array(list(edges.values())).reshape(-1, 2).T
    probability = np.zeros((size, size))
    probability[source, target] = edge_probability
    known = probability > 9 * probability.T
    for pair in undecided:
        known[pair] = False
    # The two directions of a pair start from opposite ends of the draws, so no draw has both.
    quantile = ((np.arange(CHAINS * DRAWS) + 0.5) / (CHAINS * DRAWS))[:, None]
    present = np.where(source < target, quantile, 1 - quantile) < edge_probability
    weights = present * (weight + 0.03 * rng.standard_normal(present.shape))
    per_variable = ("chain", "draw", "variable")
    draws = {
        "weight": (("chain", "draw", "edge"), weights.reshape(CHAINS, DRAWS, len(edges))),
        "intercept": (per_variable, 0.05 * rng.standard_normal((CHAINS, DRAWS, size))),
        "noise_sd": (per_variable, rng.uniform(0.6, 0.7, (CHAINS, DRAWS, size))),
    }
    summary = {
        "edge_source": ("edge", source),
        "edge_target": ("edge", target),
        "edge_probability": (("source", "target"), probability),
        "direction_known": (("source", "target"), known),
    }
    labels = {}
    if hidden:
        links = np.array([np.isin(np.arange(size), children) for children in hidden], float).T
        magnitude = 0.5 + 0.03 * rng.standard_normal((CHAINS, DRAWS, *links.shape))
        draws["loading"] = ((*per_variable, "factor"), links * magnitude)
        summary |= {
            "loading_mean": (("variable", "factor"), 0.5 * links),
            "loading_probability": (("variable", "factor"), links),
            "score_mean": (("row", "factor"), rng.standard_normal((30, len(hidden)))),
            "score_sd": (("row", "factor"), np.full((30, len(hidden)), 0.3)),
            "row_group": ("row", np.full(30, -1)),
        }
        labels = {
            "factor": pd.Index([f"hidden {number + 1}" for number in range(len(hidden))]),
            "row": pd.RangeIndex(30),
        }
    index, all_false = as_index(names), np.zeros(size, bool)
    scale = 1.0 + np.arange(size)
    schema = Schema(
        index, 10 * scale, scale, None, pd.Index([]), 0 * scale, all_false, all_false, columns=index
    )
    diagnostics = Diagnostics(1.01, 400.0, 0.01, "", CHAINS, DRAWS, 100)
    return Posterior(schema, xr.Dataset(draws), xr.Dataset(summary), diagnostics, 7, 30, labels)


def random_network(size, n_edges, seed=0):
    rng = np.random.default_rng(seed)
    pairs = np.transpose(np.triu_indices(size, 1))
    pairs = pairs[rng.choice(len(pairs), n_edges, replace=False)].tolist()
    probabilities = rng.choice([1.0, 1.0, 1.0, 0.8, 0.6, 0.2], n_edges)
    weights = rng.choice([-1, 1], n_edges) * rng.uniform(0.2, 0.7, n_edges)
    edges = {
        tuple(pair): parameters
        for pair, *parameters in zip(pairs, probabilities, weights, strict=True)
    }
    return network([f"gene{number}" for number in range(size)], edges)


def comparison():
    table = pd.DataFrame(
        {
            "elpd": [-101, -100, -140, np.nan],
            "se": [9, 9, 9, np.nan],
            "diff": [-1, 0, -40, np.nan],
            "diff_se": [2, 0, 5, np.nan],
            "tied": [True, True, False, False],
            "status": ["ok", "ok", "not converged in 1 of 5 folds", "failed: <u>too wide</u>"],
        },
        index=["$dag$", "<i>", "c", "d"],
    )
    table.attrs = {"verdict": "$dag$ and <i> cannot be told apart.", "settings": {"cv": 5}}
    return table
