"""A table with its best linear graph, from which the searches for latents start."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from slimbayes.dag.design_matrix import DesignMatrix
from slimbayes.dag.graph import create_graph
from slimbayes.dag.imputation import initialize_missing_values
from slimbayes.dag.schedule import run_short_chain
from slimbayes.dag.search import HillClimber, rescore_graph
from slimbayes.dag.target import Target, build_target, fit_linear_pilot
from slimbayes.dag.working_data import ModelOptions, WorkingData
from slimbayes.data.schema import Dataset, Schema
from slimbayes.gp.process import GPDesign
from slimbayes.hybrid.state import LatentModel
from slimbayes.mcmc.driver import Settings
from slimbayes.numerics.arrays import Floats

#: The largest number of latents.
MAX_HIDDEN = 20
_MIN_IMPROVEMENT = 5.0  # nats


@dataclass
class LatentPilot:
    """The arguments of `build_target`, and then the options of the latents.

    `known_target` is the result of `build_target`, if the caller has it.
    """

    schema: Schema
    dataset: Dataset
    prior_probability: Floats
    options: ModelOptions
    settings: Settings
    n_hidden: int = MAX_HIDDEN
    latent_family: str = "adaptive"
    gp_design: GPDesign | None = None
    known_target: Target | None = None

    @property
    def row_count(self) -> int:
        return len(self.dataset.values)

    @property
    def working(self) -> WorkingData:
        """All rows, under linear forms."""
        return self._linear_fit[0]

    @property
    def mode(self) -> HillClimber:
        return self._linear_fit[1]

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng([self.settings.seed, 1])

    @cached_property
    def model(self) -> LatentModel:
        families = self.options.noise, self.latent_family
        return LatentModel(self.working.data, self.n_hidden, *families, self.gp_design)

    @cached_property
    def design(self) -> DesignMatrix:
        """The table, with missing cells drawn from a Gaussian that favours no structure."""
        return initialize_missing_values(self.rng, self.working.data, self.working.space.columns)

    @cached_property
    def dag_target(self) -> Target:
        arguments = self.schema, self.dataset, self.prior_probability, self.options, self.settings
        return self.known_target or build_target(*arguments)

    @cached_property
    def _linear_fit(self) -> tuple[WorkingData, HillClimber]:
        working, mode = fit_linear_pilot(
            self.schema, self.dataset, self.prior_probability, self.options, self.settings
        )
        _improve_graph(mode)
        return working, mode


def _improve_graph(mode: HillClimber) -> None:
    """Replace `mode.graph` by the end of a short chain, if that is clearly better.

    The search selects parents by least squares, and so omits weak edges that only the noise shapes
    reveal. A latent would otherwise be credited with their evidence.
    """
    prior, graph = mode.edge_prior, create_graph(mode.edge_prior, mode.graph.adjacency)
    run_short_chain(np.random.default_rng(0), mode.data, mode.local_score, prior, graph)
    rescore_graph(mode.local_score, mode.graph)
    penalty = prior.fixed_penalty + graph.neg_log_prior_odds[prior.edge_class]
    gain = prior.inverse_temperature * (graph.score.sum() - mode.graph.score.sum())
    gain += penalty[mode.graph.adjacency].sum() - penalty[graph.adjacency].sum()
    if gain > _MIN_IMPROVEMENT:
        mode.graph = graph
