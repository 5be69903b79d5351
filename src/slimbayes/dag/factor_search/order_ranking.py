"""Ranking of candidate orders by the score of the best graph that each admits."""

from __future__ import annotations

import numpy as np

from slimbayes.dag.imputation import initialize_missing_values
from slimbayes.dag.network_data import NetworkData
from slimbayes.dag.score_cache import create_local_score
from slimbayes.dag.search import HillClimber
from slimbayes.likelihoods.gaussian_mixture import MixtureTable
from slimbayes.mcmc.driver import Settings
from slimbayes.numerics.arrays import Floats, Ints, Mask


def find_backward_edges(order: Ints) -> Mask:
    """Return the [source, target] edges that `order` excludes."""
    rank = np.argsort(order)
    return rank[:, None] > rank


def score_orders(
    data: NetworkData, mixtures: MixtureTable, orders: Ints, settings: Settings
) -> Floats:
    """Return the approximate log posterior of the graph that is selected under each order.

    All graphs are scored on one imputation of the missing cells, which favours no order.
    """
    design = initialize_missing_values(np.random.default_rng(settings.seed), data)
    local_score = create_local_score(design, mixtures)
    climbers = (HillClimber(data, local_score, data.edge_prior, order) for order in orders)
    return np.array([each.select_parents(use_full_score=True).penalized_score for each in climbers])
