"""Limits on the number of factors, from memory and from the size of the table."""

from __future__ import annotations

from slimbayes.data.schema import Dataset

MAX_FACTORS, MAX_REGULATORS, MAX_LOADINGS, MAX_SCORES = 200, 2_000, 5_000_000, 30_000_000


def compute_max_regulators(dataset: Dataset, unnamed_count: int) -> int:
    """Return how many regulators fit in memory beside `unnamed_count` other factors."""
    return max(min(MAX_REGULATORS, _compute_capacity(dataset) - unnamed_count), 1)


def compute_max_factors(
    dataset: Dataset, n_regulators: int, requested: int | None
) -> tuple[int, bool]:
    """Return the limit on unnamed factors, and whether a table of this size could hold more.

    Raises ValueError if the `requested` number does not fit in memory.
    """
    n_rows, n_variables = dataset.values.shape
    # With as many factors as rows, any table would be fitted exactly.
    degrees_of_freedom = n_rows - max(int(dataset.group.max()) + 1, 1)
    max_rank = min(n_variables, max(2 * degrees_of_freedom // 3, 1))
    capacity = _compute_capacity(dataset) - n_regulators
    limit = min(max_rank, min(MAX_FACTORS, capacity) if requested is None else requested)
    if limit > capacity:
        size = n_regulators + limit
        is_wide = size * n_variables > MAX_LOADINGS
        count, unit, maximum = (
            (n_variables, "variables", MAX_LOADINGS) if is_wide else (n_rows, "rows", MAX_SCORES)
        )
        raise ValueError(
            f"{count:,} {unit} times {size:,} factors exceed the limit of {maximum:,}. "
            f"Use fewer {unit} or a lower n_factors."
        )
    return limit, 0 < limit < max_rank


def _compute_capacity(dataset: Dataset) -> int:
    n_rows, n_variables = dataset.values.shape
    return min(MAX_LOADINGS // n_variables, MAX_SCORES // n_rows)
