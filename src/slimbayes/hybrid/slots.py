"""Sparse latents as further columns, or *slots*, of the adjacency matrix of a `Graph`.

A *structure* is such a matrix. An occupied slot has at least two children, no two slots have the
same children, and the order of the slots has no meaning.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from slimbayes.dag.bitsets import list_members, merge_overlapping, to_bitset
from slimbayes.numerics.arrays import Mask
from slimbayes.numerics.jit import jit_kernel


@jit_kernel
def find_slot(structure: Mask, first_slot: int, children: Mask) -> int:
    """Return the first slot with exactly these `children`, or -1."""
    for slot in range(first_slot, structure.shape[1]):
        child = 0
        while child < len(children) and structure[child, slot] == children[child]:
            child += 1
        if child == len(children):
            return slot
    return -1


@jit_kernel
def clear_invalid_slots(structure: Mask, first_slot: int) -> None:
    """Empty each slot that has one child, or the same children as an earlier slot."""
    children = np.empty(len(structure), np.bool_)
    for slot in range(first_slot, structure.shape[1]):
        size = 0
        for child in range(len(structure)):
            children[child], size = structure[child, slot], size + structure[child, slot]
        if size == 1 or (size and find_slot(structure, first_slot, children) < slot):
            for child in range(len(structure)):
                structure[child, slot] = False


def list_latents(structure: Mask, first_slot: int) -> list[int]:
    """Return the bitset of the children of each occupied slot."""
    packed = np.packbits(structure[:, first_slot:].T, axis=1, bitorder="little")
    return [bitset for row in packed if (bitset := int.from_bytes(row.tobytes(), "little"))]


def replace_latents(structure: Mask, first_slot: int, latents: list[int]) -> Mask:
    """Return a copy of `structure` whose leading slots hold the bitsets `latents`."""
    result = structure.copy()
    result[:, first_slot:] = False
    for slot, children in enumerate(latents, first_slot):
        result[list_members(children), slot] = True
    return result


def split_difference(first: Mask, second: Mask, first_slot: int) -> Iterator[int]:
    """Yield the disjoint bitsets of variables within which the two structures differ."""
    is_changed = first[:, :first_slot] ^ second[:, :first_slot]
    families = [
        to_bitset([child, *np.flatnonzero(is_changed[child, : len(first)])])
        for child in np.flatnonzero(is_changed.any(axis=1)).tolist()
    ]
    latents = {*list_latents(first, first_slot)} ^ {*list_latents(second, first_slot)}
    yield from merge_overlapping([*families, *latents])


def copy_component(first: Mask, second: Mask, first_slot: int, component: int) -> Mask | None:
    """Return `first` with one result of `split_difference` from `second`; None if slots run out."""
    own, other = ({*list_latents(each, first_slot)} for each in (first, second))
    latents = sorted(own ^ {children for children in own ^ other if children & component})
    if first_slot + len(latents) > first.shape[1]:
        return None
    result, members = replace_latents(first, first_slot, latents), list_members(component)
    result[members, :first_slot] = second[members, :first_slot]
    return result


def encode_structure(structure: Mask) -> bytes:
    """Return a hashable form, whose size is proportional to the number of links."""
    return np.flatnonzero(structure).tobytes()


def decode_structure(encoded: bytes, shape: tuple[int, ...]) -> Mask:
    structure = np.zeros(shape, bool)
    structure.flat[np.frombuffer(encoded, np.intp)] = True
    return structure
