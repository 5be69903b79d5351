"""The base class of the network samplers: recorded draws, diagnostics and restarts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import xarray as xr

from slimbayes.dag.equation_sampler import EquationDraw
from slimbayes.dag.graph import Graph
from slimbayes.dag.lagged_dataset import LaggedDataset
from slimbayes.dag.network_data import NetworkData
from slimbayes.dag.parameter_updates import Weights, create_weights
from slimbayes.dag.posterior import (
    build_graph_summary,
    build_parameter_draws,
    describe_temperature,
    gather_weights,
    summarize_columns,
)
from slimbayes.data.schema import Dataset, Schema
from slimbayes.likelihoods.gaussian_mixture import MixtureTable
from slimbayes.likelihoods.mixture_sampling import serialize_mixtures
from slimbayes.mcmc.diagnostics import (
    Diagnostics,
    compute_mixing,
    compute_probability_errors,
    compute_shortfall,
)
from slimbayes.mcmc.driver import Draw, ModelSampler, Run, is_futile, stack_draws
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.posterior import Posterior

# The Monte Carlo error of a smaller probability is negligible, and is not computed.
MIN_MONITORED_PROBABILITY = 0.02
# Chains whose frequencies of an edge differ by more than this are in different modes.
MAX_FREQUENCY_RANGE = 0.5
# A futile run stops after this fraction of the sweeps that the limits allow.
_MIN_SPENT_FRACTION = 0.1
# Stands for an average slope that underflows, since 0 marks an absent edge.
_MIN_WEIGHT = 1e-30


@dataclass
class NetworkState:
    """One chain. `edge_counts` is the sum of its adjacency matrices over `sweep_count` sweeps."""

    graph: Graph
    weights: Weights
    edge_counts: Ints
    sweep_count: int = 0
    total_sweep_count: int = 0  # unlike `sweep_count`, never reset

    def reset_counts(self) -> None:
        """Discard the sums that were accumulated over the sweeps so far."""
        self.edge_counts[:], self.sweep_count = 0, 0


State = TypeVar("State", bound=NetworkState)


class NetworkSampler(ModelSampler[State]):
    """A subclass provides the moves over graphs."""

    #: How often the draws so far may be discarded as warm-up.
    max_restarts = 3
    #: A step may grow to this many node updates, or to `min_sweep_limit` sweeps if that is more.
    max_node_updates_per_step = 2000
    min_sweep_limit = 16

    def __init__(
        self, data: NetworkData, mixtures: MixtureTable, temperature: float = 1.0,
        autocorrelation_time: float = 1.0,
    ) -> None:  # fmt: skip
        """`data.edge_prior` must already include `temperature`."""
        self.data, self.mixtures, self.edge_prior = data, mixtures, data.edge_prior
        self.temperature, self.autocorrelation_time = temperature, autocorrelation_time
        self.restart_count = 0
        # `Diagnostics.shortfall` of each child's family, at the last `diagnose`.
        self.family_shortfalls = np.zeros(data.variable_count)

    @property
    def max_sweeps_per_step(self) -> int:
        return max(self.max_node_updates_per_step // self.data.variable_count, self.min_sweep_limit)

    def create_state(self, graph: Graph) -> NetworkState:
        shape = graph.adjacency.shape
        return NetworkState(graph, create_weights(*shape), np.zeros(shape, np.int64))

    def record(self, state: State) -> Draw:
        return self.record_weights(state.weights)

    def record_equations(self, state: State, draws: dict[int, EquationDraw]) -> Draw:
        """Record `state.weights`, with the families in `draws` replaced by their summaries."""
        graph = state.graph
        weights = Weights._make(map(np.copy, state.weights)) if draws else state.weights
        for child, draw in draws.items():
            slopes = draw.summary[1:]
            weights.coef[child], weights.coef[child, -1] = 0, draw.summary[0]
            slopes = np.where(np.abs(slopes) > _MIN_WEIGHT, slopes, _MIN_WEIGHT)
            weights.coef[child, graph.parents[child, : graph.in_degree[child]]] = slopes
            weights.sd[child] = draw.noise_sd
            weights.mixture_index[child] = draw.equation.noise.shape[1] > 1
        record = self.record_weights(weights)
        forms = np.zeros((2, len(record["weights"])), np.float32)
        for child, draw in draws.items():
            first = record["edge_indices"].searchsorted(child * graph.adjacency.shape[1])
            forms[:, first : first + len(draw.summary) - 1] = draw.form_probability
        equations = np.array(draws, object)
        return record | {"nonlinear": forms[0], "heteroscedastic": forms[1], "equations": equations}

    def record_weights(self, weights: Weights) -> Draw:
        coef, sd, mixture_index = weights
        is_edge = coef[:, :-1] != 0
        return {
            "edge_indices": is_edge.ravel().nonzero()[0],
            "weights": coef[:, :-1][is_edge],
            "intercept": coef[:, -1].copy(),
            "noise_sd": sd.copy(),
            "noise_shape": mixture_index.astype(np.int32),
        }

    def diagnose(self, states: list[State], draws: list[list[Draw]]) -> Diagnostics:
        frequencies = compute_chain_edge_frequencies(states)
        probability = frequencies.mean(axis=0)
        edges = np.flatnonzero(probability > MIN_MONITORED_PROBABILITY)
        weights = gather_weights(draws, edges)
        chain_frequencies = frequencies.reshape(len(states), -1)[:, edges]
        errors = compute_probability_errors(weights != 0, chain_frequencies)

        reverse = np.zeros_like(probability)
        reverse[:, : len(reverse)] = probability[:, : len(reverse)].T
        is_reported = ((probability + reverse >= 0.5) & (probability >= reverse)).ravel()[edges]
        has_rows = self.data.design.row_count[self.data.design.pattern] > 0
        monitored = [stack_draws(draws, name)[..., has_rows] for name in ("intercept", "noise_sd")]
        monitored.append(weights[..., is_reported])
        rhat, ess = compute_mixing(np.concatenate(monitored, axis=2), spiked=True)

        children = edges // probability.shape[1]
        owners = np.concatenate([*[np.flatnonzero(has_rows)] * 2, children[is_reported]])
        self.family_shortfalls = np.zeros(len(probability))
        np.maximum.at(self.family_shortfalls, owners, compute_shortfall(rhat, ess, 0.0))
        np.maximum.at(self.family_shortfalls, children, compute_shortfall(1.0, np.inf, errors))
        return Diagnostics(
            float(rhat.max(initial=1)), float(ess.min(initial=np.inf)),
            float(errors.max(initial=0)),
            sweeps=min(state.total_sweep_count for state in states),
        )  # fmt: skip

    def compute_step_limit(self, states: list[State], diagnostics: Diagnostics) -> int:
        budget, sweeps = self.max_steps * self.max_sweeps_per_step, diagnostics.sweeps
        required, min_spent = diagnostics.shortfall * sweeps, _MIN_SPENT_FRACTION * budget
        return 0 if is_futile(required, sweeps, min_spent, budget) else self.max_steps

    def adapt_after_diagnostics(self, states: list[State], diagnostics: Diagnostics) -> bool:
        """Adapt the proposals, and discard the draws so far if the warm-up was not over."""
        frequency_range = np.ptp(compute_chain_edge_frequencies(states), axis=0)
        self.adapt_proposals(states, diagnostics, frequency_range)
        if self.restart_count == self.max_restarts:
            return False
        if not self.should_restart(diagnostics, frequency_range):
            return False
        self.restart_count += 1
        for state in states:
            state.reset_counts()
        return True

    def adapt_proposals(
        self, states: list[State], diagnostics: Diagnostics, frequency_range: Floats
    ) -> None:
        """React to failed diagnostics. `frequency_range` is each edge's range over the chains."""

    def should_restart(self, diagnostics: Diagnostics, frequency_range: Floats) -> bool:
        """Return whether the draws so far are to be discarded."""
        return False

    def to_posterior(
        self, run: Run[State], schema: Schema, dataset: Dataset, seed: int
    ) -> Posterior:
        """Convert the finished chains of this sampler to a `Posterior`."""
        draws, edge_summary = build_parameter_draws(run.draws, self.data, len(schema.groups))
        probability = compute_chain_edge_frequencies(run.states).mean(axis=0).T
        summary = serialize_mixtures(self.mixtures) | edge_summary | summarize_columns(dataset)
        summary |= build_graph_summary(probability, draws, edge_summary, self.data, dataset)
        summary["temperature"] = (), self.temperature
        summary["autocorrelation_time"] = (), self.autocorrelation_time
        row_count = len(dataset.values)
        findings = describe_temperature(row_count, self.temperature, self.autocorrelation_time)
        if isinstance(dataset, LaggedDataset):
            summary, findings = (
                summary | dataset.time_model.serialize(),
                dataset.findings + findings,
            )
        return Posterior(
            schema, draws, xr.Dataset(summary), run.diagnostics, seed, row_count, findings=findings
        )


def compute_chain_edge_frequencies(states: Sequence[NetworkState]) -> Floats:
    """Return the (chain, child, parent) fraction of sweeps in which each edge was present."""
    return np.array([state.edge_counts / max(state.sweep_count, 1) for state in states])
