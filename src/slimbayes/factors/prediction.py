"""New rows under a factor model with typed columns, heavy tails, covariates or correlation.

Other fits use `slimbayes.predictive`, whose integrals over Gaussian noise are closed-form.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy
import xarray as xr
from scipy.special import logsumexp

from slimbayes.data.chunks import iter_chunks
from slimbayes.data.schema import Dataset
from slimbayes.exceptions import Finding
from slimbayes.factors.columns import ColumnModel
from slimbayes.factors.covariates import CovariateEncoding
from slimbayes.factors.row_posterior import RowModel
from slimbayes.likelihoods.intervals import Intervals
from slimbayes.likelihoods.mixture_sampling import draw_from_mixtures
from slimbayes.mcmc.parallel import check_cancelled
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.posterior import Posterior, Predictors
from slimbayes.predictive.checks import run_checks
from slimbayes.predictive.density import build_factor_prior
from slimbayes.predictive.equations import DrawEquations, compute_low_discrepancy_order
from slimbayes.predictive.sampling import draw_groups

# Variables times (factors + 20) times draws for each row, and bounds on the number of draws.
_MEAN_OPERATIONS, _DENSITY_OPERATIONS, _MIN_DRAWS, _MAX_DRAWS = 2**17, 2**19, 8, 64
# Importance samples for each draw, and the size of the fixed sample that they are taken from.
_SAMPLE_COUNT, _POOL_SIZE = 8, 8192
_MIN_PROPOSAL_DF = 8


def has_observation_model(posterior: Posterior) -> bool:
    """Return whether new rows of this fit need the functions of this module."""
    names = {"likelihood_parameter", "noise_probability", "covariate_effect", "factor_covariance"}
    return bool(names & {*posterior.summary, *posterior.draws})


def predict_scores_and_cells(posterior: Posterior, dataset: Dataset) -> tuple[Floats, Floats]:
    """Return the mean scores, and the values with each missing cell at its mean latent value."""
    predictor = _RowPredictor(posterior, dataset, _select_draws(posterior, _MEAN_OPERATIONS))
    scores = np.zeros((len(dataset.values), posterior.draws.sizes["factor"]))
    is_missing = np.isnan(dataset.values)
    latent = np.zeros(dataset.values.shape if is_missing.any() else 0)
    for rows, _, model in predictor.iter_models():
        mean = model.approximate_posterior().mean
        scores[rows] += mean / len(predictor.draws)
        if latent.size:
            latent[rows] += model.compute_mean(mean) / len(predictor.draws)
    if not latent.size:
        return scores, dataset.values
    cells = predictor.columns.decode(latent, predictor.columns.compute_depth(dataset.values))
    return scores, np.where(is_missing, cells, dataset.values)


def compute_log_density(posterior: Posterior, dataset: Dataset) -> tuple[Floats, Floats]:
    """Return each row's log density, by importance sampling, and its Monte Carlo standard error.

    A discrete or censored cell contributes its probability. Counts are conditional on the depth.
    """
    dataset = replace(dataset, values=np.where(dataset.intervened, np.nan, dataset.values))
    predictor = _RowPredictor(posterior, dataset, _select_draws(posterior, _DENSITY_OPERATIONS))
    proposal = _Proposal(posterior.draws.sizes["factor"])
    # The offset into the pool depends on a row's own values, and not on the other rows.
    keys = (np.abs(np.nan_to_num(dataset.values)).sum(axis=1) * 7919 % _POOL_SIZE).astype(np.int64)
    estimates = np.empty((len(predictor.draws), len(keys)))
    for rows, index, model in predictor.iter_models():
        estimates[index, rows] = proposal.integrate(model, keys[rows] + index * _SAMPLE_COUNT)
    log_density = logsumexp(estimates, axis=0) - np.log(len(estimates))
    error = np.exp(estimates - log_density).std(axis=0, ddof=1) / np.sqrt(len(estimates))
    # `log_jacobian` treats every observed cell as a density, so the others are taken out again.
    schema, indices = posterior.schema, predictor.columns.indices
    values, (lower, upper) = dataset.values[:, indices], predictor.intervals
    logarithms = np.where(
        schema.is_logged[indices], values * schema.scale[indices] + schema.center[indices], 0
    )
    is_probability = (lower < upper) & ~np.isnan(values)
    correction = np.where(is_probability, np.log(schema.scale[indices]) + logarithms, 0).sum(axis=1)
    return log_density + dataset.log_jacobian + correction, error


def draw_rows(
    rng: np.random.Generator,
    posterior: Posterior,
    n: int,
    do: Mapping[Hashable, Any],
    group: Hashable | None,
) -> pd.DataFrame:
    """Draw `n` rows at the mean of the covariates, with depths resampled from the training rows."""
    schema, variables = posterior.schema, np.arange(len(posterior.schema.names))
    fixed = schema.standardize_assignments(do)
    draws, groups = rng.integers(posterior.n_draws, size=n), draw_groups(rng, posterior, n, group)
    latent = np.empty((n, len(variables)))
    for draw in np.unique(draws):
        rows = np.flatnonzero(draws == draw)
        predictors = Predictors(
            latent[rows], groups[rows], _draw_scores(rng, posterior, draw, len(rows))
        )
        latent[rows] = posterior.compute_conditional_mean(draw, predictors, variables)
        latent[rows] += _draw_noise(rng, posterior, draw, len(rows))
    values = latent
    if "row_depth" in posterior.summary:
        depth = rng.choice(posterior.summary["row_depth"].to_numpy(), n)
        values = ColumnModel.deserialize(schema, posterior.summary).decode(latent, depth)
    values[:, list(fixed)] = list(fixed.values())
    return schema.decode(values)


def check_gaussian_cells(
    posterior: Posterior, dataset: Dataset, parameters: Mapping[str, Any]
) -> tuple[list[Finding], xr.Dataset]:
    """Run the checks of a Gaussian factor model on `RowModel.draw_gaussian_cells`."""
    rng, draw = np.random.default_rng(posterior.seed), posterior.draws.sizes["draw"] - 1
    predictor, values = (
        _RowPredictor(posterior, dataset, np.array([draw]), shrink=False),
        dataset.values.copy(),
    )
    for rows, _, model in predictor.iter_models():
        cells = model.draw_gaussian_cells(rng) - predictor.compute_covariate_term(draw, rows)
        values[rows] = np.where(np.isnan(values[rows]), np.nan, cells)
    is_exact = np.isin(np.arange(values.shape[1]), predictor.exact)
    schema = replace(posterior.schema, is_discrete=posterior.schema.is_discrete & is_exact)
    posterior = replace(posterior, schema=schema)
    findings, summaries = run_checks(posterior, replace(dataset, values=values), parameters)
    if "noise_probability" in posterior.draws:
        # Normal scores hide the skewness that calls for a logarithm.
        values[:, is_exact] = dataset.values[:, is_exact]
        raw_findings, _ = run_checks(posterior, replace(dataset, values=values), parameters)
        findings = [each for each in raw_findings if each.kind == "log"] + [
            each for each in findings if each.kind != "log"
        ]
    return findings, summaries


def _select_draws(posterior: Posterior, max_operations: int) -> Ints:
    operations = len(posterior.schema.names) * (posterior.draws.sizes["factor"] + 20)
    count = int(np.clip(max_operations // operations, _MIN_DRAWS, _MAX_DRAWS))
    return np.resize(compute_low_discrepancy_order(posterior.n_draws), count)


def _draw_scores(rng: np.random.Generator, posterior: Posterior, draw: int, n: int) -> Floats:
    shape = n, posterior.draws.sizes["factor"]
    if "factor_covariance" in posterior.draws:
        return (
            rng.standard_normal(shape)
            @ np.linalg.cholesky(posterior.get_draw("factor_covariance", draw)).T
        )
    if "factor_shape" not in posterior.draws:
        return rng.standard_normal(shape)
    indices = np.broadcast_to(posterior.get_draw("factor_shape", draw), shape)
    return draw_from_mixtures(rng, posterior.summary, indices)


def _draw_noise(rng: np.random.Generator, posterior: Posterior, draw: int, n: int) -> Floats:
    sd = posterior.get_draw("noise_sd", draw)
    noise: Floats = sd * rng.standard_normal((n, len(sd)))
    if "noise_probability" in posterior.draws:
        probability = posterior.get_draw("noise_probability", draw)
        ratio = posterior.summary["noise_variance_ratio"].to_numpy()
        component = (rng.random((*noise.shape, 1)) >= probability.cumsum(axis=1)[:, :-1]).sum(
            axis=2
        )
        noise *= np.sqrt(ratio[component] / (probability @ ratio))
    if "row_noise_degrees" in posterior.draws:
        shape = posterior.get_draw("row_noise_degrees", draw) / 2
        noise *= np.sqrt((shape - 1) / rng.standard_gamma(shape, (n, 1)))
    return noise


class _RowPredictor:
    """Builds the `RowModel` of each block of rows under each of `draws`."""

    def __init__(
        self, posterior: Posterior, dataset: Dataset, draws: Ints, shrink: bool = True
    ) -> None:
        self.posterior, self.dataset, self.draws = posterior, dataset, draws
        self.columns = ColumnModel.deserialize(posterior.schema, posterior.summary)
        self.exact = np.setdiff1d(np.arange(dataset.values.shape[1]), self.columns.indices)
        self.intervals = self.columns.compute_intervals(dataset.values)
        self.covariates = CovariateEncoding.deserialize(posterior).encode(
            dataset.covariates, len(dataset.values)
        )
        equations = DrawEquations(posterior)
        if not shrink:
            equations.retained_fraction = 1.0
        self.equations = equations.build_batch(draws)
        self.compute_priors = build_factor_prior(posterior, equations, draws)

    def iter_models(self) -> Iterator[tuple[slice, int, RowModel]]:
        """Yield a block of rows, an index into `draws`, and their model."""
        (n_rows, n_variables), size = (
            self.dataset.values.shape,
            self.posterior.draws.sizes["factor"],
        )
        for rows in iter_chunks(n_rows, max(n_variables, 16) * (size + 4) // 4):
            priors = self.compute_priors(self.dataset, rows)
            priors = np.broadcast_to(priors, (len(self.draws), rows.stop - rows.start, size, 2))
            for index in range(len(self.draws)):
                check_cancelled()
                yield rows, index, self._build_model(rows, index, priors[index])

    def compute_covariate_term(self, draw: int, rows: slice) -> Floats | float:
        if "covariate_effect" not in self.posterior.draws:
            return 0.0
        return self.covariates[rows] @ self.posterior.get_draw("covariate_effect", draw)

    def _build_model(self, rows: slice, index: int, prior: Floats) -> RowModel:
        posterior, draw, draws = self.posterior, self.draws[index], self.posterior.draws
        summary = posterior.summary.variables
        precision, mixtures = np.eye(prior.shape[1]), None
        if "factor_covariance" in draws:
            precision = np.linalg.inv(posterior.get_draw("factor_covariance", draw))
        elif (mixture_indices := self.equations.factor_mixture_index[index]).any():
            parts = (summary[f"shape_{name}"].values for name in ("weight", "mean", "sd"))
            mixtures = np.array([part[mixture_indices] for part in parts])
        probability, ratio, degrees_of_freedom = np.ones((len(self.exact), 1)), np.ones(1), np.inf
        if "noise_probability" in draws:
            probability = posterior.get_draw("noise_probability", draw)[self.exact].astype(float)
            ratio = summary["noise_variance_ratio"].values
        if "row_noise_degrees" in draws:
            degrees_of_freedom = float(posterior.get_draw("row_noise_degrees", draw))
        noise_sd = self.equations.sd[index].copy()
        noise_sd[self.exact] /= np.sqrt(probability @ ratio)
        return RowModel(
            exact=self.exact,
            censored_or_discrete=self.columns.indices,
            values=self.dataset.values[rows][:, self.exact],
            intervals=Intervals(self.intervals.lower[rows], self.intervals.upper[rows]),
            intercept=self.equations.mean[index][self.dataset.group[rows]]
            + self.compute_covariate_term(draw, rows),
            loadings=self.equations.loading[index],
            noise_sd=noise_sd,
            prior_mean=prior[..., 0],
            prior_sd=prior[..., 1],
            prior_precision=precision,
            mixtures=mixtures,
            noise_probability=probability,
            noise_variance_ratio=ratio,
            degrees_of_freedom=degrees_of_freedom,
        )


class _Proposal:
    """A fixed sample of Student t deviates for the scores and the log row weight."""

    def __init__(self, size: int) -> None:
        rng, degrees_of_freedom = np.random.default_rng(0), max(_MIN_PROPOSAL_DF, 2 * size)
        self.scores, self.log_density = np.zeros((_POOL_SIZE, size)), np.zeros(_POOL_SIZE)
        if size:
            distribution = scipy.stats.multivariate_t(np.zeros(size), df=degrees_of_freedom)
            self.scores = distribution.rvs(_POOL_SIZE, rng).reshape(_POOL_SIZE, size)
            self.log_density = distribution.logpdf(self.scores)
        self.weights = 1.2 * rng.standard_t(_MIN_PROPOSAL_DF, _POOL_SIZE)
        self.weight_log_density = scipy.stats.t.logpdf(self.weights, _MIN_PROPOSAL_DF, scale=1.2)

    def integrate(self, model: RowModel, offsets: Ints) -> Floats:
        """Estimate each row's log marginal likelihood from antithetic pairs at `offsets`."""
        posterior, log_ratios = model.approximate_posterior(), []
        root = np.linalg.cholesky(posterior.covariance)
        log_det = np.log(np.einsum("naa->na", root)).sum(axis=1)
        for sample in range(_SAMPLE_COUNT):
            index, sign = (offsets + sample // 2) % _POOL_SIZE, (-1) ** sample
            scores = posterior.mean + sign * (root @ self.scores[index, :, None])[..., 0]
            weight, log_proposal = posterior.weight, self.log_density[index] - log_det
            if model.degrees_of_freedom < np.inf:
                weight = weight * np.exp(
                    sign * self.weights[index] / np.sqrt(posterior.weight_shape)
                )
                log_proposal += self.weight_log_density[index] + 0.5 * np.log(
                    posterior.weight_shape
                )
            log_ratios.append(model.compute_log_joint(scores, weight) - log_proposal)
        result: Floats = logsumexp(log_ratios, axis=0) - np.log(_SAMPLE_COUNT)
        return result
