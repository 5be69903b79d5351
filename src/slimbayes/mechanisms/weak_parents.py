"""Linear terms for weak parents, added to the fitted equation of the strong ones.

A diffuse posterior visits thousands of families that differ only in parents of little effect.
Partial regression (Frisch-Waugh) gives their coefficients without a new non-linear fit.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from slimbayes.mechanisms.basis import pair_with_constant
from slimbayes.mechanisms.equation import ContinuousEquation
from slimbayes.mechanisms.evidence import FamilyRegression
from slimbayes.mechanisms.family_posterior import FamilyPosterior
from slimbayes.mechanisms.space import SourceSpace
from slimbayes.numerics.arrays import Ints
from slimbayes.numerics.ridge import factorize_precision


class PartialRegression:
    """The regression of a family's residual on the part of each source that its columns lack."""

    def __init__(
        self, space: SourceSpace, regression: FamilyRegression, posterior: FamilyPosterior,
        autocorrelation_time: float,
    ) -> None:  # fmt: skip
        equation, features, rows = posterior.equation, regression.features, regression.rows
        self._posterior, self._parents = posterior, np.array(regression.parents, np.int64)
        self._features = space.feature_map.start[:-1]
        if isinstance(equation, ContinuousEquation):
            location, scale = equation.compute_location_scale(features)
        else:  # a variable with few censored cells, whose latent is on the working scale
            location = equation.compute_predictors(features)[0]
            scale = np.full(len(location), np.exp(equation.coefficients[-1]))
        columns = equation.mechanism.mean_basis.build_columns(features, rows)
        sources = features[self._features].take(rows, axis=1).astype(float)
        location, scale = location[rows], scale[rows] * np.sqrt(autocorrelation_time)
        weighted = columns / scale**2
        gram = weighted @ columns.T + np.eye(len(columns))
        self._projection = np.linalg.solve(gram, weighted @ sources.T)
        partial = (sources - self._projection.T @ columns) / scale
        self._gram = partial @ partial.T
        self._moment = partial @ ((regression.target - location) / scale)

        # The derivatives of the intercept and of its own average slope in a source's coefficient.
        derivative = equation.apply_link(equation.coefficients[: len(columns)] @ columns)[1]
        step, mean = np.ones(len(sources)), sources.mean(axis=1)
        for source, column in enumerate(space.columns):
            if column.logarithm is not None:
                values = column.from_working(sources[source])
                step[source] = np.exp(-column.compute_log_jacobian(values)).mean()
                mean[source] = values.mean()
        self._slope = derivative.mean() / step
        self._intercept = sources @ derivative / len(rows) - self._slope * mean

    def add_parents(self, weak: Ints) -> FamilyPosterior:
        """Return the posterior with a linear term for each of `weak`, which are not categorical."""
        base, count = self._posterior, len(weak)
        factor = factorize_precision(self._gram[weak][:, weak], np.ones(count))
        root = np.linalg.inv(factor).T
        mean = root @ (root.T @ self._moment[weak])

        mechanism, basis = base.equation.mechanism, base.equation.mechanism.mean_basis
        first = len(basis.pairs)
        layout = np.r_[:first, basis.size : basis.size + count, first : basis.size]
        to_coefficients = np.vstack([-self._projection[:, weak], np.eye(count)])
        coefficients = np.append(base.equation.coefficients[: basis.size], np.zeros(count))
        coefficients = (coefficients + to_coefficients @ mean)[layout]
        mean_root = block_diag(base.mean_root[0], root)
        mean_root[:, -count:] = to_coefficients @ root
        pairs = np.vstack([basis.pairs, pair_with_constant(self._features[weak])])
        mechanism = replace(
            mechanism, sources=np.union1d(mechanism.sources, weak),
            mean_basis=replace(basis, pairs=pairs),
        )  # fmt: skip
        coefficients = np.append(coefficients, base.equation.coefficients[basis.size :])

        order = np.argsort(np.concatenate([[-1], self._parents, weak]))
        jacobian = block_diag(base.summary_jacobian, np.diag(self._slope[weak]))
        jacobian[0, -count:] = self._intercept[weak]
        summary = np.append(base.summary, np.zeros(count)) + jacobian @ (to_coefficients @ mean)
        return replace(
            base,
            equation=replace(base.equation, mechanism=mechanism, coefficients=coefficients),
            mean_root=mean_root[None, layout],
            summary=summary[order],
            summary_root=(jacobian @ mean_root)[order],
            form_probability=np.hstack([base.form_probability, np.zeros((2, count))])[
                :, order[1:] - 1
            ],
            summary_jacobian=jacobian[order][:, layout],
        )
