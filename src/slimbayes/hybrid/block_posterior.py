"""Draws of a block's parameters, by Hamiltonian Monte Carlo around their Laplace approximation."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from slimbayes.hybrid.block_evidence import BlockFit, compute_log_posterior
from slimbayes.hybrid.block_likelihood import Block
from slimbayes.hybrid.sources import Integrand
from slimbayes.numerics.arrays import Floats, Ints

# The leapfrog steps and the mean duration of successive trajectories. Under a Gaussian posterior,
# pi / 2 gives independent draws. The later ones suit a posterior that is a curved ridge.
TRAJECTORIES = (3, 1.6), (6, 1.6), (16, 2.5), (64, 8.0)
# Clipping keeps a diverging trajectory finite, and any function of z gives a valid kernel.
_MAX_GRADIENT = 200.0


class BlockDraw(NamedTuple):
    """`z` is theta in the coordinates of the approximation; `log_weight` is target / Gaussian."""

    z: Floats
    log_weight: float
    gradient: Floats  # of `log_weight`, approximately


class BlockPosterior(NamedTuple):
    """The posterior of theta, given the mixtures of `fit`, to the power 1 / autocorrelation time.

    The loadings keep their signs, since the prior separates them, and the score covers one mode.
    `root` is a square root of the covariance of its Laplace approximation.
    """

    block: Block
    integrand: Integrand
    fit: BlockFit
    root: Floats
    autocorrelation_time: float

    def update_draw(
        self, rng: np.random.Generator, draw: BlockDraw | None, trajectory_count: int
    ) -> BlockDraw:
        """Return the successor of `draw`; by default, of a draw from the approximation.

        The Gaussian part of the dynamics is an exact rotation (Shahbaba et al. 2014).
        """
        size = len(self.root)
        if draw is None:
            draw = self._evaluate(rng.standard_normal(size))
            if not (math.isfinite(draw.log_weight) and self._has_signs_of_mode(draw)):
                draw = self._evaluate(np.zeros(size))
        for step_count, duration in TRAJECTORIES[:trajectory_count]:
            angle = rng.uniform(0.75, 1.25) * duration / step_count
            momentum = rng.standard_normal(size)
            point, cosine, sine = draw, math.cos(angle), math.sin(angle)
            energy = 0.5 * (draw.z @ draw.z + momentum @ momentum) - draw.log_weight
            for _ in range(step_count):
                momentum = momentum + 0.5 * angle * point.gradient
                z, momentum = cosine * point.z + sine * momentum, cosine * momentum - sine * point.z
                point = self._evaluate(z)
                momentum += 0.5 * angle * point.gradient
            energy -= 0.5 * (point.z @ point.z + momentum @ momentum) - point.log_weight
            if energy > -rng.standard_exponential() and self._has_signs_of_mode(point):
                draw = point
        return draw

    def get_equations(self, draw: BlockDraw | None = None) -> tuple[Floats, Ints]:
        """Return W and T as one (members, columns + latents) matrix, and the mixture indices.

        Without a `draw`, they are those of the mode.
        """
        block = self.block
        equations = np.zeros((len(block.members), block.gram.shape[1] + block.n_hidden))
        equations[block.equation, block.column] = self.fit.theta + (
            self.root @ draw.z if draw else 0
        )
        return equations, self.fit.mixture_indices % self.integrand.log_prior.shape[1]

    def _has_signs_of_mode(self, draw: BlockDraw) -> bool:
        is_loading = self.block.column >= self.block.gram.shape[1]
        mode = self.fit.theta[is_loading]
        return bool((mode * (mode + self.root[is_loading] @ draw.z) > 0).all())

    def _evaluate(self, z: Floats) -> BlockDraw:
        theta, gradient = self.fit.theta + self.root @ z, np.zeros(len(z))
        target = compute_log_posterior(self.block, self.integrand, self.fit, theta, gradient)
        gradient = gradient @ self.root / self.autocorrelation_time + z
        log_weight = target / self.autocorrelation_time + 0.5 * float(z @ z)
        return BlockDraw(z, log_weight, gradient.clip(-_MAX_GRADIENT, _MAX_GRADIENT))
