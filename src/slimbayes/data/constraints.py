"""Conversion of prior knowledge about the graph to one matrix of edge probabilities."""

from __future__ import annotations

import graphlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from slimbayes.data.edge_lists import parse_edge_list, parse_tiers
from slimbayes.data.labels import format_label, format_labels
from slimbayes.data.schema import Schema
from slimbayes.numerics.arrays import Floats, Ints, Mask


@dataclass(frozen=True)
class EdgeConstraints:
    """Prior knowledge, checked to allow at least one acyclic graph.

    Attributes
    ----------
    probability : (source, target)
        0 for a forbidden edge and on the diagonal, 1 for a required one, and NaN where
        unspecified. Tiers and a fixed order appear here as zeros.
    order : (variables,) or None
        Variable indices from first cause to last effect, if ``order`` or ``structure`` fixed them.
    """

    probability: Floats
    order: Ints | None


def build_edge_constraints(
    schema: Schema,
    *,
    required: Any = None,
    forbidden: Any = None,
    tiers: Any = None,
    edge_prior: Any = None,
    order: Any = None,
    structure: Any = None,
) -> EdgeConstraints:
    """Combine the options of a network model, and refuse those that contradict each other."""
    probability = _build_prior_matrix(schema, edge_prior)
    requirements = {
        "edge_prior": probability == 1,
        "required": _build_edge_mask(schema, required, "required"),
    }
    prohibitions = {
        "edge_prior": probability == 0,
        "forbidden": _build_edge_mask(schema, forbidden, "forbidden"),
    }
    indices = None
    if tiers is not None:
        prohibitions["tiers"] = _mask_backward_edges(_compute_tier_ranks(schema, tiers))
    if order is not None:
        indices = _parse_order(schema, order)
        prohibitions["order"] = _mask_backward_edges(np.argsort(indices).astype(float))
    if structure is not None:
        requirements["structure"] = _build_edge_mask(schema, structure, "structure")
        prohibitions["structure"] = ~requirements["structure"]
    is_required = np.logical_or.reduce(list(requirements.values()))
    topological_order = _sort_topologically(schema.names, is_required)
    _check_conflicts(schema.names, requirements, prohibitions)
    probability[np.logical_or.reduce(list(prohibitions.values())) | is_required.T] = 0
    probability[is_required] = 1
    np.fill_diagonal(probability, 0)
    if indices is None and structure is not None:
        indices = topological_order
    return EdgeConstraints(probability, indices)


def _build_edge_mask(schema: Schema, given: Any, option: str) -> Mask:
    mask = np.zeros((len(schema.names),) * 2, dtype=bool)
    if given is not None:
        table = parse_edge_list(given, option)
        source, target = _locate_endpoints(
            schema, table, option, skip_left_out=option != "required"
        )
        is_modeled = (source >= 0) & (target >= 0)
        mask[source[is_modeled], target[is_modeled]] = True
    return mask


def _locate_endpoints(
    schema: Schema, table: pd.DataFrame, option: str, skip_left_out: bool
) -> list[Ints]:
    indices = schema.get_indices([*table["source"], *table["target"]], option, skip_left_out)
    return np.split(indices, 2)


def _build_prior_matrix(schema: Schema, given: Any) -> Floats:
    probability = np.full((len(schema.names),) * 2, np.nan)
    if given is None:
        return probability
    if np.isscalar(given):
        if isinstance(given, bool | str) or not 0 < given < 1:  # type: ignore[operator]
            raise ValueError(
                "edge_prior must be a probability above 0 and below 1, or a table of source, "
                f"target and probability, not {given!r}."
            )
        probability[:] = given
        return probability
    if isinstance(given, Mapping) and all(isinstance(key, tuple) for key in given):
        given = [(*pair, value) for pair, value in given.items()]
    table = parse_edge_list(given, "edge_prior", value="probability")
    _check_probabilities(table)
    source, target = _locate_endpoints(schema, table, "edge_prior", skip_left_out=True)
    is_modeled = (source >= 0) & (target >= 0)
    probability[source[is_modeled], target[is_modeled]] = table["probability"].to_numpy()[
        is_modeled
    ]
    return probability


def _check_probabilities(table: pd.DataFrame) -> None:
    distinct = table.drop_duplicates()
    problems = {
        "a probability that is not from 0 to 1": ~distinct["probability"].between(0, 1),
        "two different probabilities": distinct.duplicated(["source", "target"]),
    }
    for problem, rows in problems.items():
        if rows.any():
            source, target, _ = next(distinct[rows].itertuples(index=False))
            raise ValueError(
                f"edge_prior gives {format_label(source)} -> {format_label(target)} {problem}."
            )


def _compute_tier_ranks(schema: Schema, tiers: Any) -> Floats:
    """Each variable's tier; NaN, which is unconstrained, for a variable in no tier."""
    ranks = np.full(len(schema.names), np.nan)
    for rank, names in enumerate(parse_tiers(tiers)):
        indices = schema.get_indices(names, "tiers", skip_left_out=True)
        indices = indices[indices >= 0]
        repeated = indices[~np.isnan(ranks[indices])]
        if len(repeated):
            raise ValueError(
                f"tiers puts {format_labels(schema.names[repeated])} in more than one tier."
            )
        ranks[indices] = rank
    return ranks


def _mask_backward_edges(ranks: Floats) -> Mask:
    return ranks[:, None] > ranks[None, :]


def _parse_order(schema: Schema, order: Any) -> Ints:
    if not pd.api.types.is_list_like(order, allow_sets=False):
        raise ValueError("order must list every variable, from first cause to last effect.")
    indices = schema.get_indices(order, "order", skip_left_out=True)
    indices = indices[indices >= 0]
    counts = np.bincount(indices, minlength=len(schema.names))
    if (counts > 1).any():
        raise ValueError(f"order lists {format_labels(schema.names[counts > 1])} more than once.")
    if (counts == 0).any():
        raise ValueError(
            "order must list every variable, but lacks "
            f"{format_labels(schema.names[counts == 0])}. To order only some of them, use tiers."
        )
    return indices


def _check_conflicts(
    names: pd.Index, requirements: dict[str, Mask], prohibitions: dict[str, Mask]
) -> None:
    for requiring_option, is_required in requirements.items():
        for forbidding_option, is_forbidden in prohibitions.items():
            conflicts = is_required & is_forbidden
            if conflicts.any():
                source, target = (format_label(names[end]) for end in np.argwhere(conflicts)[0])
                raise ValueError(
                    f"The edge {source} -> {target} is required by `{requiring_option}` but "
                    f"forbidden by `{forbidding_option}`. Change one of the two."
                )


def _sort_topologically(names: pd.Index, edges: Mask) -> Ints:
    """A topological order of `edges`; a cycle is an error that lists its nodes."""
    if not edges.any():
        return np.arange(len(names))
    sorter = graphlib.TopologicalSorter(
        {child: np.flatnonzero(parents).tolist() for child, parents in enumerate(edges.T)}
    )
    try:
        return np.array(list(sorter.static_order()), dtype=np.int64)
    except graphlib.CycleError as error:
        cycle = " -> ".join(format_label(names[index]) for index in error.args[1])
        raise ValueError(
            f"The required edges form a cycle: {cycle}. The model has no cycles, so drop one of "
            "these edges."
        ) from None
