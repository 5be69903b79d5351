"""The `Factors` estimator."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from sklearn.base import TransformerMixin

from slimbayes.base import Model, check_choice, check_count
from slimbayes.data.schema import Dataset, Schema
from slimbayes.exceptions import Finding
from slimbayes.factors import network_modes, prediction, regulator_prediction
from slimbayes.factors.base import FactorResults, check_prior
from slimbayes.factors.candidates import estimate_regulator_scores
from slimbayes.factors.cells import CellModel
from slimbayes.factors.columns import ColumnModel
from slimbayes.factors.covariates import CovariateEncoding
from slimbayes.factors.findings import collect_findings, report_factor_limit, report_inflation
from slimbayes.factors.limits import MAX_FACTORS, compute_max_factors
from slimbayes.factors.major_sampler import create_sampler
from slimbayes.factors.model import FactorModel, center_within_groups
from slimbayes.factors.multimodality import (
    is_multimodal,
    report_restriction,
    restrict_refuted_model,
)
from slimbayes.factors.network_links import build_network_link_table
from slimbayes.factors.pilot_subsample import draw_pilot_rows, extend_structure
from slimbayes.factors.prior_network import Regulons, compute_link_odds, match_network
from slimbayes.factors.regulator_model import has_regulator_model
from slimbayes.factors.regulator_posterior import fit_regulator_model
from slimbayes.factors.structure import select_structure
from slimbayes.factors.summaries import get_factor_correlation
from slimbayes.gp.process import GP_PRIORS, build_gp_design
from slimbayes.likelihoods.mixture_table import load_mixture_table
from slimbayes.mcmc.driver import Settings, run_chains
from slimbayes.numerics.arrays import Floats
from slimbayes.posterior import Posterior
from slimbayes.predictive.density import predict_scores_and_cells


class Factors(FactorResults, TransformerMixin, Model):
    """A sparse Bayesian factor model: x = Az + noise, with few non-zero loadings in A.

    Parameters
    ----------
    n_factors
        The maximum number of factors; those that the data do not support are left out. By default
        the number is selected from the data. With a network it counts the factors in addition to
        the regulators, and is 0 by default.
    prior
        The distribution of the scores. ``"adaptive"`` learns one for each factor; ``"laplace"``,
        ``"student"`` and ``"gaussian"`` set it. ``"gp"`` and ``"tp"`` are smooth in time, and
        need `times`.
    kernel
        For a smooth prior: ``"rbf"``, ``"matern12"``, ``"matern32"``, ``"matern52"`` or
        ``"periodic"``.
    network
        Known regulators and their targets: a table of ``source``, ``target`` and optionally a sign
        or weight, or a variables x regulators matrix. It names the factors and orients them.
    network_mode
        ``"soft"`` lets the data drop and add links; ``"fixed"`` keeps exactly those listed.
        ``"weighted"`` also fixes the loadings at the network's weights, and needs no sampling.
        ``"perturbation"`` does too, and excludes from the activities the responses that many
        variables share. ``"auto"`` takes the last if most regulators are active in few rows,
        ``"weighted"`` if the network is too large to sample, and otherwise ``"soft"``.
    sparsity
        ``"exact"`` gives each loading a probability of being exactly 0. ``"approximate"`` shrinks
        loadings towards 0, and reports the probability that one exceeds 0.1 standard deviations of
        its variable. ``"auto"`` takes the latter if the data show many small loadings, or if
        exact zeros fit badly and give several solutions.
    views
        {view: columns}, to split one table into views. X may also be {view: table} or a MuData.
    column_types
        {name: type}, or one type for all: ``"continuous"``, ``"binary"``, ``"ordinal"``,
        ``"count"`` or ``"censored"``. By default they are inferred.
    log
        True takes logarithms first, and a number c takes log(x + c).
    chains, draws
        The number of chains, and of draws from each; by default, until convergence.
    n_jobs
        The number of chains that run at once. It never changes the result.
    random_state
        The seed.
    progress
        Whether to show a progress bar; by default on a terminal and in a notebook.

    Attributes
    ----------
    loadings_, loading_probability_, variance_explained_ : DataFrame (variables, factors)
    scores_, score_sd_ : DataFrame (rows, factors)
    factor_correlation_ : DataFrame (factors, factors)
    converged_, diagnostics_
    """

    _kind = "factors"

    def __init__(
        self,
        n_factors: int | None = None,
        *,
        prior: str = "adaptive",
        kernel: str = "rbf",
        network: Any = None,
        network_mode: str = "auto",
        sparsity: str = "auto",
        views: Any = None,
        column_types: Any = None,
        log: bool | float = False,
        chains: int = 4,
        draws: int | None = None,
        n_jobs: int | None = -1,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self.n_factors = n_factors
        self.prior = prior
        self.kernel = kernel
        self.network = network
        self.network_mode = network_mode
        self.sparsity = sparsity
        self.views = views
        self.column_types = column_types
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
        times: Any = None,
        series: Any = None,
        covariates: Any = None,
        layer: str | None = None,
    ) -> Self:
        """Sample the posterior.

        Parameters
        ----------
        X
            Rows x variables, in which cells may be missing.
        y
            Ignored.
        groups
            A batch or condition for each row, or the name of its column. Each has its own
            intercepts, so the factors describe what varies within groups.
        times, series
            For a smooth prior: the time or coordinates of each row, and the subject that it
            belongs to; as values or names of columns.
        covariates
            Numeric or categorical values for each row, or the names of their columns. Their linear
            effects on every variable are modelled, so that the factors do not describe them.
        layer
            The layer of an AnnData to read.
        """
        self._check_options(times, series)
        return self._fit(
            X,
            views=self.views,
            column_types=self.column_types,
            groups=groups,
            times=times,
            series=series,
            covariates=covariates,
            layer=layer,
        )

    def transform(
        self,
        X: Any,
        *,
        groups: Any = None,
        times: Any = None,
        series: Any = None,
        covariates: Any = None,
        layer: str | None = None,
    ) -> Floats:
        """The posterior mean scores of the rows of X, on the scale of `scores_`.

        Columns are matched by name, and cells may be missing.
        `groups`, `times`, `series`, `covariates` and `layer` are as in `fit`.
        """
        rows = self._encode_rows(
            X, groups=groups, times=times, series=series, covariates=covariates, layer=layer
        )
        return self._predict_scores_and_cells(rows)[0]

    def fit_transform(
        self,
        X: Any,
        y: Any = None,
        *,
        groups: Any = None,
        times: Any = None,
        series: Any = None,
        covariates: Any = None,
        layer: str | None = None,
    ) -> Floats:
        """Fit to X, and transform it; `y` is ignored.

        `groups`, `times`, `series`, `covariates` and `layer` are as in `fit`.
        """
        per_row = {
            "groups": groups,
            "times": times,
            "series": series,
            "covariates": covariates,
            "layer": layer,
        }
        return self.fit(X, y, **per_row).transform(X, **per_row)

    def impute(
        self,
        X: Any,
        *,
        groups: Any = None,
        times: Any = None,
        series: Any = None,
        covariates: Any = None,
        layer: str | None = None,
    ) -> pd.DataFrame:
        """The modelled columns of X, with each missing cell set to its posterior mean.

        A discrete cell gets the level or count of its mean latent value. Under `log`, the mean is
        that of the logarithm.
        `groups`, `times`, `series`, `covariates` and `layer` are as in `fit`.
        """
        rows = self._encode_rows(
            X, groups=groups, times=times, series=series, covariates=covariates, layer=layer
        )
        return self._fitted.schema.decode(self._predict_scores_and_cells(rows)[1], rows.index)

    @property
    def factor_correlation_(self) -> pd.DataFrame:
        """Factors x factors: the posterior mean correlation of the scores over the rows."""
        return get_factor_correlation(self._fitted)

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[Any]:
        """The names of the factors; `input_features` is ignored."""
        return np.array([str(name) for name in self._fitted.labels["factor"]], dtype=object)

    def network_links(self, level: float = 0.9) -> pd.DataFrame:
        """Classify each link of the prior network, and list those that the data added.

        Parameters
        ----------
        level
            The probability mass of the intervals.

        Returns
        -------
        DataFrame
            The columns of `loadings`, with ``listed``, the network's weight or 0, and ``status``:
            *supported* or *opposed* if the link has the listed sign or the other one with
            probability 0.95; *dropped* if it is more likely absent; *added* if it was not listed
            but is more likely present; otherwise *undecided*.
        """
        return build_network_link_table(self._fitted, level)

    def _check_options(self, times: Any, series: Any) -> None:
        check_prior(self.prior, self.kernel, times, series)
        network_modes.check_network_mode(self.get_params())
        check_choice("sparsity", self.sparsity, ("auto", "exact", "approximate"))
        if self.sparsity == "approximate" and (self.network is not None or self.prior in GP_PRIORS):
            raise ValueError(
                "sparsity='approximate' cannot be combined with a network or a smooth prior."
            )
        if self.n_factors is not None:
            check_count("n_factors", self.n_factors, int(self.network is None), MAX_FACTORS)

    def _sample_posterior(self, schema: Schema, rows: Dataset, settings: Settings) -> Posterior:
        max_regulators = network_modes.compute_regulator_limit(rows, self.get_params())
        regulons, findings = match_network(self.network, schema.names, max_regulators)
        settings.report("Counting factors", 0.0)
        columns = ColumnModel.fit(schema, rows.values)
        covariates = CovariateEncoding.fit(rows.covariates, rows.group)
        posterior = None
        if network_modes.can_fix_weights(self.get_params()):
            design = covariates.encode(rows.covariates, len(rows.values))
            posterior = fit_regulator_model(
                self.network_mode, regulons, columns, rows, design, settings.seed
            )
        if posterior:
            _store_encodings(posterior, rows, columns, covariates)
        else:
            posterior = self._run_sampler(rows, columns, covariates, regulons, settings)
        findings += [*posterior.findings, *collect_findings(posterior, rows)]
        return replace(posterior, findings=tuple(findings))

    def _run_sampler(
        self,
        rows: Dataset,
        columns: ColumnModel,
        covariates: CovariateEncoding,
        regulons: Regulons,
        settings: Settings,
    ) -> Posterior:
        requested = self.n_factors if self.network is None else self.n_factors or 0
        max_factors, is_binding = compute_max_factors(rows, len(regulons.regulators), requested)
        model, cells = self._build_model(rows, columns, covariates, regulons)
        named = estimate_regulator_scores(model, regulons.signs)
        rng = np.random.default_rng(settings.seed)
        select = partial(
            select_structure,
            rng,
            max_factors=max_factors,
            is_count_given=requested is not None,
        )
        structure = None
        if self.sparsity != "exact" and (subsample := draw_pilot_rows(rng, model, rows)):
            pilot = self._build_model(subsample, columns, covariates, regulons)
            structure = select(*pilot, np.empty((0, len(subsample.values))), sparsity="approximate")
            structure = extend_structure(structure, model, cells, max_factors)
        structure = structure or select(model, cells, named, sparsity=self.sparsity)
        findings: list[Finding] = []
        while True:
            sampler = create_sampler(structure, regulons)
            run = run_chains(sampler, settings)
            posterior = sampler.to_posterior(run, columns.schema, rows, settings.seed)
            _store_encodings(posterior, rows, columns, covariates)
            may_restrict = self.sparsity == "auto" and is_multimodal(
                structure, posterior, requested
            )
            checks = self._run_checks(posterior, rows)[0] if may_restrict else []
            if not (restricted := restrict_refuted_model(model, structure, checks)):
                break
            model, structure = restricted, select(restricted, cells, named, sparsity="approximate")
            findings = [report_restriction(not structure.model.has_mixtures)]
        if structure.inflation > 1:
            findings.append(report_inflation(structure.inflation))
        if is_binding and posterior.draws.sizes["factor"] == len(named) + max_factors:
            findings.append(report_factor_limit(max_factors, requested is not None))
        return replace(posterior, findings=tuple(findings))

    def _build_model(
        self, rows: Dataset, columns: ColumnModel, covariates: CovariateEncoding, regulons: Regulons
    ) -> tuple[FactorModel, CellModel]:
        data = center_within_groups(rows.values, rows.group, columns.schema.variable_view)
        observations, data = columns.build_observations(rows.values, data)
        design = covariates.encode(rows.covariates, len(rows.values))
        cells = CellModel(data.table, observations, columns.is_binary, columns.is_count, design)
        is_smooth = self.prior in GP_PRIORS
        model = FactorModel(
            data=data,
            mixtures=load_mixture_table("gaussian" if is_smooth else self.prior),
            link_odds=compute_link_odds(regulons, self.network_mode),
            design=build_gp_design(rows, self.prior, self.kernel) if is_smooth else None,
            cells=cells if columns.likelihoods or design.size else None,
        )
        return model, cells

    def _predict_scores_and_cells(self, rows: Dataset) -> tuple[Floats, Floats]:
        if has_regulator_model(self._fitted):
            return regulator_prediction.predict_scores_and_cells(self._fitted, rows)
        if prediction.has_observation_model(self._fitted):
            return prediction.predict_scores_and_cells(self._fitted, rows)
        return predict_scores_and_cells(self._fitted, rows)

    def _compute_log_density(self, rows: Dataset) -> tuple[Floats, Floats]:
        if has_regulator_model(self._fitted):
            return regulator_prediction.compute_log_density(self._fitted, rows)
        if prediction.has_observation_model(self._fitted):
            return prediction.compute_log_density(self._fitted, rows)
        return super()._compute_log_density(rows)

    def _draw_rows(
        self, rng: np.random.Generator, n: int, do: Mapping[Hashable, Any], group: Hashable | None
    ) -> pd.DataFrame:
        if has_regulator_model(self._fitted):
            return regulator_prediction.draw_rows(rng, self._fitted, n, do, group)
        if prediction.has_observation_model(self._fitted):
            return prediction.draw_rows(rng, self._fitted, n, do, group)
        return super()._draw_rows(rng, n, do, group)

    def _run_checks(self, posterior: Posterior, rows: Dataset) -> tuple[list[Finding], xr.Dataset]:
        if has_regulator_model(posterior):
            return regulator_prediction.check_skewness(posterior, rows, self.get_params())
        if prediction.has_observation_model(posterior):
            return prediction.check_gaussian_cells(posterior, rows, self.get_params())
        return super()._run_checks(posterior, rows)


def _store_encodings(
    posterior: Posterior, rows: Dataset, columns: ColumnModel, covariates: CovariateEncoding
) -> None:
    posterior.summary.update(columns.serialize(rows.values))
    covariates.store_in(posterior)
