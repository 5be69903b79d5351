"""New rows and checks under a fit whose loadings are fixed at the network's weights."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from slimbayes.data.column_types import CONTINUOUS
from slimbayes.data.labels import format_labels
from slimbayes.data.schema import Dataset
from slimbayes.exceptions import Finding
from slimbayes.factors.columns import ColumnModel
from slimbayes.factors.covariates import CovariateEncoding
from slimbayes.factors.regulator_posterior import compute_latent_values, load_regulator_model
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.posterior import Posterior, Predictors
from slimbayes.predictive.checks import run_checks
from slimbayes.predictive.sampling import draw_groups


def predict_scores_and_cells(posterior: Posterior, dataset: Dataset) -> tuple[Floats, Floats]:
    """Return the mean scores, and the values with each missing cell at its mean latent value."""
    model, mean = load_regulator_model(posterior), _compute_row_means(posterior, dataset)
    columns = ColumnModel.deserialize(posterior.schema, posterior.summary)
    rows = model.condition_on(compute_latent_values(columns, dataset.values) - mean)
    mean += model.compute_mean(rows.latent)
    cells = columns.decode(mean, columns.compute_depth(dataset.values))
    return rows.score_mean, np.where(np.isnan(dataset.values), cells, dataset.values)


def compute_log_density(posterior: Posterior, dataset: Dataset) -> tuple[Floats, Floats]:
    """Return each row's multivariate t log density, and its Monte Carlo error of 0."""
    _require_continuous_columns(posterior, "score_samples")
    values = np.where(dataset.intervened, np.nan, dataset.values)
    values -= _compute_row_means(posterior, dataset)
    log_density = load_regulator_model(posterior).condition_on(values).log_density
    return log_density + dataset.log_jacobian, np.zeros(len(values))


def draw_rows(
    rng: np.random.Generator,
    posterior: Posterior,
    n: int,
    do: Mapping[Hashable, Any],
    group: Hashable | None,
) -> pd.DataFrame:
    """Draw `n` rows at the mean of the covariates."""
    _require_continuous_columns(posterior, "sample")
    schema, values = posterior.schema, load_regulator_model(posterior).draw_rows(rng, n)
    values += _compute_group_means(posterior, values, draw_groups(rng, posterior, n, group))
    for index, value in schema.standardize_assignments(do).items():
        values[:, index] = value
    return schema.decode(values)


def check_skewness(
    posterior: Posterior, dataset: Dataset, parameters: Mapping[str, Any]
) -> tuple[list[Finding], xr.Dataset]:
    """Report columns that need a logarithm. The other checks assume independent residuals."""
    # Without the regulators' scores, the checks need no matrix of variables by regulators.
    marginal = replace(posterior, draws=posterior.draws.drop_vars("loading"))
    findings, _ = run_checks(marginal, dataset, parameters)
    return [finding for finding in findings if finding.kind == "log"], xr.Dataset()


def _compute_group_means(posterior: Posterior, values: Floats, groups: Ints) -> Floats:
    variables = np.arange(values.shape[1])
    return posterior.compute_conditional_mean(0, Predictors(values, groups), variables)


def _compute_row_means(posterior: Posterior, dataset: Dataset) -> Floats:
    mean = _compute_group_means(posterior, dataset.values, dataset.group)
    if "covariate_effect" in posterior.draws:
        covariates = CovariateEncoding.deserialize(posterior).encode(dataset.covariates, len(mean))
        mean += covariates @ posterior.get_draw("covariate_effect", 0)
    return mean


def _require_continuous_columns(posterior: Posterior, method: str) -> None:
    typed = posterior.schema.names[posterior.schema.column_types != CONTINUOUS]
    if len(typed):
        raise ValueError(
            f"With loadings fixed at the network's weights, {method} needs continuous columns, and "
            f"{format_labels(typed)} are of other types. Fit with network_mode='soft' or "
            "column_types='continuous'."
        )
