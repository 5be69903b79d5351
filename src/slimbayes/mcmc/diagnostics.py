"""Convergence diagnostics: R-hat, effective sample size and Monte Carlo standard error."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from slimbayes.mcmc.rhat import fill_mean_ess, fill_rank_diagnostics
from slimbayes.numerics.arrays import Floats

MAX_RHAT = 1.05
MIN_ESS = 100
MAX_PROBABILITY_ERROR = 0.05
# Chains with fewer draws are reported as not converged: R-hat is infinite and the ESS is 0.
_MIN_DRAWS = 8
# Quantities per block. It bounds the memory of the float64 copy and of the sort order.
_BLOCK_SIZE = 256


@dataclass(frozen=True)
class Diagnostics:
    """The worst convergence diagnostics over all quantities that a fit reports.

    Attributes
    ----------
    rhat, ess
        The largest rank-normalised split R-hat and the smallest bulk effective sample size.
    probability_error
        The largest Monte Carlo standard error of a reported probability.
    disagreement
        A description of a difference between chains that these statistics miss, or empty.
    chains, draws, sweeps
        The number of chains, the draws stored from each, and the sweeps that each ran.
    partial
        Sampling was interrupted.
    equivalent_draws
        The value of the option `draws` that would sample for as many sweeps; 0 if unknown.
    """

    rhat: float = 1.0
    ess: float = float("inf")
    probability_error: float = 0.0
    disagreement: str = ""
    chains: int = 0
    draws: int = 0
    sweeps: int = 0
    partial: bool = False
    equivalent_draws: int = 0

    @property
    def converged(self) -> bool:
        return self.shortfall < 1 and not self.disagreement and not self.partial

    @property
    def shortfall(self) -> float:
        """The estimated factor by which the chains must grow; below 1 if all thresholds are met."""
        return float(compute_shortfall(self.rhat, self.ess, self.probability_error))

    def __str__(self) -> str:
        statistics = [f"R-hat {self.rhat:.3f} (expected below {MAX_RHAT})"]
        if np.isfinite(self.ess):
            statistics.append(f"{self.ess:.0f} effective draws (expected at least {MIN_ESS})")
        statistics.append(
            f"probabilities to within {self.probability_error:.3f} "
            f"(expected below {MAX_PROBABILITY_ERROR})"
        )
        chains = "1 chain" if self.chains == 1 else f"{self.chains} chains"
        return f"{chains} of {self.sweeps} sweeps: {', '.join(statistics)}"


def compute_shortfall(rhat: Any, ess: Any, probability_error: Any) -> Floats:
    """Return `Diagnostics.shortfall` elementwise."""
    ratio = np.maximum((rhat - 1) / (MAX_RHAT - 1), MIN_ESS / np.maximum(ess, 1e-9))
    ratio = np.maximum(ratio, (probability_error / MAX_PROBABILITY_ERROR) ** 2)
    shortfall: Floats = np.nan_to_num(ratio, nan=np.inf)
    return shortfall


def _split_chains(draws: NDArray[Any]) -> Iterator[tuple[slice, Floats]]:
    """Yield blocks of (chain, draw, quantity) as copies of shape (quantity, half chain, draw).

    The middle draw of a chain of odd length is dropped. Chains below `_MIN_DRAWS` yield nothing.
    """
    _, draw_count, quantity_count = draws.shape
    if draw_count < _MIN_DRAWS:
        return
    half = draw_count // 2
    for start in range(0, quantity_count, _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        halves = np.concatenate([draws[:, :half, block], draws[:, -half:, block]])
        yield block, np.array(halves.transpose(2, 0, 1), np.float64, order="C")


def _compute_normal_scores(count: int) -> Floats:
    """Return Blom's normal scores of the ranks 1, 1.5, 2, ..., `count`; ties give half ranks."""
    ranks = np.arange(2, 2 * count + 1) / 2
    return ndtri((ranks - 3 / 8) / (count + 1 / 4))


def compute_mixing(draws: NDArray[Any], spiked: bool = False) -> tuple[Floats, Floats]:
    """Return rank-normalised split R-hat and bulk ESS of each quantity in (chain, draw, quantity).

    R-hat is the larger of the bulk and folded statistics of Vehtari et al. (2021). Both results
    are NaN for a quantity with a draw that is not finite.

    With `spiked`, a draw of exactly 0 comes from the spike of a spike-and-slab prior. Such draws
    are excluded from ranks, means and variances, so the results are conditional on inclusion.
    """
    rhat, ess = np.full(draws.shape[2], np.inf), np.zeros(draws.shape[2])
    for block, traces in _split_chains(draws):
        values = traces.reshape(len(traces), -1)
        is_finite = np.isfinite(values).all(axis=1)
        if spiked:
            values[values == 0] = np.inf  # Sorts after every included draw.
        included_counts = np.isfinite(values).sum(axis=1)
        order = np.argsort(values, axis=1)
        rhat[block] = ess[block] = np.nan
        for count in np.unique(included_counts[is_finite]):
            quantities = np.flatnonzero(is_finite & (included_counts == count))
            scores = _compute_normal_scores(int(count))
            fill_rank_diagnostics(traces, order, quantities, scores, rhat[block], ess[block])
    return rhat, ess


def compute_worst_mixing(draws: NDArray[Any], spiked: bool = False) -> tuple[float, float]:
    """Return the largest R-hat and the smallest ESS of `compute_mixing(draws, spiked)`."""
    rhat, ess = compute_mixing(draws, spiked)
    return float(rhat.max(initial=1.0)), float(ess.min(initial=np.inf))


def compute_probability_error(frequencies: NDArray[Any]) -> float:
    """Return the largest of `compute_probability_errors(frequencies)`."""
    return float(compute_probability_errors(frequencies).max(initial=0.0))


def compute_probability_errors(
    frequencies: NDArray[Any], chain_means: Floats | None = None
) -> Floats:
    """Return the Monte Carlo standard errors of the means of (chain, batch, indicator).

    A batch is one draw or the mean of consecutive sweeps. The error is the larger of two
    estimates: from the autocorrelation, and from the variance between chains. If the sweeps
    between draws were also counted, pass their means as `chain_means` (chain, indicator).
    """
    chain_count = len(frequencies)
    ess = np.zeros(frequencies.shape[2])
    for block, traces in _split_chains(frequencies):
        fill_mean_ess(traces, ess[block])
    with np.errstate(divide="ignore", invalid="ignore"):
        variance = np.nan_to_num(frequencies.var(axis=(0, 1)) / ess, nan=0.0, posinf=0.25)
    if chain_count > 1:
        means = frequencies.mean(axis=1) if chain_means is None else chain_means
        variance = np.maximum(variance, means.var(axis=0, ddof=1) / chain_count)
    errors: Floats = np.sqrt(variance)
    return errors
