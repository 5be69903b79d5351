"""Searches for factors under any observation model, and the independent start of each chain."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from slimbayes.factors.candidates import compute_components, iter_candidates, rotate_scores
from slimbayes.factors.cells import CellState
from slimbayes.factors.evidence import EvidenceEstimate
from slimbayes.factors.gp_rank_selection import compute_smooth_components, select_gp_factors
from slimbayes.factors.model import FactorChain, FactorModel
from slimbayes.factors.rank_selection import (
    Selection,
    find_degenerate_factors,
    run_short_chain,
    select_factors,
)
from slimbayes.numerics.arrays import Floats

# With an observation model, a search alternates with this many sweeps that redraw the cells.
_MAX_ROUNDS, _CELL_SWEEPS = 3, 25
# Rounds of adding factors in which degenerate ones are dropped again.
_PRUNING_ROUNDS = 3

_Search = Callable[[np.random.Generator, FactorModel, Floats, str], Selection]


@dataclass(frozen=True)
class SearchResult:
    """A fit to `model`, whose table is the data or else a draw of `cells`."""

    model: FactorModel
    fit: EvidenceEstimate
    rotation: str
    cells: CellState | None


def search_factors(
    rng: np.random.Generator, model: FactorModel, scores: Floats, rotation: str, max_count: int
) -> SearchResult:
    """Select up to `max_count` factors by their evidence, starting from `scores`."""
    select = select_gp_factors if model.design else select_factors
    return _run_search(rng, model, scores, rotation, partial(select, max_count=max_count))


def initialize_chain(
    rng: np.random.Generator, model: FactorModel, scores: Floats, rotation: str, count: int
) -> FactorChain:
    """Return a chain with `count` factors: `scores`, and components from a random rotation."""
    if len(scores) == count:
        return model.create_chain(rng, scores)
    result = _run_search(rng, model, scores, rotation, partial(_fill_factors, count=count))
    return model.create_chain(rng, result.fit.chain.state.scores, result.cells)


def _run_search(
    rng: np.random.Generator, model: FactorModel, scores: Floats, rotation: str, search: _Search
) -> SearchResult:
    """Run `search` on the data, or alternately with updates of the Gaussian cells.

    If the current factors suffice, the cells follow a Gaussian factor model with them, so a
    further factor can be tested on one fixed draw of the cells.
    """
    if model.cells is None:
        selection = search(rng, model, scores, rotation)
        return SearchResult(model, selection.fit, selection.rotation, None)
    cells = model.cells.start(rng)
    for index in range(_MAX_ROUNDS):
        # Without factors, the outlier offsets would absorb the signal of a rare cluster of rows.
        is_updated = (
            index > 0 or len(scores) > model.n_regulators or len(cells.covariate_effect) > 0
        )
        if is_updated:
            chain = model.create_chain(rng, scores, cells)
            model.advance(rng, chain, _CELL_SWEEPS)
            scores = chain.state.scores
        conditional = model.condition_on(cells)
        selection = search(rng, conditional, scores, rotation)
        if is_updated and selection.fit.chain.n_factors == len(scores):
            break
        scores, rotation = selection.fit.chain.state.scores, selection.rotation
    return SearchResult(conditional, selection.fit, selection.rotation, cells)


def _fill_factors(
    rng: np.random.Generator, model: FactorModel, scores: Floats, rotation: str, count: int
) -> Selection:
    """Add residual components to `scores` until there are `count`, without testing them."""
    if len(scores) == count:
        scores = rotate_scores(model, run_short_chain(rng, model, scores), scores, rotation, rng)
    fit, round_count = run_short_chain(rng, model, scores), 0
    while True:
        is_degenerate = find_degenerate_factors(model, fit)
        if round_count < _PRUNING_ROUNDS and is_degenerate.any() and not model.design:
            fit = run_short_chain(rng, model, fit.scores[~is_degenerate])
        if not (max_new := count - fit.chain.n_factors):
            return Selection(fit, rotation)
        if model.design:
            components = compute_smooth_components(rng, model, fit, max_new)
        elif model.is_narrow(count) and not fit.chain.n_factors:
            components = compute_components(rng, model.table.values, max_new)[0]
        else:
            components = next(iter_candidates(rng, model, fit, max_new, max_new))
        scores = rotate_scores(model, fit, np.vstack([fit.scores, components]), rotation, rng)
        fit, round_count = run_short_chain(rng, model, scores), round_count + 1
