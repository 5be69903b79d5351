"""Sets of column indices, stored as the bits of an int."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache


@lru_cache(maxsize=1 << 14)
def list_members(bitset: int) -> tuple[int, ...]:
    """Return the indices of the set bits, in ascending order."""
    return tuple(index for index in range(bitset.bit_length()) if bitset >> index & 1)


def to_bitset(indices: Iterable[int]) -> int:
    return sum(1 << int(index) for index in set(indices))


def merge_overlapping(bitsets: Iterable[int]) -> list[int]:
    """Return the unions of the sets that overlap, directly or through others, in ascending order.

    Both network samplers use this to split the difference between two graphs into separate jumps.
    """
    unions: list[int] = []
    for bitset in bitsets:
        disjoint = [union for union in unions if not union & bitset]
        unions = [*disjoint, bitset | sum(unions) - sum(disjoint)]
    return sorted(unions)
