"""The columns of one linear predictor: products of features, and a kernel basis."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.lapack import dpotrf, dpstrf, dtrtri

from slimbayes.numerics.arrays import Floats, Ints, Singles
from slimbayes.numerics.jit import jit_kernel

#: The length scale of the squared-exponential kernel, in standard deviations of its inputs.
LENGTH_SCALE = 1.5
# A centre is the mean of at least this many rows, so that a saved fit holds no row of the table.
_MIN_CLUSTER_SIZE = 3
_JITTER = 1e-4
# A centre is redundant if the process has less than this variance there, given the other centres.
_MIN_CONDITIONAL_VARIANCE = 3e-5


@dataclass(frozen=True)
class Basis:
    """A column for each of `pairs`, then one for each of `centers`.

    Attributes
    ----------
    pairs : (columns, 2)
        The column is the product of these two features.
    kernel_features : (inputs,)
    centers : (columns, inputs)
        The column is the kernel between the row's `kernel_features` and this point.
    """

    pairs: Ints
    kernel_features: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    centers: Floats = field(default_factory=lambda: np.zeros((0, 0)))

    @property
    def size(self) -> int:
        return len(self.pairs) + len(self.centers)

    def list_features(self) -> Ints:
        return np.concatenate([self.pairs.ravel(), self.kernel_features])

    def build_columns(self, features: Singles, rows: Ints | None = None) -> Floats:
        """Return the (columns, rows) design; `rows` is ascending, and by default all."""
        rows = np.arange(features.shape[1]) if rows is None else rows
        columns = np.empty((self.size, len(rows)))
        fill_products(features, self.pairs, rows, columns)
        if len(self.centers):
            inputs = features[self.kernel_features].take(rows, axis=1)
            columns[len(self.pairs) :] = compute_kernel(self.centers.astype(np.float32), inputs)
        return columns


@jit_kernel
def fill_products(features: Singles, pairs: Ints, rows: Ints, columns: Floats) -> None:
    for a in range(len(pairs)):
        first, second, column = features[pairs[a, 0]], features[pairs[a, 1]], columns[a]
        if len(rows) == len(first):
            for i in range(len(rows)):
                column[i] = first[i] * second[i]
        else:
            for i in range(len(rows)):
                column[i] = first[rows[i]] * second[rows[i]]


def pair_with_constant(features: Ints) -> Ints:
    """Return the pairs whose columns are `features` themselves."""
    pairs = np.zeros((len(features), 2), np.int64)
    pairs[:, 0] = features
    return pairs


def compute_kernel(centers: NDArray[Any], inputs: NDArray[Any]) -> NDArray[Any]:
    """Return the (centres, rows) kernel between `centers` and `inputs`, (inputs, rows)."""
    exponent = centers @ inputs
    exponent -= 0.5 * np.square(centers).sum(axis=1)[:, None]
    exponent -= 0.5 * np.square(inputs).sum(axis=0)
    exponent *= 1 / LENGTH_SCALE**2
    return np.exp(exponent.clip(-60, 0, out=exponent), out=exponent)


def select_centers(inputs: Singles, max_count: int) -> Floats:
    """Return cluster means after one k-means step from evenly spaced rows of `inputs`.

    The rows are spaced in the order of a symmetric hash of their values, so that the result does
    not depend on the order of the rows or of the inputs. A pivoted Cholesky factorisation drops
    the redundant centres, which are most of them if the inputs are collinear.
    """
    order = np.argsort(np.sin(37 * inputs).sum(axis=0), kind="stable")
    seeds = inputs[:, order[np.linspace(0, len(order) - 1, max_count).astype(np.int64)]].T
    labels = (inputs.T @ seeds.T - 0.5 * np.square(seeds).sum(axis=1)).argmax(axis=1)
    sizes = np.bincount(labels, minlength=max_count)
    sums = np.column_stack([np.bincount(labels, values, max_count) for values in inputs])
    is_kept = sizes >= _MIN_CLUSTER_SIZE
    centers: Floats = sums[is_kept] / sizes[is_kept, None]
    _, pivots, rank, _ = dpstrf(compute_kernel(centers, centers.T), _MIN_CONDITIONAL_VARIANCE)
    return centers[np.sort(pivots[:rank] - 1)]


def compute_whitening(centers: Floats) -> Floats:
    """Return W such that iid coefficients on W times the kernel columns give a Nystrom GP prior."""
    covariance = compute_kernel(centers, centers.T) + _JITTER * np.eye(len(centers))
    whitening: Floats = dtrtri(dpotrf(covariance, lower=True)[0], lower=True)[0]
    return whitening
