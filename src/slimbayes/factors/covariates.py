"""Encoding of covariates as standardised design columns, for training rows and new rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from slimbayes.data.labels import as_index, find_indices, format_label, format_labels, format_row
from slimbayes.data.number_parsing import parse_numbers
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.posterior import Posterior

MAX_COVARIATE_LEVELS, MAX_DESIGN_COLUMNS = 50, 200


@dataclass(frozen=True)
class CovariateEncoding:
    """One design column for each numeric covariate, and one for each level of the others.

    Attributes
    ----------
    names, levels : (design columns,)
        The covariate of each design column, and its level as text; "" if it is numeric.
    """

    names: pd.Index
    levels: pd.Index
    center: Floats
    scale: Floats

    @classmethod
    def fit(cls, frame: pd.DataFrame | None, group: Ints) -> CovariateEncoding:
        names: list[Any] = []
        levels: list[str] = []
        if frame is not None and frame.columns.has_duplicates:
            raise ValueError(f"covariates has repeated names: {format_labels(frame.columns)}.")
        for name, column in () if frame is None else frame.items():
            column_levels = _find_levels(name, column)
            names, levels = names + [name] * len(column_levels), levels + column_levels
        if len(names) > MAX_DESIGN_COLUMNS:
            raise ValueError(
                f"covariates need {len(names):,} design columns, and the limit is "
                f"{MAX_DESIGN_COLUMNS}. Use fewer, or give a batch label as groups (--group)."
            )
        raw = cls(as_index(names), as_index(levels), np.zeros(len(names)), np.ones(len(names)))
        design = raw.encode(frame, len(group))
        within_sd = pd.DataFrame(design).groupby(group).std(ddof=0).max().to_numpy()
        is_varying = pd.Series(within_sd > 0).groupby(pd.factorize(raw.names)[0]).transform("any")
        if not is_varying.all():
            raise ValueError(
                f"The covariate {format_labels(raw.names[~is_varying.to_numpy()].unique())} is "
                "constant, or constant within every group, so its effect is not identified. "
                "Leave it out of covariates."
            )
        scale = np.where(raw.levels == "", design.std(axis=0), 1.0)
        return cls(raw.names, raw.levels, design.mean(axis=0), scale)

    @classmethod
    def deserialize(cls, posterior: Posterior) -> CovariateEncoding:
        if "covariate" not in posterior.labels:
            return cls(as_index([]), as_index([]), np.empty(0), np.empty(0))
        labels, summary = posterior.labels, posterior.summary
        center, scale = (summary[f"covariate_{name}"].to_numpy() for name in ("center", "scale"))
        return cls(labels["covariate"], labels["covariate_level"], center, scale)

    def store_in(self, posterior: Posterior) -> None:
        """Add the labels and summary variables that `deserialize` reads."""
        if len(self.names):
            posterior.labels.update(covariate=self.names, covariate_level=self.levels)
            posterior.summary["covariate_center"] = ("covariate", self.center)
            posterior.summary["covariate_scale"] = ("covariate", self.scale)

    def encode(self, frame: pd.DataFrame | None, row_count: int) -> Floats:
        """Return the design matrix (rows, design columns) of `frame`."""
        design = np.empty((row_count, len(self.names)))
        names = self.names.unique()
        if names.empty:
            return design
        assert frame is not None
        indices = find_indices(frame.columns, names)
        if isinstance(frame.columns, pd.RangeIndex) and frame.shape[1] == len(names):
            indices = np.arange(len(names))
        if (indices < 0).any():
            raise ValueError(f"covariates lacks {format_labels(names[indices < 0])}.")
        for name, index in zip(names, indices, strict=True):
            is_own = self.names == name
            design[:, is_own] = _encode_column(name, frame.iloc[:, index], self.levels[is_own])
        return (design - self.center) / self.scale


def _find_levels(name: Any, column: pd.Series) -> list[str]:
    is_categorical = isinstance(column.dtype, pd.CategoricalDtype) or column.dtype.kind == "b"
    if not is_categorical and not len(parse_numbers(column)[1]):
        return [""]
    levels = sorted(set(column.dropna().astype(str).str.strip()) - {""})
    if len(levels) > MAX_COVARIATE_LEVELS:
        raise ValueError(
            f"The covariate {format_label(name)} is not numeric and has {len(levels):,} levels; "
            f"the limit is {MAX_COVARIATE_LEVELS}. Give it as numbers, or as groups (--group)."
        )
    return levels or [""]


def _encode_column(name: Any, column: pd.Series, levels: pd.Index) -> Floats:
    if levels[0] == "":
        design, expected = parse_numbers(column)[0][:, None], "a finite number"
        is_valid = np.isfinite(design[:, 0])
    else:
        text = column.astype(str).str.strip().where(column.notna(), "").to_numpy(object)
        design = (text[:, None] == levels.to_numpy(object)).astype(float)
        is_valid, expected = design.any(axis=1), f"one of {format_labels(levels)}"
    if not is_valid.all():
        row = int(is_valid.argmin())
        raise ValueError(
            f"The covariate {format_label(name)} is {format_label(column.iloc[row])} in "
            f"{format_row(column.index, row)}; expected {expected}. Fill it in, or drop the row."
        )
    return design
