"""Simulation-based calibration (Talts et al. 2018) of `DAG.fit`, with linear and spline mechanisms.

python -m benchmarks.studies.calibration [REPLICATES]

Graphs come from the model's prior. Its BIC terms imply unit-information priors on the weights, and
the curves are random sinusoids, so calibration is expected to be approximate.
"""

import sys
import warnings
from dataclasses import dataclass
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd

import slimbayes as sb
from slimbayes.numerics.arrays import Floats

VARIABLE_COUNT, ROW_COUNT, LEVEL = 4, 150, 0.8
_POPULATION_SIZE, _EFFECTS_PER_REPLICATE, _STEP = 20_000, 2, 1e-4
_NOISE_FAMILIES = "normal", "laplace", "gumbel", "uniform"


@dataclass(frozen=True)
class Network:
    """A term is slope * z + amplitude * sin(z + phase), for the standardised parent z.

    The matrices are [source, target], and `noise` is (population rows, variables).
    """

    slope: Floats
    amplitude: Floats
    phase: Floats
    noise: Floats
    scale: Floats

    @classmethod
    def draw(cls, rng: np.random.Generator, has_curves: bool) -> "Network":
        shape = VARIABLE_COUNT, VARIABLE_COUNT
        adjacency = np.ones(shape, bool)
        while not nx.is_directed_acyclic_graph(nx.DiGraph(adjacency)):
            adjacency = (rng.random(shape) < rng.random()) & ~np.eye(VARIABLE_COUNT, dtype=bool)
        families = rng.choice(_NOISE_FAMILIES, VARIABLE_COUNT)
        noise = np.column_stack([getattr(rng, name)(size=_POPULATION_SIZE) for name in families])
        slope, amplitude = adjacency * rng.normal(size=(2, *shape))
        network = cls(
            slope, 1.5 * has_curves * amplitude, rng.uniform(0, 2 * np.pi, shape),
            (noise - noise.mean(axis=0)) / noise.std(axis=0), np.ones(VARIABLE_COUNT),
        )  # fmt: skip
        for _ in range(VARIABLE_COUNT):  # each pass fixes the scales of one more generation
            network.scale[:] = network.simulate().std(axis=0)
        return network

    @property
    def graph(self) -> nx.DiGraph:
        return nx.DiGraph(self.slope != 0)

    def compute_term(self, source: int, target: int, values: Floats) -> Floats:
        z, edge = values / self.scale[source], (source, target)
        term: Floats = self.slope[edge] * z + self.amplitude[edge] * np.sin(z + self.phase[edge])
        return term

    def simulate(self, treatment: int = -1, value: float = 0.0) -> Floats:
        """Return the population, with `treatment` set to `value` if it is given."""
        values, graph = self.noise.copy(), self.graph
        for target in nx.topological_sort(graph):
            for source in graph.predecessors(target):
                values[:, target] += self.compute_term(source, target, values[:, source])
            if target == treatment:
                values[:, target] = value
        return values


def evaluate_replicate(
    seed: int, has_curves: bool, **options: Any
) -> dict[str, tuple[float, float, int]]:
    """Return each statistic's sum of errors, its variance under calibration, and its term count."""
    rng = np.random.default_rng([seed, has_curves])
    network = Network.draw(rng, has_curves)
    rows = network.simulate()[:ROW_COUNT]
    model = sb.DAG(chains=2, draws=50, n_jobs=1, random_state=seed, **options)
    model.fit(rows)
    coverage = {
        "weight coverage": _cover_weights(model, network, rows),
        "effect coverage": _cover_effects(rng, model, network),
    }
    return _compare_graphs(model, network) | {
        name: (sum(hits) - LEVEL * len(hits), LEVEL * (1 - LEVEL) * len(hits), len(hits))
        for name, hits in coverage.items()
    }


def _compare_graphs(model: sb.DAG, network: Network) -> dict[str, tuple[float, float, int]]:
    """Compare two linear statistics of the true graph with their posterior distributions."""
    posterior, probability = model.posterior_, model.edge_probability_.to_numpy()
    ends = tuple(posterior.summary[f"edge_{end}"].to_numpy() for end in ("source", "target"))
    is_present, error = posterior.pooled("weight") != 0, (network.slope != 0) - probability
    # Agreement is negative if the probabilities are too close to 0 and 1.
    contrasts = {"edge count": np.ones_like(error), "edge agreement": 2 * probability - 1}
    return {
        name: ((contrast * error).sum(), (is_present @ contrast[ends]).var(), 1)
        for name, contrast in contrasts.items()
    }


def _cover_weights(model: sb.DAG, network: Network, rows: Floats) -> list[bool]:
    hits = []
    for edge in model.edges(level=LEVEL).itertuples():
        if network.slope[edge.source, edge.target]:
            values = rows[:, edge.source] + np.array([[0], [_STEP]])
            low, high = network.compute_term(edge.source, edge.target, values).mean(axis=1)
            hits.append(edge.lower <= (high - low) / _STEP <= edge.upper)
    return hits


def _cover_effects(rng: np.random.Generator, model: sb.DAG, network: Network) -> list[bool]:
    """An estimate is conditional on a path, so only true paths that the fit reports are scored."""
    paths = model.effects(0.5)
    pairs = zip(paths.source, paths.target, strict=True)
    true_pairs = [pair for pair in pairs if nx.has_path(network.graph, *pair)]
    hits = []
    for treatment, outcome in rng.permutation(true_pairs)[:_EFFECTS_PER_REPLICATE].tolist():
        values = np.quantile(network.simulate()[:, treatment], [0.25, 0.75])
        low, high = (network.simulate(treatment, value)[:, outcome].mean() for value in values)
        estimate = model.estimate_effect(treatment, outcome, values, level=LEVEL)
        hits.append(estimate["lower"] <= high - low <= estimate["upper"])
    return hits


def run_calibration(replicate_count: int, has_curves: bool, **options: Any) -> pd.DataFrame:
    """Return each statistic's number of terms, mean error and z score.

    The standard error is the larger of that under calibration and that between replicates.
    """
    replicates = [evaluate_replicate(k, has_curves, **options) for k in range(replicate_count)]
    error, variance, count = np.array([list(each.values()) for each in replicates]).T
    standard_error = np.sqrt(np.maximum(variance.mean(axis=1), error.var(axis=1)) * replicate_count)
    columns = {
        "terms": count.sum(axis=1).astype(int),
        "mean error": error.sum(axis=1) / count.sum(axis=1),
        "z": error.sum(axis=1) / standard_error,
    }
    return pd.DataFrame(columns, list(replicates[0]))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    replicate_count = int(sys.argv[1]) if sys.argv[1:] else 200
    print(f"Coverage errors are relative to {LEVEL:.0%}.")
    for has_curves, temperature in ((False, "auto"), (True, 1), (True, "auto")):
        print(f"\n{'Spline' if has_curves else 'Linear'} mechanisms, temperature={temperature}")
        print(run_calibration(replicate_count, has_curves, temperature=temperature).round(3))
