"""Geweke's (2004) test that a sampler preserves the joint distribution of parameters and data."""

import numpy as np

# With some tens of statistics, a correct sampler stays below this |z| with probability 0.99+.
PASS = 4.5


def geweke(draw_prior, draw_data, sweep, statistics, rounds=4000, seed=0):
    """Return the largest |z| between the marginal- and successive-conditional simulators.

    draw_prior(rng) -> state; draw_data(rng, state) -> data; sweep(rng, state, data) updates the
    state in place; statistics(state, data) -> numbers. Standard errors come from batch means.
    """
    rng = np.random.default_rng(seed)
    marginal, successive = [], []
    for _ in range(rounds):
        state = draw_prior(rng)
        marginal.append(np.array(statistics(state, draw_data(rng, state)), float))
    for _ in range(rounds):
        data = draw_data(rng, state)
        sweep(rng, state, data)
        successive.append(np.array(statistics(state, data), float))
    marginal = np.array(marginal)
    batches = np.array([batch.mean(axis=0) for batch in np.array_split(np.array(successive), 40)])
    variance = marginal.var(axis=0) / rounds + batches.var(axis=0, ddof=1) / len(batches)
    difference = np.abs(marginal.mean(axis=0) - batches.mean(axis=0))
    return float(np.max(difference / np.sqrt(variance + 1e-20)))


def draw_shape(rng, mixtures):
    """Draw a mixture index from its prior."""
    return int(rng.choice(len(mixtures.log_prior), p=np.exp(mixtures.log_prior)))


def draw_values(rng, mixtures, mixture_index, size):
    """Draw `size` values from one standardised mixture."""
    bounds = mixtures.weight[mixture_index].cumsum()[:-1]
    component = np.searchsorted(bounds, rng.random(size), side="right")
    return mixtures.mean[mixture_index, component] + mixtures.sd[
        mixture_index, component
    ] * rng.standard_normal(size)
