"""Selection of the model's structure by a pilot chain, before the reported chains start.

The structure is the number of factors, whether the noise is heavy-tailed, whether the factors are
correlated, whether loadings are exactly sparse, and the prior odds of unlisted links.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtri

from slimbayes.factors.added_links import estimate_inflation, penalize_unlisted_links
from slimbayes.factors.candidates import (
    compute_components,
    compute_residuals,
    has_residual_components,
    rotate_scores,
)
from slimbayes.factors.cells import CellModel
from slimbayes.factors.evidence import EvidenceEstimate, compute_log_likelihood, estimate_evidence
from slimbayes.factors.initialization import SearchResult, search_factors
from slimbayes.factors.major_factors import MajorFactorModel
from slimbayes.factors.model import MAX_NARROW_VARIABLES, FactorModel
from slimbayes.factors.parallel_analysis import count_major_components
from slimbayes.factors.rank_selection import prune_factors
from slimbayes.likelihoods.gaussian_mixture import GAUSSIAN
from slimbayes.likelihoods.mixture_table import load_mixture_table
from slimbayes.numerics.arrays import Floats, Mask

# The noise is heavy-tailed if the residuals' excess kurtosis reaches this value and z statistic,
_MIN_EXCESS_KURTOSIS, _MIN_KURTOSIS_Z = 0.5, 5.0
# or if some row's residual variance reaches this ratio, at this Bonferroni-corrected level.
_MIN_VARIANCE_RATIO, _ROW_TEST_LEVEL = 1.5, 1e-3
# Correlated factors are tried if an oblique rotation gives this correlation and z statistic.
_MIN_CORRELATION, _MIN_CORRELATION_Z = 0.25, 3.5
# They are chosen if their evidence is higher by this many nats per pair of factors, plus its Monte
# Carlo error. Each free correlation lets the pilot set a loading to zero by chance.
_CORRELATION_MARGIN = 6.0
_COMPARISON_SWEEPS = 40
# Below this many nats per score, non-Gaussianity hardly identifies a rotation: slight
# misspecification produces as much.
_NEGLIGIBLE_NON_GAUSSIANITY = 0.03
# Loadings are dense if this fraction of them is present but under half the 90th percentile.
_MIN_SMALL_FRACTION, _MIN_DENSE_VARIABLES = 0.15, 15


@dataclass(frozen=True)
class Structure:
    """The selected model, and what its chains need in order to start.

    Attributes
    ----------
    named : (regulators, rows)
        Initial scores of the regulators.
    pilot
        The pilot's fit. The chains take only its number of factors and its evidence.
    inflation
        See `estimate_inflation`.
    """

    model: FactorModel
    named: Floats
    pilot: EvidenceEstimate
    rotation: str
    inflation: float

    @property
    def n_factors(self) -> int:
        model = self.model
        return model.major_count if isinstance(model, MajorFactorModel) else len(self.pilot.scores)


def select_structure(
    rng: np.random.Generator,
    model: FactorModel,
    cells: CellModel,
    named: Floats,
    max_factors: int,
    sparsity: str,
    is_count_given: bool,
) -> Structure:
    """Select the structure. `cells` is the observation model, also if `model` does not need it.

    A table whose loadings are not exactly sparse supports a long tail of weak factors. Unless
    `is_count_given`, it is limited to the number that parallel analysis gives.
    """
    scores, limit = named, max_factors
    can_be_dense = sparsity != "exact" and not model.design and not model.n_regulators
    if can_be_dense and not is_count_given:
        limit = max(count_major_components(cells, max_factors), 1)
    while True:
        structure, result = _select_factors_and_noise(rng, model, cells, named, scores, limit)
        is_oblique = _has_oblique_factors(result)
        if is_oblique and (fit := _try_correlated_factors(rng, result)):
            structure = _to_correlated(structure, fit)
        if can_be_dense and (sparsity == "approximate" or _has_small_loadings(structure.pilot)):
            # Without zeros, correlation does not change the fit, and gives a simpler rotation.
            if is_oblique and _measure_non_gaussianity(result) < _NEGLIGIBLE_NON_GAUSSIANITY:
                structure = _to_correlated(structure, structure.pilot)
            if _has_minor_factors(rng, structure, result, cells, limit, is_count_given):
                count = structure.pilot.chain.n_factors
                major = MajorFactorModel.from_model(structure.model, cells, count)
                return replace(structure, model=major)
            # With fewer rows than variables, independent component analysis has many optima.
            rotation = structure.rotation if _is_long(model) else "sparse"
            return replace(structure, model=structure.model.to_dense(), rotation=rotation)
        if limit == max_factors:
            return structure
        scores, limit = result.fit.scores, max_factors


def _select_factors_and_noise(
    rng: np.random.Generator,
    model: FactorModel,
    cells: CellModel,
    named: Floats,
    scores: Floats,
    max_factors: int,
) -> tuple[Structure, SearchResult]:
    max_count = len(named) + max_factors
    result = search_factors(rng, model, scores, "sparse", max_count)
    # A regulator that is active in one row would be taken for outliers in its targets.
    if not model.n_regulators and _has_heavy_tails(result, cells.is_exact):
        model = replace(model, cells=replace(cells, is_robust=True))
        result = search_factors(rng, model, result.fit.scores, result.rotation, max_count)
    if (inflation := estimate_inflation(result.model, result.fit)) > 1:
        model = penalize_unlisted_links(model, inflation)
        result = search_factors(rng, model, named, "sparse", max_count)
    return Structure(model, named, result.fit, result.rotation, inflation), result


def allows_minor_factors(model: FactorModel) -> bool:
    has_gaussian_scores = model.mixtures.log_prior[GAUSSIAN] > -np.inf and not model.is_correlated
    return bool(has_gaussian_scores) and len(model.table.squares) > MAX_NARROW_VARIABLES


def _has_minor_factors(
    rng: np.random.Generator,
    structure: Structure,
    result: SearchResult,
    cells: CellModel,
    limit: int,
    is_count_given: bool,
) -> bool:
    """Return whether `MajorFactorModel` applies: the table has more than its major factors."""
    count = result.fit.chain.n_factors
    if not (count and allows_minor_factors(structure.model)):
        return False
    if has_residual_components(rng, result.model, result.fit):
        return True
    return is_count_given and count_major_components(cells, limit) < count


def _is_long(model: FactorModel) -> bool:
    return model.table.values.shape[0] >= model.table.values.shape[1]


def _has_small_loadings(fit: EvidenceEstimate) -> bool:
    """Return whether many loadings are neither zero nor near the largest of their factor."""
    n_variables, n_factors = fit.loadings.shape
    if n_factors < 2 or n_variables < _MIN_DENSE_VARIABLES:
        return False
    magnitude, is_present = np.abs(fit.loadings) * fit.scores.std(axis=1), fit.inclusion >= 0.5
    is_present[magnitude.argmax(axis=0), np.arange(n_factors)] = True
    large = np.nanquantile(np.where(is_present, magnitude, np.nan), 0.9, axis=0)
    fraction = (is_present & (magnitude < 0.5 * large)).mean(axis=0)
    return bool(np.average(fraction, weights=(magnitude**2).sum(axis=0)) > _MIN_SMALL_FRACTION)


def _has_heavy_tails(result: SearchResult, is_exact: Mask) -> bool:
    """Test the residuals of one draw, which are independent Gaussians if the model holds."""
    state = result.fit.chain.state
    draw = replace(result.fit, scores=state.scores, loadings=state.loadings)
    squares = compute_residuals(result.model, draw).compress(is_exact, axis=1) ** 2
    is_observed = squares > 0
    if not is_observed.any():
        return False
    squares /= squares.sum(axis=0).clip(1e-12) / is_observed.sum(axis=0).clip(1)
    cell_count, row_counts = is_observed.sum(), is_observed.sum(axis=1).clip(1)
    excess_kurtosis = np.einsum("ij,ij->", squares, squares, dtype=float) / cell_count - 3
    if excess_kurtosis > max(_MIN_EXCESS_KURTOSIS, _MIN_KURTOSIS_Z * np.sqrt(24 / cell_count)):
        return True
    counts, inverse = np.unique(row_counts, return_inverse=True)
    critical = np.maximum(
        chdtri(counts, _ROW_TEST_LEVEL / len(squares)), _MIN_VARIANCE_RATIO * counts
    )
    return bool((squares.sum(axis=1) > critical[inverse]).any())


def _to_correlated(structure: Structure, pilot: EvidenceEstimate) -> Structure:
    return replace(
        structure, model=structure.model.to_correlated(), pilot=pilot, rotation="oblique"
    )


def _has_oblique_factors(result: SearchResult) -> bool:
    """Return whether the model allows correlated factors, and promax finds a correlation.

    With fewer rows than variables, the loadings outweigh the prior of independence anyway.
    """
    model, fit = result.model, result.fit
    is_allowed = model.mixtures.log_prior[GAUSSIAN] > -np.inf and _is_long(model)
    if model.design or model.n_regulators or not is_allowed or fit.chain.n_factors < 2:
        return False
    correlation = np.corrcoef(rotate_scores(model, fit, fit.scores, "oblique"))
    threshold = max(_MIN_CORRELATION, _MIN_CORRELATION_Z / np.sqrt(len(model.table.group)))
    return bool(np.abs(np.triu(correlation, 1)).max() > threshold)


def _measure_non_gaussianity(result: SearchResult) -> float:
    """Return the log likelihood that the factors' mixtures add, in nats per score."""
    gaussian, chain = (
        replace(result.model, mixtures=load_mixture_table("gaussian")),
        result.fit.chain,
    )
    gain = (
        compute_log_likelihood(result.model, chain)[0] - compute_log_likelihood(gaussian, chain)[0]
    )
    return gain / chain.state.scores.size


