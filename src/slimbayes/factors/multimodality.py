"""The replacement of a structure whose posterior has modes that chains do not move between.

In a real table of few variables, a factor with exact zeros and a free distribution can copy one
variable or fit one cluster of rows. Many such solutions fit about equally well, and their average
describes nothing. Approximate zeros, and then Gaussian scores, exclude them. A model that passes
its checks is kept, since the restricted one would lose true factors.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from slimbayes.exceptions import Finding
from slimbayes.factors.model import MAX_NARROW_VARIABLES, FactorModel
from slimbayes.factors.rank_selection import exceeds_ledermann_bound
from slimbayes.factors.structure import Structure
from slimbayes.likelihoods.gaussian_mixture import GAUSSIAN
from slimbayes.likelihoods.mixture_table import load_mixture_table
from slimbayes.posterior import Posterior

# Chains are in different modes above this R-hat. In a shorter run it may be due to the warm-up.
_MAX_RHAT, _MIN_DRAWS = 1.3, 100


def is_multimodal(structure: Structure, posterior: Posterior, requested_count: int | None) -> bool:
    """Return whether the chains are in different modes, on a table that allows another model.

    A requested count past Ledermann's bound needs the zeros and the distributions.
    """
    model, diagnostics = structure.model, posterior.diagnostics
    variable_count = len(model.table.squares)
    if model.design or model.n_regulators or variable_count > MAX_NARROW_VARIABLES:
        return False
    if structure.n_factors < 2 or exceeds_ledermann_bound(variable_count, requested_count or 0):
        return False
    is_long = diagnostics.equivalent_draws >= _MIN_DRAWS and not diagnostics.partial
    return is_long and diagnostics.rhat > _MAX_RHAT


def restrict_refuted_model(
    model: FactorModel, structure: Structure, checks: list[Finding]
) -> FactorModel | None:
    """Return the model for which to select approximate zeros; None if `structure` is to be kept.

    `structure` was selected for `model`, and `checks` are its posterior predictive findings.
    """
    if not any(each.level == "warning" and each.kind != "correlated_rows" for each in checks):
        return None
    if not structure.model.is_dense:
        return model
    if structure.model.has_mixtures and model.mixtures.log_prior[GAUSSIAN] > -np.inf:
        return replace(model, mixtures=load_mixture_table("gaussian"))
    return None


def report_restriction(is_gaussian: bool) -> Finding:
    message = (
        "A more flexible model failed its checks, and its chains found different factors. So this "
        f"fit has approximate zeros{' and Gaussian factors' if is_gaussian else ''}. To keep the "
        'first model, set sparsity (--sparsity) to "exact" or "approximate".'
    )
    return Finding("multimodal", message, "note")
