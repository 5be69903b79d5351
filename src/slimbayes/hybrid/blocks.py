"""The blocks of a structure, which are the variables that latents connect, and their Gaussian fits.

A block's score is its tempered log evidence without the BIC terms, which the edge penalties hold.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from slimbayes.hybrid.block_evidence import BlockFit, fit_block
from slimbayes.hybrid.block_likelihood import Block, fill_toggle_gains, initialize_block
from slimbayes.hybrid.sources import Integrand
from slimbayes.numerics.arrays import Floats, Ints, Mask, Singles
from slimbayes.numerics.jit import jit_internal, jit_kernel
from slimbayes.numerics.references import pass_by_reference

#: A larger block is too slow to refit at every move.
MAX_BLOCK_SIZE, MAX_BLOCK_LATENTS = 14, 3
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D


@pass_by_reference
class BlockData(NamedTuple):
    """A regime is the rows with the same intervened variables. The last column is the intercept."""

    gram: Floats  # (regimes + 1, columns, columns): sums of products, and lastly their total
    is_included: Mask  # (regimes, variables)
    inverse_temperature: float
    half_log_rows: Floats  # (variables,): the BIC term of a link
    toggle_penalties: Floats  # (variables, columns + MAX_BLOCK_LATENTS); infinite if it is fixed
    keys: Ints  # (variables, columns + 1): Zobrist keys of its edges, its loadings and itself
    empty_integrand: Integrand


class BlockIndex(NamedTuple):
    """`slots` is sorted by children, so that no result depends on the order of the slots."""

    members: Ints
    slots: Ints
    key: int  # a hash of the links; 0 if the block has zero prior probability


class GaussianFit(NamedTuple):
    """The fit of a block under Gaussian sources."""

    block: Block
    fit: BlockFit
    offset: float  # the terms of the score that `fit_block` omits
    score: float
    gains: Singles  # (members, columns + latents): from toggling each link, with its penalty


@jit_kernel
def find_block(data: BlockData, structure: Mask, variable: int) -> BlockIndex:
    """Return the block that contains `variable`."""
    (variable_count, width), first_slot = structure.shape, data.gram.shape[1] - 1
    is_reached, members = np.zeros(width, np.bool_), np.empty(variable_count, np.int64)
    is_reached[variable], members[0], size, index = True, variable, 1, 0
    while index < size:
        for slot in range(first_slot, width):
            if structure[members[index], slot] and not is_reached[slot]:
                is_reached[slot] = True
                for child in range(variable_count):
                    if structure[child, slot] and not is_reached[child]:
                        is_reached[child], members[size], size = True, child, size + 1
        index += 1
    key = index = 0
    for child in range(variable_count):
        if is_reached[child]:
            members[index], index, key = child, index + 1, key ^ data.keys[child, first_slot + 1]
            for parent in range(first_slot):
                key ^= data.keys[child, parent] * structure[child, parent]
    slots, codes = np.empty(width - first_slot, np.int64), np.empty(width - first_slot, np.int64)
    count, is_allowed = 0, size <= MAX_BLOCK_SIZE
    for slot in range(first_slot, width):
        if is_reached[slot]:
            code, latent_key, index = 0, 0, count
            for a in range(size):
                code |= structure[members[a], slot] << a
                latent_key ^= data.keys[members[a], first_slot] * structure[members[a], slot]
            while index and codes[index - 1] >= code:
                is_allowed &= codes[index - 1] != code
                slots[index], codes[index], index = slots[index - 1], codes[index - 1], index - 1
            slots[index], codes[index], count = slot, code, count + 1
            key ^= latent_key * _HASH_MULTIPLIER + (latent_key >> 29)
    is_allowed &= count <= MAX_BLOCK_LATENTS
    return BlockIndex(members[:size], slots[:count], key if is_allowed else 0)


@jit_internal
def _merge_regimes(data: BlockData, members: Ints) -> tuple[Floats, Floats]:
    """Return `gram` and `is_included` of a `Block`: regimes that its members tell apart."""
    regime_count, width = len(data.is_included), data.gram.shape[1]
    codes, merged, count = np.zeros(regime_count + 1, np.int64), np.empty(regime_count, np.int64), 1
    has_complete_rows = False
    for regime in range(regime_count):
        code, index = 0, 0
        for a in range(len(members)):
            code |= (not data.is_included[regime, members[a]]) << a
        while index < count and codes[index] != code:
            index += 1
        codes[index], merged[regime], count = code, index, max(count, index + 1)
        has_complete_rows |= code == 0
    gram, is_included = np.zeros((count, width, width)), np.empty((count, len(members)))
    for regime in range(regime_count + 1):
        is_total = regime == regime_count
        for s in range(width if is_total or merged[regime] else 0):
            for t in range(width):
                gram[0, s, t] += data.gram[regime, s, t] if is_total else -data.gram[regime, s, t]
                if not is_total:
                    gram[merged[regime], s, t] += data.gram[regime, s, t]
    for index in range(count):
        for a in range(len(members)):
            is_included[index, a] = 1 - (codes[index] >> a & 1)
    first = int(not has_complete_rows)
    return gram[first:], is_included[first:]


@jit_kernel
def fit_gaussian(
    data: BlockData, structure: Mask, index: BlockIndex, predict_gains: bool
) -> GaussianFit:
    """Fit a block with a non-zero key. Without `predict_gains`, its `gains` are undefined."""
    members, slots, width = index.members, index.slots, data.gram.shape[1]
    capacity, size, offset = len(members) * (width + len(slots)), 0, 0.0
    equation, column = np.empty(capacity, np.int64), np.empty(capacity, np.int64)
    for a in range(len(members)):
        first = size
        for h in range(len(slots)):
            column[size] = width + h
            size += structure[members[a], slots[h]]
        for parent in range(width - 1):
            column[size] = parent
            size += structure[members[a], parent]
        offset += (size - first) * data.half_log_rows[members[a]]
        column[size], column[size + 1], size = width - 1, members[a], size + 2
        for p in range(first, size):
            equation[p] = a
    gram, is_included = _merge_regimes(data, members)
    block = Block(members, len(slots), equation[:size], column[:size], gram, is_included)
    mixture_indices = np.zeros(len(members) + len(slots), np.int64)
    fit = BlockFit(np.zeros(size), np.zeros((size, size)), np.zeros((size, size)), mixture_indices)
    offset += initialize_block(block, fit.theta, fit.prior_precision)
    evidence = fit_block(block, data.empty_integrand, fit, False, -np.inf)[0]
    gains = np.empty((len(members), width + len(slots)), np.float32)
    factor = data.inverse_temperature
    if predict_gains:
        fill_toggle_gains(block, fit.theta, fit.factor, factor, data.toggle_penalties, gains)
    return GaussianFit(block, fit, factor * offset, factor * (offset + evidence), gains)