def _try_correlated_factors(
    rng: np.random.Generator, result: SearchResult
) -> EvidenceEstimate | None:
    """Return a fit with correlated Gaussian factors, if it has more evidence than `result`."""
    model, fit = result.model, result.fit
    correlated, best = model.to_correlated(), None
    # Independent factors may need an extra, general factor to represent the correlations.
    common = np.linalg.qr(fit.loadings, mode="r") @ fit.scores
    for count in range(fit.chain.n_factors, 1, -1):
        components = compute_components(rng, common.T.astype(np.float32), count)[0]
        trial = prune_factors(rng, correlated, rotate_scores(model, fit, components, "oblique"), 2)
        trial = trial and _refine_estimate(rng, correlated, trial)
        if not trial or (best and trial.evidence < best.evidence + trial.error + best.error):
            best = max(filter(None, [trial, best]), key=lambda each: each.evidence, default=None)
            break
        best = trial
    fit = _refine_estimate(rng, model, fit)
    if best is None:
        return None
    margin = _CORRELATION_MARGIN * math.comb(best.chain.n_factors, 2) + best.error + fit.error
    return best if best.evidence > fit.evidence + margin else None


def _refine_estimate(
    rng: np.random.Generator, model: FactorModel, fit: EvidenceEstimate
) -> EvidenceEstimate:
    model.advance(rng, fit.chain, _COMPARISON_SWEEPS)
    return estimate_evidence(rng, model, fit.chain, 8, 3)
