"""The standard normal distribution and quantile functions in single precision.

Unlike the library functions they have no branches, so loops that call them vectorise.
"""

from __future__ import annotations

import numpy as np

from slimbayes.likelihoods.gaussian_mixture import approximate_exp, f32
from slimbayes.numerics.jit import jit_force_inline

# The smallest tail probability that `approximate_quantile` resolves.
_MIN_TAIL_PROBABILITY = 1e-11


@jit_force_inline
def approximate_cdf(x: np.float32) -> np.float32:
    """Return Phi(x), with error below 3e-7 (Abramowitz and Stegun 1964, 26.2.17)."""
    t = f32(1) / (f32(1) + f32(0.2316419) * abs(x))
    high_order_terms = f32(1.781477937) + t * (f32(-1.821255978) + t * f32(1.330274429))
    series = t * (f32(0.319381530) + t * (f32(-0.356563782) + t * high_order_terms))
    tail = f32(0.3989422804) * series * approximate_exp(f32(-0.5) * x * x)
    return tail if x < 0 else f32(1) - tail


@jit_force_inline
def approximate_log(x: np.float32) -> np.float32:
    """Return log(x) for a normal x > 0, from the series of atanh of its mantissa."""
    bits = f32(x).view(np.int32)
    exponent = np.int32(np.int32(bits - np.int32(0x3F3504F3)) >> np.int32(23))  # Bits of sqrt(1/2)
    mantissa = np.int32(bits - np.int32(exponent << np.int32(23))).view(np.float32)
    s = (mantissa - f32(1)) / (mantissa + f32(1))
    series = f32(2) + s * s * (f32(2 / 3) + s * s * (f32(2 / 5) + s * s * f32(2 / 7)))
    return s * series + f32(exponent) * f32(0.6931471806)


@jit_force_inline
def approximate_quantile(level: np.float32) -> np.float32:
    """Return the inverse of Phi to 7 digits, by two rational functions (Wichura 1988)."""
    q = level - f32(0.5)
    r = f32(0.180625) - q * q
    center = q * (
        f32(3.3871327179) + r * (f32(50.434271938) + r * (f32(159.29113202) + r * f32(59.10937472)))
    )
    center_divisor = r * (f32(17.895169469) + r * (f32(78.757757664) + r * f32(67.1875636)))
    tail_probability = max(min(level, f32(1) - level), f32(_MIN_TAIL_PROBABILITY))
    s = np.sqrt(-approximate_log(tail_probability)) - f32(1.6)
    tail = f32(1.4234372777) + s * (
        f32(2.75681539) + s * (f32(1.3067284816) + s * f32(0.17023821103))
    )
    tail_divisor = s * (f32(0.7370016425) + s * f32(0.12021132975))
    numerator = center if r >= 0 else -tail if q < 0 else tail
    return numerator / (f32(1) + (center_divisor if r >= 0 else tail_divisor))
