"""Ranking of models by held-out log density, with paired standard errors."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from slimbayes.data.labels import format_label, format_labels
from slimbayes.numerics.arrays import Floats, Ints

# Models within this many paired standard errors of the best are tied.
_TIE_STANDARD_ERRORS = 2.0
# A row's loss is winsorised at this many nats, or this many median absolute differences if larger.
_MAX_ROW_LOSS = 10.0


@dataclass(frozen=True)
class HeldOutScores:
    """The scores of one model on the held-out rows.

    Attributes
    ----------
    density, error : (rows,)
        Log densities and their Monte Carlo errors; NaN if the model failed.
    complexity
        A sort key that breaks ties: the smallest is the most restricted model.
    """

    density: Floats
    error: Floats
    status: str
    complexity: tuple[int, ...]


class Comparison(pd.DataFrame):
    """The table that `compare` returns: a DataFrame that prints its verdict too."""

    @property
    def verdict(self) -> str:
        """Which model wins, or that they cannot be told apart."""
        return str(self.attrs["verdict"])

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n\n{self.verdict}"

    def _repr_html_(self) -> str:
        from html import escape

        return f"{super()._repr_html_()}<p>{escape(self.verdict)}</p>"


def rank_models(scores: Mapping[Hashable, HeldOutScores], unit: Ints) -> Comparison:
    """Rank the models, best first. Of those tied with the best, the most restricted comes first."""
    elpd = np.array([result.density.sum() for result in scores.values()])
    best_density = list(scores.values())[int(np.nanargmax(elpd))].density
    diff_se = np.array(
        [_compute_sum_se(result.density - best_density, unit) for result in scores.values()]
    )
    diff = elpd - np.nanmax(elpd)
    is_worse = [
        _is_worse_after_winsorizing(result.density - best_density, unit)
        for result in scores.values()
    ]
    tied = (-diff <= _TIE_STANDARD_ERRORS * diff_se) & ~np.array(is_worse)
    columns = {
        "elpd": elpd,
        "se": [_compute_sum_se(result.density, unit) for result in scores.values()],
        "diff": diff,
        "diff_se": diff_se,
        "tied": tied,
        "mc_error": [np.linalg.norm(result.error) for result in scores.values()],
        "status": [result.status for result in scores.values()],
    }
    complexity = [result.complexity for result in scores.values()]
    order = sorted(
        range(len(scores)),
        key=lambda index: (
            not tied[index],
            complexity[index] * int(tied[index]),
            np.nan_to_num(-diff[index], nan=np.inf),
        ),
    )
    table = Comparison(
        pd.DataFrame(columns, pd.Index(scores, name="model", tupleize_cols=False)).iloc[order]
    )
    table.attrs["verdict"] = " ".join([_describe_ranking(table, scores), *_list_caveats(table)])
    return table


def _compute_sum_se(values: Floats, unit: Ints) -> float:
    """Return the standard error of a sum over rows, clustered by `unit`."""
    _, unit_index = np.unique(unit, return_inverse=True)
    unit_deviations = np.bincount(unit_index, values - values.mean())
    return float(np.sqrt(len(unit_deviations) * unit_deviations.var(ddof=1)))


def _is_worse_after_winsorizing(differences: Floats, unit: Ints) -> bool:
    """Return whether a model is significantly worse after its largest losses are winsorised.

    One outlier adds as much to the standard error as to the difference, which would cause a tie.
    """
    winsorized = np.maximum(differences, -_MAX_ROW_LOSS * max(1.0, np.median(np.abs(differences))))
    return bool(-winsorized.sum() > _TIE_STANDARD_ERRORS * _compute_sum_se(winsorized, unit))


def _describe_ranking(table: pd.DataFrame, scores: Mapping[Hashable, HeldOutScores]) -> str:
    first, tied = table.index[0], table.index[table["tied"]]
    if table["elpd"].count() == 1:
        return f"Only {format_label(first)} was scored, so there is nothing to compare it with."
    if len(tied) == 1:
        difference, error = table[["diff", "diff_se"]].iloc[1]
        return (
            f"{format_label(first)} predicts held-out rows best: {-difference:,.1f} ± "
            f"{error:,.1f} nats ahead of {format_label(table.index[1])}."
        )
    is_simpler = scores[first].complexity < scores[tied[1]].complexity
    reason = "as the more restricted" if is_simpler else "by a margin within the noise"
    return (
        f"{format_labels(tied)} cannot be told apart on these data; {format_label(first)} is "
        f"first {reason}."
    )


def _list_caveats(table: pd.DataFrame) -> list[str]:
    failed = table["elpd"].isna()
    not_converged = (table["status"] != "ok") & ~failed
    has_inflated_se = ~table["tied"] & (-table["diff"] <= _TIE_STANDARD_ERRORS * table["diff_se"])
    caveats = []
    if has_inflated_se.any():
        caveats.append(
            "A few badly predicted rows inflate the standard error of "
            f"{format_labels(table.index[has_inflated_se])}, but the gap is clear without them."
        )
    if not_converged.any():
        names = format_labels(table.index[not_converged])
        caveats.append(
            f"The chains of {names} did not always converge, so the ranking is approximate."
        )
    if failed.any():
        caveats.append(f"{format_labels(table.index[failed])} could not be scored: see the status.")
    return caveats
