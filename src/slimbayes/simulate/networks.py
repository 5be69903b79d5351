"""Simulate causal networks."""

from __future__ import annotations

from dataclasses import dataclass, replace

import networkx as nx
import numpy as np
import pandas as pd
from numpy.random import Generator
from numpy.typing import ArrayLike

from slimbayes.numerics.arrays import Floats, Ints, Mask
from slimbayes.simulate.common import (
    Seed,
    build_edge_list,
    check_argument,
    create_names,
    draw_noise,
    draw_signed_uniform,
    mask_cells,
    standardize_columns,
)
from slimbayes.simulate.mechanisms import MECHANISMS, draw_mechanism


@dataclass(frozen=True)
class NetworkProblem:
    """Rows from a causal network, with the true parameters.

    Attributes
    ----------
    data : (rows, variables)
    weights : (source, target)
        Non-zero for each true edge. Under a non-linear mechanism, the slope of the target's mean,
        averaged over the rows; it is near 0 for a U shape.
    loadings : (variables, hidden causes)
    scores : (rows, hidden causes)
    interventions : (rows, variables)
        True where an experiment set the cell. Pass it to ``fit``, or pass `groups` and `targets`.
    groups : (rows,)
        ``"observed"``, or the experiment that the row belongs to.
    """

    data: pd.DataFrame
    weights: pd.DataFrame
    loadings: pd.DataFrame
    scores: pd.DataFrame
    interventions: pd.DataFrame
    groups: pd.Series

    @property
    def edges(self) -> pd.DataFrame:
        """The true edges, as a table of source, target and weight."""
        return build_edge_list(self.weights)

    @property
    def targets(self) -> dict[str, list[str]]:
        """The variables that each experiment set."""
        is_intervened = self.interventions.groupby(self.groups).any()
        return {group: list(row.index[row]) for group, row in is_intervened.iterrows() if row.any()}

    @property
    def confounded(self) -> pd.DataFrame:
        """Which pairs of variables share a hidden cause."""
        is_child = (self.loadings != 0).astype(float)
        return (is_child @ is_child.T > 0) & ~np.eye(len(is_child), dtype=bool)

    def wrong_edges(self, probability: ArrayLike) -> int:
        """The number of missed, false or reversed edges where `probability` is above 0.5."""
        differs = (np.asarray(probability) > 0.5) != (self.weights.to_numpy() != 0)
        return int(np.count_nonzero(differs | differs.T) // 2)


def dag(
    n_variables: int = 10,
    n_rows: int = 500,
    *,
    graph: str = "random",
    mechanism: str = "linear",
    edges_per_variable: float = 2.0,
    noise: str = "mixed",
    n_hidden: int = 0,
    hidden_children: int = 3,
    batch_effect: bool = False,
    n_experiments: int = 0,
    missing: float = 0.0,
    random_state: Seed = None,
) -> NetworkProblem:
    """Draw a causal network and rows from it.

    Parameters
    ----------
    n_variables, n_rows
        The size of the table.
    graph
        ``"random"``: an Erdős-Rényi graph, with weights of magnitude 0.3 to 1. ``"hubs"``:
        preferential attachment. ``"dense"``: the protocol of Shimizu et al. (2006), where
        half of the graphs are complete; the published tables pair it with ``noise="power"``.
    mechanism
        ``"linear"``. ``"additive"``: a sum of smooth random functions, one of each parent; a
        quarter of them are U-shaped. ``"interaction"``: also products of such functions of two
        parents. ``"heteroscedastic"``: additive, and the noise sd depends on the parents.
    edges_per_variable
        The mean number of parents, unless the graph is dense.
    noise
        ``"gaussian"``, ``"laplace"``, ``"student"``, ``"uniform"``, ``"gumbel"``,
        ``"exponential"``, ``"bimodal"``, ``"power"``, or ``"mixed"`` for any of them per variable.
    n_hidden, hidden_children
        The number of latent confounders, which act linearly, and of children of each.
    batch_effect
        Add a latent confounder of 80% of the variables.
    n_experiments
        Half of the rows are split between this many interventions, each on one variable.
    missing
        The probability that a cell is missing.
    random_state
        The seed.
    """
    check_argument(n_variables >= 2, "n_variables must be at least 2")
    check_argument(0 <= n_experiments <= n_variables, "n_experiments must be from 0 to n_variables")
    check_argument(
        not n_hidden or hidden_children <= n_variables, "hidden_children exceeds n_variables"
    )
    check_argument(
        mechanism in MECHANISMS,
        f"mechanism must be one of {', '.join(MECHANISMS)}, not {mechanism!r}",
    )
    check_argument(mechanism == "linear" or n_rows >= 3, "a non-linear mechanism needs n_rows >= 3")
    rng = np.random.default_rng(random_state)
    noise_sd = rng.uniform(*((0.5, 1.5) if graph == "dense" else (0.7, 1.4)), n_variables)
    weights = _draw_weights(rng, graph, noise_sd, edges_per_variable)
    child_counts = [hidden_children] * n_hidden + [round(0.8 * n_variables)] * batch_effect
    loadings = np.zeros((n_variables, len(child_counts)))
    for column, count in zip(loadings.T, child_counts, strict=True):
        column[rng.permutation(n_variables)[:count]] = draw_signed_uniform(rng, 0.7, 1.3, count)
    scores = draw_noise(rng, noise, n_rows, len(child_counts))
    noise_values = draw_noise(rng, noise, n_rows, n_variables) * noise_sd
    inputs = noise_values + scores @ loadings.T

    names = create_names("x", n_variables)
    permutation = rng.permutation(n_variables)
    weights, loadings = weights[np.ix_(permutation, permutation)], loadings[permutation]
    is_intervened = _draw_interventions(rng, n_rows, n_variables, n_experiments)
    inputs = np.where(
        is_intervened, rng.normal(2.0, 1.0, is_intervened.shape), inputs[:, permutation]
    )
    if mechanism == "linear":
        values = _propagate_linear(weights, inputs, is_intervened)
    else:
        values, weights = _propagate_nonlinear(
            rng, mechanism, weights, inputs, noise_values[:, permutation], is_intervened
        )
    problem = _build_network_problem(names, weights, values, is_intervened, loadings, scores)
    return replace(problem, data=mask_cells(rng, problem.data, missing))


def from_weights(
    weights: pd.DataFrame,
    n_rows: int = 500,
    *,
    noise_sd: ArrayLike = 1.0,
    noise: str = "mixed",
    random_state: Seed = None,
) -> NetworkProblem:
    """Draw rows from a given linear network.

    Parameters
    ----------
    weights
        An acyclic [source, target] matrix.
    noise_sd
        One number, or one for each row of `weights`.
    n_rows, noise, random_state
        As in `dag`.
    """
    check_argument(
        set(weights.index) == set(weights.columns),
        "weights must have the same labels in its index and columns",
    )
    rng = np.random.default_rng(random_state)
    size = len(weights)
    permutation = rng.permutation(size)
    names = weights.index[permutation]
    inputs = (draw_noise(rng, noise, n_rows, size) * np.asarray(noise_sd))[:, permutation]
    matrix, is_intervened = (
        weights.loc[names, names].to_numpy(float),
        np.zeros((n_rows, size), bool),
    )
    values = _propagate_linear(matrix, inputs, is_intervened)
    return _build_network_problem(
        names, matrix, values, is_intervened, np.zeros((size, 0)), inputs[:, :0]
    )


def _draw_weights(
    rng: Generator, graph: str, noise_sd: Floats, edges_per_variable: float
) -> Floats:
    """Draw an upper triangular [source, target] weight matrix."""
    size = len(noise_sd)
    if graph == "dense":
        return _draw_dense_weights(rng, noise_sd)
    check_argument(
        graph in ("random", "hubs"), f"graph must be random, hubs or dense, not {graph!r}"
    )
    adjacency = np.zeros((size, size), bool)
    if graph == "random":
        adjacency = np.triu(rng.random((size, size)) < 2 * edges_per_variable / (size - 1), 1)
    else:
        attachment = np.ones(size)
        for child in range(1, size):
            count = min(child, int(edges_per_variable + rng.random()))
            parents = rng.choice(
                child, count, replace=False, p=attachment[:child] / attachment[:child].sum()
            )
            adjacency[parents, child] = True
            attachment[parents] += 2
    return np.where(adjacency, draw_signed_uniform(rng, 0.3, 1.0, adjacency.shape), 0.0)


def _draw_dense_weights(rng: Generator, noise_sd: Floats) -> Floats:
    """Draw Gaussian weights, scaled so that the sum of a variable's parent terms has sd 0.5-1.5."""
    size = len(noise_sd)
    max_parents = size if rng.integers(2) else rng.integers(1, 6)
    weights, mixing = np.zeros((size, size)), np.diag(noise_sd)
    for child in range(1, size):
        parents = rng.choice(child, min(child, max_parents), replace=False)
        raw = rng.standard_normal(len(parents))
        parent_mixing = mixing[:, parents] @ raw
        multiplier = rng.uniform(0.5, 1.5) / np.linalg.norm(parent_mixing)
        weights[parents, child] = multiplier * raw
        mixing[:, child] += multiplier * parent_mixing
    return weights


def _draw_interventions(rng: Generator, n_rows: int, n_variables: int, count: int) -> Mask:
    is_intervened = np.zeros((n_rows, n_variables), bool)
    if count:
        treated = np.arange(n_rows // 2, n_rows)
        experiment = np.arange(len(treated)) * count // len(treated)
        is_intervened[treated, rng.permutation(n_variables)[experiment]] = True
    return is_intervened


def _list_families(weights: Floats) -> list[tuple[int, Ints]]:
    """Return each variable that has parents, with those parents, in topological order."""
    graph = nx.DiGraph(weights)
    check_argument(nx.is_directed_acyclic_graph(graph), "weights must have no cycle")
    families = ((child, np.flatnonzero(weights[:, child])) for child in nx.topological_sort(graph))
    return [(child, parents) for child, parents in families if len(parents)]


def _propagate_linear(weights: Floats, inputs: Floats, is_intervened: Mask) -> Floats:
    """Add the parents' terms to the exogenous `inputs`, except in intervened cells."""
    values = inputs.copy()
    for child, parents in _list_families(weights):
        values[:, child] += ~is_intervened[:, child] * (
            values[:, parents] @ weights[parents, child]
        )
    return values


def _propagate_nonlinear(
    rng: Generator, kind: str, weights: Floats, inputs: Floats, noise: Floats, is_intervened: Mask
) -> tuple[Floats, Floats]:
    """Return the values under random mechanisms, and the [source, target] average slopes.

    `noise` is the part of `inputs` that a varying scale multiplies.
    """
    values, slopes = inputs.copy(), np.zeros(weights.shape)
    for child, parents in _list_families(weights):
        mechanism = draw_mechanism(rng, kind, values[:, parents], weights[parents, child])
        is_free = ~is_intervened[:, child]
        values[:, child] += is_free * (
            mechanism.mean + (mechanism.noise_scale - 1) * noise[:, child]
        )
        slopes[parents, child] = mechanism.slopes[is_free].mean(axis=0)
    return values, slopes


def _build_network_problem(
    names: pd.Index,
    weights: Floats,
    values: Floats,
    is_intervened: Mask,
    loadings: Floats,
    scores: Floats,
) -> NetworkProblem:
    """Standardise `values`, convert the parameters to those units, and label everything."""
    sd, hidden_names = values.std(axis=0), create_names("h", loadings.shape[1])
    experiment = np.array([f"set {name}" for name in names])[is_intervened.argmax(axis=1)]
    return NetworkProblem(
        data=pd.DataFrame(standardize_columns(values), columns=names),
        weights=pd.DataFrame(weights * np.outer(sd, 1 / sd), names, names),
        loadings=pd.DataFrame(loadings / sd[:, None], names, hidden_names),
        scores=pd.DataFrame(scores, columns=hidden_names),
        interventions=pd.DataFrame(is_intervened, columns=names),
        groups=pd.Series(np.where(is_intervened.any(axis=1), experiment, "observed"), name="group"),
    )
