"""The effects that --effect requests, as tables and as sentences."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from slimbayes.cli.options import EffectOptions
from slimbayes.data.column_types import BINARY, CATEGORICAL
from slimbayes.data.labels import format_label, format_labels, normalize_names
from slimbayes.data.schema import Schema
from slimbayes.plotting.formatting import format_number


@dataclass(frozen=True)
class EffectRequest:
    """`values` is None for the quartiles, and `outcome_level` is None unless it is categorical."""

    treatment: Any
    outcome: Any
    values: tuple[Any, Any] | None
    outcome_level: Any


def resolve_effects(options: EffectOptions, schema: Schema) -> list[EffectRequest]:
    """Validate the flags against `schema`. A categorical end without a flag gives every level."""

    def locate_variable(name: str, flag: str) -> int:
        return schema.get_index(normalize_names(schema.names, [name])[0], flag)

    pairs = [
        (locate_variable(a, "--effect"), locate_variable(b, "--effect")) for a, b in options.effect
    ]
    contrasts: dict[int, list[Any]] = {}
    for name, *cells in options.treatment_values:
        index = locate_variable(name, "--treatment-values")
        low, high = (_parse_value(schema, index, cell) for cell in cells)
        if low == high:
            raise ValueError(
                f"--treatment-values needs two different values of {format_label(name)}."
            )
        contrasts.setdefault(index, []).append((low, high))
    levels: dict[int, list[Any]] = {}
    for name, cell in options.outcome_level:
        index = locate_variable(name, "--outcome-level")
        if schema.column_types[index] != CATEGORICAL:
            raise ValueError(
                f"--outcome-level is for a categorical outcome, and {format_label(name)} is "
                f"{schema.column_types[index]}."
            )
        levels.setdefault(index, []).append(_parse_value(schema, index, cell))
    for end, (role, given) in enumerate({"treatment": contrasts, "outcome": levels}.items()):
        if unused := sorted(set(given) - {pair[end] for pair in pairs}):
            raise ValueError(f"No --effect has the {role} {format_labels(schema.names[unused])}.")
    requests = []
    for treatment, outcome in dict.fromkeys(pairs):
        names = schema.names[treatment], schema.names[outcome]
        if treatment == outcome:
            raise ValueError(f"--effect names {format_label(names[0])} twice.")
        is_categorical = schema.column_types[outcome] == CATEGORICAL
        outcome_levels = levels.get(outcome, schema.levels[outcome]) if is_categorical else [None]
        values = contrasts.get(treatment) or _list_default_contrasts(schema, treatment)
        requests += [EffectRequest(*names, *each) for each in product(values, outcome_levels)]
    return requests


def _parse_value(schema: Schema, variable: int, text: str) -> Any:
    """Return the level or the number that `text` spells."""
    value = schema.standardize_value(schema.names[variable], text)
    is_level = np.isclose(schema.level_values[variable], value)
    if is_level.any():
        return schema.levels[variable].tolist()[is_level.argmax()]
    if schema.column_types[variable] in (BINARY, CATEGORICAL):
        raise ValueError(
            f"{format_label(schema.names[variable])} has the levels "
            f"{format_labels(schema.levels[variable], 12)}, not {text}."
        )
    return _decode_values(schema, variable, [value])[0]


def _decode_values(schema: Schema, variable: int, values: Any) -> list[Any]:
    rows = np.zeros((len(values), len(schema.names)))
    rows[:, variable] = values
    cells = schema.decode(rows).iloc[:, variable].tolist()
    # Rounding removes the error of standardisation, which would print 0 as 1e-17.
    decimals = 10 - int(np.log10(schema.scale[variable]))
    return [round(cell, decimals) + 0.0 if isinstance(cell, float) else cell for cell in cells]


def _list_default_contrasts(schema: Schema, treatment: int) -> list[Any]:
    if schema.column_types[treatment] not in (BINARY, CATEGORICAL):
        return [None]
    first, *others = schema.levels[treatment].tolist()
    return [(first, level) for level in others]


def build_estimate_table(
    model: Any, requests: Sequence[EffectRequest], level: float
) -> pd.DataFrame:
    posterior, records = model.posterior_, []
    for request in requests:
        estimate = model.estimate_effect(**vars(request), level=level)
        index = posterior.schema.get_index(request.treatment)
        low, high = request.values or _decode_values(
            posterior.schema, index, posterior.summary["typical_values"].to_numpy()[index]
        )
        records.append({
            "treatment": request.treatment,
            "outcome": request.outcome,
            "from": _format_value(low),
            "to": _format_value(high),
            "outcome_level": _format_value(request.outcome_level),
            **estimate,
        })  # fmt: skip
    return pd.DataFrame(records)


def _format_value(value: Any) -> str:
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def build_adjustment_table(model: Any, requests: Sequence[EffectRequest]) -> pd.DataFrame:
    pairs = dict.fromkeys((request.treatment, request.outcome) for request in requests)
    records = [(*pair, *row) for pair in pairs for row in model.get_adjustment_set(*pair).items()]
    return pd.DataFrame(records, columns=["treatment", "outcome", "variable", "probability"])


def describe_estimates(estimates: pd.DataFrame, adjustments: pd.DataFrame) -> Iterator[str]:
    """Yield a message for each pair, with its adjustment set."""
    for (treatment, outcome), rows in estimates.groupby(["treatment", "outcome"], sort=False):
        is_own = (adjustments["treatment"] == treatment) & (adjustments["outcome"] == outcome)
        listed = ", ".join(
            f"{format_label(row.variable)} ({row.probability:.2f})"
            for row in adjustments[is_own].itertuples()
        )
        first = rows.iloc[0]
        effect, lower, upper = map(format_number, first[["effect", "lower", "upper"]])
        value = f" is {effect} ({lower} to {upper})" if len(rows) == 1 else " differs by level"
        caveat = "" if first["direction_known"] else "; its direction is not established"
        yield (
            f"The effect of {format_label(treatment)} on {format_label(outcome)}{value}. A causal "
            f"path has probability {first['probability']:.2f}{caveat}. Adjustment set: "
            f"{listed or 'empty'}."
        )
