"""Conversion of the chains of a factor model to a `Posterior`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from slimbayes.data.labels import as_index
from slimbayes.data.schema import Dataset, Schema
from slimbayes.factors.cells import NOISE_VARIANCES
from slimbayes.factors.diagnostics import ChainAlignment
from slimbayes.factors.major_factors import MajorFactorModel
from slimbayes.factors.model import FactorChain, FactorModel
from slimbayes.factors.moment_updates import LOADING_THRESHOLD, AlignedDraw
from slimbayes.factors.prior_network import Regulons
from slimbayes.factors.state import FactorData
from slimbayes.factors.summaries import split_explained_variance
from slimbayes.factors.tables import CenteredData, get_missing_cells
from slimbayes.gp.process import GPState
from slimbayes.likelihoods.mixture_sampling import serialize_mixtures
from slimbayes.mcmc.driver import Draw, Run, stack_draws
from slimbayes.numerics.arrays import Floats
from slimbayes.posterior import Posterior

if TYPE_CHECKING:
    from slimbayes.factors.sampler import ChainState

_CHAIN_DRAW = ("chain", "draw")


def record_draw(model: FactorModel, chain: FactorChain, aligned: AlignedDraw) -> Draw:
    """Return the current draw in the units of the centred table, in the order of `aligned`."""
    state, cells, order, signs = chain.state, chain.cells, aligned.order, aligned.signs.copy()
    draw: Draw = {
        "loading": (state.loadings[:, order] * signs).astype(np.float32),
        "intercept": state.intercept.astype(np.float32),
        "noise_sd": np.sqrt(chain.total_noise_variance).astype(np.float32),
        "score_center": aligned.center.copy(),
        "score_scale": aligned.scale.copy(),
        "sign": signs,
    }
    if model.is_correlated:
        covariance = np.linalg.inv(state.score_precision)[np.ix_(order, order)]
        draw["factor_covariance"] = covariance * np.outer(signs, signs)
    if cells and model.cells:
        draw["covariate_effect"] = cells.covariate_effect.astype(np.float32)
        if model.cells.is_robust:
            draw["noise_probability"] = cells.component_probability.astype(np.float32)
            draw["row_noise_degrees"] = np.array(cells.degrees_of_freedom)
    by_factor = chain.gp.record() if chain.gp else {"factor_shape": state.shape}
    return draw | {name: values[order] for name, values in by_factor.items()}


def build_posterior(
    model: FactorModel,
    regulons: Regulons,
    run: Run[ChainState],
    alignment: ChainAlignment,
    schema: Schema,
    dataset: Dataset,
    seed: int,
) -> Posterior:
    """Return the aligned draws and the summary of all chains, in standardised units."""
    alignment = _to_canonical_form(alignment, regulons, model.table)
    draws = xr.Dataset({
        **_collect_loadings(run.draws, alignment, model.data.scale),
        **_collect_intercepts(model.data, run.draws, len(schema.groups) > 0),
        **_collect_factor_draws(model, run.states[0].chain.gp, run.draws, alignment),
        **_collect_cell_draws(model, run.draws),
    })  # fmt: skip
    summary = _build_summary(alignment, model.data)
    if model.is_dense:
        summary["loading_threshold"] = LOADING_THRESHOLD
        summary["loading_mean"][:] = alignment.pool_means("loading") * model.data.scale[:, None]
    if isinstance(model, MajorFactorModel):
        summary["minor_factor_count"] = model.total_count - model.major_count
    summary["row_group"] = ("row", dataset.group)
    summary.update(serialize_mixtures(model.mixtures))
    if model.design is not None:
        summary.update(model.design.serialize_constants())
    if model.cells and model.cells.is_robust:
        summary["noise_variance_ratio"] = ("noise_component", np.array(NOISE_VARIANCES))
        summary["row_noise_sd"] = ("row", np.sqrt(alignment.pool_means("row_noise_variance")))
    if model.n_regulators:
        summary.update(regulons.serialize())
    labels = {"factor": _build_factor_names(regulons, draws.sizes["factor"]), "row": dataset.index}
    return Posterior(schema, draws, summary, run.diagnostics, seed, len(dataset.values), labels)


def _build_factor_names(regulons: Regulons, count: int) -> pd.Index:
    """Return the regulators, then factor1, factor2, ..., without any name that a regulator has."""
    names = (f"factor{number + 1}" for number in range(count))
    unnamed = [name for name in names if name not in regulons.regulators]
    return as_index([*regulons.regulators, *unnamed][:count])


def _to_canonical_form(
    alignment: ChainAlignment, regulons: Regulons, table: FactorData
) -> ChainAlignment:
    """Orient regulators by their listed signs. Sort the other factors by variance explained."""
    loadings, named = alignment.pool_means("loading"), len(regulons.regulators)
    strength = compute_variance_explained(alignment, table).sum(axis=0)
    order = np.r_[np.arange(named), named + np.argsort(-strength[named:], kind="stable")]
    orientation = (loadings**3).sum(axis=0)
    orientation[:named] = (regulons.signs * loadings[:, :named]).sum(axis=0)
    return alignment.select_factors(order, np.where(orientation[order] < 0, -1.0, 1.0))


def compute_variance_explained(alignment: ChainAlignment, table: FactorData) -> Floats:
    """Return the fractions (variables, factors), over the rows that have the variable's view."""
    mean, square, scores, score_square = map(
        alignment.pool_means, ("loading", "loading_square", "score", "score_square")
    )
    total_square = np.mean([each.compute_mean("loading_square") for each in alignment.moments], 0)
    omitted_variance = np.maximum(total_square.sum(axis=0) - square.sum(axis=1), 0)
    noise_variance = alignment.pool_means("noise_variance") + omitted_variance
    missing_rows, missing_columns = get_missing_cells(table)
    result = np.empty(mean.shape)
    for view in np.unique(table.view_index):
        is_member, covariance = table.view_index == view, alignment.pool_means("correlation")
        missing_count = np.bincount(missing_rows[is_member[missing_columns]], minlength=len(scores))
        if not (has_view := missing_count < is_member.sum()).all():
            centered = scores[has_view] - scores[has_view].mean(axis=0)
            covariance = centered.T @ centered / len(centered)
            covariance += np.diag((score_square - scores**2)[has_view].mean(axis=0).clip(1e-12))
        sd = np.sqrt(covariance.diagonal())
        result[is_member] = split_explained_variance(
            mean[is_member] * sd,
            square[is_member] * sd**2,
            covariance / np.outer(sd, sd),
            noise_variance[is_member],
        )
    return result


