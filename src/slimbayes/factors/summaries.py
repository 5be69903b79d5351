"""Tables of factors, with the user's labels and units.

Reported loadings refer to scores of variance 1 over the training rows. The scores of a draw have
standard deviation ``score_scale``, if the model stores it.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from slimbayes.data.chunks import iter_chunks
from slimbayes.data.labels import format_labels
from slimbayes.exceptions import Finding
from slimbayes.mcmc.intervals import check_probability, summarize_nonzero_draws
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.posterior import Posterior

# A factor is prior-dominated if the data explain less than this fraction of its scores' variance.
_MIN_DATA_FRACTION = 0.5
MAX_FACTOR_RHAT, MIN_STABILITY = 1.1, 0.98


def get_mean_loadings(posterior: Posterior) -> pd.DataFrame:
    means = posterior.summary["loading_mean"].to_numpy()
    return _label_by_variable(posterior, means * posterior.schema.scale[:, None])


def get_loading_probability(posterior: Posterior) -> pd.DataFrame:
    return _label_by_variable(posterior, posterior.summary["loading_probability"].to_numpy())


def get_scores(posterior: Posterior, name: str = "score_mean") -> pd.DataFrame:
    values, labels = posterior.summary[name].to_numpy(), posterior.labels
    return pd.DataFrame(values, labels["row"], labels["factor"], copy=True)


def get_score_sd(posterior: Posterior) -> pd.DataFrame:
    return get_scores(posterior, "score_sd")


def compute_variance_explained(posterior: Posterior) -> pd.DataFrame:
    """Return fractions of each variable's variance, net of groups, covariates and parents.

    The variance that correlated factors explain jointly is split by their squared loadings.
    """
    mean, summary = posterior.summary["loading_mean"].to_numpy(), posterior.summary
    if "variance_explained" in summary:
        return _label_by_variable(posterior, summary["variance_explained"].to_numpy())
    square = np.zeros(mean.shape)
    for draw, scale in zip(posterior.pooled("loading"), _get_score_scales(posterior), strict=True):
        square += (draw * scale) ** 2 / posterior.n_draws
    correlation = np.asarray(summary.get("score_correlation", np.eye(mean.shape[1])))
    noise_variance = (posterior.pooled("noise_sd") ** 2).mean(axis=0)
    return _label_by_variable(
        posterior, split_explained_variance(mean, square, correlation, noise_variance)
    )


def split_explained_variance(
    mean: Floats, square: Floats, correlation: Floats, noise_variance: Floats
) -> Floats:
    """Return (variables, factors) fractions, from the mean and mean square of the loadings."""
    uncorrelated_variance = square.sum(axis=1)
    cross_terms = ((mean @ (correlation - np.eye(len(correlation)))) * mean).sum(axis=1)
    common_variance = np.maximum(uncorrelated_variance + cross_terms, 0)
    communality = common_variance / (common_variance + noise_variance)
    result: Floats = square * (communality / np.maximum(uncorrelated_variance, 1e-300))[:, None]
    return result


def get_factor_correlation(posterior: Posterior) -> pd.DataFrame:
    names = posterior.labels["factor"]
    return pd.DataFrame(posterior.summary["score_correlation"].to_numpy(), names, names, copy=True)


def classify_factors(posterior: Posterior) -> NDArray[np.str_]:
    """Return "converged", "stable" (every chain found it) or "unstable" for each factor."""
    summary = posterior.summary
    is_converged = summary["factor_rhat"].to_numpy() < MAX_FACTOR_RHAT
    is_stable = summary["factor_stability"].to_numpy() >= MIN_STABILITY
    return np.select([is_converged, is_stable], ["converged", "stable"], "unstable")


def build_loading_table(
    posterior: Posterior, min_probability: float = 0.5, level: float = 0.9
) -> pd.DataFrame:
    check_probability(min_probability, level)
    probability = posterior.summary["loading_probability"].to_numpy()
    variable, factor = np.nonzero(probability >= min_probability)
    size = np.abs(posterior.summary["loading_mean"].to_numpy()[variable, factor])
    order = np.lexsort((-size, -probability[variable, factor].round(2), factor))
    return build_link_table(posterior, variable[order], factor[order], level)


def build_link_table(
    posterior: Posterior, variable: Ints, factor: Ints, level: float
) -> pd.DataFrame:
    """Tabulate the loadings at the index pairs (`variable`, `factor`)."""
    probability = posterior.summary["loading_probability"].to_numpy()[variable, factor]
    mean = posterior.summary["loading_mean"].to_numpy()[variable, factor]
    lower, upper = np.empty((2, len(variable)))
    for part in iter_chunks(len(variable), posterior.n_draws):
        draws = posterior.pooled("loading")[:, variable[part], factor[part]]
        draws = draws * _get_score_scales(posterior)[:, factor[part]]
        _, lower[part], upper[part] = summarize_nonzero_draws(draws, level)
    unit = posterior.schema.scale[variable]
    if "loading_threshold" not in posterior.summary:
        mean = mean / np.where(mean != 0, probability, np.nan)
    return pd.DataFrame({
        "source": posterior.labels["factor"][factor],
        "target": posterior.schema.names[variable],
        "probability": probability,
        "weight": unit * mean,
        "lower": unit * lower,
        "upper": unit * upper,
    })  # fmt: skip


def build_factor_table(posterior: Posterior) -> pd.DataFrame:
    summary = posterior.summary
    table = pd.DataFrame({
        "variance_explained": compute_variance_explained(posterior).mean(),
        "n_loadings": (get_loading_probability(posterior) >= 0.5).sum(),
        "from_data": _compute_data_fraction(posterior),
    })  # fmt: skip
    if "factor_stability" in summary:
        table["stability"] = summary["factor_stability"].to_numpy()
    if "factor_rhat" in summary:
        table["rhat"] = summary["factor_rhat"].to_numpy()
    return table.rename_axis("factor")


def report_prior_dominated(posterior: Posterior) -> list[Finding]:
    """Name the factors whose scores are determined mostly by the prior."""
    prior_dominated = posterior.labels["factor"][
        _compute_data_fraction(posterior) < _MIN_DATA_FRACTION
    ]
    if prior_dominated.empty:
        return []
    message = (
        f"The scores of {format_labels(prior_dominated)} are mostly prior: the data determine "
        "less than half of their variance. Read them together with score_sd_."
    )
    return [Finding("mostly_prior", message, "note")]


def _compute_data_fraction(posterior: Posterior) -> Floats:
    # A loaded fit is in C order, and the order of summation decides the last digit.
    variance = np.square(posterior.summary["score_sd"].to_numpy(), order="C")
    return np.clip(1 - variance.mean(axis=0), 0, 1)


def _get_score_scales(posterior: Posterior) -> Floats:
    if "score_scale" in posterior.draws:
        return posterior.pooled("score_scale")
    return np.ones((posterior.n_draws, posterior.draws.sizes["factor"]))


def _label_by_variable(posterior: Posterior, values: Floats) -> pd.DataFrame:
    return pd.DataFrame(values, posterior.schema.names, posterior.labels["factor"], copy=True)
