"""The likelihood of each non-continuous column, and the depth of each row for counts."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from slimbayes.data.chunks import iter_chunks
from slimbayes.data.column_types import BINARY, CENSORED, CONTINUOUS, COUNT
from slimbayes.data.schema import Schema
from slimbayes.factors.cell_updates import Observations
from slimbayes.factors.cells import build_observations
from slimbayes.factors.tables import CenteredData
from slimbayes.likelihoods.censored import CensoredLikelihood
from slimbayes.likelihoods.count import CountLikelihood
from slimbayes.likelihoods.intervals import Intervals, Likelihood
from slimbayes.likelihoods.ordinal import OrdinalLikelihood
from slimbayes.mcmc.parallel import check_cancelled
from slimbayes.numerics.arrays import Floats, Ints

# With fewer count columns in a view, their total is signal and not sequencing depth.
MIN_DEPTH_COLUMNS = 20
# If all of a group's cells are unbounded on one side, its flat intercept has no proper posterior.
# Their latent values are then bounded this far from the other end of the interval.
_MAX_SEPARATION = 5.0


@dataclass(frozen=True)
class ColumnModel:
    """The `Likelihood` of each variable that is not continuous, by its index in the schema."""

    schema: Schema
    likelihoods: dict[int, Likelihood]

    @classmethod
    def fit(cls, schema: Schema, values: Floats) -> ColumnModel:
        """Estimate thresholds, rates and dispersions from the marginal distributions."""
        model, view = cls(schema, {}), schema.variable_view
        depth = model.compute_depth(values)
        for i in np.flatnonzero(schema.column_types != CONTINUOUS).tolist():
            check_cancelled()
            if schema.column_types[i] == CENSORED:
                model.likelihoods[i] = CensoredLikelihood(*schema.limits[i])
            elif schema.column_types[i] == COUNT:
                units = schema.center[i], schema.scale[i]
                model.likelihoods[i] = CountLikelihood.fit(values[:, i], depth[:, view[i]], *units)
            else:
                model.likelihoods[i] = OrdinalLikelihood.fit(values[:, i], schema.level_values[i])
        return model

    @classmethod
    def deserialize(cls, schema: Schema, summary: xr.Dataset) -> ColumnModel:
        likelihoods: dict[int, Likelihood] = {}
        if "likelihood_parameter" not in summary:
            return cls(schema, likelihoods)
        for i in np.flatnonzero(schema.column_types != CONTINUOUS).tolist():
            parameters = summary.variables["likelihood_parameter"].values[i]
            if schema.column_types[i] == CENSORED:
                likelihoods[i] = CensoredLikelihood(*schema.limits[i])
            elif schema.column_types[i] == COUNT:
                rate, size = parameters[:2]
                likelihoods[i] = CountLikelihood(rate, size, schema.center[i], schema.scale[i])
            else:
                levels = schema.level_values[i]
                likelihoods[i] = OrdinalLikelihood(levels, parameters[: len(levels) - 1])
        return cls(schema, likelihoods)

    def serialize(self, values: Floats) -> dict[str, Any]:
        """Return the summary variables: thresholds or (rate, size), and the training depths."""
        if not self.likelihoods:
            return {}
        width = max(2, *(len(levels) - 1 for levels in self.schema.levels))
        parameters = np.full((len(self.schema.names), width), np.nan)
        for i, likelihood in self.likelihoods.items():
            if isinstance(likelihood, CountLikelihood):
                parameters[i, :2] = likelihood.rate, likelihood.size
            elif isinstance(likelihood, OrdinalLikelihood):
                parameters[i, : len(likelihood.thresholds)] = likelihood.thresholds
        return {
            "likelihood_parameter": (("variable", "likelihood_parameter_index"), parameters),
            "row_depth": (("row", "view"), self.compute_depth(values)),
        }

    @property
    def indices(self) -> Ints:
        return np.array(list(self.likelihoods), np.int64)

    def compute_depth(self, values: Floats) -> Floats:
        """Return (rows, views): each row's total count over the training mean of that total.

        Both totals cover the observed cells only. The depth is 1 in a view with few count columns.
        """
        schema, view = self.schema, self.schema.variable_view
        members = (view[:, None] == np.arange(view.max() + 1)) & (schema.column_types == COUNT)[
            :, None
        ]
        members &= members.sum(axis=0) >= MIN_DEPTH_COLUMNS
        depth = np.ones((len(values), members.shape[1]))
        for rows in iter_chunks(*values.shape) if members.any() else ():
            expected = ~np.isnan(values[rows]) @ (members * schema.center[:, None])
            excess = np.nan_to_num(values[rows]) @ (members * schema.scale[:, None])
            depth[rows] += excess / (expected + 0.5)
        return depth

    def compute_intervals(self, values: Floats, dtype: Any = np.float64) -> Intervals:
        """Return the latent intervals (rows, `indices`) of standardised `values`."""
        depth, view = self.compute_depth(values), self.schema.variable_view
        lower, upper = np.empty((2, len(self.likelihoods), len(values)), dtype)
        for column, (i, likelihood) in enumerate(self.likelihoods.items()):
            check_cancelled()
            intervals = likelihood.compute_intervals(values[:, i], depth[:, view[i]])
            lower[column], upper[column] = intervals
        return Intervals(lower.T, upper.T)

    def decode(self, latent: Floats, depth: Floats) -> Floats:
        """Return the standardised cells that `latent` (rows, variables) produces."""
        values, view = latent.copy(), self.schema.variable_view
        for i, likelihood in self.likelihoods.items():
            values[:, i] = likelihood.decode(latent[:, i], depth[:, view[i]])
        return values

    def build_observations(
        self, values: Floats, data: CenteredData
    ) -> tuple[Observations, CenteredData]:
        """Return the observed cells for the sampler, and `data` with their centres and scales.

        The latent variables of levels and counts are already standard, so they are not rescaled.
        """
        is_standard = ~np.isin(self.schema.column_types, (CONTINUOUS, CENSORED))
        center, scale = np.where(is_standard, 0, data.center), np.where(is_standard, 1, data.scale)
        lower, upper = (bound.T for bound in self.compute_intervals(values, np.float32))
        group = data.table.group
        for low, high, i in zip(lower, upper, self.likelihoods, strict=True):
            for bound in (low, high):
                bound[:] = (bound - center[group, i]) / scale[i]
            has_lower, has_upper = (np.bincount(group, np.isfinite(b)) > 0 for b in (low, high))
            if not (has_lower.all() and has_upper.all()):
                low[:], high[:] = (
                    np.where(has_lower[group], low, np.minimum(high, 0) - _MAX_SEPARATION),
                    np.where(has_upper[group], high, np.maximum(low, 0) + _MAX_SEPARATION),
                )
        is_exact = self.schema.column_types == CONTINUOUS
        observations = build_observations(data.table, is_exact, lower, upper)
        return observations, replace(data, center=center, scale=scale)

    @property
    def is_binary(self) -> Any:
        return self.schema.column_types == BINARY

    @property
    def is_count(self) -> Any:
        return self.schema.column_types == COUNT
