"""Tables of Gaussian process factors: trajectories with intervals, and length scales."""

from __future__ import annotations

from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from slimbayes.data.labels import format_label, format_labels, locate_labels
from slimbayes.data.times import TimeAxis
from slimbayes.exceptions import Finding
from slimbayes.gp.covariance import CORRELATION
from slimbayes.gp.prediction import GPPredictor, get_kernel_name
from slimbayes.numerics.arrays import Floats, Ints
from slimbayes.posterior import Posterior
from slimbayes.predictive.equations import compute_low_discrepancy_order

GRID_POINTS = 200
MAX_TRAJECTORY_ROWS = 20_000_000
# A factor is smooth when its values at neighbouring times correlate by at least this much.
MIN_SMOOTHNESS = 0.25
_BAND_DRAWS = 512
_BLOCK_POINTS = 4096
_SIMILAR_SCALE_RATIO = 1.5


def build_trajectory_table(
    posterior: Posterior, times: Any = None, series: Any = None, level: float = 0.9
) -> pd.DataFrame:
    """Tabulate the mean and interval of each factor at each time, in each series.

    By default the times are a grid over the training range (for spatial inputs, the training
    points), and all series are included.
    """
    axis, tails = _get_time_axis(posterior), _compute_tail_probabilities(level)
    point_series, points = _select_points(
        posterior, None if times is None else axis.encode(times), series
    )
    factors = posterior.labels["factor"]
    predictor = GPPredictor(
        posterior, np.resize(compute_low_discrepancy_order(posterior.n_draws), _BAND_DRAWS)
    )
    bands = np.empty((3, len(factors), len(points)))
    for factor in range(len(factors)):
        for start in range(0, len(points), _BLOCK_POINTS):
            block = slice(start, start + _BLOCK_POINTS)
            mean, variance = predictor.predict(factor, points[block], point_series[block])
            bands[:, factor, block] = (
                mean.mean(axis=0),
                *_compute_mixture_quantiles(mean, variance, tails),
            )
    point_index = np.tile(np.arange(len(points)), len(factors))
    table = _build_point_table(posterior, point_series[point_index], points[point_index])
    table.insert(0, "factor", factors.repeat(len(points)))
    return table.assign(mean=bands[0].ravel(), lower=bands[1].ravel(), upper=bands[2].ravel())


def build_length_scale_table(posterior: Posterior, level: float = 0.9) -> pd.DataFrame:
    """Tabulate each factor's length scale (or period) in the units of `times`; days for dates.

    `smoothness` is the correlation of the factor between neighbouring times, or between cycles.
    Below `MIN_SMOOTHNESS` the length scale is NaN.
    """
    _get_time_axis(posterior)
    scales, kernel = posterior.pooled("length_scale"), get_kernel_name(posterior)
    lag = 0 * scales if kernel == "periodic" else float(posterior.summary["point_spacing"]) / scales
    smoothness = ((1 - posterior.pooled("own_share")) * CORRELATION[kernel](lag)).mean(axis=0)
    smooth = smoothness >= MIN_SMOOTHNESS
    middle, lower, upper = np.where(
        smooth, np.quantile(scales, [0.5, *_compute_tail_probabilities(level)], 0), np.nan
    )
    columns = {"length_scale": middle, "lower": lower, "upper": upper}
    return pd.DataFrame(
        columns | {"smoothness": smoothness, "smooth": smooth},
        posterior.labels["factor"].rename("factor"),
    )


def report_gp_factors(posterior: Posterior) -> list[Finding]:
    """Report factors that are not smooth, and pairs that their kernels do not identify."""
    table, findings = build_length_scale_table(posterior), []
    if not table["smooth"].all():
        message = (
            f"No smoothness was found in {format_labels(table.index[~table['smooth']])}: the "
            "value at one time does not predict the next. Use scores_, not trajectories()."
        )
        findings.append(Finding("not_smooth", message, "note"))
    pairs = [
        f"{format_label(a)} and {format_label(b)}"
        for a, b in _find_confusable_pairs(posterior, table)
    ]
    if pairs:
        more = f", and {len(pairs) - 3} more pairs" if len(pairs) > 3 else ""
        message = (
            f"The kernels of {'; '.join(pairs[:3])}{more} are too similar to identify the factors, "
            "and they load on mostly the same variables, so a rotation of them may fit equally "
            "well. Read each pair as one, or add variables that only one of them drives."
        )
        findings.append(Finding("alike_kernels", message))
    return findings


