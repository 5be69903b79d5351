"""Total effects in a linear model: sums of weight products over directed paths."""

from __future__ import annotations

import numpy as np

from slimbayes.numerics.arrays import Ints, Singles
from slimbayes.numerics.jit import jit_kernel


@jit_kernel
def fill_total_effects(
    weights: Singles, source: Ints, target: Ints, treatments: Ints, out: Singles
) -> None:
    """Add the effect of `treatments[k]` on each variable to `out[draw, variable, k]`, initially 0.

    `weights` is (draws, edges), with 0 for an absent edge. The edges are sorted by `source`. Each
    draw is traversed in topological order, by Kahn's algorithm.
    """
    variable_count = out.shape[1]
    edge_starts = np.searchsorted(source, np.arange(variable_count + 1))
    in_degree, stack = np.zeros(variable_count, np.int64), np.empty(variable_count, np.int64)
    node_effects = np.empty(len(treatments), np.float32)
    for draw in range(len(weights)):
        for e in range(len(source)):
            in_degree[target[e]] += weights[draw, e] != 0
        depth = 0
        for node in range(variable_count):
            if in_degree[node] == 0:
                stack[depth] = node
                depth += 1
        while depth:
            depth -= 1
            node = stack[depth]
            for k in range(len(treatments)):
                node_effects[k] = out[draw, node, k] + (treatments[k] == node)
            for e in range(edge_starts[node], edge_starts[node + 1]):
                weight, child = weights[draw, e], target[e]
                if weight != 0:
                    child_effects = out[draw, child]
                    for k in range(len(treatments)):
                        # A weight can be NaN, which must not reach a variable without a path.
                        child_effects[k] += weight * node_effects[k] if node_effects[k] != 0 else 0
                    in_degree[child] -= 1
                    if in_degree[child] == 0:
                        stack[depth] = child
                        depth += 1