def _collect_loadings(
    draws: list[list[Draw]], alignment: ChainAlignment, scale: Floats
) -> dict[str, Any]:
    """Move the loadings out of `draws`. Omitted factors are added to the intercepts and noise."""
    orders, signs = alignment.orders, alignment.signs
    loading = np.empty((len(draws), len(draws[0]), len(scale), orders.shape[1]), np.float32)
    for c, chain in enumerate(draws):
        omitted = np.setdiff1d(np.arange(len(chain[0]["sign"])), orders[c])
        for draw in chain if len(omitted) else ():
            omitted_sd = draw["loading"][:, omitted] * draw["score_scale"][omitted]
            draw["noise_sd"] = np.sqrt(draw["noise_sd"] ** 2 + (omitted_sd**2).sum(axis=1))
            draw["intercept"] += draw["loading"][:, omitted] @ draw["score_center"][omitted]
        for s, draw in enumerate(chain):
            draw.pop("loading").take(orders[c], axis=1, out=loading[c, s])
        loading[c] *= np.outer(scale, signs[c]).astype(np.float32)
    return {
        "loading": ((*_CHAIN_DRAW, "variable", "factor"), loading),
        "noise_sd": ((*_CHAIN_DRAW, "variable"), stack_draws(draws, "noise_sd") * scale),
    }


