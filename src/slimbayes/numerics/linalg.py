"""Dense linear algebra for kernels, in place on the leading `size` rows and columns of an array."""

from __future__ import annotations

import numpy as np

from slimbayes.numerics.arrays import Floats
from slimbayes.numerics.jit import jit_internal

# A pivot below this fraction of its diagonal entry marks the matrix as singular.
_MIN_RELATIVE_PIVOT = 1e-10


@jit_internal
def factorize_cholesky(matrix: Floats, size: int) -> bool:
    """Overwrite the lower triangle with the Cholesky factor L; return False if singular."""
    is_positive_definite = True
    for a in range(size):
        for b in range(a):
            total = matrix[a, b]
            for c in range(b):
                total -= matrix[a, c] * matrix[b, c]
            matrix[a, b] = total / matrix[b, b]
        pivot = matrix[a, a]
        min_pivot = _MIN_RELATIVE_PIVOT * pivot + 1e-300
        for c in range(a):
            pivot -= matrix[a, c] * matrix[a, c]
        if not pivot > min_pivot:
            is_positive_definite, pivot = False, min_pivot
        matrix[a, a] = np.sqrt(pivot)
    return is_positive_definite


@jit_internal
def solve_lower(factor: Floats, vector: Floats, size: int) -> None:
    """Overwrite `vector` with the solution x of L x = vector, where L is `factor`."""
    for a in range(size):
        total = vector[a]
        for c in range(a):
            total -= factor[a, c] * vector[c]
        vector[a] = total / factor[a, a]


@jit_internal
def solve_upper(factor: Floats, vector: Floats, size: int) -> None:
    """Overwrite `vector` with the solution x of L' x = vector, where L is `factor`."""
    for a in range(size - 1, -1, -1):
        vector[a] /= factor[a, a]
        for c in range(a):
            vector[c] -= factor[a, c] * vector[a]


@jit_internal
def compute_dot(first: Floats, second: Floats, size: int) -> float:
    total = 0.0
    for a in range(size):
        total += first[a] * second[a]
    return total
