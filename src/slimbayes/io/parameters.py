"""Type-preserving JSON serialisation of estimator parameters, without pickle."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from slimbayes.data.frames import is_foreign_frame
from slimbayes.data.label_serialization import deserialize_labels, serialize_labels


def serialize_value(value: Any) -> Any:
    """Return numbers, strings and lists unchanged, and other types as ``{kind: content}``."""
    if isinstance(value, np.number | np.bool_):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if is_foreign_frame(value):
        return serialize_value(value.to_pandas())
    if isinstance(value, pd.DataFrame):
        columns = [column.to_numpy() for _, column in value.items()]
        return {"table": serialize_value([columns, value.index, value.columns])}
    if isinstance(value, pd.Series):
        return {"series": serialize_value([value.to_numpy(), value.index, value.name])}
    if isinstance(value, pd.Index):
        return {"index": serialize_labels(value)}
    if isinstance(value, np.ndarray):
        is_numeric = value.dtype.kind in "biuf"
        cells = value.ravel().tolist() if is_numeric else serialize_value(pd.Index(value.ravel()))
        return {"array": [cells, value.dtype.str, list(value.shape)]}
    if hasattr(value, "is_directed"):
        return {"graph": serialize_value([list(value.nodes), list(value.edges(data=True))])}
    if isinstance(value, Mapping):
        return {"dict": serialize_value([list(pair) for pair in value.items()])}
    if isinstance(value, Iterable):
        items = [serialize_value(item) for item in value]
        kinds = {tuple: "tuple", set: "set", frozenset: "set"}
        return {kinds[type(value)]: items} if type(value) in kinds else items
    return {"label": serialize_value(pd.Index([value], dtype=object))}


def deserialize_value(stored: Any) -> Any:
    """Invert `serialize_value`. Only the types listed here are built; no stored code is run."""
    if isinstance(stored, list):
        return [
            deserialize_value(item) if isinstance(item, list | dict) else item for item in stored
        ]
    if not isinstance(stored, dict):
        return stored
    [(kind, content)] = stored.items()
    if kind == "index":
        return deserialize_labels(content)
    return _BUILDERS[kind](deserialize_value(content))


def _build_table(parts: list[Any]) -> pd.DataFrame:
    columns, index, names = parts
    return pd.DataFrame(dict(enumerate(columns)), index=index).set_axis(names, axis=1)


def _build_graph(parts: list[Any]) -> Any:
    import networkx as nx

    graph = nx.DiGraph()
    graph.update(nodes=parts[0], edges=parts[1])
    return graph


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "table": _build_table,
    "series": lambda parts: pd.Series(parts[0], index=parts[1], name=parts[2]),
    "array": lambda parts: np.array(parts[0], dtype=parts[1]).reshape(parts[2]),
    "graph": _build_graph,
    "dict": dict,
    "tuple": tuple,
    "set": set,
    "label": lambda index: index[0],
}
