"""Column types under which the held-out scores of several models are comparable.

A score is a density for a continuous cell and a probability for a discrete one. Scores can be
compared only if every model uses the same reference measure for each column.
"""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping
from typing import Any

from slimbayes.data.column_types import CENSORED, COUNT, REAL_TYPES, parse_column_types
from slimbayes.data.conversion import parse_log_offset
from slimbayes.data.labels import format_label
from slimbayes.data.preprocessing import prepare_dataset
from slimbayes.data.schema import Schema
from slimbayes.data.splitting import SplittableTable
from slimbayes.data.views import wrap_table
from slimbayes.exceptions import DataWarning


def resolve_column_types(
    models: Mapping[Hashable, Any], table: SplittableTable, schema: Schema
) -> dict[Hashable, dict[Any, str]]:
    """Return each model's {column: type}: those of `schema`, unless the model declares its own.

    Raise ValueError if two models would score a column under different measures.
    """
    shared = _get_column_types(schema)
    if any(parse_log_offset(model.log) is not None for model in models.values()):
        # A logged count has a density, with a point mass at its minimum.
        shared = {name: CENSORED if kind == COUNT else kind for name, kind in shared.items()}
    resolved = {
        name: _apply_own_types(name, model, table, shared) for name, model in models.items()
    }
    for name, model in models.items():
        if (views := getattr(model, "views", None)) is not None:
            members = wrap_table(table.frame, views=views).frame.columns.get_level_values(1)
            resolved[name] = {key: kind for key, kind in resolved[name].items() if key in members}
    (first, expected), *others = resolved.items()
    for name, types in others:
        for column in shared:
            if _get_measure(types.get(column)) != _get_measure(expected.get(column)):
                raise ValueError(
                    f"Column {format_label(column)} is {expected.get(column, 'not modelled')} for "
                    f"{format_label(first)} and {types.get(column, 'not modelled')} for "
                    f"{format_label(name)}, so their scores are not comparable. Give the types "
                    "once, as the column_types of compare."
                )
    return resolved


def _apply_own_types(
    name: Hashable, model: Any, table: SplittableTable, shared: dict[Any, str]
) -> dict[Any, str]:
    own = getattr(model, "column_types", None)
    if own is None:
        return shared
    try:
        declared, default = parse_column_types(own, table.frame.columns)
        types = (shared if default is None else dict.fromkeys(shared, default)) | declared
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DataWarning)
            options = {"log": model.log, "column_types": types, "allow_categorical": True}
            schema = prepare_dataset(table.frame, kind="factors", **options, **table.per_row)[0]
    except ValueError as error:
        raise ValueError(f"{format_label(name)}: {error}") from None
    return _get_column_types(schema)


def _get_column_types(schema: Schema) -> dict[Any, str]:
    return dict(zip(schema.names, schema.column_types.tolist(), strict=True))


def _get_measure(column_type: str | None) -> str | None:
    return column_type if column_type in (None, *REAL_TYPES) else "discrete"
