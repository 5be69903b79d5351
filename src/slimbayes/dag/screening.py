"""Score-test screening of absent edges, under the fitted noise distribution of the child."""

from __future__ import annotations

import numpy as np

from slimbayes.dag.design_matrix import DesignMatrix, append_intercept
from slimbayes.dag.linear_score import factorize_family
from slimbayes.dag.order_moves import project_out_parents
from slimbayes.likelihoods.gaussian_mixture import MixtureTable
from slimbayes.likelihoods.mixture_evidence import fill_gradients
from slimbayes.likelihoods.mixture_regression import compute_dot_product, fill_residual
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.numerics.jit import jit_kernel


@jit_kernel
def fill_score_test_gains(
    design: DesignMatrix, mixtures: MixtureTable, child: int, parents: Ints, coef: Floats,
    sd: float, mixture_index: int, out: Floats,
) -> None:  # fmt: skip
    """Fill `out` with half of Rao's score statistic for each column as an additional parent.

    It has more power than a least-squares test when the noise is heavy-tailed or skewed.
    """
    pattern, columns = design.pattern[child], design.columns
    covariance, row_mask = design.covariance[pattern], design.row_mask[pattern]
    residual, gradient = np.empty_like(columns[0]), np.empty_like(columns[0])
    fill_residual(columns, columns[child], append_intercept(columns, parents), coef, sd, residual)
    fill_gradients(mixtures, mixture_index, residual, row_mask, gradient, np.empty_like(gradient))
    total = compute_dot_product(gradient, columns[-1])
    for c in range(len(out)):
        out[c] = compute_dot_product(gradient, columns[c]) - total * design.center[pattern, c]
    factor = factorize_family(covariance, parents, child)
    variances = project_out_parents(covariance, factor, parents, out)
    sum_of_squares = compute_dot_product(gradient, gradient)
    sum_of_squares -= total * total / design.row_count[pattern]
    for c in range(len(out)):
        out[c] = out[c] ** 2 / (2 * sum_of_squares * variances[c]) if variances[c] > 1e-9 else 0.0