def _find_confusable_pairs(posterior: Posterior, table: pd.DataFrame) -> list[tuple[Any, Any]]:
    """Return the pairs with similar length scales that also share most of their variables."""
    scales = np.log(posterior.pooled("length_scale"))
    has_loading = posterior.summary["loading_probability"].to_numpy() > 0.5
    smooth, pairs = table["smooth"].to_numpy(), []
    for a, b in combinations(range(len(table)), 2):
        low, middle, high = np.quantile(scales[:, a] - scales[:, b], [0.05, 0.5, 0.95])
        close = (
            abs(middle) < np.log(_SIMILAR_SCALE_RATIO) and get_kernel_name(posterior) != "periodic"
        )
        is_similar = smooth[a] == smooth[b] and (low <= 0 <= high or close or not smooth[a])
        shared = (has_loading[:, a] & has_loading[:, b]).sum()
        if is_similar and shared > 0.5 * min(has_loading[:, a].sum(), has_loading[:, b].sum()):
            pairs.append((table.index[a], table.index[b]))
    return pairs


def _get_time_axis(posterior: Posterior) -> TimeAxis:
    if "curve" not in posterior.draws or posterior.schema.time_axis is None:
        raise ValueError("This fit has no curves. Fit with prior='gp' or 'tp', and give `times`.")
    return posterior.schema.time_axis


def _compute_tail_probabilities(level: float) -> list[float]:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.9, not {level!r}.")
    return [(1 - level) / 2, (1 + level) / 2]


def _select_points(posterior: Posterior, times: Floats | None, series: Any) -> tuple[Ints, Floats]:
    """Return the series and time of each row of one factor's part of the trajectory table."""
    known = posterior.schema.series
    chosen = np.arange(max(len(known), 1))
    if series is not None:
        if known.empty:
            raise ValueError("The model was fitted without series, so it has one curve a factor.")
        is_collection = pd.api.types.is_list_like(series) and not isinstance(series, tuple)
        chosen = locate_labels(
            known, list(series) if is_collection else [series], "series", "series"
        )
    points = posterior.summary["point_time"].to_numpy()
    if times is None and points.shape[1] > 1:
        point_series = posterior.summary["point_series"].to_numpy()
        is_selected = np.isin(point_series, chosen)
        return point_series[is_selected], points[is_selected]
    if times is None:
        times = np.linspace(points.min(), points.max(), GRID_POINTS)[:, None]
    row_count = len(times) * len(chosen) * len(posterior.labels["factor"])
    if row_count > MAX_TRAJECTORY_ROWS:
        raise ValueError(
            f"That table would have {row_count:,} rows, and the limit is "
            f"{MAX_TRAJECTORY_ROWS:,}. Ask for fewer times or series."
        )
    return chosen.repeat(len(times)), np.tile(times, (len(chosen), 1))


def _build_point_table(posterior: Posterior, series: Ints, points: Floats) -> pd.DataFrame:
    table = _get_time_axis(posterior).decode(points)
    # The user's own names could collide with the table's other columns.
    table.columns = (
        ["time"] if table.shape[1] == 1 else [f"time_{k}" for k in range(table.shape[1])]
    )
    if len(posterior.schema.series):
        table.insert(0, "series", posterior.schema.series.to_flat_index()[series])
    return table


def _compute_mixture_quantiles(mean: Floats, variance: Floats, tails: list[float]) -> Floats:
    """Estimate quantiles from antithetic pairs. Common deviates across times keep bands smooth."""
    deviates = ndtri(0.5 + (np.arange(len(mean)) + 0.5) / (2 * len(mean)))
    deviations = np.random.default_rng(0).permutation(deviates)[:, None] * np.sqrt(variance)
    return np.quantile(np.concatenate([mean - deviations, mean + deviations]), tails, axis=0)