def _collect_intercepts(
    data: CenteredData, draws: list[list[Draw]], has_groups: bool
) -> dict[str, Any]:
    """Return the mean intercept, and each group's shift; 0 for a variable that a group lacks."""
    intercepts = stack_draws(draws, "intercept")
    intercepts *= data.scale
    intercepts += data.center
    common = np.einsum(
        "csgv,gv->csv", intercepts, data.observed_count / data.observed_count.sum(axis=0)
    )
    variables: dict[str, Any] = {"intercept": ((*_CHAIN_DRAW, "variable"), common)}
    if has_groups:
        intercepts -= common[:, :, None]
        intercepts *= data.observed_count > 0
        variables["shift"] = ((*_CHAIN_DRAW, "group", "variable"), intercepts)
    return variables


def _collect_factor_draws(
    model: FactorModel, gp: GPState | None, draws: list[list[Draw]], alignment: ChainAlignment
) -> dict[str, Any]:
    def stack_aligned(name: str) -> NDArray[Any]:
        chains = zip(stack_draws(draws, name), alignment.orders, strict=True)
        return np.array([chain[:, order] for chain, order in chains])

    dims, signs = (*_CHAIN_DRAW, "factor"), alignment.signs[:, None]
    variables: dict[str, Any] = {
        "score_center": (dims, stack_aligned("score_center") * signs),
        "score_scale": (dims, stack_aligned("score_scale")),
    }
    is_flipped = stack_aligned("sign") * signs < 0
    if model.is_correlated:
        covariance = np.take_along_axis(
            stack_aligned("factor_covariance"), alignment.orders[:, None, None], 3
        )
        covariance *= signs[..., None] * signs[:, None]
        variables["factor_covariance"] = ((*dims, "other_factor"), covariance)
    if gp is None:
        indices = stack_aligned("factor_shape")
        variables["factor_shape"] = (
            dims,
            np.where(is_flipped, model.mixtures.mirror[indices], indices),
        )
        return variables
    for name, trailing_dims in gp.dims.items():
        values = stack_aligned(name)
        if name in gp.signed:
            values[is_flipped] *= -1
        variables[name] = ((*dims, *trailing_dims), values)
    return variables


def _collect_cell_draws(model: FactorModel, draws: list[list[Draw]]) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if model.cells and model.cells.covariates.shape[1]:
        effect = stack_draws(draws, "covariate_effect") * model.data.scale.astype(np.float32)
        variables["covariate_effect"] = ((*_CHAIN_DRAW, "covariate", "variable"), effect)
    if model.cells and model.cells.is_robust:
        dims = (*_CHAIN_DRAW, "variable", "noise_component")
        variables["noise_probability"] = (dims, stack_draws(draws, "noise_probability"))
    if model.cells and model.cells.has_row_weights:
        variables["row_noise_degrees"] = (_CHAIN_DRAW, stack_draws(draws, "row_noise_degrees"))
    return variables


def _build_summary(alignment: ChainAlignment, data: CenteredData) -> xr.Dataset:
    score, score_square, probability, frequency, loading = map(
        alignment.pool_means, ("score", "score_square", "inclusion", "present", "loading")
    )
    conditional_mean = loading / np.where(frequency > 0, frequency, 1.0)
    by_variable, by_row = ("variable", "factor"), ("row", "factor")
    return xr.Dataset({
        "loading_mean": (by_variable, probability * conditional_mean * data.scale[:, None]),
        "loading_probability": (by_variable, probability),
        "variance_explained": (by_variable, compute_variance_explained(alignment, data.table)),
        "score_mean": (by_row, score),
        "score_sd": (by_row, np.sqrt(np.maximum(score_square - score**2, 0))),
        "score_correlation": (("factor", "other_factor"), alignment.pool_means("correlation")),
        "factor_stability": ("factor", alignment.stability),
        "factor_rhat": ("factor", alignment.rhat),
    })  # fmt: skip
