"""Edge and loading tables with the extra columns that figures and the report need."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import shortest_path

from slimbayes.dag.effects import build_effect_table
from slimbayes.dag.summaries import build_edge_table
from slimbayes.data.labels import find_indices
from slimbayes.factors.summaries import build_link_table, compute_variance_explained
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.plotting.edge_curves import LINEAR, SIGNED_SHAPES, get_edge_curves
from slimbayes.posterior import Posterior

DEFAULT_LEVEL, DEFAULT_THRESHOLD, HIGH_PROBABILITY = 0.9, 0.5, 0.95


def list_edges(
    posterior: Posterior, min_probability: float = DEFAULT_THRESHOLD, level: float = DEFAULT_LEVEL
) -> pd.DataFrame:
    """Return the edge table with derived columns, by decreasing link probability and |weight|.

    `shape` classifies each edge's curve, and `has_sign` tells whether it rises or falls throughout.
    `source` and `source_index` refer to `posterior.unrolled`, where they are `source_variable` at
    its `lag`.
    """
    table = build_edge_table(posterior.unrolled, min_probability, level)
    table = add_index_columns(posterior.unrolled, add_probability_columns(table))
    table["lag"], table["source_variable"] = divmod(
        table["source_index"], len(posterior.schema.names)
    )
    table = table[table["lag"] <= posterior.max_lag]
    shapes = list(map(get_edge_curves(posterior.unrolled).classify_shape, table.itertuples()))
    table = table.assign(shape=shapes, has_sign=np.isin(shapes, SIGNED_SHAPES))
    magnitude = abs(table["weight"] * table["standardization"])
    return table.iloc[np.lexsort((-magnitude, -table["link_probability"].round(2)))]


def add_probability_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Add `link_probability`, the sum over both directions, and `displayed_probability`.

    The latter is that of the directed edge if `direction_known`, and of the link otherwise.
    """
    total = (table["probability"] + table["reverse_probability"]).clip(upper=1)
    is_known = table["direction_known"].astype(bool)
    return table.assign(
        link_probability=total,
        direction_known=is_known,
        displayed_probability=table["probability"].where(is_known, total),
    )


def add_index_columns(posterior: Posterior, table: pd.DataFrame) -> pd.DataFrame:
    """Add `source_index`, `target_index`, and the multiplier `standardization` of each weight."""
    names, scale = posterior.schema.names, posterior.schema.scale
    source, target = find_indices(names, table["source"]), find_indices(names, table["target"])
    return table.assign(
        source_index=source, target_index=target, standardization=scale[source] / scale[target]
    )


def list_loadings(posterior: Posterior, min_probability: float) -> pd.DataFrame:
    """Return the loadings that reach `min_probability`, ordered as in `list_edges`."""
    probability = posterior.summary["loading_probability"].to_numpy()
    variable, factor = np.nonzero(probability >= min_probability)
    magnitude = abs(posterior.summary["loading_mean"].to_numpy()[variable, factor])
    order = np.lexsort((-magnitude, -probability[variable, factor].round(2)))
    return tabulate_loadings(posterior, variable[order], factor[order], DEFAULT_LEVEL)


def tabulate_loadings(
    posterior: Posterior, variable: Ints, factor: Ints, level: float
) -> pd.DataFrame:
    """Return loadings with the columns of `list_edges`. Factors are indexed after the variables."""
    table = build_link_table(posterior, variable, factor, level)
    return table.assign(
        reverse_probability=np.nan,
        link_probability=table["probability"],
        displayed_probability=table["probability"],
        direction_known=True,
        shape=LINEAR,
        has_sign=True,
        lag=0,
        source_index=len(posterior.schema.names) + factor,
        source_variable=len(posterior.schema.names) + factor,
        target_index=variable,
        standardization=1 / posterior.schema.scale[variable],
    )


def list_total_effects(
    posterior: Posterior, min_probability: float, level: float, source: Any, target: Any
) -> pd.DataFrame:
    """Return total effects as a link table; `has_sign` is false if an edge on a path has none."""
    table = build_effect_table(posterior, min_probability, level, source=source, target=target)
    table = add_index_columns(posterior, table.rename(columns={"effect": "weight"}))
    edges, size = (
        list_edges(posterior, min(min_probability, DEFAULT_THRESHOLD)),
        len(posterior.schema.names),
    )
    edges = edges[edges["lag"] == 0]
    ends = edges["source_index"].to_numpy(), edges["target_index"].to_numpy()
    has_path = np.isfinite(shortest_path(csr_matrix((np.ones(len(edges)), ends), (size, size))))
    tails, heads = (end[~edges["has_sign"].to_numpy(bool)] for end in ends)
    is_unsigned = has_path[:, tails].astype(np.float32) @ has_path[heads] > 0
    has_sign = ~is_unsigned[table["source_index"], table["target_index"]]
    return table.assign(direction_known=True, has_sign=has_sign)


def concatenate_links(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Empty tables are skipped, since they would change the dtypes of the result."""
    return pd.concat([table for table in tables if len(table)] or tables[:1], ignore_index=True)


def get_node_names(posterior: Posterior) -> pd.Index:
    """Return the names of the variables, followed by those of the factors."""
    labels = [*posterior.schema.names, *get_factor_names(posterior)]
    return pd.Index(labels, object, tupleize_cols=False)


def get_factor_names(posterior: Posterior) -> pd.Index:
    return posterior.labels.get("factor", pd.Index([]))


def find_reported_factors(posterior: Posterior) -> Ints:
    """Return the indices of the factors that the summary and the report count.

    In a model with edges, a hidden cause counts only if it has a link of probability 0.5 or more.
    """
    if not (posterior.has_edges and posterior.has_factors):
        return np.arange(len(get_factor_names(posterior)))
    probability = posterior.summary["loading_probability"].to_numpy()
    return np.flatnonzero((probability >= DEFAULT_THRESHOLD).any(axis=0))


def compute_variance_fractions(posterior: Posterior) -> Floats:
    """Return the fraction of variance that each factor explains, averaged over the variables."""
    return np.asarray(compute_variance_explained(posterior).mean(), float)


def has_verdicts(posterior: Posterior) -> bool:
    """Whether `classify_factors` applies: it compares the factors of several complete chains."""
    diagnostics = posterior.diagnostics
    return "factor_rhat" in posterior.summary and diagnostics.chains > 1 and not diagnostics.partial


def require_edges(posterior: Posterior) -> None:
    if not posterior.has_edges:
        raise ValueError("reference needs a fit with edges: DAG or Hybrid.")
