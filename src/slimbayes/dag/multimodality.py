"""Chains whose graphs differ in many edges at once, which longer sampling does not reconcile."""

from __future__ import annotations

import numpy as np

from slimbayes.data.labels import format_labels
from slimbayes.data.schema import Schema
from slimbayes.numerics.arrays import Floats, Mask

# The range of an edge's frequency over the chains, and the fraction of a graph's edges with it.
_DISTANT_MODES, _SLOW_MIXING = (0.9, 0.1), (0.7, 0.03)
_MIN_DISPUTED_COUNT = 8


def _find_disputed_edges(chain_frequencies: Floats, min_range: float, min_fraction: float) -> Mask:
    is_disputed = np.ptp(chain_frequencies, axis=0) > min_range
    edge_count = chain_frequencies.sum() / len(chain_frequencies)
    has_many = is_disputed.sum() >= max(_MIN_DISPUTED_COUNT, min_fraction * edge_count)
    return np.asarray(is_disputed & has_many)


def has_many_disputed_edges(chain_frequencies: Floats) -> bool:
    """Return whether the chains of one warm-up stage disagree on many edges."""
    return bool(_find_disputed_edges(chain_frequencies, *_SLOW_MIXING).any())


def find_distant_modes(chain_frequencies: Floats) -> Mask:
    """Return the [child, parent] edges that one chain keeps and another lacks; none if few."""
    return _find_disputed_edges(chain_frequencies, *_DISTANT_MODES)


def describe_distant_modes(schema: Schema, chain_frequencies: Floats) -> str:
    """Return the text for `Diagnostics.disagreement`, which is empty unless modes are distant."""
    counts = find_distant_modes(chain_frequencies).sum(axis=1)
    if not counts.any():
        return ""
    children = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    return (
        f"They are in different modes for {counts.sum()} edges, into "
        f"{format_labels(schema.names[children])}, and the result averages over these modes. Many "
        "dense graphs fit alike, as they do if the columns share hidden causes: try `Factors`, "
        "fewer columns, or `tiers`."
    )
