"""Notes on how a fit treated time: lags, gaps, levels, trends and seasons."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from slimbayes.data.labels import format_labels
from slimbayes.data.schema import Dataset, Schema
from slimbayes.exceptions import Finding
from slimbayes.numerics.arrays import Mask
from slimbayes.temporal.baseline import BaselineFit
from slimbayes.temporal.time_model import TimeModel
from slimbayes.temporal.timeline import Timeline


def check_remainders(schema: Schema, is_deterministic: Mask) -> None:
    if is_deterministic.any():
        raise ValueError(
            f"Nothing is left of {format_labels(schema.names[is_deterministic])} once levels, "
            "trends and seasons are removed, as for a counter of time or an age. The model already "
            "accounts for time, so leave such columns out (--ignore)."
        )


def describe_time_model(
    model: TimeModel, fit: BaselineFit, timeline: Timeline, dataset: Dataset, has_history: Mask,
    tested_lag: int | None,
) -> Iterator[Finding]:  # fmt: skip
    """`tested_lag` is the longest lag that was tested, or None if `max_lag` was given."""
    schema = model.encoding.schema
    if tested_lag is not None:
        message = (
            f"Lags up to {model.max_lag} are modelled; those up to {tested_lag} were tested. "
            "max_lag (--max-lag) sets another maximum."
        )
        yield Finding("max_lag", message, "note")
    if model.max_lag and (timeline.spacing.max() > 1 or timeline.rows.min() < 0):
        message = (
            f"The times have gaps: {np.sum(timeline.rows < 0):,} absent step(s) are imputed, and "
            f"{np.sum(timeline.spacing > 1):,} gap(s) interrupt the lags. {np.sum(~has_history):,} "
            "row(s) lack a full history, and serve only as the past of later rows."
        )
        yield Finding("time_gaps", message, "note")
    parts = [f"the level of each of {timeline.series_count:,} series"] * model.has_levels
    if len(trending := np.unique(model.encoding.variable[fit.baseline.trend.any(axis=0)])):
        parts.append(f"a trend in {format_labels(schema.names[trending])}")
    if fit.periods:
        parts.append(f"a season of {' and of '.join(f'{p:.5g}' for p in fit.periods)} steps")
    if count := len(model.dynamics.loadings):
        parts.append(f"{count} hidden driver(s) of most series")
    if parts:
        message = f"Edges describe the deviations from these baselines: {'; '.join(parts)}."
        yield Finding("baselines", message, "note")
    is_change = (np.diff(dataset.group) != 0) & (timeline.spacing[1:] > 0)
    if model.has_levels and len(schema.groups) > 1 and not is_change.any():
        message = (
            "Each series lies in one group, so the series' own levels absorb any difference "
            "between the groups' means."
        )
        yield Finding("absorbed_groups", message, "note")


def describe_held_series(schema: Schema, is_held: Mask) -> Finding:
    message = (
        f"Most series often repeat their last value ({format_labels(schema.names[is_held], 4)}), "
        "so the mechanisms are linear and are scored as Gaussian."
    )
    return Finding("held_values", message, "note")
