"""Random non-linear structural equations, built from random Fourier features."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.random import Generator

from slimbayes.numerics.arrays import Floats

MECHANISMS = ("linear", "additive", "interaction", "heteroscedastic")

_FEATURE_COUNT = 16
_U_SHAPE_PROBABILITY = 0.25
_U_SHAPE_FREQUENCY = 0.5  # cos(0.5 z) has a single extremum within 6 sds of the mean
_MIN_AMPLITUDE = 0.5
_RELATIVE_STEP = 1e-4

UnivariateFunction = Callable[[Floats], Floats]


@dataclass(frozen=True)
class Mechanism:
    """One variable's equation, evaluated at the rows of its parents.

    Attributes
    ----------
    mean, noise_scale : (rows,)
        The conditional mean, and the multiplier of the noise.
    slopes : (rows, parents)
        The partial derivatives of the mean.
    """

    mean: Floats
    noise_scale: Floats
    slopes: Floats


def draw_mechanism(rng: Generator, kind: str, parent_values: Floats, weights: Floats) -> Mechanism:
    """Draw a non-linear equation of this `kind` on (rows, parents) `parent_values`.

    The term of parent j has the standard deviation 0.5 + |weights[j]|.
    """
    amplitudes = _MIN_AMPLITUDE + np.abs(weights)
    terms = [(amplitude, [j]) for j, amplitude in enumerate(amplitudes)]
    if kind == "interaction":
        pairs = pairwise(rng.permutation(len(weights)))
        terms += [(np.sqrt(amplitudes[a] * amplitudes[b]), [a, b]) for a, b in pairs]
    mean, slopes = np.zeros(len(parent_values)), np.zeros(parent_values.shape)
    for amplitude, parents in terms:
        term, derivatives = _draw_product(rng, parent_values[:, parents])
        multiplier = rng.choice([-1, 1]) * amplitude / term.std()
        mean += multiplier * term
        slopes[:, parents] += multiplier * derivatives
    noise_scale = np.ones(len(mean))
    if kind == "heteroscedastic":
        total = np.sum([_draw_function(rng, values)(values) for values in parent_values.T], axis=0)
        noise_scale = np.exp(np.tanh(total / total.std() / 2))
    return Mechanism(mean, noise_scale, slopes)


def _draw_product(rng: Generator, inputs: Floats) -> tuple[Floats, Floats]:
    """Return a product of random functions, one of each column, and its partial derivatives."""
    factors, derivatives = np.empty(inputs.shape), np.empty(inputs.shape)
    for j, values in enumerate(inputs.T):
        function, step = _draw_function(rng, values), _RELATIVE_STEP * values.std()
        factors[:, j] = function(values)
        derivatives[:, j] = (function(values + step) - function(values - step)) / (2 * step)
    for j in range(inputs.shape[1]):
        derivatives[:, j] *= np.delete(factors, j, axis=1).prod(axis=1)
    return factors.prod(axis=1), derivatives


def _draw_function(rng: Generator, values: Floats) -> UnivariateFunction:
    """Draw a smooth function with mean 0 and variance 1 over `values`.

    It is a U shape about their mean, or else approximately a draw of a Gaussian process with an
    RBF kernel whose length scale is their sd (Rahimi and Recht 2007).
    """
    if rng.random() < _U_SHAPE_PROBABILITY:
        frequency, phase, coefficient = np.array([_U_SHAPE_FREQUENCY]), np.zeros(1), np.ones(1)
    else:
        frequency, coefficient = rng.standard_normal((2, _FEATURE_COUNT))
        phase = rng.uniform(0, 2 * np.pi, _FEATURE_COUNT)
    center, scale = values.mean(), values.std()

    def sum_features(x: Floats) -> Floats:
        return np.cos(np.outer((x - center) / scale, frequency) + phase) @ coefficient

    raw = sum_features(values)
    return lambda x: (sum_features(x) - raw.mean()) / raw.std()
