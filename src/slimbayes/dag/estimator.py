"""The estimator of a causal network."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd

from slimbayes.base import check_choice, check_count
from slimbayes.dag.base import NetworkModel
from slimbayes.dag.confounding import can_model_latents, describe_evidence, detect_confounding
from slimbayes.dag.precompilation import start_precompilation
from slimbayes.dag.sampler import GraphSampler
from slimbayes.dag.target import build_target
from slimbayes.dag.working_data import ModelOptions
from slimbayes.data.constraints import EdgeConstraints
from slimbayes.data.schema import Dataset, Schema
from slimbayes.likelihoods.mixture_table import FAMILIES
from slimbayes.mcmc.driver import Settings, run_chains
from slimbayes.posterior import Posterior


class DAG(NetworkModel):
    """The posterior over causal networks, in which each variable depends on its parents and noise.

    If the residuals point to a hidden common cause, the posterior includes it, and `check` names
    its variables.

    Parameters
    ----------
    search : {"graph", "factor"}
        Sample over graphs, or find orders through a square factor model and keep the best one.
    noise : {"adaptive", "laplace", "student", "gaussian"}
        The distribution of each variable's noise. By default it is learned.
    mechanism : {"adaptive", "linear"}
        By default each family's form is learned: linear, splines, interactions, varying scale.
        It is linear with search="factor", and with "laplace" or "student" noise.
    temperature : "auto" or float
        The log evidence of a graph is divided by it. By default it grows with the misfit and the
        serial correlation of a pilot fit; 1 gives the plain posterior.
    confounding : {"auto", "none"}
        "none" assumes that there is no hidden cause. So do a fixed `temperature`, `order` or
        `structure`, and linear mechanisms.
    max_lag : int, optional
        The longest delay of an edge, in steps. By default there are no lags without `times`, and
        with them the maximum is learned.
    column_types
        {name: type}, or one type for all columns: "continuous", "binary", "ordinal",
        "categorical", "count" or "censored". By default they are inferred.
    required, forbidden
        Edges that the graph must have, and must lack: (source, target) pairs, or a table. With
        lags they may be (source, target, lag); a forbidden pair is otherwise absent at every lag.
    tiers
        Lists of names, early to late. A later tier never causes an earlier one.
    edge_prior
        The prior probability of an edge: a number, or a table of source, target and probability.
        Where none is given, the density of the graph is learned.
    order
        Every name, from first cause to last effect, if the order is known.
    structure
        Every edge, if the graph is known; only the weights are then fitted.
    log
        True takes logarithms first; a number c takes log(x + c).
    chains, draws
        The number of chains, and of draws from each; by default, until the chains agree.
    n_jobs
        Chains that run at once. It never changes the result.
    random_state
        The seed.
    progress
        Whether to show a progress bar; by default on a terminal and in a notebook.

    Attributes
    ----------
    edge_probability_, weights_ : DataFrame [source, target]
    order_ : list
    temperature_ : float
    max_lag_ : int
    column_types_ : Series
    candidate_orders_ : DataFrame
    converged_, diagnostics_
    """

    def __init__(
        self,
        *,
        search: str = "graph",
        noise: str = "adaptive",
        mechanism: str = "adaptive",
        temperature: float | str = "auto",
        confounding: str = "auto",
        max_lag: int | None = None,
        column_types: Any = None,
        required: Any = None,
        forbidden: Any = None,
        tiers: Any = None,
        edge_prior: Any = None,
        order: Any = None,
        structure: Any = None,
        log: bool | float = False,
        chains: int = 4,
        draws: int | None = None,
        n_jobs: int | None = -1,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self.search = search
        self.noise = noise
        self.mechanism = mechanism
        self.temperature = temperature
        self.confounding = confounding
        self.max_lag = max_lag
        self.column_types = column_types
        self.required = required
        self.forbidden = forbidden
        self.tiers = tiers
        self.edge_prior = edge_prior
        self.order = order
        self.structure = structure
        self.log = log
        self.chains = chains
        self.draws = draws
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.progress = progress

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        groups: Any = None,
        interventions: Any = None,
        times: Any = None,
        series: Any = None,
        layer: str | None = None,
    ) -> Self:
        """Sample the posterior.

        Parameters
        ----------
        X
            Rows by variables: a pandas or Polars table, an array, or AnnData. Cells may be missing.
        y
            Ignored.
        groups
            A label for each row, or the name of a column. A group may change any variable's
            mean, scale or slopes.
        interventions
            {group: variables} names the targets of experiments, which may be hard or soft or change
            their activity. A boolean table like X marks cells that were set from outside.
        times
            A number or a date for each row, or the name of a column. Trends and seasons are then
            removed. With `max_lag` and no `times`, the rows are taken to be in time order.
        series
            The subject of each row, or the name of a column. Each subject has its own level of
            every variable, and no lag crosses from one to another.
        layer
            The layer of an AnnData object to model, instead of its X.
        """
        check_choice("search", self.search, ("graph", "factor"))
        check_choice("noise", self.noise, FAMILIES)
        check_choice("mechanism", self.mechanism, ("adaptive", "linear"))
        check_choice("confounding", self.confounding, ("auto", "none"))
        self._parse_temperature()
        if self.max_lag is not None:
            check_count("max_lag", self.max_lag, 0, np.inf)
        row_order = None
        if self.max_lag or times is not None or series is not None:
            row_order = "consecutive" if self.max_lag and times is None else "exchangeable"
            if self.search == "factor":
                raise ValueError('search="factor" takes no max_lag, times or series.')
        return self._fit(
            X, groups=groups, interventions=interventions, times=times, series=series, layer=layer,
            column_types=self.column_types, allow_categorical=self.search == "graph",
            row_order=row_order,
        )  # fmt: skip

    def _arrange_rows(self, schema: Schema, rows: Dataset) -> tuple[Schema, Dataset]:
        if not self.max_lag and rows.times is None and schema.series.empty:
            return schema, rows
        from slimbayes.temporal.preparation import prepare_lagged_dataset

        return prepare_lagged_dataset(schema, rows, self.max_lag, is_dag=True)

    def _sample_posterior(self, schema: Schema, dataset: Dataset, settings: Settings) -> Posterior:
        is_adaptive = self.mechanism == "adaptive" and self.search == "graph"
        is_adaptive &= self.noise in ("adaptive", "gaussian")
        has_changes = self.search == "graph"
        options = ModelOptions(self.noise, is_adaptive, self._parse_temperature(), has_changes)
        arguments = schema, dataset, self._build_constraints(schema, dataset), options, settings
        if self.search == "factor":
            from slimbayes.dag.factor_search.search import search_through_factors

            return search_through_factors(*arguments, sample_network)
        is_given = self.structure is not None or self.order is not None
        is_default = is_adaptive and options.temperature is None and not is_given
        return sample_network(*arguments, allows_latents=is_default and self.confounding == "auto")

    @property
    def candidate_orders_(self) -> pd.DataFrame:
        """With search="factor": the orders tried, best first, with their counts and scores."""
        from slimbayes.dag.factor_search.search import build_candidate_order_table

        return build_candidate_order_table(self._fitted)


def sample_network(
    schema: Schema, dataset: Dataset, constraints: EdgeConstraints, options: ModelOptions,
    settings: Settings, allows_latents: bool = False,
) -> Posterior:  # fmt: skip
    """Sample the posterior over the graphs that `constraints` allow.

    With `allows_latents`, the target includes latent confounders if the residuals point to them.
    """
    start_precompilation(settings.n_jobs)
    arguments = schema, dataset, constraints.probability, options, settings
    target, findings = build_target(*arguments), []
    if allows_latents and (evidence := detect_confounding(target)):
        if not can_model_latents(schema, dataset, evidence):
            findings = describe_evidence(schema, evidence)
        else:
            from slimbayes.hybrid import confounded_dag  # a plain fit imports none of this
            from slimbayes.hybrid.pilot import LatentPilot

            pilot = LatentPilot(*arguments, known_target=target)
            # Latents can absorb any misfit, so they count only if they remove it.
            is_searched = evidence.is_searched
            if posterior := confounded_dag.sample_with_latents(pilot, is_searched, must_fit=True):
                return confounded_dag.describe_confounding(posterior)
    sampler = GraphSampler(target)
    posterior = sampler.to_posterior(run_chains(sampler, settings), schema, dataset, settings.seed)
    return replace(posterior, findings=(*findings, *posterior.findings))
