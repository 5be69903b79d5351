"""The number of updates that each variable gets in a sweep of `MajorFactorModel`.

Given the scores, the parameters of a variable with many outliers or coarse cells depend strongly on
its Gaussian cells, and mix slowly. Repeating the updates of these few variables costs less than
more sweeps. Any schedule leaves the posterior invariant.
"""

from __future__ import annotations

import numpy as np

from slimbayes.mcmc.diagnostics import compute_mixing
from slimbayes.numerics.arrays import Floats, Ints, Singles

# The autocorrelation time that every variable should reach, in sweeps.
_TARGET_TIME = 2.5
_MAX_REPEATS, MAX_MEAN_REPEATS = 49, 1.6


def estimate_autocorrelation_times(traces: Singles) -> Floats:
    """Return the largest time of each variable, from (chains, sweeps, statistics, variables)."""
    chain_count, sweep_count, *shape = traces.shape
    rhat, ess = compute_mixing(traces.reshape(chain_count, sweep_count, -1))
    times = np.maximum(chain_count * sweep_count / ess.clip(1), (rhat**2 - 1) * sweep_count / 2)
    return np.nan_to_num(times, posinf=0).reshape(shape).max(axis=0)


def allocate_repeats(times: Floats) -> Ints:
    """Return repeats in proportion to the autocorrelation `times` under one update per sweep.

    They are odd, since two strongly overrelaxed updates nearly cancel.
    """
    target = _TARGET_TIME
    while True:
        repeats = 1 + 2 * (times / (2 * target)).clip(0, _MAX_REPEATS // 2).astype(np.int64)
        if repeats.mean() <= MAX_MEAN_REPEATS:
            return repeats
        target *= 1.1
