"""Conversion of a network sampler's draws to the variables of a `Posterior`."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr

from slimbayes.dag.design_matrix import CONTINUOUS_KIND, GROUP, LAG, VARIABLE
from slimbayes.dag.directions import (
    MIN_FORM_PROBABILITY,
    find_identifiable_pairs,
    find_known_directions,
)
from slimbayes.dag.network_data import NetworkData
from slimbayes.dag.prior import EdgePrior
from slimbayes.data.chunks import iter_chunks
from slimbayes.data.schema import Dataset
from slimbayes.exceptions import Finding
from slimbayes.mcmc.driver import Draw, stack_draws
from slimbayes.numerics.arrays import Floats, Ints, Mask, Singles
from slimbayes.predictive.dependence import compute_quantiles

_MIN_REPORTED_TEMPERATURE = 1.1


def build_parameter_draws(
    draws: list[list[Draw]], data: NetworkData, group_count: int
) -> tuple[xr.Dataset, dict[str, Any]]:
    """Return `Posterior.draws`, and the summary variables along its dimensions of edges."""
    variable_count = data.variable_count
    edges = np.unique(np.concatenate([draw["edge_indices"] for chain in draws for draw in chain]))
    target, source = np.divmod(edges, len(data.design.kind))
    weights = gather_weights(draws, edges)
    is_shift = data.design.term[source] == GROUP

    variables: dict[str, Any] = {
        name: (("chain", "draw", "variable"), stack_draws(draws, name))
        for name in ("intercept", "noise_sd", "noise_shape")
    }
    is_instantaneous = data.design.term[source] == VARIABLE
    variables["weight"] = ("chain", "draw", "edge"), weights[..., is_instantaneous]
    if group_count:
        shift = np.zeros((*weights.shape[:2], group_count, variable_count), np.float32)
        groups = data.shifted_groups[source[is_shift] - np.argmax(data.design.term == GROUP)]
        shift[..., groups, target[is_shift]] = weights[..., is_shift]
        variables["shift"] = ("chain", "draw", "group", "variable"), shift
    summary = {"edge_source": source, "edge_target": target}
    for name in ("nonlinear", "heteroscedastic"):
        summary[f"edge_{name}_probability"] = np.zeros(len(edges))
        if name in draws[0][0]:
            total = gather_weights(draws, edges, name).sum(axis=(0, 1), dtype=float)
            summary[f"edge_{name}_probability"] = total / (weights != 0).sum(axis=(0, 1))
    edge_summary = {name: ("edge", v[is_instantaneous]) for name, v in summary.items()}
    if data.measured_count > variable_count:
        is_lagged = ~is_instantaneous & ~is_shift
        variables["lag_weight"] = ("chain", "draw", "lag_edge"), weights[..., is_lagged]
        edge_summary |= {f"lag_{name}": ("lag_edge", v[is_lagged]) for name, v in summary.items()}
    return xr.Dataset(variables), edge_summary


def build_graph_summary(
    probability: Floats, draws: xr.Dataset, edge_summary: dict[str, Any], data: NetworkData,
    dataset: Dataset,
) -> dict[str, Any]:  # fmt: skip
    """`probability` is [column, variable], and the others come from `build_parameter_draws`."""
    is_continuous = data.design.kind[: data.variable_count] == CONTINUOUS_KIND
    is_identifiable = find_identifiable_pairs(
        draws["noise_shape"].to_numpy(), dataset.intervened, is_continuous
    )
    source, target, nonlinear, heteroscedastic = (
        values for dimension, values in edge_summary.values() if dimension == "edge"
    )
    has_form = np.maximum(nonlinear, heteroscedastic) > MIN_FORM_PROBABILITY
    is_identifiable[source, target] |= has_form & is_continuous[source] & is_continuous[target]
    is_known = find_known_directions(
        probability, is_identifiable | _has_unequal_prior(data.edge_prior)
    )
    summary = {
        "edge_probability": (("source", "target"), probability[: len(is_known)]),
        "direction_known": (("source", "target"), is_known),
    }
    if data.design.max_lag:
        lagged = probability[data.design.term == LAG]
        summary["lag_edge_probability"] = ("lag_source", "target"), lagged
    is_allowed = ~np.isposinf(data.edge_prior.fixed_penalty[:, : len(is_known)].T)
    if not np.array_equal(is_allowed, is_allowed.T):
        summary["edge_allowed"] = ("source", "target"), is_allowed
    return summary


def summarize_columns(dataset: Dataset) -> dict[str, Any]:
    """Return the group sizes, and two typical values of each variable.

    The values are the quartiles, or wider quantiles where those coincide.
    """
    levels = np.array([0.25, 0.75, 0.05, 0.95, 0, 1])
    quantiles = np.vstack([
        compute_quantiles(dataset.values[:, chunk].T, levels * (1 - 1e-9))
        for chunk in iter_chunks(*dataset.values.shape[::-1])
    ]).reshape(-1, 3, 2)  # fmt: skip
    first = (quantiles[..., 1] > quantiles[..., 0]).argmax(axis=1)
    typical_values = quantiles[np.arange(len(first)), first]
    summary: dict[str, Any] = {"typical_values": (("variable", "end"), typical_values)}
    if dataset.group.max() >= 0:
        summary["group_size"] = ("group",), np.bincount(dataset.group)
    return summary


def gather_weights(draws: list[list[Draw]], edges: Ints, name: str = "weights") -> Singles:
    """Return entry `name` as (chain, draw, edge); `edges` are sorted flat [child, parent]."""
    pooled = [draw for chain in draws for draw in chain]
    indices = np.concatenate([draw["edge_indices"] for draw in pooled])
    values = np.concatenate([draw[name] for draw in pooled])
    draw_index = np.repeat(np.arange(len(pooled)), [len(draw["weights"]) for draw in pooled])
    selected = np.isin(indices, edges)
    weights = np.zeros((len(pooled), len(edges)), np.float32)
    weights[draw_index[selected], np.searchsorted(edges, indices[selected])] = values[selected]
    return weights.reshape(len(draws), len(draws[0]), len(edges))


def _has_unequal_prior(edge_prior: EdgePrior) -> Mask:
    """Return the pairs whose two directions differ in prior probability."""
    variable_count = len(edge_prior.fixed_penalty)
    penalty = edge_prior.fixed_penalty[:, :variable_count]
    edge_class = edge_prior.edge_class[:, :variable_count]
    is_unequal: Mask = ~np.isclose(penalty, penalty.T) | (edge_class != edge_class.T)
    return is_unequal


def describe_temperature(
    row_count: int, temperature: float, autocorrelation_time: float
) -> tuple[Finding, ...]:
    """Return a note for each reason why the rows count for less than their number."""
    findings = []
    if autocorrelation_time > _MIN_REPORTED_TEMPERATURE:
        message = (
            f"Rows are correlated in order, so they count as {1 / autocorrelation_time:.0%} of "
            "their number in the probabilities and intervals."
        )
        findings.append(Finding("effective_rows", message, "note"))
    if temperature > _MIN_REPORTED_TEMPERATURE * autocorrelation_time:
        count = row_count / temperature
        correlation = np.sqrt(-np.expm1(-np.log(max(count, 2)) / count))
        message = (
            f"The edge probabilities are tempered (temperature {temperature:.3g}), to allow for "
            f"error in the model: the {row_count:,} rows count as {count:,.0f}, and an edge with a "
            f"partial correlation below about {correlation:.2f} is not found. temperature=1 "
            "(--temperature 1) gives the plain posterior."
        )
        findings.append(Finding("discounted", message, "note"))
    return tuple(findings)
