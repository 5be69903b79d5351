"""The draws of the groups' changes, as variables of a `Posterior`."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from slimbayes.dag.directions import find_known_directions
from slimbayes.dag.equation_sampler import FamilyKey
from slimbayes.experiments.change_model import ChangeModel
from slimbayes.mcmc.driver import Draw
from slimbayes.numerics.arrays import Floats, Mask
from slimbayes.posterior import Posterior


def add_changes(
    posterior: Posterior, model: ChangeModel | None, draws: list[list[Draw]]
) -> Posterior:
    """`draws` come from `NetworkSampler.record_equations`, under a `ChangeSampler`."""
    if model is None:
        return posterior
    template, summary = posterior.draws["shift"], posterior.summary
    shape = posterior.n_draws, *template.shape[2:]
    code, (shift, log_scale) = np.zeros(shape, np.int8), np.zeros((2, *shape), np.float32)
    unrolled = posterior.unrolled  # its edges are the instantaneous ones, then the lagged ones
    sources, targets = (unrolled.summary[f"edge_{end}"].values for end in ("source", "target"))
    edge_index = np.full((len(unrolled.schema.names), shape[2]), -1)
    edge_index[sources, targets] = np.arange(len(sources))
    by_family: dict[FamilyKey, list[tuple[Any, ...]]] = defaultdict(list)
    for index, draw in enumerate(draw for chain in draws for draw in chain):
        for equation in draw["equations"].item().values():
            by_family[equation.key].append((index, *equation.changes))
    entries = [np.zeros((0, 4))]  # draw, group, edge, change of its weight
    for (_, child, parents), family_draws in by_family.items():
        indices, *arrays, slopes = zip(*family_draws, strict=True)
        at = list(indices), slice(None), child
        code[at], shift[at], log_scale[at] = arrays
        if changed := [k for k, each in enumerate(slopes) if each is not None]:
            measured = np.array([p for p in parents if p < len(edge_index)], np.int64)
            values = np.array([slopes[k] for k in changed])[..., : len(measured)]
            k, group, position = cells = np.nonzero(values)
            draw_index, edge = np.array(indices)[changed][k], edge_index[measured[position], child]
            entries.append(np.column_stack([draw_index, group, edge, values[cells]]))
    table = np.concatenate(entries)
    pairs, columns = np.unique(table[:, 1:3].astype(np.int64), axis=0, return_inverse=True)
    weight_shift = np.zeros((posterior.n_draws, len(pairs)), np.float32)
    weight_shift[table[:, 0].astype(np.int64), columns.ravel()] = table[:, 3]

    by_name = {"change_code": code, "shift": shift, "log_scale_shift": log_scale}
    new_draws = {
        name: (template.dims, each.reshape(template.shape)) for name, each in by_name.items()
    }
    new_draws["weight_shift"] = (
        ("chain", "draw", "group_edge"), weight_shift.reshape(*template.shape[:2], len(pairs)),
    )  # fmt: skip
    is_known = _find_known_directions(posterior, model, (code > 0).mean(axis=0))
    new_summary = {
        "group_edge_group": ("group_edge", pairs[:, 0]),
        "group_edge_edge": ("group_edge", pairs[:, 1]),
        "named_target": (("group", "variable"), model.is_named),
        "direction_known": (("source", "target"), is_known),
    }
    return replace(
        posterior, draws=posterior.draws.assign(new_draws), summary=summary.assign(new_summary)
    )


def _find_known_directions(posterior: Posterior, model: ChangeModel, probability: Floats) -> Mask:
    """A group is a cause of the variables that it changes, and so forms colliders with parents."""
    summary = posterior.summary
    is_informative = ~model.prior.is_batch & (probability >= 0.5).any(axis=1)
    sources = np.vstack([summary["edge_probability"].to_numpy(), probability[is_informative]])
    return find_known_directions(sources, summary["direction_known"].to_numpy())
