"""`DAG(search="factor")`: orders from a square factor model, then the DAG on the best of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from slimbayes.dag.directions import find_identifiable_pairs, find_known_directions
from slimbayes.dag.factor_search.candidate_orders import compute_precedence, sample_candidate_orders
from slimbayes.dag.factor_search.order_ranking import find_backward_edges, score_orders
from slimbayes.dag.network_data import build_network_data
from slimbayes.dag.working_data import ModelOptions
from slimbayes.data.column_types import CONTINUOUS
from slimbayes.data.constraints import EdgeConstraints
from slimbayes.data.labels import format_labels
from slimbayes.data.schema import Dataset, Schema
from slimbayes.exceptions import Finding
from slimbayes.likelihoods.mixture_table import load_mixture_table
from slimbayes.mcmc.driver import Settings
from slimbayes.numerics.arrays import Floats, Ints, Mask
from slimbayes.posterior import Posterior

MAX_VARIABLES = 100
_MAX_CANDIDATES = 10
_MIN_ROWS_PER_VARIABLE = 2
_TIE_THRESHOLD = 3.0  # nats: another order is excluded only at odds of 20 to 1
_MAX_SCORE_SPREAD = 50.0

NetworkSampling = Callable[[Schema, Dataset, EdgeConstraints, ModelOptions, Settings], Posterior]


def search_through_factors(
    schema: Schema,
    dataset: Dataset,
    constraints: EdgeConstraints,
    options: ModelOptions,
    settings: Settings,
    sample_network: NetworkSampling,
) -> Posterior:
    """The posterior given the best candidate order, with the candidates in its summary."""
    if constraints.order is not None:
        return sample_network(schema, dataset, constraints, options, settings)
    is_observational = ~dataset.intervened.any(axis=1)  # an experiment changes the loadings
    values, mixtures = dataset.values[is_observational], load_mixture_table(options.noise)
    _validate_inputs(schema, values, options.noise, has_interventions=not is_observational.all())
    precedes = compute_precedence(constraints.probability)
    orders, counts = sample_candidate_orders(
        values, dataset.group[is_observational], mixtures, precedes, settings
    )
    orders, counts = orders[:_MAX_CANDIDATES], counts[:_MAX_CANDIDATES]

    data = build_network_data(dataset, schema.binary, schema.is_discrete, constraints.probability)
    scores = score_orders(data, mixtures, orders, settings)
    best = orders[scores.argmax()]
    order_constraints = EdgeConstraints(
        np.where(find_backward_edges(best), 0.0, constraints.probability), best
    )
    posterior = sample_network(schema, dataset, order_constraints, options, settings)

    tied_orders = orders[scores > scores.max() - _TIE_THRESHOLD]
    known = _find_order_invariant_directions(
        posterior, dataset, constraints.probability, tied_orders
    )
    summary = posterior.summary.assign(
        direction_known=(("source", "target"), known),
        candidate_order=(("candidate", "place"), orders),
        candidate_count=("candidate", counts),
        candidate_score=("candidate", scores - scores.max()),
    )
    findings = *posterior.findings, *_describe_search(counts, scores)
    return replace(posterior, summary=summary, findings=findings)


def _describe_search(counts: Ints, scores: Floats) -> Iterator[Finding]:
    # Rarely visited orders with very different scores indicate many unexplored local optima.
    if np.median(counts) <= 2 and scores.max() - np.median(scores) > _MAX_SCORE_SPREAD:
        yield Finding(
            "unsettled_order",
            "The order search has not converged: its candidates were rare and fit very differently,"
            " so a better order may have been missed. Use more `chains` (`--chains`), or"
            ' search="graph" (`--search graph`).',
        )
    yield Finding(
        "one_order",
        'With search="factor" the probabilities are conditional on one order of the variables, so'
        " they omit the uncertainty about directions. See `direction_known`, or use"
        ' search="graph" (`--search graph`).',
        "note",
    )


def build_candidate_order_table(posterior: Posterior) -> pd.DataFrame:
    """The orders that were tried, best first: order, count, and score against the best."""
    summary = posterior.summary
    if "candidate_order" not in summary:
        raise AttributeError('Only a fit that searched with search="factor" has candidate orders.')
    names = posterior.schema.names
    table = {
        "order": [list(names[order]) for order in summary["candidate_order"].to_numpy()],
        "count": summary["candidate_count"].to_numpy(),
        "score": summary["candidate_score"].to_numpy(),
    }
    return pd.DataFrame(table).sort_values(
        "score", ascending=False, kind="stable", ignore_index=True
    )


def _validate_inputs(schema: Schema, values: Floats, noise: str, has_interventions: bool) -> None:
    size = len(schema.names)
    has_too_few_rows = np.count_nonzero(~np.isnan(values), axis=0) < _MIN_ROWS_PER_VARIABLE * size
    if noise == "gaussian":
        problem = (
            'cannot use noise="gaussian", since Gaussian factors can be rotated into any order'
        )
    elif size > MAX_VARIABLES:
        problem = f"takes at most {MAX_VARIABLES} variables, and the table has {size:,}"
    elif has_too_few_rows.any():
        row_description = "rows free of interventions" if has_interventions else "rows"
        problem = (
            f"needs each of {size} variables in {_MIN_ROWS_PER_VARIABLE * size}"
            f" {row_description}, and has fewer for"
            f" {format_labels(schema.names[has_too_few_rows], 3)}"
        )
    else:
        return
    raise ValueError(f'search="factor" {problem}. Use search="graph", the default.')


def _find_order_invariant_directions(
    posterior: Posterior, dataset: Dataset, prior: Floats, tied_orders: Ints
) -> Mask:
    """An estimated order is no evidence of direction, so edges need identification and no tie."""
    mixture_indices = posterior.draws["noise_shape"].to_numpy()
    is_identifiable = find_identifiable_pairs(
        mixture_indices, dataset.intervened, posterior.schema.column_types == CONTINUOUS
    ) | (prior.T == 0)
    is_reversible = np.any([find_backward_edges(order) for order in tied_orders], axis=0) & (
        prior.T != 0
    )
    return (
        find_known_directions(posterior.summary["edge_probability"].to_numpy(), is_identifiable)
        & ~is_reversible
    )
