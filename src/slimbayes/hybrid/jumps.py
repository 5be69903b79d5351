"""Moves between modes, built from the differences between high-scoring structures."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from slimbayes.dag.bitsets import list_members
from slimbayes.hybrid.block_score import BlockScores
from slimbayes.hybrid.slots import copy_component, list_latents, split_difference
from slimbayes.hybrid.sparse_moves import Jumps
from slimbayes.numerics.arrays import Mask

#: A structure that scores more than this many nats below the best is treated as negligible.
MAX_SCORE_DEFICIT = 7.0
_MAX_NEW_JUMPS_PER_VARIABLE = 12


class Side(NamedTuple):
    """The (child, parent) edges and the latents that one structure has, and another lacks."""

    edges: tuple[tuple[int, int], ...]
    latents: tuple[int, ...]


#: For the two sides of each jump, the gain in score from the first to the second.
JumpGains = dict[tuple[Side, Side], float]


def add_jumps(
    existing: JumpGains, scores: BlockScores, pairs: Iterable[tuple[Mask, Mask]]
) -> JumpGains:
    """Add the jumps between each pair that lower the score by less than MAX_SCORE_DEFICIT."""
    jumps, evaluated, first_slot = dict(existing), set(existing), scores.first_slot
    for first, second in pairs:
        if len(jumps) >= len(existing) + _MAX_NEW_JUMPS_PER_VARIABLE * len(first):
            break
        for component in split_difference(first, second, first_slot):
            if (other := copy_component(first, second, first_slot, component)) is None:
                continue
            sides = _subtract(first, other, first_slot), _subtract(other, first, first_slot)
            if sides not in evaluated and sides[::-1] not in evaluated:
                evaluated.add(sides)
                gain = scores.compute_gain(first, other, -MAX_SCORE_DEFICIT)
                jumps |= {sides: gain} if gain > -MAX_SCORE_DEFICIT else {}
    return jumps


def pack_jumps(jumps: JumpGains, variable_count: int) -> Jumps:
    """Return `jumps` in the layout that the kernel reads."""
    starts, entries, rows = [0], list[tuple[int, int, int]](), dict[int, int]()
    for sides in jumps:
        for side, (edges, latents) in enumerate(sides):
            entries += [(*edge, side) for edge in edges]
            entries += [(-1, rows.setdefault(latent, len(rows)), side) for latent in latents]
        starts.append(len(entries))
    children = np.zeros((len(rows), variable_count), bool)
    for latent, row in rows.items():
        children[row, list_members(latent)] = True
    probability = [_compute_probability(sign * gain) for gain in jumps.values() for sign in (1, -1)]
    packed = np.array(entries, np.int64).reshape(-1, 3)
    return Jumps(np.array(starts), packed, children, np.reshape(probability, (-1, 2)))


def _subtract(first: Mask, second: Mask, first_slot: int) -> Side:
    children, parents = np.nonzero(first[:, :first_slot] & ~second[:, :first_slot])
    latents = {*list_latents(first, first_slot)} - {*list_latents(second, first_slot)}
    return Side(
        tuple(zip(children.tolist(), parents.tolist(), strict=True)), tuple(sorted(latents))
    )


def _compute_probability(gain: float) -> float:
    """A proposal's probability increases with `gain`; the Hastings ratio corrects for that."""
    return min(0.8, 1.5 * math.exp(0.8 * min(max(gain, -MAX_SCORE_DEFICIT), MAX_SCORE_DEFICIT)))
