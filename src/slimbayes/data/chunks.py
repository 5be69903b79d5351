"""Block-wise iteration over large tables, so that no step makes a full copy."""

from collections.abc import Iterator

_CELLS_PER_BLOCK = 2_000_000


def iter_chunks(length: int, cells_per_item: int) -> Iterator[slice]:
    """Slices along an axis of ``length`` items, each item of ``cells_per_item`` cells."""
    step = max(1, _CELLS_PER_BLOCK // max(1, cells_per_item))
    for start in range(0, length, step):
        yield slice(start, min(start + step, length))
